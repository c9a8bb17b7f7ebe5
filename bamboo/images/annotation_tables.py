"""Parsing a table that lists image files by name, with a label or a split for each."""

import re
from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from pathlib import Path

from bamboo import UserError
from bamboo.datasets.label_parser import Label
from bamboo.datasets.split_columns import read_split_columns
from bamboo.datasets.tables import (
    Row,
    Table,
    find_row,
    is_json_path,
    parse_delimited_table,
    parse_json_table,
    read_lines,
)

LABEL_HEADER = re.compile(r"labels?|class(.?id|.?name)?|category(.?id)?|target")
INDEX_HEADER = re.compile(r"|unnamed: \d+")  # as pandas writes it
CELL_SEPARATOR = re.compile(r'[\s,;|"]+')
DELIMITERS = "\t,;| "


@dataclass
class Annotation:
    path: str | None  # None if the row names no image
    label: Label  # its text is empty if the row has no label
    split: str


@dataclass
class AnnotationTable:
    annotations: list[Annotation]
    label_header: str  # "" unless the header identifies the label column
    is_ambiguous: bool  # whether several columns could be the label


class ImagePathIndex:
    """Maps a cell to the image whose path ends with it, with or without the file suffix."""

    def __init__(self, paths: Collection[str], reserved_paths: Collection[str]) -> None:
        """A name that matches two of `paths`, or also one of `reserved_paths`, maps to none."""
        all_keys = (*get_lookup_keys(path) for path in [*paths, *reserved_paths])
        key_counts = Counter(all_keys)
        self.path_by_key: dict[str, str] = {}
        for path in paths:
            for key in get_lookup_keys(path):
                if key_counts[key] == 1:
                    self.path_by_key[key] = path

    def find_path(self, cell: str) -> str | None:
        for tail in get_path_tails(cell.replace("\\", "/")):
            if tail in self.path_by_key:
                return self.path_by_key[tail]
        return None

    def has_match(self, cells: Iterable[str]) -> bool:
        return any(map(self.find_path, cells))


def get_path_tails(path: str) -> list[str]:
    """Return ["a/b/c", "b/c", "c"] for the `path` "a/B/c"."""
    parts = path.casefold().split("/")
    return ["/".join(parts[start:]) for start in range(len(parts))]


def get_lookup_keys(path: str) -> set[str]:
    """Return each tail of `path`, with and without its file suffix."""
    tails = get_path_tails(path)
    stems = [tail.rpartition(".")[0] for tail in tails]
    return {*tails, *stems}


def read_annotation_table(
    path: Path, images: ImagePathIndex, encoding: str
) -> AnnotationTable | None:
    """Return the rows of the table at `path`, or None if it names none of `images`."""
    table = read_image_table(path, images, encoding)
    if table is None:
        return None
    header = table.header
    named_columns = [index for index, name in enumerate(header) if LABEL_HEADER.fullmatch(name)]
    columns = [index for index, name in enumerate(header) if not INDEX_HEADER.fullmatch(name)]
    if len(columns) < 2:  # the table has no header, or its index has the file names
        columns = list(range(len(header)))
    columns = [index for index in columns if index not in named_columns] or columns
    path_column = find_path_column(table, columns, images)
    split_columns = read_split_columns(table, [path_column, *named_columns])
    splits = next(iter(split_columns.values()), [""] * len(table.rows))

    candidates = [index for index in columns if index not in (path_column, *split_columns)]
    if not any(header):  # the label follows the file name
        candidates = [index for index in candidates if index > path_column][:1] or candidates
    label_columns = named_columns[:1] or candidates
    annotations = []
    for (line_number, cells), split in zip(table.rows, splits, strict=True):
        text = cells[label_columns[0]] if len(label_columns) == 1 else ""
        label = Label(text, path, line_number)
        annotations.append(Annotation(images.find_path(cells[path_column]), label, split))
    label_header = header[named_columns[0]] if named_columns else ""
    return AnnotationTable(annotations, label_header, is_ambiguous=len(label_columns) > 1)


def read_image_table(path: Path, images: ImagePathIndex, encoding: str) -> Table | None:
    """Return the table at `path`, whose header, if any, precedes the first line with an image."""
    lines = list(read_lines(path, encoding))
    matches = (index for index, line in enumerate(lines) if images.has_match(split_cells(line)))
    start = next(matches, None)
    if start is None:
        return None
    if is_json_path(path):
        return parse_json_table(path, lines)
    first_line = lines[start].strip().strip('"')
    if images.find_path(first_line) and not re.search("[\t,;|]", first_line):
        rows = [Row(index + 1, [line.strip().strip('"')]) for index, line in enumerate(lines)]
        return Table(path, [""], [row for row in rows if any(row.cells)])  # a list of file names

    cell_counts = []

    def is_annotation(cells: list[str]) -> bool:
        cell_counts.append(len(cells))
        return len(cells) > 1 and images.has_match(cells)

    location = find_row(lines[start:], is_annotation, DELIMITERS)
    if location is None:
        raise UserError(f"{path}, line {start + 1}: found no delimiter; save the table as CSV")
    offset, delimiter = location
    start += offset
    cell_count = cell_counts[-1]

    def is_header(cells: list[str]) -> bool:
        return len(cells) >= cell_count - 1 and len(cells) > 1 and any(cells[1:])

    header_location = find_row(lines[:start], is_header, delimiter)
    if header_location is None:
        return parse_delimited_table(path, lines, start, delimiter, header=[""] * cell_count)
    return parse_delimited_table(path, lines, *header_location)


def split_cells(line: str) -> list[str]:
    """Return the parts of `line` that may be a file name, with or without spaces in it."""
    return [*map(str.strip, re.split(r'[\t,;|"]', line)), *CELL_SEPARATOR.split(line)]


def find_path_column(table: Table, columns: list[int], images: ImagePathIndex) -> int:
    """Return the one of `columns` that names the most images."""
    paths = {}
    image_counts = {}
    for index in columns:
        paths[index] = [images.find_path(cell) for cell in table.get_column(index)]
        image_counts[index] = len(set(paths[index]) - {None})
    best_index = max(columns, key=lambda index: image_counts[index], default=0)
    if not image_counts.get(best_index):
        raise UserError(f"{table.path} names images, but not in a column; give it a row for each")
    for index in columns:
        is_tied = image_counts[index] == image_counts[best_index]
        if is_tied and paths[index] != paths[best_index]:
            raise UserError(
                f"columns {best_index + 1} and {index + 1} of {table.path} could both be the file "
                "names; delete the one that is not"
            )
    return best_index
