"""The deterministic preprocessing of a model's input: its size, center crop and normalization."""

import numpy as np
from PIL import Image

from bamboo import UserError
from bamboo.images.collection import ImageCollection
from bamboo.images.decoding import to_array, to_pil_image
from model import ImageConfig

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)
SAMPLE_COUNT = 256  # images from which the size and the statistics are inferred
MAX_INFERRED_SIZE = 64
MIN_STD = 0.01


def make_imagenet_config(size: int, patch: int) -> ImageConfig:
    """Return the preprocessing that MAE uses for ImageNet."""
    crop_fraction = 224 / 256 if size <= 224 else 1.0
    return ImageConfig(
        size=size, patch=patch, mean=IMAGENET_MEAN, std=IMAGENET_STD, center=crop_fraction
    )


def infer_image_config(
    images: ImageCollection, *, size: int | None, patch: int | None, use_imagenet_statistics: bool
) -> ImageConfig:
    """Return the preprocessing for `images`, inferring `size` and `patch` if they are None."""
    samples = read_samples(images)
    if not size:
        size = infer_image_size(samples, patch)
    if not patch:
        patch = max(1, size // get_default_grid(size))
    if use_imagenet_statistics:
        return make_imagenet_config(size, patch)
    mean, std = compute_channel_statistics(samples)
    return ImageConfig(size=size, patch=patch, mean=mean, std=std)


def read_samples(images: ImageCollection) -> list[Image.Image]:
    samples = []
    for index in images.get_spaced_indices(SAMPLE_COUNT):
        pixels = images.read(index, min_size=2 * MAX_INFERRED_SIZE)
        if pixels is not None:
            samples.append(to_pil_image(pixels))
    if not samples:
        raise UserError(f"none of the images sampled from {images.root} could be read")
    return samples


def get_default_grid(size: float) -> int:
    """Return the default number of patches along each axis of an image of `size` pixels."""
    return 4 if size <= 32 else 8


def infer_image_size(samples: list[Image.Image], patch: int | None) -> int:
    """Return the median short side of `samples`, capped and rounded to fit the patch grid."""
    short_sides = [min(image.size) for image in samples]
    size = min(MAX_INFERRED_SIZE, float(np.median(short_sides)))
    multiple = patch or get_default_grid(size)
    return max(1, round(size / multiple)) * multiple


def compute_channel_statistics(
    samples: list[Image.Image],
) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """Return the mean and standard deviation of each channel of `samples`, on a scale of 0 to 1."""
    crop_size = min(MAX_INFERRED_SIZE, *samples[0].size)
    crop_config = ImageConfig(size=crop_size, patch=1, mean=(), std=())
    crops = [to_array(center_crop(image, crop_config)) for image in samples]
    pixels = np.stack(crops) / 255  # (count, size, size, C)
    mean = pixels.mean(axis=(0, 1, 2)).round(4)
    std = pixels.std(axis=(0, 1, 2)).round(4).clip(MIN_STD)
    return tuple(mean.tolist()), tuple(std.tolist())


def center_crop(image: Image.Image, config: ImageConfig) -> Image.Image:
    """Resize the short side to `config.size / config.center` and crop the center, in one pass."""
    size = config.size
    width, height = image.size
    resized_short_side = round(size / config.center)
    if config.squash:
        resized_width = resized_short_side
        resized_height = resized_short_side
    else:
        short_side = min(width, height)
        resized_width = resized_short_side * width // short_side
        resized_height = resized_short_side * height // short_side
    left = (resized_width - size) // 2
    top = (resized_height - size) // 2
    source_box = (
        left * width / resized_width,
        top * height / resized_height,
        (left + size) * width / resized_width,
        (top + size) * height / resized_height,
    )
    return image.resize((size, size), config.resample, source_box)
