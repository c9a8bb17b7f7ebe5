"""The `bound` figure: Equations 2 to 4, which bound the high frequencies that attention keeps.

Shapes: B examples, T tokens, D width, H heads, d = D / H.
"""

import math
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from bamboo import UserError
from bamboo.analysis.figures import describe_method, make_paired_lines, save_figure
from bamboo.analysis.hidden_states import LabeledModel, map_models, measure_module_inputs
from bamboo.analysis.inputs import load_inputs
from bamboo.analysis.settings import AnalysisSettings
from bamboo.analysis.statistics import Curves, LayerMetrics
from bamboo.plotting.canvas import truncate_label
from bamboo.plotting.charts import Panel, draw_line_chart
from bamboo.reference_outputs import outputs_match
from model import Attention

MAX_LOGIT_ELEMENTS = 2**24  # in the (B, H, T, T) logits, which outgrow the hidden states if T > d

CenterTokens = Callable[[Tensor], Tensor]  # the paper's HC: (B, T, D) minus its mean token


def compute_spectral_norm(matrices: Tensor) -> Tensor:
    return torch.linalg.matrix_norm(matrices.cpu(), ord=2).to(matrices.device)


def compute_bounds(
    attention: Attention, x: Tensor, mask: Tensor | None, center_tokens: CenterTokens
) -> dict[str, Tensor]:
    """Return both sides of Equations 2 and 4, (B, H) each, with no residual connection."""
    _, T, D = x.shape
    H = attention.heads
    d = D // H
    x = F.pad(x, (0, 1), value=1.0)  # a bias is the weight of one more input, which is always 1
    weights = torch.cat([attention.qkv.weight, attention.qkv.bias[:, None]], dim=1)
    W_Q, W_K, W_V = weights.view(3, H, d, D + 1).mT  # each (H, D + 1, d)
    q, k, v = (torch.einsum("bti,hid->bhtd", x, W) for W in (W_Q, W_K, W_V))
    logits = q @ k.mT / math.sqrt(d)  # (B, H, T, T)
    actual_output = attention.forward(x[:1, :, :D], mask)  # a call would run this hook again
    if mask is None:
        mask = torch.ones(T, T, dtype=torch.bool, device=x.device)
    y = logits.where(mask, -math.inf).softmax(dim=3) @ v  # (B, H, T, d)
    if not outputs_match(attention.out(y[:1].transpose(1, 2).flatten(2)), actual_output):
        raise UserError(
            "`bound` checks equations about softmax(q k^T / sqrt(d)) v, but this model's Attention "
            "computes something else; see the edits in model.py"
        )

    # Equation 2: |HC[y]| <= tau |HC[x]|
    output_norm = center_tokens(y.flatten(0, 1)).norm(dim=(1, 2)).view(-1, H)
    input_norm = center_tokens(x).norm(dim=(1, 2))[:, None]
    ratio = output_norm / input_norm.clamp(min=1e-12)

    # Equation 3, divided through by e^(2 alpha), which would overflow
    alpha = logits.where(mask, 0).abs().amax(dim=(2, 3))
    softmax_factor = T / (1 + (T - 1) * torch.exp(-2 * alpha))
    tau = softmax_factor.sqrt() * compute_spectral_norm(W_V[:, :-1])

    # Equation 4. By their QR decompositions, W_Q W_K^T has the norm of the d x d R_Q R_K^T.
    R_Q = torch.linalg.qr(W_Q.cpu()).R.to(x.device)
    R_K = torch.linalg.qr(W_K.cpu()).R.to(x.device)
    gamma = x.norm(dim=2).amax(dim=1, keepdim=True)
    alpha_limit = gamma**2 * compute_spectral_norm(R_Q @ R_K.mT) / math.sqrt(d)
    return {
        "ratio": ratio,
        "tau": tau,
        "alpha": alpha,
        "alpha_limit": alpha_limit,
        "ratio_over_tau": ratio / tau.clamp(min=1e-12),
        "alpha_over_limit": alpha / alpha_limit.clamp(min=1e-12),
    }


def compute_bounds_in_chunks(
    attention: Attention, x: Tensor, mask: Tensor | None, center_tokens: CenterTokens
) -> dict[str, Tensor]:
    """Return `compute_bounds`, in bounded memory. `mask` is (T, T), as the inputs are unpadded."""
    logits_per_example = attention.heads * x.shape[1] ** 2
    chunk_size = max(1, MAX_LOGIT_ELEMENTS // logits_per_example)
    chunks = [
        compute_bounds(attention, chunk, mask, center_tokens) for chunk in x.split(chunk_size)
    ]
    values = {}
    for name in chunks[0]:
        values[name] = torch.cat([chunk[name] for chunk in chunks])
    return values


def draw_bound(cfg: AnalysisSettings, center_tokens: CenterTokens) -> None:
    """Save each side's mean over heads and examples, with the tightest case in the caption."""
    compute_measures = partial(compute_bounds_in_chunks, center_tokens=center_tokens)

    def measure_model(model: LabeledModel) -> LayerMetrics:
        return measure_module_inputs(model, load_inputs(model, cfg), Attention, compute_measures)

    all_metrics = map_models(measure_model, cfg)
    make_bound_lines = partial(
        make_paired_lines,
        all_metrics,
        paired_suffix="bound",
        labels=cfg.labels,
        dashed_labels=cfg.dashed,
    )
    ratio_panel = Panel(
        title="(a) Equations 2 and 3",
        y_label="high-frequency norm, output / input",
        lines=make_bound_lines("ratio", paired_measure="tau"),
        reference_y=1,
        log_scale=True,
    )
    logit_panel = Panel(
        title="(b) Equation 4",
        y_label="largest attention logit",
        lines=make_bound_lines("alpha", paired_measure="alpha_limit"),
        log_scale=True,
    )
    caption = [
        "The paper bounds the fraction of the high-frequency component (the differences between"
        " tokens) that an attention head keeps (a), through its largest logit (b). Only a bound"
        " below 1 in (a) would force over-smoothing.",
        *(describe_tightness(metrics) for metrics in all_metrics),
        describe_method(all_metrics, "Lines are means over heads and examples."),
    ]
    title = "Do the paper's bounds hold, and are they tight?"
    canvas = draw_line_chart(title, [ratio_panel, logit_panel], caption)
    save_figure(Path(cfg.out, "bound"), canvas, all_metrics, get_csv_curves)


def describe_tightness(metrics: LayerMetrics) -> str:
    ratio_fraction = max(metrics.get_curve("ratio_over_tau", max))
    alpha_fraction = max(metrics.get_curve("alpha_over_limit", max))
    return (
        f"In {truncate_label(metrics.label)}, no head exceeds {ratio_fraction:.1%} of the bound in"
        f" Equation 2, or {alpha_fraction:.1%} of the bound in Equation 4."
    )


def get_csv_curves(metrics: LayerMetrics) -> Curves:
    return metrics.get_curves() | metrics.get_curves(max, name_format="largest_{}")
