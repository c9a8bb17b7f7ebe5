"""Recording attention maps, which `model.attend` computes but does not return."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

MATMUL_FUNCTIONS = (torch.matmul, Tensor.matmul, Tensor.__matmul__)
SOFTMAX_FUNCTIONS = (torch.softmax, Tensor.softmax, F.softmax)


class AttentionRecorder(TorchFunctionMode):
    """A context manager that records the attention weights and the keys of each `attend` call.

    The fused kernel never materializes the weights, so the recorder computes that call itself.
    In the written-out formula, the weights are the output of a 4-D softmax, and the transposed
    keys are the second operand of the matmul before it.
    """

    def __init__(self) -> None:
        super().__init__()
        self.maps: list[Tensor] = []  # (B, H, T, T) for each block
        self.keys: list[Tensor] = []  # (B, T, D) for each block, with the heads concatenated
        self.last_matmul_operand: Tensor | None = None

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if func is F.scaled_dot_product_attention:
            return self.compute_attention(*args, **kwargs)

        result = func(*args, **kwargs)
        if func in MATMUL_FUNCTIONS and len(args) == 2 and args[1].ndim == 4:
            self.last_matmul_operand = args[1]
        elif func in SOFTMAX_FUNCTIONS and result.ndim == 4:
            self.maps.append(result.cpu())
            if self.last_matmul_operand is not None:
                self.record_keys(self.last_matmul_operand.mT)
        return result

    def compute_attention(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> Tensor:
        """Compute and record F.scaled_dot_product_attention, without dropout."""
        if enable_gqa:
            group_size = query.shape[1] // key.shape[1]
            key = key.repeat_interleave(group_size, dim=1)
            value = value.repeat_interleave(group_size, dim=1)
        if scale is None:
            scores = (query / math.sqrt(query.shape[3])) @ key.mT  # (B, H, T, T)
        else:
            scores = (query * scale) @ key.mT

        if is_causal:
            attn_mask = torch.ones_like(scores, dtype=torch.bool).tril()
        if attn_mask is not None and attn_mask.dtype == torch.bool:
            scores = scores.where(attn_mask, -math.inf)
        elif attn_mask is not None:
            scores = scores + attn_mask

        weights = scores.softmax(dim=3)
        self.maps.append(weights.cpu())
        self.record_keys(key)
        return weights @ value

    def record_keys(self, key: Tensor) -> None:
        """Record `key`, which is (B, H, T, D / H)."""
        self.keys.append(key.transpose(1, 2).flatten(2).cpu())
