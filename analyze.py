"""Measure over-smoothing at each layer of a transformer, and draw the paper's Figures 1 to 3.

A hidden state is the vector that a layer outputs for one token: a word piece or an image patch.
Over-smoothing is the hidden states of an example's tokens becoming more similar with depth.

    python analyze.py                                   Figures 1 to 3 and `tokens`, in seconds
    python analyze.py figure1 [MODEL...] [--data D]     standard deviation and cosine similarity
    python analyze.py figure2 [MASKED CLASSIFIER]...    ratios of the norms of W_Q W_K^T and W_V
    python analyze.py figure3 [MODEL...]                text and image models side by side
    python analyze.py tokens [MODEL...]                 one example's cosine similarity matrices
    python analyze.py sheet [MODEL...]                  every measure, with its standard deviation
    python analyze.py bound [MODEL...]                  Equations 2 to 4, checked for each head
    python analyze.py gains MODEL...                    a simplified block's learned scalars
    python analyze.py crate MODEL...                    CRATE's compression and sparsity

MODEL is a run directory, a checkpoint, a Hugging Face directory or a Hub name. The default is the
small trained models that are included. A figure is saved as PNG and SVG, with its values in a CSV.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import batched
from pathlib import Path
from typing import Literal

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bamboo import UserError
from bamboo.analysis.block_weights import MissingWeightsError, get_nonstandard_qkv_weights
from bamboo.analysis.bound import draw_bound
from bamboo.analysis.crate import draw_crate
from bamboo.analysis.figures import (
    describe_largest_increase,
    describe_method,
    describe_trends,
    list_analysis_files,
    make_line,
    make_lines,
    make_paired_lines,
    save_figure,
)
from bamboo.analysis.gains import draw_gains
from bamboo.analysis.hidden_states import LabeledModel, map_models, measure_hidden_states
from bamboo.analysis.inputs import check_sentence, load_inputs
from bamboo.analysis.outliers import OutlierFigure
from bamboo.analysis.selection import (
    MASKED_OBJECTIVES,
    select_figure2_pairs,
    select_first_seeds,
    select_included_models,
)
from bamboo.analysis.settings import reject_unused_flags, validate_labels
from bamboo.analysis.sheet import draw_sheet
from bamboo.analysis.statistics import LayerMetrics, group_by_modality
from bamboo.analysis.tokens import draw_tokens
from bamboo.analysis.watch import record_similarity
from bamboo.outputs import claim_outputs
from bamboo.plotting.charts import Line, Panel, draw_line_chart
from bamboo.pretrained import HEADS_HELP, PIXELS_HELP, Encoder
from bamboo.terminal import print_lines
from bamboo.train.batches import BatchDataset
from bamboo.train.cli import run_cli
from bamboo.train.flags import Device, flag, parse_flags
from model import Attention

Figure = Literal[
    "all", "figure1", "figure2", "figure3", "tokens", "sheet", "bound", "gains", "crate"
]


@dataclass
class InputSettings:
    """The flags that examples/any_model.py shares."""

    models: Sequence[str] = flag((), "the models to measure")

    data: str | None = flag(None, "an image or an image dataset (default: bundled)", group="inputs")
    text: str | None = flag(None, "a corpus or a table, for text models (default: reviews)")
    text_column: str = flag("text", "the text column of that table")
    samples: int | None = flag(
        None, "number of images or sequences (default: enough for 16,384 tokens)", minimum=1
    )

    labels: Sequence[str] = flag(
        (), "a legend label for each model; models with equal labels are averaged", group="legend"
    )
    dashed: Sequence[str] = flag((), "the labels to draw with dashed lines")

    out: str = flag("runs/figures", "output directory", group="files")
    encoding: str = flag("utf-8", "character encoding of text files and tables")

    device: Device | None = flag(None, "(default: the fastest available)", group="hardware")


@dataclass
class Settings(InputSettings):
    figure: Figure = flag("all", "the figure to draw", group="figure")

    sentence: str = flag(
        "the film is long and dull, but the music is great", "the text to draw", group="tokens"
    )

    layer_by_layer: bool = flag(
        False, "keep only one layer's weights on the device (Appendix B)", group="memory"
    )

    pixels: str | None = flag(None, PIXELS_HELP, group="settings that a pretrained model may lack")
    heads: int | None = flag(None, HEADS_HELP, minimum=1)


# The measures. Shapes: B examples, T tokens, D width.
# A measure takes one layer's hidden states, the paper's H, (B, T, D), and returns (B,).
# Given all layers of one example, (depth, T, D), it returns one value a layer.


def center_tokens(hidden_states: Tensor) -> Tensor:
    """Return C = H - mean over tokens: the high-frequency component of the paper's section 2.2."""
    # This shift cancels below. It makes C exactly 0 for equal tokens, with no rounding error.
    shifted = hidden_states - hidden_states[:, :1]
    return shifted - shifted.mean(dim=1, keepdim=True)


def compute_cosine_matrix(hidden_states: Tensor) -> Tensor:
    """Return cos(h_i, h_j) for all tokens i and j, (B, T, T)."""
    unit_vectors = F.normalize(hidden_states, dim=2)
    return unit_vectors @ unit_vectors.mT


def compute_pairwise_cosines(hidden_states: Tensor) -> Tensor:
    """Return cos(h_i, h_j) for each pair of tokens i < j, (B, T (T - 1) / 2)."""
    token_count = hidden_states.shape[1]
    i, j = torch.triu_indices(token_count, token_count, offset=1)
    return compute_cosine_matrix(hidden_states)[:, i, j]


def compute_relative_norms(hidden_states: Tensor) -> Tensor:
    """Return each hidden state's norm divided by the median norm of its example, (B, T)."""
    norms = hidden_states.norm(dim=2).cpu()  # quantile may use float64, which MPS lacks
    medians = norms.quantile(0.5, dim=1, keepdim=True)
    return norms / medians.clamp(min=1e-12)


def std(hidden_states: Tensor) -> Tensor:
    """Standard deviation over tokens, averaged over D (Equation 1). It grows with H's scale too."""
    return hidden_states.std(dim=1).mean(dim=1)


def cosine(hidden_states: Tensor) -> Tensor:
    """Mean cosine similarity between tokens. It is 1 when all hidden states are equal."""
    return compute_pairwise_cosines(hidden_states).mean(dim=1)


def centered_cosine(hidden_states: Tensor) -> Tensor:
    """The same for C. Its rows sum to 0, so this is near -1 / (T - 1) unless their norms differ."""
    centered = center_tokens(hidden_states)
    return compute_pairwise_cosines(centered).mean(dim=1)


def centered_abs_cosine(hidden_states: Tensor) -> Tensor:
    """Mean absolute cosine similarity of C: high when tokens differ along few directions.

    It is about sqrt(2 / (pi D)) for Gaussian noise.
    """
    centered = center_tokens(hidden_states)
    return compute_pairwise_cosines(centered).abs().mean(dim=1)


def hc_share(hidden_states: Tensor) -> Tensor:
    """High-frequency fraction |C| / |H|, in the Frobenius norm. It is 0 for equal hidden states."""
    centered_norm = center_tokens(hidden_states).norm(dim=(1, 2))
    total_norm = hidden_states.norm(dim=(1, 2))
    return centered_norm / total_norm.clamp(min=1e-12)


def effective_rank(hidden_states: Tensor) -> Tensor:
    """exp(entropy of C's squared singular values): the number of directions that tokens span."""
    centered = center_tokens(hidden_states)
    gram_matrix = (centered @ centered.mT).cpu()  # MPS has no eigvalsh
    squared_singular_values = torch.linalg.eigvalsh(gram_matrix).clamp(min=0)
    probabilities = F.normalize(squared_singular_values, p=1, dim=1)
    entropy = torch.special.entr(probabilities).sum(dim=1)
    return entropy.exp()


def outlier_ratio(hidden_states: Tensor) -> Tensor:
    """Largest norm over the median. Above about 3, a few tokens dominate the other measures."""
    return compute_relative_norms(hidden_states).amax(dim=1)


# A function that is added here appears in `sheet` and in the CSV files, under its own name.
MEASURES = (
    std,
    cosine,
    centered_cosine,
    centered_abs_cosine,
    hc_share,
    effective_rank,
    outlier_ratio,
)
SIMILARITY_MEASURE = centered_abs_cosine  # the one that Figures 1 and 3 and --watch plot
SIMILARITY_DEFINITION = (
    "Token cosine similarity is centered and absolute: the mean |cosine| between the hidden states"
    " of an example's tokens, after subtracting their mean. At 1, they differ along one direction"
    " only."
)


# Outliers. Large trained models give a few tokens a very high norm, so the figures show each
# measure both with and without those tokens.

OUTLIER_THRESHOLD = 3  # times the median norm
MIN_MEAN_OUTLIER_COUNT = 0.1  # per example. With fewer, the curves without them are omitted
WITHOUT_OUTLIERS = "_without_outliers"  # suffix of a measure's name


def find_outliers(hidden_states: Tensor) -> Tensor:
    """Return a (B, T) mask that is True at the outlier tokens."""
    return compute_relative_norms(hidden_states) > OUTLIER_THRESHOLD


def compute_measures(hidden_states: Tensor) -> dict[str, Tensor]:
    """Return each measure's (B,) values by name, then the same without each example's outliers."""
    values = {measure.__name__: measure(hidden_states) for measure in MEASURES}
    is_outlier = find_outliers(hidden_states)
    values["outliers"] = is_outlier.sum(dim=1)
    examples_with_outliers = values["outliers"].nonzero().flatten().tolist()
    for measure in MEASURES:
        inlier_values = values[measure.__name__].clone()
        for index in examples_with_outliers:
            inliers = hidden_states[index, ~is_outlier[index]]  # (fewer tokens, D)
            inlier_values[index] = measure(inliers.unsqueeze(0))[0]
        values[measure.__name__ + WITHOUT_OUTLIERS] = inlier_values
    return values


def drop_rare_outlier_values(metrics: LayerMetrics) -> None:
    """Keep only the values of MEASURES, unless outliers are common at some layer."""
    if max(metrics.get_curve("outliers")) < MIN_MEAN_OUTLIER_COUNT:
        names = [measure.__name__ for measure in MEASURES]
        metrics.values = {name: metrics.values[name] for name in names}


# Applying the measures. The result is a LayerMetrics for each model, which holds every measure's
# value for each layer and example. Its `get_curve(name)` is the mean over examples at each layer.


def measure_models(cfg: Settings) -> list[LayerMetrics]:
    """Return the metrics of each of `cfg.models`, and draw the outliers of the image models."""
    outlier_figure = OutlierFigure(find_outliers, OUTLIER_THRESHOLD)

    def measure_model(model: LabeledModel) -> LayerMetrics:
        inputs = load_inputs(model, cfg)  # validation images or token sequences
        if cfg.figure == "all":
            check_sentence(model, cfg)  # now, and not after three figures
        # A forward hook calls compute_measures on each block's output, before any final norm and
        # without special tokens such as [CLS].
        metrics = measure_hidden_states(model, inputs, compute_measures)
        drop_rare_outlier_values(metrics)
        outlier_figure.add_model(model, inputs, metrics)
        return metrics

    all_metrics = map_models(measure_model, cfg)  # loads one model at a time
    figure = "figure3" if cfg.figure == "figure3" else "figure1"
    outlier_figure.save(Path(cfg.out, f"{figure}_outliers"))
    return all_metrics


def watch(encoder: Encoder, dataset: BatchDataset, step: int, output_directory: Path) -> None:
    """Record each layer's token cosine similarity at `step`, for a training script's --watch."""
    stem = output_directory / "smoothing"
    record_similarity(
        encoder, dataset, step, stem, measure=SIMILARITY_MEASURE, definition=SIMILARITY_DEFINITION
    )


# The betas of section 2.3. The spectral norms of W_Q W_K^T and W_V bound how much of the
# high-frequency component attention can keep (Equations 2 to 4). A beta is such a norm in a model
# trained by masked prediction, divided by the same norm in a supervised model.


def get_qkv_weights(block: nn.Module) -> Sequence[Tensor]:
    """Return W_Q, W_K and W_V in the paper's convention x W, the transpose of nn.Linear's."""
    for module in block.modules():
        if isinstance(module, Attention):
            return module.qkv.weight.T.chunk(3, dim=1)
    return get_nonstandard_qkv_weights(block)  # other papers' blocks; may raise MissingWeightsError


def compute_attention_norms(encoder: Encoder) -> Tensor:
    """Return the spectral norms of W_Q W_K^T and W_V at each layer, (depth, 2)."""
    norms = []
    for block in encoder.transformer.blocks:
        W_Q, W_K, W_V = get_qkv_weights(block)
        matrices = torch.stack([W_Q @ W_K.T, W_V])
        norms.append(torch.linalg.matrix_norm(matrices.cpu(), ord=2))
    return torch.stack(norms)


def compute_betas(masked: Encoder, supervised: Encoder) -> Tensor:
    """Return beta_qk and beta_v, (depth, 2). Above 1, `masked` can keep more high frequencies."""
    masked_shape = f"{masked.config.depth} x {masked.config.width}"
    supervised_shape = f"{supervised.config.depth} x {supervised.config.width}"
    if masked_shape != supervised_shape:
        raise UserError(
            f"Figure 2 needs equal depths and widths, not {masked_shape} and {supervised_shape}"
        )
    return compute_attention_norms(masked) / compute_attention_norms(supervised)


def measure_betas(
    masked_name: str, supervised_name: str, label: str, cfg: Settings
) -> LayerMetrics:
    """Return both betas of a pair of models, and their product, at each layer."""
    masked = LabeledModel(masked_name, label, cfg)
    supervised = LabeledModel(supervised_name, label, cfg)
    if type(masked.encoder) is not type(supervised.encoder):
        raise UserError("figure2 cannot compare an image model with a text model")
    if masked.checkpoint.kind == "classifier" and supervised.checkpoint.kind in MASKED_OBJECTIVES:
        raise UserError(f"figure2 takes the MAE or BERT first, but {masked_name} is a classifier")

    metrics = masked.create_metrics()
    for layer, (beta_qk, beta_v) in enumerate(compute_betas(masked.encoder, supervised.encoder)):
        metrics.add(layer, {"beta_qk": beta_qk, "beta_v": beta_v, "product": beta_qk * beta_v})
    return metrics


# The figures. Each has separate panels for each modality: "text" and "images". A caption states
# what is measured, what the paper expects and what was observed.

PAPER_EXPECTATION = (
    "The paper expects it to rise with depth (over-smoothing) under supervised or contrastive"
    " training, as in ViT or CLIP, and to stay flat under masked or next-token prediction, as in"
    " MAE, BERT or GPT."
)


def make_measure_lines(all_metrics: list[LayerMetrics], name: str, cfg: Settings) -> list[Line]:
    """Return each model's curve of the measure `name`, and a dashed one without its outliers."""
    return make_paired_lines(
        all_metrics,
        name,
        paired_measure=name + WITHOUT_OUTLIERS,
        paired_suffix="no outliers",
        labels=cfg.labels,
        dashed_labels=cfg.dashed,
    )


def draw_figure1(cfg: Settings, all_metrics: list[LayerMetrics]) -> None:
    """Plot the standard deviation and the cosine similarity of the hidden states at each layer."""
    panels = []
    caption = [
        f"{SIMILARITY_DEFINITION} {PAPER_EXPECTATION} It expects the standard deviation, which also"
        " grows with the scale of the hidden states, to grow faster under masked prediction."
    ]
    for modality, group in group_by_modality(all_metrics).items():
        std_panel = Panel(
            title=f"(a) Standard deviation over tokens: {modality}",
            y_label="standard deviation",
            lines=make_measure_lines(group, "std", cfg),
        )
        similarity_panel = Panel(
            title=f"(b) Centered absolute cosine similarity: {modality}",
            y_label="token cosine similarity",
            lines=make_measure_lines(group, SIMILARITY_MEASURE.__name__, cfg),
            y_limits=[0],
        )
        panels += [std_panel, similarity_panel]

        observation = f"Measured on {modality}, in (b): {describe_trends(similarity_panel.lines)}"
        std_lines = make_lines(group, "std")
        if len(std_lines) > 1:
            observation += f" In (a), {describe_largest_increase(std_lines)}."
        caption.append(observation)
    caption.append(describe_method(all_metrics))

    title = "Figure 1. Do a transformer's hidden states over-smooth with depth?"
    canvas = draw_line_chart(title, panels, caption)
    save_figure(Path(cfg.out, "figure1"), canvas, all_metrics)


def draw_figure2(cfg: Settings) -> None:
    """Plot the betas of each pair of `cfg.models`. Pairs of one modality are averaged as seeds."""
    if len(cfg.models) % 2:
        raise UserError(
            f"figure2 got {len(cfg.models)} models, but takes them in pairs: an MAE or a BERT,"
            " then a classifier"
        )
    all_metrics = []
    pair_labels: dict[str, str] = {}
    for first, second in batched(range(len(cfg.models)), 2, strict=True):
        label = f"{cfg.labels[first]} over {cfg.labels[second]}"
        metrics = measure_betas(cfg.models[first], cfg.models[second], label, cfg)
        pair_labels.setdefault(metrics.modality, label)
        metrics.label = pair_labels[metrics.modality]  # seeds share the first pair's label
        all_metrics.append(metrics)

    panels = []
    caption = [
        "With larger W_Q, W_K and W_V, attention can keep more of the differences between tokens."
        " Beta QK is the spectral norm of W_Q W_K^T in one model over that in another, and beta V"
        " is the same for W_V. For masked prediction over supervised training, the paper expects"
        " both to be above 1 in most layers. It does not say how it combines them for (b), so we"
        " multiply them."
    ]
    for modality, seeds in group_by_modality(all_metrics).items():
        qk_line = make_line(seeds, "beta_qk", label="beta QK")
        v_line = make_line(seeds, "beta_v", label="beta V")
        product_line = make_line(seeds, "product", label="beta QK x beta V")
        y_label = "ratio of spectral norms"
        panels += [
            Panel(f"(a) The betas: {modality}", y_label, [qk_line, v_line], reference_y=1),
            Panel(f"(b) Their product: {modality}", y_label, [product_line], reference_y=1),
        ]
        qk_count = sum(beta > 1 for beta in qk_line.mean)
        v_count = sum(beta > 1 for beta in v_line.mean)
        caption.append(
            f"Measured on {modality}, {pair_labels[modality]}: beta QK is above 1 in {qk_count} of"
            f" {len(qk_line.x)} layers, and beta V in {v_count}."
        )
    caption.append(describe_method(all_metrics, "The betas depend only on the weights."))

    def get_csv_curves(metrics: LayerMetrics) -> dict[str, list[float]]:
        return {name: metrics.get_curve(name) for name in ("beta_qk", "beta_v")}

    title = "Figure 2. Does masked prediction give larger query, key and value weights?"
    canvas = draw_line_chart(title, panels, caption)
    save_figure(Path(cfg.out, "figure2"), canvas, all_metrics, get_csv_curves)


def draw_figure3(cfg: Settings, all_metrics: list[LayerMetrics]) -> None:
    """Plot Figure 1(b) with the text and image models side by side, on one scale."""
    panels = []
    caption = [f"{SIMILARITY_DEFINITION} {PAPER_EXPECTATION}"]
    for modality, group in group_by_modality(all_metrics).items():
        lines = make_measure_lines(group, SIMILARITY_MEASURE.__name__, cfg)
        panels.append(Panel(modality.capitalize(), "token cosine similarity", lines))
        caption.append(f"Measured on {modality}: {describe_trends(lines)}")
    caption.append(describe_method(all_metrics))

    all_lines = [line for panel in panels for line in panel.lines]
    y_max = max(np.max(line.ys) for line in all_lines)
    for panel in panels:
        panel.y_limits = (0, y_max)

    title = "Figure 3. Which training objectives cause over-smoothing?"
    canvas = draw_line_chart(title, panels, caption)
    save_figure(Path(cfg.out, "figure3"), canvas, all_metrics)


def draw_similarity_matrices(cfg: Settings) -> None:
    """Draw the `tokens` figure: the cosine matrix of one example's centered hidden states."""
    draw_tokens(cfg, lambda x: compute_cosine_matrix(center_tokens(x)), centered_abs_cosine)


def draw_all_figures(cfg: Settings) -> None:
    """Draw Figures 1 to 3 and `tokens`."""

    def restrict_settings(selected: list[LayerMetrics]) -> Settings:
        names = [metrics.name for metrics in selected]
        labels = [metrics.label for metrics in selected]
        return replace(cfg, models=names, labels=labels)

    all_metrics = measure_models(cfg)
    draw_figure1(cfg, all_metrics)
    pairs = select_figure2_pairs(all_metrics)  # each modality's first masked model and classifier
    if pairs:
        try:
            draw_figure2(restrict_settings(pairs))
        except MissingWeightsError as error:
            print_lines(f"Figure 2 is skipped. {error}")
    draw_figure3(cfg, all_metrics)
    draw_similarity_matrices(restrict_settings(select_first_seeds(all_metrics)))


@torch.no_grad()
def main(argv: list[str] | None = None) -> None:
    flags = parse_flags(Settings, __doc__, argv, positional=["figure", "models"])
    cfg = Settings(**flags)
    reject_unused_flags(flags, cfg.figure)
    default_labels = cfg.models
    if not cfg.models:
        models_by_label = select_included_models(cfg.figure, cfg)
        cfg.models = list(models_by_label.values())
        default_labels = list(models_by_label)
    cfg.labels = cfg.labels or default_labels
    validate_labels(cfg)
    claim_outputs(Path(cfg.out), list_analysis_files(cfg.figure))

    match cfg.figure:
        case "all":
            draw_all_figures(cfg)
        case "figure1":
            draw_figure1(cfg, measure_models(cfg))
        case "figure2":
            draw_figure2(cfg)
        case "figure3":
            draw_figure3(cfg, measure_models(cfg))
        case "tokens":
            draw_similarity_matrices(cfg)
        case "sheet":
            measure_names = [measure.__name__ for measure in MEASURES]
            draw_sheet(cfg, compute_measures, [*measure_names, "outliers"])
        case "bound":
            draw_bound(cfg, center_tokens)
        case "gains":
            draw_gains(cfg)
        case "crate":
            draw_crate(cfg)


if __name__ == "__main__":
    run_cli(main, memory_advice="try --layer-by-layer, or --device cpu")
