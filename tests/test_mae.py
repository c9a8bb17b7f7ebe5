"""The MAE of pretrain_mae.py, against transformers' ViTMAEForPreTraining."""

from unittest.mock import patch

import pytest
import torch
from support.runs import randomize_parameters
from transformers import ViTMAEConfig, ViTMAEForPreTraining

from bamboo.analysis.reconstructions import unpatchify
from model import Config, ImageConfig, ImageEncoder
from pretrain_mae import MAE, reconstruct_patches

# With this noise, the first 4 of the 16 patches are visible: the top 4 rows of pixels.
ASCENDING_NOISE = torch.arange(16.0)[None]
# Substrings of our names and of transformers' names, replaced in this order
NAME_REPLACEMENTS = [
    ("encoder.transformer.blocks", "vit.layers"),
    ("decoder.blocks", "decoder.decoder_layers"),
    ("encoder.embed", "vit.embeddings.patch_embeddings.projection"),
    ("encoder.class_token", "vit.embeddings.cls_token"),
    ("encoder.positions", "vit.embeddings.position_embeddings"),
    ("encoder_norm", "vit.layernorm"),
    ("decoder_norm", "decoder.decoder_norm"),
    ("decoder_embed", "decoder.decoder_embed"),
    ("mask_token", "decoder.mask_token"),
    ("positions", "decoder.decoder_pos_embed"),
    ("head", "decoder.decoder_pred"),
    ("norm1", "layernorm_before"),
    ("norm2", "layernorm_after"),
    ("attention.out", "attention.o_proj"),
    ("mlp.up", "mlp.fc1"),
    ("mlp.out", "mlp.fc2"),
]

parametrize_normalize_targets = pytest.mark.parametrize(
    "normalize_targets", [True, False], ids=["normalized", "raw"]
)


def build_random_mae(normalize_targets=True):
    image_config = ImageConfig(size=16, patch=4, mean=(0.5,) * 3, std=(0.5,) * 3)
    encoder = ImageEncoder(Config(depth=3, width=16, heads=2), image_config)
    decoder_config = Config(depth=2, width=24, heads=3)
    mae = MAE(encoder, decoder_config, mask_ratio=0.75, normalize_targets=normalize_targets)
    return randomize_parameters(mae)


def build_transformers_mae(normalize_targets):
    config = ViTMAEConfig(
        image_size=16,
        patch_size=4,
        hidden_size=16,
        intermediate_size=64,
        num_hidden_layers=3,
        num_attention_heads=2,
        decoder_hidden_size=24,
        decoder_intermediate_size=96,
        decoder_num_hidden_layers=2,
        decoder_num_attention_heads=3,
        layer_norm_eps=1e-6,
        norm_pix_loss=normalize_targets,
    )
    return ViTMAEForPreTraining(config)


def convert_to_transformers(tensors):
    """Return our MAE's weights or gradients with the names and shapes of transformers."""
    converted = {}
    for name, tensor in tensors.items():
        if name.endswith("positions"):
            tensor = tensor[None]
        if name == "encoder.embed.weight":
            tensor = tensor.view(-1, 4, 4, 3).permute(0, 3, 1, 2)
        for old, new in NAME_REPLACEMENTS:
            name = name.replace(old, new)
        if "qkv" not in name:
            converted[name] = tensor
            continue
        for projection, chunk in zip(["q_proj", "k_proj", "v_proj"], tensor.chunk(3), strict=True):
            converted[name.replace("qkv", projection)] = chunk
    return converted


def get_gradients(model):
    gradients = {}
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            gradients[name] = parameter.grad
    return gradients


@parametrize_normalize_targets
def test_loss_and_gradients_match_transformers(normalize_targets):
    mae = build_random_mae(normalize_targets)
    reference = build_transformers_mae(normalize_targets)
    reference.load_state_dict(convert_to_transformers(mae.state_dict()))
    images = torch.randn(5, 3, 16, 16)
    noise = torch.rand(5, 16)

    actual_loss = mae(images, noise).mean()
    expected_loss = reference(images, noise=noise).loss
    actual_loss.backward()
    expected_loss.backward()

    torch.testing.assert_close(actual_loss, expected_loss)
    actual_gradients = convert_to_transformers(get_gradients(mae))
    torch.testing.assert_close(actual_gradients, get_gradients(reference), atol=1e-5, rtol=1e-4)


def test_prediction_does_not_depend_on_masked_pixels():
    mae = build_random_mae()
    visible_indices, masked_indices = mae.split_patches(ASCENDING_NOISE)
    images = torch.randn(1, 3, 16, 16)
    edited_images = images.clone()
    edited_images[:, :, 4:] = torch.randn(1, 3, 12, 16)

    actual = mae.predict_patches(edited_images, visible_indices, masked_indices)

    assert actual.equal(mae.predict_patches(images, visible_indices, masked_indices))


@parametrize_normalize_targets
def test_perfect_prediction_reconstructs_original_image(normalize_targets):
    mae = build_random_mae(normalize_targets)
    images = torch.randn(1, 3, 16, 16)
    target_patches = []
    for top in (4, 8, 12):
        for left in (0, 4, 8, 12):
            pixels = images[0, :, top : top + 4, left : left + 4]
            target_patches.append(pixels.permute(1, 2, 0).flatten())
    target = torch.stack(target_patches)[None]
    if normalize_targets:
        target = (target - target.mean(dim=2, keepdim=True)) / target.std(dim=2, keepdim=True)

    with patch.object(mae, "predict_patches", return_value=target):
        masked_patches, reconstructed_patches = reconstruct_patches(mae, images, ASCENDING_NOISE)

    torch.testing.assert_close(unpatchify(reconstructed_patches, patch_size=4), images)
    masked_images = unpatchify(masked_patches, patch_size=4)
    assert masked_images[:, :, :4].equal(images[:, :, :4])
    assert not masked_images[:, :, 4:].any()


def test_constant_image_has_finite_float32_loss_under_autocast():
    mae = build_random_mae()

    with torch.autocast("cpu"):
        losses = mae(torch.zeros(2, 3, 16, 16), torch.rand(2, 16))

    assert losses.dtype == torch.float32
    assert losses.isfinite().all()
