"""The SimCLR and DINO examples: their losses, their views and their training runs."""

import colorsys
import math
import random
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import torch
from support.commands import (
    TINY_FLAGS,
    call_main,
    get_user_error,
    interrupt_run,
    run_python,
    train,
)
from support.datasets import PHOTO_PATH, write_photos
from support.figures import read_curves
from support.runs import (
    assert_same_weights,
    read_adam_moments,
    read_checkpoint,
    read_log,
    read_result,
)

import bamboo
from bamboo.images.views import ViewConfig, jitter_color, sample_view
from examples import pretrain_contrastive, pretrain_dino

CONTRASTIVE_SCRIPT = "examples/pretrain_contrastive.py"
DINO_SCRIPT = "examples/pretrain_dino.py"
RESUME_FLAGS = {"drop_path": 0.3, "eval_every": 2}


@pytest.fixture(scope="module", params=[CONTRASTIVE_SCRIPT, DINO_SCRIPT], ids=["simclr", "dino"])
def script(request):
    return request.param


@pytest.fixture(scope="module")
def example_run(script, images_path, tmp_path_factory):
    return train(script, tmp_path_factory.mktemp("example"), data=images_path, **RESUME_FLAGS)


def compute_reference_info_nce(projections, image, view, temperature):
    """Return SimCLR's Equation 1, with the anchor `projections[image, view]`."""
    anchor = projections[image, view]

    def compute_score(other):
        return math.exp(torch.cosine_similarity(anchor, other, dim=0) / temperature)

    denominator = 0
    for other_image, other_view in np.ndindex(projections.shape[:2]):
        if (other_image, other_view) != (image, view):
            denominator += compute_score(projections[other_image, other_view])
    positive = projections[image, 1 - view]
    return -math.log(compute_score(positive) / denominator)


def compute_softmax(logits, temperature):
    exponentials = np.exp(logits.double().numpy() / temperature)
    return exponentials / exponentials.sum()


def compute_reference_dino_loss(student_logits, teacher_logits, center):
    """Return DINO's Equation 3 for one image, from (views, prototypes) logits."""
    cross_entropies = []
    for teacher_view, student_view in np.ndindex(len(teacher_logits), len(student_logits)):
        if teacher_view != student_view:
            target = compute_softmax(teacher_logits[teacher_view] - center, temperature=0.04)
            prediction = compute_softmax(student_logits[student_view], temperature=0.1)
            cross_entropies.append(-target @ np.log(prediction))
    return np.mean(cross_entropies)


def get_training_inputs(loss_spy):
    """Return the first argument of each call of a loss function, except those of evaluation."""
    inputs = [call.args[0] for call in loss_spy.call_args_list]
    return [tensor for tensor in inputs if tensor.requires_grad]


def make_random_image():
    return np.random.default_rng(0).integers(0, 256, (16, 16, 3), np.uint8)


def test_contrastive_loss_matches_simclr_equation_1():
    projections = torch.randn(5, 2, 7)  # images, views, outputs
    expected = []
    for image in range(5):
        losses = [compute_reference_info_nce(projections, image, view, 0.3) for view in (0, 1)]
        expected.append(np.mean(losses))

    actual = pretrain_contrastive.compute_contrastive_loss(projections, temperature=0.3)

    assert actual.tolist() == pytest.approx(expected, rel=1e-4)


def test_contrastive_validation_has_as_many_negatives_as_training(images_path, tmp_path):
    # At this temperature, each of the 2 B - 1 other views is equally probable.
    flags = {"data": images_path, "batch_size": 5, "temperature": 1e6}

    run = train(CONTRASTIVE_SCRIPT, tmp_path / "run", **flags)

    assert read_log(run)[0]["loss"] == pytest.approx(math.log(9))
    # The last of the 101 validation images is alone in its batch, so its loss is 0.
    assert read_result(run)["val_loss"] == pytest.approx(100 / 101 * math.log(9))


def test_contrastive_rejects_micro_batch_flag(tmp_path):
    message = get_user_error(train, CONTRASTIVE_SCRIPT, tmp_path, micro_batch=2)

    assert "--micro-batch" in message


def test_contrastive_batch_is_not_split_when_memory_is_low(
    images_path, tmp_path, monkeypatch, capsys
):
    monkeypatch.setattr("bamboo.train.profiling.CPU_ACTIVATION_BYTES", 1)
    compute_loss = pretrain_contrastive.compute_contrastive_loss

    with patch.object(pretrain_contrastive, "compute_contrastive_loss", wraps=compute_loss) as spy:
        train(CONTRASTIVE_SCRIPT, tmp_path / "run", data=images_path, steps=1, precision="fp32")

    batch_sizes = [len(projections) for projections in get_training_inputs(spy)]
    assert batch_sizes == [8]
    assert " 1 x 8 " in capsys.readouterr().out  # accumulation steps x micro-batch size


def test_dino_loss_matches_its_equation_3():
    student_logits = torch.rand(5, 3, 9)  # views, images, prototypes
    teacher_logits = torch.rand(2, 3, 9)
    center = torch.rand(9)
    expected = [
        compute_reference_dino_loss(student_logits[:, image], teacher_logits[:, image], center)
        for image in range(3)
    ]
    cfg = pretrain_dino.Settings()

    actual = pretrain_dino.compute_dino_loss(student_logits, teacher_logits, center, cfg)

    assert actual.tolist() == pytest.approx(expected, rel=1e-4)


def test_dino_step_updates_teacher_ema_and_center(images_path, tmp_path):
    flags = {"data": images_path, "teacher_momentum": 0.75}
    initial_run = train(DINO_SCRIPT, tmp_path / "initial", steps=0, **flags)
    initial_weights = read_checkpoint(initial_run)["model"]

    checkpoint = read_checkpoint(train(DINO_SCRIPT, tmp_path / "trained", steps=1, **flags))

    teacher = checkpoint["model"]
    student = checkpoint["student"]
    for name in ("encoder.embed.weight", "head.prototypes"):
        assert not student[name].equal(initial_weights[name])
        expected = 0.75 * initial_weights[name] + 0.25 * student[name]
        torch.testing.assert_close(teacher[name], expected)
    assert 0 < teacher["head.center"].abs().max() <= 0.1


def test_dino_gradient_accumulation_matches_full_batch(images_path, tmp_path, monkeypatch, capsys):
    flags = {"data": images_path, "steps": 1, "precision": "fp32"}
    full_batch_run = train(DINO_SCRIPT, tmp_path / "full", **flags)
    monkeypatch.setattr("bamboo.train.profiling.CPU_ACTIVATION_BYTES", 1)
    compute_loss = pretrain_dino.compute_dino_loss

    with patch.object(pretrain_dino, "compute_dino_loss", wraps=compute_loss) as spy:
        accumulated_run = train(DINO_SCRIPT, tmp_path / "accumulated", **flags)

    micro_batch_sizes = [logits.shape[1] for logits in get_training_inputs(spy)]
    assert micro_batch_sizes == [1] * 8
    assert " 8 x 1 " in capsys.readouterr().out  # accumulation steps x micro-batch size
    expected_loss = read_log(full_batch_run)[0]["loss"]
    assert read_log(accumulated_run)[0]["loss"] == pytest.approx(expected_loss, rel=1e-5)
    actual_center = read_checkpoint(accumulated_run)["model"]["head.center"]
    expected_center = read_checkpoint(full_batch_run)["model"]["head.center"]
    torch.testing.assert_close(actual_center, expected_center)


@pytest.mark.parametrize("block", ["standard", "crate"])
def test_encoder_has_same_initial_weights_as_vit(script, block, images_path, tmp_path):
    flags = {"data": images_path, "block": block, "steps": 0}
    expected = read_checkpoint(train("train_vit.py", tmp_path / "vit", **flags))["model"]

    actual = read_checkpoint(train(script, tmp_path / "example", **flags))["model"]

    encoder_names = [name for name in expected if name.startswith("encoder.")]
    assert len(encoder_names) > 10
    for name in encoder_names:
        assert actual[name].equal(expected[name]), name


def test_resume_matches_uninterrupted_run(script, example_run, images_path, tmp_path):
    flags = RESUME_FLAGS | {"data": images_path}
    interrupt_run(script, tmp_path / "resumed", 3, watch=True, **flags)

    resumed_run = train(script, tmp_path / "resumed", **flags)

    assert_same_weights(example_run, resumed_run)
    assert read_log(resumed_run) == read_log(example_run)


def test_run_evaluates_every_validation_image(example_run):
    assert read_result(example_run)["examples"] == 101


def test_linear_probe_keeps_final_norm(example_run, images_path, tmp_path):
    probe_run = train(
        "finetune.py", tmp_path / "probe", init=example_run, data=images_path, probe=True
    )

    actual = read_checkpoint(probe_run)["model"]["norm.weight"]
    expected = read_checkpoint(example_run)["model"]["norm.weight"]
    assert actual.equal(expected)


def test_run_can_be_analyzed(example_run, images_path):
    call_main("analyze.py", "figure1", example_run, data=images_path, out=".")

    assert len(read_curves("figure1.csv")[str(example_run), "cosine"]) == 2


def test_run_can_be_loaded(example_run):
    assert len(bamboo.load(example_run).layers(PHOTO_PATH)) == 2


def test_export_rejects_projection_head(example_run):
    message = get_user_error(call_main, "bamboo/commands/export.py", example_run, out="exported")

    assert str(example_run) in message
    assert "--probe" in message


def test_paper_recipe_trains_on_photos(script, tmp_path):
    photos_directory = write_photos(tmp_path / "photos", 10)
    flags = {"recipe": "paper", "image_size": 32, "patch": 8, "outputs": 8, "steps": 2, "lr": 1e-3}

    run = train(script, tmp_path / "run", data=photos_directory, **flags)

    assert math.isfinite(read_result(run)["val_loss"])
    assert read_checkpoint(run)["origin"] == "paper"


@pytest.mark.slow
def test_gradient_on_two_ranks_matches_one_process(script, images_path, tmp_path):
    flags = TINY_FLAGS | {
        "data": images_path,
        "steps": 1,  # AdamW's first moment is then a tenth of the gradient
        "batch_size": 7,  # so that the ranks' batches are unequal
        "optimizer": "adamw",
        "precision": "fp32",
    }
    single_run = train(script, tmp_path / "single", **flags)
    distributed_run = tmp_path / "distributed"

    run_python("-m", f"examples.{Path(script).stem}", ranks=2, **flags, out=distributed_run)

    expected_moments = read_adam_moments(single_run)
    actual_moments = read_adam_moments(distributed_run)
    torch.testing.assert_close(actual_moments, expected_moments, rtol=1e-3, atol=1e-5)
    assert max(moment.abs().max() for moment in expected_moments) > 1e-2
    expected_loss = read_log(single_run)[0]["loss"]
    assert read_log(distributed_run)[0]["loss"] == pytest.approx(expected_loss, rel=1e-5)


def test_view_without_augmentation_equals_image():
    pixels = make_random_image()

    view = sample_view(pixels, ViewConfig(size=16, area_range=(1, 1)), random.Random(0))

    assert np.array_equal(view, pixels)


def test_view_applies_grayscale_and_solarization():
    config = ViewConfig(size=8, area_range=(0.1, 0.3), grayscale_prob=1, solarize_prob=1)

    view = sample_view(make_random_image(), config, random.Random(0))

    assert view.shape == (8, 8, 3)
    assert view.max() < 128
    assert not np.ptp(view, axis=2).any()


def test_hue_jitter_preserves_saturation_and_value():
    red_pixel = np.array([[[200.0, 50, 50]]])

    jittered = jitter_color(red_pixel, brightness=0, contrast=0, saturation=0, hue=1 / 3)

    assert colorsys.rgb_to_hsv(*jittered[0, 0]) == pytest.approx((1 / 3, 0.75, 200))
