"""Detecting an edit that changes what a stored model computes.

A checkpoint stores the outputs of its encoder and its head on one fixed input. Loading computes
them again, with the code as it is now.
"""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn

from bamboo import UserError
from bamboo.checkpoint import Checkpoint
from model import ImageConfig, TextConfig

TOLERANCE = 5e-3  # of an output vector's norm. fp32 on another device differs by about 1e-5
MAX_TEXT_LENGTH = 128
STORED_ROW_COUNT = 8
MAX_STORED_COLUMNS = 256
HALF_MAX = torch.finfo(torch.half).max
EDIT_ADVICE = (
    "Put the edit behind a new field of Config whose default keeps the old behavior, as "
    "docs/step.md does for RMSNorm, or load it with the code that trained it"
)


def make_reference_image(config: ImageConfig) -> Tensor:
    """Return a (1, C, size, size) image of noise, from a formula that no library can change."""
    indices = torch.arange(config.channels * config.size**2, dtype=torch.float64)
    return indices.square().sin().float().view(1, *config.shape)


def make_reference_text(config: TextConfig) -> tuple[Tensor, Tensor]:
    """Return (1, T) token ids and segment ids: a sentence pair without padding."""
    length = min(config.length, MAX_TEXT_LENGTH)
    positions = torch.arange(length)[None]
    input_ids = (positions * 7919 + 5) % config.vocabulary
    segment_ids = (positions >= length // 2).long()
    return input_ids, segment_ids


def make_reference_mask(patch_count: int, visible_count: int) -> tuple[Tensor, Tensor]:
    """Return the visible and the masked patch indices of an MAE."""
    indices = torch.arange(patch_count).flip(0)[None]
    return indices[:, :visible_count], indices[:, visible_count:]


def make_reference_targets(input_ids: Tensor) -> Tensor:
    """Return the positions at which a language model predicts: the last few."""
    return torch.arange(input_ids.shape[1], device=input_ids.device)[None, -STORED_ROW_COUNT:]


def make_encoder_inputs(encoder: Any) -> list[Tensor]:
    if hasattr(encoder, "image"):
        inputs = [make_reference_image(encoder.image)]
    else:
        inputs = list(make_reference_text(encoder.text))
    return [tensor.to(encoder.positions.device) for tensor in inputs]


def run_head(model: Any, kind: str) -> Tensor:
    """Return the output of the whole `model`, a Bamboo model of `kind`, on the reference input."""
    inputs = make_encoder_inputs(model.encoder)
    if kind == "mae":
        masks = make_reference_mask(model.patch_count, model.visible_count)
        visible_indices, masked_indices = (mask.to(inputs[0].device) for mask in masks)
        return model.predict_patches(inputs[0], visible_indices, masked_indices)
    if kind in ("masked", "causal"):
        token_logits, _ = model(*inputs, make_reference_targets(inputs[0]))
        return token_logits
    batch = inputs[0] if len(inputs) == 1 else torch.stack(inputs, dim=2)
    if kind == "probe":  # loading folds its statistics into the weights, which round differently
        return model.extract_features(batch)
    return model(batch)


def round_to_half(tensor: Tensor) -> Tensor:
    """Both sides use half-precision weights, so that a slim copy has the same outputs."""
    return tensor.clamp(-HALF_MAX, HALF_MAX).half().to(tensor.dtype)


@contextmanager
def reference_mode(model: nn.Module, encoder: Any) -> Iterator[None]:
    """Temporarily make `model` deterministic, with full attention and rounded weights."""
    tensors = model.state_dict(keep_vars=True).values()
    originals = [(tensor, tensor.data) for tensor in tensors if tensor.is_floating_point()]
    training_modes = [(module, module.training) for module in model.modules()]
    attention_window = encoder.transformer.attention_window
    try:
        for tensor, data in originals:
            tensor.data = round_to_half(data)
        model.eval()
        encoder.transformer.attention_window = None
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            yield
    finally:
        for tensor, data in originals:
            tensor.data = data
        for module, is_training in training_modes:
            module.training = is_training
        encoder.transformer.attention_window = attention_window


def subsample_output(output: Tensor) -> Tensor:
    """Return a few evenly spaced vectors of `output`, small enough to store."""
    rows = output.reshape(-1, output.shape[-1]).float().cpu()
    row_count = min(STORED_ROW_COUNT, len(rows))
    row_indices = torch.linspace(0, len(rows) - 1, row_count).long()
    return rows[row_indices, :MAX_STORED_COLUMNS].clone()


def compute_encoder_output(encoder: nn.Module) -> Tensor:
    with reference_mode(encoder, encoder):
        return subsample_output(encoder(*make_encoder_inputs(encoder)))


def compute_head_output(model: nn.Module, kind: str) -> Tensor:
    with reference_mode(model, model.encoder):
        return subsample_output(run_head(model, kind))


def compute_reference_outputs(model: Any, kind: str) -> dict[str, Tensor]:
    """Return what a checkpoint of `model` stores. Other scripts load only these kinds' heads."""
    with torch.compiler.set_stance("force_eager"):
        outputs = {"encoder": compute_encoder_output(model.encoder)}
        if kind in ("classifier", "probe", "mae", "masked", "causal"):
            # A script's own head may take other arguments. Then no other script can call it.
            with suppress(TypeError, AttributeError, ValueError):
                outputs["head"] = compute_head_output(model, kind)
    return outputs


def outputs_match(actual: Tensor, expected: Tensor) -> bool:
    if actual.shape != expected.shape:
        return False
    expected_norms = expected.norm(dim=-1)
    errors = (actual - expected).norm(dim=-1)
    # The absolute term is for a vector near 0, such as a regression's single output.
    is_close = errors <= TOLERANCE * expected_norms + 1e-5
    return bool(is_close[expected_norms.isfinite()].all())  # an overflow cannot be compared


def check_encoder(checkpoint: Checkpoint, encoder: nn.Module) -> None:
    """Raise unless `encoder`, built from `checkpoint`, computes what the stored one did."""
    expected = checkpoint.reference_outputs.get("encoder")
    if expected is None or checkpoint.accepts_edits:
        return
    if not outputs_match(compute_encoder_output(encoder), expected):
        raise EditedModelError(checkpoint.name, "encoder")


def check_head(checkpoint: Checkpoint, model: nn.Module) -> None:
    expected = checkpoint.reference_outputs.get("head")
    if expected is None or checkpoint.accepts_edits:
        return
    if not outputs_match(compute_head_output(model, checkpoint.kind), expected):
        raise EditedModelError(checkpoint.name, "head")


class EditedModelError(UserError):
    def __init__(self, name: str, part: str) -> None:
        super().__init__(
            f"the {part} of {name} computes other outputs than when it was saved, so its code "
            f"({inspect.getfile(ImageConfig)}, or the script) or its weights differ. {EDIT_ADVICE}"
        )
