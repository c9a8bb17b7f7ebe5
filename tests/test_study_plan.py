"""What a study decides to run: its shapes, learning rates and commands, and their cache keys."""

import pytest
from support.commands import run_python
from support.datasets import write_images

from bamboo.studies.arms import Arm, Trial
from bamboo.studies.blocks import untried
from bamboo.studies.launch import command_of
from bamboo.studies.plan import Plan, Sweep


def compute_cache_key(project_directory):
    """Return the path at which a study would record `python analyze.py` as finished."""
    code = "from bamboo.studies.finished import Notes; print(Notes().note_for(['analyze.py']))"
    return run_python("-c", code, cwd=project_directory).stdout


@pytest.mark.parametrize(
    ("size", "expected_widths"),
    [
        pytest.param("base", {12: 768, 24: 512, 48: 384, 96: 256}, id="base"),
        pytest.param("large", {24: 1024, 48: 768, 60: 640, 96: 512}, id="large"),
    ],
)
def test_widths_match_paper_table_1(size, expected_widths):
    shapes = Sweep(size=size, depths=list(expected_widths)).shapes()

    assert dict(shapes) == expected_widths


def test_every_depth_keeps_compute_within_15_percent():
    reference_compute = 12 * 64**2

    shapes = Sweep(depths=list(range(1, 65))).shapes()

    for depth, width in shapes:
        assert 0.85 <= depth * width**2 / reference_compute <= 1.15


def test_learning_rate_search_extends_until_minimum_is_bracketed():
    losses = {}  # by the exponent of the learning rate

    while exponents := untried(losses):
        for exponent in exponents:
            losses[exponent] = (exponent + 2) ** 2

    assert sorted(losses) == [-3, -2, -1, 0, 1]


def test_command_has_torchrun_arguments_and_arm_flags_last():
    cfg = Plan(torchrun="--nproc-per-node 8", flags="--lr 1", recipe="paper", steps=9)
    trial = Trial("trial", {"lr": 2}, {"arm": Arm("train_vit.py", flags={"steps": 0})})

    command = " ".join(command_of(cfg, trial, "arm"))

    assert command.startswith("-m torch.distributed.run --nproc-per-node 8 ")
    assert command.endswith("train_vit.py --recipe paper --lr 1 --lr 2 --steps 0")


def test_cache_key_depends_on_source_and_default_input(project_copy):
    original_key = compute_cache_key(project_copy)
    assert compute_cache_key(project_copy) == original_key

    script_path = project_copy / "analyze.py"
    source = script_path.read_text("utf-8")
    edited_source = source.replace("data: str | None = flag(None", 'data: str | None = flag("set"')
    assert edited_source != source
    script_path.write_text(edited_source, "utf-8")
    edited_source_key = compute_cache_key(project_copy)

    write_images(project_copy / "set", ["cats/new.png"])
    edited_input_key = compute_cache_key(project_copy)

    assert len({original_key, edited_source_key, edited_input_key}) == 3
