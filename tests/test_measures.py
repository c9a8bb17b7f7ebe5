"""The over-smoothing measures of analyze.py, against closed forms and NumPy."""

import math
from itertools import permutations

import numpy as np
import pytest
import torch
from numpy.linalg import norm

import analyze


def measure_example(hidden_states):
    """Return every measure of one example's (T, D) `hidden_states`, by name."""
    batch = hidden_states[None].float()
    return {measure.__name__: measure(batch).item() for measure in analyze.MEASURES}


def compute_reference_cosines(vectors):
    return [a @ b / norm(a) / norm(b) for a, b in permutations(vectors, 2)]


def test_measures_of_equal_tokens():
    hidden_states = torch.randn(16).expand(7, 16)
    expected = {
        "std": 0,
        "cosine": 1,
        "centered_cosine": 0,
        "centered_abs_cosine": 0,
        "hc_share": 0,
        "effective_rank": 1,
        "outlier_ratio": 1,
    }

    actual = measure_example(hidden_states)

    assert actual == pytest.approx(expected, abs=1e-6)


def test_measures_of_zero_tokens_are_finite():
    actual = measure_example(torch.zeros(7, 16))

    assert all(math.isfinite(value) for value in actual.values())


def test_measures_of_orthogonal_tokens():
    expected = {
        "std": math.sqrt(1 / 8),
        "cosine": 0,
        "centered_cosine": -1 / 7,
        "centered_abs_cosine": 1 / 7,
        "hc_share": math.sqrt(7 / 8),
        "effective_rank": 7,
        "outlier_ratio": 1,
    }

    actual = measure_example(torch.eye(8))

    assert actual == pytest.approx(expected, abs=1e-4)


def test_measures_of_collinear_tokens_with_outlier():
    scales = torch.tensor([1.0, 2, 2, 3, 40])
    hidden_states = scales[:, None] * torch.randn(16)
    expected = {"cosine": 1, "centered_abs_cosine": 1, "effective_rank": 1, "outlier_ratio": 20}

    values = measure_example(hidden_states)

    actual = {name: values[name] for name in expected}
    assert actual == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("seed", range(8))
def test_measures_of_random_tokens_match_numpy(seed):
    rng = np.random.default_rng(seed)
    T, D = rng.integers(3, 30, size=2)
    H = rng.normal(size=(T, D)) * rng.uniform(0.2, 5, size=(T, 1)) + rng.normal(size=D)
    C = H - H.mean(axis=0)
    spectrum = np.linalg.svd(C).S ** 2 / norm(C) ** 2
    entropy = -(spectrum * np.log(spectrum + 1e-300)).sum()
    high_frequencies = np.fft.fft(H, axis=0, norm="ortho")[1:]
    token_norms = norm(H, axis=1)
    expected = {
        "std": np.sqrt((C**2).sum(axis=0) / (T - 1)).mean(),
        "cosine": np.mean(compute_reference_cosines(H)),
        "centered_cosine": np.mean(compute_reference_cosines(C)),
        "centered_abs_cosine": np.abs(compute_reference_cosines(C)).mean(),
        "hc_share": norm(high_frequencies) / norm(H),
        "effective_rank": np.exp(entropy),
        "outlier_ratio": token_norms.max() / np.median(token_norms),
    }

    actual = measure_example(torch.tensor(H))

    assert actual == pytest.approx(expected, rel=1e-3, abs=1e-5)


def test_outliers_are_excluded_per_example():
    hidden_states = torch.randn(3, 20, 8) + 2
    outlier_indices = [[4], [], [0, 9]]
    for example, indices in enumerate(outlier_indices):
        hidden_states[example, indices] *= 50

    values = analyze.compute_measures(hidden_states)

    assert values["outliers"].tolist() == [1, 0, 2]
    for example, indices in enumerate(outlier_indices):
        inlier_indices = [index for index in range(20) if index not in indices]
        expected = measure_example(hidden_states[example, inlier_indices])
        actual = {}
        for name in expected:
            actual[name] = values[name + analyze.WITHOUT_OUTLIERS][example].item()
        assert actual == pytest.approx(expected, abs=1e-4)
