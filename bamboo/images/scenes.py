"""Synthetic scenes with ground-truth masks: tinted Fashion-MNIST objects on smooth color noise."""

from functools import cache

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from bamboo.images.decoding import Pixels
from bamboo.images.sources import BUNDLED_IMAGES_PATH
from model import ImageConfig

SCENE_SIZE = 224
MAX_OBJECT_COUNT = 3
MAX_PLACEMENT_ATTEMPTS = 20
FOREGROUND_THRESHOLD = 30  # the gray level above which a pixel belongs to the object


@cache
def load_objects() -> np.ndarray:
    """Return the validation images of the bundled dataset."""
    with np.load(BUNDLED_IMAGES_PATH) as arrays:
        return arrays["val_images"]


def make_scene(seed: int, config: ImageConfig) -> tuple[Image.Image, Tensor]:
    """Return a scene, and the instance mask of the center crop that `config` takes from it.

    The mask is (SCENE_SIZE, SCENE_SIZE), with 0 for the background and 1 to 3 for the objects.
    """
    rng = np.random.default_rng(seed)
    padded_size = round(SCENE_SIZE / config.center)  # with the margin that the crop removes
    pixels = make_background(padded_size, rng)
    margin = (padded_size - SCENE_SIZE) // 2
    crop = pixels[margin:, margin:][:SCENE_SIZE, :SCENE_SIZE]  # a view of `pixels`
    instance_mask = np.zeros((SCENE_SIZE, SCENE_SIZE), np.int64)
    object_count = rng.integers(1, MAX_OBJECT_COUNT + 1)
    for object_id in range(1, object_count + 1):
        paste_object(crop, instance_mask, object_id, rng)
    return Image.fromarray(pixels), torch.from_numpy(instance_mask)


def make_background(size: int, rng: np.random.Generator) -> Pixels:
    base_color = rng.uniform(20, 90, size=3)
    noise = rng.uniform(-20, 20, size=(6, 6, 3))
    low_resolution = Image.fromarray((base_color + noise).astype(np.uint8))
    return np.array(low_resolution.resize((size, size)))


def paste_object(
    pixels: Pixels, instance_mask: np.ndarray, object_id: int, rng: np.random.Generator
) -> None:
    """Add a random object to `pixels` and `instance_mask`, unless every attempt overlaps others."""
    for _ in range(MAX_PLACEMENT_ATTEMPTS):
        size = int(rng.integers(SCENE_SIZE // 3, 2 * SCENE_SIZE // 3))
        image = Image.fromarray(rng.choice(load_objects()))
        gray = np.array(image.resize((size, size)))
        top, left = rng.integers(SCENE_SIZE - size, size=2)
        box = np.s_[top : top + size, left : left + size]
        foreground = gray > FOREGROUND_THRESHOLD
        if not foreground.any() or instance_mask[box][foreground].any():
            continue
        tint = rng.uniform(0.4, 1, size=3)
        brightness = 100 + 0.6 * gray[foreground]
        pixels[box][foreground] = brightness[:, None] * tint / tint.max()
        instance_mask[box][foreground] = object_id
        return
