"""The `sheet` figure: every measure, with its standard deviation over examples."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from bamboo.analysis.figures import describe_method, make_lines, save_figure
from bamboo.analysis.hidden_states import (
    ComputeMeasures,
    LabeledModel,
    map_models,
    measure_hidden_states,
)
from bamboo.analysis.inputs import load_inputs
from bamboo.analysis.settings import AnalysisSettings
from bamboo.analysis.statistics import Curves, LayerMetrics
from bamboo.plotting.charts import Panel, draw_line_chart


def draw_sheet(
    cfg: AnalysisSettings, compute_measures: ComputeMeasures, measure_names: Sequence[str]
) -> None:
    """Save a panel for each of `measure_names`, which are keys of `compute_measures`'s result."""

    def measure_model(model: LabeledModel) -> LayerMetrics:
        return measure_hidden_states(model, load_inputs(model, cfg), compute_measures)

    all_metrics = map_models(measure_model, cfg)
    panels = []
    for name in measure_names:
        lines = make_lines(all_metrics, name, cfg.dashed, half_width=np.std)
        panels.append(Panel(title=name, y_label="", lines=lines))
    caption = [
        "Over-smoothing appears as a rising cosine or centered_abs_cosine, and a falling hc_share"
        " or effective_rank. docs/analysis.md defines each measure.",
        describe_method(
            all_metrics, "Shading is plus or minus one standard deviation over examples."
        ),
    ]
    canvas = draw_line_chart("All measures of the hidden states", panels, caption)
    save_figure(Path(cfg.out, "sheet"), canvas, all_metrics, get_csv_curves)


def get_csv_curves(metrics: LayerMetrics) -> Curves:
    return metrics.get_curves() | metrics.get_curves(np.std, name_format="{}_deviation")
