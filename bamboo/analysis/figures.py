"""From LayerMetrics to a figure: its lines, the sentences of its caption, and its files."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from bamboo import UserError
from bamboo.analysis.labels import assign_colors
from bamboo.analysis.statistics import (
    Curves,
    LayerMetrics,
    Statistic,
    compute_confidence_half_width,
    describe_trend,
    group_by_label,
    group_by_modality,
)
from bamboo.csv_files import write_csv
from bamboo.plotting.canvas import Canvas, list_figure_files, truncate_label
from bamboo.plotting.charts import Line
from bamboo.terminal import print_lines

CONFIDENCE_SHADING = "Shading is the 95% confidence interval of the mean over examples."


def make_line(
    seeds: list[LayerMetrics],
    measure: str,
    label: str,
    half_width: Statistic = compute_confidence_half_width,
) -> Line:
    """Return the mean of `measure` at each layer, with a shaded band.

    The band is the range over `seeds` or, for a single seed, `half_width` to either side.
    """
    curves = [metrics.get_curve(measure) for metrics in seeds]
    depths = {len(curve) for curve in curves}
    if len(depths) > 1:
        raise UserError(
            f"the models labeled {seeds[0].label!r} are averaged, but have depths {sorted(depths)}"
        )
    if len(seeds) == 1:
        means = np.array(curves[0])
        margins = np.array(seeds[0].get_curve(measure, half_width))
        curves = [(means - margins).tolist(), (means + margins).tolist()]
    layers = range(1, depths.pop() + 1)
    return Line(label, layers, curves)


def make_lines(
    all_metrics: list[LayerMetrics],
    measure: str,
    dashed_labels: Sequence[str] = (),
    half_width: Statistic = compute_confidence_half_width,
) -> list[Line]:
    """Return one line for each label whose models all have `measure`."""
    lines = []
    for label, seeds in group_by_label(all_metrics).items():
        if all(measure in metrics.values for metrics in seeds):
            line = make_line(seeds, measure, label, half_width)
            line.dashed = label in dashed_labels
            lines.append(line)
    return lines


def make_paired_lines(
    all_metrics: list[LayerMetrics],
    measure: str,
    *,
    paired_measure: str,
    paired_suffix: str,
    labels: Sequence[str],
    dashed_labels: Sequence[str],
) -> list[Line]:
    """Return the lines of `measure`, then dashed ones in the same colors for `paired_measure`.

    `labels` are those of the whole figure, so that its panels agree on the colors.
    """
    colors = assign_colors(labels)
    lines = make_lines(all_metrics, measure, dashed_labels)
    for line in lines:
        line.color = colors[line.label]
    for line in make_lines(all_metrics, paired_measure):
        line.color = colors[line.label]
        line.dashed = True
        line.label = f"{line.label}, {paired_suffix}"
        lines.append(line)
    return lines


def describe_trends(lines: list[Line]) -> str:
    """Return a sentence such as "MAE stays flat, from 0.21 to 0.23; ..."."""
    trends = [f"{truncate_label(line.label)} {describe_trend(line.mean)}" for line in lines]
    return "; ".join(trends) + "."


def describe_largest_increase(lines: list[Line]) -> str:
    """Return a phrase such as "MAE rises most", from the first layer to the last."""
    increases = {line.label: line.mean[-1] - line.mean[0] for line in lines}
    label = max(increases, key=increases.__getitem__)
    if increases[label] > 0:
        return f"{truncate_label(label)} rises most"
    return f"{truncate_label(label)} falls least"


def describe_method(all_metrics: list[LayerMetrics], shading: str = CONFIDENCE_SHADING) -> str:
    """Return the models' shapes and inputs, and `shading` unless the bands show several seeds."""
    labels_by_setup = defaultdict(list)
    max_seed_count = 1
    for group in group_by_modality(all_metrics).values():
        for label, seeds in group_by_label(group).items():
            setup = (seeds[0].shape, seeds[0].input_description)
            labels_by_setup[setup].append(truncate_label(label))
            max_seed_count = max(max_seed_count, len(seeds))
    if max_seed_count > 1:
        shading = f"Shading is the range over {max_seed_count} seeds."

    shapes = {shape for shape, _ in labels_by_setup}
    descriptions = []
    for (shape, input_description), labels in labels_by_setup.items():
        description = shape
        if len(shapes) > 1:
            description += f" ({'; '.join(labels)})"
        if input_description:
            description += f", on {input_description}"
        descriptions.append(description)
    return f"Models: {'; '.join(descriptions)}. {shading}".strip()


def list_analysis_files(figure: str) -> list[str]:
    """Return the names of all the files that analyze.py may write for `figure`."""
    if figure == "tokens":
        return list_figure_files("tokens-text", "tokens-images")
    if figure == "all":
        names = list_figure_files("figure2", "figure3", with_csv=True)
        return names + list_analysis_files("figure1") + list_analysis_files("tokens")
    names = list_figure_files(figure, with_csv=True)
    if figure in ("figure1", "figure3"):
        names += list_figure_files(f"{figure}_outliers")
    return names


def save_figure(
    stem: Path,
    canvas: Canvas,
    all_metrics: list[LayerMetrics],
    get_csv_curves: Callable[[LayerMetrics], Curves] = LayerMetrics.get_curves,
) -> None:
    """Write `canvas` to `stem`.png and `stem`.svg, and each model's curves to `stem`.csv."""
    canvas.save(stem)
    rows = []
    for metrics in all_metrics:
        for measure, curve in get_csv_curves(metrics).items():
            for layer, value in enumerate(curve, start=1):
                rows.append((metrics.name, layer, measure, float(f"{value:.7g}")))
    csv_path = stem.with_suffix(".csv")
    write_csv(csv_path, ("model", "layer", "measure", "value"), rows)
    print_lines(f"wrote {csv_path}")
