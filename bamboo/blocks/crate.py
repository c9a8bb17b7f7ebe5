"""CRATE, with its classifier and its MAE: Yu et al., "White-Box Transformers" (2023).

In the formulas, N is a LayerNorm.
"""

import math
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bamboo.train.flags import Flags, reject_flags
from model import Config, DropPath, ImageConfig, ImageEncoder, attend, make_linear

ISTA_STEP_SIZE = 0.1
MAE_SPARSITY = 0.5  # CRATE-MAE's lambda; the classifier has the default of Config


def make_dictionary(width: int) -> nn.Parameter:
    """Return a Kaiming-uniform matrix. It is no nn.Linear, which a script may reinitialize."""
    bound = math.sqrt(6 / width)
    return nn.Parameter(torch.empty(width, width).uniform_(-1, 1) * bound)


class MSSA(nn.Module):
    """Multi-head subspace self-attention: W = x U is the query, the key and the value."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.heads = config.heads
        self.subspaces = make_linear(config.width, config.width, bias=False)
        self.out = make_linear(config.width, config.width)
        self.dropout = nn.Dropout(config.dropout)

    def forward(self, x: Tensor, mask: Tensor | None) -> Tensor:
        w = self.subspaces(x)
        y = attend(w, w, w, self.heads, mask)
        return self.dropout(self.out(y))


class CrateBlock(nn.Module):
    """y = x + MSSA(N x) compresses the tokens. One ISTA step on z = N y then makes them sparse:

    ReLU(z + step D^T (z - D z) - step lambda), for a dictionary D, with no residual connection.
    """

    matrix_count = 3  # of width x width, for the memory check

    def __init__(self, config: Config, layer: int) -> None:
        super().__init__()
        self.norm1 = nn.LayerNorm(config.width)
        self.attention = MSSA(config)
        self.norm2 = nn.LayerNorm(config.width)
        self.dictionary = make_dictionary(config.width)
        self.sparsity = config.sparsity
        self.drop_path = DropPath(config, layer)

    def forward(self, x: Tensor, mask: Tensor | None) -> Tensor:
        y = x + self.drop_path(self.attention(self.norm1(x), mask))
        z = self.norm2(y)
        residual = z - z @ self.dictionary.T
        negative_gradient = residual @ self.dictionary
        return F.relu(z + ISTA_STEP_SIZE * (negative_gradient - self.sparsity))


class CrateDecoderBlock(nn.Module):
    """The inverse of a CrateBlock: y = (N x) E^T, and then y - MSSA(N y)."""

    matrix_count = 3

    def __init__(self, config: Config, layer: int) -> None:
        super().__init__()
        self.norm1 = nn.LayerNorm(config.width)
        self.dictionary = make_dictionary(config.width)
        self.norm2 = nn.LayerNorm(config.width)
        self.attention = MSSA(config)

    def forward(self, x: Tensor, mask: Tensor | None) -> Tensor:
        y = (self.norm1(x) @ self.dictionary.T).to(x)
        return y - self.attention(self.norm2(y), mask)


class CrateImageEncoder(ImageEncoder):
    """The classifier's encoder: norms around the patch embedding, and random positions."""

    def __init__(self, config: Config, image: ImageConfig) -> None:
        super().__init__(replace(config, patch_norm=True), image)
        nn.init.normal_(self.positions)
        nn.init.normal_(self.class_token)


def get_crate_mae_defaults(cfg: Any, flags: Flags) -> Flags:
    """Return the defaults of pretrain_mae.py for CRATE, whose decoder mirrors its encoder."""
    if cfg.init:  # it keeps its own decoder
        return {}
    reject_flags(flags, ["decoder_width"], "--block crate, whose decoder keeps --width")
    defaults = {"decoder_depth": cfg.depth, "decoder_width": cfg.width, "decoder_heads": cfg.heads}
    if cfg.recipe == "paper":
        defaults["normalize_targets"] = False
    return defaults


def derive_crate_mae(mae_class: Any) -> Any:
    """Return CRATE-MAE as a subclass of the MAE in pretrain_mae.py, whose loss it inherits."""

    class CrateMAE(mae_class):
        def __init__(self, encoder: Any, decoder_config: Config, **objective: Any) -> None:
            encoder.config = replace(encoder.config, sparsity=MAE_SPARSITY)
            for block in encoder.transformer.blocks:
                block.sparsity = MAE_SPARSITY
            decoder_config = replace(decoder_config, block="crate-decoder")
            super().__init__(encoder, decoder_config, **objective)
            del self.decoder_embed, self.positions

        def predict_patches(
            self, images: Tensor, visible_indices: Tensor, masked_indices: Tensor
        ) -> Tensor:
            """Unlike an MAE's, this encoder takes the mask tokens too."""
            visible_tokens = self.encoder.embed_inputs(images, visible_indices)
            mask_tokens = self.mask_token + self.encoder.positions[1 + masked_indices]
            x = torch.cat([visible_tokens, mask_tokens], dim=1)  # (B, 1 + N, D)
            x = self.encoder_norm(self.encoder.transformer(x))
            x = self.decoder(x)
            masked_count = masked_indices.shape[1]
            return self.head(self.decoder_norm(x[:, -masked_count:])).float()  # (B, M, P)

    return CrateMAE
