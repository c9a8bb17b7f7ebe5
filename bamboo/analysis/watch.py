"""--watch: token cosine similarity at each layer during training, in a growing CSV and a figure."""

import csv
import math
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from bamboo.analysis.statistics import Measure, describe_trend
from bamboo.csv_files import write_csv
from bamboo.hooks import map_block_outputs
from bamboo.plotting.charts import GRAY, ORANGE, Line, Panel, draw_line_chart
from bamboo.pretrained import Encoder
from bamboo.train.batches import BatchDataset
from bamboo.train.runtime import eval_mode
from model import PADDING_SEGMENT, ImageEncoder

MAX_EXAMPLES = 64
FIRST_STEP_RGB = np.array([200, 220, 235])
LAST_STEP_RGB = np.array([0, 40, 100])

History = dict[int, list[float]]  # step -> value at each layer


def record_similarity(
    encoder: Encoder,
    dataset: BatchDataset,
    step: int,
    stem: Path,
    *,
    measure: Measure,
    definition: str,
) -> None:
    """Add `measure` at `step` to `stem`.csv, and redraw the figure, with `definition` below it."""
    example_curves = measure_examples(encoder, dataset, measure)
    if not example_curves:
        return
    curve = torch.stack(example_curves).nanmean(dim=0).tolist()  # a one-token text gives NaN

    csv_path = stem.with_suffix(".csv")
    history = {}
    for earlier_step, earlier_curve in read_history(csv_path).items():
        # A resumed run repeats some steps, so their old rows are dropped.
        if earlier_step < step and len(earlier_curve) == len(curve):
            history[earlier_step] = earlier_curve
    history[step] = [round(value, 5) for value in curve]
    write_history(csv_path, history)

    caption = [
        definition,
        f"After step {step:,}, from the first layer to the last, it {describe_trend(curve)}."
        f" Model: {stem.parent.name}, on the same {len(example_curves)} validation examples at"
        " each step.",
    ]
    panels = make_panels(history, step)
    canvas = draw_line_chart("Over-smoothing during training", panels, caption)
    canvas.save(stem, print_paths=False)


def measure_examples(encoder: Encoder, dataset: BatchDataset, measure: Measure) -> list[Tensor]:
    """Return the (depth,) values of `measure` for each of some evenly spaced examples."""
    stride = math.ceil(len(dataset) / MAX_EXAMPLES)
    batch = dataset[range(0, len(dataset), stride)].to(encoder.positions.device)
    with eval_mode(encoder):
        examples = batch.inputs.split(1)  # one at a time, because texts differ in length
        return [measure(compute_hidden_states(encoder, example)) for example in examples]


def compute_hidden_states(encoder: Encoder, example: Tensor) -> Tensor:
    """Return the (depth, T, D) hidden states of one example, without padding or special tokens."""
    if isinstance(encoder, ImageEncoder):
        return torch.cat(map_block_outputs(encoder, encoder.get_patch_tokens, example))
    input_ids, segment_ids = example.unbind(2)  # each (1, T)
    is_real = segment_ids[0] != PADDING_SEGMENT
    hidden_states = map_block_outputs(
        encoder, lambda x: x[:, 1:-1], input_ids[:, is_real], segment_ids[:, is_real]
    )
    return torch.cat(hidden_states)


def read_history(path: Path) -> History:
    history = defaultdict(list)
    with suppress(OSError, ValueError, KeyError, TypeError):  # it is missing, or has been edited
        lines = path.read_text("utf-8-sig").splitlines()
        for row in csv.DictReader(lines):
            history[int(row["step"])].append(float(row["value"]))
    return history


def write_history(path: Path, history: History) -> None:
    rows = []
    for step, curve in history.items():
        for layer, value in enumerate(curve, start=1):
            rows.append((step, layer, value))
    write_csv(path, ("step", "layer", "value"), rows)


def make_panels(history: History, last_step: int) -> list[Panel]:
    step_lines = []
    for step, curve in history.items():
        red, green, blue = FIRST_STEP_RGB + (LAST_STEP_RGB - FIRST_STEP_RGB) * step // last_step
        color = f"#{red:02x}{green:02x}{blue:02x}"
        layers = range(1, len(curve) + 1)
        step_lines.append(Line(f"step {step:,}", layers, [curve], color=color))

    steps = list(history)
    first_layer = [curve[0] for curve in history.values()]
    last_layer = [curve[-1] for curve in history.values()]
    layer_lines = [
        Line("first layer", steps, [first_layer], color=GRAY),
        Line("last layer", steps, [last_layer], color=ORANGE),
    ]
    y_label = "token cosine similarity"
    return [
        Panel("By layer", y_label, step_lines, y_limits=(0, 1)),
        Panel("By step", y_label, layer_lines, x_label="step", y_limits=(0, 1)),
    ]
