"""Running a `main` as a command: a user's mistake is one line, and only a bug is a traceback."""

import ctypes
import io
import os
import platform
import sys
from collections.abc import Callable

import torch

from bamboo import UserError
from bamboo.terminal import escape_control_characters
from bamboo.train.distributed import abandon_process_group

DEFAULT_MEMORY_ADVICE = "try a smaller --micro-batch, --batch-size or model"
# Parameters of glibc's mallopt
M_TRIM_THRESHOLD = -1
M_MMAP_MAX = -4


def run_cli(main: Callable[[], object], memory_advice: str = DEFAULT_MEMORY_ADVICE) -> None:
    """`memory_advice` names the flags of `main` that help if it runs out of memory."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # an unprintable name must not end a run
        sys.stdout.reconfigure(errors="backslashreplace")
    retain_freed_memory()
    try:
        main()
    except KeyboardInterrupt:
        print("\ninterrupted", file=sys.stderr)
        sys.exit(130)
    except BrokenPipeError:  # the reader has gone, as with `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # for the final flush
        sys.exit(141)
    except Exception as error:
        abandon_process_group()
        if isinstance(error, UserError):
            sys.exit(escape_control_characters(f"error: {error}"))
        if is_out_of_memory(error):
            sys.exit(f"error: out of memory; {memory_advice}")
        raise


def is_out_of_memory(error: Exception) -> bool:
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return True
    # torch's CPU and MPS allocators raise a plain RuntimeError.
    return "DefaultCPUAllocator" in str(error) or "MPS backend out of memory" in str(error)


def retain_freed_memory() -> None:
    """Keep glibc from returning freed memory, which every CPU step would page-fault in again."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(M_TRIM_THRESHOLD, 2**31 - 1)
        libc.mallopt(M_MMAP_MAX, 0)
