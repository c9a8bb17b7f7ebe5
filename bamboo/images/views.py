"""Several augmented views of each image, for contrastive and self-distillation objectives."""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from PIL import ImageFilter

from bamboo.images.augment import compute_min_source_size, random_resized_crop
from bamboo.images.batches import ImageBatch
from bamboo.images.collection import ImageCollection
from bamboo.images.datasets import ImageDataset
from bamboo.images.decoding import Pixels, to_array, to_pil_image
from bamboo.train.batches import Batch, sample_index
from model import ImageConfig

LUMA_WEIGHTS = np.array([[0.299], [0.587], [0.114]], np.float32)
JITTER_PROB = 0.8
BLUR_SIGMA_RANGE = (0.1, 2)


@dataclass(frozen=True)
class ViewConfig:
    size: int  # height and width, in pixels
    area_range: tuple[float, float]  # the fraction of the image that the crop covers
    flip: bool = False
    # The maximum change of brightness, contrast, saturation and hue
    jitter: tuple[float, float, float, float] = (0, 0, 0, 0)
    grayscale_prob: float = 0.0
    blur_prob: float = 0.0
    solarize_prob: float = 0.0


def sample_view(pixels: Pixels, view: ViewConfig, rng: random.Random) -> Pixels:
    """Return a random crop of `pixels` with the augmentations of `view`."""
    pixels = random_resized_crop(pixels, view.size, view.area_range, rng)
    if view.flip and rng.random() < 0.5:
        pixels = pixels[:, ::-1]

    values = pixels.astype(np.float32)
    if rng.random() < JITTER_PROB:
        changes = [rng.uniform(-maximum, maximum) for maximum in view.jitter]
        values = jitter_color(values, *changes)
    if values.shape[2] == 3 and rng.random() < view.grayscale_prob:
        values = (values @ LUMA_WEIGHTS).repeat(3, axis=2)
    pixels = values.clip(0, 255).round().astype(np.uint8)

    if rng.random() < view.blur_prob:
        blur = ImageFilter.GaussianBlur(rng.uniform(*BLUR_SIGMA_RANGE))
        pixels = to_array(to_pil_image(pixels).filter(blur))
    if rng.random() < view.solarize_prob:
        pixels = np.where(pixels < 128, pixels, 255 - pixels)
    return pixels


def jitter_color(
    values: np.ndarray, brightness: float, contrast: float, saturation: float, hue: float
) -> np.ndarray:
    """Adjust the float image `values` (height, width, C). A parameter of 0 changes nothing."""
    values = (values * (1 + brightness)).clip(0, 255)
    values = values + contrast * (values - values.mean())
    if values.shape[2] == 1:
        return values
    values = values + saturation * (values - values @ LUMA_WEIGHTS)
    return rotate_hue(values, angle=2 * math.pi * hue)


def rotate_hue(values: np.ndarray, angle: float) -> np.ndarray:
    """Rotate each RGB vector in `values` by `angle` radians around the gray axis."""
    gray = values.mean(axis=2, keepdims=True)
    # The cross product of the axis (1, 1, 1) / sqrt(3) and the color
    cross_product = (np.roll(values, 1, axis=2) - np.roll(values, -1, axis=2)) / math.sqrt(3)
    return gray + math.cos(angle) * (values - gray) + math.sin(angle) * cross_product


@dataclass
class MultiViewBatch(Batch):
    """`inputs` is a list with one ImageBatch for each view."""

    def to(self, device: torch.device) -> Batch:
        views = [view.to(device).inputs for view in self.inputs]  # each (B, C, size, size)
        return Batch(views, self.labels, self.positions)


class MultiViewDataset(ImageDataset):
    """The shuffled stream. A batch's `inputs` is a list with one tensor for each of `views`."""

    def __init__(
        self,
        images: ImageCollection,
        config: ImageConfig,
        *,
        views: list[ViewConfig],
        seed: int,
        pack_size: int | None = None,
    ) -> None:
        super().__init__(images, config, pack_size=pack_size)
        self.views = views
        self.seed = seed
        self.needs_workers = True
        self.min_source_size = max(
            compute_min_source_size(view.size, min_area=view.area_range[0]) for view in views
        )

    def __getitem__(self, positions: Sequence[int]) -> MultiViewBatch:
        crops_by_view: list[list[Pixels]] = [[] for _ in self.views]
        for position in positions:
            index, rng = sample_index(position, len(self), self.seed)
            _, pixels = self.load_first_readable(index, self.load_uncropped)
            for view, crops in zip(self.views, crops_by_view, strict=True):
                crops.append(sample_view(pixels, view, rng))

        labels = torch.zeros(len(positions), dtype=torch.long)
        batches = []
        for view, crops in zip(self.views, crops_by_view, strict=True):
            inputs = torch.from_numpy(np.stack(crops))
            config = replace(self.config, size=view.size)
            batches.append(ImageBatch(inputs, labels, list(positions), config))
        return MultiViewBatch(batches, labels, list(positions))

    def load_uncropped(self, index: int) -> Pixels | None:
        pixels = self.images.read(index, self.min_source_size)
        if pixels is None:
            return None
        return self.convert_channels(pixels)
