"""The paper's bounds on attention (Equations 2 to 4), which `analyze.py bound` checks."""

import numpy as np
import pytest
import torch
from numpy.linalg import norm
from support.commands import call_main
from support.figures import read_curves
from support.runs import randomize_parameters

import analyze
from bamboo.analysis.bound import compute_bounds
from model import Attention, Config


def compute_high_frequency_norm(matrix):
    return norm(np.fft.fft(matrix, axis=0)[1:])


def compute_reference_bounds(attention, x, head):
    """Return both sides of Equations 2 and 4 for one `head`, on the (T, D) input `x`."""
    X = x.double().numpy()
    T, D = X.shape
    d = D // attention.heads
    weight = attention.qkv.weight.double().numpy().T
    bias = attention.qkv.bias.double().numpy()
    affine = np.vstack([weight, bias])  # acts on the inputs with a 1 appended
    head_columns = np.arange(head * d, (head + 1) * d)
    W_Q = affine[:, head_columns]
    W_K = affine[:, D + head_columns]
    W_V = weight[:, 2 * D + head_columns]

    queries = X @ W_Q[:-1] + W_Q[-1]
    keys = X @ W_K[:-1] + W_K[-1]
    logits = queries @ keys.T / np.sqrt(d)
    A = np.exp(logits) / np.exp(logits).sum(axis=1, keepdims=True)
    alpha = np.abs(logits).max()
    gamma_squared = norm(X, axis=1).max() ** 2 + 1
    return {
        "ratio": compute_high_frequency_norm(A @ X @ W_V) / compute_high_frequency_norm(X),
        "tau": np.sqrt(T * np.exp(2 * alpha) / (np.exp(2 * alpha) + T - 1)) * norm(W_V, 2),
        "alpha": alpha,
        "alpha_limit": gamma_squared * norm(W_Q @ W_K.T, 2) / np.sqrt(d),
    }


@pytest.mark.parametrize("seed", range(6))
@torch.no_grad()
def test_bounds_of_one_head_match_numpy(seed):
    torch.manual_seed(seed)
    attention = Attention(Config(depth=1, width=12, heads=3))
    randomize_parameters(attention, 0.1 * seed)
    x = torch.randn(9, 12)
    expected = compute_reference_bounds(attention, x, head=1)

    bounds = compute_bounds(attention, x[None], None, analyze.center_tokens)

    actual = {name: bounds[name][0, 1].item() for name in expected}
    assert actual == pytest.approx(expected, rel=1e-3)


def test_bounds_hold_on_trained_model(images_path, vit_run):
    call_main("analyze.py", "bound", vit_run, data=images_path, out=".")

    curves = read_curves("bound.csv")
    for measure in ("largest_ratio_over_tau", "largest_alpha_over_limit"):
        curve = curves[str(vit_run), measure]
        assert len(curve) == 2
        assert all(0 < value <= 1 for value in curve)
