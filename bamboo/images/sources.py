"""From the value of --data to a training and a validation split. docs/data.md has the rules.

The modules that the bundled dataset does not need are imported lazily, to keep its startup short.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from bamboo import UserError
from bamboo.datasets.hashing import compute_fingerprint, hash_bytes
from bamboo.datasets.labels import describe_classes, describe_missing_classes, find_class_indices
from bamboo.datasets.messages import describe_skipped, format_examples
from bamboo.datasets.splits import is_held_out_path, is_validation_path, select_validation_mask
from bamboo.files import PACKAGE_DIRECTORY
from bamboo.images.arrays import merge_classes, read_npz
from bamboo.images.collection import ImageCollection
from bamboo.images.contents import UNSPLIT, SourceContents
from bamboo.images.decoding import EMPTY_RANGE, NO_LABEL, PixelConversion
lazy from bamboo.images.builtin import BUILTIN_DATASETS, fetch_dataset
lazy from bamboo.images.builtin_formats import read_builtin_dataset
lazy from bamboo.images.layouts import read_directory
lazy from bamboo.images.scanning import exclude_unreadable_images, scan_files
lazy from bamboo.migrations import (
    LEGACY_IMAGE_FINGERPRINT_LENGTH,
    compute_legacy_image_fingerprint,
    split_images_legacy,
)

BUNDLED_IMAGES_PATH = PACKAGE_DIRECTORY / "data" / "fashion-mnist.npz"


@dataclass
class ImageSource:
    path: Path
    contents: SourceContents
    is_benchmark: bool


@dataclass
class ImageSplits:
    name: str | None  # None for the bundled dataset
    train: ImageCollection
    validation: ImageCollection
    is_presplit: bool  # whether the source has its own validation split
    fingerprint: str
    is_benchmark: bool  # a benchmark's splits are used as published, with no example excluded
    is_flip_invariant: bool  # whether a horizontal flip is known to preserve the class
    contents: SourceContents

    def __str__(self) -> str:
        return self.name or BUNDLED_IMAGES_PATH.name

    @property
    def notes(self) -> list[str]:
        return self.contents.notes

    def summarize(self, classes: list[str] | None = None) -> list[str]:
        """Return lines with the split sizes, the skipped inputs and the coverage of `classes`."""
        sizes = f"{self}: {len(self.train):,} training images, {len(self.validation):,} validation"
        if not classes:
            return [sizes, *self.notes]
        lines = [f"{sizes}; {describe_classes(classes)}", *self.notes]
        if len(self.train):
            lines += describe_missing_classes(self.train.labels, self.validation.labels, classes)
        return lines

    def assign_class_indices(self, classes: list[str] | None = None) -> list[str]:
        """Make the validation labels index `classes`, matched by name, and return `classes`.

        `classes` are those of a loaded model. The default is those of the training split.
        """
        errors = self.contents.label_errors
        if not classes or (self.validation.labels == NO_LABEL).any():
            errors = self.contents.annotation_errors + errors
        if errors:
            raise UserError(errors[0])
        self.require_labels(self.validation)
        class_owner = "model"
        if not classes:
            self.require_labels(self.train)
            classes = self.train.classes
            class_owner = "training split"
        if len(classes) < 2:
            raise UserError(f"{self} has only one class, {classes[0]!r}")

        class_indices = np.array(find_class_indices(self.validation.classes, classes))
        labels = class_indices[self.validation.labels]
        unknown_labels = self.validation.labels[labels == NO_LABEL]
        if len(unknown_labels):
            name = self.validation.classes[unknown_labels[0]]
            raise UserError(
                f"{self}: the validation class {name!r} is not a class of the {class_owner}"
            )
        self.validation = replace(self.validation, labels=labels, classes=classes)
        return classes

    def require_labels(self, images: ImageCollection) -> None:
        unlabeled_indices = np.flatnonzero(images.labels == NO_LABEL)
        if not len(unlabeled_indices):
            return
        if not images.root:
            raise UserError(f"{self} lacks the labels that a classifier needs")
        path = images.get_path(int(unlabeled_indices[0]))
        raise UserError(
            f"{path} is not in a class directory; expected CLASS/image.jpg, "
            "or a table of file names and labels"
        )


def load_image_splits(
    source: str | None,
    *,
    tuning: bool = False,
    encoding: str = "utf-8",
    previous_fingerprints: Sequence[str] = (),
    pixel_conversion: PixelConversion | None = None,
    requires_train: bool = True,
) -> ImageSplits:
    """Load `source`, which is a path, a dataset name, or None for the bundled dataset.

    With `tuning`, the validation split is taken from the training split. `previous_fingerprints`
    are the data fingerprints of the resumed run and then of --init. `pixel_conversion` is that of
    a loaded model. Without `requires_train`, a validation split alone is sufficient.
    """
    image_source = read_source(source, encoding)
    train, validation = select_splits(image_source, requires_train)
    is_presplit = len(validation) > 0
    is_digits = image_source.is_benchmark and train.classes[0].isdigit()  # MNIST
    legacy_fingerprints = [
        fingerprint
        for fingerprint in previous_fingerprints
        if len(fingerprint) == LEGACY_IMAGE_FINGERPRINT_LENGTH
    ]
    if is_presplit and not requires_train and not legacy_fingerprints:
        train = train[:0]  # unused, so do not hash it

    train, train_ranges = add_hashes(train)
    validation, validation_ranges = add_hashes(validation)
    value_ranges = np.concatenate([train_ranges, validation_ranges])
    pixel_conversion = (pixel_conversion or PixelConversion()).fit_to_ranges(value_ranges)
    splits = ImageSplits(
        name=get_source_name(image_source.path),
        train=replace(train, pixel_conversion=pixel_conversion),
        validation=replace(validation, pixel_conversion=pixel_conversion),
        is_presplit=is_presplit,
        fingerprint=compute_image_fingerprint(train, validation),
        is_benchmark=image_source.is_benchmark,
        is_flip_invariant=image_source.is_benchmark and not is_digits,
        contents=image_source.contents,
    )

    if legacy_fingerprints:
        fingerprint = compute_legacy_image_fingerprint(train, validation)
        if fingerprint in legacy_fingerprints:
            is_resumed = fingerprint == previous_fingerprints[0]
            restore_legacy_splits(splits, fingerprint, tuning=tuning, is_resumed=is_resumed)
            return splits

    # These rules come after the legacy split, because earlier runs did not apply them.
    if requires_train and splits.contents.split_errors:
        raise UserError(splits.contents.split_errors[0])
    if splits.contents.splits.keys() == {UNSPLIT} and is_held_out_path(image_source.path):
        use_source_as_validation(splits, image_source.path, requires_train)
    if validation.root and is_presplit and np.isnan(validation_ranges).all():
        examples = format_examples(validation.get_names())
        raise UserError(f"none of the validation images can be read: {examples}")
    if requires_train and train.root and len(train):
        is_readable = ~np.isnan(train_ranges[:, 0])
        splits.train = exclude_unreadable_images(splits.train, is_readable, splits.contents)
    separate_validation(splits, tuning=tuning)
    if requires_train and not len(splits.train):
        raise UserError(
            f"--data {image_source.path}: no training image remains beside the validation split"
        )
    return splits


def read_source(source: str | None, encoding: str) -> ImageSource:
    """Read a path or a named dataset. An existing path takes precedence over a dataset's name."""
    if source is None:
        return read_bundled_dataset()
    path = Path(source)
    name = str(source).lower()
    builtin_name = None
    if not path.exists():
        if name == "embedded":
            return read_bundled_dataset()
        if re.fullmatch("embedded-[2-9]", name):
            return read_bundled_dataset(class_count=int(name[-1]))
        if name in BUILTIN_DATASETS:
            builtin_name = name
            path = fetch_dataset(name)
    if source == "" or not path.exists():
        raise UserError(f"--data {source}: no such file or directory")

    contents = read_builtin_dataset(path, builtin_name)
    if contents is not None:
        return ImageSource(path, contents, is_benchmark=True)
    try:
        if path.is_dir():
            return ImageSource(path, read_directory(path, encoding), is_benchmark=False)
        return ImageSource(path, read_npz(path), is_benchmark=False)
    except OSError as error:
        raise UserError(f"cannot read {error.filename or path}: {error.strerror}") from error


def read_bundled_dataset(class_count: int | None = None) -> ImageSource:
    contents = read_npz(BUNDLED_IMAGES_PATH)
    if class_count:
        for split, images in contents.splits.items():
            contents.splits[split] = merge_classes(images, class_count)
    return ImageSource(BUNDLED_IMAGES_PATH, contents, is_benchmark=True)


def get_source_name(path: Path) -> str | None:
    if path == BUNDLED_IMAGES_PATH:
        return None
    return path.resolve().name


def select_splits(
    source: ImageSource, requires_train: bool
) -> tuple[ImageCollection, ImageCollection]:
    """Return the training and validation splits of `source`. A missing one is empty.

    The validation split is `val`, or else `test`, unless only the training split has labels.
    """
    splits = {name: images for name, images in source.contents.splits.items() if len(images)}
    if not splits:
        raise UserError(f"--data {source.path}: found no images")
    if UNSPLIT in splits and source.path.is_dir() and is_validation_path(source.path):
        splits["test"] = splits.pop(UNSPLIT)
    train = splits.get("train") or splits.get(UNSPLIT)
    if train is None and requires_train:
        raise UserError(f"--data {source.path}: found only test images; pass the training data")

    if "test" in splits:
        skip_reason = None
        if "val" in splits:
            skip_reason = "because val is evaluated"
        elif train is not None and is_unlabeled_test_split(splits["test"], train.classes):
            skip_reason = "because they have no labels"
        if skip_reason:
            names = splits.pop("test").get_names()
            source.contents.notes += describe_skipped(names, f"test image(s), {skip_reason}")

    validation = splits.get("val") or splits.get("test")
    if validation is None:
        validation = next(iter(splits.values()))[:0]
    if train is None:
        train = validation[:0]
    return train, validation


def use_source_as_validation(splits: ImageSplits, path: Path, requires_train: bool) -> None:
    """Move all images of `splits` to the validation split, since `path` is named as held out."""
    if requires_train:
        raise UserError(f"--data {path} is named as test data; pass training data, or rename it")
    if not splits.is_presplit:
        splits.validation = splits.train
        splits.train = splits.train[:0]
        splits.is_presplit = True


def is_unlabeled_test_split(test: ImageCollection, train_classes: list[str]) -> bool:
    """Return whether `test` is like test/*.jpg or test/unknown/*.jpg beside labeled data."""
    if len(train_classes) < 2 or len(test.classes) > 1:
        return False
    return all(index == NO_LABEL for index in find_class_indices(test.classes, train_classes))


def add_hashes(images: ImageCollection) -> tuple[ImageCollection, np.ndarray]:
    """Return `images` with content hashes, and each image's `read_value_range`."""
    if images.root and len(images):
        return scan_files(images)
    hashes = np.array([hash_bytes(pixels) for pixels in images.items], np.int64)
    return replace(images, hashes=hashes), np.tile(EMPTY_RANGE, (len(images), 1))


def compute_image_fingerprint(*collections: ImageCollection) -> str:
    values: list[object] = []
    for images in collections:
        values += [images.hashes, images.labels, images.classes]
    return compute_fingerprint(*values)


def separate_validation(splits: ImageSplits, *, tuning: bool) -> None:
    """Update `splits` to have a validation split that shares no image with the training split."""
    if not splits.is_presplit:
        split_off_validation(splits, for_tuning=False)
    elif not splits.is_benchmark:
        is_duplicate = np.isin(splits.train.hashes, splits.validation.hashes)
        names = splits.train[is_duplicate].get_names()
        description = "training image(s) that are duplicates of validation images"
        splits.notes.extend(describe_skipped(names, description))
        splits.train = splits.train[~is_duplicate]
    if tuning:
        split_off_validation(splits, for_tuning=True)
        splits.is_presplit = True


def split_off_validation(splits: ImageSplits, *, for_tuning: bool) -> None:
    validation_mask = select_validation_mask(splits.train.hashes, for_tuning=for_tuning)
    splits.validation = splits.train[validation_mask]
    splits.train = splits.train[~validation_mask]


def restore_legacy_splits(
    splits: ImageSplits, fingerprint: str, *, tuning: bool, is_resumed: bool
) -> None:
    """Update `splits` to those of the run that recorded the legacy `fingerprint`."""
    splits.fingerprint = fingerprint
    if not splits.is_presplit:
        splits.train, splits.validation = split_images_legacy(splits.train)
    if tuning:
        splits.train, splits.validation = split_images_legacy(splits.train)
    if is_resumed:
        splits.is_flip_invariant = True  # those runs flipped every dataset
