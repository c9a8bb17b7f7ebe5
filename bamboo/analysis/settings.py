"""The settings of analyze.py that this package reads, and their validation."""

from collections.abc import Sequence
from typing import Protocol

from bamboo import UserError
from bamboo.train.flags import Device, Flags, reject_flags

INPUT_FLAGS = ("data", "text", "text_column", "encoding", "samples", "layer_by_layer")
# The flags that each figure would ignore
UNUSED_FLAGS: dict[str, tuple[str, ...]] = {
    "all": (),
    "figure2": (*INPUT_FLAGS, "sentence", "dashed"),
    "gains": (*INPUT_FLAGS, "sentence", "dashed"),
    "tokens": ("text", "text_column", "samples", "dashed"),
}


class AnalysisSettings(Protocol):
    models: Sequence[str]
    labels: Sequence[str]
    dashed: Sequence[str]
    data: str | None
    text: str | None
    text_column: str
    encoding: str
    samples: int | None
    sentence: str
    out: str
    device: Device | None
    layer_by_layer: bool
    pixels: str | None
    heads: int | None


def validate_labels(cfg: AnalysisSettings) -> None:
    """Raise a UserError unless `cfg.labels` and `cfg.dashed` match `cfg.models`."""
    if not cfg.models:
        raise UserError("no MODEL was given; name at least one model")
    if len(cfg.labels) != len(cfg.models):
        raise UserError(
            f"--labels has {len(cfg.labels)} names for {len(cfg.models)} models; give one for each"
        )
    for label in cfg.dashed:
        if label not in cfg.labels:
            raise UserError(f"--dashed {label} is not one of the labels {list(cfg.labels)}")


def reject_unused_flags(flags: Flags, figure: str) -> None:
    unused_names = UNUSED_FLAGS.get(figure, ("sentence",))
    if not flags.get("models"):  # then these two select the included models of a modality
        unused_names = tuple(name for name in unused_names if name not in ("data", "text"))
    reject_flags(flags, unused_names, figure)
