"""The studies of depth and of blocks, end to end: the runs that they train, and their reports."""

import re
import shutil
from pathlib import Path
from statistics import fmean

import numpy as np
import pytest
from support.commands import call_main, get_user_error, run_python
from support.figures import (
    read_csv_rows,
    read_curves,
    read_markdown_rows,
    read_settings,
    read_svg_text,
)
from support.runs import read_checkpoint, read_result

from bamboo.studies import images

STUDY_SCRIPT = "bamboo/studies/study.py"
SMALL_STUDY_FLAGS = {"steps": 3, "shape": [2, 16], "device": "cpu", "flags": "--batch-size 8"}


def index_csv_rows(path, *key_columns):
    """Return the rows of the CSV file at `path`, by their values in `key_columns`."""
    rows = {}
    for row in read_csv_rows(path):
        key = tuple(row[column] for column in key_columns)
        rows[key] = row
    return rows


def get_changed_settings(base_directory, run_directory):
    """Return the value in `run_directory` of each setting that differs in `base_directory`."""
    base_settings = read_checkpoint(base_directory)["identity"]["settings"]
    changed_settings = {}
    for name, value in read_checkpoint(run_directory)["identity"]["settings"].items():
        if name in base_settings and base_settings[name] != value:
            changed_settings[name] = value
    return changed_settings


def read_margins(report_path, subject):
    """Return the formatted margin of each claim whose row has `subject` in its first cell."""
    return [row[2] for row in read_markdown_rows(report_path) if subject in row[0]]


def read_arm_colors(svg_path):
    """Return the legend color of each trained arm in a figure, by its title."""
    titles = {arm.title for name, arm in images.ARMS.items() if name != "untrained"}
    svg = svg_path.read_text("utf-8").replace("&#x27;", "'")
    entries = re.findall(r'stroke="(#\w+)"[^<]*<text[^>]*>([^<]*)<', svg)
    return {title: color for color, title in entries if title in titles}


def get_checkpoint_mtimes(study_directory):
    return {path: path.stat().st_mtime_ns for path in study_directory.glob("*/*/checkpoint.pt")}


def assert_flops_include_pretraining(study_directory):
    runs = study_directory / "8x8-seed1"
    mae_result = read_result(runs / "mae")
    total_flops = read_result(runs / "pretrained")["train_flops"] + mae_result["train_flops"]
    rows = index_csv_rows(study_directory / "results.csv", "arm", "depth", "seed")
    assert float(rows["mae", "8", "1"]["score"]) == mae_result["score"]
    assert int(rows["mae", "8", "1"]["train_flops"]) == total_flops

    flops_per_step = read_result(runs / "vit")["train_flops"] / SMALL_STUDY_FLAGS["steps"]
    excess_flops = read_result(runs / "vit-compute")["train_flops"] - total_flops
    assert 0 <= excess_flops < flops_per_step


def assert_controls_change_one_factor(study_directory):
    runs = study_directory / "8x8-seed1"
    assert not get_changed_settings(runs / "pretrained", runs / "vit-matched")
    assert get_changed_settings(runs / "vit-matched", runs / "vit-decay") == {"weight_decay": 0.3}
    assert get_changed_settings(runs / "mae", runs / "mae-layers") == {"layer_decay": 0.65}
    assert get_changed_settings(runs / "mae", runs / "mae-other").keys() == {"optimizer", "lr"}

    deep_mae = read_checkpoint(runs / "pretrained")
    shallow_mae = read_checkpoint(study_directory / "2x16-seed0/pretrained")
    assert deep_mae["decoder"] == shallow_mae["decoder"]


def assert_report_margins_match_scores(study_directory):
    rows = index_csv_rows(study_directory / "results.csv", "arm", "depth", "seed")

    def compute_mean_score(arm, depth):
        return fmean(float(rows[arm, depth, seed]["score"]) for seed in ("0", "1"))

    report_path = study_directory / "report.md"
    mae_lead = compute_mean_score("mae", "8") - compute_mean_score("vit", "8")
    assert read_margins(report_path, "Table 3")[0].startswith(f"{mae_lead:+.3f} ±")
    depth_gain = compute_mean_score("mae", "8") - compute_mean_score("mae", "2")
    assert read_margins(report_path, "Figure 4")[0].startswith(f"{depth_gain:+.3f} ±")
    assert len(read_margins(report_path, "`beta_v`")) == 1  # of the weight decay control


def assert_figures_are_consistent(study_directory):
    report = (study_directory / "report.md").read_text("utf-8")
    for stem in ("figure1", "figure2", "figure4", "figure5", "losses", "reconstruction"):
        assert f"({stem}.png)" in report
        assert (study_directory / f"{stem}.png").exists()

    figure1_colors = read_arm_colors(study_directory / "figure1.svg")
    figure4_colors = read_arm_colors(study_directory / "figure4.svg")
    assert len(figure4_colors) == 3
    assert figure4_colors.items() < figure1_colors.items()
    assert read_arm_colors(study_directory / "figure5.svg") == figure1_colors

    curves = read_curves(study_directory / "2x16/figure1.csv")
    expected = fmean(curves[str(study_directory / "2x16-seed0/untrained"), "std"])
    rows = index_csv_rows(study_directory / "figure5.csv", "arm", "depth", "seed", "measure")
    assert float(rows["untrained", "2", "0", "std"]["value"]) == pytest.approx(expected, abs=1e-4)


@pytest.mark.slow
def test_depth_sweep_with_controls(images_path, tmp_path, in_process_studies):
    flags = SMALL_STUDY_FLAGS | {"data": images_path, "out": tmp_path}

    call_main(STUDY_SCRIPT, **flags, seeds=2, depths=[2, 8], controls=8)

    assert_flops_include_pretraining(tmp_path)
    assert_controls_change_one_factor(tmp_path)
    assert_report_margins_match_scores(tmp_path)
    assert_figures_are_consistent(tmp_path)

    # A subset of the sweep reuses its runs.
    expected_mtimes = get_checkpoint_mtimes(tmp_path)

    call_main(STUDY_SCRIPT, **flags, seeds=1, depths=[2], resume=True)

    assert get_checkpoint_mtimes(tmp_path) == expected_mtimes


def test_rerun_starts_only_commands_with_changed_files(images_path, in_process_studies, capsys):
    def run_study():
        """Return the names of the scripts that the study starts."""
        call_main(STUDY_SCRIPT, **SMALL_STUDY_FLAGS, data="images.npz", out="study")
        return re.findall(r"^\$ python \S*?(\w+)\.py", capsys.readouterr().out, re.MULTILINE)

    shutil.copy(images_path, "images.npz")
    assert len(run_study()) == 7
    first_report = Path("study/report.md").read_bytes()

    assert run_study() == []
    assert Path("study/report.md").read_bytes() == first_report

    Path("study/2x16-seed0/vit/result.json").unlink()
    Path("study/figure2.png").unlink()
    assert run_study() == ["train_vit", "analyze"]

    shutil.rmtree("study/2x16-seed0/mae")
    assert run_study() == ["finetune", "analyze"]

    # With other data, the first script is started, and rejects its existing run.
    with np.load(images_path) as arrays:
        np.savez("images.npz", **dict(arrays, images=255 - arrays["images"]))
    assert "2x16-seed0/" in get_user_error(run_study)
    assert re.search(r"^2x16-seed0/\S+ \| .*--data", capsys.readouterr().out, re.MULTILINE)


def test_report_omits_figure2_for_block_without_it(images_path, tmp_path, in_process_studies):
    call_main(STUDY_SCRIPT, **SMALL_STUDY_FLAGS, data=images_path, block="sas", out=tmp_path)

    report = (tmp_path / "report.md").read_text("utf-8")
    assert images.NO_FIGURE_2 in report
    assert "figure2.png" not in report


@pytest.mark.slow
def test_example_is_added_as_arm(images_path, in_process_studies):
    output_directory = call_main(
        STUDY_SCRIPT,
        examples=["examples/pretrain_dino.py"],
        shape=[1, 8],
        data=images_path,
        steps=1,
    )

    assert "dino" in read_svg_text(output_directory / "figure1.svg")


def test_unknown_example_is_rejected():
    message = get_user_error(call_main, STUDY_SCRIPT, examples=["x"])

    assert "--examples" in message
    assert "examples/pretrain_x.py" in message


def test_controls_depth_outside_depths_is_rejected():
    message = get_user_error(call_main, STUDY_SCRIPT, controls=5, torchrun="--standalone")

    assert "--controls 5" in message
    assert "--depths" in message


@pytest.mark.slow
def test_failing_script_stops_study_without_traceback(tmp_path):
    process = run_python("-m", "bamboo", "study", data="nowhere", out=tmp_path, check=False)

    assert process.returncode == 1
    assert re.search(r"\| error: .*nowhere", process.stdout)
    assert "Traceback" not in process.stdout + process.stderr


@pytest.mark.slow
def test_text_study_reports_scores_of_its_runs(corpus_path, tmp_path, in_process_studies):
    flags = SMALL_STUDY_FLAGS | {"text": True, "data": corpus_path, "depths": [2, 8]}

    call_main(STUDY_SCRIPT, **flags, out=tmp_path)

    rows = index_csv_rows(tmp_path / "results.csv", "arm", "depth")
    deep_loss = read_result(tmp_path / "8x8-seed0/bert")["mask_loss"]
    deep_score = read_result(tmp_path / "8x8-seed0/reviews")["score"]
    assert float(rows["mask_loss", "8"]["score"]) == deep_loss
    assert float(rows["reviews", "8"]["score"]) == deep_score
    depth_gain = deep_score - read_result(tmp_path / "2x16-seed0/reviews")["score"]
    assert read_margins(tmp_path / "report.md", "Table 4") == [f"{depth_gain:+.3f}"]


@pytest.mark.slow
def test_block_study_reports_best_tuned_learning_rate(images_path, tmp_path, in_process_studies):
    flags = SMALL_STUDY_FLAGS | {"data": images_path, "depths": [2], "seeds": 1}

    call_main("bamboo/studies/blocks.py", **flags, blocks=["standard", "crate"], out=tmp_path)

    runs_by_loss = {read_result(run)["val_loss"]: run for run in tmp_path.glob("crate-2x16/lr*")}
    assert len(runs_by_loss) >= 3
    best_settings = read_settings(runs_by_loss[min(runs_by_loss)])
    final_run = tmp_path / "crate-2x16/seed0"
    final_settings = read_settings(final_run)
    assert final_settings["lr"] == best_settings["lr"]
    assert best_settings["tuning"]
    assert not final_settings["tuning"]
    assert final_settings["seed"] != best_settings["seed"]
    expected_cells = f"| {final_settings['lr']:g} | {read_result(final_run)['score']:.2f} |"
    assert expected_cells in (tmp_path / "blocks.md").read_text("utf-8")
