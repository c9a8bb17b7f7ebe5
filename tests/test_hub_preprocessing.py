"""A pretrained model's image preprocessing: from its own files, or else from --pixels."""

import json
from pathlib import Path

import pytest
import torch
import transformers as hf
from support.commands import call_main, get_user_error
from support.datasets import PHOTO_PATH, make_image_names, write_images
from support.hub_models import (
    REAL_MAE,
    REAL_VIT,
    assert_preprocessing_matches,
    build_timm_vit,
    save_random_model,
)

SQUARE_SIZE = {"height": 32, "width": 32}


@pytest.mark.parametrize(
    ("kind", "processor_config"),
    [
        pytest.param("vit", {"size": 32, "image_mean": [0.1, 0.2, 0.3]}, id="channel-means"),
        pytest.param("vit", {"size": SQUARE_SIZE, "resample": 3}, id="bicubic"),
        pytest.param("vit", {"size": 32, "rescale_factor": 1 / 127.5}, id="rescale-factor"),
        pytest.param(
            "vit",
            {"size": 32, "do_rescale": False, "image_mean": 99.0, "image_std": 50.0},
            id="no-rescale",
        ),
        # The published CLIP files have plain integers.
        pytest.param("clip", {"size": 32, "crop_size": 32}, id="integer-sizes"),
        pytest.param(
            "clip", {"size": {"shortest_edge": 37}, "crop_size": SQUARE_SIZE}, id="center-crop"
        ),
    ],
)
def test_preprocessing_matches_transformers(kind, processor_config, tmp_path):
    save_random_model(kind)
    Path("model/preprocessor_config.json").write_text(json.dumps(processor_config))
    processor_class = hf.CLIPImageProcessor if kind == "clip" else hf.ViTImageProcessor
    processor = processor_class.from_pretrained("model")

    assert_preprocessing_matches("model", processor, tmp_path / "photos")


@pytest.mark.download
@pytest.mark.parametrize("name", [REAL_VIT, REAL_MAE])
def test_preprocessing_matches_transformers_on_real_models(name, tmp_path):
    processor = hf.AutoImageProcessor.from_pretrained(name)

    assert_preprocessing_matches(name, processor, tmp_path / "photos")


@pytest.mark.parametrize(
    ("script", "positional", "flags"),
    [
        ("finetune.py", [], {"init": "backbone.pth", "data": "data", "steps": 0, "heads": 2}),
        ("pretrain_mae.py", [], {"init": "model", "data": "data", "steps": 0}),
        ("analyze.py", ["figure1", "model"], {"data": "data"}),
        ("bamboo/commands/predict.py", ["classifier.pth", PHOTO_PATH], {"heads": 2}),
        ("bamboo/commands/slim.py", ["model"], {"out": "slim.pt"}),
        ("bamboo/commands/export.py", ["model"], {"out": "exported"}),
    ],
    ids=["finetune", "pretrain_mae", "analyze", "predict", "slim", "export"],
)
def test_command_requires_pixels_flag_if_model_lacks_statistics(script, positional, flags):
    timm_vit = build_timm_vit("token")
    torch.save(timm_vit.state_dict(), "backbone.pth")
    timm_vit.reset_classifier(num_classes=5)
    torch.save(timm_vit.state_dict(), "classifier.pth")
    save_random_model("mae")
    Path("model/preprocessor_config.json").unlink()
    write_images(Path("data"), make_image_names("a", "b", count=5))

    assert "--pixels" in get_user_error(call_main, script, *positional, **flags)
    call_main(script, *positional, **flags, pixels="imagenet")


def test_processor_config_takes_precedence(tmp_path):
    save_random_model("vit")
    settings = {"image_processor": {"size": 32, "image_mean": [0.1, 0.2, 0.3]}}
    Path("model/processor_config.json").write_text(json.dumps(settings))
    processor = hf.ViTImageProcessor.from_pretrained("model")

    assert_preprocessing_matches("model", processor, tmp_path / "photos")
