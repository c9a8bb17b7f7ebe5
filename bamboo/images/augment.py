"""The augmentations of the paper's Table 5. Each takes its randomness from an explicit `rng`."""

import math
import random
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image, ImageEnhance, ImageOps
from torch import Tensor

from bamboo.images.decoding import Pixels, to_array, to_pil_image

type Color = tuple[int, ...]
type Box = tuple[int, int, int, int]  # left, top, right, bottom

BICUBIC = Image.Resampling.BICUBIC
MAX_BOX_ATTEMPTS = 10
MAX_CROP_ASPECT_RATIO = 4 / 3
MAX_ERASE_ASPECT_RATIO = 1 / 0.3
ERASE_AREA_RANGE = (0.02, 1 / 3)
MAX_MAGNITUDE = 10  # of RandAugment


@dataclass(frozen=True)
class Augmentation:
    """The values of the flags with the same names. The defaults disable every augmentation."""

    crop_area: float = 1.0
    flip: bool = False
    randaugment: float = 0.0
    erase: float = 0.0
    mixup: float = 0.0
    cutmix: float = 0.0


# Random resized crop


def sample_box(
    width: int,
    height: int,
    area_range: tuple[float, float],
    max_aspect_ratio: float,
    rng: random.Random,
) -> Box | None:
    """Sample a box with a uniform area fraction and a log-uniform aspect ratio, if one fits."""
    for _ in range(MAX_BOX_ATTEMPTS):
        area = width * height * rng.uniform(*area_range)
        aspect_ratio = max_aspect_ratio ** rng.uniform(-1, 1)
        box_width = round(math.sqrt(area * aspect_ratio))
        box_height = round(math.sqrt(area / aspect_ratio))
        if 0 < box_width <= width and 0 < box_height <= height:
            left = rng.randint(0, width - box_width)
            top = rng.randint(0, height - box_height)
            return left, top, left + box_width, top + box_height
    return None


def sample_crop_box(
    width: int, height: int, area_range: tuple[float, float], rng: random.Random
) -> Box:
    box = sample_box(width, height, area_range, MAX_CROP_ASPECT_RATIO, rng)
    if box is not None:
        return box
    # The image is very elongated: take its center, at the nearest allowed aspect ratio.
    box_width = min(width, round(height * MAX_CROP_ASPECT_RATIO))
    box_height = min(height, round(width * MAX_CROP_ASPECT_RATIO))
    left = (width - box_width) // 2
    top = (height - box_height) // 2
    return left, top, left + box_width, top + box_height


def random_resized_crop(
    pixels: Pixels, size: int, area_range: tuple[float, float], rng: random.Random
) -> Pixels:
    """Crop a random fraction of `pixels` within `area_range`, and resize it to `size`."""
    height, width, _ = pixels.shape
    left, top, right, bottom = sample_crop_box(width, height, area_range, rng)
    crop = np.array(pixels[None, top:bottom, left:right])
    batch = torch.from_numpy(crop.transpose(0, 3, 1, 2))  # (1, C, height, width)
    # This is Pillow's bicubic filter, which torch computes several times faster.
    resized = F.interpolate(batch, size, mode="bicubic", antialias=True)
    return resized.numpy()[0].transpose(1, 2, 0)


def compute_min_source_size(size: int, min_area: float) -> int:
    """Return the short side at which the narrowest crop of `min_area` still has `size` pixels."""
    return math.ceil(size / math.sqrt(min_area * 3 / 4))


# RandAugment. An operation takes an image, a level from -1 to 1, and a color for empty corners.


def posterize(image: Image.Image, level: float, fill: Color) -> Image.Image:
    dropped_bits = 4 + int(4 * abs(level))
    return image.point(lambda value: value - value % 2**dropped_bits)


def solarize(image: Image.Image, level: float, fill: Color) -> Image.Image:
    return ImageOps.solarize(image, threshold=256 - int(256 * abs(level)))


def solarize_add(image: Image.Image, level: float, fill: Color) -> Image.Image:
    offset = int(110 * abs(level))
    return image.point(lambda value: value + offset if value < 128 else value)


def adjust_color(image: Image.Image, level: float, fill: Color) -> Image.Image:
    return ImageEnhance.Color(image).enhance(1 + 0.9 * level)


def adjust_contrast(image: Image.Image, level: float, fill: Color) -> Image.Image:
    return ImageEnhance.Contrast(image).enhance(1 + 0.9 * level)


def adjust_brightness(image: Image.Image, level: float, fill: Color) -> Image.Image:
    return ImageEnhance.Brightness(image).enhance(1 + 0.9 * level)


def adjust_sharpness(image: Image.Image, level: float, fill: Color) -> Image.Image:
    return ImageEnhance.Sharpness(image).enhance(1 + 0.9 * level)


def rotate(image: Image.Image, level: float, fill: Color) -> Image.Image:
    return image.rotate(30 * level, BICUBIC, fillcolor=fill)


def shear_x(image: Image.Image, level: float, fill: Color) -> Image.Image:
    return apply_affine(image, (1, 0.3 * level, 0, 0, 1, 0), fill)


def shear_y(image: Image.Image, level: float, fill: Color) -> Image.Image:
    return apply_affine(image, (1, 0, 0, 0.3 * level, 1, 0), fill)


def translate_x(image: Image.Image, level: float, fill: Color) -> Image.Image:
    offset = 0.45 * level * image.width
    return apply_affine(image, (1, 0, offset, 0, 1, 0), fill)


def translate_y(image: Image.Image, level: float, fill: Color) -> Image.Image:
    offset = 0.45 * level * image.height
    return apply_affine(image, (1, 0, 0, 0, 1, offset), fill)


def apply_affine(image: Image.Image, matrix: tuple[float, ...], fill: Color) -> Image.Image:
    return image.transform(image.size, Image.Transform.AFFINE, matrix, BICUBIC, fillcolor=fill)


RANDAUGMENT_OPERATIONS: dict[str, Callable[[Image.Image, float, Color], Image.Image]] = {
    "AutoContrast": lambda image, level, fill: ImageOps.autocontrast(image),
    "Equalize": lambda image, level, fill: ImageOps.equalize(image),
    "Invert": lambda image, level, fill: ImageOps.invert(image),
    "Posterize": posterize,
    "Solarize": solarize,
    "SolarizeAdd": solarize_add,
    "Color": adjust_color,
    "Contrast": adjust_contrast,
    "Brightness": adjust_brightness,
    "Sharpness": adjust_sharpness,
    "Rotate": rotate,
    "ShearX": shear_x,
    "ShearY": shear_y,
    "TranslateX": translate_x,
    "TranslateY": translate_y,
}


def apply_randaugment(pixels: Pixels, magnitude: float, fill: Color, rng: random.Random) -> Pixels:
    """Sample two operations, and apply each with probability 0.5 at about `magnitude` out of 10."""
    operations = list(RANDAUGMENT_OPERATIONS.values())
    for operation in rng.choices(operations, k=2):
        if rng.random() < 0.5:
            noisy_magnitude = min(MAX_MAGNITUDE, max(0, rng.gauss(magnitude, 0.5)))
            sign = rng.choice((1, -1))
            level = sign * noisy_magnitude / MAX_MAGNITUDE
            pixels = to_array(operation(to_pil_image(pixels), level, fill))
    return pixels


# Random erasing, mixup and CutMix, which run on normalized tensors on the device


def erase_random_box(image: Tensor, seed: int) -> None:
    """Fill one box of the normalized `image` (C, size, size) with Gaussian noise, in place."""
    size = image.shape[1]
    box = sample_box(size, size, ERASE_AREA_RANGE, MAX_ERASE_ASPECT_RATIO, random.Random(seed))
    if box is None:
        return
    left, top, right, bottom = box
    region = image[:, top:bottom, left:right]
    generator = torch.Generator(image.device).manual_seed(seed)
    region.copy_(torch.randn(region.shape, generator=generator, device=image.device))


def mix_batch(
    images: Tensor, targets: Tensor, mixup: float, cutmix: float, rng: random.Random
) -> tuple[Tensor, Tensor]:
    """Mix `images` and their one-hot `targets` with the reversed batch, by mixup or CutMix.

    `mixup` and `cutmix` are each the alpha of a Beta distribution, or 0 to disable that method.
    """
    if cutmix and (not mixup or rng.random() < 0.5):
        weight = rng.betavariate(cutmix, cutmix)
        images, weight = apply_cutmix(images, weight, rng)
    else:
        weight = rng.betavariate(mixup, mixup)
        images = images.flip(0).lerp(images, weight)
    return images, targets.flip(0).lerp(targets, weight)


def apply_cutmix(images: Tensor, weight: float, rng: random.Random) -> tuple[Tensor, float]:
    """Replace a box of 1 - `weight` of each image's area with that of the reversed batch.

    Return the mixed images and the exact weight, since the border may clip the box.
    """
    size = images.shape[-1]
    half_box_size = int(size * math.sqrt(1 - weight)) // 2
    center_y = rng.randrange(size)
    center_x = rng.randrange(size)
    rows = slice(max(0, center_y - half_box_size), center_y + half_box_size)
    columns = slice(max(0, center_x - half_box_size), center_x + half_box_size)
    regions = images[:, :, rows, columns].flip(0)
    mixed = images.clone()
    mixed[:, :, rows, columns] = regions
    box_area = regions.shape[2] * regions.shape[3]
    return mixed, 1 - box_area / size**2
