"""Fine-tuning and continued pre-training from the model in --init."""

from pathlib import Path

import pytest
from support.commands import call_main, get_user_error, train
from support.datasets import make_image_names, write_images, write_photos, write_table
from support.hub_models import save_model_with_preprocessor, save_random_model
from support.runs import assert_same_weights, read_checkpoint, read_result

from bamboo.pretrained import open_checkpoint


@pytest.fixture
def gpt2_flags():
    """The flags of a valid finetune.py run on a random GPT-2."""
    save_model_with_preprocessor("gpt2")
    rows = [[f"text {index}", index % 2] for index in range(40)]
    table_path = write_table("texts.csv", rows, header=["text", "label"])
    return {"init": "model", "data": table_path, "steps": 0}


@pytest.mark.parametrize("kind", ["vit", "mae", "clip"])
def test_finetuning_at_another_image_size_takes_small_steps_and_reloads(kind):
    save_random_model(kind)
    write_images(Path("data"), make_image_names("a", "b", count=5))

    call_main("finetune.py", init="model", data="data", image_size=48, steps=2, out="finetuned")
    call_main("finetune.py", init="finetuned", data="data", eval_only=True, out="evaluated")

    checkpoint = read_checkpoint(Path("finetuned"))
    assert checkpoint["classes"] == ["a", "b"]
    assert len(checkpoint["model"]["encoder.positions"]) == 1 + 6 * 6
    name = "encoder.transformer.blocks.2.mlp.up.weight"
    update = checkpoint["model"][name] - open_checkpoint("model").weights[name]
    assert 0 < update.abs().max() < 5e-3
    assert read_result(Path("evaluated"))["val_loss"] == read_result(Path("finetuned"))["val_loss"]


def test_pretraining_continues_from_hub_mae_with_its_objective(tmp_path):
    save_random_model("mae")
    photo_directory = write_photos(tmp_path / "data", count=20)
    flags = {"init": "model", "data": photo_directory, "image_size": 48, "lr": 1e-2}

    initial_run = call_main("pretrain_mae.py", **flags, steps=0, out="initial")
    trained_run = call_main("pretrain_mae.py", **flags, steps=30, out="trained")

    assert read_result(trained_run)["val_loss"] < 0.8 * read_result(initial_run)["val_loss"]
    objective = read_checkpoint(trained_run)["objective"]
    assert objective == {"mask_ratio": 0.75, "normalize_targets": False}


def test_decoder_flag_must_match_hub_mae(images_path):
    save_random_model("mae")
    flags = {"init": "model", "data": images_path, "steps": 0}

    message = get_user_error(call_main, "pretrain_mae.py", **flags, decoder_depth=5)

    assert "--decoder-depth 5" in message
    call_main("pretrain_mae.py", **flags, decoder_depth=2)


def test_pretraining_from_bamboo_mae_loads_identical_weights(images_path, mae_run, tmp_path):
    output_directory = tmp_path / "continued"

    train("pretrain_mae.py", output_directory, data=images_path, init=mae_run, steps=0)

    assert_same_weights(output_directory, mae_run)


def test_image_flag_is_rejected_for_text_model(gpt2_flags):
    assert "--mixup" in get_user_error(call_main, "finetune.py", **gpt2_flags, mixup=1)
    call_main("finetune.py", **gpt2_flags)


def test_text_flag_is_rejected_for_image_model(images_path, vit_run):
    flags = {"init": vit_run, "data": images_path, "steps": 0}

    assert "--task" in get_user_error(call_main, "finetune.py", **flags, task="rte")
    call_main("finetune.py", **flags)


def test_text_model_without_tokenizer_files_is_rejected(gpt2_flags):
    call_main("finetune.py", **gpt2_flags, out="with-tokenizer")

    Path("model/vocab.json").unlink()

    assert get_user_error(call_main, "finetune.py", **gpt2_flags, out="without-tokenizer")
