"""A run's settings, data and code determine its directory, and whether it may resume in one."""

import re
import shutil

import pytest
from support.commands import ROOT, TINY_FLAGS, get_user_error, run_python, train
from support.runs import assert_same_weights, read_checkpoint, read_directory_bytes, read_result


def test_edit_to_model_starts_new_run_unless_resume_is_given(images_path, tmp_path):
    for name in ("model.py", "train_vit.py"):
        shutil.copy(ROOT / name, tmp_path)
    shutil.copytree(ROOT / "bamboo", tmp_path / "bamboo", ignore=shutil.ignore_patterns("data"))
    flags = dict(TINY_FLAGS, data=images_path, cwd=tmp_path)
    run_python("train_vit.py", **flags)
    (original,) = (tmp_path / "runs").iterdir()
    original_checkpoint = (original / "checkpoint.pt").read_bytes()
    model_path = tmp_path / "model.py"
    model_path.write_text(model_path.read_text().replace("F.gelu", "F.relu"))

    run_python("train_vit.py", **flags)

    (edited,) = set((tmp_path / "runs").iterdir()) - {original}
    assert read_result(edited)["val_loss"] != read_result(original)["val_loss"]
    edited_head = read_checkpoint(edited)["model"]["head.weight"]
    assert not edited_head.equal(read_checkpoint(original)["model"]["head.weight"])

    rejected = run_python("train_vit.py", **flags, out=original, check=False)

    assert rejected.returncode == 1
    assert rejected.stderr.count("\n") == 1
    assert "model.py" in rejected.stderr

    original_result = read_result(original)
    run_python("train_vit.py", **flags, out=original, resume=True)

    # It had finished, so it trains nothing, and the edit must not change its result.
    assert (original / "checkpoint.pt").read_bytes() == original_checkpoint
    assert read_result(original) == original_result


def test_default_directory_depends_on_hyperparameters_and_data_contents(images_path, tmp_path):
    def train_and_count_runs(**flags):
        train("train_vit.py", None, **{"data": images_path} | flags)
        return len(list((tmp_path / "runs").iterdir()))

    moved_images_path = shutil.copy(images_path, tmp_path / "moved.npz")

    assert train_and_count_runs() == 1
    assert train_and_count_runs() == 1
    assert train_and_count_runs(data=moved_images_path, save_every=2) == 1
    assert train_and_count_runs(lr=0.1) == 2
    assert train_and_count_runs(seed=1) == 3
    assert train_and_count_runs(data=None) == 4


@pytest.mark.parametrize(
    ("script", "flags", "expected_pattern"),
    [
        pytest.param("pretrain_mae.py", {"steps": 9}, r"--steps\D+6\D+9", id="steps"),
        pytest.param("pretrain_mae.py", {"lr": 0.5, "resume": True}, r"--lr.*0\.5", id="lr-resume"),
        pytest.param("pretrain_mae.py", {"data": None}, "--data", id="data"),
        pytest.param("train_vit.py", {}, r"pretrain_mae\.py", id="script"),
        pytest.param("train_vit.py", {"resume": True}, r"pretrain_mae\.py", id="script-resume"),
    ],
)
def test_directory_of_another_run_is_rejected_and_unchanged(
    images_path, mae_run, script, flags, expected_pattern
):
    contents = read_directory_bytes(mae_run)

    message = get_user_error(train, script, mae_run, **{"data": images_path} | flags)

    assert str(mae_run) in message
    assert re.search(expected_pattern, message)
    assert read_directory_bytes(mae_run) == contents


def test_directory_of_the_same_run_is_accepted(images_path, mae_run, tmp_path):
    run_copy = shutil.copytree(mae_run, tmp_path / "copy")

    train("pretrain_mae.py", run_copy, data=images_path)

    assert_same_weights(run_copy, mae_run)
