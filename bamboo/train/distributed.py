"""Data parallelism: this process's rank, and the collective operations between ranks.

torchrun starts one process, or rank, for each GPU. Under plain `python` the process is rank 0
of 1, and every collective returns its input. Only rank 0 prints and writes.
"""

import atexit
import os
import time
from itertools import pairwise

import torch
import torch.distributed as dist
from torch import Tensor

from bamboo.terminal import print_lines

RANK = int(os.getenv("RANK", "0"))
LOCAL_RANK = int(os.getenv("LOCAL_RANK", "0"))
WORLD_SIZE = int(os.getenv("WORLD_SIZE", "1"))
LOCAL_WORLD_SIZE = int(os.getenv("LOCAL_WORLD_SIZE", "1"))  # the ranks on this machine


def init_distributed(backend: str) -> None:
    """Join the process group that torchrun describes in the environment."""
    # torchrun keeps its store over a restart, with the addresses of the ranks that died.
    attempt = os.getenv("TORCHELASTIC_RESTART_COUNT")
    shared_store, _, _ = next(dist.rendezvous("env://"))
    store = dist.PrefixStore(f"attempt {attempt}", shared_store)
    dist.init_process_group(backend, store=store, rank=RANK, world_size=WORLD_SIZE)
    atexit.register(time.sleep, 0.5)  # or Python may exit while gloo's threads free a tensor
    atexit.register(dist.destroy_process_group)


def abandon_process_group() -> None:
    """Call this when a rank fails. Under NCCL, destroying the group would wait for the others."""
    atexit.unregister(dist.destroy_process_group)


def print_rank0(*lines: str) -> None:
    if RANK == 0 and lines:
        print_lines(*lines)


def split_evenly(indices: range, part_count: int) -> list[range]:
    """Split `indices` into `part_count` ranges whose lengths differ by at most 1."""
    boundaries = [len(indices) * part // part_count for part in range(part_count + 1)]
    return [indices[start:stop] for start, stop in pairwise(boundaries)]


def all_reduce_sum(tensor: Tensor) -> Tensor:
    """Replace `tensor` in place by its sum over the ranks, and return it."""
    if WORLD_SIZE > 1:
        dist.all_reduce(tensor)
    return tensor


def all_reduce_mean(tensor: Tensor) -> Tensor:
    """Replace the floating-point `tensor` in place by its mean over the ranks, and return it."""
    if WORLD_SIZE > 1:
        all_reduce_sum(tensor).div_(WORLD_SIZE)
    return tensor


def all_reduce_max(value: int) -> int:
    """Return the largest `value` of any rank."""
    if WORLD_SIZE == 1:
        return value
    tensor = torch.tensor(value)  # on the CPU, so that reading it does not wait for the GPU
    dist.all_reduce(tensor, dist.ReduceOp.MAX)
    return int(tensor)


def all_gather_list[T](values: list[T]) -> list[T]:
    """Return every rank's `values` as one list, in rank order."""
    gathered = [values] * WORLD_SIZE
    if WORLD_SIZE > 1:
        dist.all_gather_object(gathered, values)
    return [*rank_values for rank_values in gathered]


def broadcast_object[T](value: T) -> T:
    """Return rank 0's `value` on every rank."""
    values = [value]
    if WORLD_SIZE > 1:
        dist.broadcast_object_list(values)
    return values[0]


def all_gather_with_grad(local_rows: Tensor, batch_size: int) -> Tensor:
    """Return the `batch_size` rows of all ranks, for a loss that compares examples.

    Every rank then computes the same loss, and backpropagates through its own rows only.
    """
    if WORLD_SIZE == 1:
        return local_rows
    local_range = split_evenly(range(batch_size), WORLD_SIZE)[RANK]
    all_rows = local_rows.new_zeros(batch_size, *local_rows.shape[1:])
    all_rows[local_range.start : local_range.stop] = local_rows.detach()
    all_reduce_sum(all_rows)
    if local_rows.requires_grad:
        # Each rank has one term of the gradient. The ranks average them, but the sum is needed.
        local_rows = local_rows.clone()
        local_rows.register_hook(lambda gradient: WORLD_SIZE * gradient)
    return torch.cat([all_rows[: local_range.start], local_rows, all_rows[local_range.stop :]])
