"""Charts, grids and heat maps. The tests read a figure's SVG, which has the shapes of its PNG."""

import random
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from support.figures import find_svg_elements, read_svg_text

from bamboo.plotting.canvas import Canvas
from bamboo.plotting.charts import Line, Panel, compute_ticks, draw_line_chart
from bamboo.plotting.grids import draw_heat_map, draw_image_grid
from bamboo.plotting.text import get_text_width


def save_line_chart(line, stem):
    canvas = draw_line_chart("title", [Panel("panel", "y", [line])], ["caption"])
    canvas.save(Path(stem))


def get_text_x(element):
    return float(re.search(r"translate\(([\d.]+)", element.get("transform"))[1])


def test_ticks_are_round_and_cover_range():
    rng = random.Random(0)
    for _ in range(500):
        low = rng.choice([0, rng.uniform(-5, 5) * 10 ** rng.randint(-4, 4)])
        high = low + rng.choice([0, rng.random() * 10 ** rng.randint(-4, 4)])

        ticks = compute_ticks(low, high)

        assert ticks[0] <= low + 1e-9
        assert ticks[-1] >= high - 1e-9
        assert 2 <= len(ticks) <= 9
        step_mantissa = f"{ticks[1] - ticks[0]:.3e}"[:5]
        assert step_mantissa in ("1.000", "2.000", "5.000")


def test_line_has_same_coordinates_in_svg_and_png():
    values = [3, 1, 4, 1, 5, 9, 2, 6]

    save_line_chart(Line("label", range(1, 9), [values], color="#102030"), "chart")

    polylines = find_svg_elements("chart.svg", "polyline")
    curve = [line for line in polylines if line.get("stroke") == "#102030"][-1]  # after the legend
    points = np.array([point.split(",") for point in curve.get("points").split()], float)
    assert np.corrcoef(points[:, 1], values)[0, 1] == pytest.approx(-1, abs=1e-5)  # y is downward
    png = Image.open("chart.png")
    midpoints = (points[1:] + points[:-1]) / 2
    for x, y in midpoints:
        assert png.getpixel((int(x), int(y))) == (0x10, 0x20, 0x30)


def test_svg_escapes_markup_in_label():
    save_line_chart(Line('<script>&"\x1b', [1, 2], [[3, 1]]), "chart")

    assert '<script>&"' in read_svg_text("chart.svg")
    assert not find_svg_elements("chart.svg", "script")


def test_heat_map_is_blue_white_red():
    heat_map = draw_heat_map(torch.tensor([[-1.0, 0, 1]]))

    negative_rgb, zero_rgb, positive_rgb = np.array(heat_map)[0]
    assert negative_rgb.argmax() == 2
    assert zero_rgb.tolist() == [255, 255, 255]
    assert positive_rgb.argmax() == 0


def test_long_column_titles_do_not_overlap():
    rows = {"row": [Image.new("RGB", (4, 4))] * 6}

    canvas = draw_image_grid(Canvas("title"), rows, column_titles=["W" * 30] * 6)
    canvas.save(Path("grid"))

    titles = [element for element in find_svg_elements("grid.svg", "text") if "W" in element.text]
    column_width = get_text_x(titles[1]) - get_text_x(titles[0])
    assert get_text_width(titles[0].text, float(titles[0].get("font-size"))) < column_width
