"""Loading a ViT with timm's weight names: a timm directory, or a bare file such as MAE's .pth."""

import math
import re
from dataclasses import replace

from bamboo import UserError
from bamboo.checkpoint import Checkpoint
from bamboo.hub.convert import ANY_MODEL_HINT, StateDict, build_checkpoint
from bamboo.hub.download import ModelDirectory
from bamboo.hub.families import (
    COMMON_DEFAULTS,
    OFFICIAL_MAE,
    TIMM_CLASS_POOLED,
    TIMM_MEAN_POOLED,
    Family,
    HubConfig,
)
from bamboo.hub.pixels import PIXELS_USAGE, apply_pixels_flag, convert_timm_preprocessing
from bamboo.hub.weights import read_weights
from bamboo.images.preprocessing import make_imagenet_config
from bamboo.terminal import warn_once

FAMILIES_BY_GLOBAL_POOL = {"token": TIMM_CLASS_POOLED, "avg": TIMM_MEAN_POOLED}
HEADS_BY_SIZE = {"tiny": 3, "small": 6, "base": 12, "large": 16, "huge": 16}
PLAIN_VIT_NAME = re.compile(rf"(?:vit|deit)_(?P<size>{'|'.join(HEADS_BY_SIZE)})_patch\d+_\d+")
SUPPORTED_MODEL_ARGS = {
    "img_size",
    "patch_size",
    "embed_dim",
    "depth",
    "num_heads",
    "mlp_ratio",
    "in_chans",
    "num_classes",
    "global_pool",
}
NON_MAE_WIDTHS = (192, 384, 512)  # there is no official MAE of timm's Tiny, Small or Medium size
HUGE_WIDTH = 1280


def load_timm_model(directory: ModelDirectory) -> Checkpoint:
    timm_config = directory.read_settings("config.json")
    model_args = timm_config.get("model_args", {})
    name_match = PLAIN_VIT_NAME.fullmatch(timm_config["architecture"])
    family = FAMILIES_BY_GLOBAL_POOL.get(timm_config.get("global_pool", "token"))
    unsupported_args = model_args.keys() - SUPPORTED_MODEL_ARGS
    if name_match is None or family is None or unsupported_args:
        raise UserError(f"{directory.name} is not timm's plain ViT. {ANY_MODEL_HINT}")

    state_dict = read_weights(directory)
    hub_config = infer_hub_config(family, state_dict)
    default_heads = HEADS_BY_SIZE[name_match["size"]]
    hub_config["num_attention_heads"] = model_args.get("num_heads", default_heads)
    label_names = timm_config.get("label_names") or {}
    if isinstance(label_names, list):
        label_names = dict(enumerate(label_names))
    hub_config["id2label"] = label_names

    image_config = convert_timm_preprocessing(
        timm_config["pretrained_cfg"], hub_config["image_size"], hub_config["patch_size"]
    )
    checkpoint = build_checkpoint(directory.name, family, hub_config, state_dict)
    checkpoint.image = image_config
    return checkpoint


def convert_timm_state_dict(
    name: str, state_dict: StateDict, *, is_nested: bool, pixels: str | None, heads: int | None
) -> Checkpoint:
    """Convert the bare weights file `name`. `is_nested` says that it has them under "model".

    No tensor reveals the number of attention heads or the pixel statistics. They are known for
    the official MAE checkpoints; any other file needs `heads` and `pixels`.
    """
    family = infer_family(state_dict, is_nested)
    hub_config = infer_hub_config(family, state_dict)
    width = hub_config["hidden_size"]
    is_fine_tuned_mae = family is TIMM_MEAN_POOLED and "head.bias" in state_dict
    if (family is OFFICIAL_MAE or is_fine_tuned_mae) and width not in NON_MAE_WIDTHS:
        pixels = pixels or "imagenet"
        heads = heads or get_official_head_count(width)
        warn_once(f"note: {name} has the layout of an official MAE checkpoint; using {heads} heads")

    missing_flags = []
    if not heads:
        missing_flags.append("--heads N")
    if not pixels:
        missing_flags.append(PIXELS_USAGE)
    if missing_flags:
        usage = "; and ".join(missing_flags)
        raise UserError(f"{name} contains only weights, without their settings; give {usage}")

    hub_config["num_attention_heads"] = heads
    checkpoint = build_checkpoint(name, family, hub_config, dict(state_dict))
    image_config = make_imagenet_config(hub_config["image_size"], hub_config["patch_size"])
    # The length of `mean` sets the number of channels.
    image_config = replace(image_config, mean=image_config.mean[: hub_config["num_channels"]])
    checkpoint.image = apply_pixels_flag(image_config, str(pixels), name)
    return checkpoint


def infer_family(state_dict: StateDict, is_nested: bool) -> Family:
    """A pre-trained MAE has a decoder, or else no head and its weights under the key "model"."""
    if "mask_token" in state_dict:
        return OFFICIAL_MAE
    if "fc_norm.weight" in state_dict:
        return TIMM_MEAN_POOLED
    if is_nested and "head.bias" not in state_dict:
        return OFFICIAL_MAE
    return TIMM_CLASS_POOLED


def get_official_head_count(width: int) -> int:
    if width == HUGE_WIDTH:
        return HEADS_BY_SIZE["huge"]
    return max(1, width // 64)


def infer_hub_config(family: Family, state_dict: StateDict) -> HubConfig:
    """Return the defaults of `family`, with the sizes that the tensors' shapes imply."""
    _, channels, patch_size, _ = state_dict["patch_embed.proj.weight"].shape
    patch_count = state_dict["pos_embed"].shape[1] - 1
    hub_config = COMMON_DEFAULTS | family.defaults
    hub_config["image_size"] = patch_size * math.isqrt(patch_count)
    hub_config["patch_size"] = patch_size
    hub_config["num_channels"] = channels
    hub_config |= infer_stack_shape(state_dict)
    if "mask_token" in state_dict:
        hub_config |= infer_stack_shape(state_dict, prefix="decoder_")
    return hub_config


def infer_stack_shape(state_dict: StateDict, prefix: str = "") -> HubConfig:
    """Return the sizes of the encoder, or with `prefix` "decoder_", of an MAE's decoder."""
    mlp_width, width = state_dict[f"{prefix}blocks.0.mlp.fc1.weight"].shape
    block_names = [name for name in state_dict if name.startswith(f"{prefix}blocks.")]
    last_index = max(int(name.split(".")[1]) for name in block_names)
    return {
        f"{prefix}num_hidden_layers": last_index + 1,
        f"{prefix}hidden_size": width,
        f"{prefix}intermediate_size": mlp_width,
    }
