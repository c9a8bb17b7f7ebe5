"""A batch of uint8 images that is normalized, erased and mixed after it reaches the device."""

import random
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch import Tensor

from bamboo.images.augment import erase_random_box, mix_batch
from bamboo.train.batches import Batch, move_to_device
from model import ImageConfig


@dataclass(frozen=True)
class MixConfig:
    mixup: float
    cutmix: float
    class_count: int
    seed: int  # of the run


@dataclass
class ImageBatch(Batch):
    """`inputs` is uint8 (B, size, size, C), a quarter of the bytes that floats would transfer."""

    config: ImageConfig
    erase_seeds: dict[int, int] = field(default_factory=dict)  # by the index of each image to erase
    mix_config: MixConfig | None = None

    def to(self, device: torch.device) -> Batch:
        """Return a batch on `device` whose `inputs` is float (B, C, size, size)."""
        batch = super().to(device)
        images = normalize_images(batch.inputs, self.config)
        labels = batch.labels
        for index, seed in self.erase_seeds.items():
            erase_random_box(images[index], seed)
        if self.mix_config:
            targets = F.one_hot(labels, self.mix_config.class_count).float()
            images, labels = mix_batch(
                images,
                targets,
                mixup=self.mix_config.mixup,
                cutmix=self.mix_config.cutmix,
                rng=random.Random(self.derive_seed(self.mix_config.seed)),
            )
        return Batch(images, labels, self.positions)


def normalize_images(pixels: Tensor, config: ImageConfig) -> Tensor:
    """Return (`pixels` / 255 - mean) / std, from (B, size, size, C) to (B, C, size, size)."""
    # Broadcasting over rows of size * C values is faster than over C values.
    statistics = torch.tensor([config.mean, config.std]).repeat(1, config.size)
    mean, std = move_to_device(statistics, pixels.device)
    rows = pixels.flatten(2).float()  # (B, size, size * C)
    rows.mul_(1 / (255 * std))
    rows.sub_(mean / std)
    return rows.view(pixels.shape).permute(0, 3, 1, 2)
