"""Describing a study: its arms, the trials that repeat them, and what their runs have left."""

import csv
import json
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from bamboo import UserError
from bamboo.csv_files import escape_csv_cell
from bamboo.files import SCRIPTS_DIRECTORY
from bamboo.train.flags import Flags


@dataclass
class Arm:
    """One run of a script. In a table of arms, its key is the name of its folder."""

    script: str
    title: str = ""
    flags: Flags | Callable[[Trial], Flags] = field(default_factory=dict)
    init: str | None = None  # the arm that it starts from
    after: Sequence[str] = ()  # the arms whose results `flags` reads
    role: str = ""  # its legend label in a figure that combines text and images


def example_arms(names: Sequence[str]) -> dict[str, Arm]:
    """examples/pretrain_dino.py may be named as that, as `pretrain_dino` or as `dino`."""
    arms = {}
    for given in names:
        name = given.removesuffix(".py").rpartition("pretrain_")[2]
        if not (SCRIPTS_DIRECTORY / (script := f"examples/pretrain_{name}.py")).is_file():
            raise UserError(f"--examples {given}: there is no {script}")
        arms[f"example-{name}"] = Arm(script, f"{name} model")
    return arms


@dataclass(eq=False)
class Trial:
    """A table of arms under one set of flags, such as a shape and a seed."""

    folder: str
    flags: Flags
    arms: dict[str, Arm]
    runs: dict[str, Path] = field(default_factory=dict)  # the folder of each finished arm
    curves: dict[tuple[str, str], list[float]] = field(default_factory=dict)  # by (arm, measure)
    commands: dict[str, list[str]] = field(default_factory=dict)  # the words after `python`

    @property
    def shape(self) -> str:
        return f"{self.flags['depth']} x {self.flags['width']}"

    @property
    def key(self) -> tuple[int, int, int]:
        return self.flags["depth"], self.flags["width"], self.flags["seed"]

    def find_arm(self, role: str) -> str:
        return next(name for name, arm in self.arms.items() if arm.role == role)

    def is_needed(self, arm: str) -> bool:
        return any(arm in (*other.after, other.init) for other in self.arms.values())

    def is_ready(self, arm: str) -> bool:
        return {*self.arms[arm].after, self.arms[arm].init} <= {*self.runs, None}

    def result(self, arm: str) -> Any:
        return json.loads((self.runs[arm] / "result.json").read_bytes())

    def log(self, arm: str) -> list[dict[str, float]]:
        return list(map(json.loads, (self.runs[arm] / "log.jsonl").read_bytes().splitlines()))

    def settings(self, arm: str) -> Any:
        return self.result(arm)["identity"]["settings"]

    def score(self, arm: str) -> float:
        return float(self.result(arm)["score"])

    def loss(self, arm: str) -> float:
        """On held-out examples. BERT's leaves out the tokens that it could copy."""
        result = self.result(arm)
        return float(result.get("mask_loss", result["val_loss"]))

    def outcome(self, arm: str) -> str:
        """How well it did, in a few words."""
        result = self.result(arm)
        if not self.settings(arm)["steps"]:
            return "initial weights"
        if "score" in result:
            return f"accuracy {result['score']:.1f}%"
        if "unigram_loss" in result:
            return f"loss {self.loss(arm):.2f} (unigram baseline {result['unigram_loss']:.2f})"
        return f"loss {self.loss(arm):.3f}"

    def rise(self, arm: str, measure: str = "centered_abs_cosine") -> float:
        """From the first block to the last."""
        return self.curves[arm, measure][-1] - self.curves[arm, measure][0]

    def flops(self, arm: str) -> int:
        """With its pre-training, if it had any."""
        init = self.arms[arm].init
        return int(self.result(arm)["train_flops"]) + (self.flops(init) if init else 0)

    def read_curves(self, path: Path, suffix: str = "") -> None:
        """Take this trial's rows from a CSV of analyze.py."""
        found = defaultdict(list)
        for row in csv.DictReader(path.read_text(encoding="utf-8").splitlines(keepends=True)):
            found[row["model"], row["measure"]].append(float(row["value"]))
        for arm, folder in self.runs.items():
            own = escape_csv_cell(str(folder))
            self.curves |= {(arm, name + suffix): x for (m, name), x in found.items() if m == own}


def by_shape(trials: list[Trial]) -> list[list[Trial]]:
    """The seeds of each shape, in the trials' order."""
    return [[t for t in trials if t.shape == x] for x in dict.fromkeys(t.shape for t in trials)]
