"""Matching the outputs of a loaded head to the classes of the data, by name."""

import re
from collections.abc import Sequence
from typing import Any

from bamboo import UserError
from bamboo.checkpoint import Checkpoint
from bamboo.datasets.labels import find_class_indices
from bamboo.files import PACKAGE_DIRECTORY
from bamboo.pretrained import load_classifier, load_weights, rebuild_encoder
from bamboo.terminal import warn_once
from bamboo.text.glue import GLUE_TASKS
from bamboo.train.distributed import print_rank0
from model import Classifier, TextClassifier

WORDNET_ID = re.compile(r"n\d{8}")
IMAGENET_IDS_PATH = PACKAGE_DIRECTORY / "data" / "imagenet-ids.txt"


def has_placeholder_names(classes: list[str]) -> bool:
    """transformers calls outputs without a name LABEL_0, LABEL_1 and so on."""
    return all(name.removeprefix("LABEL_") == str(index) for index, name in enumerate(classes))


def get_head_labels(checkpoint: Checkpoint) -> list[str]:
    """Return the label of each output. A pretrained model's unnamed outputs are 0, 1, ..."""
    classes = checkpoint.classes or []
    if checkpoint.identity is None and has_placeholder_names(classes):
        return [str(index) for index in range(len(classes))]
    return classes


def match_head_to_directories(checkpoint: Checkpoint, directory_names: list[str]) -> list[str]:
    """Return each output's name among the class directories, or its own name if none matches."""
    classes = checkpoint.classes or []
    for names in (classes, get_head_labels(checkpoint)):
        if all(index >= 0 for index in find_class_indices(directory_names, names)):
            return names
    if checkpoint.identity is not None:  # a run of ours took its names from directories
        return classes

    are_wordnet_ids = all(WORDNET_ID.fullmatch(name) for name in directory_names)
    is_unnamed = has_placeholder_names(classes)
    is_imagenet_head = len(classes) == 1000 and (is_unnamed or "tench" in classes[0])  # class 0
    if are_wordnet_ids and is_imagenet_head:
        imagenet_ids = IMAGENET_IDS_PATH.read_text("utf-8").split()
        if set(directory_names) <= set(imagenet_ids):
            return imagenet_ids
    is_incomparable = is_unnamed or (are_wordnet_ids and not WORDNET_ID.fullmatch(classes[0]))
    if is_incomparable and len(directory_names) == len(classes):
        warn_once("note: the model lacks the class names, so they are indexed in sorted order")
        return sorted(directory_names)
    return classes


def find_output_order(
    checkpoint: Checkpoint, classes: list[str], class_meanings: Sequence[str] = ()
) -> list[int] | None:
    """Return the head's output for each of `classes`, or None unless it has exactly these.

    `class_meanings` are other names of the classes, such as negative and positive for 0 and 1.
    """
    if checkpoint.classes is None:
        return None
    head_labels = get_head_labels(checkpoint)
    candidates = [classes, class_meanings] if class_meanings else [classes]
    for names in candidates:
        order = find_class_indices(names, head_labels)
        if sorted(order) == list(range(len(head_labels))):
            return order
    return None


def restore_head(
    classifier: Classifier | TextClassifier,
    init: Checkpoint,
    cfg: Any,
    kind: str,
    classes: list[str],
) -> None:
    """Load the head of `init` if it is for this task. Otherwise load only its norm and pooler."""
    class_meanings = GLUE_TASKS[cfg.task].class_meanings if cfg.task else ()
    order = find_output_order(init, classes, class_meanings)
    if cfg.eval_only and cfg.task and order is None:
        raise UserError(f"--task {cfg.task} has the labels {classes}, not {init.classes}")

    # Several GLUE tasks have the same labels. A pretrained model names no task.
    is_same_task = init.text_task is None or init.text_task.task == cfg.task
    is_same_head = order is not None and init.kind == kind and init.pool == cfg.pool
    if not (cfg.eval_only or (is_same_task and is_same_head)):
        for name in ("norm", "pooler"):
            key = f"{name}.weight"
            if key in init.weights and key in classifier.state_dict():
                load_weights(getattr(classifier, name), init.weights, prefix=f"{name}.")
        return

    load_classifier(init, rebuild_encoder(init, init.config))  # raises if the head was edited
    # The encoder is loaded already, and its position embedding may have been interpolated.
    weights = init.weights | classifier.encoder.state_dict(prefix="encoder.")
    if order:
        weights["head.weight"] = weights["head.weight"][order]
        weights["head.bias"] = weights["head.bias"][order]
    load_weights(classifier, weights)
    print_rank0("using the head of --init")
