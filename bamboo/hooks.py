"""Reading the hidden states of an encoder with forward hooks."""

from collections.abc import Callable
from contextlib import ExitStack

from torch import Tensor, nn

from model import ImageEncoder, TextEncoder


def map_block_outputs[Result](
    encoder: ImageEncoder | TextEncoder, function: Callable[[Tensor], Result], *inputs: Tensor
) -> list[Result]:
    """Run `encoder(*inputs)`, and return `function` of each block's (B, T, D) output.

    `function` runs as soon as a block returns, so only one hidden state is in memory at a time.
    """
    results = []

    def record_output(block: nn.Module, block_inputs: object, output: Tensor) -> None:
        results.append(function(output))

    with ExitStack() as hooks:
        # A set, because a block that shares its weights across layers is in the list many times.
        for block in set(encoder.transformer.blocks):
            hooks.enter_context(block.register_forward_hook(record_output))
        encoder(*inputs)
    return results
