"""Datasets that are stored as arrays in an .npz file, such as the bundled one."""

from pathlib import Path

import numpy as np

from bamboo import UserError
from bamboo.datasets.label_parser import Label, find_missing_markers
from bamboo.datasets.messages import describe_skipped
from bamboo.datasets.split_columns import SPLIT_HEADER, is_split_indicator
from bamboo.datasets.splits import has_held_out_word, parse_split_name
from bamboo.images.collection import ImageCollection
from bamboo.images.contents import UNSPLIT, SourceContents
from bamboo.images.decoding import NO_LABEL

CHANNEL_COUNTS = (1, 3)
MIN_IMAGE_SIZE = 4


def read_npz(path: Path) -> SourceContents:
    arrays = load_arrays(path)
    image_keys, label_keys = find_array_keys(list(arrays))
    if "train" not in image_keys:
        raise UserError(f"{path} has no array named 'images', only {sorted(arrays)}")

    contents = SourceContents()
    for split, image_key in image_keys.items():
        pixels = convert_to_pixels(arrays[image_key], location=f"{path}: {image_key}")
        contents.splits[split] = ImageCollection(
            items=pixels, labels=np.full(len(pixels), NO_LABEL), classes=[]
        )
        label_key = label_keys.get(split)
        if label_key is None or is_unlabeled(arrays[label_key]):
            continue
        try:
            contents.splits[split] = make_labeled_collection(
                pixels,
                labels=arrays[label_key],
                class_names=arrays.get("classes"),
                location=f"{path}: {label_key}",
            )
        except UserError as error:
            contents.label_errors.append(str(error))

    unused_keys = arrays.keys() - {"classes", *image_keys.values(), *label_keys.values()}
    contents.notes += describe_skipped(sorted(unused_keys), "array(s) with unknown names")
    if len(image_keys) == 1:
        contents.split_errors += [
            f"{path}: the array {key!r} appears to define a split; store the splits as "
            "train_images, train_labels, test_images and test_labels, or delete the array"
            for key in sorted(unused_keys)
            if is_split_array(key, arrays[key])
        ]
        if parse_split_name(image_keys["train"])[0] is None:
            contents.splits = {UNSPLIT: contents.splits["train"]}
    return contents


def is_split_array(key: str, array: np.ndarray) -> bool:
    """Return whether `array` is like test_idx, train_mask, fold, or a column of split words."""
    if has_held_out_word(key) or parse_split_name(key)[0] or SPLIT_HEADER.fullmatch(key.lower()):
        return True
    if array.dtype.kind == "S":
        array = np.strings.decode(array, errors="replace")
    return array.dtype.kind == "U" and is_split_indicator(key, np.unique(array).tolist())


def load_arrays(path: Path) -> dict[str, np.ndarray]:
    try:
        with np.load(path) as archive:
            return {key: np.asarray(archive[key]) for key in archive}
    except Exception as error:  # a corrupt archive can fail in any part of numpy's reader
        raise UserError(
            f"--data {path} is neither a directory of images nor an .npz of plain arrays"
        ) from error


def find_array_keys(keys: list[str]) -> tuple[dict[str, str], dict[str, str]]:
    """Return the image and the label key of each split, from `keys` like val_images or y_test."""
    image_keys = {}
    label_keys = {}
    for key in keys:
        split, remainder = parse_split_name(key)
        if remainder in ("x", "") and (split or key.lower() in ("images", "x")):
            image_keys[split or "train"] = key
        elif remainder in ("y", "label", "labels"):
            label_keys[split or "train"] = key
    return image_keys, label_keys


def is_unlabeled(labels: np.ndarray) -> bool:
    return np.unique(labels).tolist() == [NO_LABEL]


def convert_to_pixels(array: np.ndarray, location: str) -> np.ndarray:
    """Return `array` as uint8 (count, height, width, channels). `location` names it in errors."""
    array = convert_to_channels_last(array, location)
    if array.dtype == np.uint8 or not len(array):
        return np.ascontiguousarray(array, np.uint8)
    if array.dtype.kind not in "biuf":
        raise UserError(f"{location} has dtype {array.dtype}; expected numbers")

    minimum = array.min()
    maximum = array.max()
    if minimum >= 0 and maximum <= 1:
        scaled = array * np.float32(255)
        return np.ascontiguousarray(scaled.round(), np.uint8)
    if minimum >= 0 and maximum <= 255:
        rounded = array.round()
        # Small fractional values are probably on another scale.
        if maximum > 16 or (array == rounded).all():
            return np.ascontiguousarray(rounded, np.uint8)
    raise UserError(
        f"{location} has values from {minimum:g} to {maximum:g}; expected 0 to 255, or 0 to 1"
    )


def convert_to_channels_last(array: np.ndarray, location: str) -> np.ndarray:
    original_shape = array.shape
    if array.ndim == 3:
        array = array[..., None]
    if array.ndim == 4:
        if array.shape[1] in CHANNEL_COUNTS and array.shape[3] not in CHANNEL_COUNTS:
            array = array.transpose(0, 2, 3, 1)
        _, height, width, channels = array.shape
        if channels in CHANNEL_COUNTS and min(height, width) >= MIN_IMAGE_SIZE:
            return array
    raise UserError(
        f"{location} has shape {original_shape}; expected (count, height, width), "
        f"optionally with 1 or 3 channels, and a height and width of at least {MIN_IMAGE_SIZE}"
    )


def make_labeled_collection(
    pixels: np.ndarray, *, labels: np.ndarray, class_names: np.ndarray | None, location: str
) -> ImageCollection:
    """Label `pixels` with `labels`, which are names, or integers that may index `class_names`."""
    image_count = len(pixels)
    if labels.shape not in ((image_count,), (image_count, 1)):
        raise UserError(f"{location} has shape {labels.shape}, for {image_count} images")
    if labels.dtype.kind == "f":
        is_integer = np.isfinite(labels) & (labels == labels.round())
        if not is_integer.all():
            raise UserError(f"{location} must be integers or class names")
        labels = labels.astype(np.int64)

    classes, class_indices = np.unique(labels.ravel(), return_inverse=True)
    if class_names is not None and classes.dtype.kind in "iu":
        is_out_of_range = (classes < 0) | (classes >= class_names.size)
        if is_out_of_range.any():
            max_label = class_names.size - 1
            raise UserError(f"{location} must be from 0 to {max_label}, to index 'classes'")
        classes = class_names.ravel()[classes]
    if classes.dtype.kind == "S":
        classes = np.strings.decode(classes, errors="replace")
    markers = find_missing_markers(Label(str(name), Path(), 0) for name in classes)
    if markers or {str(name) for name in classes} == {"-1", "0", "1"}:
        marker = min(markers, default="-1")
        raise UserError(f"{location} has {marker!r}, a missing label; remove or relabel its images")
    return ImageCollection(
        items=pixels, labels=class_indices, classes=[str(name) for name in classes]
    )


def merge_classes(images: ImageCollection, class_count: int) -> ImageCollection:
    """Return `images` with each label taken modulo `class_count`."""
    classes = [" or ".join(images.classes[label::class_count]) for label in range(class_count)]
    return ImageCollection(items=images.items, labels=images.labels % class_count, classes=classes)
