"""Resolving --data to text files, by split. docs/data.md states the rules."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

from bamboo import UserError
from bamboo.datasets.directories import find_splits, reject_stray_splits, strip_common_directory
from bamboo.datasets.hashing import hash_bytes
from bamboo.datasets.messages import describe_skipped
from bamboo.datasets.splits import (
    VALIDATION_SPLITS,
    find_sibling_splits,
    get_exact_split,
    is_held_out_path,
    parse_split_name,
)
from bamboo.files import PACKAGE_DIRECTORY, walk_files

SPEECHES_PATH = PACKAGE_DIRECTORY / "data" / "state-union.txt.xz"
REVIEWS_PATH = PACKAGE_DIRECTORY / "data" / "sentence-polarity.tsv.xz"
NO_SPLIT = ""
DATA_SUFFIX = re.compile(r"(?i)\.(parquet|arrow|xlsx?|ods|pkl|txt|[ct]sv|gz|xz|bz2|zip)$")


def hash_text(*texts: str) -> int:
    """Return one hash of `texts` that ignores case and whitespace."""
    text = unicodedata.normalize("NFC", " ".join(texts))
    words = text.casefold().split()
    return hash_bytes(" ".join(words).encode(errors="replace"))


def resolve_source(source: str | None, default: Path) -> Path:
    """Return the path that `source` names. An existing path overrides a bundled name."""
    if source is None:
        return default
    if source and Path(source).exists():
        return Path(source)
    bundled_paths = {"embedded": default, "speeches": SPEECHES_PATH, "reviews": REVIEWS_PATH}
    if source.lower() not in bundled_paths:
        raise UserError(f"{source}: no such file or directory")
    return bundled_paths[source.lower()]


def find_split_files(
    path: Path, is_data_file: Callable[[str], bool], notes: list[str], is_legacy: bool = False
) -> dict[str, list[Path]]:
    """Return the files under `path` whose name satisfies `is_data_file`, by split or in NO_SPLIT.

    A training file brings the validation file beside it. The files that are skipped are reported
    in `notes`. `is_legacy` selects the rules of earlier runs, which read a named file alone.
    """
    files: dict[str, list[Path]] = defaultdict(list)
    if path.is_dir():
        files.update(find_directory_splits(path, is_data_file, notes, is_legacy))
    else:
        files[NO_SPLIT].append(path)
    if is_legacy:
        return drop_unused_test_split(files, notes)

    if not path.is_dir() and parse_split_name(path.name)[0] == "train":
        for sibling, split in find_sibling_splits(path).items():
            if sibling.is_file() and is_data_file(sibling.name):
                files[split].append(sibling)
                notes.append(f"{sibling.name}, beside {path.name}, is its {split} split")
    elif files.keys() == {NO_SPLIT}:
        common_path = Path(os.path.commonpath(files[NO_SPLIT]))
        enclosing_paths = [common_path, *common_path.parents]
        if any(is_held_out_path(each) for each in enclosing_paths if each.is_relative_to(path)):
            files["val"] = files.pop(NO_SPLIT)
    return drop_unused_test_split(files, notes)


def drop_unused_test_split(files: dict[str, list[Path]], notes: list[str]) -> dict[str, list[Path]]:
    if "val" in files:
        test_names = [file.name for file in files.pop("test", [])]
        notes += describe_skipped(test_names, "test file(s), as evaluation uses the val split")
    return dict(files)


def find_directory_splits(
    path: Path, is_data_file: Callable[[str], bool], notes: list[str], is_legacy: bool
) -> dict[str, list[Path]]:
    all_names = sorted(walk_files(path))
    data_names = [name for name in all_names if is_data_file(Path(name).name)]
    split_by_name = assign_splits(path, data_names, is_legacy)
    unused_names = [name for name in all_names if name not in split_by_name]
    notes += describe_skipped(unused_names, "file(s) of another type, or in no split")

    files = defaultdict(list)
    for name, split in sorted(split_by_name.items()):
        files[split].append(path / name)
    if files.keys() == {NO_SPLIT}:
        for name in unused_names:
            stem = DATA_SUFFIX.sub("", Path(name).name)
            if stem != Path(name).name and get_exact_split(stem) in VALIDATION_SPLITS:
                raise UserError(f"{path / name} is a split in another format; convert or move it")
    return files


def assign_splits(root: Path, names: list[str], is_legacy: bool) -> dict[str, str]:
    """Return the split of each of `names`, the paths of files relative to `root`.

    If there are splits, a file outside them is omitted. Otherwise all files are in NO_SPLIT.
    """
    base, names_by_entry = strip_common_directory(names, "")
    for name in names_by_entry.pop("", []):  # a file can be a split, as a directory can
        names_by_entry[name.removeprefix(base)] = [name]

    split_by_entry = find_splits(names_by_entry, root / base)
    if split_by_entry:
        split_by_name: dict[str, str] = {}
        for entry, split in split_by_entry.items():
            split_by_name |= dict.fromkeys(names_by_entry[entry], split)
        return split_by_name

    if len(names_by_entry) > 1 and not is_legacy:
        children_by_entry = {}
        for entry, entry_names in names_by_entry.items():
            prefix = f"{base}{entry}/"
            children = {name.removeprefix(prefix).split("/")[0] for name in entry_names}
            children_by_entry[entry] = children
        reject_stray_splits(children_by_entry, root / base)
    return dict.fromkeys(names, NO_SPLIT)
