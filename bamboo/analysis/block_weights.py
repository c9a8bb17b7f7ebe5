"""The query, key and value weights of other papers' blocks, for Figure 2."""

from torch import Tensor, nn

from bamboo import UserError
from bamboo.blocks.crate import MSSA
from bamboo.blocks.simplified import ShapedAttention, SkipInitAttention


class MissingWeightsError(UserError):
    """A block lacks one of the three matrices that Figure 2 compares."""


def get_nonstandard_qkv_weights(block: nn.Module) -> tuple[Tensor, Tensor, Tensor]:
    """Return W_Q, W_K and W_V, applied as x W, of a block without model.py's Attention."""
    for module in block.modules():
        if isinstance(module, SkipInitAttention):
            return module.query.weight.T, module.key.weight.T, module.value
        if isinstance(module, ShapedAttention):
            raise MissingWeightsError(
                "Figure 2 needs W_V, which shaped attention has only in the first layer"
            )
        if isinstance(module, MSSA):
            raise MissingWeightsError(
                "Figure 2 needs W_Q, W_K and W_V, but CRATE uses one matrix for all three"
            )
    raise MissingWeightsError(
        f"Figure 2 needs W_Q, W_K and W_V; add {type(block).__name__} to get_qkv_weights() in"
        " analyze.py"
    )
