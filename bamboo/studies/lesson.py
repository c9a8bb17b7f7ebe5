"""The first lesson: several objectives on text and on images, with all else the same."""

import shlex
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from bamboo import UserError
from bamboo.analysis import labels
from bamboo.analysis.figures import list_analysis_files
from bamboo.analysis.statistics import describe_trend
from bamboo.datasets.hashing import hash_json
from bamboo.files import PACKAGE_DIRECTORY, SCRIPTS_DIRECTORY
from bamboo.studies.arms import Arm, Trial
from bamboo.studies.launch import analyze, launch
from bamboo.studies.plan import Plan
from bamboo.studies.report import Report, claim_report_files
from bamboo.terminal import escape_control_characters, print_lines
from bamboo.train.flags import Flags

# What all arms of a kind share. docs/results.md says how it was chosen, and where it fails.
BOTH: Flags = dict(depth=12, width=64, norm="post", optimizer="muon", warmup=0.1)
BOTH |= dict(schedule="linear", damp_depth=True, clip=1.0)
TEXT: Flags = dict(data="reviews", length=32, widening=0.8)
IMAGES: Flags = dict(data="embedded-2", patch=4)  # two classes, as the reviews have; 49 tokens
SHARED: dict[str, Flags] = {
    "text": BOTH | TEXT | dict(steps=500, batch_size=32, lr=6e-3, weight_decay=0.05),
    "images": BOTH | IMAGES | dict(steps=400, batch_size=16, lr=7e-3, weight_decay=0.5),
}

# The roles that text and image arms share
CLASSIFIER = "supervised classifier"
MASKED = "MAE or BERT"
FINE_TUNED = "fine-tuned MAE or BERT"
UNTRAINED = labels.UNTRAINED_MODEL

MEAN_POOL: Flags = dict(pool="mean")
PLAIN: Flags = dict(pool="mean", label_smoothing=0.0, mixup=0.0, cutmix=0.0)  # an MAE has none
ARMS = {
    "text": {
        "classifier": Arm(
            "finetune.py",
            labels.SUPERVISED_TEXT_CLASSIFIER,
            MEAN_POOL,
            init="untrained",
            role=CLASSIFIER,
        ),
        "masked": Arm("pretrain_bert.py", labels.BERT, role=MASKED),
        "finetuned": Arm(
            "finetune.py", labels.FINE_TUNED_BERT, MEAN_POOL, init="masked", role=FINE_TUNED
        ),
        "causal": Arm("pretrain_bert.py", labels.CAUSAL_LANGUAGE_MODEL, dict(objective="causal")),
        "untrained": Arm("pretrain_bert.py", UNTRAINED, dict(steps=0), role=UNTRAINED),
    },
    "images": {
        "vit": Arm("train_vit.py", labels.SUPERVISED_VIT, PLAIN, role=CLASSIFIER),
        "pretrained": Arm("pretrain_mae.py", labels.MAE, role=MASKED),
        "mae": Arm(
            "finetune.py",
            labels.FINE_TUNED_MAE,
            PLAIN | dict(layer_decay=1.0),
            init="pretrained",
            role=FINE_TUNED,
        ),
        "untrained": Arm("train_vit.py", UNTRAINED, dict(steps=0), role=UNTRAINED),
    },
}

OPENING = """\
Training small transformers with different objectives, on film reviews and on Fashion-MNIST.
The models of each modality share their initial weights, optimizer and number of steps.
One seed takes four or five minutes on two cores. Each line is a run, with its validation result.
"""
QUESTION = """\
A transformer has one hidden state for each token (a word or a patch). Over-smoothing is a rise in
the cosine similarity of one example's tokens, from the first block to the last. The paper expects
it in a supervised classifier, and not in an MAE, a BERT or a causal language model."""
CAVEAT = """\
The default settings were chosen because they show the effect. docs/results.md says where it fails.
Look at figure3.png first, and then at tokens-text.png."""


def teach(cfg: Plan, seeds: Sequence[int], examples: dict[str, Arm]) -> Path:
    by_kind = {kind: [trial_of(kind, seed, cfg.steps) for seed in seeds] for kind in ARMS}
    for trial in by_kind["images"]:
        trial.arms = trial.arms | examples
    trials = [trial for own in by_kind.values() for trial in own]
    names = ["report.md", "results.csv", "reconstruction.png", *list_analysis_files("all")]
    claim_report_files(cfg.out, *names, figures=["losses"])
    print_lines(*OPENING.splitlines(), "")
    launch(replace(cfg, out=folder_for_runs(cfg, "lesson")), trials, quiet=True)

    report = Report(cfg, "study", trials, "Which objectives cause over-smoothing?", quiet=True)
    runs = runs_of(trials)
    report.written += draw("all", runs, report.folder, device=cfg.device)
    report.say(QUESTION, *(in_words(kind, own) for kind, own in by_kind.items()), CAVEAT)
    report.add(*(f"![{x.stem}]({x.name})" for x in report.written if x.suffix == ".png"))

    report.add("## The runs")
    report_runs(report, runs)
    commands = [
        escape_control_characters(shlex.join(["python", *x]))
        for t in trials
        for x in t.commands.values()
    ]
    report.add("These commands trained them:", "\n".join(f"    {line}" for line in commands))
    drawn = ["classifier", "masked", "causal", "vit", "pretrained", "mae"]
    report.losses(trials, drawn, "The upper row is on text, and the lower one on images.")
    report.reconstruction(by_kind["images"][0].runs["pretrained"])
    return report.write("report.md")


def trial_of(kind: str, seed: int, steps: int | None) -> Trial:
    flags = SHARED[kind] | {"seed": seed, "steps": steps or SHARED[kind]["steps"]}
    return Trial(f"{kind}-seed{seed}", flags, ARMS[kind])


def runs_of(trials: list[Trial]) -> list[tuple[Trial, str]]:
    return [(trial, name) for trial in trials for name in trial.arms]


def draw(figure: str, runs: list[tuple[Trial, str]], out: Path, **flags: object) -> list[Path]:
    return analyze(figure, runs, out, "", True, dashed=[UNTRAINED], **flags)


def folder_for_runs(cfg: Plan, name: str) -> str:
    """Without --out it is named after the code that trains, so that an edit starts afresh."""
    if cfg.out:
        return cfg.out
    if cfg.resume:
        raise UserError("--resume needs --out, the directory of the runs to resume")
    scripts = [path for path in SCRIPTS_DIRECTORY.glob("*.py") if path.name != "analyze.py"]
    scripts += SCRIPTS_DIRECTORY.glob("examples/pretrain_*.py")
    sources = [
        path.read_text("utf-8") for path in sorted([*scripts, *PACKAGE_DIRECTORY.rglob("*.py")])
    ]
    return f"runs/{name}-{hash_json([sources, cfg.steps])}"


def in_words(kind: str, seeds: list[Trial]) -> str:
    """A clause for each arm, about its mean curve over the seeds."""
    clauses = []
    for name, arm in seeds[0].arms.items():
        curve = np.mean([trial.curves[name, "centered_abs_cosine"] for trial in seeds], axis=0)
        clauses.append(f"{arm.title} {describe_trend(curve.tolist())}")
    return f"Token cosine similarity on {kind}: {'; '.join(clauses)}."


def report_runs(report: Report, runs: list[tuple[Trial, str]]) -> None:
    """A table on the page, and results.csv."""
    table, rows = [], []
    for trial, name in runs:
        rise, result = trial.rise(name), trial.result(name)
        folder = f"{trial.folder}/{name}"
        table.append([folder, trial.arms[name].title, trial.outcome(name), f"{rise:+.2f}"])
        scores = result.get("score"), trial.flops(name), round(trial.loss(name), 4)
        rows.append([name, *trial.key, *scores, result.get("unigram_loss"), round(rise, 4)])
        rows[-1].append(trial.folder)
    report.table(["Directory", "Model", "Validation", "Rise in token cosine similarity"], table)
    report.csv(
        "results", "arm,depth,width,seed,score,train_flops,loss,unigram_loss,rise,folder", rows
    )
