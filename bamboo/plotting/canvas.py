"""A 16:9 canvas. Each shape is rasterized by Pillow for the PNG, and recorded for the SVG."""

import base64
import html
import io
import math
import textwrap
from collections.abc import Sequence
from itertools import product
from pathlib import Path
from typing import Literal

import numpy as np
from PIL import Image, ImageDraw

from bamboo.outputs import open_output, write_output_text
from bamboo.plotting.text import (
    escape_for_png,
    escape_for_svg,
    fit_png_text,
    fit_svg_text,
    load_font,
    wrap_caption,
)
from bamboo.terminal import print_lines

WIDTH = 1600
HEIGHT = 900
MARGIN = 36
FOREGROUND = "#222222"
SUPERSAMPLING = 2  # Pillow does not anti-alias lines, so the PNG is drawn larger and downscaled
LINE_SPACING = 1.25
TERMINAL_WIDTH = 98
PILLOW_ANCHORS = {"start": "lm", "middle": "mm", "end": "rm"}

Point = tuple[float, float]
Anchor = Literal["start", "middle", "end"]


class Canvas:
    """A figure with a title and a caption. The space from `top` to `bottom` is left to draw in.

    The origin is the top left corner, and y increases downward.
    """

    def __init__(self, title: str, caption: Sequence[str] = ()) -> None:
        self.title = title
        self.caption = caption
        self.image = Image.new("RGB", (SUPERSAMPLING * WIDTH, SUPERSAMPLING * HEIGHT), "white")
        self.image_draw = ImageDraw.Draw(self.image, "RGBA")
        self.svg_elements: list[str] = []

        caption_lines, font_size = fit_caption(caption)
        line_height = LINE_SPACING * font_size
        self.top = 64.0
        self.bottom = HEIGHT - 16 - line_height * len(caption_lines)
        self.draw_text(MARGIN, 36, title, size=32)
        for index, line in enumerate(caption_lines):
            y = self.bottom + line_height * (index + 0.7)
            self.draw_text(MARGIN, y, line, font_size)

    def draw_text(
        self,
        x: float,
        y: float,
        text: str,
        size: float,
        anchor: Anchor = "start",
        max_width: float = WIDTH - MARGIN,
    ) -> None:
        """Draw `text` centered vertically on `y`, with its `anchor` at `x`, within `max_width`."""
        png_text, png_size = fit_png_text(text, size, max_width)
        self.image_draw.text(
            (SUPERSAMPLING * x, SUPERSAMPLING * y),
            png_text,
            fill=FOREGROUND,
            font=load_font(max(1, int(SUPERSAMPLING * png_size))),
            anchor=PILLOW_ANCHORS[anchor],
        )
        svg_text, svg_size = fit_svg_text(text, size, max_width)
        self.add_svg_text(x, y, svg_text, svg_size, anchor, rotation=0)

    def draw_vertical_text(self, x: float, y: float, text: str, size: int) -> None:
        """Draw `text` centered on (`x`, `y`), reading from bottom to top."""
        png_text = escape_for_png(text)
        scaled_size = SUPERSAMPLING * size
        font = load_font(scaled_size)
        text_width = math.ceil(font.getlength(png_text))
        bitmap = Image.new("L", (text_width, 2 * scaled_size))
        ImageDraw.Draw(bitmap).text((0, scaled_size), png_text, fill=255, font=font, anchor="lm")
        left = round(SUPERSAMPLING * (x - size))
        top = round(SUPERSAMPLING * y - text_width / 2)
        self.image_draw.bitmap((left, top), bitmap.rotate(90, expand=True), FOREGROUND)
        self.add_svg_text(x, y, escape_for_svg(text), size, "middle", rotation=-90)

    def add_svg_text(
        self, x: float, y: float, text: str, size: float, anchor: Anchor, rotation: int
    ) -> None:
        self.svg_elements.append(
            f'<text transform="translate({x:.1f} {y:.1f}) rotate({rotation})" y="0.35em"'
            f' font-size="{size:.3g}" text-anchor="{anchor}"'
            f' xml:space="preserve">{html.escape(text)}</text>'
        )

    def draw_line(
        self, points: Sequence[Point], color: str, width: float, dashed: bool = False
    ) -> None:
        scaled_points = SUPERSAMPLING * np.array(points)
        segments = [scaled_points]
        style = f'stroke="{color}" stroke-width="{width}"'
        if dashed:
            segments = split_into_dashes(scaled_points)
            style += ' stroke-dasharray="11 7"'
        scaled_width = round(SUPERSAMPLING * width)
        for segment in segments:
            self.image_draw.line(segment.ravel().tolist(), color, scaled_width, joint="curve")
        self.svg_elements.append(
            f'<polyline points="{format_points(points)}" fill="none" {style}/>'
        )

    def draw_band(self, points: Sequence[Point], color: str) -> None:
        """Fill the polygon `points` with `color` at 20% opacity."""
        scaled_points = SUPERSAMPLING * np.array(points)
        self.image_draw.polygon(scaled_points.ravel().tolist(), fill=f"{color}33")
        self.svg_elements.append(
            f'<polygon points="{format_points(points)}" fill="{color}" opacity="0.2"/>'
        )

    def draw_dot(self, x: float, y: float, color: str) -> None:
        radius = 6
        center = (SUPERSAMPLING * x, SUPERSAMPLING * y)
        self.image_draw.circle(center, SUPERSAMPLING * radius, fill=color)
        self.svg_elements.append(f'<circle cx="{x:.1f}" cy="{y:.1f}" r="{radius}" fill="{color}"/>')

    def draw_image(self, x: int, y: int, size: int, image: Image.Image) -> None:
        """Draw `image` as a square of `size` pixels, with nearest-neighbor resampling."""
        scaled_size = SUPERSAMPLING * size
        scaled_image = image.resize((scaled_size, scaled_size), Image.Resampling.NEAREST)
        self.image.paste(scaled_image, (SUPERSAMPLING * x, SUPERSAMPLING * y))

        buffer = io.BytesIO()
        scaled_image.reduce(SUPERSAMPLING).save(buffer, "PNG")
        encoded = base64.b64encode(buffer.getvalue()).decode()
        self.svg_elements.append(
            f'<image x="{x}" y="{y}" width="{size}" height="{size}"'
            f' href="data:image/png;base64,{encoded}"/>'
        )

    def to_image(self) -> Image.Image:
        return self.image.reduce(SUPERSAMPLING)

    def to_svg(self) -> str:
        header = (
            f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {HEIGHT}"'
            f' font-family="Helvetica, Arial, sans-serif" fill="{FOREGROUND}">'
        )
        background = '<rect width="100%" height="100%" fill="white"/>'
        return "\n".join([header, background, *self.svg_elements, "</svg>"])

    def save(self, stem: Path, print_paths: bool = True) -> None:
        """Write `stem`.png and `stem`.svg. `print_paths` also prints the title and the caption."""
        png_path = stem.with_suffix(".png")
        svg_path = stem.with_suffix(".svg")
        with open_output(png_path) as file:
            self.to_image().save(file, "PNG")
        write_output_text(svg_path, self.to_svg())
        if print_paths:
            caption = [f"  {line}" for line in wrap_paragraphs(self.caption, TERMINAL_WIDTH)]
            print_lines("", self.title, *caption, f"wrote {png_path}", f"wrote {svg_path}")


def list_figure_files(*stems: str, with_csv: bool = False) -> list[str]:
    """Return the names of the files of the figures `stems`."""
    suffixes = [".png", ".svg"]
    if with_csv:
        suffixes.append(".csv")
    return [stem + suffix for stem, suffix in product(stems, suffixes)]


def wrap_paragraphs(paragraphs: Sequence[str], width: int) -> list[str]:
    return [*textwrap.wrap(paragraph, width) for paragraph in paragraphs]


def fit_caption(caption: Sequence[str]) -> tuple[list[str], int]:
    """Return the wrapped lines, and the largest font size that fits a quarter of the height."""
    for font_size in range(20, 7, -1):
        lines = wrap_caption(caption, max_length=int(2.1 * WIDTH / font_size))
        if LINE_SPACING * font_size * len(lines) < HEIGHT / 4:
            break
    return lines, font_size


def split_into_dashes(points: np.ndarray) -> list[np.ndarray]:
    """Return the dashes of the polyline `points` (n, 2): 22 pixels drawn, then 14 skipped."""
    xs, ys = points.T
    segment_lengths = np.hypot(np.diff(xs), np.diff(ys))
    arc_lengths = np.append(0, segment_lengths.cumsum())
    offsets = np.array([0, 7, 15, 22])  # four points a dash, so that it follows a bend
    dashes = []
    for start in np.arange(0, arc_lengths[-1], 36):
        dash_xs = np.interp(start + offsets, arc_lengths, xs)
        dash_ys = np.interp(start + offsets, arc_lengths, ys)
        dashes.append(np.column_stack([dash_xs, dash_ys]))
    return dashes


def format_points(points: Sequence[Point]) -> str:
    return " ".join(f"{x:.1f},{y:.1f}" for x, y in points)


def truncate_label(label: str, max_length: int = 50) -> str:
    """Abbreviate `label` for a caption. The end is kept, as it tells paths apart."""
    if len(label) <= max_length:
        return label
    return f"...{label[3 - max_length :]}"
