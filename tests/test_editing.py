"""A student's edits take effect: changed defaults, the diffs of docs/step.md, and own code."""

import os
import re
import shlex
import signal
from dataclasses import asdict, make_dataclass
from pathlib import Path
from typing import Literal
from unittest.mock import patch

import pytest
import torch
from support.commands import (
    ROOT,
    TINY_FLAGS,
    apply_diff,
    build_argv,
    call_main,
    get_user_error,
    interrupt_run,
    run_python,
    train,
)
from support.figures import read_curves, read_svg_text
from support.runs import assert_same_weights, read_checkpoint, read_log

import train_vit
from bamboo.run import Run
from bamboo.train.flags import parse_flags
from bamboo.train.optimizers import make_optimizer

STEP_PAGE = (ROOT / "docs" / "step.md").read_text("utf-8")
# Each edit of that page is a diff, followed by the commands that try it.
STEP_EDITS = re.findall(r"```diff\n(.*?)```\s*```sh\n(.*?)```", STEP_PAGE, re.DOTALL)


@pytest.mark.parametrize("script", ["train_vit", "pretrain_mae", "pretrain_bert", "finetune"])
def test_edited_default_takes_effect(project_copy, images_path, corpus_path, script):
    defaults = {"steps": 3, "batch_size": 5, "lr": 0.0123, "weight_decay": 0.456}
    flags = {"data": corpus_path if script == "pretrain_bert" else images_path, "warmup": 1}
    if script == "finetune":
        defaults["layer_decay"] = 0.5
        flags["init"] = "included:mae"
    else:
        defaults |= {"depth": 2, "width": 24}
    path = project_copy / f"{script}.py"
    source = path.read_text("utf-8")
    for name, value in (defaults | {"optimizer": '"lamb"'}).items():
        source, count = re.subn(rf"( {name}: \w+ = flag\(\s*)[^,]+", rf"\g<1>{value}", source)
        assert count == 1
    path.write_text(source, "utf-8")

    run_python(path, cwd=project_copy, **flags, out="run")

    checkpoint = read_checkpoint(project_copy / "run")
    settings = checkpoint["identity"]["settings"]
    assert {name: settings[name] for name in defaults} == pytest.approx(defaults)
    assert checkpoint["step"] == 3
    assert checkpoint["config"]["depth"] == defaults.get("depth", 12)
    groups = checkpoint["optimizer"]["Lamb"]["param_groups"]
    assert max(group["lr"] for group in groups) == pytest.approx(0.0123)  # the end of the warmup
    assert {group["weight_decay"] for group in groups} == {0, 0.456}


def test_edited_default_of_analyze_takes_effect(project_copy):
    path = project_copy / "analyze.py"
    source = path.read_text("utf-8").replace('flag("runs/figures"', 'flag("edited"')
    path.write_text(re.sub(r"(samples: .* = flag\(\s*)None", r"\g<1>3", source), "utf-8")

    run_python("analyze.py", "figure1", cwd=project_copy, device="cpu")
    call_main("analyze.py", "figure1", samples=3, device="cpu", out="flagged")

    assert read_curves(project_copy / "edited/figure1.csv") == read_curves("flagged/figure1.csv")


def apply_step_edit(project, keyword, images_path):
    """Apply the diff of docs/step.md that has `keyword`, and run its commands and the examples."""
    ((diff, commands),) = [edit for edit in STEP_EDITS if keyword in edit[0]]
    apply_diff(project, diff)
    for command in commands.splitlines():
        _, *argv = shlex.split(command.replace("--steps 300", "--steps 20 --depth 2"))
        run_python(*argv, cwd=project)

    program = f"""
from examples import pretrain_contrastive, pretrain_dino
for example in (pretrain_contrastive, pretrain_dino):
    example.main({build_argv(**TINY_FLAGS, data=images_path, workers=0)})
"""
    run_python("-c", program, cwd=project)


def test_sgd_diff_logs_the_gradient_norm(project_copy, images_path):
    apply_step_edit(project_copy, "SGD", images_path)

    run = project_copy / "runs/sgd"
    assert read_checkpoint(run)["optimizer"]["param_groups"][0]["momentum"] == 0.9
    gradient_norms = [entry["gradient_norm"] for entry in read_log(run)]
    assert len(gradient_norms) == 20
    assert min(gradient_norms) > 0
    assert "gradient_norm" in read_svg_text(run / "loss.svg")


def test_rmsnorm_diff_trains_a_model_that_can_be_fine_tuned(project_copy, images_path):
    apply_step_edit(project_copy, "RMSNorm", images_path)

    names = read_checkpoint(project_copy / "runs/rms")["model"]
    assert [name for name in names if re.search("norm.*bias", name)] == []
    run_python("finetune.py", init="runs/rms", steps=1, cwd=project_copy)


def test_register_diff_keeps_registers_out_of_the_measures(project_copy, images_path):
    apply_step_edit(project_copy, "registers", images_path)
    checkpoint = read_checkpoint(project_copy / "runs/registers")
    # With blocks that add nothing, huge registers would change any measure that included them.
    for name, tensor in checkpoint["model"].items():
        if ".out." in name:
            tensor.zero_()
    del checkpoint["reference_outputs"]  # which would detect the changed weights
    torch.save(checkpoint, project_copy / "small.pt")
    checkpoint["model"]["encoder.registers"] *= 1000
    torch.save(checkpoint, project_copy / "huge.pt")

    run_python("analyze.py", "figure1", "small.pt", "huge.pt", cwd=project_copy)

    curves = read_curves(project_copy / "runs/figures/figure1.csv")
    measures = {measure for _, measure in curves}
    assert len(measures) == 7
    for measure in measures:
        assert curves["small.pt", measure] == curves["huge.pt", measure]


def test_new_config_field_does_not_prevent_resuming_a_fine_tuning_run(project_copy, images_path):
    flags = {"init": "included:mae", "data": images_path, "steps": 1, "out": "run"}
    run_python("finetune.py", cwd=project_copy, **flags)
    apply_diff(project_copy, "--- model.py\n+    new_field: int = 0\n     eps: float")

    run_python("finetune.py", cwd=project_copy, resume=True, **flags)


def test_torch_optimizer_resumes_exactly(images_path, tmp_path):
    def make_sgd(model, *args, **kwargs):
        return torch.optim.SGD(model.parameters(), momentum=0.9)

    with patch("train_vit.make_optimizer", make_sgd):
        uninterrupted = train("train_vit.py", tmp_path / "uninterrupted", data=images_path)
        interrupt_run("train_vit.py", tmp_path / "resumed", 3, data=images_path, save_every=3)
        resumed = train("train_vit.py", tmp_path / "resumed", data=images_path)

    assert_same_weights(uninterrupted, resumed)
    assert "optimizer" in get_user_error(train, "train_vit.py", resumed, data=images_path)


def test_logged_scalar_is_averaged_since_the_previous_line(images_path, tmp_path):
    end_step = Run.end_step

    def log_and_end_step(run):
        run.log(count=run.step, doubled=torch.tensor(2.0 * run.step, requires_grad=True))
        end_step(run)

    with patch.object(Run, "end_step", log_and_end_step):
        train("train_vit.py", tmp_path, data=images_path, steps=300)  # a line every 3 steps

    first, second, *_ = read_log(tmp_path)
    assert (first["count"], second["count"], second["doubled"]) == (1, 4, 8)


def test_main_shares_its_runs_with_the_command(images_path, tmp_path):
    flags = TINY_FLAGS | {"data": images_path}
    sigint_handler = signal.getsignal(signal.SIGINT)
    output = run_python(ROOT / "train_vit.py", cwd=tmp_path, **flags).stdout
    (run,) = Path("runs").iterdir()
    log_with_timings = (run / "log.jsonl").read_text()

    assert train_vit.main(build_argv(**flags)) == run

    assert f"results in {run}\n" in output
    assert (run / "log.jsonl").read_text() == log_with_timings  # it did not train again
    assert signal.getsignal(signal.SIGINT) == sigint_handler


def test_edit_after_import_is_rejected_until_reload(project_copy, images_path):
    program = f"""
import importlib, pathlib, time, pytest, bamboo, train_vit
argv = {build_argv(**TINY_FLAGS, data=images_path, out="run")}
path = pathlib.Path("train_vit.py")
time.sleep(0.05)
path.write_text(path.read_text() + "# edited")
with pytest.raises(bamboo.UserError, match="train_vit.py"):
    train_vit.main(argv)
importlib.reload(train_vit).main(argv)
"""
    with patch.dict(os.environ, PYTHONDONTWRITEBYTECODE=""):
        run_python("-c", program, cwd=project_copy)

    assert (project_copy / "run" / "result.json").exists()


def parse_field(annotation, default, *argv):
    return parse_flags(make_dataclass("Settings", [("value", annotation, default)]), "", argv)


def test_plain_dataclass_field_is_a_flag():
    assert parse_field(int, 0, "--value", "3") == {"value": 3}
    assert parse_field(int, 0) == {}


@pytest.mark.parametrize(("annotation", "default"), [(int, 1e1), (Literal["pre", "post"], "Post")])
def test_invalid_default_is_rejected(annotation, default):
    message = get_user_error(parse_field, annotation, default)

    assert "--value" in message
    assert str(default) in message


def test_torch_scheduler_starts_from_each_parameters_lr():
    optimizer = make_optimizer(
        torch.nn.Linear(2, 2),
        "adamw",
        lr=0.05,
        weight_decay=0.1,
        beta2=0.9,
        get_lr_scale=lambda name, parameter: parameter.ndim,
    )

    assert torch.optim.lr_scheduler.StepLR(optimizer, 1).get_last_lr() == [0.1, 0.05]


def test_helpers_do_not_modify_the_settings(images_path, tmp_path):
    cfg = train_vit.parse_settings(build_argv(**TINY_FLAGS, data=images_path, out=tmp_path))
    expected = asdict(cfg)

    with patch("train_vit.parse_settings", return_value=cfg):
        train_vit.main()

    assert asdict(cfg) == expected
