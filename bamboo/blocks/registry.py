"""The names that --block accepts beyond model.py's own, and what each changes in a stage."""

from typing import Any

from torch import nn

from bamboo import UserError
from bamboo.blocks import crate, simplified
from bamboo.train.flags import Flags
from model import BLOCKS, ImageEncoder

ENCODER_BLOCKS: dict[str, type[nn.Module]] = {
    "parallel": simplified.ParallelBlock,
    "value-skipinit": simplified.ValueSkipInitBlock,
    "sas": simplified.SASBlock,
    "sas-p": simplified.SASParallelBlock,
    "sas-p-nonorm": simplified.SASParallelNoNormBlock,
    "crate": crate.CrateBlock,
}
DECODER_BLOCKS: dict[str, type[nn.Module]] = {"crate-decoder": crate.CrateDecoderBlock}


def list_block_names() -> list[str]:
    """Return the choices of --block."""
    return list(BLOCKS | ENCODER_BLOCKS)


def find_block_class(name: str) -> type[nn.Module]:
    block_classes = ENCODER_BLOCKS | DECODER_BLOCKS
    if name not in block_classes:
        raise UserError(f"the block {name!r} is not in model.py's BLOCKS or in bamboo/blocks/")
    return block_classes[name]


def get_block_vit_defaults(block: str) -> Flags:
    """Return the defaults of train_vit.py that `block`'s paper changes."""
    if block == "crate":
        return {"pool": "class"}
    return {}


def get_block_encoder_class(block: str) -> type[ImageEncoder]:
    """Return ImageEncoder, or the subclass that `block`'s paper classifies with."""
    if block == "crate":
        return crate.CrateImageEncoder
    return ImageEncoder


def get_block_mae_defaults(cfg: Any, flags: Flags) -> Flags:
    """Return the defaults of pretrain_mae.py that `cfg.block`'s paper changes."""
    if cfg.block == "crate":
        return crate.get_crate_mae_defaults(cfg, flags)
    return {}


def get_block_mae_class[MAE](block: str, mae_class: type[MAE]) -> type[MAE]:
    """Return `mae_class`, or the subclass that `block`'s paper pre-trains with."""
    if block == "crate":
        return crate.derive_crate_mae(mae_class)
    return mae_class
