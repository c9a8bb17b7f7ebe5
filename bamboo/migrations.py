"""Every migration of a stored checkpoint, and the validation splits that older runs keep.

Format 1 gained the keys `data`, `tones` and `pending` over time, so a file may lack them.
Format 2 renamed the weights in FORMAT_2_NAMES, and added `black` to `tones`.
"""

import hashlib
import json
import os
import re
from collections import defaultdict
from typing import Any

import numpy as np
import torch

from bamboo.datasets.directories import strip_common_directory
lazy from bamboo.images.collection import ImageCollection
lazy from bamboo.images.sources import load_image_splits

FORMAT = 2
FORMAT_2_NAMES = {
    "bridge.weight": "decoder_embed.weight",  # of an MAE
    "bridge.bias": "decoder_embed.bias",
    "head.deviation": "head.std",  # of a linear probe
}
# The fields of Config that the fingerprint of a pretrained model covers. Adding a field to
# Config must not change that fingerprint, or a run with such an --init could not resume.
RELEASED_CONFIG_KEYS = (
    "depth", "width", "heads", "block", "norm", "input_norm", "eps", "activation", "mlp_ratio",
    "causal", "dropout", "drop_path", "patch_norm", "sparsity",
)  # fmt: skip

# A run that predates content hashes is recognized by the length of its data fingerprint.
LEGACY_IMAGE_FINGERPRINT_LENGTH = 12
LEGACY_TEXT_FINGERPRINT_LENGTH = 8
# The fingerprints that such a run gave the bundled datasets
LEGACY_BUNDLED_IMAGES = "3f54f4d5c7df"
LEGACY_BUNDLED_SPEECHES = "6379bd6617f3"
LEGACY_BUNDLED_REVIEWS = "d3ca6582"


def migrate_checkpoint(stored: dict[str, Any]) -> dict[str, Any]:
    """Return the stored form of a checkpoint, of any earlier format, in the current one."""
    stored = dict(stored)
    if stored["format"] == 1:
        stored["model"] = rename_weights(stored["model"], FORMAT_2_NAMES)
    if "losses" in stored:
        stored["pending"] = sum_micro_batch_losses(stored.pop("losses"))
    if "data" not in stored:
        stored["data"] = reconstruct_data_record(stored)
    if "tones" not in stored and "identity" in stored:
        stored["tones"] = {"clear": 255, "white": 0}  # transparent pixels were white
    stored["format"] = FORMAT
    return stored


def rename_weights(weights: dict[str, Any], new_names: dict[str, str]) -> dict[str, Any]:
    """Keep the order of `weights`, on which the fingerprint of an --init depends."""
    return {new_names.get(name, name): tensor for name, tensor in weights.items()}


def sum_micro_batch_losses(losses: list[tuple[int, float]]) -> dict[str, Any]:
    """Return `pending`, with one loss a step, from `losses`, which has one a micro-batch."""
    step_losses: dict[int, float] = defaultdict(float)
    for step, loss in losses:
        step_losses[step] += loss
    if not step_losses:
        return {}
    return {"loss": list(step_losses.items())}


def reconstruct_data_record(stored: dict[str, Any]) -> dict[str, Any]:
    """Return as much of the `data` record as the run's data fingerprint reveals."""
    fingerprint = stored.get("identity", {}).get("inputs", {}).get("data")
    no_hashes = torch.zeros(0, dtype=torch.long)
    record: dict[str, Any] = {
        "name": None,
        "labelled": no_hashes,
        "unlabelled": no_hashes,
        "is_whole": True,
    }
    if fingerprint == LEGACY_BUNDLED_IMAGES:
        key = "labelled" if "classes" in stored else "unlabelled"
        record[key] = torch.from_numpy(np.unique(load_image_splits(None).train.hashes))
    elif fingerprint == LEGACY_BUNDLED_REVIEWS:
        record["is_whole"] = False
    elif fingerprint not in (None, LEGACY_BUNDLED_SPEECHES):
        record["name"] = "your own data"
        record["is_whole"] = False
    return record


def compute_legacy_image_fingerprint(*collections: ImageCollection) -> str:
    digest = hashlib.sha256()
    for images in collections:
        items = get_legacy_items(images)
        has_files = images.root is not None and len(images) > 0
        classes = images.classes if has_files or images.root is None else []
        for values in (items, images.labels, np.array(classes)):
            digest.update(np.ascontiguousarray(values).view(np.uint8).data)
        digest.update(str(items.shape).encode())
        if has_files:
            sizes = [images.get_path(index).stat().st_size for index in range(len(images))]
            digest.update(np.array(sizes).data)
            for index in images.get_spaced_indices(64):
                digest.update(images.get_path(index).read_bytes())
    return digest.hexdigest()[:LEGACY_IMAGE_FINGERPRINT_LENGTH]


def get_legacy_items(images: ImageCollection) -> np.ndarray:
    """Return the pixel array, or the file names relative to their common directory."""
    if images.root is None or len(images) == 0:
        return images.items
    common_directory, _ = strip_common_directory(images.get_names(), "")
    prefix = os.fsencode(common_directory)
    return np.array([name.removeprefix(prefix) for name in images.items], "S")


def split_images_legacy(images: ImageCollection) -> tuple[ImageCollection, ImageCollection]:
    """Return (train, validation): a tenth of each class, by hashed file name or row index."""
    if images.root is None:
        keys = [b"%d" % index for index in range(len(images))]
    else:
        keys = list(get_legacy_items(images))
    hashes = np.array([hashlib.sha256(key).digest()[:8] for key in keys])
    order = np.lexsort((hashes, images.labels))  # by class, and shuffled within each class
    _, starts, sizes = np.unique(images.labels[order], return_index=True, return_counts=True)
    ranks_in_class = np.arange(len(images)) - starts.repeat(sizes)
    quantiles = (ranks_in_class + 0.5) / sizes.repeat(sizes)
    by_quantile = order[np.lexsort((hashes[order], quantiles))]
    validation_count = max(1, len(images) // 10)
    is_validation = np.zeros(len(images), bool)
    is_validation[by_quantile[:validation_count]] = True
    return images[~is_validation], images[is_validation]


def select_legacy_validation_texts(examples: list[list[str]]) -> np.ndarray:
    """Return a mask of the tenth of `examples` with the lowest case-sensitive hashes."""
    hashes = []
    for texts in examples:
        words = " ".join(texts).split()
        hashes.append(hashlib.sha256(" ".join(words).encode()).digest())
    distinct_hashes = sorted(set(hashes))
    threshold = distinct_hashes[max(0, len(distinct_hashes) // 10 - 1)]
    return np.array([value <= threshold for value in hashes])


def unquote_legacy_texts(examples: list[list[str]]) -> list[list[str]]:
    """The first release read quotes row by row, so it unquoted cells even in an unquoted table."""
    unquoted_examples = []
    for texts in examples:
        unquoted_examples.append([unquote_cell(text) for text in texts])
    return unquoted_examples


def unquote_cell(text: str) -> str:
    if re.fullmatch(r'"([^"]|"")*"', text) is None:
        return text
    return text[1:-1].replace('""', '"').strip()


def convert_legacy_byte_pair_tokenizer(description: dict[str, Any]) -> dict[str, Any]:
    """Return the description, with a tokenizer.json, of a byte-level BPE in format 1's form.

    A checkpoint keeps the old form, because the fingerprint of an --init covers it.
    """
    ids = description["ids"]
    options = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    added_tokens = []
    for token in description["specials"]:
        added_tokens.append({"id": ids[token], "content": token, "special": True} | options)
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True}
    contents = {
        "model": {"type": "BPE", "vocab": ids, "merges": description["merges"]},
        "added_tokens": added_tokens,
        "pre_tokenizer": byte_level,
        "decoder": byte_level,
    }

    first = description["first"]
    if first is not None:
        single = [
            {"SpecialToken": {"id": first, "type_id": 0}},
            {"Sequence": {"id": "A", "type_id": 0}},
        ]
        contents["post_processor"] = {
            "type": "TemplateProcessing",
            "single": single,
            "pair": [*single, {"Sequence": {"id": "B", "type_id": 1}}],
            "special_tokens": {first: {"id": first, "ids": [ids[first]], "tokens": [first]}},
        }
    return {"ids": ids, "json": json.dumps(contents)}
