"""What a run records about its data, whatever kind of data that is."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np


@dataclass
class DataInfo:
    name: str | None  # None for a bundled dataset
    fingerprints: dict[str, str]  # of the contents, for each setting that is a path
    training_hashes: np.ndarray  # one for each training example
    is_labeled: bool  # whether training uses the labels
    summary: list[str]  # lines to print
    resolved_settings: dict[str, Any] = field(default_factory=dict)  # defaults that the data gave
    checkpoint_fields: dict[str, Any] = field(default_factory=dict)  # such as the class names
