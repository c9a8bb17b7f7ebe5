"""An export's training.pt: the part of a checkpoint that the files of transformers cannot hold."""

from pathlib import Path

from bamboo.checkpoint import Checkpoint, decode_checkpoint, encode_checkpoint
from bamboo.train.serialization import read_torch_file, write_torch_file

TRAINING_FILE = "training.pt"
# Keys of a checkpoint's stored form
TRAINING_KEYS = ("origin", "data", "identity", "tones", "reads", "label_scale")


def save_training_metadata(checkpoint: Checkpoint, path: Path) -> None:
    stored = encode_checkpoint(checkpoint)
    metadata = {key: stored[key] for key in ("format", *TRAINING_KEYS) if key in stored}
    write_torch_file(metadata, path)


def restore_training_metadata(checkpoint: Checkpoint, path: Path) -> Checkpoint:
    """Return `checkpoint`, which was converted from an export, with the metadata at `path`."""
    metadata = read_torch_file(path)
    stored = encode_checkpoint(checkpoint)
    # An older file may lack these. The migrations then infer them from its identity.
    stored.pop("data")
    stored.pop("tones", None)
    for key in TRAINING_KEYS:
        if key in metadata:
            stored[key] = metadata[key]
    restored = decode_checkpoint(stored, path)

    if restored.classes == [] and restored.label_scale is not None:
        # An exported regression head predicts in the labels' units; a checkpoint's is standardized.
        mean, std = restored.label_scale
        weights = restored.weights
        weights["head.weight"] = weights["head.weight"] / std
        weights["head.bias"] = (weights["head.bias"] - mean) / std
    return restored
