"""The file format of --pack: each image's raw RGB pixels in order, followed by an index.

The index is an int64 array with one row of (offset, height, width) for each image. The row of a
corrupt image is all zeros.
"""

from collections.abc import Iterable
from functools import cache
from pathlib import Path

import numpy as np
from PIL import Image

from bamboo.files import open_atomic
from bamboo.images.decoding import Pixels

PACK_SUFFIX = ".pack1"  # ends with the format number
INDEX_ROW_BYTES = 3 * 8


def write_pack_file(path: Path, images: Iterable[Image.Image | None], image_count: int) -> None:
    index_rows = np.zeros((image_count, 3), np.int64)
    with open_atomic(path) as file:
        for index, image in enumerate(images):
            if image is not None:
                index_rows[index] = (file.tell(), image.height, image.width)
                file.write(image.tobytes())
        file.write(index_rows.tobytes())


def read_packed_image(path: Path, index: int, image_count: int) -> Pixels | None:
    """Return image `index` of the pack file at `path`, or None if it was corrupt."""
    data = memory_map(path)
    index_bytes = data[-INDEX_ROW_BYTES * image_count :]
    index_rows = index_bytes.view(np.int64).reshape(-1, 3)
    offset, height, width = index_rows[index].tolist()
    if height == 0:
        return None
    byte_count = height * width * 3
    return data[offset : offset + byte_count].reshape(height, width, 3)


@cache
def memory_map(path: Path) -> np.ndarray:
    """Map `path` once in each process, so that no copy is sent to a DataLoader worker."""
    return np.asarray(np.memmap(path, np.uint8, "r"))
