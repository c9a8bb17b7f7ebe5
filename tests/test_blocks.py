"""The blocks of bamboo/blocks/, against their equations with explicit matrices.

Each reference function takes the (T, D) hidden states `x` of one example, and a (T, T) `mask` that
is True where a query may attend to a key.
"""

import math

import pytest
import torch
import torch.nn.functional as F
from support.commands import build_argv
from support.runs import count_parameters, randomize_parameters

import pretrain_bert
from bamboo.analysis.crate import compute_compression, compute_sparsity
from bamboo.blocks.crate import MSSA
from bamboo.blocks.registry import DECODER_BLOCKS, ENCODER_BLOCKS
from bamboo.blocks.simplified import ShapedAttention
from model import Classifier, Config, ImageConfig, ImageEncoder, Transformer

T = 7  # sequence length
D = 12  # hidden size
H = 3  # attention heads
HEAD_SIZE = D // H
TOKEN_IDENTITY = torch.eye(T, dtype=torch.float64)

parametrize_causal = pytest.mark.parametrize(
    "causal", [False, True], ids=["bidirectional", "causal"]
)
parametrize_mask_kind = pytest.mark.parametrize("mask_kind", ["none", "padding", "random"])


def apply_norm(x, layer):
    mean = x.mean(dim=1, keepdim=True)
    variance = x.var(dim=1, correction=0, keepdim=True)
    return (x - mean) / (variance + layer.eps).sqrt() * layer.weight + layer.bias


def apply_linear(x, layer):
    return x @ layer.weight.T + layer.bias


def apply_mlp(x, mlp):
    return apply_linear(F.gelu(apply_linear(x, mlp.up)), mlp.out)


def apply_attention(q, k, v, mask, shape_matrix=lambda head, A: A):
    """Multiply each head's columns of `v` by `shape_matrix` of its attention matrix A."""
    head_outputs = []
    for head in range(H):
        columns = slice(head * HEAD_SIZE, (head + 1) * HEAD_SIZE)
        scores = q[:, columns] @ k[:, columns].T / math.sqrt(HEAD_SIZE)
        weights = scores.exp() * mask
        A = weights / weights.sum(dim=1, keepdim=True)
        head_outputs.append(shape_matrix(head, A) @ v[:, columns])
    return torch.cat(head_outputs, dim=1)


def apply_shaped_attention(x, attention, mask, layer):
    C = mask.double() / mask.sum(dim=1, keepdim=True)

    def shape_matrix(head, A):
        identity_term = attention.alpha[head] * TOKEN_IDENTITY
        return identity_term + attention.beta[head] * A - attention.gamma[head] * C

    W_V = torch.eye(D, dtype=torch.float64)
    if layer == 0:
        W_V = attention.value.alpha * W_V + attention.value.beta * attention.value.change
    q = x @ attention.query.T + attention.query_bias
    k = apply_linear(x, attention.key)
    return apply_attention(q, k, x @ W_V, mask, shape_matrix)


def apply_skipinit_attention(x, attention, mask):
    def shape_matrix(head, A):
        return attention.alpha[head] * TOKEN_IDENTITY + attention.beta[head] * A

    q = apply_linear(x, attention.query)
    k = apply_linear(x, attention.key)
    return apply_attention(q, k, x @ attention.value, mask, shape_matrix) @ attention.projection


def apply_mssa(x, attention, mask):
    W = x @ attention.subspaces.weight.T
    return apply_linear(apply_attention(W, W, W, mask), attention.out)


def apply_parallel_block(x, block, mask, layer):
    normalized = apply_norm(x, block.norm)
    q, k, v = apply_linear(normalized, block.attention.qkv).chunk(3, dim=1)
    attention_output = apply_linear(apply_attention(q, k, v, mask), block.attention.out)
    return x + attention_output + apply_mlp(normalized, block.mlp)


def apply_value_skipinit_block(x, block, mask, layer):
    normalized = apply_norm(x, block.norm1)
    y = block.attention_gain * apply_skipinit_attention(normalized, block.attention, mask)
    return y + block.mlp_gain * apply_mlp(apply_norm(y, block.norm2), block.mlp)


def apply_sas_block(x, block, mask, layer):
    normalized = apply_norm(x, block.norm1)
    y = block.attention_gain * apply_shaped_attention(normalized, block.attention, mask, layer)
    return y + block.mlp_gain * apply_mlp(apply_norm(y, block.norm2), block.mlp)


def apply_sas_p_nonorm_block(x, block, mask, layer):
    attention_output = apply_shaped_attention(x, block.attention, mask, layer)
    return block.attention_gain * attention_output + block.mlp_gain * apply_mlp(x, block.mlp)


def apply_sas_p_block(x, block, mask, layer):
    return apply_sas_p_nonorm_block(apply_norm(x, block.norm), block, mask, layer)


def apply_crate_block(x, block, mask, layer):
    step_size = 0.1
    sparsity = 0.1
    y = x + apply_mssa(apply_norm(x, block.norm1), block.attention, mask)
    Z = apply_norm(y, block.norm2).T  # the paper has tokens as columns
    negative_gradient = block.dictionary.T @ (Z - block.dictionary @ Z)
    return (Z + step_size * negative_gradient - step_size * sparsity).relu().T


def apply_crate_decoder_block(x, block, mask, layer):
    y = apply_norm(x, block.norm1) @ block.dictionary.T
    return y - apply_mssa(apply_norm(y, block.norm2), block.attention, mask)


REFERENCE_BLOCKS = {
    "parallel": apply_parallel_block,
    "value-skipinit": apply_value_skipinit_block,
    "sas": apply_sas_block,
    "sas-p": apply_sas_p_block,
    "sas-p-nonorm": apply_sas_p_nonorm_block,
    "crate": apply_crate_block,
    "crate-decoder": apply_crate_decoder_block,
}


def make_mask(mask_kind):
    """Return the `mask` argument of a Transformer, for a batch of two examples."""
    if mask_kind == "padding":
        return torch.tensor([[1, 1, 0, 1, 1, 0, 0], [1] * T]).bool().view(2, 1, 1, T)
    if mask_kind == "random":
        return (torch.rand(2, 1, T, T) < 0.5) | torch.eye(T).bool()
    return None


def expand_mask(mask, causal):
    """Return the (2, T, T) masks that the reference functions take."""
    example_masks = torch.ones(2, T, T, dtype=torch.bool)
    if mask is not None:
        example_masks &= mask[:, 0]
    if causal:
        example_masks = example_masks.tril()
    return example_masks


def build_bert_transformer(**flags):
    """Return the transformer of a new BERT, after pretrain_bert.py's own initialization."""
    argv = build_argv(width=D, heads=H, length=8, shrink_branches=True, **flags)
    bert = pretrain_bert.build_bert(pretrain_bert.parse_settings(argv), vocabulary_size=50)
    return bert.encoder.transformer


@pytest.mark.parametrize("block_name", ENCODER_BLOCKS | DECODER_BLOCKS)
@parametrize_causal
@parametrize_mask_kind
def test_output_and_gradients_match_equation(block_name, causal, mask_kind):
    config = Config(depth=2, width=D, heads=H, block=block_name, causal=causal)
    transformer = randomize_parameters(Transformer(config)).double()
    x = torch.randn(2, T, D).double().requires_grad_()
    mask = make_mask(mask_kind)
    apply_block = REFERENCE_BLOCKS[block_name]
    example_outputs = []
    for hidden_states, example_mask in zip(x, expand_mask(mask, causal), strict=True):
        for layer, block in enumerate(transformer.blocks):
            hidden_states = apply_block(hidden_states, block, example_mask, layer)
        example_outputs.append(hidden_states)
    expected = torch.stack(example_outputs)

    actual = transformer(x, mask)

    torch.testing.assert_close(actual, expected, atol=1e-5, rtol=1e-5)
    inputs = [x, *transformer.parameters()]
    output_gradient = torch.randn_like(actual)
    actual_gradients = torch.autograd.grad(actual, inputs, output_gradient)
    expected_gradients = torch.autograd.grad(expected, inputs, output_gradient)
    torch.testing.assert_close(actual_gradients, expected_gradients, atol=1e-5, rtol=1e-5)


@parametrize_causal
@parametrize_mask_kind
def test_shaped_attention_is_identity_after_bert_initialization(causal, mask_kind):
    objective = "causal" if causal else "masked"
    transformer = build_bert_transformer(depth=2, block="sas", objective=objective)
    x = torch.randn(2, T, D)
    mask = transformer.build_attention_mask(x, make_mask(mask_kind))

    for block in transformer.blocks:
        torch.testing.assert_close(block.attention(x, mask), x)
        assert block.attention.key.weight.any()  # or the query would get no gradient


def test_skipinit_attention_is_orthogonal_after_bert_initialization():
    (block,) = build_bert_transformer(depth=1, block="value-skipinit").blocks
    x = torch.randn(1, T, D)

    y = block.attention(x, None)

    torch.testing.assert_close(y @ y.mT, x @ x.mT)


def test_shaped_attention_saves_no_attention_matrix_for_backward():
    attention = ShapedAttention(Config(depth=1, width=D, heads=H), layer=0)
    token_count = 50
    saved_shapes = []

    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved_shapes.append(x.shape), id):
        attention(torch.randn(1, token_count, D, requires_grad=True), None)

    assert saved_shapes
    assert all(shape.count(token_count) < 2 for shape in saved_shapes)


@pytest.mark.parametrize(
    ("depth", "width", "heads", "expected"),
    [
        pytest.param(12, 384, 6, 6_090_856, id="tiny"),
        pytest.param(12, 576, 12, 13_116_328, id="small"),
        pytest.param(12, 768, 12, 22_796_008, id="base"),
        pytest.param(24, 1024, 16, 77_641_192, id="large"),
    ],
)
def test_crate_parameter_count_matches_published_model(depth, width, heads, expected):
    config = Config(depth, width, heads, block="crate", patch_norm=True)
    image_config = ImageConfig(size=224, patch=16, mean=(0.5,) * 3, std=(0.5,) * 3)

    with torch.device("meta"):
        classifier = Classifier(ImageEncoder(config, image_config), class_count=1000, pool="class")

    assert count_parameters(classifier) == expected


def test_compression_matches_eigenvalue_form_of_coding_rate():
    attention = MSSA(Config(depth=1, width=D, heads=H))
    x = torch.randn(1, T, D)
    expected = 0
    for W in (x[0] @ attention.subspaces.weight.T).chunk(H, dim=1):
        W = W / W.norm(dim=1, keepdim=True)
        eigenvalues = torch.linalg.eigvalsh(W @ W.T)
        expected += (HEAD_SIZE / (T * 0.01) * eigenvalues).log1p().sum() / 2

    (actual,) = compute_compression(attention, x, None)["compression"]

    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=0)


def test_compression_of_identical_tokens_is_coding_rate_of_rank_1():
    attention = MSSA(Config(depth=1, width=D, heads=H))
    x = torch.randn(1, 1, D).expand(1, T, D)

    actual = compute_compression(attention, x, None)["compression"].item()

    assert actual == pytest.approx(H / 2 * math.log(1 + HEAD_SIZE / 0.01), rel=1e-4)


def test_sparsity_is_fraction_of_nonzero_entries():
    hidden_states = torch.tensor([[[0.0, 2.0], [0.0, 0.0]]])

    assert compute_sparsity(hidden_states)["sparsity"].item() == 0.25
