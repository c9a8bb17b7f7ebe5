"""Converting a Bamboo checkpoint to a directory that transformers loads."""

import json
import re
from pathlib import Path

from bamboo import UserError
from bamboo.checkpoint import Checkpoint
from bamboo.hub.convert import StateDict
from bamboo.hub.families import ACTIVATION_NAMES, FAMILIES, Family, HubConfig, expand_name_map
from bamboo.hub.tokenizer import build_wordpiece_backend, parse_tokenizer_json, set_template
from bamboo.hub.training_metadata import TRAINING_FILE, save_training_metadata
from bamboo.hub.vocabulary import DEFAULT_SPECIAL_TOKENS
from bamboo.hub.weights import serialize_safetensors
from bamboo.outputs import claim_outputs, open_output, write_output_text
from model import Config, ImageConfig

EXPORTABLE_KINDS = ("mae", "masked", "causal", "classifier", "probe")
HIDDEN_ACT_NAMES = {name: hidden_act for hidden_act, name in ACTIVATION_NAMES.items()}


def export_checkpoint(checkpoint: Checkpoint, output_directory: Path) -> str:
    """Write `checkpoint` to `output_directory`, and return the transformers class that loads it.

    The feature statistics of a probe must already be folded into its head.
    """
    if checkpoint.image is not None:
        hub_config = build_vit_config(checkpoint, checkpoint.image)
        processor = build_processor_config(checkpoint.image)
        text_files = {"preprocessor_config.json": json.dumps(processor, indent=2)}
    else:
        hub_config = build_bert_config(checkpoint)
        text_files = build_tokenizer_files(checkpoint)
    text_files["config.json"] = json.dumps(hub_config, indent=2)
    state_dict = export_weights(checkpoint, FAMILIES[hub_config["model_type"]])
    weights_contents = serialize_safetensors(state_dict)

    claim_outputs(output_directory, ["model.safetensors", TRAINING_FILE, *text_files])
    with open_output(output_directory / "model.safetensors") as file:
        file.write(weights_contents)
    save_training_metadata(checkpoint, output_directory / TRAINING_FILE)
    for file_name, text in text_files.items():
        write_output_text(output_directory / file_name, text)
    return hub_config["architectures"][0]


def build_common_config(checkpoint: Checkpoint, model_type: str, architecture: str) -> HubConfig:
    """Return the part of config.json that image and text models share."""
    config = checkpoint.config
    required_norm = "post" if model_type == "bert" else "pre"
    if config.block != "standard" or config.norm != required_norm or config.patch_norm:
        raise UserError(
            "transformers has only the standard block, pre-LN for images and post-LN for BERT; "
            f"this model has the {config.block} block, {config.norm}-LN"
        )

    hub_config: HubConfig = {
        "model_type": model_type,
        "architectures": [architecture],
        "written_by": "bamboo",
        **build_shape_config(config),
        "hidden_act": HIDDEN_ACT_NAMES[config.activation],
        "layer_norm_eps": config.eps,
    }
    if checkpoint.classes is not None:
        labels = checkpoint.classes or ["score"]
        hub_config["id2label"] = dict(enumerate(labels))
        hub_config["label2id"] = {label: index for index, label in enumerate(labels)}
    if checkpoint.multi_label:
        hub_config["problem_type"] = "multi_label_classification"
    return hub_config | FAMILIES[model_type].required_settings


def build_shape_config(config: Config, prefix: str = "") -> HubConfig:
    return {
        f"{prefix}num_hidden_layers": config.depth,
        f"{prefix}hidden_size": config.width,
        f"{prefix}num_attention_heads": config.heads,
        f"{prefix}intermediate_size": config.mlp_width,
    }


def build_vit_config(checkpoint: Checkpoint, image_config: ImageConfig) -> HubConfig:
    if checkpoint.kind == "mae":
        assert checkpoint.decoder is not None and checkpoint.objective is not None
        hub_config = build_common_config(checkpoint, "vit_mae", "ViTMAEForPreTraining")
        hub_config |= build_shape_config(checkpoint.decoder, prefix="decoder_")
        hub_config["mask_ratio"] = checkpoint.objective.mask_ratio
        hub_config["norm_pix_loss"] = checkpoint.objective.normalize_targets
    elif checkpoint.pool == "mean":
        hub_config = build_common_config(checkpoint, "beit", "BeitForImageClassification")
    else:
        hub_config = build_common_config(checkpoint, "vit", "ViTForImageClassification")
    hub_config["image_size"] = image_config.size
    hub_config["patch_size"] = image_config.patch
    hub_config["num_channels"] = image_config.channels
    return hub_config


def build_processor_config(image_config: ImageConfig) -> HubConfig:
    """Return the settings of CLIP's processor, whose resize and crop cover every ImageConfig."""
    resize_size = round(image_config.size / image_config.center)
    size = {"shortest_edge": resize_size}
    if image_config.squash:
        size = {"height": resize_size, "width": resize_size}
    return {
        "image_processor_type": "CLIPImageProcessor",
        "size": size,
        "do_center_crop": True,
        "crop_size": {"height": image_config.size, "width": image_config.size},
        "resample": image_config.resample,
        "do_convert_rgb": image_config.channels == 3,
        "image_mean": image_config.mean,
        "image_std": image_config.std,
    }


def build_bert_config(checkpoint: Checkpoint) -> HubConfig:
    assert checkpoint.text is not None
    if checkpoint.tokenizer is None or "[PAD]" not in checkpoint.tokenizer["ids"]:
        raise UserError("a text model is exported as a BERT, and this one lacks BERT's vocabulary")
    if checkpoint.classes is not None and checkpoint.pool == "mean":
        raise UserError("transformers' BERT classifies from [CLS]; fine-tune with --pool class")
    if checkpoint.classes is not None and checkpoint.pool == "first":
        raise UserError("transformers' BERT classifies through a pooler, which this model lacks")

    hub_config = build_common_config(checkpoint, "bert", get_bert_architecture(checkpoint))
    hub_config["vocab_size"] = checkpoint.text.vocabulary
    hub_config["max_position_embeddings"] = checkpoint.text.length
    hub_config["type_vocab_size"] = checkpoint.text.segments
    hub_config["is_decoder"] = checkpoint.config.causal
    hub_config["pad_token_id"] = checkpoint.tokenizer["ids"]["[PAD]"]
    if checkpoint.kind == "causal":
        hub_config |= get_generation_token_ids(checkpoint.tokenizer["ids"])
    return hub_config


def get_bert_architecture(checkpoint: Checkpoint) -> str:
    if checkpoint.kind == "causal":
        return "BertLMHeadModel"
    if checkpoint.kind != "masked":
        return "BertForSequenceClassification"
    if "next_sentence.bias" in checkpoint.weights:
        return "BertForPreTraining"
    return "BertForMaskedLM"


def get_generation_token_ids(ids: dict[str, int]) -> HubConfig:
    """[SEP] ends a document."""
    tokens = {"bos_token_id": "[CLS]", "eos_token_id": "[SEP]", "pad_token_id": "[PAD]"}
    return {key: ids[token] for key, token in tokens.items() if token in ids}


def build_tokenizer_files(checkpoint: Checkpoint) -> dict[str, str]:
    """Return the contents of the files of the tokenizer and of `generate`, by file name."""
    assert checkpoint.text is not None and checkpoint.tokenizer is not None
    description = checkpoint.tokenizer
    ids = description["ids"]
    special_tokens = DEFAULT_SPECIAL_TOKENS["wordpiece"]
    settings: HubConfig = {key: token for key, token in special_tokens.items() if token in ids}
    settings["model_max_length"] = checkpoint.text.length
    settings["model_input_names"] = ["input_ids", "token_type_ids", "attention_mask"]
    settings["tokenizer_class"] = "PreTrainedTokenizerFast"  # which runs tokenizer.json unchanged
    files = {}
    if "json" in description:
        backend = parse_tokenizer_json(description["json"])
        settings["split_special_tokens"] = description["split_special_tokens"]
        settings["truncation_side"] = description["truncation_side"]
    else:
        settings["tokenizer_class"] = "BertTokenizer"
        settings["do_lower_case"] = description["lowercase"]
        settings["strip_accents"] = description["strip_accents"]
        # A classifier was trained to read a "[SEP]" in a text as ordinary text.
        settings["split_special_tokens"] = checkpoint.classes is not None
        backend = build_wordpiece_backend(ids, settings)
        backend.add_special_tokens(description["specials"])
        set_template(backend, "[CLS]", "[SEP]", repeats_first=False)
        files["vocab.txt"] = format_vocabulary(ids)

    if checkpoint.kind == "causal":
        # BertTokenizer would end a prompt with [SEP], after which a new document starts.
        settings["tokenizer_class"] = "PreTrainedTokenizerFast"
        settings["model_input_names"] = ["input_ids", "attention_mask"]
        set_template(backend, "[CLS]", None, repeats_first=False)
        generation_config = get_generation_token_ids(ids) | {"max_length": checkpoint.text.length}
        files["generation_config.json"] = json.dumps(generation_config, indent=2)
    files["tokenizer.json"] = backend.to_str()
    files["tokenizer_config.json"] = json.dumps(settings, indent=2)
    return files


def format_vocabulary(ids: dict[str, int]) -> str:
    tokens_by_id = {token_id: token for token, token_id in ids.items()}
    lines = []
    for token_id in range(max(tokens_by_id) + 1):
        lines.append(tokens_by_id.get(token_id, f"[unused-{token_id}]"))
    return "\n".join(lines) + "\n"


def export_weights(checkpoint: Checkpoint, family: Family) -> StateDict:
    """Return the weights of `checkpoint` with the names and layouts of `family`."""
    weights = dict(checkpoint.weights)
    if checkpoint.classes == [] and checkpoint.label_scale is not None:
        # The regression head predicts a standardized label; the export's has the label's units.
        mean, std = checkpoint.label_scale
        weights["head.weight"] = std * weights["head.weight"]
        weights["head.bias"] = std * weights["head.bias"] + mean
    if checkpoint.image is not None:
        patch_size = checkpoint.image.patch
        kernel = weights["encoder.embed.weight"].unflatten(1, (patch_size, patch_size, -1))
        weights["encoder.embed.weight"] = kernel.permute(0, 3, 1, 2)  # (D, C, patch, patch)
        for name in weights:
            if name.endswith("positions"):
                weights[name] = weights[name][None]  # (1, 1 + N, D)

    name_map = build_export_name_map(checkpoint, family)
    mismatched_names = weights.keys() ^ name_map.keys()
    if mismatched_names:
        raise UserError(f"transformers' model differs from this one in {min(mismatched_names)}")

    state_dict = {}
    for name, hub_names in name_map.items():
        parts = weights[name].chunk(len(hub_names))
        for hub_name, part in zip(hub_names, parts, strict=True):
            if not re.fullmatch(family.zero_bias_pattern, hub_name):
                state_dict[hub_name] = part
    return state_dict


def build_export_name_map(checkpoint: Checkpoint, family: Family) -> dict[str, list[str]]:
    """Return the expanded name map of the backbone and of each head that `checkpoint` has."""
    backbone_map = expand_name_map(family.backbone, checkpoint.config.depth)
    name_map = dict(backbone_map)
    decoder_depth = checkpoint.decoder.depth if checkpoint.decoder else 0
    for head in family.heads:
        head_map = expand_name_map(head, decoder_depth)
        is_present = any(name in checkpoint.weights for name in head_map)
        if is_present and "token_weight" not in head_map:  # an export has tied embeddings
            name_map |= head_map

    for name, hub_names in name_map.items():
        if name in backbone_map or name.startswith("pooler."):  # BERT's pooler is in its backbone
            name_map[name] = [family.prefix + hub_name for hub_name in hub_names]
    return name_map
