"""Where does the first lesson's effect hold? Change one setting at a time, on text and on images.

    python -m bamboo map [--seeds N] [--out DIR]        it takes hours on two cores

It only runs the scripts. A repeated command trains only the unfinished runs.
"""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

from bamboo.files import make_output_directory, open_for_reading
from bamboo.outputs import write_output_text
from bamboo.plotting.canvas import list_figure_files
from bamboo.plotting.charts import DotRow
from bamboo.studies import lesson
from bamboo.studies.arms import Arm, Trial
from bamboo.studies.launch import launch
from bamboo.studies.lesson import CLASSIFIER, FINE_TUNED, MASKED, UNTRAINED
from bamboo.studies.map_report import (
    AT_ITS_BEST,
    SLOWER,
    TITLE,
    report_depth,
    report_rises,
    rows_of,
)
from bamboo.studies.plan import Basics, Plan, Sweep
from bamboo.studies.report import Report, claim_report_files
from bamboo.terminal import print_lines
from bamboo.text.sources import REVIEWS_PATH
from bamboo.train.cli import run_cli
from bamboo.train.flags import Flags, flag
from bamboo.train.optimizers import get_lr_factor

BEST_FOR_FINE_TUNING = {"text": 0.5, "images": 0.25}  # times the classifier's learning rate
DEPTHS = (6, 24, 48)  # beside the lesson's
WORDS = ("and", "of", "a", "to")  # common ones, from which we make more classes of review


@dataclass
class Settings(Basics):
    seeds: int = flag(3, "number of seeds, starting from 0", minimum=1, maximum=1000)


@dataclass
class Change:
    """One row of the map: the first lesson, with these flags changed."""

    title: str
    shared: Flags = field(default_factory=dict)
    classifier: Flags = field(default_factory=dict)  # for that arm alone
    beside: Sequence[str] = (MASKED,)  # the arms that are trained beside the classifier


def changes(kind: str, folder: Path) -> dict[str, Change]:
    """By the name of their folder."""
    lr, *shape = (lesson.SHARED[kind][name] for name in ("lr", "depth", "width"))

    def lr_for(optimizer: str, width: int) -> float:
        """By the rule of the `quick` recipes."""
        return (
            lr
            * get_lr_factor(optimizer, width, adamw_factor=0.4)
            / get_lr_factor("muon", shape[1], adamw_factor=0.4)
        )

    for_figure_4 = [MASKED, AT_ITS_BEST, SLOWER]
    rows = {"lesson": Change("The first lesson", beside=[*for_figure_4, FINE_TUNED])}
    for factor in (0.25, 0.5, 2):
        rows[f"lr{factor}"] = Change(f"Learning rate x {factor}", dict(lr=lr * factor))
    adamw: Flags = dict(optimizer="adamw", lr=lr_for("adamw", shape[1]))
    rows["adamw"] = Change("AdamW", adamw)
    rows["adamw-lr0.25"] = Change("AdamW, lr x 0.25", adamw | dict(lr=adamw["lr"] / 4))
    rows["pre-ln"] = Change("Pre-LN", dict(norm="pre"))
    rows["class-token"] = Change("Class token", {}, dict(pool="class"), beside=[])
    slower = dict(pool="class", lr=lr / 2)
    rows["class-token-lr0.5"] = Change("Class token, lr x 0.5", {}, slower, beside=[])
    for n in (8, 32) if kind == "text" else (5, 10):
        embedded = "embedded" if n == 10 else f"embedded-{n}"
        data = reviews_with(n, folder) if kind == "text" else embedded
        rows[f"{n}-classes"] = Change(f"{n} classes", {}, dict(data=data), beside=[])
    if kind == "text":
        rows |= {f"{n}-tokens": Change(f"{n} tokens", dict(length=n)) for n in (16, 64)}
        rows["no-widening"] = Change("No attention window", dict(widening=0.0))
    else:
        rows |= {f"{n * n}-tokens": Change(f"{n * n} tokens", dict(patch=28 // n)) for n in (4, 14)}
        rows["less-decay"] = Change("Weight decay 0.05", dict(weight_decay=0.05))
    for depth, width in Sweep(depths=DEPTHS, shape=shape).shapes():
        flags = dict(depth=depth, width=width, lr=lr_for("muon", width))
        title = f"{depth} layers of width {width}"
        rows[f"depth{depth}"] = Change(title, flags, beside=for_figure_4)
    return rows


def reviews_with(classes: int, folder: Path) -> str:
    """A table in which a class is a mood and a choice among the first few WORDS: 4, 8, 16 or 32."""
    path, words = folder / f"reviews-{classes}.tsv", WORDS[: classes.bit_length() - 2]
    if not path.exists():  # a new date on the file would start its finished runs again
        with open_for_reading(REVIEWS_PATH, "rt", encoding="utf-8") as file:
            header, *rows = file.read().removesuffix("\n").split("\n")
        rows = [row + "".join(f"-{word}" for word in words if word in row.split()) for row in rows]
        make_output_directory(folder)
        write_output_text(path, "\n".join([header, *rows]))
    return str(path)


def trial_of(kind: str, name: str, change: Change, seed: int, steps: int | None) -> Trial:
    usual = lesson.trial_of(kind, seed, steps)
    flags, classifier = usual.flags | change.shared, usual.find_arm(CLASSIFIER)
    lr, tuned = BEST_FOR_FINE_TUNING[kind] * flags["lr"], usual.arms[usual.find_arm(FINE_TUNED)]
    supervised = usual.arms[classifier]
    arms = usual.arms | {
        classifier: with_flags(supervised, change.classifier),
        "best": replace(
            with_flags(tuned, dict(lr=lr)), title=f"{tuned.title}, best lr", role=AT_ITS_BEST
        ),
        "slower": replace(
            with_flags(supervised, dict(lr=lr)), title=f"{supervised.title}, lower lr", role=SLOWER
        ),
    }
    wanted = (CLASSIFIER, UNTRAINED, *change.beside)
    arms = {folder: arm for folder, arm in arms.items() if arm.role in wanted}
    return Trial(f"{kind}/{name}-seed{seed}", flags, arms)


def with_flags(arm: Arm, more: Flags) -> Arm:
    assert not callable(arm.flags)
    return replace(arm, flags=arm.flags | more)


def main(argv: list[str] | None = None) -> Path:
    given = Settings.parse(__doc__, argv)
    cfg = Plan(**asdict(given))  # which leaves the data and the recipe to each trial
    cfg.words, folder = given.words, lesson.folder_for_runs(cfg, "map-runs")
    claim_report_files(cfg.out, "report.md", "results.csv", *list_figure_files("map", "figure4"))
    table = {
        (kind, name, change.title): [
            trial_of(kind, name, change, seed, cfg.steps) for seed in range(cfg.seeds)
        ]
        for kind in lesson.ARMS
        for name, change in changes(kind, Path(folder, "data")).items()
    }
    trials = [trial for seeds in table.values() for trial in seeds]
    launch(replace(cfg, out=folder), trials, quiet=True)

    report = Report(cfg, "map", trials, TITLE, quiet=True)
    panels: dict[str, list[DotRow]] = {kind.capitalize(): [] for kind in lesson.ARMS}
    by_kind: dict[str, list[Trial]] = {kind: [] for kind in lesson.ARMS}
    for (kind, name, title), seeds in table.items():
        curves = report.folder / kind / name
        lesson.draw("figure3", lesson.runs_of(seeds), curves, text="reviews", device=cfg.device)
        print_lines(f"{title}, on {kind}: figure3.png, .svg and .csv are in {curves}")
        panels[kind.capitalize()] += rows_of(title, seeds)
        by_kind[kind] += seeds
    report_rises(report, panels, cfg.seeds)
    report_depth(report, by_kind)
    report.add("## The runs")
    lesson.report_runs(report, lesson.runs_of(trials))
    return report.write("report.md")


if __name__ == "__main__":
    run_cli(main)
