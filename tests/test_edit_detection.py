"""An edit to the code never changes what a stored model computes without an error."""

import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from support.commands import (
    ROOT,
    apply_diff,
    call_main,
    get_user_error,
    interrupt_run,
    run_python,
    train,
)
from support.datasets import PHOTO_PATH, TABLE_ROWS, write_table
from support.hub_models import save_random_model
from support.runs import read_checkpoint, read_directory_bytes, read_result

import bamboo
import model
import pretrain_mae
from bamboo.blocks.registry import ENCODER_BLOCKS
from bamboo.reference_outputs import EditedModelError

INCLUDED_NAMES = sorted(f"included:{path.stem}" for path in ROOT.glob("bamboo/models/*.pt"))


def scale_output(monkeypatch, owner, method_name, factor):
    """Edit a method in place, as a student would in its source."""
    method = getattr(owner, method_name)
    monkeypatch.setattr(owner, method_name, lambda *args: factor * method(*args))


@pytest.mark.parametrize("name", INCLUDED_NAMES)
def test_included_model_detects_an_edited_block(monkeypatch, name):
    bamboo.load(name)
    scale_output(monkeypatch, model.Attention, "forward", 0.9)

    with pytest.raises(EditedModelError, match=name):
        bamboo.load(name)


@pytest.mark.parametrize(
    ("script", "positional", "flags"),
    [
        ("finetune.py", [], {"init": "run", "eval_only": True}),
        ("finetune.py", [], {"init": "run", "steps": 1}),
        ("analyze.py", ["figure1", "run"], {}),
    ],
    ids=["evaluate", "finetune", "analyze"],
)
def test_command_rejects_an_edited_block(
    monkeypatch, vit_run, images_path, script, positional, flags
):
    shutil.copytree(vit_run, "run")
    scale_output(monkeypatch, model.MLP, "forward", 0.1)

    with pytest.raises(EditedModelError, match="Config"):
        call_main(script, *positional, **flags, data=images_path)


def test_edited_head_is_rejected_only_where_it_is_used(monkeypatch, vit_run, images_path):
    scale_output(monkeypatch, model.Classifier, "extract_features", 2)

    loaded_model = bamboo.load(vit_run)
    loaded_model.layers(PHOTO_PATH)

    with pytest.raises(EditedModelError):
        loaded_model.predict(PHOTO_PATH)
    with pytest.raises(EditedModelError):
        call_main("finetune.py", init=vit_run, data=images_path, eval_only=True)


def test_edited_decoder_is_rejected_by_further_pretraining(monkeypatch, mae_run, images_path):
    scale_output(monkeypatch, pretrain_mae.MAE, "predict_patches", 2)

    call_main("finetune.py", init=mae_run, data=images_path, steps=1)
    with pytest.raises(EditedModelError):
        call_main("pretrain_mae.py", init=mae_run, data=images_path, steps=1)


def test_pretrained_model_detects_an_edited_block(monkeypatch):
    save_random_model("vit", "hub")
    bamboo.load("hub")
    scale_output(monkeypatch, model.Attention, "forward", 0.9)

    with pytest.raises(EditedModelError):
        bamboo.load("hub")


@pytest.mark.parametrize("block", ["standard", *ENCODER_BLOCKS])
def test_unfinished_run_and_its_slim_copy_pass_the_check(corpus_path, block):
    """Dropout and the attention window are active in training, but not in a loaded model."""
    flags = {"block": block, "dropout": 0.3, "widening": 1, "vocabulary": 200}
    run = train("pretrain_bert.py", Path("run"), data=corpus_path, **flags)

    call_main("bamboo/commands/slim.py", run, out="slim.pt")

    for name in (run, "slim.pt"):
        loaded_model = bamboo.load(name)
        assert loaded_model.checkpoint.reference_outputs.keys() == {"encoder", "head"}
        loaded_model.predict("the [MASK] of the union")


def test_harmless_edits_pass_the_check(project_copy):
    diff = """
--- model.py
+    attention_scale: float = 1.0  # a new field, whose default changes nothing
     mlp_ratio: float = 4
--- model.py
-        y = attend(q, k, v, self.heads, mask, attention_dropout)
-        return self.dropout(self.out(y))
+        renamed = attend(q, k, v, self.heads, mask, attention_dropout)
+        return self.dropout(self.out(renamed))
--- model.py
-USE_FUSED_ATTENTION = True
+USE_FUSED_ATTENTION = False
"""
    apply_diff(project_copy, diff)

    program = f"import bamboo\nfor name in {INCLUDED_NAMES}: bamboo.load(name)"
    run_python("-c", program, cwd=project_copy)


def test_resume_continues_with_edited_code(monkeypatch, mae_run, images_path):
    flags = {"init": mae_run, "data": images_path, "resume": True, "save_every": 3}
    interrupt_run("finetune.py", Path("run"), 3, **flags)
    scale_output(monkeypatch, model.MLP, "forward", 0.1)

    train("finetune.py", Path("run"), **flags)

    assert read_checkpoint(Path("run"))["step"] == 6
    with pytest.raises(EditedModelError):  # there is nothing to resume in this directory
        train("finetune.py", Path("new"), **flags)


def test_resume_of_a_finished_run_keeps_its_results(monkeypatch, images_path):
    run = train("pretrain_mae.py", Path("run"), data=images_path)
    expected = read_directory_bytes(run)
    scale_output(monkeypatch, model.MLP, "forward", 0.1)

    train("pretrain_mae.py", run, data=images_path, resume=True)

    assert read_directory_bytes(run) == expected


def test_checkpoint_with_an_unknown_config_field_names_it(vit_run):
    checkpoint = read_checkpoint(vit_run)
    checkpoint["config"]["rms_norm"] = True
    torch.save(checkpoint, "edited.pt")

    assert "rms_norm" in get_user_error(bamboo.load, "edited.pt")


def test_older_checkpoint_opens_unchecked(monkeypatch, vit_run, images_path):
    checkpoint = read_checkpoint(vit_run)
    del checkpoint["reference_outputs"]
    torch.save(checkpoint, "older.pt")
    scale_output(monkeypatch, model.MLP, "forward", 0.1)

    run = call_main("finetune.py", init="older.pt", data=images_path, eval_only=True)

    assert read_result(run)["val_loss"] != read_result(vit_run)["val_loss"]


@pytest.mark.parametrize(
    ("script", "owner", "method_name"),
    [
        ("train_vit.py", model.Attention, "forward"),
        ("train_vit.py", model.Classifier, "extract_features"),
        ("pretrain_mae.py", pretrain_mae.MAE, "predict_patches"),
    ],
    ids=["block", "pooling", "decoder"],
)
def test_export_rejects_a_model_trained_with_an_edit(
    monkeypatch, images_path, script, owner, method_name
):
    standard_run = train(script, Path("standard"), data=images_path)
    scale_output(monkeypatch, owner, method_name, 0.5)
    edited_run = train(script, Path("edited"), data=images_path)

    message = get_user_error(call_main, "bamboo/commands/export.py", edited_run, out="export")

    assert str(edited_run) in message
    assert not Path("export").exists()
    call_main("bamboo/commands/export.py", standard_run, out="export")  # its weights are standard


def test_export_accepts_a_text_classifier(bert_run):
    data = write_table("table.csv", TABLE_ROWS)
    run = train("finetune.py", Path("run"), init=bert_run, data=data, pool="class")

    call_main("bamboo/commands/export.py", run, out="export")


def test_bound_rejects_edited_attention(monkeypatch, images_path):
    attend = model.attend
    monkeypatch.setattr(model, "attend", lambda q, *args: attend(3 * q, *args))
    run = train("train_vit.py", Path("run"), data=images_path)
    call_main("analyze.py", "figure1", run, data=images_path)

    assert "Attention" in get_user_error(call_main, "analyze.py", "bound", run, data=images_path)


class ProjectionBlock(model.Block):
    """A student's block, whose MLP has no layer that is named `out`."""

    def __init__(self, config, layer):
        super().__init__(replace(config, block="standard"), layer)
        width = config.width
        self.mlp = torch.nn.Sequential(torch.nn.Linear(width, width), torch.nn.Linear(width, width))


def test_block_without_an_output_projection_is_not_silently_unscaled(monkeypatch, images_path):
    monkeypatch.setitem(model.BLOCKS, "projection", ProjectionBlock)
    flags = {"data": images_path, "block": "projection"}

    assert "--no-shrink-branches" in get_user_error(train, "train_vit.py", Path("run"), **flags)

    train("train_vit.py", Path("run"), **flags, shrink_branches=False)
