"""The `gains` figure: the learned scalars of a simplified block. See docs/blocks.md."""

from pathlib import Path

import numpy as np

from bamboo import UserError
from bamboo.analysis.figures import describe_method, make_lines, save_figure
from bamboo.analysis.hidden_states import LabeledModel, map_models
from bamboo.analysis.settings import AnalysisSettings
from bamboo.analysis.statistics import LayerMetrics
from bamboo.plotting.charts import Panel, draw_line_chart

GAIN_KEYS = ("attention.alpha", "attention.beta", "attention.gamma", "attention_gain", "mlp_gain")


def read_gains(model: LabeledModel) -> LayerMetrics:
    metrics = model.create_metrics()
    for layer, block in enumerate(model.encoder.transformer.blocks):
        for key, tensor in block.state_dict().items():
            if key in GAIN_KEYS:
                metrics.add(layer, {key.removeprefix("attention."): tensor})
    if not metrics.values:
        raise UserError(f"{model.name} has no gains; --block value-skipinit and sas* have them")
    return metrics


def draw_gains(cfg: AnalysisSettings) -> None:
    all_metrics = map_models(read_gains, cfg)
    gain_names = dict.fromkeys([*metrics.values for metrics in all_metrics])
    panels = []
    for name in gain_names:
        lines = make_lines(all_metrics, name, half_width=np.std)
        panels.append(Panel(title=name, y_label="learned value", lines=lines))
    caption = [
        "In the attention matrix, alpha scales the identity, beta the softmax, and gamma the"
        " uniform matrix that is subtracted. The two gains scale a block's attention and MLP"
        " branches.",
        describe_method(all_metrics, "Shading is plus or minus one standard deviation over heads."),
    ]
    canvas = draw_line_chart("The learned scalars of a simplified block", panels, caption)
    save_figure(Path(cfg.out, "gains"), canvas, all_metrics)
