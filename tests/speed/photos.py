"""The JPEG files that the image rows read: a sample of --photos, or synthetic ones."""

import shutil
from pathlib import Path

import numpy as np
from PIL import Image
from support.datasets import list_images

PHOTO_COUNT = 100


def prepare_photo_paths(cfg, temporary_directory):
    """Return PHOTO_COUNT evenly spaced files of --photos. Without that flag, write them."""
    if cfg.photos:
        photos = list_images(Path(cfg.photos))
        return [photos.get_path(index) for index in photos.get_spaced_indices(PHOTO_COUNT)]

    rng = np.random.default_rng(0)
    paths = [temporary_directory / f"synthetic{index}.jpg" for index in range(PHOTO_COUNT)]
    for path in paths:
        low_resolution = rng.integers(0, 256, (75, 100, 3), np.uint8)
        Image.fromarray(low_resolution).resize((500, 375)).save(path, quality=90)
    return paths


def prepare_photo_dataset(cfg, temporary_directory):
    """Return a directory that has the photos in two class subdirectories."""
    dataset_directory = temporary_directory / "classes"
    if dataset_directory.exists():
        return dataset_directory
    for index, path in enumerate(prepare_photo_paths(cfg, temporary_directory)):
        class_directory = dataset_directory / str(index % 2)
        class_directory.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, class_directory)
    return dataset_directory
