"""The training and validation rows of the tables in --data. docs/data.md states the rules."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from bamboo import UserError
from bamboo.datasets.label_parser import Label, find_missing_markers
from bamboo.datasets.messages import describe_skipped
from bamboo.datasets.split_columns import read_split_columns
from bamboo.datasets.splits import get_exact_split, parse_split_name, resolve_split
from bamboo.datasets.tables import TABLE_SUFFIXES, read_table
from bamboo.files import walk_files
from bamboo.text.sources import NO_SPLIT, find_split_files


class TextRow(NamedTuple):
    texts: list[str]
    label: Label  # its text is empty if the table has no label column


def read_table_splits(
    path: Path,
    columns: Sequence[str],
    encoding: str,
    notes: list[str],
    *,
    requires_labels: bool = True,
    is_legacy: bool = False,
) -> tuple[list[TextRow], list[TextRow]]:
    """Return the training and validation rows of `path`, and report what is skipped in `notes`.

    `columns` names the texts and then the label. Without a val split, the test split is used.
    `is_legacy` selects the rules of earlier runs, which read no split column or sibling file.
    """
    rows = defaultdict(list)
    for file_split, files in find_table_files(path, notes, is_legacy).items():
        needs_labels = requires_labels and file_split != "test"
        for file in files:
            for row_split, row in read_rows(
                file, columns, encoding, notes, needs_labels, is_legacy
            ):
                rows[resolve_split(file_split, row_split) or "train"].append(row)

    test_rows = rows["test"]
    if rows["val"]:
        lines = [row.label.line_number for row in test_rows]
        notes += describe_skipped(lines, "test row(s), as evaluation uses the val split, at line")
    elif test_rows and has_labels(rows["train"]) and not has_labels(test_rows):
        names = {row.label.path.name for row in test_rows}
        notes += describe_skipped(sorted(names), "test split(s) with no labels")
        test_rows = []
    return rows["train"], rows["val"] or test_rows


def has_labels(rows: list[TextRow]) -> bool:
    missing_markers = find_missing_markers(row.label for row in rows)
    return any(row.label.text not in missing_markers for row in rows)


def find_table_files(path: Path, notes: list[str], is_legacy: bool) -> dict[str, list[Path]]:
    """Return the tables by split. Of several without splits, only those named train are used."""
    names = list(walk_files(path)) if path.is_dir() else [path.name]
    other_suffixes = tuple(suffix for suffix in TABLE_SUFFIXES if suffix != ".json")
    other_stems = {Path(name).stem for name in names if name.lower().endswith(other_suffixes)}

    def is_table_file(name: str) -> bool:
        # Beside other tables, a .json file is usually metadata, or a copy of one of them.
        if name.lower().endswith(".json") and other_stems:
            return parse_split_name(name)[0] is not None and Path(name).stem not in other_stems
        return name.lower().endswith(TABLE_SUFFIXES)

    files = find_split_files(path, is_table_file, notes, is_legacy)
    unsplit_files = files.get(NO_SPLIT, [])
    if len(unsplit_files) > 1:
        train_files = [file for file in unsplit_files if get_exact_split(file.name) == "train"]
        unused_names = [file.name for file in unsplit_files if file not in train_files]
        notes += describe_skipped(unused_names, "table(s) in no split")
        files[NO_SPLIT] = train_files
    if not any(files.values()):
        raise UserError(f"--data {path} has no train.csv or train.tsv; for GLUE, pass --task")
    return files


def read_rows(
    path: Path,
    columns: Sequence[str],
    encoding: str,
    notes: list[str],
    requires_labels: bool,
    is_legacy: bool,
) -> list[tuple[str, TextRow]]:
    """Return each row of `path` that has text, after the split that the table gives it, or ""."""
    *text_columns, label_column = columns
    required_columns = columns if requires_labels else text_columns
    table = read_table(path, required_columns, encoding)
    for name in required_columns:
        if not any(table.get_column(table.find_column(name))):
            raise UserError(f"{path}: the column {name!r} is empty")

    used_indices = [table.find_column(name) for name in text_columns]
    labels = [""] * len(table.rows)
    if label_column.strip().casefold() in table.header:
        used_indices.append(table.find_column(label_column))
        labels = table.get_column(used_indices[-1])
    split_columns = {} if is_legacy else read_split_columns(table, used_indices)
    splits = next(iter(split_columns.values()), [NO_SPLIT] * len(table.rows))

    rows = []
    empty_lines = []
    for row, label, split in zip(table.select_columns(text_columns), labels, splits, strict=True):
        if any(row.cells):
            rows.append((split, TextRow(row.cells, Label(label, path, row.line_number))))
        else:
            empty_lines.append(row.line_number)
    notes += describe_skipped(empty_lines, f"row(s) of {path.name} with no text, at line")
    return rows
