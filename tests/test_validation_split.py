"""Selecting the validation split by content hash, so that duplicates cannot leak into it."""

import os
import shutil
from unittest.mock import patch

import numpy as np
import pytest
from PIL import Image
from support.datasets import find_integers, load_labeled_images, make_image_names, write_images

from bamboo.datasets.hashing import hash_bytes
from bamboo.datasets.splits import select_validation_mask
from bamboo.images.sources import load_image_splits


def make_hashes(rng, count):
    return np.array([hash_bytes(rng.bytes(8)) for _ in range(count)])


def read_file_contents(images):
    return {images.get_path(index).read_bytes() for index in range(len(images))}


@pytest.mark.parametrize("seed", range(20))
def test_split_of_example_depends_only_on_its_hash(seed):
    rng = np.random.default_rng(seed)
    hashes = make_hashes(rng, 3000)
    resampled_indices = rng.integers(3000, size=rng.integers(200, 6000))

    validation_mask = select_validation_mask(hashes)
    resampled_mask = select_validation_mask(hashes[resampled_indices])
    tuning_mask = select_validation_mask(hashes[~validation_mask], for_tuning=True)

    assert np.array_equal(resampled_mask, validation_mask[resampled_indices])
    assert 0.08 < validation_mask.mean() < 0.12
    assert 0.08 < tuning_mask.mean() < 0.12


def test_small_dataset_validates_on_tenth_of_distinct_hashes():
    rng = np.random.default_rng(0)
    for distinct_count in range(1, 100):
        hashes = np.tile(make_hashes(rng, distinct_count), 3)

        assert select_validation_mask(hashes).sum() == 3 * max(1, distinct_count // 10)


def test_previous_training_split_can_be_split_again():
    hashes = np.random.default_rng(0).integers(0, 2**63, 2000)
    train_hashes = hashes[~select_validation_mask(hashes)]

    assert select_validation_mask(train_hashes).sum() == len(train_hashes) // 10


def test_duplicates_share_split_regardless_of_path(tmp_path):
    root = write_images(tmp_path / "labeled", make_image_names("a", "b", count=60))
    flat_root = tmp_path / "flat"
    flat_root.mkdir()
    for index, path in enumerate(sorted(root.glob("*/*"))):
        shutil.copy(path, path.with_stem(f"copy {index}"))
        shutil.copy(path, flat_root / f"{index}.png")

    splits = load_labeled_images(root)
    flat_splits = load_image_splits(str(flat_root))

    validation_contents = read_file_contents(splits.validation)
    assert len(splits.train + splits.validation) == 240
    assert validation_contents.isdisjoint(read_file_contents(splits.train))
    assert validation_contents == read_file_contents(flat_splits.validation)


def test_only_duplicates_of_validation_images_are_excluded_from_training(tmp_path):
    root = write_images(tmp_path, make_image_names("train/ant", "train/owl", "test/ant"))
    shutil.copy(root / "test/ant/0.png", root / "train/ant/leak.png")
    shutil.copy(root / "train/owl/0.png", root / "train/owl/repeat.png")

    splits = load_labeled_images(root)

    assert len(splits.train) == 9
    assert len(splits.validation) == 4
    _, duplicate_note, missing_class_note = splits.summarize(splits.train.classes)
    assert find_integers(duplicate_note) == [1]
    assert "train/ant/leak.png" in duplicate_note
    assert "owl" in missing_class_note  # which has no validation example


def test_tuning_splits_only_training_images(tmp_path):
    train_names = make_image_names("train/a", count=20)
    write_images(tmp_path, train_names + make_image_names("val/a", count=20))

    splits = load_image_splits(str(tmp_path), tuning=True)

    assert sorted(splits.train.get_names() + splits.validation.get_names()) == sorted(train_names)
    assert len(splits.validation) == 2


def test_only_edited_file_is_rehashed_and_changes_fingerprint(tmp_path):
    root = write_images(tmp_path / "dataset", [f"{index}.bmp" for index in range(200)])
    original_fingerprint = load_image_splits(str(root)).fingerprint
    path = root / "7.bmp"
    original_stat = path.stat()
    Image.new("RGB", (16, 16)).save(path)
    os.utime(path, ns=(original_stat.st_atime_ns, original_stat.st_mtime_ns))
    assert path.stat().st_size == original_stat.st_size

    with patch("bamboo.images.scanning.read_value_range", return_value=(0, 1)) as read_value_range:
        new_fingerprint = load_image_splits(str(root)).fingerprint
        cached_fingerprint = load_image_splits(str(root)).fingerprint

    assert new_fingerprint != original_fingerprint
    assert cached_fingerprint == new_fingerprint
    assert read_value_range.call_count == 1
