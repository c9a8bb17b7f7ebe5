"""The stream of training positions: shuffling, sharding over ranks, and mask noise."""

import random

import torch

from bamboo.train.batches import Batch, BatchDataset, sample_index, sample_mask_noise
from bamboo.train.loader import Loader


class PositionDataset(BatchDataset):
    """Its batches record only their positions."""

    def __getitem__(self, positions):
        return Batch(torch.zeros(1), torch.zeros(1), list(positions))


def sample_epoch(epoch, seed, example_count):
    positions = range(epoch * example_count, (epoch + 1) * example_count)
    return tuple(sample_index(position, example_count, seed)[0] for position in positions)


def test_each_epoch_and_seed_has_distinct_permutation():
    permutations = [
        sample_epoch(epoch=0, seed=0, example_count=50),
        sample_epoch(epoch=1, seed=0, example_count=50),
        sample_epoch(epoch=0, seed=1, example_count=50),
    ]

    for permutation in permutations:
        assert sorted(permutation) == list(range(50))
    assert len(set(permutations)) == 3


def test_ranks_and_micro_batches_partition_each_batch(monkeypatch):
    rng = random.Random(0)
    for _ in range(200):
        world_size = rng.randint(1, 5)
        micro_batch_size = rng.randint(1, 9)
        step = rng.randint(0, 9)
        batch_size = rng.randint(world_size, 40)
        loader = Loader(torch.device("cpu"), micro_batch_size)

        positions = []
        for rank in range(world_size):
            monkeypatch.setattr("bamboo.train.loader.RANK", rank)
            monkeypatch.setattr("bamboo.train.loader.WORLD_SIZE", world_size)
            steps = range(step, step + 1)
            ((_, micro_batches),) = loader.iterate_training(PositionDataset(), steps, batch_size)
            for batch in micro_batches:
                assert 0 < len(batch.positions) <= micro_batch_size
                positions += batch.positions

        assert positions == list(range(step * batch_size, (step + 1) * batch_size))


def test_mask_noise_depends_only_on_seed_and_position():
    dataset = PositionDataset()

    all_rows = sample_mask_noise(dataset[range(10)], column_count=16, seed=0)
    selected_rows = sample_mask_noise(dataset[[3, 4, 8]], column_count=16, seed=0)
    other_seed_row = sample_mask_noise(dataset[[0]], column_count=16, seed=1)

    assert selected_rows.equal(all_rows[[3, 4, 8]])
    assert len(torch.cat([all_rows, other_seed_row]).unique(dim=0)) == 11
