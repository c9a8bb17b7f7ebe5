"""The cost of a model, measured on one example: its FLOPs, and the micro-batch that fits."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from bamboo.train.runtime import eval_mode

CPU_ACTIVATION_BYTES = 2 * 2**30  # a larger micro-batch is no faster on a CPU


def count_flops(model: nn.Module, *example: Any) -> int:
    """Return the FLOPs of `model(*example)`: 2 for each multiply-add in a matrix product."""
    with eval_mode(model), sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        model(*example)
    return counter.get_total_flops()


def estimate_micro_batch_size(model: nn.Module, *example: Any) -> int:
    """Return the largest power of two of such examples whose activations fit the device."""
    example_count = get_activation_budget(model) // measure_activation_bytes(model, *example)
    return 2 ** (max(1, example_count).bit_length() - 1)


def get_activation_budget(model: nn.Module) -> int:
    """Return the bytes that activations may take on `model`'s device."""
    device = next(model.parameters()).device
    if device.type == "cpu":
        return CPU_ACTIVATION_BYTES
    if device.type == "cuda":
        free_bytes, _ = torch.cuda.mem_get_info()
    else:
        free_bytes = torch.mps.recommended_max_memory()
    # Reserve the gradients, their all-reduce buffer and two optimizer moments.
    parameter_bytes = sum(parameter.nbytes for parameter in model.parameters())
    return int(0.8 * free_bytes) - 4 * parameter_bytes


def measure_activation_bytes(model: nn.Module, *example: Any) -> int:
    """Return the bytes that `model(*example)` saves for the backward pass."""
    storages: set[torch.UntypedStorage] = set()

    def record_storage(tensor: Tensor) -> None:
        storages.add(tensor.untyped_storage())

    # Frozen parameters count as trainable, as a frozen layer needs its activations for a moment.
    parameters = {name: p.detach().requires_grad_() for name, p in model.named_parameters()}
    with eval_mode(model), torch.enable_grad(), saved_tensors_hooks(record_storage, lambda x: x):
        output = torch.func.functional_call(model, parameters, example)
    storages -= {parameter.untyped_storage() for parameter in parameters.values()}
    logits = output[0] if isinstance(output, tuple) else output
    saved_bytes = sum(storage.nbytes() for storage in storages)
    return saved_bytes + 3 * logits.nbytes  # a loss makes copies of the logits
