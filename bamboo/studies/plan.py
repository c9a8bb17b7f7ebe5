"""The flags that the studies share, and shapes of equal compute."""

import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, Self

from bamboo import UserError
from bamboo.train.flags import Device, flag, parse_flags
from model import PAPER_SHAPES

QUICK_SHAPE = 12, 64


@dataclass
class Basics:
    """What every study takes, even one whose recipes are fixed."""

    out: str | None = flag(None, "output directory (default: in runs/)", group="the study")
    seeds: int = flag(1, "number of seeds; a verdict needs 2 or more", minimum=1, maximum=1000)
    steps: int | None = flag(None, "optimizer steps per run (default: the recipe's)", minimum=1)
    device: Device | None = flag(None, "(default: the fastest available)")
    resume: bool = flag(False, "resume the runs in --out even if the code has changed")

    def __post_init__(self) -> None:
        self.words: list[str] = []  # as typed, for the report

    @classmethod
    def parse(cls, about: str | None, argv: Sequence[str] | None, *positional: str) -> Self:
        words = list(sys.argv[1:] if argv is None else argv)
        for i in reversed(range(len(words) - 1)):
            if words[i] in ("--flags", "--torchrun"):  # or their value would be read as our flag
                words[i : i + 2] = ["=".join(words[i : i + 2])]
        flags = parse_flags(cls, about, words, positional)
        cfg = cls(**flags | {"steps": None} if flags.get("epochs") is not None else flags)
        cfg.words = words
        return cfg


@dataclass
class Plan(Basics):
    data: str | None = flag(None, "dataset; see docs/data.md")
    recipe: Literal["quick", "paper"] | None = flag(None, "hyperparameter preset (default: quick)")
    size: Literal["base", "large", "huge"] | None = flag(None, "model size in the paper's Table 2")
    epochs: float | None = flag(None, "training epochs, instead of --steps", minimum=1e-6)
    flags: str | None = flag(None, 'extra flags for each run, such as "--batch-size 256"')
    torchrun: str | None = flag(None, 'torchrun arguments, such as "--nproc-per-node 8"')


@dataclass
class Sweep(Plan):
    depths: Sequence[int] = flag((), "depths; each gets the width of equal compute", 1, 1024)
    shape: Sequence[int] = flag(
        (), "reference depth and width, which set the compute (default: the recipe's)", 1
    )

    def shapes(self) -> list[tuple[int, int]]:
        """(depth, width) pairs of equal compute, which goes with depth x width^2."""
        if self.shape and len(self.shape) != 2:
            raise UserError("--shape takes a depth and a width")
        size = self.size or ("base" if self.recipe == "paper" else None)
        usual_depth, usual_width = self.shape or (
            PAPER_SHAPES[size].values() if size else QUICK_SHAPE
        )
        pairs = []
        for depth in sorted(set(self.depths or [usual_depth])):
            exact = usual_width * math.sqrt(usual_depth / depth)
            # The roundest width that is close enough; at the paper's scale, those of its Table 1.
            widths = [multiple * round(exact / multiple) for multiple in (128, 8, 4)]
            widths = [usual_width] if depth == usual_depth else widths
            close = [width for width in widths if abs((width / exact) ** 2 - 1) <= 0.15]
            pairs.append((depth, close[0] if close else widths[-1]))
        return pairs
