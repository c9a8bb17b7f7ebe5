"""Inferring splits and labels from a directory's layout. docs/data.md has the rules."""

import os
import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

import numpy as np

from bamboo import UserError
from bamboo.datasets.directories import (
    find_splits,
    group_by_subdirectory,
    reject_stray_splits,
    strip_common_directory,
)
from bamboo.datasets.messages import describe_skipped, format_examples
from bamboo.datasets.splits import (
    VALIDATION_SPLITS,
    find_held_out_names,
    get_exact_split,
    has_held_out_word,
    parse_split_name,
)
from bamboo.files import get_natural_sort_key, walk_files
from bamboo.images.collection import ImageCollection
from bamboo.images.contents import UNSPLIT, LabelsByPath, SourceContents
from bamboo.images.decoding import NO_LABEL, has_image_suffix
lazy from bamboo.images.annotations import apply_annotations

# Directories that are named for the role of their files, and not for a class
ROLE_DIRECTORY = re.compile(
    r"(?i)(jpeg)?images?|imgs?|photos|pictures|raw|rgb|inputs?|originals?|thumbnails|targets?"
    r"|annotations?|labels|masks|trimaps|segmentation\w*|depth|gt|ground.?truths?"
)
# Files that cannot be images in an unsupported format
AUXILIARY_FILE = re.compile(
    r"(?i).*(\.(txt|md|[ct]sv|jsonl?|xml|ya?ml|pdf|i?py\w*|db|ini|log|pth?|ckpt|safetensors)"
    r"|readme|licen.e)"
)
# A model's outputs, which have the format of a label table
PREDICTION_FILE = re.compile(r"(?i)submission|predictions|preds(?![a-z])|^pred(iction|icted)?$")
TABLE_FILE = re.compile(r"(?i).*\.([ct]sv|jsonl|ndjson)")
ANNOTATION_FILE = re.compile(
    r"(?i).*(label|annot|meta|split|train|val|test|dev|tst|unseen|h[eo]ld.?out)"
    r".*\.(txt|[ct]sv|jsonl?|ndjson)"
)
LIST_SUFFIXES = (".txt", ".csv", ".tsv", ".json", ".jsonl", ".ndjson", ".mat", ".lst", ".xlsx")
CLASSES_ADVICE = "if they are the classes, put them all in a directory named train"


@dataclass
class SplitFiles:
    split: str
    directory: str  # relative to the root: "", or a path that ends in "/"
    image_paths: list[str]


def read_directory(root: Path, encoding: str = "utf-8") -> SourceContents:
    paths = sorted(walk_files(root))
    image_paths = [path for path in paths if has_image_suffix(path)]
    other_paths = [path for path in paths if not has_image_suffix(path)]
    image_directories = {posixpath.dirname(path) for path in image_paths}
    image_stems = {get_stem(path) for path in image_paths}
    side_paths = [
        path
        for path in other_paths
        if get_stem(path) not in image_stems and not PREDICTION_FILE.search(get_stem(path))
    ]

    contents = SourceContents()
    labels_by_split: dict[str, LabelsByPath] = defaultdict(dict)
    table_paths: set[str] = set()
    for files in group_by_split(root, image_paths, contents):
        base, labels = read_class_directories(root, files, other_paths, contents)
        labels_by_split[files.split].update(labels)
        table_paths.update(find_annotation_tables(side_paths, base, image_directories))

    used_table_paths: set[str] = set()
    if table_paths:
        used_table_paths = apply_annotations(
            root, sorted(table_paths), labels_by_split, encoding=encoding, contents=contents
        )
    unused_paths = [path for path in other_paths if path not in used_table_paths]
    has_split_list = any(map(is_split_list, used_table_paths))
    if not has_split_list and not any(labels_by_split.get(split) for split in VALIDATION_SPLITS):
        for path in filter(is_split_list, side_paths):
            raise UserError(
                f"{root / path} looks like a list of splits, but cannot be read as one; move the "
                "images into train/ and test/, or remove the file to split them at random"
            )
        contents.split_errors += describe_held_out_images(root, chain(*labels_by_split.values()))
    contents.notes += describe_skipped(unused_paths, "file(s) that are neither images nor labels")

    for split, labels in labels_by_split.items():
        if labels:
            contents.splits[split] = make_file_collection(root, labels)
    return contents


def describe_held_out_images(root: Path, image_paths: Iterable[str]) -> list[str]:
    """Return an error if a directory mixes images such as test_0.png with other images."""
    stems_by_directory = defaultdict(list)
    for path in image_paths:
        stems_by_directory[posixpath.dirname(path)].append(get_stem(path))
    for directory, stems in stems_by_directory.items():
        held_out_stems = find_held_out_names(stems, may_be_classes=True)
        # A single test.png is not a split, and files may be named for their class.
        if 1 < len(held_out_stems) < len(stems) and not has_held_out_word(directory):
            return [
                f"{root / directory} has images that are named as held-out data: "
                f"{format_examples(held_out_stems)}; move the images into train/ and test/, "
                "or rename them"
            ]
    return []


def group_by_split(
    root: Path, image_paths: list[str], contents: SourceContents
) -> list[SplitFiles]:
    """Return `image_paths` grouped by split directory. Data with no splits is one UNSPLIT group."""
    base, paths_by_directory = strip_common_directory(image_paths, "")
    enclosing_splits = list(filter(None, map(get_exact_split, base.split("/"))))
    is_inside_train = "train" in enclosing_splits or get_exact_split(root.resolve().name) == "train"

    # Inside train/, a directory named "test" is a class, unless all its siblings are splits too.
    splits: dict[str, str] = {}
    if not is_inside_train or all(map(get_exact_split, paths_by_directory)):
        directories = [name for name in paths_by_directory if name]
        splits = find_splits(directories, root / base)
    if splits:
        skipped_paths = [*paths for name, paths in paths_by_directory.items() if name not in splits]
        contents.notes += describe_skipped(skipped_paths, "image(s) that are in no split")
        return [
            SplitFiles(split, f"{base}{name}/", paths_by_directory[name])
            for name, split in splits.items()
        ]

    if enclosing_splits:
        return [SplitFiles(enclosing_splits[-1], "", image_paths)]
    if is_inside_train:
        return [SplitFiles("train", "", image_paths)]
    check_unsplit_layout(root, base, paths_by_directory, contents)
    return [SplitFiles(UNSPLIT, "", image_paths)]


def check_unsplit_layout(
    root: Path, base: str, paths_by_directory: dict[str, list[str]], contents: SourceContents
) -> None:
    """Reject misplaced splits under `base`, and record a label error for parallel class trees."""
    children_by_directory = {}
    suspected_splits = []
    for name, paths in paths_by_directory.items():
        if not name:
            continue
        children = group_by_subdirectory(paths, f"{base}{name}/")
        children_by_directory[name] = children
        split, _ = parse_split_name(name)
        if split and len(children) > 1:
            suspected_splits.append(name)
    # Beside train/CLASS/, the advice would turn a directory of test images into a class.
    advice = "" if suspected_splits else f"; or, {CLASSES_ADVICE}"
    reject_stray_splits(
        children_by_directory, root / base, suspected_splits, advice, may_be_classes=True
    )

    # For example, color/CLASS and grayscale/CLASS
    directory_count = len(children_by_directory)
    child_counts = Counter(chain.from_iterable(children_by_directory.values()))
    shared_children = [
        name for name, count in child_counts.items() if name and count == directory_count
    ]
    if directory_count > 1 and len(shared_children) > 1:
        contents.label_errors.append(
            f"each of {format_examples(children_by_directory)} in {root / base} contains "
            f"{format_examples(shared_children)}. Pass one of them as --data; or, {CLASSES_ADVICE}"
        )


def read_class_directories(
    root: Path, files: SplitFiles, other_paths: list[str], contents: SourceContents
) -> tuple[str, LabelsByPath]:
    """Return the deepest directory that contains all of `files`, and each image's label."""
    base, paths_by_class = strip_common_directory(files.image_paths, files.directory)
    reject_role_directories(paths_by_class, root / base)

    # The directory that holds all images of a split may be its only class, or just a wrapper.
    only_class = None
    if base != files.directory and len(paths_by_class) == 1:
        only_class = Path(base).name
    labels: LabelsByPath = {}
    for name, paths in paths_by_class.items():
        labels.update(dict.fromkeys(paths, name or only_class))

    for name in paths_by_class:
        if name.lower() in ("unlabeled", "unlabelled") and len(paths_by_class) > 1:
            contents.label_errors.append(
                f"{root / base / name} is not a class; move it out of --data, or rename it"
            )

    classes_directory = base
    if only_class and files.split != UNSPLIT:
        classes_directory = base.removesuffix(f"{only_class}/")
    if classes_directory != base or "" not in paths_by_class:
        data_directories = find_data_directories(other_paths, classes_directory)
        for name in sorted(data_directories - {only_class, *paths_by_class}):
            directory = root / classes_directory / name
            contents.label_errors.append(f"{directory} is a class with no readable image")
    return base, labels


def reject_role_directories(names: Collection[str], parent: Path) -> None:
    """Raise if `names` are roles, as images/ and masks/. One, as photos/, may be a class."""
    roles = {name.lower() for name in names if ROLE_DIRECTORY.fullmatch(name)}
    is_unambiguous = len(roles) > 1 or "images" in roles or "annotations" in roles
    if len(names) > 1 and is_unambiguous:
        raise UserError(
            f"{parent} has {format_examples(names)}, which are not classes; "
            "pass only the directory of the images as --data"
        )


def find_data_directories(other_paths: list[str], parent: str) -> set[str]:
    """Return the subdirectories of `parent` that may hold images in an unsupported format."""
    data_paths = [
        path
        for path in other_paths
        if path.startswith(parent) and not AUXILIARY_FILE.fullmatch(path)
    ]
    return group_by_subdirectory(data_paths, parent).keys() - {""}


def get_stem(path: str) -> str:
    return posixpath.splitext(posixpath.basename(path))[0]


def is_split_list(path: str) -> bool:
    """Return whether `path` is named as a list of validation images, or of all splits."""
    name = posixpath.basename(path).lower()
    split, _ = parse_split_name(posixpath.basename(path))
    has_split_name = split in VALIDATION_SPLITS or re.search("split|partition|setid", name)
    return bool(has_split_name) and name.endswith(LIST_SUFFIXES)


def find_annotation_tables(
    paths: list[str], base: str, image_directories: Collection[str]
) -> list[str]:
    """Return the tables among `paths` that may list the images under the directory `base`.

    Any table in `base` or above it may. Elsewhere, as in meta/, its name must say so.
    """
    table_paths = []
    for path in paths:
        directory, separator, name = path.rpartition("/")
        is_above = base.startswith(directory + separator)
        is_named = ANNOTATION_FILE.fullmatch(name) is not None
        if (is_above and (is_named or TABLE_FILE.fullmatch(name))) or (
            is_named and directory not in image_directories
        ):
            table_paths.append(path)
    return table_paths


def make_file_collection(root: Path, labels: LabelsByPath) -> ImageCollection:
    class_names = {label for label in labels.values() if label}
    classes = sorted(class_names, key=get_natural_sort_key)
    index_by_class: dict[str | None, int] = {name: index for index, name in enumerate(classes)}
    paths = sorted(labels)
    class_indices = [index_by_class.get(labels[path], NO_LABEL) for path in paths]
    return ImageCollection(
        # One array of bytes, because a million Python strings would be copied into every worker
        items=np.array([os.fsencode(path) for path in paths], "S"),
        labels=np.array(class_indices, np.int64),
        classes=classes,
        root=root,
    )
