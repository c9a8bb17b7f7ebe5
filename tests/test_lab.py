"""The lab and its exercises, run as their pages say with the answers' edits, and their models."""

import re
import runpy
import shlex
import shutil
import sys
import time
from pathlib import Path

import pytest
from support.commands import ROOT, apply_diff, call_main, run_python
from support.figures import read_curves
from support.runs import read_result

LAB_DIRECTORY = ROOT / "docs" / "lab"
MODELS_DIRECTORY = ROOT / "bamboo" / "models"
CHECK_SCRIPT = "docs/lab/check.py"
POOL_SCRIPT = "docs/lab/pool.py"


@pytest.fixture(autouse=True)
def single_thread(monkeypatch):
    """Two tests run at once, and threads that wait for each other's cores are very slow."""
    monkeypatch.setenv("OMP_NUM_THREADS", "1")


@pytest.fixture
def pool_script(monkeypatch):
    """The globals of pool.py, which prepends to sys.path."""
    monkeypatch.setattr(sys, "path", sys.path.copy())
    return runpy.run_path(str(ROOT / POOL_SCRIPT))


def read_page(name):
    return (LAB_DIRECTORY / name).read_text("utf-8")


def read_section(page_name, title_prefix):
    sections = read_page(page_name).split("\n## ")
    (section,) = [section for section in sections if section.startswith(title_prefix)]
    return section


def extract_code(markdown, language):
    """Return the concatenated fenced code blocks of `language` in `markdown`."""
    return "".join(re.findall(rf"```{language}\n(.*?)```", markdown, re.DOTALL))


def read_answer_diff(title_prefix):
    return extract_code(read_section("answers.md", title_prefix), "diff")


def read_exercise_commands(number):
    """Return the exercise's commands, with each placeholder replaced by the answer's value."""
    commands = extract_code(read_section("exercises.md", f"{number}."), "sh")
    answer = read_section("answers.md", f"{number}.")
    for placeholder, value in re.findall(r"`([A-Z]+)` is `(.*?)`", answer):
        commands = commands.replace(placeholder, value)
    return commands.splitlines()


def run_commands(commands, directory):
    """Run each of `commands`, assert that it succeeds, and return their combined output."""
    output = ""
    for command in commands:
        arguments = shlex.split(command)[1:]
        start_time = time.perf_counter()
        output += run_python(*arguments, cwd=directory).stdout
        seconds = time.perf_counter() - start_time
        print(f"{seconds:5.1f} s  {command}")  # pytest -s shows the times that the pages state
    return output


def assert_check_fails(check_name, directory):
    """Assert that the check exits with a hint, not with an exception."""
    process = run_python(CHECK_SCRIPT, check_name, cwd=directory, check=False)
    assert process.returncode == 1
    assert process.stderr
    assert "Traceback" not in process.stderr


def compute_margin(csv_path, first_model, second_model):
    curves = read_curves(csv_path)
    first_curve = curves[first_model, "centered_abs_cosine"]
    second_curve = curves[second_model, "centered_abs_cosine"]
    return (first_curve[-1] - first_curve[0]) - (second_curve[-1] - second_curve[0])


@pytest.mark.parametrize("title_prefix", ["The lab", "4.", "5.", "6.", "7.", "8."])
def test_answer_diff_applies_to_the_scripts(title_prefix, tmp_path):
    for script_path in ROOT.glob("*.py"):
        shutil.copy(script_path, tmp_path)
    diff = read_answer_diff(title_prefix)

    apply_diff(tmp_path, diff)

    assert diff
    for script_path in tmp_path.glob("*.py"):
        compile(script_path.read_text("utf-8"), script_path.name, "exec")


@pytest.mark.slow
def test_lab_commands_succeed_after_the_answer(project_copy):
    commands = extract_code(read_page("README.md"), "sh").splitlines()
    assert f"python {CHECK_SCRIPT} measure" in commands
    assert_check_fails("measure", project_copy)

    apply_diff(project_copy, read_answer_diff("The lab"))
    output = run_commands(commands, project_copy)

    runs = project_copy / "runs"
    sheet_measures = {measure for _, measure in read_curves(runs / "figures/sheet.csv")}
    assert "nearest_cosine" in sheet_measures
    first_margin = compute_margin(runs / "mine/figure1.csv", "runs/classifier", "runs/masked")
    second_margin = compute_margin(runs / "mine2/figure1.csv", "runs/changed", "runs/classifier")
    assert f"{first_margin:+.3f}" in output
    assert f"{second_margin:+.3f}" in output


@pytest.mark.slow
@pytest.mark.parametrize("number", range(1, 8))
def test_exercise_check_passes_only_after_the_answer(number, project_copy):
    commands = read_exercise_commands(number)
    assert f"python {CHECK_SCRIPT} {number}" in commands
    assert_check_fails(number, project_copy)

    apply_diff(project_copy, read_answer_diff(f"{number}."))
    run_commands(commands, project_copy)


@pytest.mark.slow
def test_exercise_8_check_rejects_the_baseline_and_accepts_the_answer(project_copy):
    baseline_command, *commands = read_exercise_commands(8)
    assert f"python {CHECK_SCRIPT} 8" in commands
    run_commands([baseline_command], project_copy)
    shutil.copytree(project_copy / "runs/ex8-baseline", project_copy / "runs/ex8")
    assert_check_fails(8, project_copy)
    shutil.rmtree(project_copy / "runs/ex8")

    apply_diff(project_copy, read_answer_diff("8."))
    run_commands(commands, project_copy)


def test_pool_prints_the_mean_and_its_t_interval():
    output = run_python(POOL_SCRIPT, 0.1, "0,2", 0.3).stdout

    assert "+0.200 ± 0.248" in output


@pytest.mark.parametrize(
    ("margins", "expected_name"),
    [
        pytest.param(["0.1", "0.2", "0.3"], "INCLUDES_ZERO", id="includes_zero"),
        pytest.param(["-0.2", "-0.21"], "BELOW_ZERO", id="below_zero"),
        pytest.param(["0.2", "0.21"], "ABOVE_ZERO", id="above_zero"),
    ],
)
def test_pool_compares_the_interval_with_zero(margins, expected_name, pool_script, capsys):
    pool_script["main"](margins)

    assert pool_script[expected_name] in capsys.readouterr().out


def test_included_models_total_under_15_megabytes():
    total_bytes = sum(path.stat().st_size for path in MODELS_DIRECTORY.iterdir())

    assert total_bytes < 15e6


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("vit", None),
        ("mae-finetuned", None),
        ("text-classifier", None),
        ("image-classifier", "embedded-2"),
    ],
)
def test_included_classifier_has_its_documented_accuracy(name, data, tmp_path):
    page = (MODELS_DIRECTORY / "README.md").read_text("utf-8")
    expected = float(re.search(rf"`included:{name}`.*?([\d.]+)%", page)[1])

    call_main(
        "finetune.py", init=f"included:{name}", data=data, eval_only=True, out=tmp_path / name
    )

    actual = read_result(tmp_path / name)["score"]
    assert actual == pytest.approx(expected, abs=0.11)


@pytest.mark.parametrize(
    ("flags", "expected_model"),
    [
        pytest.param({"text": "speeches"}, "included:text-masked", id="text"),
        pytest.param({"data": "embedded"}, "included:image-masked", id="data"),
    ],
)
def test_input_flag_selects_the_included_models_of_its_modality(flags, expected_model):
    call_main("analyze.py", "figure2", **flags, out=".")

    curves = read_curves(Path("figure2.csv"))
    assert {model for model, _ in curves} == {expected_model}
    assert len(curves[expected_model, "beta_v"]) == 12
