"""Labeled texts, and loading them from a user's tables. docs/data.md states the rules."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from bamboo import UserError
from bamboo.datasets.hashing import compute_fingerprint, hash_json
from bamboo.datasets.label_parser import Label, find_missing_markers, infer_classes
from bamboo.datasets.labels import (
    collect_classes,
    describe_classes,
    describe_missing_classes,
    find_class_indices,
)
from bamboo.datasets.messages import describe_skipped
from bamboo.datasets.metrics import Metric, accuracy, spearman
from bamboo.datasets.numbers import is_number, parse_numbers
from bamboo.datasets.splits import is_validation_path, select_validation_mask
from bamboo.migrations import (
    LEGACY_TEXT_FINGERPRINT_LENGTH,
    select_legacy_validation_texts,
    unquote_legacy_texts,
)
from bamboo.text.sources import REVIEWS_PATH, hash_text, resolve_source
from bamboo.text.table_splits import TextRow, read_table_splits

LABEL_ADVICE = "pass --no-regression if each label is a class, or --regression for numbers"
MAX_LABEL_MAGNITUDE = 1e18  # so that its square is finite in float32


@dataclass
class TextSplit:
    texts: list[list[str]]  # one or two for each example
    labels: np.ndarray  # class indices, or regression targets

    def __len__(self) -> int:
        return len(self.texts)

    def __getitem__(self, selection: np.ndarray | slice) -> TextSplit:
        indices = np.arange(len(self))[selection]
        texts = [self.texts[index] for index in indices]
        return TextSplit(texts, self.labels[selection])

    def __add__(self, other: TextSplit) -> TextSplit:
        return TextSplit(self.texts + other.texts, np.append(self.labels, other.labels))

    @property
    def hashes(self) -> np.ndarray:
        return np.array([hash_text(*texts) for texts in self.texts], np.int64)


@dataclass
class LabeledTexts:
    name: str | None  # None for the bundled reviews
    train: TextSplit
    validation_splits: list[TextSplit]
    classes: list[str]  # empty for regression
    metric: Metric
    is_presplit: bool = True  # whether the source has its own validation split
    label_scale: tuple[float, float] = (0.0, 1.0)  # the mean and std that standardized the labels
    notes: list[str] = field(default_factory=list)
    is_benchmark: bool = False  # if so, evaluation must use every validation example
    fingerprint: str = ""

    def summarize(self) -> list[str]:
        """Return the lines that describe the dataset to the user."""
        name = self.name or REVIEWS_PATH.stem
        validation_count = sum(len(split) for split in self.validation_splits)
        task = describe_classes(self.classes) if self.classes else "regression"
        lines = [
            f"{name}: {len(self.train):,} training and {validation_count:,} validation texts; "
            f"{task}; metric: {self.metric.__name__}"
        ]
        lines += self.notes
        if len(self.train) > 0:
            validation_labels = self.validation_splits[0].labels
            lines += describe_missing_classes(self.train.labels, validation_labels, self.classes)
        return lines

    def get_contents(self) -> list[object]:
        """Return the texts, labels and classes as nested lists, the input of the fingerprint."""
        splits = []
        for split in (self.train, *self.validation_splits):
            splits.append([split.texts, split.labels.tolist()])
        return [splits, self.classes]


def load_labeled_texts(
    source: str | None,
    *,
    text_columns: Sequence[str] = ("text",),
    label_column: str = "label",
    regression: bool | None = None,
    encoding: str = "utf-8",
    previous_fingerprints: Sequence[str] = (),
    classes: list[str] | None = None,
    label_scale: Sequence[float] | None = None,
    pretraining_hashes: np.ndarray | None = None,
    is_legacy: bool = False,
) -> LabeledTexts:
    """Load the tables in `source`, or the bundled reviews, and split them if they are not split.

    `previous_fingerprints` are the data fingerprints of the runs that this one continues.
    `classes` (empty for regression) and `label_scale` are those of a trained head to evaluate;
    by default they are inferred from the labels, unless `regression` decides.
    `pretraining_hashes` are of the texts that the model was pre-trained on. `is_legacy` is as in
    `read_table_splits`.
    """
    if len(text_columns) not in (1, 2):
        raise UserError(f"--text-columns takes one or two names, not {len(text_columns)}")
    path = resolve_source(source, REVIEWS_PATH)
    name: str | None = path.resolve().name
    if path == REVIEWS_PATH:
        name = None
        encoding = "utf-8"

    notes: list[str] = []
    columns = [*text_columns, label_column]
    train_rows, validation_rows = read_table_splits(
        path, columns, encoding, notes, is_legacy=is_legacy
    )
    if is_legacy and not validation_rows and is_validation_path(path):
        validation_rows = train_rows
        train_rows = []

    labels = [row.label for row in train_rows + validation_rows]
    if classes == []:
        regression = True
    missing_markers = find_missing_markers(labels, regression) - set(classes or [])
    if is_legacy and regression:  # earlier runs trained on targets such as -999
        missing_markers = {marker for marker in missing_markers if not is_number(marker)}
    unlabeled_lines = [label.line_number for label in labels if label.text in missing_markers]
    notes += describe_skipped(unlabeled_lines, "row(s) with no label, at line")
    train_rows = [row for row in train_rows if row.label.text not in missing_markers]
    validation_rows = [row for row in validation_rows if row.label.text not in missing_markers]
    if not train_rows and not validation_rows:
        raise UserError(f"{path} has no row with both a text and a label")
    if classes is None:
        classes = choose_classes([row.label for row in train_rows or validation_rows], regression)

    # The splits are parsed together, so that all numeric labels have one format.
    examples = build_text_split(path, train_rows + validation_rows, classes)
    train = examples[: len(train_rows)]
    validation = examples[len(train_rows) :]
    raw_data = LabeledTexts(
        name=name,
        train=train,
        validation_splits=[validation],
        classes=classes,
        metric=accuracy if classes else spearman,
        is_presplit=bool(validation_rows),
        notes=notes,
    )
    legacy_data = match_legacy_split(raw_data, previous_fingerprints, label_scale)
    if legacy_data is not None:
        return legacy_data

    if raw_data.is_presplit:
        is_duplicate = np.isin(train.hashes, validation.hashes)
        lines = [train_rows[index].label.line_number for index in np.flatnonzero(is_duplicate)]
        notes += describe_skipped(lines, "training row(s) that duplicate validation rows, at line")
        train = train[~is_duplicate]
    else:
        is_validation = select_validation_rows(train, pretraining_hashes, notes)
        validation = train[is_validation]
        train = train[~is_validation]
    data = replace_splits(raw_data, train, validation, label_scale)
    data.fingerprint = compute_fingerprint(data.get_contents())
    return data


def select_validation_rows(
    examples: TextSplit, pretraining_hashes: np.ndarray | None, notes: list[str]
) -> np.ndarray:
    """Return the validation mask. Pairs keep the split of a column that was pre-trained on."""
    is_pair = len(examples.texts[0]) > 1
    if is_pair and pretraining_hashes is not None:
        for column in zip(*examples.texts, strict=True):
            hashes = np.array([hash_text(text) for text in column], np.int64)
            is_validation = select_validation_mask(hashes)
            is_pretrained = np.isin(hashes, pretraining_hashes)
            if is_pretrained.mean() > 0.5 and not is_pretrained[is_validation].any():
                notes.append("the validation rows are those of the pre-training of --init")
                return is_validation
    return select_validation_mask(examples.hashes)


def replace_splits(
    data: LabeledTexts,
    train: TextSplit,
    validation: TextSplit,
    label_scale: Sequence[float] | None,
) -> LabeledTexts:
    """Return a copy of `data` with these splits, and with regression labels standardized."""
    if data.classes:
        return replace(data, train=train, validation_splits=[validation])

    # A newly initialized head could not reach targets such as 50,000.
    if label_scale:
        mean, std = label_scale
    else:
        labels = (train or validation).labels
        mean = float(labels.mean())
        std = float(labels.std() or 1)
    train = TextSplit(train.texts, (train.labels - mean) / std)
    validation = TextSplit(validation.texts, (validation.labels - mean) / std)
    return replace(data, train=train, validation_splits=[validation], label_scale=(mean, std))


def match_legacy_split(
    raw_data: LabeledTexts, fingerprints: Sequence[str], label_scale: Sequence[float] | None
) -> LabeledTexts | None:
    """Return `raw_data` as an older run split it, if one of `fingerprints` is of such a run."""
    if not any(len(fingerprint) == LEGACY_TEXT_FINGERPRINT_LENGTH for fingerprint in fingerprints):
        return None
    splits = [raw_data.train, raw_data.validation_splits[0]]
    unquoted_splits = [replace(split, texts=unquote_legacy_texts(split.texts)) for split in splits]
    for train, validation in (splits, unquoted_splits):
        if not raw_data.is_presplit:
            is_validation = select_legacy_validation_texts(train.texts)
            validation = train[is_validation]
            train = train[~is_validation]
        data = replace_splits(raw_data, train, validation, label_scale)
        data.fingerprint = hash_json(data.get_contents(), LEGACY_TEXT_FINGERPRINT_LENGTH)
        if data.fingerprint in fingerprints:
            return data
    return None


def choose_classes(labels: list[Label], regression: bool | None) -> list[str]:
    """Return the classes of `labels`, or an empty list for regression."""
    if regression:
        return []
    if regression is None:
        classes = infer_classes(labels, LABEL_ADVICE)
    else:
        classes = collect_classes(label.text for label in labels)
    if len(classes) == 1:
        raise UserError(f"{labels[0].path} needs at least two distinct labels")
    return classes


def build_text_split(path: Path, rows: list[TextRow], classes: Sequence[str]) -> TextSplit:
    """Return `rows` with each label as an index in `classes`, or as a number if that is empty."""
    distinct_labels = list({row.label.text for row in rows})
    value_by_label: dict[str, float] = {}
    if classes:
        indices = find_class_indices(distinct_labels, classes)
        for text, index in zip(distinct_labels, indices, strict=True):
            if index >= 0:
                value_by_label[text] = index
    else:
        value_by_label = parse_numbers(set(filter(is_number, distinct_labels)), path)

    values = []
    for _, label in rows:
        value = value_by_label.get(label.text, math.nan)
        if not math.isfinite(value) or abs(value) > MAX_LABEL_MAGNITUDE:
            expected = f"one of {list(classes[:20])}" if classes else "a number"
            raise label.make_error(f"is not {expected}; correct it, or delete the row")
        values.append(value)
    dtype = np.int64 if classes else np.float32
    return TextSplit([row.texts for row in rows], np.array(values, dtype))
