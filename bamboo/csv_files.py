"""Writing CSV that is safe to open in a spreadsheet."""

import csv
import io
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from bamboo.outputs import write_output_text
from bamboo.terminal import escape_control_characters

FORMULA_PREFIXES = ("=", "+", "-", "@")
SIGNED_NUMBER = re.compile(r"[+-]\d+(\.\d+)?")


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    write_output_text(path, format_csv([header, *rows]))


def format_csv(rows: Iterable[Sequence[object]]) -> str:
    """Return `rows` as CSV text, with each cell escaped."""
    buffer = io.StringIO()
    writer = csv.writer(buffer, lineterminator="\n")
    for row in rows:
        writer.writerow(map(escape_csv_cell, row))
    return buffer.getvalue()


def escape_csv_cell(cell: object) -> object:
    """Escape `cell` so that it is neither a spreadsheet formula nor a terminal control sequence."""
    if not isinstance(cell, str):
        return cell
    escaped = escape_control_characters(cell)
    if cell.startswith(FORMULA_PREFIXES) and not SIGNED_NUMBER.fullmatch(cell):
        return f"'{escaped}"
    return escaped
