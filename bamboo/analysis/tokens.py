"""The `tokens` figure: the cosine similarity matrix of one example, at three layers."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from PIL import Image
from torch import Tensor

from bamboo.analysis.attention_maps import select_layers
from bamboo.analysis.figures import describe_method
from bamboo.analysis.hidden_states import LabeledModel, map_layers, map_models
from bamboo.analysis.images import denormalize_image, overlay_patch_grid
from bamboo.analysis.inputs import load_single_input
from bamboo.analysis.settings import AnalysisSettings
from bamboo.analysis.statistics import LayerMetrics, Measure, group_by_modality
from bamboo.plotting.canvas import Canvas, truncate_label
from bamboo.plotting.grids import draw_heat_map, draw_image_grid
from model import ImageEncoder

EXPLANATION = (
    "Each cell is the cosine similarity of two tokens' hidden states, after subtracting the mean"
    " hidden state: red is 1, white is 0 and blue is -1. Rows and columns follow the word pieces,"
    " or the patches in row-major order. The paper expects a supervised model's last matrix to be"
    " saturated throughout, as its hidden states come to differ along one direction only."
)
TITLES = {
    "text": "Token cosine similarity in one sentence",
    "images": "Token cosine similarity in one image",
}


@dataclass
class ModelColumn:
    """One model's part of the figure."""

    metrics: LayerMetrics
    images: dict[str, Image.Image]  # by row title
    token_labels: tuple[str, ...]  # empty for an image model
    last_layer_similarity: float


def draw_tokens(
    cfg: AnalysisSettings, compute_matrix: Callable[[Tensor], Tensor], similarity_measure: Measure
) -> None:
    """Save a figure for each modality. `compute_matrix` maps (B, T, D) to (B, T, T) in [-1, 1]."""

    def make_column(model: LabeledModel) -> ModelColumn:
        inputs = load_single_input(model, cfg)
        batch = next(inputs.iterate_batches())[:1]
        images = {}
        if isinstance(model.encoder, ImageEncoder):
            config = model.encoder.image
            images["input"] = overlay_patch_grid(denormalize_image(batch[0], config), config.grid)
        hidden_states = map_layers(model, batch, lambda x: x)
        for title, layer in select_layers(len(hidden_states)).items():
            matrix = compute_matrix(hidden_states[layer])[0]
            images[title] = draw_heat_map(matrix)
        return ModelColumn(
            metrics=model.create_metrics(inputs.description),
            images=images,
            token_labels=inputs.token_labels,
            last_layer_similarity=similarity_measure(hidden_states[-1]).item(),
        )

    columns = {column.metrics: column for column in map_models(make_column, cfg)}
    for modality, group in group_by_modality(columns).items():
        canvas = draw_columns(TITLES[modality], [columns[metrics] for metrics in group])
        canvas.save(Path(cfg.out, f"tokens-{modality}"))


def draw_columns(title: str, columns: list[ModelColumn]) -> Canvas:
    similarities = []
    for column in columns:
        label = truncate_label(column.metrics.label)
        similarities.append(f"{label} {column.last_layer_similarity:.2f}")
    all_metrics = [column.metrics for column in columns]
    caption = [
        EXPLANATION,
        f"Mean |cosine| in the last layer: {'; '.join(similarities)}.",
        describe_method(all_metrics, shading=""),
    ]

    rows = {}
    for row_title in columns[0].images:
        rows[row_title] = [column.images[row_title] for column in columns]
    tick_labels = columns[0].token_labels
    if any(column.token_labels != tick_labels for column in columns):  # the tokenizers differ
        tick_labels = ()
    column_titles = [metrics.label for metrics in all_metrics]
    return draw_image_grid(Canvas(title, caption), rows, column_titles, tick_labels)
