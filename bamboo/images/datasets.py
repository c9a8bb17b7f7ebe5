"""The datasets that crop, augment and collate an ImageCollection into batches."""

import math
import random
from collections.abc import Callable, Sequence

import numpy as np
import torch

from bamboo import UserError
from bamboo.images.augment import (
    Augmentation,
    apply_randaugment,
    compute_min_source_size,
    random_resized_crop,
)
from bamboo.images.batches import ImageBatch, MixConfig
from bamboo.images.collection import ImageCollection
from bamboo.images.decoding import Pixels, to_array, to_pil_image
from bamboo.images.preprocessing import center_crop
from bamboo.train.batches import BatchDataset, sample_index
from model import ImageConfig
lazy from bamboo.images.packing import pack_images

MAX_CACHE_BYTES = 2**29  # a dataset whose center crops fit in this is decoded only once


class ImageDataset(BatchDataset):
    """The loading and collation that all image datasets share."""

    def __init__(
        self,
        images: ImageCollection,
        config: ImageConfig,
        cache: bool = True,
        pack_size: int | None = None,
    ) -> None:
        if pack_size:
            if pack_size < config.size:
                raise UserError(
                    f"--pack {pack_size} would blur the images; "
                    f"it must be at least the model's image size, {config.size}"
                )
            images = pack_images(images, short_side=pack_size)
        if config.size % config.patch or config.grid < 2:
            raise UserError(
                f"--image-size {config.size} must be a multiple of --patch {config.patch}, "
                "and larger"
            )
        self.images = images
        self.config = config
        self.color_mode = "L" if config.channels == 1 else "RGB"
        cache_bytes = len(images) * math.prod(config.shape)
        self.is_cached = cache and cache_bytes <= MAX_CACHE_BYTES
        self.needs_workers = not self.is_cached
        self.center_crops: dict[int, Pixels] = {}

    def __len__(self) -> int:
        return len(self.images)

    def load_center_crop(self, index: int) -> Pixels | None:
        """Return the center crop of image `index`, or None if it is corrupt."""
        if index in self.center_crops:
            return self.center_crops[index]
        min_size = round(2 * self.config.size / self.config.center)
        pixels = self.images.read(index, min_size)
        if pixels is None:
            return None
        image = to_pil_image(pixels).convert(self.color_mode)
        crop = to_array(center_crop(image, self.config))
        if self.is_cached:
            self.center_crops[index] = crop
        return crop

    def load_first_readable[*Args](
        self, start_index: int, load: Callable[[int, *Args], Pixels | None], *args: *Args
    ) -> tuple[int, Pixels]:
        """Return an index and `load(index, *args)`. The next image replaces a corrupt one."""
        index = start_index
        while (pixels := load(index, *args)) is None:
            index = (index + 1) % len(self)
            if index == start_index:
                raise OSError(f"the images in {self.images.root} can no longer be read")
        return index, pixels

    def convert_channels(self, pixels: Pixels) -> Pixels:
        """Return `pixels` with the model's number of channels."""
        if pixels.shape[2] == self.config.channels:
            return pixels
        return to_array(to_pil_image(pixels).convert(self.color_mode))

    def collate_crops(
        self, crops: list[Pixels], *, indices: list[int], positions: list[int]
    ) -> ImageBatch:
        channels, size, _ = self.config.shape
        inputs = torch.from_numpy(np.array(crops, np.uint8))
        inputs = inputs.view(-1, size, size, channels)  # `crops` may be empty
        labels = torch.from_numpy(self.images.labels[indices]).long()
        return ImageBatch(inputs, labels, positions, self.config)


class ValidationImageDataset(ImageDataset):
    """The center crop of each image, in order. Corrupt images are skipped."""

    def __getitem__(self, positions: Sequence[int]) -> ImageBatch:
        crops = []
        indices = []
        for index in positions:
            crop = self.load_center_crop(index)
            if crop is not None:
                crops.append(crop)
                indices.append(index)
        return self.collate_crops(crops, indices=indices, positions=indices)


class TrainingImageDataset(ImageDataset):
    """The shuffled, augmented stream. With mixup or CutMix, labels are class probabilities."""

    def __init__(
        self,
        images: ImageCollection,
        config: ImageConfig,
        *,
        augmentation: Augmentation,
        seed: int,
        pack_size: int | None = None,
    ) -> None:
        super().__init__(images, config, pack_size=pack_size)
        self.augmentation = augmentation
        self.seed = seed
        if augmentation.crop_area < 1 or augmentation.randaugment > 0:
            self.needs_workers = True
        self.fill_color = tuple(round(255 * mean) for mean in config.mean)
        self.min_source_size = compute_min_source_size(config.size, augmentation.crop_area)
        self.mix_config = None
        if augmentation.mixup or augmentation.cutmix:
            self.mix_config = MixConfig(
                mixup=augmentation.mixup,
                cutmix=augmentation.cutmix,
                class_count=len(images.classes),
                seed=seed,
            )

    def __getitem__(self, positions: Sequence[int]) -> ImageBatch:
        # Seeding all generators in a loop of their own is measurably faster for small images.
        samples = [sample_index(position, len(self), self.seed) for position in positions]
        crops = []
        indices = []
        erase_seeds = {}
        for batch_index, (index, rng) in enumerate(samples):
            index, crop = self.load_first_readable(index, self.load_crop, rng)
            crops.append(self.augment_crop(crop, rng))
            indices.append(index)
            if rng.random() < self.augmentation.erase:
                erase_seeds[batch_index] = rng.getrandbits(32)
        batch = self.collate_crops(crops, indices=indices, positions=list(positions))
        batch.erase_seeds = erase_seeds
        batch.mix_config = self.mix_config
        return batch

    def load_crop(self, index: int, rng: random.Random) -> Pixels | None:
        if self.augmentation.crop_area == 1:
            return self.load_center_crop(index)
        pixels = self.images.read(index, self.min_source_size)
        if pixels is None:
            return None
        area_range = (self.augmentation.crop_area, 1)
        crop = random_resized_crop(pixels, self.config.size, area_range, rng)
        return self.convert_channels(crop)

    def augment_crop(self, crop: Pixels, rng: random.Random) -> Pixels:
        if self.augmentation.flip and rng.random() < 0.5:
            crop = crop[:, ::-1]
        if self.augmentation.randaugment:
            crop = apply_randaugment(crop, self.augmentation.randaugment, self.fill_color, rng)
        return crop
