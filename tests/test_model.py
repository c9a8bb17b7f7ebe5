"""model.py, against published parameter counts and torch's own transformer."""

import math

import pytest
import torch
from support.runs import count_parameters, randomize_parameters
from torch import nn

from model import (
    Classifier,
    Config,
    DropPath,
    ImageConfig,
    ImageEncoder,
    Transformer,
    attend,
    build_sincos_positions,
    get_default_head_count,
)


@pytest.mark.parametrize(
    ("depth", "width", "expected"),
    [
        pytest.param(12, 768, 86_567_656, id="vit-base"),
        pytest.param(48, 384, 85_931_368, id="bamboo-base"),
        pytest.param(24, 1024, 304_326_632, id="vit-large"),
        pytest.param(48, 768, 341_731_048, id="bamboo-large"),
    ],
)
def test_parameter_count_matches_published_model(depth, width, expected):
    config = Config(depth, width, get_default_head_count(width))
    image_config = ImageConfig(size=224, patch=16, mean=(0.5,) * 3, std=(0.5,) * 3)

    with torch.device("meta"):
        classifier = Classifier(ImageEncoder(config, image_config), class_count=1000)

    assert count_parameters(classifier) == expected


def test_default_head_count_matches_table_1():
    expected = {256: 4, 384: 6, 512: 8, 640: 10, 768: 12, 896: 14, 1024: 16}

    assert {width: get_default_head_count(width) for width in expected} == expected


def test_default_head_count_divides_width_and_is_at_least_4():
    for width in range(4, 2000, 4):
        head_count = get_default_head_count(width)

        assert width % head_count == 0
        assert head_count >= 4


def convert_to_torch_layer(block, config):
    """Return an nn.TransformerEncoderLayer that shares the parameters of `block`."""
    layer = nn.TransformerEncoderLayer(
        d_model=config.width,
        nhead=config.heads,
        dim_feedforward=4 * config.width,
        dropout=0.0,
        activation="gelu",
        layer_norm_eps=config.eps,
        batch_first=True,
        norm_first=config.norm == "pre",
    )
    layer.self_attn.in_proj_weight = block.attention.qkv.weight
    layer.self_attn.in_proj_bias = block.attention.qkv.bias
    layer.self_attn.out_proj = block.attention.out
    layer.linear1 = block.mlp.up
    layer.linear2 = block.mlp.out
    layer.norm1 = block.norm1
    layer.norm2 = block.norm2
    return layer


@pytest.mark.parametrize("norm", ["pre", "post"])
@pytest.mark.parametrize("causal", [False, True], ids=["bidirectional", "causal"])
@pytest.mark.parametrize("is_padded", [False, True], ids=["unpadded", "padded"])
def test_transformer_matches_torch_encoder_layers(norm, causal, is_padded):
    config = Config(depth=3, width=16, heads=4, norm=norm, causal=causal)
    transformer = randomize_parameters(Transformer(config))
    x = torch.randn(2, 7, 16)
    mask = None
    torch_masks = {}  # these are True where attention is not allowed
    if causal:
        torch_masks["src_mask"] = torch.ones(7, 7).triu(1).bool()
    if is_padded:
        is_token = torch.tensor([[1, 1, 0, 1, 1, 0, 0], [1] * 7]).bool()
        mask = is_token[:, None, None]
        torch_masks["src_key_padding_mask"] = ~is_token

    actual = transformer(x, mask)

    expected = x
    for block in transformer.blocks:
        expected = convert_to_torch_layer(block, config)(expected, **torch_masks)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


def test_padding_does_not_affect_other_tokens_and_empty_sequence_is_finite():
    transformer = randomize_parameters(Transformer(Config(depth=2, width=16, heads=2)))
    x = torch.randn(2, 9, 16)
    lengths = torch.tensor([4, 0])
    mask = torch.arange(9) < lengths.view(2, 1, 1, 1)

    output = transformer(x, mask)

    torch.testing.assert_close(output[:1, :4], transformer(x[:1, :4]))
    assert output.isfinite().all()


@pytest.mark.parametrize(("layer", "drop_prob"), list(enumerate([0, 0.1, 0.2, 0.3, 0.4])))
def test_drop_path_drops_whole_examples_at_rate_of_its_layer_and_keeps_mean(layer, drop_prob):
    drop_path = DropPath(Config(depth=5, width=8, heads=2, drop_path=0.4), layer)

    output = drop_path(torch.ones(20_000, 3, 2))

    assert (output == output[:, :1, :1]).all()
    assert (output == 0).float().mean() == pytest.approx(drop_prob, abs=0.015)
    assert output.mean() == pytest.approx(1, abs=0.02)


def test_drop_path_is_identity_in_eval_mode():
    drop_path = DropPath(Config(depth=5, width=8, heads=2, drop_path=0.4), layer=4).eval()
    x = torch.randn(100, 3, 2)

    assert drop_path(x).equal(x)


def test_sincos_positions_encode_column_before_row():
    row = 1
    column = 3
    expected = []
    for coordinate in (column, row):
        expected += [math.sin(coordinate), math.sin(0.01 * coordinate)]
        expected += [math.cos(coordinate), math.cos(0.01 * coordinate)]

    positions = build_sincos_positions(grid=4, width=8)

    assert positions[1 + 4 * row + column].tolist() == pytest.approx(expected, abs=1e-6)
    assert not positions[0].any()  # the class token's


@pytest.mark.parametrize(
    "mask_shape",
    [None, (3, 1, 1, 9), (3, 1, 9, 9), (9, 9)],
    ids=["no-mask", "padding-mask", "per-example-mask", "shared-mask"],
)
def test_explicit_bf16_attention_matches_fused_kernel(mask_shape):
    mask = None
    if mask_shape is not None:
        mask = torch.rand(mask_shape) < 0.6
        mask[..., 0] = True
    qkv = torch.randn(3, 3, 9, 16).bfloat16()
    output_gradient = torch.randn(3, 9, 16)

    def compute_output_and_gradient(dtype):
        inputs = qkv.to(dtype, copy=True).requires_grad_()
        output = attend(*inputs, heads=2, mask=mask).float()
        (gradient,) = torch.autograd.grad(output, inputs, output_gradient)
        return output, gradient.float()

    actual = compute_output_and_gradient(torch.bfloat16)
    expected = compute_output_and_gradient(torch.float32)

    torch.testing.assert_close(actual, expected, atol=0.05, rtol=0.02)


def test_explicit_bf16_attention_is_finite_when_every_key_is_masked():
    qkv = torch.randn(3, 3, 9, 16).bfloat16()

    output = attend(*qkv, heads=2, mask=torch.zeros(9, 9, dtype=torch.bool))

    assert output.isfinite().all()


def test_mean_pooling_excludes_class_token():
    image_config = ImageConfig(size=12, patch=4, mean=(0.5,) * 3, std=(0.5,) * 3)
    encoder = ImageEncoder(Config(depth=1, width=16, heads=2), image_config)
    classifier = randomize_parameters(Classifier(encoder, class_count=5))
    images = torch.randn(2, 3, 12, 12)

    actual = classifier(images)

    patch_tokens = encoder(images)[:, -9:]
    expected = classifier.head(classifier.norm(patch_tokens.sum(dim=1) / 9))
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize("depth", [4, 48])
def test_compiled_blocks_share_one_graph(depth):
    graphs = []

    def record_graph(graph, example_inputs):
        graphs.append(graph)
        return graph

    torch.compiler.reset()
    transformer = Transformer(Config(depth, width=8, heads=2, drop_path=0.2))
    for block in transformer.blocks:
        block.compile(backend=record_graph, fullgraph=True)

    transformer(torch.randn(2, 5, 8, requires_grad=True)).sum().backward()

    assert len(graphs) == 1
