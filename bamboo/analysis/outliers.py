"""The figure that marks the patches whose hidden states are outliers."""

from collections.abc import Callable
from itertools import chain, islice
from pathlib import Path

import torch
from PIL import Image
from torch import Tensor

from bamboo.analysis.hidden_states import LabeledModel, map_layers
from bamboo.analysis.images import denormalize_image, overlay_patch_boxes
from bamboo.analysis.inputs import ModelInputs
from bamboo.analysis.statistics import LayerMetrics
from bamboo.outputs import delete_outputs
from bamboo.plotting.canvas import Canvas, list_figure_files
from bamboo.plotting.grids import draw_image_grid
from model import ImageEncoder

IMAGE_COUNT = 8


class OutlierFigure:
    """One row of images for each image model with outliers, at the layer that has the most.

    `find_outliers` maps hidden states (B, T, D) to a (B, T) mask: norms over `threshold` medians.
    """

    def __init__(self, find_outliers: Callable[[Tensor], Tensor], threshold: float) -> None:
        self.find_outliers = find_outliers
        self.threshold = threshold
        self.rows: dict[str, list[Image.Image]] = {}

    def add_model(self, model: LabeledModel, inputs: ModelInputs, metrics: LayerMetrics) -> None:
        """Add a row if `model` is an image model and `metrics` has its outlier counts."""
        if not isinstance(model.encoder, ImageEncoder) or "outliers" not in metrics.values:
            return
        outlier_counts = metrics.get_curve("outliers")
        layer = outlier_counts.index(max(outlier_counts))
        all_images = chain.from_iterable(inputs.iterate_batches())
        batch = torch.stack(list(islice(all_images, IMAGE_COUNT)))
        outlier_masks = map_layers(model, batch, self.find_outliers)[layer]

        config = model.encoder.image
        row = []
        for pixels, is_outlier in zip(batch, outlier_masks, strict=True):
            image = denormalize_image(pixels, config)
            row.append(overlay_patch_boxes(image, is_outlier, config.grid))
        self.rows[f"{model.label}, layer {layer + 1}"] = row

    def save(self, stem: Path) -> None:
        """Write the figure if it has a row."""
        # A stale one would seem to belong to these models.
        delete_outputs(stem.parent, list_figure_files(stem.name))
        if self.rows:
            caption = (
                "A box marks each patch whose hidden state has more than"
                f" {self.threshold} times the median norm."
            )
            draw_image_grid(Canvas("Outlier tokens", [caption]), self.rows).save(stem)
