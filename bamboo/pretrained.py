"""Opening any MODEL, a run of ours or a pretrained one, and rebuilding modules from it."""

import math
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from bamboo import UserError
from bamboo.checkpoint import (
    Checkpoint,
    compute_model_fingerprint,
    decode_checkpoint,
    load_checkpoint,
)
from bamboo.files import PACKAGE_DIRECTORY
from bamboo.hub.download import HUB_NAME
from bamboo.hub.load import load_hub_model, load_weights_file
from bamboo.hub.tokenizer import build_any_tokenizer
from bamboo.hub.weights import read_safetensors
from bamboo.reference_outputs import (
    EditedModelError,
    check_encoder,
    check_head,
    compute_encoder_output,
    outputs_match,
)
from bamboo.standard_model import StandardModel
from bamboo.terminal import warn_once
from bamboo.text.tokenizers import Tokenizer
from bamboo.train.flags import Flags, format_flag, reject_flags
from bamboo.train.serialization import read_torch_file
from model import Classifier, Config, ImageEncoder, LanguageModel, TextClassifier, TextEncoder

Encoder = ImageEncoder | TextEncoder
PIXELS_HELP = "imagenet, or MEAN,STD: pixel statistics of a pretrained model whose files lack them"
HEADS_HELP = "number of attention heads, for a file that holds only weights"


def open_checkpoint(name: str, pixels: str | None = None, heads: int | None = None) -> Checkpoint:
    """Open a run directory, a checkpoint file, a Hugging Face directory or a name on the Hub.

    `pixels` and `heads` apply only where the model's files do not give them.
    """
    try:
        checkpoint = read_checkpoint(name, pixels, heads)
    except (KeyError, TypeError, ValueError, AttributeError, ArithmeticError) as error:
        raise UserError(f"{name} has a malformed setting or tensor: {error!r}") from error
    checkpoint.name = name
    checkpoint.resume_state = {}  # the optimizer's state is twice the size of the weights

    if checkpoint.identity is not None and checkpoint.step is not None:
        total_steps = checkpoint.identity.settings.get("steps", 0)
        if checkpoint.step < total_steps:
            progress = f"step {checkpoint.step} of {total_steps}"
            warn_once(f"warning: {name} is unfinished: it stopped at {progress}")
    return checkpoint


def open_init(cfg: Any) -> Checkpoint:
    """Open --init. A run that --resume continues has its own weights, and accepts edited code."""
    checkpoint = open_checkpoint(cfg.init, cfg.pixels, cfg.heads)
    resumed = load_resumed_checkpoint(cfg)
    if resumed is None or resumed.identity is None:
        return checkpoint
    checkpoint.accepts_edits = True
    if checkpoint.origin == "public" or checkpoint.tokenizer != resumed.tokenizer:
        original = restore_original_conversion(checkpoint, resumed, cfg.pixels)
        if compute_model_fingerprint(original) == resumed.identity.inputs.get("init"):
            return original
    return checkpoint


def load_resumed_checkpoint(cfg: Any) -> Checkpoint | None:
    path = Path(cfg.out or "", "checkpoint.pt")
    if cfg.resume and path.exists():
        return load_checkpoint(path)
    return None


def restore_original_conversion(
    init: Checkpoint, resumed: Checkpoint, pixels: str | None
) -> Checkpoint:
    """Return `init` as the run `resumed` read it. Format 1 read a model's files differently."""
    original = replace(init)
    if resumed.tokenizer is not None and "json" not in resumed.tokenizer:
        original.tokenizer = resumed.tokenizer
        if init.pool == "first":  # this was a pooler that started as the identity
            width = init.config.width
            pooler = {"pooler.weight": torch.eye(width), "pooler.bias": torch.zeros(width)}
            original.weights = init.weights | pooler
            original.pool = "class"
    if init.image is not None and resumed.image is not None and not pixels:
        original.image = replace(resumed.image, size=init.image.size)
    if init.objective is not None and resumed.objective is not None:
        normalize_targets = resumed.objective.normalize_targets
        original.objective = replace(init.objective, normalize_targets=normalize_targets)
    return original


def read_checkpoint(name: str, pixels: str | None, heads: int | None) -> Checkpoint:
    path = Path(name)
    if name.startswith("included:"):
        path = find_included_model(name)
    elif (path / "config.json").is_file() or is_hub_name(name):
        return load_hub_model(name, pixels=pixels)
    elif path.is_dir():
        path = path / "checkpoint.pt"
    if not path.is_file():
        raise UserError(f"there is no checkpoint at {path}")

    read_file = read_safetensors if path.suffix == ".safetensors" else read_torch_file
    contents = read_file(path)
    checkpoint = load_weights_file(name, contents, pixels=pixels, heads=heads)
    return checkpoint or decode_checkpoint(contents, path)


def find_included_model(name: str) -> Path:
    paths = {f"included:{path.stem}": path for path in PACKAGE_DIRECTORY.glob("models/*.pt")}
    if name not in paths:
        raise UserError(f"there is no {name}, only {', '.join(sorted(paths))}")
    return paths[name]


def is_hub_name(name: str) -> bool:
    """A mistyped `runs/...` or `x.pt` is a local path, and not worth a download."""
    first_component = Path(name.split("/")[0])
    if first_component.exists() or name.endswith((".pt", ".pth", ".safetensors")):
        return False
    return HUB_NAME.fullmatch(name) is not None


def get_inherited_settings(checkpoint: Checkpoint, flags: Flags, **extra_settings: int) -> Flags:
    """Return the settings that `checkpoint` determines. A flag that contradicts it is an error."""
    config = asdict(checkpoint.config)
    inherited = {name: config[name] for name in ("depth", "width", "heads", "block", "norm")}
    inherited |= extra_settings
    if checkpoint.image is not None:
        inherited["patch"] = checkpoint.image.patch
    del config["dropout"], config["drop_path"]  # regularization may change
    for name, value in (config | inherited).items():
        if flags.get(name, value) != value:
            flag_text = f"{format_flag(name)} {flags[name]}"
            raise UserError(f"{flag_text} does not match the checkpoint's {value}")

    if checkpoint.identity is not None:
        reject_flags(flags, ["pixels"], f"{checkpoint.name}, which has its pixel statistics")

    previous_settings = checkpoint.identity.settings if checkpoint.identity else {}
    if flags.get("tuning") and previous_settings and not previous_settings.get("tuning"):
        warn_once("warning: --init was trained without --tuning, so on this validation split too")
    sizes_by_width = {1024: "large", 1280: "huge"}  # of the standard ViTs and BERTs
    standard_size = sizes_by_width.get(checkpoint.config.width, "base")
    inherited["size"] = previous_settings.get("size") or standard_size
    return inherited


def get_mae_settings(checkpoint: Checkpoint, flags: Flags) -> Flags:
    """Return the settings of the MAE in --init: its shapes, and the objective that it had."""
    if checkpoint.decoder is None or checkpoint.objective is None:
        raise UserError(f"--init {checkpoint.name} has no MAE decoder to predict pixels with")
    reject_flags(flags, ["shrink_branches"], "the trained weights of --init")
    inherited = get_inherited_settings(
        checkpoint,
        flags,
        decoder_depth=checkpoint.decoder.depth,
        decoder_width=checkpoint.decoder.width,
        decoder_heads=checkpoint.decoder.heads,
    )
    return inherited | asdict(checkpoint.objective)


def reject_default_data(checkpoint: Checkpoint, name: str, source: str | None, flag: str) -> None:
    """A model that was trained on a user's data is not evaluated on bundled data by default."""
    dataset_name = checkpoint.data_record.name
    if source is None and dataset_name:
        advice = f"give that as {flag}, or {flag} embedded for the bundled dataset"
        raise UserError(f"{name} was trained on {dataset_name}; {advice}")


def load_encoder(checkpoint: Checkpoint, **config_overrides: Any) -> Any:
    """Return the ImageEncoder or TextEncoder. It shares its tensors with `checkpoint`.

    `config_overrides` are fields of Config, such as dropout.
    """
    config = replace(checkpoint.config, drop_path=0.0)
    encoder = rebuild_encoder(checkpoint, config)
    check_encoder(checkpoint, encoder)
    if checkpoint.origin == "public" and checkpoint.identity is None:
        check_model_is_standard(checkpoint)
    new_config = replace(config, **config_overrides)
    if new_config != config:
        encoder = rebuild_encoder(checkpoint, new_config)
    return encoder


def build_encoder(checkpoint: Checkpoint, config: Config) -> Encoder:
    if checkpoint.image is not None:
        return ImageEncoder(config, checkpoint.image)
    assert checkpoint.text is not None
    return TextEncoder(config, checkpoint.text)


def rebuild_encoder(checkpoint: Checkpoint, config: Config) -> Encoder:
    try:
        with SkipInitialization():
            encoder = build_encoder(checkpoint, config)
    except (KeyError, TypeError, AttributeError, RuntimeError) as error:
        raise UserError(f"{checkpoint.name} does not match model.py: {error!r}") from error
    load_weights(encoder, checkpoint.weights, prefix="encoder.", assign=True)
    return encoder


def check_model_is_standard(checkpoint: Checkpoint) -> None:
    """A pretrained model has no reference outputs, so test model.py on a narrow random copy."""
    if checkpoint.accepts_edits:
        return
    config = replace(checkpoint.config, width=16, heads=2)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        encoder = build_encoder(checkpoint, config)
    narrow_copy = replace(checkpoint, config=config, weights=encoder.state_dict(prefix="encoder."))
    expected = StandardModel(narrow_copy).compute_encoder_output()
    if not outputs_match(compute_encoder_output(encoder), expected):
        raise EditedModelError(checkpoint.name, "encoder")


class SkipInitialization(TorchFunctionMode):
    """Skip the uniform initializers, which take longer than reading the weights that replace them.

    The meta device would too, but it takes a second to import, and it would leave empty any
    buffer that an edited model computes and does not store.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        target = args[0] if args else kwargs.get("tensor")
        if isinstance(target, nn.Parameter) and func.__name__.endswith("uniform_"):
            return target
        return func(*args, **kwargs)


def load_classifier(checkpoint: Checkpoint, encoder: Encoder) -> Classifier | TextClassifier:
    """Return `encoder` under the classification or regression head of `checkpoint`."""
    assert checkpoint.classes is not None and checkpoint.pool is not None
    output_count = len(checkpoint.classes) or 1
    classifier: Classifier | TextClassifier
    if isinstance(encoder, ImageEncoder):
        classifier = Classifier(encoder, output_count, checkpoint.pool)
    else:
        classifier = TextClassifier(encoder, output_count, checkpoint.pool)
    weights = fold_probe_statistics(checkpoint) | encoder.state_dict(prefix="encoder.")
    load_weights(classifier, weights, assign=True)
    check_head(checkpoint, classifier)
    return classifier


def load_language_model(checkpoint: Checkpoint, encoder: TextEncoder) -> LanguageModel:
    """Return `encoder` under the language-model head of `checkpoint`, for predicting tokens."""
    language_model = LanguageModel(
        encoder,
        bert_head="transform.weight" in checkpoint.weights,
        tied="token_weight" not in checkpoint.weights,
    )
    names = language_model.state_dict().keys()  # the checkpoint may have other heads too
    weights = {name: tensor for name, tensor in checkpoint.weights.items() if name in names}
    weights |= encoder.state_dict(prefix="encoder.")
    load_weights(language_model, weights, assign=True)
    check_head(checkpoint, language_model)
    return language_model


def load_decoder(mae: Any, checkpoint: Checkpoint) -> None:
    """Load all of `mae` but its encoder, which is loaded already and may have been resized."""
    assert checkpoint.objective is not None
    encoder = rebuild_encoder(checkpoint, checkpoint.config)
    stored_mae = type(mae)(encoder, checkpoint.decoder, **asdict(checkpoint.objective))
    load_weights(stored_mae, checkpoint.weights, assign=True)
    check_head(checkpoint, stored_mae)

    weights = checkpoint.weights | mae.encoder.state_dict(prefix="encoder.")
    if "positions" in weights:
        weights["positions"] = interpolate_positions(weights["positions"], mae.encoder.image.grid)
    load_weights(mae, weights)


def load_weights(
    module: nn.Module, weights: dict[str, Tensor], prefix: str = "", assign: bool = False
) -> None:
    """Load the `weights` whose names start with `prefix`. Any mismatch is an error.

    With `assign`, `module` takes the tensors themselves, and nothing is copied.
    """
    actual = {name: tensor for name, tensor in weights.items() if name.startswith(prefix)}
    expected = module.state_dict(prefix=prefix)
    mismatches = []
    for name, tensor in expected.items():
        if name not in actual:
            mismatches.append(f"{name} is missing")
        elif actual[name].shape != tensor.shape:
            shapes = f"{list(actual[name].shape)}, not {list(tensor.shape)}"
            mismatches.append(f"{name} has shape {shapes}")
    mismatches += [f"{name} is unexpected" for name in actual if name not in expected]
    if mismatches:
        details = "; ".join(mismatches[:3])
        if len(mismatches) > 3:
            details += f", and {len(mismatches) - 3} more"
        raise UserError(f"the checkpoint does not match the model: {details}")

    state = {name.removeprefix(prefix): tensor for name, tensor in actual.items()}
    module.load_state_dict(state, assign=assign)


def fold_probe_statistics(checkpoint: Checkpoint) -> dict[str, Tensor]:
    """Return the weights, with a probe's head W (x - mean) / std + b as a plain linear layer."""
    weights = dict(checkpoint.weights)
    if checkpoint.kind == "probe":
        mean = weights.pop("head.mean")
        std = weights.pop("head.std")
        weights["head.weight"] = weights["head.weight"] / std
        weights["head.bias"] = weights["head.bias"] - weights["head.weight"] @ mean
    return weights


def resize_encoder(encoder: ImageEncoder, image_size: int | None) -> ImageEncoder:
    """Adapt `encoder` in place to another `image_size`, with the same patch size."""
    if image_size and image_size != encoder.image.size:
        sizes = f"from {encoder.image.size} px to {image_size} px"
        warn_once(f"interpolating the position embedding {sizes}")
        encoder.image = replace(encoder.image, size=image_size)
        grid = max(1, encoder.image.grid)
        encoder.positions.data = interpolate_positions(encoder.positions.data, grid)
    return encoder


def interpolate_positions(positions: Tensor, grid: int) -> Tensor:
    """Resize a (1 + N, D) position embedding to (1 + grid^2, D), in two dimensions."""
    old_grid = math.isqrt(len(positions) - 1)
    patch_positions = positions[1:].T.unflatten(1, (old_grid, -1))  # (D, old_grid, old_grid)
    patch_positions = F.interpolate(patch_positions[None], (grid, grid), mode="bicubic")
    patch_positions = patch_positions.reshape(-1, grid * grid).T
    return torch.cat([positions[:1], patch_positions])


def load_tokenizer(checkpoint: Checkpoint, special_tokens: bool = False) -> Tokenizer:
    """Without `special_tokens`, our WordPiece reads a "[SEP]" in a text as ordinary text."""
    if checkpoint.tokenizer is None or checkpoint.text is None:
        raise UserError("the model has no tokenizer files")
    if special_tokens:
        tokenizer = build_any_tokenizer(checkpoint.tokenizer)
    else:
        tokenizer = build_any_tokenizer(checkpoint.tokenizer, specials=[])
    tokenizer.embedding_count = checkpoint.text.vocabulary
    return tokenizer
