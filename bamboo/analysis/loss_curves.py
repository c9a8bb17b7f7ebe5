"""The plot of a run's log."""

import math
from collections import defaultdict
from pathlib import Path

from bamboo.plotting.charts import Line, Panel, draw_line_chart
from bamboo.train.metric_log import Entry

NOT_PLOTTED = ("step", "seconds", "examples_per_second", "mfu", "gpu_gib", "examples", "unreadable")
LEGEND_LABELS = {"loss": "training", "val_loss": "validation", "mask_loss": "validation, at [MASK]"}
BASELINES = ("unigram_loss", "majority_baseline")


def draw_loss_curves(entries: list[Entry], stem: Path) -> None:
    """The losses share the first panel and the scores another. Any other metric has its own."""
    names = dict.fromkeys(["loss"])
    for entry in entries:
        names |= dict.fromkeys(name for name in entry if name not in NOT_PLOTTED)

    lines_by_title = defaultdict(list)
    for name in names:
        values_by_step = {}
        for entry in entries:
            if name in entry and math.isfinite(entry[name]):
                values_by_step[entry["step"]] = entry[name]
        if values_by_step:
            label = LEGEND_LABELS.get(name, name)
            values = list(values_by_step.values())
            line = Line(label, list(values_by_step), [values], dashed=name in BASELINES)
            lines_by_title[get_panel_title(name)].append(line)

    panels = [Panel(title, title, lines, "step") for title, lines in lines_by_title.items()]
    draw_line_chart("Training curves", panels).save(stem, print_paths=False)


def get_panel_title(metric_name: str) -> str:
    if metric_name.endswith("loss"):
        return "loss"
    if metric_name in ("balanced_accuracy", "majority_baseline"):
        return "score"
    return metric_name
