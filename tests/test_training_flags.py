"""Validation of the training scripts' flags, and their --help."""

import re
from dataclasses import fields
from unittest.mock import patch

import pytest
from support.commands import get_user_error, train
from support.datasets import write_images
from torch.distributed.run import get_args_parser

import finetune
import pretrain_bert
import pretrain_mae
import train_vit
from bamboo.run import Run
from bamboo.train.flags import format_flag

parametrize_script = pytest.mark.parametrize(
    "script", [pretrain_mae, train_vit, pretrain_bert, finetune], ids=lambda script: script.__name__
)


def list_flags(script):
    return [format_flag(setting.name) for setting in fields(script.Settings)]


@pytest.mark.usefixtures("mae_run")  # the same command without the invalid flags, which succeeds
@pytest.mark.parametrize(
    ("flags", "expected_names"),
    [
        pytest.param({"data": "nowhere"}, ["--data nowhere"], id="missing-data"),
        pytest.param({"heads": 3}, ["--heads 3", "--width 16"], id="heads-do-not-divide-width"),
        pytest.param({"width": 18}, ["--width 18", "4"], id="width-not-multiple-of-4"),
        pytest.param({"image_size": 30, "patch": 7}, ["--patch 7", "30"], id="partial-patch"),
        pytest.param({"mask_ratio": 1}, ["--mask-ratio 1"], id="all-patches-masked"),
        pytest.param({"block": "other"}, ["--block other"], id="unknown-block"),
        pytest.param({"lr": "nan"}, ["--lr", "nan"], id="nan-lr"),
        pytest.param({"depth": 0}, ["--depth", "0"], id="zero-depth"),
        pytest.param({"epochs": 1}, ["--steps", "--epochs"], id="steps-and-epochs"),
        pytest.param({"dept": 3}, ["--dept 3"], id="abbreviated-flag"),
        pytest.param({"resume": True}, ["--resume", "--out"], id="resume-without-out"),
    ],
)
def test_invalid_flag_is_rejected_before_anything_is_written(
    images_path, tmp_path, flags, expected_names
):
    message = get_user_error(train, "pretrain_mae.py", None, **{"data": images_path} | flags)

    for name in expected_names:
        assert name in message
    assert not any(tmp_path.iterdir())


def test_data_directory_without_images_is_rejected(tmp_path):
    directory = tmp_path / "photos"
    directory.mkdir()

    message = get_user_error(train, "pretrain_mae.py", None, data=directory)

    assert str(directory) in message
    assert list(tmp_path.rglob("*")) == [directory]


def test_empty_data_flag_does_not_mean_working_directory(tmp_path):
    write_images(tmp_path, ["a.png", "b.png", "c.png"])

    message = get_user_error(train, "pretrain_mae.py", None, data="")

    assert "--data" in message
    assert not (tmp_path / "runs").exists()
    train("pretrain_mae.py", None, data=".", steps=0)


def test_unwritable_output_directory_is_rejected_before_first_step(images_path):
    output_directory = images_path / "run"  # its parent is a file

    with patch.object(Run, "end_step") as end_step:
        message = get_user_error(train, "train_vit.py", output_directory, data=images_path)

    assert str(output_directory) in message
    end_step.assert_not_called()


@parametrize_script
def test_torchrun_forwards_every_flag_to_script(script):
    flags = list_flags(script)

    namespace = get_args_parser().parse_args(["script.py", *flags])

    assert namespace.training_script_args == flags


@parametrize_script
def test_help_lists_every_flag_with_script_flags_first(script, capsys):
    with pytest.raises(SystemExit):
        script.main(["--help"])

    output = capsys.readouterr().out
    assert output.startswith(script.__doc__.splitlines()[0])
    for flag in list_flags(script):
        assert flag in output
    assert re.search(rf"--steps N[^-]+\b{script.Settings.steps}\b", output)

    # A section is an unindented title, followed by its flags.
    sections = re.split(r"^\S.*:$", output.removeprefix(script.__doc__), flags=re.MULTILINE)
    section_indices = {}
    for index, section in enumerate(sections):
        for flag in re.findall(r"^  (--[\w-]+)", section, flags=re.MULTILINE):
            section_indices[flag] = index
    model_flag = "--init" if script is finetune else "--depth"
    assert section_indices[model_flag] < section_indices["--lr"] < section_indices["--device"]
