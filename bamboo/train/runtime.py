"""The hardware that a run uses: its device, precision, compilation and process group."""

import importlib.util
import os
import re
import shutil
import sysconfig
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from bamboo import UserError
from bamboo.terminal import warn_once
from bamboo.train.distributed import (
    LOCAL_RANK,
    LOCAL_WORLD_SIZE,
    WORLD_SIZE,
    init_distributed,
)
from bamboo.train.flags import CommonSettings

CPU_COUNT = os.process_cpu_count() or 1
# NVIDIA's dense bf16 TFLOP/s. The first key that is part of a GPU's name applies.
PEAK_TFLOPS = {
    "H100 PCIe": 756,
    "H100 NVL": 835,
    "H200 NVL": 835,
    "H100": 989,
    "H200": 989,
    "A100": 312,
}


@dataclass(frozen=True)
class Runtime:
    device: torch.device
    use_bf16: bool
    use_compile: bool

    def __str__(self) -> str:
        parts = [f"{WORLD_SIZE} x {self.device.type}", "bf16" if self.use_bf16 else "fp32"]
        if self.use_compile:
            parts.append("compiled")
        parts.append(f"threads {torch.get_num_threads()}")
        return ", ".join(parts)

    def prepare_model(self, model: nn.Module) -> nn.Module:
        """Move `model` to the device and compile it, in place. Return the module to train.

        With several ranks that is a DistributedDataParallel around `model`.
        """
        if self.use_compile:
            for name, module in model.named_modules():
                if re.search(r"\bblocks\.\d+$", name):
                    # Parameter names stay. There is a graph per block type, mask and batch size.
                    module.compile(recompile_limit=32)
        model.to(self.device)
        if WORLD_SIZE == 1 or not any(p.requires_grad for p in model.parameters()):
            return model
        return DistributedDataParallel(
            model,
            forward_sync_buffers=False,  # ranks may have unequal numbers of micro-batches
            # An edited model may have unused parameters. This also keeps DDP from rearranging its
            # buckets after the first step, which would change a resumed run's rounding.
            find_unused_parameters=True,
            gradient_as_bucket_view=True,
        )

    def autocast(self) -> torch.autocast:
        """Return the context for a mixed-precision forward pass."""
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.use_bf16)

    def sync_gradients(self, model: nn.Module, is_last: bool) -> AbstractContextManager[None]:
        """Wrap a forward and backward pass. DDP all-reduces only in the last one of a step."""
        if isinstance(model, DistributedDataParallel) and not is_last:
            return model.no_sync()
        return nullcontext()

    def get_peak_flops(self) -> float | None:
        """Return the peak FLOP/s of all ranks together, or None where it is unknown."""
        if self.device.type != "cuda" or not self.use_bf16:
            return None
        device_name = torch.cuda.get_device_name(self.device)
        if "MIG" in device_name:  # only a slice of the GPU
            return None
        for name, tflops in PEAK_TFLOPS.items():
            if re.search(rf"\b{name}\b", device_name):
                return tflops * 1e12 * WORLD_SIZE
        return None


def init_runtime(cfg: CommonSettings) -> Runtime:
    """Choose the device and the precision, and under torchrun join the other ranks."""
    device = select_device(cfg.device)
    if device.type == "mps" and WORLD_SIZE > 1:
        device = torch.device("cpu")  # ranks cannot exchange MPS tensors
    is_cuda = device.type == "cuda"
    if is_cuda:
        gpu_count = torch.cuda.device_count()
        if gpu_count <= LOCAL_RANK:
            raise UserError(f"this machine has {LOCAL_WORLD_SIZE} ranks but {gpu_count} GPUs")
        device = torch.device("cuda", LOCAL_RANK)
        torch.cuda.set_device(device)

    if cfg.threads:
        torch.set_num_threads(cfg.threads)
    elif LOCAL_WORLD_SIZE > 1:  # torchrun would leave each rank one thread
        torch.set_num_threads(max(1, CPU_COUNT // LOCAL_WORLD_SIZE))
    if WORLD_SIZE > 1 and not dist.is_initialized():
        init_distributed("cpu:gloo,cuda:nccl" if is_cuda else "gloo")

    use_bf16 = cfg.precision == "bf16"
    if cfg.precision == "auto":
        use_bf16 = supports_bf16(device)
    use_compile = cfg.compile
    if use_compile is None:
        use_compile = is_cuda and supports_compile()
    return Runtime(device, use_bf16, use_compile)


def select_device(name: str | None) -> torch.device:
    """Return the device `name`, such as "cpu" or "cuda:1". For None, return the fastest one."""
    available = [kind for kind in ("cuda", "mps", "cpu") if getattr(torch, kind).is_available()]
    if name:
        kind, separator, index = name.partition(":")
        is_valid = kind in available
        if is_valid and separator:
            is_valid = index.isdecimal() and int(index) < getattr(torch, kind).device_count()
        if not is_valid:
            raise UserError(f"--device {name}: torch finds no such device on this machine")
        return torch.device(name)
    if available[0] == "cuda" and not has_cuda_kernels():
        warn_once("warning: this build of torch has no kernels for this GPU, so the CPU is used")
        return torch.device("cpu")
    return torch.device(available[0])


def has_cuda_kernels() -> bool:
    """Return False if the GPU is older than every architecture that torch was built for."""
    architectures = re.findall(r"sm_(\d+)", " ".join(torch.cuda.get_arch_list()))
    major, minor = torch.cuda.get_device_capability()
    return 10 * major + minor >= min(map(int, architectures), default=0)


def supports_bf16(device: torch.device) -> bool:
    """Only native support counts. Emulated bf16, as on a T4 or an older CPU, is slower."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    if device.type == "cpu" and torch.backends.cpu.get_cpu_capability() == "AVX512":
        return bool(torch.cpu.get_capabilities().get("avx512_bf16"))
    return False


def supports_compile() -> bool:
    """Triton needs a GPU from Ampere on, a C compiler and Python's headers."""
    has_triton = importlib.util.find_spec("triton") is not None
    has_compiler = any(shutil.which(name) for name in (os.getenv("CC", "gcc"), "clang"))
    has_headers = Path(sysconfig.get_path("include"), "Python.h").exists()
    major, _ = torch.cuda.get_device_capability()
    return has_triton and has_compiler and has_headers and major >= 8


@contextmanager
def eval_mode(model: nn.Module) -> Iterator[None]:
    """Use eval mode and no gradients. Run eagerly, as each new shape would be compiled anew."""
    was_training = model.training
    model.eval()
    try:
        with torch.no_grad(), torch.compiler.set_stance("force_eager"):
            yield
    finally:
        model.train(was_training)
