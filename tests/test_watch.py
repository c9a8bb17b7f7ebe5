"""--watch, which records each layer's token cosine similarity during training."""

from itertools import product

import numpy as np
import pytest
import torch
from support.commands import interrupt_run, train
from support.figures import read_csv_rows, read_svg_text
from support.runs import assert_same_weights

import analyze

IMAGE_SCRIPTS = ["train_vit.py", "pretrain_mae.py"]


@torch.no_grad()
def measure_last_layer_similarity(run_directory, images_path):
    """Return analyze.py's value for the images that --watch uses: every second one of 101."""
    cfg = analyze.Settings(
        models=[str(run_directory)],
        labels=["label"],
        data=str(images_path),
        samples=101,
        device="cpu",
        out=".",
    )
    (metrics,) = analyze.measure_models(cfg)
    last_layer_values = metrics.values["centered_abs_cosine"][1]
    return np.mean(last_layer_values[::2])


@pytest.mark.parametrize("script", [*IMAGE_SCRIPTS, "pretrain_bert.py", "finetune.py"])
def test_watch_records_every_step_across_resume_without_changing_weights(
    images_path, corpus_path, bert_run, tmp_path, script
):
    # Dropout and stochastic depth would expose a change of the RNG state or the training mode.
    flags_by_script = {
        "train_vit.py": {"data": images_path, "drop_path": 0.5},
        "pretrain_mae.py": {"data": images_path, "drop_path": 0.5},
        "pretrain_bert.py": {"data": corpus_path, "vocabulary": 500, "dropout": 0.1},
        "finetune.py": {"init": bert_run, "dropout": 0.1},
    }
    flags = flags_by_script[script] | {"steps": 3}
    unwatched_run = train(script, tmp_path / "unwatched", **flags)

    interrupt_run(script, tmp_path / "watched", 2, watch=True, **flags)
    watched_run = train(script, tmp_path / "watched", watch=True, **flags)

    assert_same_weights(unwatched_run, watched_run)
    rows = read_csv_rows(watched_run / "smoothing.csv")
    steps_and_layers = [(int(row["step"]), int(row["layer"])) for row in rows]
    assert steps_and_layers == list(product([1, 2, 3], [1, 2]))
    final_value = float(rows[-1]["value"])
    assert f"{final_value:.2f}" in read_svg_text(watched_run / "smoothing.svg")
    if script in IMAGE_SCRIPTS:
        expected = measure_last_layer_similarity(watched_run, images_path)
        assert final_value == pytest.approx(expected, abs=1e-4)
