"""Dividing each step's examples among the ranks and their micro-batches, and loading them."""

import math
from collections.abc import Iterable, Iterator
from itertools import islice

import torch
from torch.utils.data import DataLoader

from bamboo import UserError
from bamboo.train.batches import Batch, BatchDataset
from bamboo.train.distributed import (
    LOCAL_WORLD_SIZE,
    RANK,
    WORLD_SIZE,
    all_gather_list,
    print_rank0,
    split_evenly,
)
from bamboo.train.runtime import CPU_COUNT
from bamboo.train.workers import init_loader_worker

MAX_GPU_WORKERS = 16


class Loader:
    """Yields this rank's part of a dataset on `device`, in micro-batches.

    With a `worker_count` of None, it starts DataLoader workers for a dataset that needs them.
    """

    def __init__(
        self, device: torch.device, micro_batch_size: int = 2**20, worker_count: int | None = 0
    ) -> None:
        self.device = device
        self.micro_batch_size = min(all_gather_list([micro_batch_size]))  # equal on every rank
        self.worker_count = worker_count

    def iterate_training(
        self, dataset: BatchDataset, steps: range, batch_size: int
    ) -> Iterator[tuple[int, Iterator[Batch]]]:
        """Yield each of `steps` with its micro-batches. `batch_size` is the total over ranks."""
        if batch_size < WORLD_SIZE:
            raise UserError(f"--batch-size {batch_size} is less than the {WORLD_SIZE} ranks")
        first_ranges = self.split_step(0, batch_size)
        accumulation_steps = len(first_ranges)
        if steps:
            micro_batches = f"{accumulation_steps} x {len(first_ranges[-1])} examples"
            print_rank0(f"gradient accumulation per rank: {micro_batches}")

        position_ranges = (*self.split_step(step, batch_size) for step in steps)
        batches = self.load_batches(dataset, position_ranges)

        def iterate_micro_batches() -> Iterator[Batch]:
            for number, batch in enumerate(islice(batches, accumulation_steps), start=1):
                # DDP divides the gradients by WORLD_SIZE, so the weights include that factor.
                batch.weight = len(batch.positions) * WORLD_SIZE / batch_size
                batch.is_last = number == accumulation_steps
                yield batch

        for step in steps:
            yield step, iterate_micro_batches()

    def split_step(self, step: int, batch_size: int) -> list[range]:
        """Return the positions of each of this rank's micro-batches in `step`."""
        positions = range(step * batch_size, (step + 1) * batch_size)
        local_positions = split_evenly(positions, WORLD_SIZE)[RANK]
        accumulation_steps = math.ceil(len(local_positions) / self.micro_batch_size)
        return split_evenly(local_positions, accumulation_steps)

    def iterate_evaluation(self, dataset: BatchDataset) -> Iterator[Batch]:
        """Yield this rank's batches in order. Each example goes to exactly one rank."""
        positions = range(len(dataset))
        batch_size = min(self.micro_batch_size, dataset.max_eval_batch_size)
        local_starts = positions[::batch_size][RANK::WORLD_SIZE]
        position_ranges = (positions[start : start + batch_size] for start in local_starts)
        return self.load_batches(dataset, position_ranges)

    def load_batches(
        self, dataset: BatchDataset, position_ranges: Iterable[range]
    ) -> Iterator[Batch]:
        data_loader = DataLoader(
            dataset,
            batch_size=None,  # the dataset builds whole batches
            sampler=position_ranges,
            num_workers=self.choose_worker_count(dataset),
            worker_init_fn=init_loader_worker,
            pin_memory=self.device.type == "cuda",
            generator=torch.Generator(),  # so that it draws nothing from dropout's generator
        )
        try:
            for batch in data_loader:
                if batch.positions:  # all of a batch's files may be unreadable
                    yield batch.to(self.device)
        except OSError as error:  # DataLoader puts a worker's traceback before its message
            raise UserError(str(error).strip().splitlines()[-1]) from error

    def choose_worker_count(self, dataset: BatchDataset) -> int:
        if self.worker_count is not None:
            return self.worker_count
        if not dataset.needs_workers:
            return 0
        cpu_count = CPU_COUNT // LOCAL_WORLD_SIZE
        if self.device.type == "cpu":
            return cpu_count // 4  # the model needs the rest
        return min(MAX_GPU_WORKERS, cpu_count)
