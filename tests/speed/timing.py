"""Timing functions in interleaved rounds, so that drift in machine speed affects all equally."""

import io
import statistics
import time
from contextlib import redirect_stdout
from functools import partial

import torch
from support.commands import call_main

from speed.hardware import DEVICE, HAS_BF16, IS_CUDA


def call_main_silently(script, *positional, **flags):
    with redirect_stdout(io.StringIO()):
        call_main(script, *positional, **flags)


def measure_seconds_per_call(function, call_count):
    start_time = time.perf_counter()
    for _ in range(call_count):
        function()
    if IS_CUDA:
        torch.cuda.synchronize()
    return (time.perf_counter() - start_time) / call_count


def measure_median_seconds(functions, round_count=3, calls_per_round=1):
    """Return the median seconds per call for each name in `functions`, after one warmup round."""
    for function in functions.values():
        measure_seconds_per_call(function, calls_per_round)

    samples = {name: [] for name in functions}
    for _ in range(round_count):
        for name, function in functions.items():
            samples[name].append(measure_seconds_per_call(function, calls_per_round))
    return {name: statistics.median(seconds) for name, seconds in samples.items()}


def compare_functions(title, functions, round_count=3, calls_per_round=1):
    """Print the time of each of `functions`, and its ratio to the time of the first."""
    seconds_by_name = measure_median_seconds(functions, round_count, calls_per_round)
    reference_seconds = next(iter(seconds_by_name.values()))
    cells = [
        f"{name} {seconds:.3g} s ({seconds / reference_seconds:.2f}x)"
        for name, seconds in seconds_by_name.items()
    ]
    print(title, *cells, sep=" | ", flush=True)


def measure_matmul_peak():
    """Return the FLOP/s of one large matrix product, in the faster precision."""
    size = 8192 if IS_CUDA else 1536
    dtypes = [torch.float32]
    if HAS_BF16:
        dtypes.append(torch.bfloat16)

    products = {}
    for dtype in dtypes:
        matrix = torch.randn(size, size, device=DEVICE).to(dtype)
        products[dtype] = partial(torch.matmul, matrix, matrix.T)
    seconds_by_dtype = measure_median_seconds(products, calls_per_round=3)
    return 2 * size**3 / min(seconds_by_dtype.values())
