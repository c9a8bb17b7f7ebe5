"""The benchmark is fair: its peers learn, match Bamboo's models in size, and avoid slow paths."""

import math

import pytest
import torch
from speed.losses import RunResult, estimate_run_to_loss
from speed.peers import Peer, set_muon_precision
from speed.stages import STAGES, Variant
from support.commands import TINY_FLAGS, build_argv


@pytest.mark.parametrize(
    ("stage_name", "library"),
    [("mae", "transformers"), ("vit", "timm"), ("vit", "transformers"), ("bert", "transformers")],
)
def test_peer_training_reduces_validation_loss(images_path, corpus_path, stage_name, library):
    flags = TINY_FLAGS | {"width": 64, "steps": 60, "optimizer": "adamw", "lr": 3e-3}
    if stage_name == "bert":
        flags |= {"data": corpus_path, "vocabulary": 500}
    else:
        flags |= {"data": images_path}
    stage = STAGES[stage_name](build_argv(**flags))
    peer = Peer(stage, Variant(library))  # asserts that the parameter counts match
    initial_loss = peer.compute_validation_loss()

    peer.train()

    assert peer.compute_validation_loss() < 0.95 * initial_loss


@pytest.mark.parametrize("use_bf16", [True, False], ids=["bf16", "fp32"])
def test_torch_muon_rounds_to_bf16_only_if_requested(use_bf16):
    weight = torch.zeros(8, 8)
    weight.grad = torch.randn(8, 8)

    with set_muon_precision(use_bf16):
        torch.optim.Muon([weight], lr=1.0).step()

    is_rounded = torch.equal(weight, weight.bfloat16().float())
    assert is_rounded == use_bf16


def simulate_run(steps):
    """The loss is linear in log(steps), so that the interpolation is exact."""
    return RunResult(loss=10 - math.log(steps), steps=steps, seconds=steps / 2)


@pytest.mark.parametrize("steps", [30, 100, 170, 900])
def test_estimate_recovers_cost_of_target_loss(steps):
    expected = simulate_run(steps)

    actual = estimate_run_to_loss(expected.loss, simulate_run, initial_steps=100)

    assert actual.steps == pytest.approx(expected.steps)
    assert actual.seconds == pytest.approx(expected.seconds)


def test_estimate_is_infinite_for_unreachable_loss():
    actual = estimate_run_to_loss(-9, simulate_run, initial_steps=100)

    assert actual.steps == math.inf
    assert actual.seconds == math.inf
