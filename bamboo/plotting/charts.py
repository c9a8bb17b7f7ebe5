"""Line charts and dot charts."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import cycle

import numpy as np
from numpy.typing import ArrayLike

from bamboo.plotting.canvas import FOREGROUND, MARGIN, WIDTH, Canvas, Point
from bamboo.plotting.text import get_text_width

# Okabe and Ito's palette, which color-blind readers can distinguish.
ORANGE = "#D55E00"
BLUE = "#0072B2"
GREEN = "#009E73"
PINK = "#CC79A7"
GRAY = "#777777"
COLORS = (ORANGE, BLUE, GREEN, PINK, GRAY, "#E69F00", "#56B4E9", "#000000")
GRID_COLOR = "#E6E6E6"
MAX_MARKED_POINTS = 5  # with this few x values, each gets its own tick and marker
LEGEND_KEY_WIDTH = 90  # an entry's line and padding
MAX_LEGEND_ROWS = 11


@dataclass
class Line:
    label: str
    x: Sequence[float]
    ys: Sequence[Sequence[float]]  # the mean of these rows is drawn, and their range is shaded
    dashed: bool = False
    color: str | None = None  # default: the next of COLORS

    @property
    def mean(self) -> list[float]:
        return np.mean(self.ys, axis=0).tolist()


@dataclass
class Panel:
    title: str
    y_label: str
    lines: list[Line]
    x_label: str = "layer"
    reference_y: float | None = None  # drawn as a dashed horizontal line
    y_limits: Sequence[float] = ()  # values that the y axis must include
    log_scale: bool = False


@dataclass
class DotRow:
    title: str
    dots: dict[str, list[float]]  # legend label -> values
    note: str  # written to the right of the row


@dataclass
class LegendEntry:
    label: str
    color: str
    dashed: bool = False


@dataclass
class Box:
    """A rectangle in canvas coordinates."""

    left: float
    top: float
    right: float
    bottom: float

    @property
    def center_x(self) -> float:
        return (self.left + self.right) / 2

    @property
    def center_y(self) -> float:
        return (self.top + self.bottom) / 2


class Axes:
    """The ticks of one panel, and the transform from its data to canvas coordinates."""

    def __init__(self, panel: Panel, box: Box) -> None:
        self.box = box
        self.log_scale = panel.log_scale

        xs = sorted({*line.x for line in panel.lines})
        self.x_range = (xs[0], xs[-1])
        if len(xs) == 1:
            self.x_range = (xs[0] - 1, xs[0] + 1)
        self.x_ticks = xs
        if len(xs) > MAX_MARKED_POINTS:
            ticks = compute_ticks(*self.x_range, min_step=1)
            self.x_ticks = [tick for tick in ticks if xs[0] <= tick <= xs[-1]]

        ys = [*np.ravel(line.ys) for line in panel.lines]
        ys.extend(panel.y_limits)
        if panel.reference_y is not None:
            ys.append(panel.reference_y)
        low, high = self.apply_scale([min(ys), max(ys)])
        # On a log scale the ticks are exponents, which must be integers.
        self.y_ticks = compute_ticks(low, high, min_step=1 if self.log_scale else 0)

    def apply_scale(self, ys: ArrayLike) -> np.ndarray:
        if self.log_scale:
            return np.log10(np.maximum(ys, 1e-6))
        return np.asarray(ys)

    def format_y_tick(self, tick: float) -> str:
        if self.log_scale:
            return f"{10**tick:g}"
        return f"{tick:g}"

    def transform_x(self, xs: ArrayLike) -> np.ndarray:
        return np.interp(np.asarray(xs), self.x_range, (self.box.left, self.box.right))

    def transform_y(self, scaled_ys: ArrayLike) -> np.ndarray:
        y_range = (self.y_ticks[0], self.y_ticks[-1])
        return np.interp(np.asarray(scaled_ys), y_range, (self.box.bottom, self.box.top))

    def transform_points(self, xs: ArrayLike, ys: ArrayLike) -> list[Point]:
        canvas_xs = self.transform_x(xs)
        canvas_ys = self.transform_y(self.apply_scale(ys))
        return list(zip(canvas_xs, canvas_ys, strict=True))


def draw_line_chart(title: str, panels: list[Panel], caption: Sequence[str] = ()) -> Canvas:
    """Draw `panels` in one or two rows, above a shared legend. A label has one color in all."""
    canvas = Canvas(title, caption)
    lines = [*panel.lines for panel in panels]
    lines_by_label = {line.label: line for line in lines}
    default_colors = cycle(COLORS)
    colors = {}
    legend = []
    for label, line in lines_by_label.items():
        colors[label] = line.color or next(default_colors)
        legend.append(LegendEntry(label, colors[label], line.dashed))
    draw_legend(canvas, legend)

    row_count = 1 if len(panels) < 4 else 2
    column_count = math.ceil(len(panels) / row_count)
    width = WIDTH / column_count
    height = (canvas.bottom - canvas.top) / row_count
    for index, panel in enumerate(panels):
        row, column = divmod(index, column_count)
        x = width * column
        y = canvas.top + height * row
        box = Box(left=x + 104, top=y + 40, right=x + width - MARGIN, bottom=y + height - 58)
        axes = Axes(panel, box)
        draw_axes(canvas, panel, axes)
        draw_panel_lines(canvas, panel, axes, colors)
    return canvas


def draw_legend(canvas: Canvas, entries: list[LegendEntry]) -> None:
    """Draw `entries` above the caption, and move `canvas.bottom` up to exclude them."""
    font_size = 22 if len(entries) <= 12 else 16
    # Long labels get a smaller font where the legend would otherwise crowd out the panels.
    min_column_count = min(math.ceil(len(entries) / MAX_LEGEND_ROWS), 10)
    max_label_width = WIDTH // max(1, min_column_count) - LEGEND_KEY_WIDTH
    widths = []
    for entry in entries:
        label_width = min(get_text_width(entry.label, font_size), max_label_width)
        widths.append(LEGEND_KEY_WIDTH + label_width)
    if sum(widths) > WIDTH:  # wrap into columns of equal width
        column_width = max(widths)
        widths = [column_width] * int(WIDTH // column_width)
    column_count = len(widths)
    row_count = math.ceil(len(entries) / column_count)
    row_height = 1.3 * font_size
    canvas.bottom -= 12 + row_height * row_count

    left = (WIDTH - sum(widths)) / 2
    for index, entry in enumerate(entries):
        row, column = divmod(index, column_count)
        x = left + sum(widths[:column]) + 16
        y = canvas.bottom + row_height * (row + 0.6)
        canvas.draw_line([(x, y), (x + 47, y)], entry.color, width=4, dashed=entry.dashed)
        canvas.draw_text(x + 56, y, entry.label, font_size, max_width=max_label_width)


def draw_axes(canvas: Canvas, panel: Panel, axes: Axes) -> None:
    """Draw the title, the axis labels, the grid and the ticks of `panel`."""
    box = axes.box
    canvas.draw_text(box.center_x, box.top - 22, panel.title, size=24, anchor="middle")
    canvas.draw_text(box.center_x, box.bottom + 42, panel.x_label, size=19, anchor="middle")
    canvas.draw_vertical_text(box.left - 74, box.center_y, panel.y_label, size=19)
    for tick in axes.y_ticks:
        y = float(axes.transform_y(tick))
        canvas.draw_line([(box.left, y), (box.right, y)], GRID_COLOR, width=1.5)
        canvas.draw_text(box.left - 10, y, axes.format_y_tick(tick), size=18, anchor="end")
    for tick in axes.x_ticks:
        x = float(axes.transform_x(tick))
        canvas.draw_line([(x, box.bottom), (x, box.bottom + 7)], FOREGROUND, width=1.5)
        canvas.draw_text(x, box.bottom + 20, f"{tick:,.0f}", size=18, anchor="middle")
    spines = [(box.left, box.top), (box.left, box.bottom), (box.right, box.bottom)]
    canvas.draw_line(spines, FOREGROUND, width=1.5)


def draw_panel_lines(canvas: Canvas, panel: Panel, axes: Axes, colors: dict[str, str]) -> None:
    if panel.reference_y is not None:
        points = axes.transform_points(axes.x_range, [panel.reference_y] * 2)
        canvas.draw_line(points, FOREGROUND, width=2, dashed=True)
    for line in panel.lines:  # the bands come first, so that none covers a line
        if len(line.ys) > 1:
            lower = axes.transform_points(line.x, np.min(line.ys, axis=0))
            upper = axes.transform_points(line.x, np.max(line.ys, axis=0))
            canvas.draw_band(lower + upper[::-1], colors[line.label])
    for line in panel.lines:
        color = colors[line.label]
        points = axes.transform_points(line.x, line.mean)
        canvas.draw_line(points, color, width=4, dashed=line.dashed)
        if len(points) <= MAX_MARKED_POINTS:
            for x, y in points:
                canvas.draw_dot(x, y, color)


def draw_dot_chart(
    title: str, x_label: str, panels: dict[str, list[DotRow]], caption: Sequence[str]
) -> Canvas:
    """Draw `panels` (title -> rows) side by side, with a shared x axis."""
    canvas = Canvas(title, caption)
    all_rows = [*rows for rows in panels.values()]
    labels = dict.fromkeys([*row.dots for row in all_rows])
    colors = dict(zip(labels, COLORS, strict=False))
    draw_legend(canvas, [LegendEntry(label, color) for label, color in colors.items()])

    values = [0.0]
    for row in all_rows:
        for dots in row.dots.values():
            values.extend(dots)
    ticks = compute_ticks(min(values), max(values))

    width = WIDTH / len(panels)
    top = canvas.top + 36
    bottom = canvas.bottom - 54
    row_height = (bottom - top) / max(len(rows) for rows in panels.values())
    for column, (panel_title, rows) in enumerate(panels.items()):
        title_width = max(get_text_width(row.title, size=18) for row in rows)
        note_width = max(get_text_width(row.note, size=18) for row in rows)
        left = column * width + 44 + title_width
        right = (column + 1) * width - 44 - note_width
        box = Box(left, top, right, bottom)
        canvas.draw_text(box.center_x, top - 18, panel_title, size=24, anchor="middle")
        canvas.draw_text(box.center_x, bottom + 38, x_label, size=19, anchor="middle")
        draw_vertical_grid(canvas, box, ticks)
        for index, row in enumerate(rows):
            y = top + row_height * (index + 0.5)
            draw_dot_row(canvas, row, y, box, ticks, colors)
    return canvas


def draw_vertical_grid(canvas: Canvas, box: Box, ticks: list[float]) -> None:
    positions = np.linspace(box.left, box.right, len(ticks))
    for tick, x in zip(ticks, positions, strict=True):
        color = FOREGROUND if tick == 0 else GRID_COLOR
        canvas.draw_line([(x, box.top), (x, box.bottom)], color, width=1.5)
        canvas.draw_text(x, box.bottom + 14, f"{tick:g}", size=18, anchor="middle")


def draw_dot_row(
    canvas: Canvas, row: DotRow, y: float, box: Box, ticks: list[float], colors: dict[str, str]
) -> None:
    canvas.draw_line([(box.left, y), (box.right, y)], GRID_COLOR, width=1)
    canvas.draw_text(box.left - 14, y, row.title, size=18, anchor="end")
    canvas.draw_text(box.right + 14, y, row.note, size=18)
    x_range = (ticks[0], ticks[-1])
    for index, (label, values) in enumerate(row.dots.items()):
        offset = 6 * index - 3 * (len(row.dots) - 1)  # so that equal values stay visible
        for x in np.interp(values, x_range, (box.left, box.right)):
            canvas.draw_dot(x, y + offset, colors[label])


def compute_ticks(low: float, high: float, min_step: float = 0.0) -> list[float]:
    """Return about five ticks that cover `low` to `high`, 1, 2 or 5 times a power of ten apart."""
    if high - low <= 1e-4 * abs(high):  # widen an empty range
        low -= abs(low) / 10 or 1
        high += abs(high) / 10 or 1
    target_step = max((high - low) / 6, min_step)
    magnitude = 10 ** math.floor(math.log10(target_step))
    for multiple in (1, 2, 5, 10):
        step = multiple * magnitude
        if step >= target_step:
            break
    first = math.floor(low / step)
    last = math.ceil(high / step)
    return [index * step for index in range(first, last + 1)]
