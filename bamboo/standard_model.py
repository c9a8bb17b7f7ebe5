"""What transformers computes from a checkpoint's weights, whatever edits model.py has.

It deliberately shares no code with model.py. `export` checks a model against it, and loading a
pretrained model checks model.py against it.
"""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from bamboo.checkpoint import Checkpoint
from bamboo.reference_outputs import (
    make_reference_image,
    make_reference_mask,
    make_reference_targets,
    make_reference_text,
    round_to_half,
    subsample_output,
)
from model import Config

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": F.gelu,
    "tanh_gelu": partial(F.gelu, approximate="tanh"),
    "sigmoid_gelu": lambda x: x * torch.sigmoid(1.702 * x),
    "relu": F.relu,
}


class StandardModel:
    """Each `compute_` method returns what bamboo/reference_outputs.py stores for that part."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint = checkpoint
        self.config = checkpoint.config
        self.weights = {name: round_to_half(x) for name, x in checkpoint.weights.items()}

    def compute_encoder_output(self) -> Tensor:
        return subsample_output(self.encode())

    def compute_head_output(self) -> Tensor:
        if self.checkpoint.kind == "mae":
            output = self.predict_patches()
        elif self.checkpoint.kind in ("masked", "causal"):
            output = self.predict_tokens()
        elif self.checkpoint.kind == "probe":
            output = self.pool()
        else:
            output = self.apply_linear("head", self.pool())
        return subsample_output(output)

    def apply_linear(self, name: str, x: Tensor) -> Tensor:
        return F.linear(x, self.weights[f"{name}.weight"], self.weights[f"{name}.bias"])

    def apply_norm(self, name: str, x: Tensor) -> Tensor:
        """A norm that the checkpoint lacks, such as post-LN's final one, is the identity."""
        if f"{name}.weight" not in self.weights:
            return x
        weight = self.weights[f"{name}.weight"]
        return F.layer_norm(x, weight.shape, weight, self.weights[f"{name}.bias"], self.config.eps)

    def apply_attention(self, name: str, config: Config, x: Tensor) -> Tensor:
        qkv = self.apply_linear(f"{name}.qkv", x).unflatten(2, (3, config.heads, -1))
        q, k, v = qkv.permute(2, 0, 3, 1, 4)
        y = F.scaled_dot_product_attention(q, k, v, is_causal=config.causal)
        return self.apply_linear(f"{name}.out", y.transpose(1, 2).flatten(2))

    def apply_mlp(self, name: str, config: Config, x: Tensor) -> Tensor:
        y = ACTIVATIONS[config.activation](self.apply_linear(f"{name}.up", x))
        return self.apply_linear(f"{name}.out", y)

    def apply_blocks(self, name: str, config: Config, x: Tensor) -> Tensor:
        branches = [("attention", "norm1", self.apply_attention), ("mlp", "norm2", self.apply_mlp)]
        for layer in range(config.depth):
            block = f"{name}.blocks.{layer}"
            for branch, norm, apply_branch in branches:
                if config.norm == "pre":
                    normalized = self.apply_norm(f"{block}.{norm}", x)
                    x = x + apply_branch(f"{block}.{branch}", config, normalized)
                else:
                    x = x + apply_branch(f"{block}.{branch}", config, x)
                    x = self.apply_norm(f"{block}.{norm}", x)
        return x

    def encode(self, visible_indices: Tensor | None = None) -> Tensor:
        x = self.embed_text() if self.checkpoint.image is None else self.embed_image()
        if visible_indices is not None:
            x = x[:, F.pad(1 + visible_indices[0], (1, 0))]  # with the class token
        x = self.apply_norm("encoder.input_norm", x)
        return self.apply_blocks("encoder.transformer", self.config, x)

    def embed_image(self) -> Tensor:
        image = self.checkpoint.image
        assert image is not None
        kernel = self.weights["encoder.embed.weight"].unflatten(1, (image.patch, image.patch, -1))
        bias = self.weights["encoder.embed.bias"]
        patches = F.conv2d(
            make_reference_image(image), kernel.permute(0, 3, 1, 2), bias, image.patch
        )
        x = torch.cat([self.weights["encoder.class_token"], patches.flatten(2).mT], dim=1)
        return x + self.weights["encoder.positions"]

    def embed_text(self) -> Tensor:
        text = self.checkpoint.text
        assert text is not None
        input_ids, segment_ids = make_reference_text(text)
        x = self.weights["encoder.embed.weight"][input_ids]
        x = x + self.weights["encoder.positions"][: input_ids.shape[1]]
        if text.segments:
            x = (
                x
                + self.weights["encoder.segments.weight"][segment_ids.clamp(max=text.segments - 1)]
            )
        return x

    def pool(self) -> Tensor:
        x = self.encode()
        uses_class_token = self.checkpoint.pool == "class"
        if self.checkpoint.image is not None:
            return self.apply_norm("norm", x[:, 0] if uses_class_token else x[:, 1:].mean(dim=1))
        x = self.apply_norm("norm", x)
        if uses_class_token:
            return self.apply_linear("pooler", x[:, 0]).tanh()
        if self.checkpoint.pool == "first":
            return x[:, 0]
        return x.mean(dim=1)

    def predict_tokens(self) -> Tensor:
        x = self.apply_norm("norm", self.encode())
        x = x[:, make_reference_targets(x)[0]]
        x = ACTIVATIONS[self.config.activation](self.apply_linear("transform", x))
        x = self.apply_norm("transform_norm", x)
        return F.linear(x, self.weights["encoder.embed.weight"], self.weights["token_bias"])

    def predict_patches(self) -> Tensor:
        decoder_config = self.checkpoint.decoder
        objective = self.checkpoint.objective
        assert decoder_config is not None and objective is not None
        positions = self.weights["positions"]
        patch_count = len(positions) - 1
        visible_count = int(patch_count * (1 - objective.mask_ratio) + 1e-9)
        visible_indices, masked_indices = make_reference_mask(patch_count, visible_count)

        x = self.apply_norm("encoder_norm", self.encode(visible_indices))
        x = self.apply_linear("decoder_embed", x) + positions[F.pad(1 + visible_indices, (1, 0))]
        mask_tokens = self.weights["mask_token"] + positions[1 + masked_indices]
        x = self.apply_blocks("decoder", decoder_config, torch.cat([x, mask_tokens], dim=1))
        return self.apply_linear("head", self.apply_norm("decoder_norm", x[:, 1 + visible_count :]))
