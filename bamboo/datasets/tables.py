"""The reader of text files, and of tables in CSV, TSV, JSON Lines or a JSON array."""

import csv
import json
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from statistics import mode
from typing import Final, NamedTuple

from bamboo import UserError
from bamboo.datasets.numbers import is_number
from bamboo.files import open_for_reading

JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
TABLE_SUFFIXES = (".csv", ".tsv", *JSON_SUFFIXES)
MAX_LINE_LENGTH = 2**24  # characters; a long novel has 3 million
HEADER_SEARCH_LINES = 20  # a title or notes may precede the header
# A NUL, as in UTF-16, or a byte that the "surrogateescape" handler could not decode.
UNDECODED_CHARACTER = re.compile("[\0\udc80-\udcff]")
BYTE_ORDER_MARK = "\ufeff"
JSON_SEPARATOR = re.compile(r"[\s,]*")
# The words of a totals row, such as "Average score,2.5" or "Total,40 rows"
AGGREGATE_WORD = re.compile(r"(sub)?totals?|sum|average|avg|mean|median|count")
QUALIFIER_WORD = re.compile(r"grand|overall|of|(score|rating|label|value|row|record|example)s?")
SUMMARY_SEARCH_ROWS = 3
MAX_CELLS_PER_CHARACTER = 100  # JSON objects with distinct keys would need quadratic memory
COMPARED_PREFIX_LENGTH = 40  # characters; bounds the cost of comparing long cells


class QuoteError(Exception):
    """A row is not valid CSV, or its quotes merge several rows."""

    def __init__(self, line_number: int) -> None:
        super().__init__(f"invalid quoting at line {line_number}")
        self.line_number = line_number


class MissingColumnError(UserError):
    """A table does not have a requested column."""


class Row(NamedTuple):
    line_number: int  # of the row's first line in its file, from 1
    cells: list[str]


@dataclass
class Table:
    path: Path
    header: list[str]  # case-folded; "" for a column with no name
    rows: list[Row]  # each has a cell for each column

    def get_column(self, index: int) -> list[str]:
        return [row.cells[index] for row in self.rows]

    def find_column(self, name: str) -> int:
        """Return the index of the only column called `name`, in any letter case."""
        name = name.strip().casefold()
        if name not in self.header:
            raise MissingColumnError(
                f"{self.path} has no column {name!r}; see --help for the flags that name columns"
            )
        if self.header.count(name) > 1:
            raise UserError(f"{self.path} has several columns named {name!r}; rename the others")
        return self.header.index(name)

    def select_columns(self, names: Sequence[str]) -> list[Row]:
        indices = [self.find_column(name) for name in names]
        selected_rows = []
        for line_number, cells in self.rows:
            selected_rows.append(Row(line_number, [cells[index] for index in indices]))
        return selected_rows


def read_lines(path: Path, encoding: str = "utf-8") -> Iterator[str]:
    """Yield the lines of `path`, with universal newlines and no byte order mark."""
    line_number = 0
    try:
        with open_for_reading(path, "rt", encoding=encoding, errors="surrogateescape") as file:
            while line := file.readline(MAX_LINE_LENGTH):
                line_number += 1
                if len(line) == MAX_LINE_LENGTH:
                    raise UserError(f"{path} has a line of over {MAX_LINE_LENGTH:,} characters")
                if UNDECODED_CHARACTER.search(line):
                    raise UnicodeError
                yield line.removeprefix(BYTE_ORDER_MARK)
    except UnicodeError as error:
        raise UserError(
            f"{path}, line {line_number}: the text is not {encoding.upper()}; "
            "pass --encoding, such as cp1252 or utf-16"
        ) from error
    except LookupError as error:
        raise UserError(f"--encoding {encoding} is not a known text encoding") from error


def read_table(
    path: Path, names: Sequence[str], encoding: str = "utf-8", quoted: bool = True
) -> Table:
    """Read the table at `path`, whose header is its first row that has all of `names`."""
    lines = list(read_lines(path, encoding))
    required_names = {name.strip().casefold() for name in names}
    if is_json_path(path):
        return parse_json_table(path, lines, required_names)

    def is_header(cells: list[str]) -> bool:
        return required_names <= {cell.casefold() for cell in cells}

    location = find_row(lines, is_header)
    if location is None:
        excerpt = next(filter(str.strip, lines), "")[:100].strip()
        raise MissingColumnError(
            f"{path} has no header with the columns {list(names)}; it starts with {excerpt!r}. "
            "See --help for the flags that name columns"
        )
    start, delimiter = location
    return parse_delimited_table(path, lines, start, delimiter, quoted=quoted)


def read_columns(
    path: Path, names: Sequence[str], encoding: str = "utf-8", quoted: bool = True
) -> list[Row]:
    """Return the rows of the table at `path`, with only the columns `names`."""
    return read_table(path, names, encoding, quoted).select_columns(names)


def is_json_path(path: Path) -> bool:
    return path.suffix.lower() in JSON_SUFFIXES


def parse_json_table(path: Path, lines: list[str], required_names: Collection[str] = ()) -> Table:
    """Return the objects in `lines` as rows. A key that an object lacks gives an empty cell."""
    text = "".join(lines).rstrip()
    start = len(text) - len(text.lstrip())
    if text.startswith("[", start) and text.endswith("]"):
        text = text[:-1]
        start += 1

    decoder = json.JSONDecoder()
    records = []
    line_number = 1
    counted_offset = 0
    while (start := skip_json_separator(text, start)) < len(text):
        line_number += text.count("\n", counted_offset, start)
        counted_offset = start
        try:
            record, start = decoder.raw_decode(text, start)
            records.append((line_number, normalize_keys(record)))
        except (ValueError, AttributeError, RecursionError) as error:
            raise UserError(f"{path}, line {line_number}: expected a JSON object") from error

    if len(records) == 1:
        reject_column_orientation(path, records[0][1], required_names)
    header = list(dict.fromkeys([*record for _, record in records]))
    if len(header) * len(records) > MAX_CELLS_PER_CHARACTER * len(text):
        raise UserError(f"{path} is not a table: its JSON objects have different keys")
    rows = []
    for line_number, record in records:
        rows.append(Row(line_number, [format_cell(record.get(key)) for key in header]))
    return Table(path, header, rows)


def reject_column_orientation(
    path: Path, record: dict[str, object], names: Collection[str]
) -> None:
    """Raise if `record` maps each of `names` to a whole column, as in {"text": {"0": "a"}}."""
    if names and all(isinstance(record.get(name), dict | list) for name in names):
        raise UserError(
            f"{path} has one JSON object of columns, expected one object for each row; "
            'in pandas, save it with to_json(orient="records")'
        )


def skip_json_separator(text: str, offset: int) -> int:
    separator = JSON_SEPARATOR.match(text, offset)
    assert separator is not None  # it may be empty
    return separator.end()


def normalize_keys(record: dict[str, object]) -> dict[str, object]:
    return {key.strip().casefold(): value for key, value in record.items()}


def format_cell(value: object) -> str:
    """Return the JSON `value` as the text of a table cell."""
    if value is None:
        return ""
    if isinstance(value, str):
        return value.strip()
    return json.dumps(value)


@contextmanager
def allow_long_fields() -> Iterator[None]:
    """Temporarily raise the csv module's process-wide limit on the length of a field."""
    previous_limit = csv.field_size_limit(MAX_LINE_LENGTH)
    try:
        yield
    finally:
        csv.field_size_limit(previous_limit)


def iterate_rows(lines: Iterable[str], delimiter: str, quoted: bool) -> Iterator[Row]:
    """Yield the rows of `lines`, with stripped cells. Unless `quoted`, quotes are ordinary text.

    A row that is not valid CSV raises a QuoteError.
    """
    quoting: Final = csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE
    reader = csv.reader(
        lines, delimiter=delimiter, quoting=quoting, strict=True, skipinitialspace=delimiter != "\t"
    )
    line_number = 1
    try:
        for cells in reader:
            yield Row(line_number, [cell.strip() for cell in cells])
            line_number = 1 + reader.line_num
    except csv.Error as error:
        raise QuoteError(line_number) from error


def find_row(
    lines: list[str], is_match: Callable[[list[str]], bool], delimiters: str = "\t,;|"
) -> tuple[int, str] | None:
    """Return the index of the first line whose cells satisfy `is_match`, and its delimiter."""
    with allow_long_fields():
        for line_index in range(min(HEADER_SEARCH_LINES, len(lines))):
            # A quoted cell may span several lines.
            row_lines = lines[line_index : line_index + HEADER_SEARCH_LINES]
            for delimiter in delimiters:
                try:
                    row = next(iterate_rows(row_lines, delimiter, quoted=True))
                except QuoteError:
                    continue
                if is_match(row.cells):
                    return line_index, delimiter
    return None


def parse_delimited_table(
    path: Path,
    lines: list[str],
    start: int,
    delimiter: str,
    *,
    quoted: bool = True,
    header: Sequence[str] | None = None,
) -> Table:
    """Return the table that begins at `lines[start]`, which is its header unless one is given.

    If the quotes do not pair up, they are ordinary text, provided that this gives a valid table.
    """
    lines = ["\n"] * start + lines[start:]  # keeps the line numbers
    try:
        with allow_long_fields():
            rows = [row for row in iterate_rows(lines, delimiter, quoted) if any(row.cells)]
        reject_merged_rows(rows, lines, delimiter)
    except QuoteError as error:
        quote_error = UserError(
            f"{path}, line {error.line_number}: a quote is unpaired; enclose the cell in quotes, "
            'and write each quote inside it as ""'
        )
        if not quoted or lines[start].startswith('"'):
            raise quote_error from error
        try:
            return parse_delimited_table(path, lines, start, delimiter, quoted=False, header=header)
        except UserError:
            raise quote_error from error

    if header is None:
        header_cells = rows[0].cells
        header = [name.casefold() for name in header_cells]
        rows = [row for row in rows if row.cells != header_cells]  # concatenated files repeat it
    if not rows:
        raise UserError(f"{path} has no rows")
    column_count = validate_row_lengths(path, header, rows)
    reject_summary_rows(path, rows)
    return Table(path, list(header[:column_count]), rows)


def reject_merged_rows(rows: list[Row], lines: list[str], delimiter: str) -> None:
    """Raise a QuoteError if each line of a multi-line row is a row of the table by itself.

    Such lines have every column, and in one column most have values that other rows have.
    For example, these two lines are valid CSV for one row, whose first cell has a newline:

        "Great film,1
        The screen is 15",0

    Each line has two cells, and other rows also end in a digit, so they are two rows.
    """
    multiline_rows = [row for row in rows if "\n" in "".join(row.cells)]
    if not multiline_rows:
        return
    known_cells = set()
    for row in rows:
        known_cells.update(mask_digits(row.cells))
    for row in multiline_rows:
        end = row.line_number + "".join(row.cells).count("\n")
        row_lines = filter(str.strip, lines[row.line_number - 1 : end])
        split_lines = [line.split(delimiter) for line in row_lines]
        if len(row.cells) < 2 or any(len(cells) != len(row.cells) for cells in split_lines):
            continue
        for column in zip(*map(mask_digits, split_lines), strict=True):
            if 2 * sum(cell in known_cells for cell in column) > len(column):
                raise QuoteError(row.line_number)


def mask_digits(cells: list[str]) -> list[tuple[int, str]]:
    """Return the index and the prefix of each of `cells`, so that similar numbers are equal.

    ["cat", "3.52"] and ["cat", "1.07"] both give [(0, "cat"), (1, "0.00")].
    """
    prefixes = [cell.strip()[:COMPARED_PREFIX_LENGTH] for cell in cells]
    return [(index, re.sub(r"\d", "0", prefix)) for index, prefix in enumerate(prefixes)]


def validate_row_lengths(path: Path, header: Sequence[str], rows: list[Row]) -> int:
    """Raise for a row that has too many or too few cells, and return the number of columns.

    A trailing delimiter may add empty cells, to the header or to all of `rows`.
    """
    cell_count = mode(len(row.cells) for row in rows)
    if any(header[cell_count:]):
        cell_count = len(header)
    column_count = min(cell_count, len(header))
    for line_number, cells in rows:
        if len(cells) != cell_count or any(cells[column_count:]):
            raise UserError(
                f"{path}, line {line_number}: {len(cells)} cells, expected {column_count}; "
                "add the missing cell, or quote the cell that contains the delimiter"
            )
    return column_count


def reject_summary_rows(path: Path, rows: list[Row]) -> None:
    """Raise if one of the last `rows` has only numbers, an AGGREGATE_WORD and QUALIFIER_WORDs.

    Any other word makes the row an example, as in "Average movie,2".
    """
    for line_number, cells in rows[-SUMMARY_SEARCH_ROWS:]:
        text = " ".join(cell for cell in cells if cell and not is_number(cell))
        words = [word.removesuffix(":") for word in text.casefold().split()]
        words = [word for word in words if not (is_number(word) or QUALIFIER_WORD.fullmatch(word))]
        if len(cells) > 1 and words and all(map(AGGREGATE_WORD.fullmatch, words)):
            raise UserError(
                f"{path}, line {line_number}: {text[:50]!r} looks like a totals row; delete it, "
                "or move it up if it is an example"
            )
