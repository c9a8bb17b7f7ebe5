"""An indexable collection of images, stored as an array or as files, with labels and hashes."""

import os
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from bamboo.images.decoding import DEFAULT_PIXEL_CONVERSION, PixelConversion, Pixels, read_image
from bamboo.images.pack_file import read_packed_image


@dataclass
class ImageCollection:
    """Images in memory, or, if `root` is set, files that are decoded on demand."""

    items: np.ndarray  # uint8 (count, height, width, channels), or paths relative to `root`
    labels: np.ndarray  # indices into `classes`, or NO_LABEL
    classes: list[str]
    root: Path | None = None
    hashes: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))  # of the contents
    pixel_conversion: PixelConversion = DEFAULT_PIXEL_CONVERSION
    pack_path: Path | None = None  # set by `pack_images`

    def __len__(self) -> int:
        return len(self.items)

    def __getitem__(self, indices: np.ndarray | slice) -> ImageCollection:
        hashes = self.hashes
        if len(hashes):
            hashes = hashes[indices]
        return replace(self, items=self.items[indices], labels=self.labels[indices], hashes=hashes)

    def __add__(self, other: ImageCollection) -> ImageCollection:
        """Concatenate two subsets of one dataset that have the same classes."""
        subsets = [subset for subset in (self, other) if len(subset)]
        return replace(
            self,
            items=np.concatenate([subset.items for subset in subsets]),
            labels=np.concatenate([subset.labels for subset in subsets]),
            hashes=np.concatenate([subset.hashes for subset in subsets]),
        )

    def get_names(self) -> list[str]:
        """Return each file's path relative to `root`, or "" for each image of an array."""
        if not self.root:
            return [""] * len(self)
        return [os.fsdecode(item) for item in self.items]

    def get_path(self, index: int) -> Path:
        return Path(self.root or "", os.fsdecode(self.items[index]))

    def get_spaced_indices(self, count: int) -> np.ndarray:
        """Return up to `count` indices, evenly spaced because files are sorted by class."""
        count = min(count, len(self))
        return np.linspace(0, len(self) - 1, count).round().astype(int)

    def read(self, index: int, min_size: int | None = None) -> Pixels | None:
        """Return image `index`, or None if it is corrupt. `min_size` is as in `read_image`."""
        if not self.root:
            return np.asarray(self.items[index])
        if self.pack_path:
            pixels = read_packed_image(self.pack_path, index, image_count=len(self))
            if pixels is not None:
                return pixels
            # The file was corrupt during packing. Reading it again prints the warning.
        image = read_image(self.get_path(index), min_size, self.pixel_conversion)
        if image is None:
            return None
        return np.asarray(image)
