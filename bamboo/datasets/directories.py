"""Finding the splits among the directories and files of --data."""

import posixpath
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path

from bamboo import UserError
from bamboo.datasets.messages import format_examples
from bamboo.datasets.splits import find_held_out_names, parse_split_name


def group_split_siblings(names: Iterable[str]) -> dict[str, dict[str, str]]:
    """Return {shared words: {name: split}} for the `names` that differ only by their split.

    For example, seg_train and seg_test give {"seg": {"seg_train": "train", "seg_test": "test"}}.
    """
    groups: dict[str, dict[str, str]] = {}
    for name in names:
        split, other_words = parse_split_name(name)
        group = groups.setdefault(other_words, {})
        if split:
            group[name] = split
    return {words: group for words, group in groups.items() if len(set(group.values())) > 1}


def find_splits(names: Collection[str], location: Path | str) -> dict[str, str]:
    """Return {name: split} for the splits among `names`, the entries of `location`."""
    groups = group_split_siblings(names)
    if not groups:
        return {}
    splits = groups.get("") or next(iter(groups.values()))
    other_names = sorted(name for name in names if name not in splits)
    has_several_datasets = len(groups) > 1 and "" not in groups
    # Among many other entries, "train" and "test" may be two classes or two books.
    is_minority = len(other_names) > len(splits) + 1
    if has_several_datasets or is_minority:
        raise UserError(
            f"{location} has the splits {format_examples(sorted(splits))} next to "
            f"{format_examples(other_names)}; move the splits to use into a directory of their own"
        )
    return splits


def reject_stray_splits(
    children_by_entry: Mapping[str, Collection[str]],
    directory: Path,
    suspects: Collection[str] = (),
    advice: str = "",
    may_be_classes: bool = False,
) -> None:
    """Raise if `directory`, which has no splits at its top level, has a lone or a nested one.

    `children_by_entry` has the names inside each entry of `directory`, and `suspects` are further
    entries that look like a split. `advice` is appended to the error for a lone split.
    `may_be_classes` is as in `find_held_out_names`.
    """
    for name in (*find_held_out_names(children_by_entry, may_be_classes), *suspects):
        raise UserError(
            f"{directory} has {format_examples(children_by_entry)}: {name} looks like a split, "
            "but no other split matches it. Name the splits train and val (or test), or pass one "
            f"as --data{advice}"
        )
    for name, children in children_by_entry.items():
        if group_split_siblings(children):
            raise UserError(
                f"{directory / name} contains splits; they must be at the top level of --data"
            )


def group_by_subdirectory(paths: Iterable[str], base: str) -> dict[str, list[str]]:
    """Group `paths` by their first directory below `base`. Files in `base` itself are under ""."""
    groups = defaultdict(list)
    for path in paths:
        subdirectory, separator, _ = path[len(base) :].partition("/")
        if not separator:
            subdirectory = ""
        groups[subdirectory].append(path)
    return dict(groups)


def strip_common_directory(paths: list[str], base: str) -> tuple[str, dict[str, list[str]]]:
    """Return the deepest directory that contains all `paths`, else `base`, and the groups below it.

    This skips the wrapper directories that extracting an archive leaves.
    """
    if paths:
        # In sorted order, what the first and the last path share is shared by all.
        first_directory = posixpath.dirname(min(paths))
        last_directory = posixpath.dirname(max(paths))
        common_directory = posixpath.commonpath([first_directory, last_directory])
        if common_directory:
            base = f"{common_directory}/"
    return base, group_by_subdirectory(paths, base)
