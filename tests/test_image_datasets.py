"""Batches of image files: preprocessing, corrupt files, --pack and DataLoader workers."""

import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from support.commands import get_user_error, train
from support.datasets import (
    IDENTITY_IMAGE_CONFIG,
    find_integers,
    list_images,
    make_image_names,
    write_images,
)
from support.runs import read_result

from bamboo.images.augment import Augmentation
from bamboo.images.datasets import TrainingImageDataset, ValidationImageDataset
from bamboo.images.packing import pack_images
from bamboo.images.preprocessing import infer_image_config
from bamboo.images.sources import load_image_splits
from bamboo.train.loader import Loader
from model import ImageConfig

CPU = torch.device("cpu")


def make_training_dataset(images, pack_size=None, **augmentation):
    return TrainingImageDataset(
        images,
        IDENTITY_IMAGE_CONFIG,
        augmentation=Augmentation(**augmentation),
        seed=0,
        pack_size=pack_size,
    )


# Preprocessing


@pytest.mark.parametrize(
    ("file_size", "size_flag", "patch_flag", "expected_size", "expected_patch"),
    [
        pytest.param((28, 28), None, None, 28, 7, id="mnist"),
        pytest.param((32, 48), None, None, 32, 8, id="non-square"),
        pytest.param((500, 375), None, None, 64, 8, id="photo"),
        pytest.param((28, 28), None, 4, 28, 4, id="explicit-patch"),
        pytest.param((30, 30), 96, None, 96, 12, id="explicit-size"),
    ],
)
def test_image_and_patch_size_are_inferred(
    tmp_path, file_size, size_flag, patch_flag, expected_size, expected_patch
):
    write_images(tmp_path, ["a.png", "b.png"], file_size)
    images = load_image_splits(str(tmp_path)).train

    config = infer_image_config(
        images, size=size_flag, patch=patch_flag, use_imagenet_statistics=False
    )

    assert config.size == expected_size
    assert config.patch == expected_patch


def test_on_device_normalization_matches_formula(tmp_path):
    config = ImageConfig(size=16, patch=4, mean=(0.1, 0.5, 0.7), std=(0.2, 0.3, 0.9))
    images = list_images(write_images(tmp_path, ["a.png", "b.png"]))
    pixels = np.stack([images.read(0), images.read(1)])
    expected = (pixels / 255 - config.mean) / config.std

    batch = ValidationImageDataset(images, config)[range(2)].to(CPU)

    np.testing.assert_allclose(batch.inputs.permute(0, 2, 3, 1), expected, atol=1e-5)


def test_flip_is_default_only_for_builtin_datasets(images_path, tmp_path):
    bundled_run = train("train_vit.py", tmp_path / "bundled", steps=0)
    user_run = train("train_vit.py", tmp_path / "user", data=images_path, steps=0)

    assert read_result(bundled_run)["identity"]["settings"]["flip"] is True
    assert read_result(user_run)["identity"]["settings"]["flip"] is False


# Corrupt files


def test_corrupt_images_are_reported_and_skipped_in_validation(tmp_path, capsys):
    for split in ("train", "val"):
        write_images(tmp_path, [f"{split}/{name}/x.png" for name in "abc"])
        (tmp_path / split / "b/x.png").write_bytes(b"not an image")

    splits = load_image_splits(str(tmp_path))
    batch = ValidationImageDataset(splits.validation, IDENTITY_IMAGE_CONFIG)[range(3)]

    note = splits.summarize()[1]
    assert find_integers(note) == [1]
    assert "train/b/x.png" in note
    assert batch.labels.tolist() == [0, 2]
    assert capsys.readouterr().err.count("val/b/x.png") == 1


def test_corrupt_image_is_replaced_by_next_in_training(tmp_path, capsys):
    write_images(tmp_path, ["a.png", "b.png", "c.png"])
    (tmp_path / "b.png").write_bytes(b"not an image")
    images = list_images(tmp_path)
    images.labels[:] = range(3)

    batch = make_training_dataset(images)[range(3)]

    assert sorted(batch.labels.tolist()) == [0, 2, 2]
    assert capsys.readouterr().err.count("b.png") == 1


@pytest.mark.parametrize("script", ["train_vit.py", "pretrain_mae.py"])
def test_unreadable_validation_image_is_counted_in_result(tmp_path, capsys, script):
    names = make_image_names("train/a", "train/b", "val/a", "val/b", count=5)
    root = write_images(tmp_path / "dataset", names)
    path = root / "val/a/0.png"
    path.write_bytes(path.read_bytes()[:200])

    result = read_result(train(script, tmp_path / "run", data=root))

    assert result["examples"] == 9
    assert result["unreadable"] == 1
    assert "unreadable 1" in capsys.readouterr().out  # the metric's key and value


def test_many_unreadable_training_images_are_rejected():
    root = write_images(Path("dataset"), make_image_names("train/a", "val/a", "val/b", count=5))
    (root / "train/b").mkdir()
    for name in "vwxyz":
        (root / f"train/b/{name}.HEIC").write_bytes(b"....ftypheic")

    message = get_user_error(train, "train_vit.py", "run", data=root)

    assert find_integers(message) == [5, 10]
    assert "train/b/v.HEIC" in message


# --pack


@pytest.fixture
def bitmap_directory(tmp_path, monkeypatch):
    """Nine bitmaps, of which 3.bmp is corrupt, and an empty cache."""
    monkeypatch.setenv("BAMBOO_CACHE", str(tmp_path / "cache"))
    root = write_images(tmp_path / "dataset", [f"{index}.bmp" for index in range(9)], (30, 20))
    (root / "3.bmp").write_bytes(b"corrupt")
    return root


def load_two_epochs(root, pack_size=None):
    images = list_images(root)
    dataset = make_training_dataset(images, pack_size, crop_area=0.3, flip=True, randaugment=9)
    return dataset[range(2 * len(images))].inputs


def test_pack_is_written_once_and_gives_same_batches(bitmap_directory, tmp_path, capsys):
    expected = load_two_epochs(bitmap_directory)

    first_inputs = load_two_epochs(bitmap_directory, pack_size=20)
    (pack_path,) = (tmp_path / "cache").rglob("*.pack*")
    first_stat = pack_path.stat()
    second_inputs = load_two_epochs(bitmap_directory, pack_size=20)

    assert first_inputs.equal(expected)
    assert second_inputs.equal(expected)
    assert pack_path.stat().st_ino == first_stat.st_ino  # an atomic rewrite changes the inode
    assert capsys.readouterr().out.count(str(pack_path)) == 1


def test_pack_is_invalidated_by_edit_of_same_file_size(bitmap_directory):
    original_inputs = load_two_epochs(bitmap_directory, pack_size=20)
    Image.new("RGB", (30, 20)).save(bitmap_directory / "0.bmp")

    actual = load_two_epochs(bitmap_directory, pack_size=20)

    assert actual.equal(load_two_epochs(bitmap_directory))
    assert not actual.equal(original_inputs)


def test_packed_images_are_downscaled_and_not_pickled(bitmap_directory):
    images = pack_images(list_images(bitmap_directory), short_side=10)

    assert images.read(1).shape == (10, 15, 3)
    assert images.read(3) is None
    assert len(pickle.dumps(images)) < 1000


# Workers


@pytest.fixture
def spawn_start_method():
    previous_method = torch.multiprocessing.get_start_method()
    torch.multiprocessing.set_start_method("spawn", force=True)
    yield
    torch.multiprocessing.set_start_method(previous_method, force=True)


@pytest.mark.usefixtures("spawn_start_method")
def test_augmentation_depends_on_epoch_but_not_on_workers(tmp_path):
    write_images(tmp_path, [f"{index}.png" for index in range(5)], (30, 20))
    images = load_image_splits(str(tmp_path)).train
    dataset = make_training_dataset(images, crop_area=0.2, flip=True, randaugment=9, erase=0.5)
    position_ranges = [range(start, start + 2) for start in range(0, 8, 2)]

    def load_inputs(worker_count):
        loader = Loader(CPU, micro_batch_size=2, worker_count=worker_count)
        return torch.cat([batch.inputs for batch in loader.load_batches(dataset, position_ranges)])

    expected = load_inputs(worker_count=0)
    actual = load_inputs(worker_count=2)

    assert len(expected.unique(dim=0)) == 8  # two epochs of four images
    assert actual.equal(expected)
