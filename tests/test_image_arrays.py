"""Image datasets in an .npz file."""

import random
from pathlib import Path

import numpy as np
import pytest
from support.commands import get_user_error
from support.datasets import load_labeled_images

from bamboo import UserError
from bamboo.images.sources import load_image_splits

DISTINCT_IMAGES = np.arange(256, dtype=np.uint8).reshape(4, 8, 8)
VALID_ARRAYS = {"images": DISTINCT_IMAGES, "labels": [0, 1, 0, 1], "classes": ["a", "b"]}


def make_noise_images(count):
    return np.random.default_rng(0).integers(0, 256, (count, 8, 8), np.uint8)


@pytest.mark.parametrize("seed", range(12))
def test_axis_order_and_dtype_do_not_change_pixels(seed):
    rng = random.Random(seed)
    channels = rng.choice([1, 3])
    height = rng.randint(4, 9)
    width = rng.randint(4, 9)
    expected = np.random.default_rng(seed).integers(0, 256, (6, height, width, channels), np.uint8)
    without_channel_axis = expected.squeeze(3) if channels == 1 else expected
    layouts = [expected, expected.transpose(0, 3, 1, 2), without_channel_axis]
    convert_images = rng.choice([np.asarray, lambda pixels: pixels / 255, np.float32, np.int64])
    images = convert_images(rng.choice(layouts))
    convert_labels = rng.choice([np.array, np.float32, np.vstack])
    labels = convert_labels([7, 10, 7, 2, 2, 10])
    validation_images = images[:2, ::-1, ::-1]
    np.savez(
        "x.npz", images=images, labels=labels, val_images=validation_images, val_labels=labels[:2]
    )

    splits = load_labeled_images("x.npz")

    assert np.array_equal(splits.train.items, expected)
    assert splits.train.classes == ["2", "7", "10"]
    assert splits.validation.labels.tolist() == [1, 2]


@pytest.mark.parametrize(
    ("image_key", "label_key"),
    [("x_{}", "y_{}"), ("{}_images", "{}_labels"), ("X_{}", "Y_{}")],
    ids=["keras", "medmnist", "uppercase"],
)
def test_common_array_names_are_recognized(image_key, label_key):
    images = (np.arange(640) % 251).astype(np.uint8).reshape(10, 8, 8)
    labels = np.arange(10)[:, None] % 2
    arrays = {
        image_key.format("train"): images,
        label_key.format("train"): labels,
        image_key.format("test"): images[:3, ::-1],
        label_key.format("test"): labels[:3],
    }
    np.savez("x.npz", **arrays)

    splits = load_labeled_images("x.npz")

    assert np.array_equal(splits.train.items[..., 0], images)
    assert splits.validation.labels.tolist() == [0, 1, 0]


def test_test_split_with_placeholder_labels_is_skipped():
    images = make_noise_images(30)
    labels = np.arange(20) % 2
    np.savez("x.npz", x_train=images[:20], y_train=labels, x_test=images[20:], y_test=[-1] * 10)

    assert len(load_labeled_images("x.npz").validation) == 2


def test_one_hot_labels_are_rejected_only_for_classification():
    np.savez("x.npz", images=make_noise_images(30), labels=np.eye(30))

    assert "(30, 30)" in get_user_error(load_labeled_images, "x.npz")
    assert len(load_image_splits("x.npz").validation) == 3


@pytest.mark.parametrize(
    ("changes", "expected_values"),
    [
        pytest.param({"images": None, "pixels": DISTINCT_IMAGES}, ["'pixels'"], id="unknown-key"),
        pytest.param({"images": np.zeros((4, 784))}, ["(4, 784)"], id="flattened-images"),
        pytest.param({"images": np.zeros((0, 8, 8)), "labels": []}, ["--data"], id="empty"),
        pytest.param({"images": DISTINCT_IMAGES / 255 - 0.5}, ["-0.5"], id="negative-pixels"),
        pytest.param({"images": np.full((4, 8, 8), np.nan)}, ["nan"], id="nan-pixels"),
        pytest.param({"images": np.array([{}] * 4)}, ["--data"], id="pickled-objects"),
        pytest.param({"labels": None}, ["labels"], id="no-labels"),
        pytest.param({"labels": np.eye(4)}, ["labels", "(4, 4)"], id="one-hot-labels"),
        pytest.param({"labels": [0.5, 1, 0, 1]}, ["labels"], id="fractional-label"),
        pytest.param({"labels": [0, 2, 0, 1]}, ["labels", "'classes'"], id="label-out-of-range"),
    ],
)
def test_invalid_array_is_rejected(changes, expected_values):
    """`changes` replaces arrays of a valid file, or deletes them where its value is None."""
    arrays = {key: array for key, array in (VALID_ARRAYS | changes).items() if array is not None}
    np.savez("invalid.npz", **arrays)
    np.savez("correct.npz", **VALID_ARRAYS)

    message = get_user_error(load_labeled_images, "invalid.npz")

    for value in ["invalid.npz", *expected_values]:
        assert value in message
    assert load_labeled_images("correct.npz").train.classes == ["a", "b"]


def test_corrupt_npz_is_rejected_or_read_unchanged():
    path = Path("x.npz")
    np.savez_compressed(path, images=DISTINCT_IMAGES)
    original = path.read_bytes()
    expected_fingerprint = load_image_splits("x.npz").fingerprint
    rng = random.Random(0)

    for _ in range(300):
        offset = rng.randrange(len(original))
        truncated = original[:offset]
        modified = truncated + rng.randbytes(1) + original[offset + 1 :]
        path.write_bytes(rng.choice([truncated, modified]))
        try:
            splits = load_image_splits("x.npz")
        except UserError as error:
            assert "x.npz" in str(error)
        else:
            assert splits.fingerprint == expected_fingerprint
