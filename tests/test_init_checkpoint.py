"""A checkpoint in --init that cannot be used is rejected, with the name of what is wrong."""

from pathlib import Path

import pytest
import torch
from support.commands import call_main, get_user_error
from support.runs import read_checkpoint, read_result

WEIGHT_NAME = "encoder.transformer.blocks.1.mlp.up.weight"


@pytest.fixture
def checkpoint(mae_run):
    return read_checkpoint(mae_run)


@pytest.fixture
def finetune_from(images_path):
    """A function that runs finetune.py for 0 steps from a path, or from a stored checkpoint."""

    def run_finetune(init, **flags):
        if isinstance(init, dict):
            torch.save(init, "edited.pt")
            init = "edited.pt"
        return call_main("finetune.py", init=init, data=images_path, steps=0, device="cpu", **flags)

    return run_finetune


def test_unedited_checkpoint_with_matching_flags_is_accepted(checkpoint, finetune_from):
    run_directory = finetune_from(checkpoint, depth=2, heads=4)

    assert read_result(run_directory)["examples"] == 101


def test_missing_weight_is_named(checkpoint, finetune_from):
    del checkpoint["model"][WEIGHT_NAME]

    assert WEIGHT_NAME in get_user_error(finetune_from, checkpoint)


def test_weight_with_wrong_shape_is_named(checkpoint, finetune_from):
    checkpoint["model"][WEIGHT_NAME] = torch.zeros(3)

    message = get_user_error(finetune_from, checkpoint)

    assert WEIGHT_NAME in message
    assert "[3]" in message


def test_unexpected_weight_is_named(checkpoint, finetune_from):
    checkpoint["config"]["depth"] = 1

    assert "blocks.1.norm1.weight" in get_user_error(finetune_from, checkpoint)


def test_newer_format_is_rejected(checkpoint, finetune_from):
    checkpoint["format"] = 99

    message = get_user_error(finetune_from, checkpoint)

    assert "edited.pt" in message
    assert "99" in message


def test_file_without_format_is_rejected(checkpoint, finetune_from):
    del checkpoint["format"]

    assert "edited.pt" in get_user_error(finetune_from, checkpoint)


@pytest.mark.parametrize(("name", "value", "stored_value"), [("depth", 48, 2), ("heads", 2, 4)])
def test_flag_that_contradicts_checkpoint_is_rejected(
    checkpoint, finetune_from, name, value, stored_value
):
    message = get_user_error(finetune_from, checkpoint, **{name: value})

    assert f"--{name} {value}" in message
    assert str(stored_value) in message.split()


def test_directory_without_checkpoint_is_rejected(finetune_from, tmp_path):
    assert str(tmp_path / "checkpoint.pt") in get_user_error(finetune_from, tmp_path)


def test_truncated_file_is_rejected(mae_run, finetune_from):
    contents = (mae_run / "checkpoint.pt").read_bytes()
    Path("truncated.pt").write_bytes(contents[:5000])

    assert "truncated.pt" in get_user_error(finetune_from, "truncated.pt")
