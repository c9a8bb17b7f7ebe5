"""Time to a validation loss, which measures the recipe and the code together."""

import math
from dataclasses import dataclass
from functools import cache

import numpy as np
from support.commands import build_argv
from support.runs import read_result

from speed.hardware import DEVICE
from speed.peers import Peer
from speed.stages import STAGES
from speed.steps import SCRIPTS, list_eager_variants
from speed.timing import call_main_silently

# The best that row `tune` found on CIFAR-10 and Wikipedia
PEER_LEARNING_RATES = {
    "mae": {"adamw": 4e-3, "muon": 1e-2},
    "vit": {"adamw": 2e-3, "muon": 5e-3},
    "bert": {"adamw": 1e-3, "muon": 1.25e-3},
}
# BERT's target is at least this far below the unigram loss, which token frequencies alone reach.
UNIGRAM_LOSS_MARGIN = 0.5
TUNING_SEED = 100
MAX_DOUBLING_COUNT = 4


@dataclass
class RunResult:
    loss: float  # on the validation split
    steps: float  # fractional if the result is interpolated
    seconds: float
    unigram_loss: float = math.inf  # only pretrain_bert.py has one

    def __str__(self):
        return f"{self.loss:.4f} in {self.steps} steps, {self.seconds:.1f} s"


@dataclass
class Speedup:
    """A peer's cost divided by Bamboo's, for the same validation loss."""

    time_ratio: float
    step_ratio: float


def get_data_source(cfg, stage_name):
    return cfg.corpus if stage_name == "bert" else cfg.images


def train_peer(stage_name, variant, **flags):
    stage = STAGES[stage_name](build_argv(**flags, device=DEVICE))
    peer = Peer(stage, variant)
    seconds = peer.train()
    return RunResult(loss=peer.compute_validation_loss(), steps=stage.cfg.steps, seconds=seconds)


def select_fastest_variant(stage_name, data):
    seconds_by_variant = {}
    for _ in range(2):  # the second round overwrites the first, which is a warmup
        for variant in list_eager_variants(stage_name):
            result = train_peer(stage_name, variant, data=data, steps=50, optimizer="adamw")
            seconds_by_variant[variant] = result.seconds
    return min(seconds_by_variant, key=seconds_by_variant.get)


def search_learning_rate(stage_name, variant, initial_lr, **flags):
    """Step by factors of 2 to a local minimum. Return the loss of each learning rate tried."""
    losses = {}
    best_lr = initial_lr
    while True:
        untried_lrs = [lr for lr in (best_lr / 2, best_lr, best_lr * 2) if lr not in losses]
        if not untried_lrs:
            return losses
        for lr in untried_lrs:
            losses[lr] = train_peer(stage_name, variant, **flags, lr=lr).loss
        best_lr = min(losses, key=losses.get)


def tune_peer_learning_rates(cfg, temporary_directory):
    """Tune with a separate seed, and validate on part of the training split."""
    for stage_name in cfg.stages:
        data = get_data_source(cfg, stage_name)
        variant = select_fastest_variant(stage_name, data)
        flags = {"data": data, "steps": cfg.steps, "tuning": True, "seed": TUNING_SEED}
        for optimizer, lr in PEER_LEARNING_RATES[stage_name].items():
            losses = search_learning_rate(stage_name, variant, lr, **flags, optimizer=optimizer)
            best_lr = min(losses, key=losses.get)
            summary = f"best learning rate {best_lr:g}; losses {sorted(losses.items())}"
            print(f"{stage_name}, {optimizer}: {summary}", flush=True)


def estimate_run_to_loss(target_loss, train, initial_steps):
    """Return the interpolated result of the run that reaches `target_loss`, or an infinite cost.

    `train(steps)` returns a RunResult. The steps double or halve until two runs bracket the
    target. Between them the loss is taken as linear in log(steps), which overestimates it.
    """
    steps = initial_steps
    for _ in range(MAX_DOUBLING_COUNT):
        if train(steps).loss > target_loss:
            steps *= 2
    while steps > 1 and train(steps // 2).loss <= target_loss:
        steps //= 2

    long_run = train(steps)
    short_run = train(steps // 2)
    if long_run.loss > target_loss:
        return RunResult(target_loss, steps=math.inf, seconds=math.inf)
    fraction = (short_run.loss - target_loss) / (short_run.loss - long_run.loss)
    return RunResult(
        target_loss,
        steps=short_run.steps * (long_run.steps / short_run.steps) ** fraction,
        seconds=short_run.seconds * (long_run.seconds / short_run.seconds) ** fraction,
    )


def train_bamboo(stage_name, data, seed, steps, output_directory):
    """Run the stage's script, with a complete learning-rate schedule over `steps`."""
    call_main_silently(
        SCRIPTS[stage_name],
        data=data,
        seed=seed,
        steps=steps,
        save_every=steps,
        eval_every=steps,
        device=DEVICE,
        out=output_directory,
    )
    metrics = read_result(output_directory)
    return RunResult(
        loss=metrics.get("mask_loss", metrics["val_loss"]),
        steps=steps,
        seconds=metrics["train_seconds"],
        unigram_loss=metrics.get("unigram_loss", math.inf),
    )


def measure_speedups(cfg, temporary_directory, stage_name, variant, seed):
    """Train a peer with each optimizer, and return Bamboo's Speedup over each."""
    data = get_data_source(cfg, stage_name)

    @cache
    def train_bamboo_once(steps):
        output_directory = temporary_directory / f"{stage_name}-{seed}-{steps}"
        result = train_bamboo(stage_name, data, seed, steps, output_directory)
        print(f"  seed {seed}, Bamboo: {result}", flush=True)
        return result

    speedups = {}
    for optimizer, lr in PEER_LEARNING_RATES[stage_name].items():
        peer_result = train_peer(
            stage_name, variant, data=data, steps=cfg.steps, optimizer=optimizer, lr=lr, seed=seed
        )
        print(f"  seed {seed}, {optimizer}: {peer_result}")

        initial_steps = peer_result.steps // 4
        unigram_loss = train_bamboo_once(initial_steps).unigram_loss
        target_loss = min(peer_result.loss, unigram_loss - UNIGRAM_LOSS_MARGIN)
        bamboo_result = estimate_run_to_loss(target_loss, train_bamboo_once, initial_steps)
        speedup = Speedup(
            time_ratio=peer_result.seconds / bamboo_result.seconds,
            step_ratio=peer_result.steps / bamboo_result.steps,
        )
        speedups[optimizer] = speedup

        # If the peer did not reach the target, the ratio is a lower bound.
        qualifier = "more than " if peer_result.loss > target_loss else ""
        print(f"    to {target_loss:.4f}: {qualifier}{speedup.time_ratio:.2f}x", flush=True)
    return speedups


def compute_geometric_mean(values):
    """Return a NumPy float, so that dividing by a mean of 0 (a missed target) does not raise."""
    return np.prod(values) ** (1 / len(values))


def benchmark_time_to_loss(cfg, temporary_directory):
    for stage_name in cfg.stages:
        data = get_data_source(cfg, stage_name)
        variant = select_fastest_variant(stage_name, data)
        data_name = data or "the bundled dataset"
        print(f"\nTime to a validation loss: {stage_name} on {data_name}, against {variant}")
        speedups_by_seed = [
            measure_speedups(cfg, temporary_directory, stage_name, variant, seed)
            for seed in range(cfg.seeds)
        ]

        for optimizer in PEER_LEARNING_RATES[stage_name]:
            speedups = [by_optimizer[optimizer] for by_optimizer in speedups_by_seed]
            time_ratio = compute_geometric_mean([speedup.time_ratio for speedup in speedups])
            step_ratio = compute_geometric_mean([speedup.step_ratio for speedup in speedups])
            print(
                f"  over {optimizer}: {time_ratio:.2f}x ({step_ratio:.2f}x from fewer steps, "
                f"{time_ratio / step_ratio:.2f}x from faster steps)",
                flush=True,
            )
