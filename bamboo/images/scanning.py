"""The single pass over the image files before a run: their hashes, and which can be opened."""

import io
import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from tqdm import tqdm

from bamboo import UserError
from bamboo.datasets.hashing import hash_bytes
from bamboo.datasets.messages import describe_skipped, format_examples
from bamboo.files import get_cache_directory, make_output_directory, open_atomic
from bamboo.images.collection import ImageCollection
from bamboo.images.contents import SourceContents
from bamboo.images.decoding import read_value_range
from bamboo.terminal import warn_once

# The cache is an int64 array with one row for each file, and these columns.
METADATA_HASH = 0
CONTENT_HASH = 1
VALUE_RANGE = slice(2, 4)  # the bits of two float64
COLUMN_COUNT = 4

CHUNK_SIZE = 1024  # files between updates of the progress bar
MAX_DECODE_ATTEMPTS = 20  # for each class


def scan_files(images: ImageCollection) -> tuple[ImageCollection, np.ndarray]:
    """Return `images` with content hashes, and each file's `read_value_range`.

    The results are cached, and a file is read again only if its size or timestamps have changed.
    """
    root = os.fsencode(Path(images.root or "").resolve()) + b"/"
    rows = np.zeros((len(images), COLUMN_COUNT), np.int64)
    rows[:, METADATA_HASH] = [hash_file_metadata(root, name) for name in images.items]

    cache_path = get_cache_path(root, images)
    cached_rows = read_cache(cache_path)
    _, hit_indices, cached_indices = np.intersect1d(
        rows[:, METADATA_HASH], cached_rows[:, METADATA_HASH], return_indices=True
    )
    rows[hit_indices] = cached_rows[cached_indices]

    miss_indices = np.setdiff1d(range(len(rows)), hit_indices)
    if len(miss_indices):
        fill_rows(rows, miss_indices, images)
        write_cache(cache_path, rows)
    hashes = rows[:, CONTENT_HASH].copy()
    return replace(images, hashes=hashes), rows[:, VALUE_RANGE].copy().view(np.float64)


def hash_file_metadata(root: bytes, name: bytes) -> int:
    try:
        stat = os.stat(root + name)
    except OSError:  # the file is reported when it is read
        return hash_bytes(name)
    return hash_bytes(name + b" %d %d %d" % (stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns))


def fill_rows(rows: np.ndarray, indices: np.ndarray, images: ImageCollection) -> None:
    """Read the files at `indices`, and write their content hashes and value ranges to `rows`."""
    chunk_count = 1 + len(indices) // CHUNK_SIZE
    progress = tqdm(total=len(indices), desc="hashing images", delay=2, mininterval=2)
    with ThreadPoolExecutor(os.cpu_count()) as executor, progress:
        for chunk in np.array_split(indices, chunk_count):
            results = executor.map(partial(scan_file, images), chunk)
            rows[chunk, CONTENT_HASH:] = list(results)
            progress.update(len(chunk))


def scan_file(images: ImageCollection, index: int) -> list[int]:
    """Return the content hash and the value range of file `index`."""
    data = b""
    with suppress(OSError):
        data = images.get_path(index).read_bytes()
    value_range = np.array(read_value_range(io.BytesIO(data)), np.float64)
    return [hash_bytes(data), *value_range.view(np.int64).tolist()]


def get_cache_path(root: bytes, images: ImageCollection) -> Path:
    """Return a path that is specific to the split's directory. The items must be sorted."""
    first_and_last = images.items[[0, -1]].tolist()
    directory = root + os.path.commonpath(first_and_last)
    return get_cache_directory() / "hashes" / f"{hash_bytes(directory):x}-v2.npy"


def read_cache(path: Path) -> np.ndarray:
    try:
        return np.load(path)
    except OSError, ValueError, EOFError:  # missing or corrupt
        return np.zeros((0, COLUMN_COUNT), np.int64)


def write_cache(path: Path, rows: np.ndarray) -> None:
    try:
        make_output_directory(path.parent)
        with open_atomic(path) as file:
            np.save(file, rows)
    except UserError as error:
        warn_once(f"warning: {error}, so the next run will hash every image again")


def exclude_unreadable_images(
    images: ImageCollection, is_readable: np.ndarray, contents: SourceContents
) -> ImageCollection:
    """Return `images[is_readable]`, and record the excluded files and classes in `contents`.

    Many unreadable files raise a UserError, since the run would not be the requested one.
    """
    for indices in group_indices_by_label(images.labels):
        candidates = indices[is_readable[indices]][:MAX_DECODE_ATTEMPTS]
        if all(images.read(index, min_size=1) is None for index in candidates):
            example = images.get_path(indices[0])
            contents.label_errors.append(f"no image in the class of {example} can be read")

    unreadable_names = images[~is_readable].get_names()
    max_unreadable_count = max(3, len(images) // 5)
    if len(unreadable_names) > max_unreadable_count or not is_readable.any():
        raise UserError(
            f"{len(unreadable_names):,} of {len(images):,} images in {images.root} cannot be read: "
            f"{format_examples(unreadable_names)}. Convert or remove them"
        )
    contents.notes += describe_skipped(unreadable_names, "image(s) that cannot be read")
    return images[is_readable]


def group_indices_by_label(labels: np.ndarray) -> list[np.ndarray]:
    order = labels.argsort(stable=True)
    boundaries = np.flatnonzero(np.diff(labels[order])) + 1
    return np.split(order, boundaries)
