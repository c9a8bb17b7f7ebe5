"""Loading a pretrained model from a Hugging Face directory, the Hub or a bare weights file."""

from argparse import Namespace
from pathlib import Path
from typing import Any

from bamboo.checkpoint import Checkpoint, MaskingObjective
from bamboo.hub.convert import StateDict
from bamboo.hub.download import HubDirectory, ModelDirectory
from bamboo.hub.timm_files import convert_timm_state_dict, load_timm_model
from bamboo.hub.transformers_files import load_transformers_model


def load_hub_model(name: str, *, pixels: str | None) -> Checkpoint:
    """Load the model `name`: a local directory with a config.json, or else a name on the Hub."""
    is_local = Path(name, "config.json").is_file()
    directory = ModelDirectory(name) if is_local else HubDirectory(name)
    if "pretrained_cfg" in directory.read_settings("config.json"):
        return load_timm_model(directory)
    return load_transformers_model(directory, pixels)


def load_weights_file(
    name: str, contents: dict[str, Any], *, pixels: str | None, heads: int | None
) -> Checkpoint | None:
    """Convert the `contents` of the file `name`, or return None if it is not a timm-style ViT."""
    state_dict = contents.get("model", contents)
    if "teacher" in contents and "student" in contents:
        state_dict = extract_dino_backbone(contents["teacher"])
    if "cls_token" not in state_dict:
        return None
    is_nested = "model" in contents
    checkpoint = convert_timm_state_dict(
        name, state_dict, is_nested=is_nested, pixels=pixels, heads=heads
    )

    if checkpoint.objective is not None:  # MAE's training script stores its flags
        flags = contents.get("args", {})
        flags = vars(flags) if isinstance(flags, Namespace) else flags
        checkpoint.objective = MaskingObjective(
            mask_ratio=checkpoint.objective.mask_ratio,
            normalize_targets=bool(flags.get("norm_pix_loss")),
        )
    return checkpoint


def extract_dino_backbone(teacher: StateDict) -> StateDict:
    """Return the ViT of a DINO training checkpoint's `teacher`, which is what DINO evaluates."""
    backbone = {}
    for full_name, tensor in teacher.items():
        name = full_name.removeprefix("module.")
        if name.startswith("backbone."):
            backbone[name.removeprefix("backbone.")] = tensor
    return backbone
