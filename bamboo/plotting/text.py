"""The text of a figure: its escapes, its width, and fitting it into a space."""

import re
from collections.abc import Sequence
from functools import cache

from PIL import ImageFont

from bamboo.terminal import escape_control_characters

MIN_PNG_FONT_SIZE = 10
NONCHARACTER = "\uffff"  # in no font, so it is drawn as the placeholder for a missing glyph
NOT_IN_XML = re.compile("[\ufffe\uffff]")

load_font = cache(ImageFont.load_default)


@cache
def has_glyph(character: str) -> bool:
    font = load_font(40)
    return bytes(font.getmask(character)) != bytes(font.getmask(NONCHARACTER))


def escape_for_svg(text: str) -> str:
    """Return `text` with backslash escapes only for control characters and noncharacters."""
    text = escape_control_characters(text)
    return NOT_IN_XML.sub(lambda match: ascii(match[0]).strip("'"), text)


def escape_for_png(text: str) -> str:
    """Return `text` with a backslash escape for each character that Pillow's font lacks."""
    parts = []
    for character in escape_control_characters(text):
        parts.append(character if has_glyph(character) else ascii(character).strip("'"))
    return "".join(parts)


def get_text_width(text: str, size: float) -> float:
    """Return the width of `text` in the PNG."""
    return load_font(100).getlength(escape_for_png(text)) * size / 100


def fit_svg_text(text: str, size: float, max_width: float) -> tuple[str, float]:
    """Return all of `text`, and the font size of at most `size` at which it fits `max_width`."""
    text = escape_for_svg(text)
    # The viewer's font is unknown, so each glyph that ours lacks counts as the widest letter.
    stand_in = "".join(character if has_glyph(character) else "W" for character in text)
    return text, shrink_font(stand_in, size, max_width)


def fit_png_text(text: str, size: float, max_width: float) -> tuple[str, float]:
    """Return the text and the font size that fit `max_width`.

    Below MIN_PNG_FONT_SIZE it would be illegible, so "..." replaces the start of `text` instead.
    """
    min_size = min(size, MIN_PNG_FONT_SIZE)
    size = shrink_font(text, size, max_width)
    if size >= min_size:
        return escape_for_png(text), size
    width = get_text_width("...", min_size)
    start = len(text)
    for character in reversed(text):
        width += get_text_width(character, min_size)
        if width > max_width:
            break
        start -= 1
    return f"...{escape_for_png(text[start:])}", min_size


def shrink_font(text: str, size: float, max_width: float) -> float:
    width = get_text_width(text, size)
    if width <= max_width:
        return size
    return size * max_width / width


def wrap_caption(paragraphs: Sequence[str], max_length: int) -> list[str]:
    """Break `paragraphs` at spaces, into lines of at most `max_length` characters in the PNG."""
    lines = []
    for paragraph in filter(None, paragraphs):
        words: list[str] = []
        length = 0
        for word in paragraph.split(" "):
            word_length = len(escape_for_png(word))
            if words and length + word_length > max_length:
                lines.append(" ".join(words))
                words = []
                length = 0
            words.append(word)
            length += word_length + 1
        lines.append(" ".join(words))
    return lines
