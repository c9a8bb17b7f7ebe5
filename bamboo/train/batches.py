"""Batches, and the random numbers that belong to their examples.

Training reads one endless stream of shuffled epochs, and step s takes the positions from
s x batch_size on. All randomness derives from the seed and a position. A run therefore resumes
without a saved generator, and sees the same examples on any number of ranks.
"""

import random
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

VALIDATION_SEED = 2**32  # above every --seed, so all runs are evaluated on the same masks


@dataclass
class Batch:
    """A micro-batch: what one rank takes in one forward pass."""

    inputs: Any  # a tensor, or a list with a tensor for each view of the examples
    labels: Tensor
    positions: list[int]  # of each example in the stream

    # For gradient accumulation. The training loader sets both.
    weight: float = field(default=1.0, kw_only=True)  # its size over the batch size per rank
    is_last: bool = field(default=True, kw_only=True)  # whether it ends the step

    def to(self, device: torch.device) -> Batch:
        inputs = move_to_device(self.inputs, device)
        labels = move_to_device(self.labels, device)
        return Batch(inputs, labels, self.positions)

    def pin_memory(self) -> Batch:
        """DataLoader calls this, so that the copy to a GPU overlaps with computation."""
        if isinstance(self.inputs, list):
            self.inputs = [view.pin_memory() for view in self.inputs]
        else:
            self.inputs = self.inputs.pin_memory()
        self.labels = self.labels.pin_memory()
        return self

    def derive_seed(self, seed: int) -> int:
        """Return a seed for this micro-batch, from the run's `seed`."""
        seed_sequence = np.random.SeedSequence([seed, self.positions[0]])
        return int(seed_sequence.generate_state(1)[0])


class BatchDataset(Dataset[Batch]):
    """A dataset that is indexed by a sequence of positions, and returns them as one Batch."""

    needs_workers = False  # whether loading is slow enough for DataLoader workers to help
    max_eval_batch_size = 256

    def __len__(self) -> int:
        raise NotImplementedError

    def __getitem__(self, positions: Sequence[int]) -> Batch:
        raise NotImplementedError


def move_to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy without waiting for the GPU. Only CUDA keeps the source alive until the copy ends."""
    return tensor.to(device, non_blocking=device.type == "cuda")


def sample_index(position: int, count: int, seed: int) -> tuple[int, random.Random]:
    """Return which of `count` examples is at `position`, and the generator that augments it."""
    epoch, offset = divmod(position, count)
    index = int(get_epoch_permutation(count, seed, epoch)[offset])
    return index, random.Random(f"{seed} {epoch} {index}")


@lru_cache(maxsize=2)
def get_epoch_permutation(count: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch, count]).permutation(count)


def sample_mask_noise(batch: Batch, column_count: int, seed: int) -> Tensor:
    """Return (B, column_count) uniform noise. A row depends only on `seed` and its position."""
    first_position = batch.positions[0]
    row_indices = np.array(batch.positions) - first_position  # it skips unreadable examples
    bit_generator = np.random.PCG64(seed).advance(first_position * column_count)
    noise = np.random.Generator(bit_generator).random((row_indices[-1] + 1, column_count))
    noise = noise[row_indices].astype(np.float32)
    return move_to_device(torch.from_numpy(noise), batch.inputs.device)
