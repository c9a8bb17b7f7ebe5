"""The `crate` figure: the compression and the sparsity that CRATE optimizes. See docs/blocks.md."""

from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from bamboo.analysis.figures import describe_method, describe_trends, make_lines, save_figure
from bamboo.analysis.hidden_states import (
    LabeledModel,
    map_models,
    measure_hidden_states,
    measure_module_inputs,
)
from bamboo.analysis.inputs import load_inputs
from bamboo.analysis.settings import AnalysisSettings
from bamboo.analysis.statistics import LayerMetrics
from bamboo.blocks.crate import MSSA
from bamboo.plotting.charts import Panel, draw_line_chart
from model import split_heads

EPSILON_SQUARED = 0.01  # the quantization error of the coding rate


def compute_compression(attention: MSSA, x: Tensor, mask: Tensor | None) -> dict[str, Tensor]:
    """Return 1/2 the sum over heads of log det(I + p / (T eps^2) W^T W), for unit rows of W."""
    projections = split_heads(attention.subspaces(x), attention.heads)  # (B, H, T, p)
    W = F.normalize(projections, dim=3).cpu()
    T, p = W.shape[2:]
    scale = p / (T * EPSILON_SQUARED)
    coding_rates = torch.logdet(torch.eye(p) + scale * W.mT @ W) / 2  # (B, H)
    return {"compression": coding_rates.sum(dim=1)}


def compute_sparsity(hidden_states: Tensor) -> dict[str, Tensor]:
    """Return the fraction of nonzero entries, so lower is sparser."""
    return {"sparsity": (hidden_states != 0).float().mean(dim=(1, 2))}


def draw_crate(cfg: AnalysisSettings) -> None:
    def measure_model(model: LabeledModel) -> LayerMetrics:
        inputs = load_inputs(model, cfg)
        metrics = measure_module_inputs(model, inputs, MSSA, compute_compression)
        metrics.values |= measure_hidden_states(model, inputs, compute_sparsity).values
        return metrics

    all_metrics = map_models(measure_model, cfg)
    panels = []
    caption = ["Yu et al. expect the coding rate and the nonzero fraction to fall with depth."]
    for name, y_label in [("compression", "coding rate"), ("sparsity", "nonzero fraction")]:
        lines = make_lines(all_metrics, name, cfg.dashed)
        panels.append(Panel(name, y_label, lines))
        caption.append(f"Measured {name}: {describe_trends(lines)}")
    caption.append(describe_method(all_metrics))
    canvas = draw_line_chart("Compression and sparsity in CRATE", panels, caption)
    save_figure(Path(cfg.out, "crate"), canvas, all_metrics)
