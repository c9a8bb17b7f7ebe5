"""Compare blocks at equal steps: parameters, throughput, score and over-smoothing.

    python -m bamboo blocks [--train vit|mae|masked|causal] [--blocks sas crate] [--out DIR]

It times each block alone, so start it on an idle machine. It then tunes each block's learning rate,
with another seed and on part of the training data. A repeated command trains only the unfinished
runs.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from statistics import fmean, median
from typing import Literal

from bamboo import UserError
from bamboo.blocks.registry import list_block_names
from bamboo.studies.arms import Arm, Trial, by_shape
from bamboo.studies.launch import analyze, launch
from bamboo.studies.plan import Sweep
from bamboo.studies.report import Report, claim_report_files, plain, with_interval
from bamboo.train.cli import run_cli
from bamboo.train.flags import Flags, flag

STAGES: dict[str, tuple[str, dict[str, str], str]] = {  # the script, its flags and what is reported
    "vit": ("train_vit.py", {}, "score"),
    "mae": ("pretrain_mae.py", {}, "val_loss"),
    "masked": ("pretrain_bert.py", {}, "mask_loss"),
    "causal": ("pretrain_bert.py", {"objective": "causal"}, "val_loss"),
}
TUNING_SEED, TIMED_STEPS, TURNS = 1000, 25, 3
RATE_STEP, MOST_RATES = 3, 5
DIVERGED = "NaN or infinite"
SMOOTHING = ("cosine", "centered_abs_cosine", "effective_rank")


@dataclass
class Settings(Sweep):
    train: Literal["vit", "mae", "masked", "causal"] = flag("vit", "training objective")
    blocks: Sequence[str] = flag((), "block types; see docs/blocks.md (default: all)")
    depths: Sequence[int] = flag((6, 24), "depths; each gets the width of equal compute", 1, 1024)
    steps: int | None = flag(300, "optimizer steps per run", minimum=1)
    seeds: int = flag(3, "number of seeds", minimum=1, maximum=1000)


# A trial is one block at one shape: a row of the table. Its arms are added stage by stage.


def time_alone(cfg: Settings, shape: list[Trial], script: str) -> float:
    """In turns, so that a machine's drift hits all alike. Returns the recipe's learning rate."""
    shape[0].arms["untrained"] = Arm(script, flags={"steps": 0})
    timed = {"steps": TIMED_STEPS, "save_every": TIMED_STEPS, "lr": 1e-5}  # no block diverges there
    for turn in range(TURNS):
        for trial in shape:
            trial.arms[f"timed{turn}"] = Arm(script, flags=timed)
        launch(cfg, shape, alone=True)
    return float(shape[0].settings("untrained")["lr"])


def untried(losses: dict[int, float]) -> list[int]:
    """Of the powers of RATE_STEP: the best one's neighbours, until it has one on each side."""
    best = min(losses, key=losses.__getitem__, default=0)
    near = [power for power in (best - 1, best, best + 1) if power not in losses]
    return near if len(losses) < MOST_RATES else []


def tune(cfg: Settings, trial: Trial, script: str, usual: float) -> dict[float, float]:
    """The held-out loss at each learning rate tried. A run that diverges has an infinite one."""
    losses: dict[int, float] = {}
    rates: dict[int, float] = {}
    while powers := untried(losses):
        rates |= {power: float(f"{usual * RATE_STEP**power:.2g}") for power in powers}
        flags = {"seed": TUNING_SEED, "tuning": True}
        arms = {f"lr{rates[p]}": Arm(script, flags=flags | {"lr": rates[p]}) for p in powers}
        launch(cfg, [tried := replace(trial, arms=arms, runs={})], tolerated=DIVERGED)
        for power, arm in zip(powers, arms, strict=True):
            losses[power] = tried.result(arm)["val_loss"] if arm in tried.runs else math.inf
    return {rates[power]: losses[power] for power in sorted(losses)}


def seeds_of(trial: Trial) -> list[str]:
    """Those that did not diverge."""
    return [arm for arm in trial.runs if arm.startswith("seed")]


def throughput(trial: Trial) -> float:
    logs = [trial.log(f"timed{turn}")[5:] for turn in range(TURNS)]
    return median(line["examples_per_second"] for log in logs for line in log)


def row_of(cfg: Settings, trial: Trial, first: Trial, rate: float) -> list[str]:
    """Ratios are to `first`."""
    size, first_size = (each.result("timed0")["parameters"] for each in (trial, first))
    row = [plain(trial.flags["block"]), trial.shape, f"{size:,} ({size / first_size:.2f}x)"]
    row += [f"{throughput(trial):,.0f} ({throughput(trial) / throughput(first):.2f}x)", f"{rate:g}"]
    if not (seeds := seeds_of(trial)):
        return [*row, "diverged", *[""] * len(SMOOTHING)]
    scores = [trial.result(seed)[STAGES[cfg.train][2]] for seed in seeds]
    lost = f" ({cfg.seeds - len(seeds)} diverged)" if len(seeds) < cfg.seeds else ""
    last = [fmean(trial.curves[seed, name][-1] for seed in seeds) for name in SMOOTHING]
    return [*row, with_interval(scores, ".2f") + lost, *(f"{value:.2f}" for value in last)]


def main(argv: list[str] | None = None) -> Path:
    cfg = Settings.parse(__doc__, argv)
    script, flags, score = STAGES[cfg.train]
    blocks = dict.fromkeys(cfg.blocks or list_block_names())
    trials = [
        Trial(f"{block}-{depth}x{width}", dict(flags, block=block, depth=depth, width=width), {})
        for depth, width in cfg.shapes()
        for block in blocks
    ]
    claim_report_files(cfg.out, "blocks.md", "tuning.csv")
    usual = {shape[0].shape: time_alone(cfg, shape, script) for shape in by_shape(trials)}
    tuning = {trial.folder: tune(cfg, trial, script, usual[trial.shape]) for trial in trials}
    best = {name: min(losses, key=losses.__getitem__) for name, losses in tuning.items()}
    for trial, seed in product(trials, range(cfg.seeds)):
        trial.arms[f"seed{seed}"] = Arm(script, flags={"lr": best[trial.folder], "seed": seed})
    launch(cfg, trials, tolerated=DIVERGED)

    report, rows = Report(cfg, "blocks", trials, "Blocks"), []
    for shape in by_shape(trials):
        if not (arms := [(trial, seed) for trial in shape for seed in seeds_of(trial)]):
            raise UserError(f"every run at {shape[0].shape} diverged")
        inputs: Flags = {"data" if cfg.train in ("vit", "mae") else "text": cfg.data}
        labels, out = [t.flags["block"] for t, _ in arms], shape[0].shape.replace(" ", "")
        analyze("figure1", arms, report.folder / out, labels=labels, device=cfg.device, **inputs)
        rows += [row_of(cfg, trial, shape[0], best[trial.folder]) for trial in shape]
    tried = [(name, *each) for name, losses in tuning.items() for each in losses.items()]
    report.csv("tuning", "block,lr,val_loss", tried)
    report.add(
        f"Means over {cfg.seeds} seeds, with 95% confidence intervals. "
        "Over-smoothing is measured at the last layer."
    )
    header = ["Block", "Shape", "Parameters", "Examples/s", "Learning rate", f"`{score}`"]
    report.table(header + [f"`{name}`" for name in SMOOTHING], rows, show=True)
    return report.write("blocks.md")


if __name__ == "__main__":
    run_cli(main)
