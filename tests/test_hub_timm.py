"""ViTs with timm's weight names: timm directories, and bare files such as the official MAE's."""

import argparse
from functools import partial

import pytest
import timm
import torch
from PIL import Image
from support.commands import get_user_error
from support.datasets import PHOTO_PATH
from support.hub_models import (
    REAL_TIMM_VIT,
    assert_tokens_close,
    build_timm_vit,
    load_pretrained_mae,
    update_json,
)
from support.runs import randomize_parameters
from torch import nn

import bamboo
from bamboo.pretrained import open_checkpoint

CLASS_NAMES = ["x", "y", "z"]


def build_official_mae_decoder():
    make_norm = partial(nn.LayerNorm, eps=1e-6)
    block = timm.models.vision_transformer.Block(32, 16, qkv_bias=True, norm_layer=make_norm)
    decoder = nn.Module()
    decoder.mask_token = nn.Parameter(torch.zeros(1, 1, 32))
    decoder.decoder_pos_embed = nn.Parameter(torch.zeros(1, 17, 32))
    decoder.decoder_embed = nn.Linear(128, 32)
    decoder.decoder_blocks = nn.Sequential(block)
    decoder.decoder_norm = make_norm(32)
    decoder.decoder_pred = nn.Linear(32, 192)
    return randomize_parameters(decoder)


def save_timm_directory(pool):
    model_args = {"img_size": 32, "patch_size": 8, "embed_dim": 24, "depth": 2, "global_pool": pool}
    model = timm.create_model("vit_tiny_patch16_224", num_classes=3, **model_args)
    randomize_parameters(model).eval()
    model.pretrained_cfg |= {"input_size": (3, 32, 32), "mean": (0.1, 0.2, 0.3), "crop_pct": 0.88}
    timm.models._hub.save_for_hf(
        model, "model", {"label_names": CLASS_NAMES}, model_args, safe_serialization=True
    )
    return model


@torch.no_grad()
def compute_timm_probabilities(model, image_path):
    transform = timm.data.create_transform(**timm.data.resolve_data_config(model=model))
    images = transform(Image.open(image_path))[None]
    return model(images)[0].softmax(dim=0)


@pytest.fixture
def bare_vit():
    """A classifier that is not an official MAE, so its head count and statistics are unknown."""
    model = timm.models.VisionTransformer(
        img_size=32, patch_size=8, num_classes=5, embed_dim=24, depth=1, num_heads=3
    )
    return randomize_parameters(model)


@torch.no_grad()
def test_official_finetuned_mae_logits_match_timm():
    reference = build_timm_vit("avg")
    torch.save({"model": reference.state_dict(), "args": argparse.Namespace(lr=1)}, "finetuned.pth")
    images = torch.randn(2, 3, 32, 32)

    actual = bamboo.load("finetuned.pth", "cpu").classifier(images)

    assert_tokens_close(actual, reference(images))


@torch.no_grad()
def test_official_mae_encoder_and_decoder_match_timm():
    encoder = build_timm_vit("token")
    decoder = build_official_mae_decoder()
    torch.save({"model": encoder.state_dict() | decoder.state_dict()}, "mae.pth")
    images = torch.randn(2, 3, 32, 32)
    decoder_inputs = torch.randn(2, 17, 32)

    mae = load_pretrained_mae("mae.pth")
    features = mae.encoder_norm(mae.encoder(images))
    predictions = mae.head(mae.decoder_norm(mae.decoder(decoder_inputs)))

    assert_tokens_close(features, encoder.forward_features(images))
    decoder_outputs = decoder.decoder_norm(decoder.decoder_blocks(decoder_inputs))
    assert_tokens_close(predictions, decoder.decoder_pred(decoder_outputs))


def test_official_mae_without_decoder_opens_but_cannot_continue_pretraining():
    torch.save({"model": build_timm_vit("token").state_dict()}, "encoder.pth")

    assert open_checkpoint("encoder.pth").decoder is None
    assert "--init encoder.pth" in get_user_error(load_pretrained_mae, "encoder.pth")


@pytest.mark.parametrize("pool", ["token", "avg"])
def test_timm_directory_predictions_match_timm(pool):
    reference = save_timm_directory(pool)

    actual = dict(bamboo.load("model").predict(PHOTO_PATH))

    probabilities = compute_timm_probabilities(reference, PHOTO_PATH)
    expected = dict(zip(CLASS_NAMES, probabilities.tolist(), strict=True))
    assert actual == pytest.approx(expected, abs=1e-3)


def test_unsupported_timm_architecture_error_names_any_model():
    save_timm_directory("token")
    update_json("model/config.json", architecture="vit_tiny_patch16_clip_224")

    assert "examples.any_model" in get_user_error(open_checkpoint, "model")


@pytest.mark.download
def test_real_timm_vit_predictions_match_timm():
    reference = timm.create_model(f"hf_hub:{REAL_TIMM_VIT}", pretrained=True).eval()
    image_path = PHOTO_PATH.with_stem("astronaut")

    actual = dict(bamboo.load(REAL_TIMM_VIT).predict(image_path, top=3))

    probabilities, class_indices = compute_timm_probabilities(reference, image_path).topk(3)
    labels = map(str, class_indices.tolist())
    expected = dict(zip(labels, probabilities.tolist(), strict=True))
    assert actual == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("is_nested", [False, True], ids=["state-dict", "nested-state-dict"])
@torch.no_grad()
def test_bare_weights_file_requires_heads_and_pixels(bare_vit, is_nested):
    state_dict = bare_vit.state_dict()
    torch.save({"model": state_dict} if is_nested else state_dict, "vit.pth")
    images = torch.randn(1, 3, 32, 32)

    message = get_user_error(bamboo.load, "vit.pth")
    model = bamboo.load("vit.pth", "cpu", pixels="0.4,0.3", heads=3)

    assert "--heads" in message
    assert "--pixels" in message
    torch.testing.assert_close(model.classifier(images), bare_vit(images))
    assert model.encoder.image.mean == (0.4, 0.4, 0.4)
    assert model.encoder.image.std == (0.3, 0.3, 0.3)


@pytest.mark.parametrize("pixels", ["127,127", "0.5,0", "0.5", "half", "nan,1"])
def test_invalid_pixel_statistics_are_rejected(bare_vit, pixels):
    torch.save(bare_vit.state_dict(), "vit.pth")

    message = get_user_error(bamboo.load, "vit.pth", pixels=pixels, heads=3)

    assert f"--pixels {pixels} " in message


@pytest.mark.parametrize("is_normalized", [True, False])
def test_official_mae_keeps_its_target_normalization(is_normalized):
    weights = build_timm_vit("token").state_dict() | build_official_mae_decoder().state_dict()
    torch.save(
        {"model": weights, "args": argparse.Namespace(norm_pix_loss=is_normalized)}, "mae.pth"
    )

    assert open_checkpoint("mae.pth").objective.normalize_targets == is_normalized


def test_dino_training_checkpoint_gives_its_teacher():
    contents = {}
    for role, prefix in [("student", "module.backbone."), ("teacher", "backbone.")]:
        vit = build_timm_vit("token")
        contents[role] = vit.state_dict(prefix=prefix) | {"head.mlp.0.weight": torch.ones(2, 2)}
    torch.save(contents, "dino.pth")

    checkpoint = open_checkpoint("dino.pth", pixels="imagenet", heads=2)

    assert checkpoint.weights["encoder.class_token"].equal(vit.cls_token)
