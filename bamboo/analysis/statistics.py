"""The values of measures at each layer, accumulated over batches, and their statistics."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Literal, SupportsFloat

import numpy as np
from torch import Tensor

Modality = Literal["text", "images"]
Measure = Callable[[Tensor], Tensor]  # hidden states (B, T, D) -> (B,)
Statistic = Callable[[list[float]], SupportsFloat]
Curves = dict[str, list[float]]  # measure name -> value at each layer

# Student's t for a 95% confidence interval, by degrees of freedom
T_95 = {1: 12.706, 2: 4.303, 3: 3.182, 4: 2.776, 5: 2.571, 7: 2.365, 9: 2.262, 19: 2.093, 59: 2.001}
FLAT_THRESHOLD = 0.05  # the paper says "constant" and gives no tolerance, so this one is ours


@dataclass(eq=False)
class LayerMetrics:
    """One model's values of each measure at each layer: one for each example or attention head."""

    name: str
    label: str  # in the legend. Models with the same label are seeds of one experiment
    modality: Modality
    objective: str = ""  # the checkpoint's `kind`, such as "mae" or "classifier"
    shape: str = ""  # depth and width, for a caption
    input_description: str = ""  # for a caption
    values: dict[str, dict[int, list[float]]] = field(default_factory=dict)  # by measure and layer

    def add(self, layer: int, values: dict[str, Tensor]) -> None:
        """Append one batch's `values` (measure name -> tensor) at the zero-based `layer`."""
        for measure, tensor in values.items():
            values_by_layer = self.values.setdefault(measure, defaultdict(list))
            values_by_layer[layer].extend(tensor.flatten().tolist())

    def get_curve(self, measure: str, statistic: Statistic = np.mean) -> list[float]:
        """Return `statistic` of the values of `measure` at each layer."""
        return [float(statistic(values)) for values in self.values[measure].values()]

    def get_curves(self, statistic: Statistic = np.mean, name_format: str = "{}") -> Curves:
        """Return the curve of every measure, keyed by `name_format` of its name."""
        curves = {}
        for measure in self.values:
            curves[name_format.format(measure)] = self.get_curve(measure, statistic)
        return curves


def group_by_modality(all_metrics: Iterable[LayerMetrics]) -> dict[Modality, list[LayerMetrics]]:
    groups = defaultdict(list)
    for metrics in all_metrics:
        groups[metrics.modality].append(metrics)
    return groups


def group_by_label(all_metrics: Iterable[LayerMetrics]) -> dict[str, list[LayerMetrics]]:
    groups = defaultdict(list)
    for metrics in all_metrics:
        groups[metrics.label].append(metrics)
    return groups


def compute_confidence_half_width(values: Sequence[float]) -> float:
    """Return half the width of the 95% confidence interval of the mean, or 0 for one value."""
    if len(values) < 2:
        return 0.0
    # Rounding down to a row of T_95 gives the wider interval.
    degrees_of_freedom = max(degrees for degrees in T_95 if degrees < len(values))
    standard_deviation = float(np.std(values, ddof=1))
    return T_95[degrees_of_freedom] * standard_deviation / math.sqrt(len(values))


def describe_trend(curve: Sequence[float]) -> str:
    """Return a phrase such as "rises from 0.20 to 0.80", from the first layer to the last."""
    first = curve[0]
    last = curve[-1]
    endpoints = f"from {first:.2f} to {last:.2f}"
    overshoot = max(curve) - max(first, last)
    undershoot = min(first, last) - min(curve)
    if overshoot > FLAT_THRESHOLD and overshoot > undershoot:
        return f"goes {endpoints}, with a maximum of {max(curve):.2f}"
    if undershoot > FLAT_THRESHOLD:
        return f"goes {endpoints}, with a minimum of {min(curve):.2f}"
    if abs(last - first) <= FLAT_THRESHOLD:
        return f"stays flat, {endpoints}"
    if last > first:
        return f"rises {endpoints}"
    return f"falls {endpoints}"
