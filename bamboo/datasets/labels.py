"""Class labels: collecting them, matching their spellings, and describing them."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np

from bamboo.datasets.messages import format_examples
from bamboo.files import get_natural_sort_key

INTEGRAL_FLOAT = re.compile(r"^(-?\d+)\.0*$")
MAX_LISTED_CLASSES = 100


def normalize_label(label: str) -> str:
    """Return `label` without differences of case, of Unicode form (macOS uses NFD) or 1 and 1.0."""
    label = unicodedata.normalize("NFKC", label).casefold()
    return INTEGRAL_FLOAT.sub(r"\1", label)


def find_class_indices(names: Iterable[str], classes: Sequence[str]) -> list[int]:
    """Return the index in `classes` of each of `names`, or -1.

    A name matches after `normalize_label`, unless two classes are equal after it.
    """
    exact_indices = {name: index for index, name in enumerate(classes)}
    spelling_counts = Counter(map(normalize_label, classes))
    normalized_indices = {}
    for name, index in exact_indices.items():
        normalized_name = normalize_label(name)
        if spelling_counts[normalized_name] == 1:
            normalized_indices[normalized_name] = index

    indices = []
    for name in names:
        if name in exact_indices:
            indices.append(exact_indices[name])
        else:
            indices.append(normalized_indices.get(normalize_label(name), -1))
    return indices


def collect_classes(labels: Iterable[str]) -> list[str]:
    """Return the distinct `labels` in natural order, each in the spelling that occurs first."""
    spellings: dict[str, str] = {}
    for label in reversed(dict.fromkeys(labels)):
        spellings[normalize_label(label)] = label
    return sorted(spellings.values(), key=lambda name: get_natural_sort_key(name.casefold()))


def describe_missing_classes(
    train_labels: np.ndarray, validation_labels: np.ndarray, classes: list[str]
) -> list[str]:
    """Return one line for each split that has no example of one or more of `classes`."""
    lines = []
    for split, labels in [("training", train_labels), ("validation", validation_labels)]:
        missing_indices = np.setdiff1d(range(len(classes)), labels)
        names = [classes[index] for index in missing_indices[:MAX_LISTED_CLASSES]]
        if names:
            lines.append(f"classes with no {split} example: {', '.join(names)}")
    return lines


def describe_classes(classes: list[str]) -> str:
    """Return the class count and a few names, which reveal a dataset that was misread."""
    return f"{len(classes)} classes ({format_examples(classes)})"
