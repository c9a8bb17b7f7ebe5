"""--pack: decode and downscale every image once, and cache the pixels in one file."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from itertools import batched
from pathlib import Path

import numpy as np
from PIL import Image
from tqdm import tqdm

from bamboo import UserError
from bamboo.datasets.hashing import compute_fingerprint
from bamboo.files import get_cache_directory, lock_directory
from bamboo.images.collection import ImageCollection
from bamboo.images.decoding import read_image
from bamboo.images.pack_file import PACK_SUFFIX, write_pack_file
from bamboo.terminal import print_lines

CHUNK_SIZE = 256  # limits the number of decoded images in memory


def pack_images(images: ImageCollection, short_side: int) -> ImageCollection:
    """Return `images` backed by a pack file in which no short side exceeds `short_side`."""
    if not images.root:
        raise UserError("--pack needs a directory of images; an array is already in memory")
    path = get_pack_path(images, short_side)
    with lock_directory(path.parent):
        if not path.exists():
            print_lines(f"packing {len(images):,} images into {path}")
            downscaled = iterate_downscaled(images, short_side)
            progress = tqdm(downscaled, total=len(images), disable=None)
            write_pack_file(path, progress, image_count=len(images))
    return replace(images, pack_path=path)


def get_pack_path(images: ImageCollection, short_side: int) -> Path:
    conversion = images.pixel_conversion
    # These bytes are part of the cache key: changing them orphans every existing pack file.
    levels = (conversion.background, conversion.white_level)
    conversion_key = b"Tones(clear=%r, white=%r)" % levels
    if conversion.black_level:
        conversion_key += b", black=%r" % conversion.black_level
    fingerprint = compute_fingerprint(images.hashes, np.frombuffer(conversion_key, np.uint8))
    return get_cache_directory() / "photos" / f"{fingerprint}-{short_side}{PACK_SUFFIX}"


def iterate_downscaled(images: ImageCollection, short_side: int) -> Iterator[Image.Image | None]:
    read_index = partial(read_downscaled, images, short_side=short_side)
    with ThreadPoolExecutor() as executor:
        for indices in batched(range(len(images)), CHUNK_SIZE, strict=False):
            yield from executor.map(read_index, indices)


def read_downscaled(images: ImageCollection, index: int, short_side: int) -> Image.Image | None:
    image = read_image(
        images.get_path(index),
        min_size=2 * short_side,
        pixel_conversion=images.pixel_conversion,
    )
    if image is None or min(image.size) <= short_side:
        return image
    scale = short_side / min(image.size)
    width = round(scale * image.width)
    height = round(scale * image.height)
    return image.resize((width, height))
