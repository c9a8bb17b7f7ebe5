"""The first lesson and its map, on models so small that only the orchestration is tested."""

import re
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import torch
from support.commands import call_main, get_user_error
from support.figures import (
    find_setting_differences,
    find_svg_elements,
    read_csv_rows,
    read_curves,
    read_markdown_rows,
    read_svg_text,
)
from support.runs import read_checkpoint, read_result

from bamboo.analysis.labels import SUPERVISED_TEXT_CLASSIFIER, UNTRAINED_MODEL
from bamboo.images.sources import load_image_splits
from bamboo.plotting.charts import ORANGE
from bamboo.studies.map import reviews_with
from bamboo.text.labeled import load_labeled_texts

STUDY_SCRIPT = "bamboo/studies/study.py"


def assert_trained_from(run_directory, initial_directory):
    """Assert that the weights of a very short run are close to the initial ones, but not equal."""
    name = "encoder.transformer.blocks.1.mlp.up.weight"
    trained = read_checkpoint(run_directory)["model"][name]
    initial = read_checkpoint(initial_directory)["model"][name]
    assert 0.99 < torch.cosine_similarity(trained.ravel(), initial.ravel(), dim=0) < 1


def compute_depth_gain(modality_directory, arm):
    """Return the accuracy of `arm` at depth 8 minus that at depth 1."""
    deep = read_result(modality_directory / "depth8-seed0" / arm)
    shallow = read_result(modality_directory / "depth1-seed0" / arm)
    return deep["score"] - shallow["score"]


def test_lesson_varies_only_objective_and_reports_measured_values(small_lesson, capsys):
    output_directory = call_main(STUDY_SCRIPT, seed=7, steps=2, device="cpu")

    # The arms share their settings and their initial weights.
    (runs_directory,) = Path("runs").glob("lesson-*")
    text_runs = runs_directory / "text-seed7"
    image_runs = runs_directory / "images-seed7"
    assert find_setting_differences(text_runs / "masked", text_runs / "causal") == {"objective"}
    assert not find_setting_differences(text_runs / "masked", text_runs / "classifier")
    assert not find_setting_differences(text_runs / "masked", text_runs / "finetuned")
    assert not find_setting_differences(image_runs / "pretrained", image_runs / "vit")
    assert not find_setting_differences(image_runs / "pretrained", image_runs / "mae")
    assert not find_setting_differences(image_runs / "vit", image_runs / "mae")
    for arm in ("classifier", "masked", "causal"):
        assert_trained_from(text_runs / arm, text_runs / "untrained")
    for arm in ("vit", "pretrained"):
        assert_trained_from(image_runs / arm, image_runs / "untrained")

    # The terminal and results.csv agree with the figure and the run.
    output = capsys.readouterr().out
    curves = read_curves(output_directory / "figure1.csv")
    first, last = curves[str(text_runs / "classifier"), "centered_abs_cosine"]
    unwrapped_output = " ".join(output.split())
    assert re.search(rf"{SUPERVISED_TEXT_CLASSIFIER}\D+{first:.2f}\D+{last:.2f}", unwrapped_output)
    rows = read_csv_rows(output_directory / "results.csv")
    (classifier_row,) = [row for row in rows if row["arm"] == "classifier"]
    assert float(classifier_row["rise"]) == pytest.approx(last - first, abs=1e-4)
    assert float(classifier_row["score"]) == read_result(text_runs / "classifier")["score"]

    # The output is short, and lists every file.
    assert output.count("\n") < 45
    for path in output_directory.glob("[!.]*"):
        assert path.name in output
    assert UNTRAINED_MODEL in read_svg_text(output_directory / "figure3.svg")
    figure2_models = {row["model"] for row in read_csv_rows(output_directory / "figure2.csv")}
    assert len(figure2_models) == 2  # one for each modality


@pytest.mark.slow
def test_example_is_added_as_image_arm(small_lesson):
    output_directory = call_main(STUDY_SCRIPT, examples=["contrastive"], steps=1, out="lesson")

    runs = output_directory / "images-seed0"
    assert find_setting_differences(runs / "vit", runs / "example-contrastive") == {"crop_area"}
    texts = find_svg_elements(output_directory / "figure3.svg", "text")
    assert any(element.text.startswith("contrastive") for element in texts)


def test_resume_requires_out():
    message = get_user_error(call_main, STUDY_SCRIPT, resume=True)

    assert "--resume" in message
    assert "--out" in message


def test_zero_epochs_is_rejected_not_ignored():
    message = get_user_error(call_main, STUDY_SCRIPT, epochs=0)

    assert "--epochs" in message


def test_empty_data_flag_selects_longer_study():
    with patch("bamboo.studies.study.study_images") as study_images:
        call_main(STUDY_SCRIPT, data="")

    study_images.assert_called_once()


def test_two_class_images_keep_original_splits():
    original = load_image_splits(None)

    relabeled = load_image_splits("embedded-2")

    assert np.array_equal(relabeled.train.hashes, original.train.hashes)
    assert np.array_equal(relabeled.train.labels, original.train.labels % 2)
    assert np.array_equal(relabeled.validation.hashes, original.validation.hashes)
    assert np.array_equal(relabeled.validation.labels, original.validation.labels % 2)


@pytest.mark.parametrize("class_count", [8, 32])
def test_relabeled_reviews_keep_original_validation_split(class_count, tmp_path):
    original = load_labeled_texts(None)

    relabeled = load_labeled_texts(reviews_with(class_count, tmp_path))

    assert len(relabeled.classes) == class_count
    assert relabeled.validation_splits[0].texts == original.validation_splits[0].texts


@pytest.mark.slow
def test_each_map_row_changes_one_factor(small_lesson, monkeypatch):
    monkeypatch.setattr("bamboo.studies.map.DEPTHS", (1, 8))
    expected_differences = {
        "lr2": {"lr"},
        "pre-ln": {"norm"},
        "class-token": {"pool"},
        "adamw": {"optimizer", "lr"},
        "depth8": {"depth", "width", "lr"},
    }

    output_directory = call_main("bamboo/studies/map.py", seeds=1, steps=1, device="cpu", out="map")

    for modality, arm in [("text", "classifier"), ("images", "vit")]:
        lesson_run = output_directory / modality / "lesson-seed0" / arm
        for row_name, expected in expected_differences.items():
            row_run = output_directory / modality / f"{row_name}-seed0" / arm
            assert find_setting_differences(lesson_run, row_run) == expected
    text_checkpoint = read_checkpoint(output_directory / "text/32-classes-seed0/classifier")
    assert len(text_checkpoint["classes"]) == 32
    image_checkpoint = read_checkpoint(output_directory / "images/16-tokens-seed0/pretrained")
    assert image_checkpoint["image"]["patch"] == 7

    # The first orange dots are the text classifiers, in the order of results.csv.
    rises = []
    for row in read_csv_rows(output_directory / "results.csv"):
        if row["folder"].startswith("text") and row["arm"] == "classifier":
            rises.append(float(row["rise"]))
    dots = find_svg_elements(output_directory / "map.svg", "circle")
    dot_xs = [float(dot.get("cx")) for dot in dots if dot.get("fill") == ORANGE]
    assert np.corrcoef(rises, dot_xs[: len(rises)])[0, 1] > 0.99

    # The report compares the effect of depth on the fine-tuned and the supervised model.
    report_rows = read_markdown_rows(output_directory / "report.md")
    for modality in ("text", "images"):
        runs = output_directory / modality
        margin = compute_depth_gain(runs, "best") - compute_depth_gain(runs, "slower")
        assert any(modality in row[0] and f"{margin:+.3f}" in row for row in report_rows)
