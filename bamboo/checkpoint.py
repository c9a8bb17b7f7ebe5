"""The typed schema of a checkpoint, and its stored form. docs/runs.md lists the stored keys.

The stored form is a dict of tensors and plain values, so opening one never runs code.
"""

import hashlib
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from bamboo import UserError
from bamboo.images.decoding import PixelConversion
from bamboo.migrations import FORMAT, RELEASED_CONFIG_KEYS, migrate_checkpoint
from bamboo.train.identity import Identity
from bamboo.train.serialization import read_torch_file, write_torch_file
from model import Config, ImageConfig, TextConfig

Origin = Literal["quick", "paper", "public"]  # how the encoder was first trained
StoredCheckpoint = dict[str, Any]


def make_empty_hashes() -> np.ndarray:
    return np.zeros(0, np.int64)


@dataclass(frozen=True, eq=False)
class DataRecord:
    """The hashes of the examples that a model was trained on, over all of its stages."""

    name: str | None = None  # of the last dataset; None for a bundled one
    labeled_hashes: np.ndarray = field(default_factory=make_empty_hashes)
    unlabeled_hashes: np.ndarray = field(default_factory=make_empty_hashes)
    is_complete: bool = True  # False if a stage was trained before checkpoints had a record

    def add_examples(self, name: str | None, hashes: np.ndarray, is_labeled: bool) -> DataRecord:
        """Return the record after training on the examples of dataset `name` with `hashes`."""
        if is_labeled:
            return replace(self, name=name, labeled_hashes=np.union1d(self.labeled_hashes, hashes))
        return replace(self, name=name, unlabeled_hashes=np.union1d(self.unlabeled_hashes, hashes))


@dataclass(frozen=True)
class MaskingObjective:
    """The objective that an MAE was trained with."""

    mask_ratio: float
    normalize_targets: bool


@dataclass(frozen=True)
class TextTask:
    """The flags that tell a text classifier which columns to read, and how many tokens."""

    task: str | None  # a GLUE task, which has its own columns
    text_columns: list[str] | None
    label_column: str | None
    length: int


@dataclass(eq=False)
class Checkpoint:
    """A model's weights, and all that is needed to rebuild it and prepare its inputs."""

    # mae, masked, causal, classifier, probe, contrastive, dino or a script's own name.
    # A pretrained model may also be a bare encoder, or a tagger (token classifier).
    kind: str
    origin: Origin
    config: Config
    weights: dict[str, Tensor]  # the encoder's names start with "encoder."
    data_record: DataRecord = field(default_factory=DataRecord)
    reference_outputs: dict[str, Tensor] = field(default_factory=dict)  # to detect edits
    config_keys: tuple[str, ...] = RELEASED_CONFIG_KEYS  # the fields that Config had when saved

    # An image model has these.
    image: ImageConfig | None = None
    pixel_conversion: PixelConversion = field(default_factory=PixelConversion)
    decoder: Config | None = None  # of an MAE
    objective: MaskingObjective | None = None

    # A text model has these.
    text: TextConfig | None = None
    tokenizer: dict[str, Any] | None = None  # what `build_tokenizer` takes
    text_task: TextTask | None = None
    tags: list[str] | None = None  # a tagger's labels

    # A classifier has these. An empty `classes` means regression.
    classes: list[str] | None = None
    pool: str | None = None  # "mean" or "class"; UNSUPPORTED_POOL if the model declares another
    label_scale: tuple[float, float] | None = None  # mean and standard deviation, in regression
    multi_label: bool = False

    # A run of ours has these.
    identity: Identity | None = None
    step: int | None = None
    resume_state: dict[str, Any] = field(default_factory=dict)  # optimizer, log, EMA and so on

    # These are not stored.
    name: str = "the model"  # for messages
    accepts_edits: bool = False  # True skips the check of the reference outputs


UNSUPPORTED_POOL = "unsupported"
# Fields that are stored unchanged, under their own names
PLAIN_FIELDS = ("tags", "classes", "label_scale", "multi_label", "step")
# The stored key, field name and class of each field that is stored as a dict of its own fields
NESTED_FIELDS = [
    ("config", "config", Config),
    ("image", "image", ImageConfig),
    ("decoder", "decoder", Config),
    ("objective", "objective", MaskingObjective),
    ("text", "text", TextConfig),
    ("reads", "text_task", TextTask),
    ("identity", "identity", Identity),
]


def encode_checkpoint(checkpoint: Checkpoint) -> StoredCheckpoint:
    """Return the stored form of `checkpoint`. A field that does not apply has no key."""
    record = checkpoint.data_record
    stored: StoredCheckpoint = {
        "format": FORMAT,
        "kind": checkpoint.kind,
        "origin": checkpoint.origin,
        "model": checkpoint.weights,
        "data": {
            "name": record.name,
            "labelled": torch.from_numpy(record.labeled_hashes),
            "unlabelled": torch.from_numpy(record.unlabeled_hashes),
            "is_whole": record.is_complete,
        },
    }
    for name in PLAIN_FIELDS:
        value = getattr(checkpoint, name)
        if value is not None and value is not False:
            stored[name] = value
    for key, name, _ in NESTED_FIELDS:
        value = getattr(checkpoint, name)
        if value is not None:
            stored[key] = asdict(value)

    if checkpoint.reference_outputs:
        stored["reference_outputs"] = checkpoint.reference_outputs
    if checkpoint.image is not None:
        conversion = checkpoint.pixel_conversion
        stored["tones"] = {
            "clear": conversion.background,
            "white": conversion.white_level,
            "black": conversion.black_level,
        }
    if checkpoint.text is not None:
        stored["tokenizer"] = checkpoint.tokenizer
    if checkpoint.pool == UNSUPPORTED_POOL:
        stored["pool"] = None
    elif checkpoint.pool is not None:
        stored["pool"] = checkpoint.pool
    return stored | checkpoint.resume_state


def decode_checkpoint(stored: StoredCheckpoint, path: Path | str) -> Checkpoint:
    """Return the Checkpoint for a stored form of any format. `path` is named in errors."""
    if "format" not in stored or "model" not in stored:
        raise UserError(f"{path} was not written by Bamboo")
    if stored["format"] not in range(1, FORMAT + 1):
        raise UserError(f"{path} has format {stored['format']}, which needs a newer Bamboo")
    unknown_fields = stored.get("config", {}).keys() - Config.__dataclass_fields__.keys()
    if unknown_fields:
        raise UserError(
            f"{path} needs the field {min(unknown_fields)} of Config, which model.py lacks; "
            "restore the edit that it was trained with"
        )
    try:
        return decode_fields(migrate_checkpoint(stored))
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise UserError(f"{path} is malformed or does not match model.py: {error!r}") from error


def decode_fields(stored: StoredCheckpoint) -> Checkpoint:
    remaining = dict(stored)
    del remaining["format"]
    record = remaining.pop("data")
    fields: dict[str, Any] = {
        "kind": remaining.pop("kind"),
        "origin": remaining.pop("origin"),
        "config_keys": tuple(remaining["config"]),
        "tokenizer": remaining.pop("tokenizer", None),
        "reference_outputs": remaining.pop("reference_outputs", {}),
        # A slim copy is in half precision.
        "weights": {name: tensor.float() for name, tensor in remaining.pop("model").items()},
        "data_record": DataRecord(
            name=record["name"],
            labeled_hashes=record["labelled"].numpy(),
            unlabeled_hashes=record["unlabelled"].numpy(),
            is_complete=record["is_whole"],
        ),
    }
    for name in PLAIN_FIELDS:
        if name in remaining:
            fields[name] = remaining.pop(name)
    for key, name, field_class in NESTED_FIELDS:
        if key in remaining:
            fields[name] = field_class(**remaining.pop(key))

    if "tones" in remaining:
        conversion = remaining.pop("tones")
        fields["pixel_conversion"] = PixelConversion(
            conversion["clear"], conversion["white"], conversion.get("black", 0)
        )
    if "pool" in remaining:
        fields["pool"] = remaining.pop("pool") or UNSUPPORTED_POOL
    return Checkpoint(**fields, resume_state=remaining)


def save_checkpoint(checkpoint: Checkpoint, path: Path) -> None:
    write_torch_file(encode_checkpoint(checkpoint), path)


def load_checkpoint(path: Path) -> Checkpoint:
    return decode_checkpoint(read_torch_file(path), path)


def get_data_fingerprint(checkpoint: Checkpoint | None) -> str:
    """Return the fingerprint of the --data of `checkpoint`'s run, or "" if there is none."""
    if checkpoint is None or checkpoint.identity is None:
        return ""
    return checkpoint.identity.inputs.get("data", "")


def load_resumed_checkpoint(cfg: Any) -> Checkpoint | None:
    """Return the checkpoint in `cfg.out` that `cfg.resume` continues, if there is one."""
    path = Path(cfg.out or "", "checkpoint.pt")
    return load_checkpoint(path) if cfg.resume and path.exists() else None


def compute_model_fingerprint(checkpoint: Checkpoint) -> str:
    """Hash all that determines what the model computes, for the identity of a run with --init."""
    stored = encode_checkpoint(checkpoint)
    weights = checkpoint.weights
    if checkpoint.origin == "public" and checkpoint.kind in ("masked", "causal"):
        # Fine-tuning discards a language-model head, so the run does not depend on it.
        stored["kind"] = "encoder"
        prefixes = ("encoder.", "norm.", "pooler.")
        weights = {name: tensor for name, tensor in weights.items() if name.startswith(prefixes)}
    for key in {"config", "decoder"} & stored.keys():  # without fields that were added since
        stored[key] = {name: stored[key][name] for name in checkpoint.config_keys}
    keys = ("kind", "config", "image", "decoder", "tokenizer", "classes", "pool")
    digest = hashlib.sha256(repr([stored.get(key) for key in keys]).encode())
    for tensor in weights.values():
        digest.update(tensor.float().contiguous().numpy().data)
    return digest.hexdigest()[:12]
