"""Parsing a table column of numbers, with a point or a comma as the decimal mark."""

import re
from pathlib import Path

from bamboo import UserError

EXPONENT = r"([eE][+-]?\d{1,2})?"
# By decimal mark. The other mark, a space or an apostrophe may separate the thousands.
NUMBER_FORMATS = {
    ".": re.compile(
        rf"[+-]?(?=\.?\d)(\d*|[1-9]\d{{0,2}}([, \xa0\u202f']\d{{3}})+)(\.\d*)?{EXPONENT}"
    ),
    ",": re.compile(
        rf"[+-]?(?=,?\d)(\d*|[1-9]\d{{0,2}}([. \xa0\u202f']\d{{3}})+)(,\d*)?{EXPONENT}"
    ),
}


def is_number(cell: str) -> bool:
    if re.fullmatch(r"0\d+", cell):  # an identifier, such as 007
        return False
    return any(pattern.fullmatch(cell) for pattern in NUMBER_FORMATS.values())


def parse_number(cell: str, decimal_mark: str) -> float:
    without_separators = re.sub(rf"[^\deE+{decimal_mark}-]", "", cell)
    return float(without_separators.replace(",", "."))


def parse_single_number(cell: str) -> float:
    """Return the value of `cell`, with a point as the decimal mark if that format matches."""
    return parse_number(cell, "." if NUMBER_FORMATS["."].fullmatch(cell) else ",")


def parse_numbers(cells: set[str], path: Path) -> dict[str, float]:
    """Return the value of each of `cells`, which must share one unambiguous number format.

    If every cell has a point, the point is taken as the decimal mark.
    """
    candidates = []
    for decimal_mark, pattern in NUMBER_FORMATS.items():
        if all(pattern.fullmatch(cell) for cell in cells):
            candidates.append({cell: parse_number(cell, decimal_mark) for cell in cells})

    if candidates:
        all_have_point = all("." in cell for cell in cells)
        if all_have_point or candidates[0] == candidates[-1]:
            return candidates[0]
    example = max(cells, key=lambda cell: ("," in cell, "." in cell, cell))
    raise UserError(
        f"{path}: the number format of {example} is ambiguous; "
        "save the labels as 1200 or 1.2, with no thousands separator"
    )
