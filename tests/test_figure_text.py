"""A figure never alters a label, and is never drawn from text that the model cannot read."""

from pathlib import Path
from xml.etree import ElementTree

import pytest
from PIL import Image
from support.commands import call_main, get_user_error

from bamboo.plotting.canvas import Canvas
from bamboo.plotting.charts import Line, Panel, draw_line_chart
from bamboo.plotting.grids import draw_image_grid

UNKNOWN_TEXT = "ᚠᚢᚦ ᚨᚱᚲ ᚷᚹᚺ ᚾᛁᛃ "


def list_svg_texts(canvas):
    root = ElementTree.fromstring(canvas.to_svg())
    return [element.text for element in root.findall("{*}text")]


def draw_legend_label(label):
    return draw_line_chart("title", [Panel("panel", "y", [Line(label, [1, 2], [[3, 1]])])])


@pytest.mark.parametrize(
    "label", ["café", "हिन्दी", "한국어", "می\u200cرود", "a  <b>\xa0", "runs/" * 80]
)
def test_svg_has_label_exactly(label):
    rows = {label: [Image.new("RGB", (4, 4))] * 6}

    grid = draw_image_grid(Canvas(label, [label]), rows, [label] * 6, tick_labels=[label])

    assert label in list_svg_texts(draw_legend_label(label))
    assert list_svg_texts(grid) == [label] * 10


def test_svg_is_well_formed_with_control_characters():
    assert r"a\n\x00\ud800\uffff" in list_svg_texts(draw_legend_label("a\n\0\ud800\uffff"))


@pytest.mark.parametrize(("label", "escaped"), [("é", r"\xe9"), ("Да ±", r"\u0414\u0430 ±")])
def test_png_draws_missing_glyph_as_escape(label, escaped):
    actual = draw_legend_label(label).to_image()

    assert actual.tobytes() == draw_legend_label(escaped).to_image().tobytes()


@pytest.mark.parametrize("figure", ["tokens", "all"])
def test_unknown_sentence_is_rejected_before_any_figure(figure):
    message = get_user_error(
        call_main, "analyze.py", figure, "included:text-masked", sentence=UNKNOWN_TEXT, out="out"
    )

    assert "--sentence" in message
    assert not any(Path("out").iterdir())


@pytest.mark.parametrize("figure", ["figure1", "sheet", "bound"])
@pytest.mark.parametrize("known_count", [0, 200], ids=["whole-text", "selected-sequence"])
def test_unknown_text_is_rejected(figure, known_count):
    Path("runes.txt").write_text("the film is good " * known_count + UNKNOWN_TEXT * 20, "utf-8")

    message = get_user_error(
        call_main, "analyze.py", figure, "included:text-masked", text="runes.txt", samples=1
    )

    assert "runes.txt" in message
