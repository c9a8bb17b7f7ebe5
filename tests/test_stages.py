"""What each stage trains, and with which recipe. Import only what requirements.txt installs."""

import re
from unittest.mock import patch

import numpy as np
import pytest
import torch
from PIL import Image
from support.commands import (
    build_argv,
    call_main,
    get_user_error,
    kill_process_tree,
    start_python,
    train,
)
from support.datasets import write_images
from support.runs import read_checkpoint, read_result

import finetune
import pretrain_mae
import train_vit
from bamboo.checkpoint import Checkpoint, load_checkpoint
from bamboo.images.datasets import ValidationImageDataset
from bamboo.images.sources import load_image_splits
from bamboo.pretrained import interpolate_positions, load_encoder, load_weights
from bamboo.train.loader import Loader
from model import PAPER_SHAPES, Classifier, Config, ImageConfig, get_default_head_count


def read_encoder_weights(run_directory):
    weights = read_checkpoint(run_directory)["model"]
    return {name: tensor for name, tensor in weights.items() if name.startswith("encoder.")}


def assert_same_encoder(first_directory, second_directory):
    first_weights = read_encoder_weights(first_directory)
    second_weights = read_encoder_weights(second_directory)
    torch.testing.assert_close(first_weights, second_weights, rtol=0, atol=0)


def resolve_finetune_settings(flags, *, depth, width):
    """Return finetune.py's settings for an MAE that was pre-trained with the same recipe."""
    init = Checkpoint(
        kind="mae",
        origin=flags["recipe"],
        config=Config(depth, width, get_default_head_count(width)),
        weights={},
        image=ImageConfig(size=224, patch=16, mean=(0.5,) * 3, std=(0.5,) * 3),
    )
    return finetune.resolve_settings(flags, init)


# --------------------------------------------------------------------------------------------------
# Recipes


@pytest.mark.parametrize(
    ("size", "shape", "epochs", "layer_decay", "drop_path"),
    [
        pytest.param("base", (48, 384, 6), 100, 0.65, 0.1, id="base"),
        pytest.param("large", (48, 768, 12), 50, 0.75, 0.2, id="large"),
        pytest.param("huge", (64, 896, 14), 50, 0.75, 0.2, id="huge"),
    ],
)
def test_finetune_paper_recipe_matches_tables_2_and_5(size, shape, epochs, layer_decay, drop_path):
    table_5 = {
        "epochs": epochs,
        "layer_decay": layer_decay,
        "drop_path": drop_path,
        "warmup": 5 / epochs,
        "batch_size": 1024,
        "lr": 2e-3,
        "weight_decay": 0.05,
        "label_smoothing": 0.1,
        "erase": 0.25,
        "randaugment": 9,
        "mixup": 0.8,
        "cutmix": 1.0,
    }

    cfg = resolve_finetune_settings({"recipe": "paper", "size": size}, **PAPER_SHAPES[size])

    assert (cfg.depth, cfg.width, cfg.heads) == shape
    assert {name: getattr(cfg, name) for name in table_5} == table_5


def test_mae_paper_recipe_has_published_hyperparameters():
    cfg, _ = pretrain_mae.parse_settings(["--recipe", "paper"])

    assert cfg.lr == pytest.approx(2.4e-3)
    assert cfg.epochs == 1600
    assert cfg.weight_decay == 0.05


def test_vit_paper_recipe_has_published_hyperparameters():
    cfg = train_vit.parse_settings(["--recipe", "paper"])

    assert cfg.lr == pytest.approx(1.6e-3)
    assert cfg.epochs == 300
    assert cfg.weight_decay == 0.3


@pytest.mark.parametrize("depth", [3, 12, 48])
def test_quick_recipe_keeps_total_layer_decay_of_12_blocks(depth):
    cfg = resolve_finetune_settings({"recipe": "quick"}, depth=depth, width=384)

    assert cfg.layer_decay ** (depth + 1) == pytest.approx(0.65**13)


def test_flags_override_recipe_even_if_zero():
    cfg = train_vit.parse_settings(build_argv(recipe="paper", steps=7, mixup=0.0, depth=3))

    assert cfg.steps == 7
    assert cfg.epochs is None
    assert cfg.mixup == 0
    assert cfg.depth == 3
    assert cfg.width == 384  # still the recipe's


def test_paper_recipes_run_on_image_directory(tmp_path, capsys):
    names = [f"{class_name}/{index}.jpg" for class_name in "ab" for index in range(6)]
    photos = write_images(tmp_path / "photos", names, size=(60, 40))
    flags = dict(
        data=photos, recipe="paper", steps=2, depth=48, width=8, batch_size=7, image_size=32
    )

    mae = train("pretrain_mae.py", tmp_path / "mae", **flags, decoder_depth=1)
    vit = train("train_vit.py", tmp_path / "vit", **flags)
    finetuned = train("finetune.py", tmp_path / "finetuned", **flags, init=mae)
    probe = train("finetune.py", tmp_path / "probe", **flags, init=mae, probe=True)

    assert "ema_score" in read_result(vit)
    assert read_checkpoint(probe)["pool"] == "class"

    # Layer-wise decay all but freezes the first of 48 blocks. The embedding's scale is 0.65^49.
    assert "6.8e-10" in capsys.readouterr().out
    initial_weights = read_encoder_weights(mae)
    final_weights = read_encoder_weights(finetuned)
    max_updates = []
    for layer in range(48):
        name = f"encoder.transformer.blocks.{layer}.mlp.up.weight"
        max_updates.append((final_weights[name] - initial_weights[name]).abs().max())
    assert max_updates[0] < 1e-9
    assert max_updates[47] > 1e-4


@pytest.mark.slow
def test_paper_recipe_trains_bamboo_base_with_gradient_accumulation(tmp_path, capsys):
    names = [f"{index}.jpg" for index in range(12)]
    photos = write_images(tmp_path / "photos", names, size=(300, 200))

    with (
        patch.object(Loader, "load_batches", side_effect=KeyboardInterrupt) as load_batches,
        pytest.raises(KeyboardInterrupt),
    ):
        call_main("pretrain_mae.py", recipe="paper", data=photos, device="cpu")

    _, position_ranges = load_batches.call_args.args
    assert next(position_ranges) == range(16)
    output = capsys.readouterr().out
    settings = {"depth=48", "width=384", "heads=6", "batch_size=4096", "image_size=224", "patch=16"}
    assert settings <= set(output.split())
    assert re.findall(r"\d+", output.splitlines()[-1]) == ["256", "16"]


@pytest.mark.slow
def test_readme_torchrun_command_starts_training(tmp_path):
    # The total steps, the loss, the remaining time and the total time
    progress_pattern = rf"\b{pretrain_mae.Settings.steps}\b.*\d\.\d+.*\d:\d\d.* \d+:\d\d"
    process = start_python(
        "-m", "torch.distributed.run", pretrain_mae.__file__, depth=48, width=384, cwd=tmp_path
    )

    output = ""
    try:
        for line in process.stdout:
            output += line
            if re.search(progress_pattern, line):
                break
    finally:
        kill_process_tree(process)

    assert re.search(progress_pattern, output), output
    assert {"depth=48", "width=384", "heads=6"} <= set(output.split())
    assert "--recipe paper" in output  # the note that the shape alone is not the paper's recipe


# --------------------------------------------------------------------------------------------------
# Training


def test_vit_and_mae_have_same_initial_encoder_for_same_seed(images_path, tmp_path):
    flags = {"data": images_path, "steps": 0}

    mae = train("pretrain_mae.py", tmp_path / "mae", **flags, seed=5)
    vit = train("train_vit.py", tmp_path / "vit", **flags, seed=5)
    other_seed = train("train_vit.py", tmp_path / "other-seed", **flags, seed=6)

    assert_same_encoder(mae, vit)
    embedding = read_encoder_weights(vit)["encoder.embed.weight"]
    assert not embedding.equal(read_encoder_weights(other_seed)["encoder.embed.weight"])


@pytest.mark.parametrize("optimizer", ["muon", "adamw"])
def test_every_image_stage_learns(tmp_path, optimizer):
    flags = {"steps": 100, "batch_size": 32, "optimizer": optimizer}
    untrained = train("pretrain_mae.py", tmp_path / "untrained", steps=0)

    mae = train("pretrain_mae.py", tmp_path / "mae", **flags)
    vit = train("train_vit.py", tmp_path / "vit", **flags)
    finetuned = train("finetune.py", tmp_path / "finetuned", **flags, init=mae)

    assert read_result(mae)["val_loss"] < 0.6 * read_result(untrained)["val_loss"]
    assert read_result(vit)["score"] > 40
    assert read_result(finetuned)["score"] > 40


@pytest.mark.parametrize("file_name", ["reconstruction.png", "loss.png"])
def test_mae_run_writes_figure(mae_run, file_name):
    with Image.open(mae_run / file_name) as figure:
        assert figure.height > 0


def test_dataset_smaller_than_batch_trains_for_one_step(tmp_path):
    photos = write_images(tmp_path / "photos", ["a.png", "b.png", "c.png"])

    run_directory = train("pretrain_mae.py", tmp_path / "run", data=photos, steps=None, epochs=1)

    assert read_checkpoint(run_directory)["step"] == 1


def test_ema_matches_its_formula(images_path, tmp_path):
    flags = {"data": images_path, "ema": 0.75}
    untrained = train("train_vit.py", tmp_path / "untrained", **flags, steps=0)

    trained = train("train_vit.py", tmp_path / "trained", **flags, steps=1)

    checkpoint = read_checkpoint(trained)
    expected = {}
    for name, initial_weight in read_checkpoint(untrained)["model"].items():
        expected[name] = 0.75 * initial_weight + 0.25 * checkpoint["model"][name]
    torch.testing.assert_close(checkpoint["ema"], expected)


# --------------------------------------------------------------------------------------------------
# Fine-tuning and evaluation


def test_finetuning_starts_from_pretrained_encoder_and_positions(images_path, mae_run, tmp_path):
    finetuned = train("finetune.py", tmp_path / "run", data=images_path, init=mae_run, steps=0)

    assert_same_encoder(finetuned, mae_run)


def test_finetuning_at_another_image_size_resizes_positions(images_path, mae_run, tmp_path, capsys):
    flags = dict(data=images_path, init=mae_run, image_size=42, steps=1)

    finetuned = train("finetune.py", tmp_path / "run", **flags)

    assert re.search(r"\b28\b.*\b42\b", capsys.readouterr().err)
    assert read_encoder_weights(finetuned)["encoder.positions"].shape == (1 + 6 * 6, 16)


def test_positions_are_interpolated_in_two_dimensions():
    class_position = torch.tensor([9.0])
    column_indices = torch.arange(4.0).repeat(4)
    positions = torch.cat([class_position, column_indices])[:, None]

    interpolated = interpolate_positions(positions, grid=6)

    assert interpolated[0] == class_position
    grid = interpolated[1:].view(6, 6)
    assert (grid[0].diff() > 0).all()
    torch.testing.assert_close(grid, grid[0].expand(6, 6))


@pytest.fixture(scope="module")
def probe_run(images_path, vit_run, tmp_path_factory):
    flags = dict(data=images_path, init=vit_run, probe=True, steps=60)
    return train("finetune.py", tmp_path_factory.mktemp("probe"), **flags)


def test_probe_learns_with_frozen_encoder(probe_run, vit_run):
    assert_same_encoder(probe_run, vit_run)
    assert read_result(probe_run)["score"] > 30


def test_probe_standardizes_mean_pooled_features(images_path, probe_run, vit_run):
    checkpoint = load_checkpoint(probe_run / "checkpoint.pt")
    classifier = Classifier(load_encoder(checkpoint), class_count=10, pool="mean")
    load_weights(classifier.norm, read_checkpoint(vit_run)["model"], prefix="norm.")
    train_images = load_image_splits(str(images_path)).train
    dataset = ValidationImageDataset(train_images, checkpoint.image)
    batch = dataset[range(100)].to(torch.device("cpu"))

    features = classifier.extract_features(batch.inputs)
    features = (features - checkpoint.weights["head.mean"]) / checkpoint.weights["head.std"]

    assert checkpoint.pool == "mean"
    torch.testing.assert_close(features.mean(dim=0), torch.zeros(16), atol=1e-3, rtol=0)
    torch.testing.assert_close(features.std(dim=0, correction=0), torch.ones(16), atol=1e-2, rtol=0)


def test_eval_only_reproduces_validation_loss_of_probe(images_path, probe_run):
    flags = dict(init=probe_run, eval_only=True, data=images_path, device="cpu")

    evaluation = call_main("finetune.py", **flags)

    assert read_result(evaluation)["val_loss"] == read_result(probe_run)["val_loss"]


def test_eval_only_infers_architecture_and_matches_classes_by_name(images_path, tmp_path):
    vit = train("train_vit.py", tmp_path / "vit", data=images_path, steps=40, heads=2, norm="post")
    with np.load(images_path) as arrays:
        images = arrays["val_images"]
        labels = arrays["val_labels"]
    for index, (image, label) in enumerate(zip(images, labels, strict=True)):
        subset_name = "low" if label < 5 else "high"
        class_directory = tmp_path / subset_name / "test" / str(label)
        class_directory.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(class_directory / f"{index}.png")

    total_loss = 0
    for data in ("low", "high/test"):
        output_directory = tmp_path / "evaluations" / data
        call_main(
            "finetune.py", init=vit, eval_only=True, data=data, out=output_directory, device="cpu"
        )
        result = read_result(output_directory)
        total_loss += result["val_loss"] * result["examples"]
        assert not (output_directory / "checkpoint.pt").exists()

    assert total_loss / 101 == pytest.approx(read_result(vit)["val_loss"], rel=1e-5)


def test_eval_only_rejects_another_pooling(images_path, vit_run):
    flags = dict(init=vit_run, eval_only=True, data=images_path, device="cpu")

    message = get_user_error(call_main, "finetune.py", **flags, pool="class")

    assert "--pool class" in message
    call_main("finetune.py", **flags, pool="mean")


def test_eval_only_rejects_classes_that_model_lacks():
    flags = dict(init="included:image-classifier", eval_only=True, device="cpu")

    message = get_user_error(call_main, "finetune.py", **flags)  # on the 10 classes of the default

    assert "fashion-mnist.npz" in message
    call_main("finetune.py", **flags, data="embedded-2")


def test_eval_only_rejects_model_without_classifier(images_path, mae_run):
    flags = dict(init=mae_run, eval_only=True, data=images_path)

    message = get_user_error(call_main, "finetune.py", **flags)

    assert str(mae_run) in message
    assert "--probe" in message
