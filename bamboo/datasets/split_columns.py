"""The column of a table that assigns each row to a split. docs/data.md states the rules."""

import re
from collections import Counter
from collections.abc import Collection

from bamboo import UserError
from bamboo.datasets.labels import normalize_label
from bamboo.datasets.splits import (
    find_held_out_names,
    get_exact_split,
    has_held_out_word,
    parse_split_name,
)
from bamboo.datasets.tables import Table

# For example split, data_split, kfold, partition_id, subset, usage, holdout, train_test or is_val
SPLIT_HEADER = re.compile(
    r"(.*[\W_])?(split|partition|k?fold)s?([\W_]?(id|name|set|label|\d+))?|(sub)?set|usage"
    r"|(is.?)?(hold.?out|held.?out|eval)|train.?(test|val)|(is.?)?(train|test|val|valid|validation)"
)
FLAG_HEADER = re.compile(r"is[\W_]?([a-z]+)([\W_]?(set|image|img))?")  # such as is_train
BOOLEANS = {"1": True, "true": True, "yes": True, "0": False, "false": False, "no": False}
MAX_SPLIT_VALUES = 20  # a column with more distinct values is something else
SPLIT_ADVICE = "use one column named split instead, with train, val or test in each row"


class SplitError(UserError):
    """Data declares its splits in a way that cannot be read. No run may ignore this."""


def read_split_columns(table: Table, excluded_indices: Collection[int]) -> dict[int, list[str]]:
    """Return the split of each row, by index of each split column outside `excluded_indices`.

    A split column has a name such as "split" or "is_train", or mostly has split words.
    """
    columns = {}
    unused_split_names = []
    for index, name in enumerate(table.header):
        if index in excluded_indices:
            continue
        cells = table.get_column(index)
        counts = Counter(cells)
        if len(counts) > MAX_SPLIT_VALUES:
            continue
        split_by_cell = {cell: parse_split_cell(name, cell) for cell in counts}
        split_count = sum(counts[cell] for cell in counts if split_by_cell[cell])
        has_split_name = SPLIT_HEADER.fullmatch(name) is not None and len(counts) > 1
        if not has_split_name and 2 * split_count <= len(cells):
            if is_split_indicator(name, counts):
                unused_split_names.append(name)
            continue
        for row, cell in zip(table.rows, cells, strict=True):
            if not split_by_cell[cell]:
                raise SplitError(
                    f"{table.path}, line {row.line_number}: {name!r} looks like a split column, "
                    f"but {cell[:50]!r} is not train, val or test; use those, or delete the column"
                )
        columns[index] = [split_by_cell[cell] for cell in cells]

    if len(set(map(tuple, columns.values()))) > 1:
        names = [table.header[index] for index in columns]
        raise SplitError(f"{table.path}: the split columns {names} differ; {SPLIT_ADVICE}")
    if unused_split_names and not columns:
        raise SplitError(
            f"{table.path}: the column {unused_split_names[0]!r} appears to mark held-out rows; "
            f"{SPLIT_ADVICE}, or delete the column if it is not a split"
        )
    return columns


def is_split_indicator(name: str, values: Collection[str]) -> bool:
    """Return whether the column `name`, with the distinct `values`, marks some rows as held out.

    Examples are a boolean in_test_set, and the values imdb_train and imdb_test.
    """
    if not 1 < len(values) <= MAX_SPLIT_VALUES:
        return False
    if all(normalize_label(value) in BOOLEANS for value in values if value):
        return has_held_out_word(name) or parse_split_name(name)[0] == "train"
    names = [value[:50] or "train" for value in values]  # an empty cell would be trained on
    return bool(find_held_out_names(names, may_be_classes=True))


def parse_split_cell(column_name: str, cell: str) -> str:
    """Return the split that `cell` names, or that it selects in a column like is_train, or ""."""
    flag = FLAG_HEADER.fullmatch(column_name)
    flag_split = flag and get_exact_split(flag[1])
    is_member = BOOLEANS.get(normalize_label(cell))
    if flag_split and is_member is not None:
        if flag_split == "train":
            return "train" if is_member else "test"
        return flag_split if is_member else "train"
    split, other_words = parse_split_name(cell[:50])
    if SPLIT_HEADER.fullmatch(column_name) or not other_words:  # such as PublicTest
        has_second_split = parse_split_name(other_words)[0] is not None
        if split and not has_second_split:
            return split
    return ""
