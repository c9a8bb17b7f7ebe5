"""Rejecting a model that cannot be built or cannot fit, before any memory is allocated."""

import math
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import nn

from bamboo import UserError
from bamboo.blocks.registry import list_block_names
from model import BLOCKS, Block, Config, get_block_class

CGROUP_MEMORY_LIMIT_PATH = Path("/sys/fs/cgroup/memory.max")  # a container's


def check_config(config: Config, token_count: int, flag_prefix: str = "--") -> None:
    """Raise unless `config` is valid and can train on a sequence of `token_count` tokens."""
    width_flag = f"{flag_prefix}width {config.width}"
    if config.width % config.heads != 0:
        raise UserError(f"{flag_prefix}heads {config.heads} does not divide {width_flag}")
    if config.width % 4 != 0:
        raise UserError(f"{width_flag} must be a multiple of 4, for the sinusoidal positions")
    if config.block not in list_block_names():
        raise UserError(f"--block {config.block} is not one of {', '.join(list_block_names())}")
    block_class = get_block_class(config.block)
    has_post_norm = isinstance(block_class, type) and issubclass(block_class, Block)
    if config.norm == "post" and not has_post_norm:
        raise UserError(f"--norm post does not apply to --block {config.block}")
    check_memory(config, token_count)


def check_output_projections(encoder: Any, cfg: Any) -> None:
    """--shrink-branches and --damp-depth find a branch's output projection by the name `out`."""
    flags = []
    if getattr(cfg, "shrink_branches", False) and not getattr(cfg, "init", None):
        flags.append("--no-shrink-branches")
    if getattr(cfg, "damp_depth", False):
        flags.append("--no-damp-depth")
    if not flags or cfg.resume or encoder.config.block not in BLOCKS:
        return
    for name, branch in encoder.transformer.blocks[0].named_children():
        linear_names = [x for x, module in branch.named_modules() if isinstance(module, nn.Linear)]
        if len(linear_names) > 1 and not any(x.endswith("out") for x in linear_names):
            raise UserError(
                f"--block {encoder.config.block}: `{name}` has the layers {linear_names}; name its "
                f"output projection `out` so that it is scaled, or give {' and '.join(flags)}"
            )


def check_memory(config: Config, token_count: int) -> None:
    """Raise if training on one sequence of `token_count` tokens cannot fit in memory."""
    # A standard block has the parameters of 12 matrices of width x width.
    matrix_count = getattr(get_block_class(config.block), "matrix_count", 12)
    parameter_count = config.depth * matrix_count * config.width**2
    activation_count = 16 * config.depth * token_count * config.width
    activation_count += 3 * config.heads * token_count**2
    # In fp32, and each parameter has a gradient and a momentum
    required_bytes = 4 * (3 * parameter_count + activation_count)

    available_bytes = get_host_memory()
    if required_bytes > available_bytes and torch.cuda.is_available():
        available_bytes = torch.cuda.get_device_properties(0).total_memory
    if required_bytes > available_bytes:
        shape = f"depth {config.depth} and width {config.width} on {token_count:,} tokens"
        sizes = f"over {required_bytes >> 30:,} GiB of memory, of {available_bytes / 2**30:.0f} GiB"
        raise UserError(f"{shape} need {sizes}")


def get_host_memory() -> float:
    """Return the bytes of RAM, or infinity where that is unknown, as on Windows."""
    memory_bytes = math.inf
    with suppress(AttributeError, OSError, ValueError):
        memory_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        memory_bytes = min(memory_bytes, int(CGROUP_MEMORY_LIMIT_PATH.read_text()))
    return memory_bytes
