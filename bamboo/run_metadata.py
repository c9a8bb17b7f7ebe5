"""Describing a run from its settings, model and data, so that no script has to."""

import textwrap
from dataclasses import asdict
from pathlib import Path
from typing import Any

from bamboo.checkpoint import Checkpoint, DataRecord, MaskingObjective, compute_model_fingerprint
from bamboo.datasets.info import DataInfo
from bamboo.train.identity import Identity, compute_identity


def identify_run(
    script: str, cfg: Any, metadata: Checkpoint, data_info: DataInfo, init: Checkpoint | None
) -> Identity:
    """The identity has the resolved value of each default that the data or the model gave."""
    inputs = dict(data_info.fingerprints)
    if hasattr(cfg, "init"):
        inputs["init"] = "random" if init is None else compute_model_fingerprint(init)
    settings = asdict(cfg) | data_info.resolved_settings
    settings["heads"] = metadata.config.heads
    if metadata.decoder is not None:
        settings["decoder_heads"] = metadata.decoder.heads
    return compute_identity(Path(script).resolve(), settings, inputs)


def describe_model(
    cfg: Any, kind: str, model: Any, data_info: DataInfo, init: Checkpoint | None
) -> Checkpoint:
    """Return the run's checkpoint without weights or training state. `model` has an `encoder`."""
    previous_record = DataRecord() if init is None else init.data_record
    hashes = data_info.training_hashes
    if cfg.steps == 0:
        hashes = hashes[:0]
    checkpoint = Checkpoint(
        kind=kind,
        origin=cfg.recipe if init is None else init.origin,
        config=model.encoder.config,
        weights={},
        data_record=previous_record.add_examples(data_info.name, hashes, data_info.is_labeled),
        image=getattr(model.encoder, "image", None),
        text=getattr(model.encoder, "text", None),
        **data_info.checkpoint_fields,
    )
    if isinstance(getattr(model, "pool", None), str):
        checkpoint.pool = model.pool
    if kind == "mae":
        checkpoint.decoder = model.decoder.config
        checkpoint.objective = MaskingObjective(cfg.mask_ratio, cfg.normalize_targets)
    return checkpoint


def format_settings(settings: dict[str, Any]) -> list[str]:
    """Return lines of name=value, without the settings that are off."""
    pairs = []
    for name, value in settings.items():
        if isinstance(value, float) and value:
            pairs.append(f"{name}={value:.4g}")
        elif value or type(value) is int:
            pairs.append(f"{name}={value}")
    return textwrap.wrap(" ".join(pairs), width=100, subsequent_indent="  ")
