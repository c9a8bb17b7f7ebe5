"""Loading a model directory in the format of transformers."""

from bamboo import UserError
from bamboo.checkpoint import UNSUPPORTED_POOL, Checkpoint
from bamboo.hub.convert import ANY_MODEL_HINT, build_checkpoint
from bamboo.hub.download import ModelDirectory, read_json
from bamboo.hub.families import BERT, COMMON_DEFAULTS, FAMILIES, Family, HubConfig
from bamboo.hub.pixels import read_image_config
from bamboo.hub.training_metadata import TRAINING_FILE, restore_training_metadata
from bamboo.hub.vocabulary import read_tokenizer
from bamboo.hub.weights import read_weights
from model import TextConfig


def load_transformers_model(directory: ModelDirectory, pixels: str | None) -> Checkpoint:
    """Load the model in `directory`. `pixels` fills in missing pixel statistics."""
    family, hub_config = read_hub_config(directory)
    if "vocab_size" in family.defaults:
        checkpoint = load_text_model(directory, family, hub_config)
    else:
        # The weights are read last, so that a rejected model is not downloaded.
        image_config = read_image_config(directory, family, hub_config, pixels)
        checkpoint = build_checkpoint(directory.name, family, hub_config, read_weights(directory))
        checkpoint.image = image_config

    if hub_config.get("written_by") == "bamboo":
        training_path = directory.find_file(TRAINING_FILE)
        if training_path is not None:
            return restore_training_metadata(checkpoint, training_path)
    return checkpoint


def read_hub_config(directory: ModelDirectory) -> tuple[Family, HubConfig]:
    """Return the model's family, and its config.json with the defaults and aliases resolved."""
    contents = read_json(directory.require_file("config.json"))
    model_type = contents.get("model_type", "")
    if model_type not in FAMILIES:
        raise UserError(
            f"{directory.name} has model_type {model_type!r}; "
            f"Bamboo supports {', '.join(FAMILIES)}. {ANY_MODEL_HINT}"
        )
    family = FAMILIES[model_type]
    if model_type == "clip":
        contents = contents.get("vision_config_dict") or contents.get("vision_config") or {}

    hub_config = COMMON_DEFAULTS | family.defaults | contents
    for key, alias in family.aliases.items():
        if alias in contents:
            hub_config[key] = contents[alias]
    for key, required_value in family.required_settings.items():
        value = hub_config.get(key, required_value)
        if value != required_value:
            raise UserError(
                f"{directory.name}: Bamboo does not support {model_type} with {key}={value}. "
                f"{ANY_MODEL_HINT}"
            )
    return family, hub_config


def load_text_model(directory: ModelDirectory, family: Family, hub_config: HubConfig) -> Checkpoint:
    default_class = "BertTokenizer" if family is BERT else "GPT2Tokenizer"
    # Our causal export leaves a prompt open for `generate`, but was trained with a final [SEP].
    is_causal_export = hub_config.get("written_by") == "bamboo" and hub_config["is_decoder"]
    tokenizer = read_tokenizer(directory, default_class, use_bert_template=is_causal_export)
    checkpoint = build_checkpoint(directory.name, family, hub_config, read_weights(directory))
    checkpoint.tokenizer = tokenizer
    checkpoint.text = TextConfig(
        vocabulary=hub_config["vocab_size"],
        length=hub_config["max_position_embeddings"],
        segments=hub_config.get("type_vocab_size", 0),
    )
    if family is BERT and checkpoint.kind == "encoder":
        apply_declared_pooling(checkpoint, directory)
    return checkpoint


def apply_declared_pooling(checkpoint: Checkpoint, directory: ModelDirectory) -> None:
    """Set the pooling of `checkpoint` to the one that sentence-transformers declares, if any.

    Such a model was not trained to use BERT's pooler.
    """
    pooling_config = directory.read_settings("1_Pooling/config.json")
    if not pooling_config:
        return

    modes = list_pooling_modes(pooling_config)
    if modes == ["mean"]:
        checkpoint.pool = "mean"
    elif modes == ["cls"]:
        checkpoint.pool = "first"
    else:
        checkpoint.pool = UNSUPPORTED_POOL


def list_pooling_modes(pooling_config: HubConfig) -> list[str]:
    """Return ["mean"] for both "pooling_mode_mean_tokens": true and "pooling_mode": "mean"."""
    modes = []
    for key, is_enabled in pooling_config.items():
        if key.startswith("pooling_mode_") and is_enabled:
            modes.append(key.split("_")[2])
    return modes or [pooling_config.get("pooling_mode", "")]
