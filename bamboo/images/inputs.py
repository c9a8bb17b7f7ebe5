"""Unlabeled images that are passed to a trained model: files, directories and Pillow images."""

import os
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from bamboo import UserError
from bamboo.files import walk_files
from bamboo.images.collection import ImageCollection
from bamboo.images.decoding import (
    NO_LABEL,
    PixelConversion,
    compute_value_range,
    configure_pillow,
    convert_to_rgb,
    has_image_suffix,
    read_image,
    read_value_range,
)
from bamboo.terminal import warn_once


def is_image_file(source: str | None) -> bool:
    name = str(source)
    return has_image_suffix(name) and os.path.isfile(name)


def find_image_files(inputs: list[str]) -> list[str]:
    """Return the paths in `inputs`, with each directory replaced by the image files under it."""
    files = []
    for name in inputs:
        if not os.path.exists(name):
            raise UserError(f"{name[:200]}: no such file or directory")
        if os.path.isdir(name):
            files.extend(list_image_files(name))
        else:
            files.append(name)
    return files


def list_image_files(directory: str) -> list[str]:
    names = sorted(walk_files(Path(directory)))
    files = [str(Path(directory, name)) for name in names if has_image_suffix(name)]
    if not files:
        raise UserError(f"{directory} contains no images")
    skipped_count = len(names) - len(files)
    if skipped_count:
        warn_once(f"skipped {skipped_count:,} file(s) in {directory} that are not images")
    return files


def collect_image_files(files: list[str], pixel_conversion: PixelConversion) -> ImageCollection:
    """Return an unlabeled collection of `files`, with `pixel_conversion` fitted to them."""
    value_ranges = [read_value_range(Path(file)) for file in files]
    return ImageCollection(
        items=np.array([os.fsencode(file) for file in files], "S"),
        labels=np.full(len(files), NO_LABEL),
        classes=[],
        root=Path(),
        pixel_conversion=pixel_conversion.fit_to_ranges(value_ranges),
    )


def load_single_image(
    source: str | Path | Image.Image, pixel_conversion: PixelConversion
) -> ImageCollection:
    """Return an unlabeled collection that holds only `source`.

    A file is decoded at full size, so that its path and its Pillow image give the same pixels.
    """
    if isinstance(source, Image.Image):
        image = convert_pil_image(source, pixel_conversion)
    else:
        image = read_full_size_image(source, pixel_conversion)
    return ImageCollection(items=np.asarray(image)[None], labels=np.full(1, NO_LABEL), classes=[])


def convert_pil_image(image: Image.Image, pixel_conversion: PixelConversion) -> Image.Image:
    configure_pillow()  # the caller may have opened `image` without decoding it
    pixel_conversion = pixel_conversion.fit_to_ranges(compute_value_range(image))
    return convert_to_rgb(ImageOps.exif_transpose(image), pixel_conversion)


def read_full_size_image(source: str | Path, pixel_conversion: PixelConversion) -> Image.Image:
    if not os.path.isfile(source):
        raise UserError(f"this model takes images, and there is no file {str(source)[:200]!r}")
    path = Path(source)
    pixel_conversion = pixel_conversion.fit_to_ranges(read_value_range(path))
    image = read_image(path, pixel_conversion=pixel_conversion)
    if image is None:
        raise UserError(f"{source} cannot be read as an image")
    return image
