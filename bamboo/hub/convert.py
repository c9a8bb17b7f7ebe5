"""Converting a pretrained model's settings and weights to a Bamboo checkpoint.

The conversion is strict: a missing or unexpected tensor is an error.
"""

import re
from dataclasses import replace

import torch
from torch import Tensor

from bamboo import UserError
from bamboo.checkpoint import Checkpoint, MaskingObjective
from bamboo.hub.families import (
    ACTIVATION_NAMES,
    BERT,
    NAME_VARIANTS,
    Family,
    HubConfig,
    expand_name_map,
)
from model import Config

StateDict = dict[str, Tensor]
MAX_DEPTH = 1024
ANY_MODEL_HINT = "To draw its Figure 1 through transformers, use `python -m examples.any_model`"


def build_checkpoint(
    model_name: str, family: Family, hub_config: HubConfig, state_dict: StateDict
) -> Checkpoint:
    """Return the checkpoint of a model of `family`, without its image or text settings.

    This consumes `state_dict`, so that the model is not in memory twice.
    """
    config = convert_config(model_name, family, hub_config)
    weights = convert_weights(model_name, family, hub_config, state_dict)
    checkpoint = Checkpoint(
        kind="encoder", origin="public", config=config, weights=weights, pool=family.pool
    )
    if family is BERT and "pooler.weight" not in weights:
        checkpoint.pool = "mean"

    if "mask_token" in weights:
        checkpoint.kind = "mae"
        checkpoint.decoder = convert_config(model_name, family, hub_config, prefix="decoder_")
        checkpoint.objective = MaskingObjective(
            mask_ratio=hub_config["mask_ratio"], normalize_targets=hub_config["norm_pix_loss"]
        )
    elif "token_bias" in weights or family.config_overrides.get("causal"):
        checkpoint.kind = "causal" if config.causal else "masked"
    elif "head.bias" in weights:
        set_classifier_fields(checkpoint, family, hub_config)
    return checkpoint


def convert_config(
    model_name: str, family: Family, hub_config: HubConfig, prefix: str = ""
) -> Config:
    """Return the Config of the encoder, or with `prefix` "decoder_", of an MAE's decoder."""
    activation = hub_config["hidden_act"]
    if activation not in ACTIVATION_NAMES:
        raise UserError(
            f"{model_name} has the unsupported activation {activation!r}. {ANY_MODEL_HINT}"
        )

    depth = hub_config[f"{prefix}num_hidden_layers"]
    width = hub_config[f"{prefix}hidden_size"]
    heads = hub_config[f"{prefix}num_attention_heads"]
    mlp_width = hub_config[f"{prefix}intermediate_size"]
    if not 0 < depth <= MAX_DEPTH or heads < 1 or width % heads != 0:
        raise UserError(
            f"{model_name} has an invalid shape: {depth} layers, hidden size {width}, {heads} heads"
        )

    config = Config(
        depth=depth,
        width=width,
        heads=heads,
        eps=hub_config["layer_norm_eps"],
        activation=ACTIVATION_NAMES[activation],
        mlp_ratio=mlp_width / width if mlp_width else 4,
        causal=hub_config.get("is_decoder") is True,
    )
    return replace(config, **family.config_overrides)


def set_classifier_fields(checkpoint: Checkpoint, family: Family, hub_config: HubConfig) -> None:
    """Set the kind and the labels of `checkpoint`, which has a linear head.

    BERT's heads for sequences, for tokens and for multiple choice have the same tensors, so only
    the architecture in `hub_config` tells them apart.
    """
    id2label = hub_config.get("id2label", {})
    names_by_index = {int(index): str(name) for index, name in id2label.items()}
    output_count = len(checkpoint.weights["head.bias"])
    labels = [names_by_index.get(index, str(index)) for index in range(output_count)]

    architectures = " ".join(hub_config.get("architectures") or [])
    if "TokenClassification" in architectures:
        checkpoint.kind = "tagger"
        checkpoint.tags = labels
        return
    if family is BERT and "SequenceClassification" not in architectures:
        return

    checkpoint.kind = "classifier"
    if family is BERT and output_count == 1:  # regression
        checkpoint.classes = []
        checkpoint.label_scale = (0.0, 1.0)
    else:
        checkpoint.classes = labels
        checkpoint.multi_label = hub_config.get("problem_type") == "multi_label_classification"


def convert_weights(
    model_name: str, family: Family, hub_config: HubConfig, state_dict: StateDict
) -> StateDict:
    """Remove the tensors from `state_dict`, and return them with Bamboo's names and layouts."""
    normalize_names(state_dict, family)
    name_map = select_name_map(family, hub_config, state_dict)
    for hub_names in name_map.values():
        for hub_name in hub_names:
            if hub_name not in state_dict:
                state_dict[hub_name] = make_zero_bias(model_name, family, hub_name, state_dict)

    weights = {}
    for name, hub_names in name_map.items():
        parts = []
        for hub_name in hub_names:
            tensor = state_dict.pop(hub_name).float()
            is_transposed = re.fullmatch(family.transposed_pattern, hub_name) is not None
            parts.append(convert_layout(name, tensor, is_transposed))
        if any(part.shape != parts[0].shape for part in parts):
            raise UserError(f"{model_name} has tensors of unequal shapes: {', '.join(hub_names)}")
        weights[name] = torch.cat(parts) if len(parts) > 1 else parts[0].contiguous()

    for hub_name in state_dict:
        if not re.fullmatch(family.unused_pattern, hub_name):
            raise UserError(f"{model_name} has the unexpected tensor {hub_name}")

    first_position = hub_config.get("first_position", 0)
    weights["encoder.positions"] = weights["encoder.positions"][first_position:]
    if "token_weight" in weights and weights["token_weight"].equal(weights["encoder.embed.weight"]):
        del weights["token_weight"]  # most language models tie their input and output embeddings
    return weights


def normalize_names(state_dict: StateDict, family: Family) -> None:
    """Rename the tensors of `state_dict` in place to the spelling of `family`'s name maps."""
    for original_name in list(state_dict):
        name = original_name.removeprefix(family.prefix)
        for variant, spelling in NAME_VARIANTS.items():
            name = name.replace(variant, spelling)
        state_dict[name] = state_dict.pop(original_name)


def select_name_map(
    family: Family, hub_config: HubConfig, state_dict: StateDict
) -> dict[str, list[str]]:
    """Return the expanded name map of the backbone and of each head that `state_dict` has."""
    name_map = expand_name_map(family.backbone, hub_config["num_hidden_layers"])
    decoder_depth = hub_config.get("decoder_num_hidden_layers", 0)
    for head in family.heads:
        head_map = expand_name_map(head, decoder_depth)
        head_names = [*hub_names for hub_names in head_map.values()]
        if any(name in state_dict for name in head_names):
            name_map |= head_map
    return name_map


def make_zero_bias(model_name: str, family: Family, hub_name: str, state_dict: StateDict) -> Tensor:
    """Return zeros for the missing tensor `hub_name`, if it is a bias that `family` may omit."""
    weight_name = hub_name.removesuffix("bias") + "weight"
    if not re.fullmatch(family.zero_bias_pattern, hub_name) or weight_name not in state_dict:
        raise UserError(f"{model_name} lacks the tensor {hub_name}")
    return torch.zeros(len(state_dict[weight_name]))


def convert_layout(name: str, tensor: Tensor, is_transposed: bool) -> Tensor:
    """Return `tensor` in the shape that model.py expects of the weight `name`."""
    if tensor.ndim == 4:  # the patch convolution, (D, C, patch, patch), as a linear layer, (D, P)
        return tensor.permute(0, 2, 3, 1).flatten(1)
    if name.endswith("_token"):
        return tensor.reshape(1, 1, -1)
    if name.endswith("positions"):
        return tensor.squeeze(0)
    if is_transposed:
        return tensor.T
    return tensor
