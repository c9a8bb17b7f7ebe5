"""The FLOP count and the micro-batch estimate, against closed-form values."""

import pytest
import torch

from bamboo.blocks.registry import DECODER_BLOCKS, list_block_names
from bamboo.train.profiling import count_flops, estimate_micro_batch_size
from model import Classifier, Config, ImageConfig, ImageEncoder, Transformer
from pretrain_mae import MAE

PATCH_VALUES = 4 * 4 * 3
# Products with a width x width matrix in the first two blocks. A standard block has 12.
MATRIX_PRODUCT_COUNTS = {
    "standard": 24,
    "parallel": 24,
    "value-skipinit": 24,
    "sas": 21,
    "sas-p": 21,
    "sas-p-nonorm": 21,
    "crate": 8,
    "crate-decoder": 6,
}


def build_encoder(image_size):
    image_config = ImageConfig(image_size, patch=4, mean=(0.5,) * 3, std=(0.5,) * 3)
    return ImageEncoder(Config(depth=3, width=16, heads=2), image_config)


def count_block_multiply_adds(token_count, width):
    return token_count * (12 * width**2 + 2 * token_count * width)


def test_classifier_flops_match_closed_form():
    classifier = Classifier(build_encoder(image_size=12), class_count=5)
    patch_embedding = 9 * PATCH_VALUES * 16
    blocks = 3 * count_block_multiply_adds(token_count=1 + 9, width=16)
    head = 16 * 5

    actual = count_flops(classifier, torch.zeros(1, 3, 12, 12))

    assert actual == 2 * (patch_embedding + blocks + head)


def test_mae_flops_match_closed_form():
    decoder_config = Config(depth=2, width=24, heads=3)
    mae = MAE(build_encoder(image_size=16), decoder_config, mask_ratio=0.75, normalize_targets=True)
    # 4 of the 16 patches are visible.
    patch_embedding = 4 * PATCH_VALUES * 16
    encoder = 3 * count_block_multiply_adds(token_count=1 + 4, width=16)
    decoder_embedding = (1 + 4) * 16 * 24
    decoder = 2 * count_block_multiply_adds(token_count=1 + 16, width=24)
    head = 12 * 24 * PATCH_VALUES

    actual = count_flops(mae, torch.randn(1, 3, 16, 16), torch.rand(1, 16))

    assert actual == 2 * (patch_embedding + encoder + decoder_embedding + decoder + head)


@pytest.mark.parametrize("block", [*list_block_names(), *DECODER_BLOCKS])
def test_block_flops_match_closed_form(block):
    token_count = 7
    width = 12
    transformer = Transformer(Config(depth=2, width=width, heads=3, block=block))
    projections = MATRIX_PRODUCT_COUNTS[block] * token_count * width**2
    attention = 2 * 2 * token_count**2 * width  # Q K^T and A V, in each of the two blocks

    actual = count_flops(transformer, torch.zeros(1, token_count, width))

    assert actual == 2 * (projections + attention)


@pytest.mark.parametrize("is_training", [True, False], ids=["train", "eval"])
@pytest.mark.parametrize("profile", [count_flops, estimate_micro_batch_size])
def test_profiling_preserves_train_or_eval_mode(profile, is_training):
    classifier = Classifier(build_encoder(image_size=12), class_count=5).train(is_training)

    profile(classifier, torch.zeros(1, 3, 12, 12))

    assert {module.training for module in classifier.modules()} == {is_training}


@pytest.mark.parametrize("requires_grad", [True, False], ids=["trainable", "frozen"])
def test_micro_batch_size_fills_cpu_activation_budget(requires_grad):
    transformer = Transformer(Config(depth=8, width=384, heads=6)).requires_grad_(requires_grad)
    example = torch.randn(1, 197, 384)
    # A block saves 16 values for each of its input: 2 x 4 in the MLP, and 8 around attention.
    bytes_per_example = 8 * 16 * example.nbytes

    micro_batch_size = estimate_micro_batch_size(transformer, example)

    micro_batch_bytes = micro_batch_size * bytes_per_example
    assert micro_batch_bytes <= 2**31 < 2 * micro_batch_bytes
