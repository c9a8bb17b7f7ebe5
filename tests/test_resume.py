"""A resumed run is bit-for-bit identical to an uninterrupted one."""

from unittest.mock import patch

import pytest
import torch
from support.commands import RANDOM_AUGMENTATION_FLAGS, interrupt_run, train
from support.runs import assert_same_weights, read_checkpoint, read_log

from bamboo.run import Run


# An epoch has 4 steps. Each interruption comes one step after a checkpoint.
@pytest.mark.parametrize("interrupted_step", [3, 5], ids=["mid-epoch", "epoch-boundary"])
@pytest.mark.parametrize(
    ("script", "script_flags"),
    [
        pytest.param("pretrain_mae.py", {}, id="mae"),
        pytest.param(
            "train_vit.py", {"ema": 0.9, "mixup": 0.8, "cutmix": 1, "optimizer": "adamw"}, id="vit"
        ),
        pytest.param("finetune.py", {"mixup": 0.8, "cutmix": 1}, id="finetune"),
        pytest.param(
            "finetune.py", {"probe": True, "optimizer": "lars", "drop_path": None}, id="probe"
        ),
    ],
)
def test_resumed_run_matches_uninterrupted_run(
    images_path, mae_run, tmp_path, script, script_flags, interrupted_step
):
    flags = dict(
        RANDOM_AUGMENTATION_FLAGS | script_flags,
        data=images_path,
        batch_size=25,
        micro_batch=9,
        steps=7,
        save_every=2,
        eval_every=2,
    )
    if script == "finetune.py":
        flags["init"] = mae_run
    uninterrupted = train(script, tmp_path / "uninterrupted", **flags)
    interrupt_run(script, tmp_path / "resumed", interrupted_step, **flags)

    with patch.object(Run, "end_step", autospec=True, side_effect=Run.end_step) as end_step:
        resumed = train(script, tmp_path / "resumed", **flags)

    checkpoint_step = interrupted_step - 1
    assert end_step.call_count == flags["steps"] - checkpoint_step
    assert_same_weights(resumed, uninterrupted)
    actual_ema = read_checkpoint(resumed).get("ema")
    expected_ema = read_checkpoint(uninterrupted).get("ema")
    torch.testing.assert_close(actual_ema, expected_ema, rtol=0, atol=0)
    assert read_log(resumed) == read_log(uninterrupted)


def test_evaluation_and_save_intervals_do_not_affect_weights(images_path, tmp_path):
    flags = dict(RANDOM_AUGMENTATION_FLAGS, data=images_path)

    frequent = train("train_vit.py", tmp_path / "frequent", **flags, eval_every=1, save_every=1)
    infrequent = train("train_vit.py", tmp_path / "infrequent", **flags, save_every=9)

    assert_same_weights(frequent, infrequent)
