"""Decoding of image files to upright, 8-bit RGB pixels."""

import warnings
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import BinaryIO

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image, ImageOps, UnidentifiedImageError

from bamboo import UserError
from bamboo.terminal import warn_once

type Pixels = np.ndarray  # uint8 (height, width, channels)

NO_LABEL = -1
# The value ranges of a file that cannot be opened, and of one that needs no scaling
UNREADABLE = (np.nan, np.nan)
EMPTY_RANGE = (np.inf, -np.inf)
JPEG_SUFFIXES = (".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".jp2")
COMPRESSED_SUFFIXES = (".png", ".gif", ".webp", ".avif", ".heic", ".heif")
BITMAP_SUFFIXES = (".bmp", ".tif", ".tiff", ".ppm", ".pgm", ".pbm", ".tga")
IMAGE_SUFFIXES = JPEG_SUFFIXES + COMPRESSED_SUFFIXES + BITMAP_SUFFIXES
MAX_PIXEL_COUNT = 2**28  # the largest phone photos have 200 million pixels
MIN_GRAY_LEVELS = 2


@dataclass(frozen=True)
class PixelConversion:
    """The parameters of the conversion to 8-bit RGB, shared by all images of one model."""

    background: int = 128  # gray level behind transparent pixels; black and white both show on it
    # The values that map to 255 and to 0 in a file of over 8 bits; equal if not yet known
    white_level: float = 0
    black_level: float = 0

    def fit_to_ranges(self, value_ranges: ArrayLike) -> PixelConversion:
        """Set unknown levels to the extremes of `value_ranges`, each image's minimum and maximum.

        It raises if the levels would make most of the images uniform.
        """
        ranges = np.reshape(value_ranges, (-1, 2))
        ranges = ranges[np.isfinite(ranges).all(axis=1)]
        if not len(ranges):
            return self
        black_level = self.black_level
        white_level = self.white_level
        if white_level == black_level:
            black_level = float(ranges.min())
            white_level = float(ranges.max())

        ranges = ranges[ranges[:, 0] < ranges[:, 1]]
        spans = np.diff(ranges.clip(black_level, white_level))
        if len(spans) and 255 * np.median(spans) < MIN_GRAY_LEVELS * (white_level - black_level):
            low, high = np.median(ranges, axis=0)
            raise UserError(
                f"typical images have values from {low:g} to {high:g}, which are uniform on the "
                f"scale from {black_level:g} to {white_level:g}; rescale them, or clip outliers"
            )
        return replace(self, white_level=white_level, black_level=black_level)


DEFAULT_PIXEL_CONVERSION = PixelConversion()


def has_image_suffix(path: str) -> bool:
    return path.lower().endswith(IMAGE_SUFFIXES)


@cache
def configure_pillow() -> None:
    """Let Pillow decode up to MAX_PIXEL_COUNT pixels without a warning, from the first call on.

    Both settings are process-wide, so restoring them after each image would race with the other
    decoding threads.
    """
    Image.MAX_IMAGE_PIXELS = MAX_PIXEL_COUNT // 2  # Pillow warns above this and raises above 2x
    warnings.simplefilter("ignore", Image.DecompressionBombWarning)


def open_image(file: Path | BinaryIO) -> Image.Image:
    configure_pillow()
    return Image.open(file)


def read_image(
    path: Path,
    min_size: int | None = None,
    pixel_conversion: PixelConversion = DEFAULT_PIXEL_CONVERSION,
) -> Image.Image | None:
    """Return the upright RGB image at `path`, or warn and return None if it is corrupt.

    One corrupt file must not end a long run. A JPEG is decoded at 1/2, 1/4 or 1/8 scale if its
    width and height stay at least `min_size`.
    """
    try:
        # Pillow scrambles a rotated, uncompressed TIFF if it gets a path and not a file object.
        with path.open("rb") as file, open_image(file) as image:
            if min_size:
                image.draft(None, (min_size, min_size))
            image.load()
            with suppress(Exception):  # invalid EXIF data does not affect the pixels
                ImageOps.exif_transpose(image, in_place=True)
            return convert_to_rgb(image, pixel_conversion)
    except UnidentifiedImageError:
        warn_once(f"warning: skipping {path}, which cannot be read: unknown image format")
    except Exception as error:  # Pillow's decoders raise many exception types
        warn_once(f"warning: skipping {path}, which cannot be read: {error}")
    return None


def has_high_bit_depth(image: Image.Image) -> bool:
    return image.mode.startswith(("I", "F"))


def convert_to_rgb(image: Image.Image, pixel_conversion: PixelConversion) -> Image.Image:
    """Return `image` scaled to 8 bits and composited over the background of `pixel_conversion`."""
    if has_high_bit_depth(image):  # Image.convert would clip every value above 255 to white
        black_level = pixel_conversion.black_level
        span = pixel_conversion.white_level - black_level or 2**16 - 1
        values = (np.asarray(image, np.float32) - black_level) * (255 / span)
        values = np.nan_to_num(values)
        image = Image.fromarray(values.clip(0, 255).round().astype(np.uint8))
    if image.has_transparency_data:
        gray_level = pixel_conversion.background
        background = Image.new("RGBA", image.size, (gray_level, gray_level, gray_level))
        image = Image.alpha_composite(background, image.convert("RGBA"))
    if image.mode != "RGB":
        image = image.convert("RGB")
    return image


def compute_value_range(image: Image.Image) -> tuple[float, float]:
    """Return the finite extremes of an `image` of over 8 bits. Others are not decoded."""
    if not has_high_bit_depth(image):
        return EMPTY_RANGE
    values = np.asarray(image)
    values = values[np.isfinite(values)]
    if not len(values):
        return EMPTY_RANGE
    return float(values.min()), float(values.max())


def read_value_range(file: Path | BinaryIO) -> tuple[float, float]:
    """Return `compute_value_range` of the image in `file`, or UNREADABLE."""
    try:
        with open_image(file) as image:
            return compute_value_range(image)
    except Exception:  # Pillow's decoders raise many exception types
        return UNREADABLE


def to_pil_image(pixels: Pixels) -> Image.Image:
    if pixels.shape[2] == 1:
        return Image.fromarray(pixels[:, :, 0])
    return Image.fromarray(pixels)


def to_array(image: Image.Image) -> Pixels:
    return np.atleast_3d(np.asarray(image))
