"""Applying the labels and splits of annotation tables to the image files of a directory."""

import re
from collections import defaultdict
from collections.abc import Collection
from pathlib import Path

from bamboo import UserError
from bamboo.datasets.label_parser import Label, find_missing_markers, infer_classes
from bamboo.datasets.labels import collect_classes, normalize_label
from bamboo.datasets.messages import describe_skipped, format_examples
from bamboo.datasets.split_columns import SplitError
from bamboo.datasets.splits import (
    VALIDATION_SPLITS,
    has_held_out_word,
    parse_split_name,
    resolve_split,
)
from bamboo.images.annotation_tables import AnnotationTable, ImagePathIndex, read_annotation_table
from bamboo.images.contents import UNSPLIT, LabelsByPath, SourceContents

SHARD_DIRECTORY = re.compile(r"(?i).*(images?|part|shard|batch|chunk)[\W_]*\d+")
LABEL_FILE = re.compile(r"(?i).*label[^/]*")
LABEL_ADVICE = "use class directories; a column named class may have any number of integers"


def apply_annotations(
    root: Path,
    table_paths: list[str],
    labels_by_split: dict[str, LabelsByPath],
    *,
    encoding: str,
    contents: SourceContents,
) -> set[str]:
    """Update `labels_by_split` from the tables, and return the `table_paths` that were used."""
    labels: dict[str, list[Label]] = defaultdict(list)  # by image; "" has the rows with no image
    listed_splits: dict[str, str] = {}
    matched_lines: dict[str, dict[int, bool]] = defaultdict(dict)
    allows_codes = False
    main_split = UNSPLIT if UNSPLIT in labels_by_split else "train"

    for table_path in table_paths:
        table_split = infer_table_split(table_path)
        for split in select_annotated_splits(table_split, labels_by_split, main_split):
            # If both train/1.png and test/1.png exist, 1.png in labels.csv means the first.
            reserved_paths: Collection[str] = ()
            if not table_split and split != main_split:
                reserved_paths = labels_by_split.get(main_split, {})
            directory_labels = labels_by_split.get(split, {})
            images = ImagePathIndex(directory_labels, reserved_paths)
            table = read_table(root / table_path, images, directory_labels, encoding, contents)
            if table is None:
                continue
            if not table_split and not table.annotations[0].split:
                contents.split_errors += describe_unknown_split(root, table_path)
            has_labels = provides_labels(table, directory_labels, table_split, contents)
            allows_codes |= table.label_header.startswith(("class", "category"))
            for annotation in table.annotations:
                path = annotation.path
                listed_split = resolve_split(table_split, annotation.split)
                if has_labels:
                    labels[path or ""].append(annotation.label)
                if path and listed_split:
                    record_split(listed_splits, path, listed_split, annotation.label)
                if has_labels or listed_split:
                    lines = matched_lines[table_path]
                    line_number = annotation.label.line_number
                    lines[line_number] = lines.get(line_number, False) or bool(path)

    class_by_path = parse_labels(labels, allows_codes, contents)
    regroup_images(labels_by_split, class_by_path, listed_splits, contents)
    for table_path, lines in matched_lines.items():
        description = f"row(s) of {table_path} that name no existing image, at line"
        unmatched_lines = [number for number, is_matched in lines.items() if not is_matched]
        contents.notes += describe_skipped(unmatched_lines, description)
    return set(matched_lines)


def describe_unknown_split(root: Path, table_path: str) -> list[str]:
    """Return an error if `table_path`, a table with no split, has a name such as holdout.csv."""
    if not has_held_out_word(table_path) or "train" in table_path.lower():
        return []
    return [
        f"{root / table_path} appears to list held-out images; name it val or test, as in "
        f"val{Path(table_path).suffix}, or remove it"
    ]


def record_split(listed_splits: dict[str, str], path: str, split: str, row: Label) -> None:
    if listed_splits.setdefault(path, split) != split:
        raise SplitError(
            f"{row.path}, line {row.line_number}: {path} is listed in both "
            f"{listed_splits[path]} and {split}; keep one list for each split"
        )


def infer_table_split(table_path: str) -> str:
    """Return the split in the file name of `table_path`, or else in its nearest directory."""
    for name in reversed(table_path.split("/")):
        split, other_words = parse_split_name(name)
        if split:
            has_second_split = parse_split_name(other_words)[0]  # as in train_test_split.csv
            return UNSPLIT if has_second_split else split
    return UNSPLIT


def select_annotated_splits(
    table_split: str, splits: Collection[str], main_split: str
) -> list[str]:
    """Return the `splits` whose images a table that is named for `table_split` may list."""
    if not table_split:
        return list(splits)
    if table_split in splits:
        return [table_split]
    return [main_split]


def read_table(
    path: Path,
    images: ImagePathIndex,
    directory_labels: LabelsByPath,
    encoding: str,
    contents: SourceContents,
) -> AnnotationTable | None:
    """A table that cannot be read is a label error, unless class directories make it redundant."""
    try:
        return read_annotation_table(path, images, encoding)
    except SplitError:
        raise
    except UserError as error:
        is_label_file = path.suffix.lower() in (".csv", ".tsv") or LABEL_FILE.fullmatch(path.name)
        if is_label_file or not has_class_directories(directory_labels):
            contents.annotation_errors.append(str(error))
        return None


def has_class_directories(directory_labels: LabelsByPath) -> bool:
    names = {name for name in directory_labels.values() if name}
    return len(names) > 1 and not all(map(SHARD_DIRECTORY.fullmatch, names))


def provides_labels(
    table: AnnotationTable, directory_labels: LabelsByPath, split: str, contents: SourceContents
) -> bool:
    """Return whether the labels of `table` are used. Class directories must agree with them."""
    path = table.annotations[0].label.path
    has_directories = has_class_directories(directory_labels)
    is_label_file = not has_directories or LABEL_FILE.fullmatch(path.name)
    if table.is_ambiguous and split != "test" and is_label_file:
        names = format_examples(sorted({name for name in directory_labels.values() if name}))
        contents.annotation_errors.append(
            f"{path} lists the images in {names or 'one directory'}, but has no column named "
            "label; rename the label column"
        )
    missing_markers = find_missing_markers(row.label for row in table.annotations)
    rows = [row for row in table.annotations if row.label.text not in missing_markers]
    pairs = {
        (directory_labels[row.path], normalize_label(row.label.text)) for row in rows if row.path
    }
    directories = {directory for directory, _ in pairs}
    classes = {label for _, label in pairs}
    if len(classes) < 2:  # a test table may have a placeholder
        return bool(classes) and split != "test" and not has_directories
    if len(pairs) == len(directories) == len(classes):
        return False
    may_be_labels = table.label_header or 2 * len(classes) <= len(rows)  # not captions
    if has_directories and may_be_labels:
        contents.annotation_errors.append(
            f"the labels in {path} differ from the class directories; remove the table, "
            "or move the images into one directory"
        )
    return not has_directories


def parse_labels(
    labels_by_path: dict[str, list[Label]], allows_codes: bool, contents: SourceContents
) -> dict[str, str]:
    """Return the class of each image that has one. A problem is recorded in `contents`."""
    all_labels = [*labels for labels in labels_by_path.values()]
    missing_markers = find_missing_markers(all_labels)
    all_labels = [label for label in all_labels if label.text not in missing_markers]
    if not all_labels:
        return {}
    all_labels.sort(key=lambda label: (label.path, label.line_number))
    classes = collect_classes(label.text for label in all_labels)
    spellings = {normalize_label(name): name for name in classes}
    try:
        if not infer_classes(all_labels, LABEL_ADVICE, allows_codes):
            fraction = max(all_labels, key=lambda label: "." in normalize_label(label.text))
            raise fraction.make_error(
                "is a measurement, but an image needs a class; bin the values"
            )
    except UserError as error:
        contents.annotation_errors.append(str(error))

    class_by_path: dict[str, str] = {}
    for path, labels in labels_by_path.items():
        for label in labels:
            if path and label.text not in missing_markers:
                name = spellings[normalize_label(label.text)]
                if class_by_path.setdefault(path, name) != name:
                    reason = f"of {path} conflicts with {class_by_path[path]!r}; keep one"
                    contents.label_errors.append(str(label.make_error(reason)))
                    return {}
    empty_classes = sorted(set(spellings.values()) - set(class_by_path.values()))
    if empty_classes:
        examples = format_examples(empty_classes)
        contents.label_errors.append(f"{all_labels[0].path} has classes with no image: {examples}")
    return class_by_path


def regroup_images(
    labels_by_split: dict[str, LabelsByPath],
    class_by_path: dict[str, str],
    listed_splits: dict[str, str],
    contents: SourceContents,
) -> None:
    """Give the images of `labels_by_split` the classes and the splits that the tables list."""
    has_validation_list = any(split in VALIDATION_SPLITS for split in listed_splits.values())
    has_split_lists = has_validation_list and "train" in listed_splits.values()
    directory_splits = dict(labels_by_split)
    labels_by_split.clear()
    skipped_paths = []
    for directory_split, labels in directory_splits.items():
        is_labeled = not class_by_path.keys().isdisjoint(labels)
        is_listed = has_split_lists and directory_split == UNSPLIT
        for path, directory_label in labels.items():
            if (is_labeled and path not in class_by_path) or (
                is_listed and path not in listed_splits
            ):
                skipped_paths.append(path)
                continue
            split = resolve_split(directory_split, listed_splits.get(path, UNSPLIT))
            if has_validation_list or is_labeled:
                split = split or "train"
            else:
                split = directory_split
            labels_by_split.setdefault(split, {})[path] = class_by_path.get(path, directory_label)
    contents.notes += describe_skipped(skipped_paths, "image(s) that no table labels")
