"""Compare supervised training with masked pre-training, from the same initial weights.

    python -m bamboo study [--seed S] [--out DIR]       the first lesson, on text and images
    python -m bamboo study --depths 12 [--data D]       a ViT and an MAE, each with its own recipe
    python -m bamboo study --depths 6 12 24 48 --seeds 3 --controls 24
    python -m bamboo study --text --depths 6 48 [--data CORPUS] [--glue DIR]

The first lesson takes --seed, --seeds, --steps, --examples, --out, --device and --resume. Any other
flag selects the longer study. A repeated command trains only the unfinished runs.
"""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from bamboo import UserError
from bamboo.analysis.figures import list_analysis_files
from bamboo.studies import images, lesson, text
from bamboo.studies.arms import Arm, Trial, by_shape, example_arms
from bamboo.studies.controls import CONTROLS, report_controls
from bamboo.studies.depth import report_depth
from bamboo.studies.launch import launch
from bamboo.studies.plan import Basics, Sweep
from bamboo.studies.report import Report, claim_report_files
from bamboo.text.glue import find_glue_tasks
from bamboo.train.cli import run_cli
from bamboo.train.flags import flag

LESSON_FLAGS = {"seed", "examples", *asdict(Basics())}
REPORT_FILES = ("report.md", "results.csv", *list_analysis_files("figure1"))


@dataclass
class Settings(Sweep):
    seed: int = flag(0, "first random seed", maximum=2**32 - 1000)
    examples: Sequence[str] = flag((), "extra image objectives, such as contrastive or dino")
    block: str | None = flag(None, "block type; see docs/blocks.md (default: standard)")
    controls: int | None = flag(None, "depth at which to add control experiments", minimum=1)
    text: bool = flag(False, "pre-train BERT on --data and fine-tune it, instead of images")
    glue: str | None = flag(None, "with --text: GLUE directory (default: the bundled reviews)")
    tasks: Sequence[str] = flag((), "GLUE tasks to run (default: all that are found)")


def trials_of(cfg: Settings, arms: dict[str, Arm]) -> list[Trial]:
    """One for each seed and shape."""
    trials = []
    for seed in range(cfg.seed, cfg.seed + cfg.seeds):
        for depth, width in cfg.shapes():
            flags = {"depth": depth, "width": width, "block": cfg.block, "seed": seed}
            own = arms | CONTROLS if depth == cfg.controls else arms
            trials.append(Trial(f"{depth}x{width}-seed{seed}", flags, own))
    return trials


def study_images(cfg: Settings) -> Report:
    if cfg.glue or cfg.tasks:
        raise UserError("--glue and --tasks do not apply to a study of images; add --text")
    if cfg.controls and cfg.controls not in dict(cfg.shapes()):
        raise UserError(f"--controls {cfg.controls} must be one of the --depths")
    figures = ["figure2", "losses"]
    if len(cfg.shapes()) > 1:
        figures += ["figure4", "figure5"]
    claim_report_files(cfg.out, *REPORT_FILES, "reconstruction.png", figures=figures)
    launch(cfg, trials := trials_of(cfg, images.ARMS | example_arms(cfg.examples)))
    report = Report(cfg, "study", trials, "ViT against MAE")
    images.measure(cfg, trials, report.folder)
    images.report_accuracy(report, trials)
    if len(by_shape(trials)) > 1:
        report_depth(report, trials)
    if cfg.controls:
        report_controls(report, [t for t in trials if t.flags["depth"] == cfg.controls])
    images.report_figures(report, trials)
    return report


def study_text(cfg: Settings) -> Report:
    if cfg.controls or cfg.examples:
        raise UserError(f"--{'controls' if cfg.controls else 'examples'} does not apply to --text")
    if cfg.tasks and not cfg.glue:
        raise UserError("--tasks needs --glue, the directory that contains them")
    tasks = find_glue_tasks(cfg.glue, cfg.tasks) if cfg.glue else ["reviews"]
    claim_report_files(cfg.out, *REPORT_FILES, figures=["figure4", "losses"])
    launch(cfg, trials := trials_of(cfg, text.arms_for(cfg.glue, tasks)))
    report = Report(cfg, "study", trials, "Shallow against deep BERT")
    text.report_text(report, trials, tasks, cfg)
    return report


def main(argv: list[str] | None = None) -> Path:
    cfg = Settings.parse(__doc__, argv)
    asked = {name for name, value in asdict(cfg).items() if value not in (None, (), False)}
    if asked <= LESSON_FLAGS:
        return lesson.teach(cfg, range(cfg.seed, cfg.seed + cfg.seeds), example_arms(cfg.examples))
    return (study_text(cfg) if cfg.text else study_images(cfg)).write("report.md")


if __name__ == "__main__":
    run_cli(main)
