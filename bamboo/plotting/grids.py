"""Heat maps, and grids of square images."""

from collections.abc import Sequence

import torch
from PIL import Image
from torch import Tensor

from bamboo.plotting.canvas import MARGIN, WIDTH, Canvas
from bamboo.plotting.text import get_text_width

GAP = 14
ROW_FONT_SIZE = 22
COLUMN_FONT_SIZE = 20
TICK_FONT_SIZE = 15
MIN_TICK_SPACING = 13
MAX_LABEL_WIDTH = 330  # beside a row. A longer label gets a smaller font


def draw_heat_map(matrix: Tensor) -> Image.Image:
    """Return one pixel for each entry of `matrix`: blue at -1, white at 0 and red at 1."""
    blue = torch.tensor([0.0, 90.0, 160.0])
    white = torch.tensor([255.0, 255.0, 255.0])
    red = torch.tensor([190.0, 50.0, 0.0])
    values = matrix.cpu().clamp(-1, 1).unsqueeze(2)
    hue = torch.where(values > 0, red, blue)
    pixels = torch.lerp(white, hue, values.abs())
    return Image.fromarray(pixels.round().byte().numpy())


def draw_image_grid(
    canvas: Canvas,
    rows: dict[str, list[Image.Image]],
    column_titles: Sequence[str] = (),
    tick_labels: Sequence[str] = (),
) -> Canvas:
    """Draw `rows` (title -> square images) on `canvas`, and return it.

    `tick_labels` name the pixel rows of an image, and are written beside the first column.
    """
    row_titles = list(rows)
    tick_width = 0.0
    if tick_labels:
        tick_width = get_max_width(tick_labels, TICK_FONT_SIZE) + GAP
    left_margin = get_max_width(row_titles, ROW_FONT_SIZE) + GAP + tick_width
    top = canvas.top + (36 if column_titles else GAP)

    column_count = max(len(images) for images in rows.values())
    max_column_width = (WIDTH - 2 * MARGIN - left_margin) / column_count
    max_row_height = (canvas.bottom - top) / len(rows)
    image_size = max(1, int(min(max_column_width, max_row_height) - GAP))
    title_widths = [get_text_width(title, COLUMN_FONT_SIZE) for title in column_titles]
    content_width = max([image_size, *title_widths])
    column_width = min(max_column_width, content_width + GAP)
    left = (WIDTH + left_margin - column_count * column_width) / 2

    for column, title in enumerate(column_titles):
        x = left + column * column_width + image_size / 2
        canvas.draw_text(
            x, top - 18, title, COLUMN_FONT_SIZE, "middle", max_width=max(1, column_width - GAP)
        )
    title_x = left - GAP - tick_width
    for row, images in enumerate(rows.values()):
        y = round(top + row * (image_size + GAP))
        title_y = y + image_size / 2
        canvas.draw_text(title_x, title_y, row_titles[row], ROW_FONT_SIZE, "end", MAX_LABEL_WIDTH)
        draw_tick_labels(canvas, tick_labels, right=left - 6, top=y, height=image_size)
        for column, image in enumerate(images):
            x = round(left + column * column_width)
            canvas.draw_image(x, y, image_size, image)
    return canvas


def draw_tick_labels(
    canvas: Canvas, labels: Sequence[str], right: float, top: float, height: float
) -> None:
    """Draw `labels` evenly spaced over `height`, unless they would overlap."""
    if MIN_TICK_SPACING * len(labels) > height:
        return
    for index, label in enumerate(labels):
        y = top + height * (index + 0.5) / len(labels)
        canvas.draw_text(right, y, label, TICK_FONT_SIZE, "end", MAX_LABEL_WIDTH)


def get_max_width(labels: Sequence[str], font_size: int) -> float:
    widths = [get_text_width(label, font_size) for label in labels]
    return min(max(widths, default=0), MAX_LABEL_WIDTH)
