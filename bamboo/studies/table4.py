"""The paper's Table 4 for any text models: the median over seeds on each GLUE task found.

    python -m bamboo table4 MODEL... --data glue/ [--seeds 5] [--recipe paper] [--out DIR]

It only runs finetune.py, and prints each command. A repeated command trains only the unfinished
runs.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from statistics import fmean, median

from bamboo import UserError
from bamboo.datasets.hashing import hash_json
from bamboo.studies.arms import Arm, Trial
from bamboo.studies.launch import launch
from bamboo.studies.plan import Plan
from bamboo.studies.report import Report, claim_report_files, plain
from bamboo.text.glue import GLUE_TASKS, find_glue_tasks
from bamboo.train.cli import run_cli
from bamboo.train.flags import flag


@dataclass
class Settings(Plan):
    models: Sequence[str] = flag((), "run directories, checkpoints or Hugging Face Hub names")
    tasks: Sequence[str] = flag((), "GLUE tasks to run (default: all that are in --data)")
    lr: float | None = flag(None, "peak learning rate (default: the recipe's)")
    seeds: int = flag(5, "number of seeds; the paper uses 5", minimum=1, maximum=1000)


def main(argv: list[str] | None = None) -> Path:
    cfg = Settings.parse(__doc__, argv, "models")
    if not cfg.models or not cfg.data:
        raise UserError("table4 needs at least one model, and --data")
    tasks, seeds = find_glue_tasks(cfg.data, cfg.tasks), range(cfg.seeds)
    names = {(task, seed): f"{task}-seed{seed}" for task, seed in product(tasks, seeds)}
    arms = {x: Arm("finetune.py", "", {"task": task, "seed": s}) for (task, s), x in names.items()}
    trials = {
        model: Trial(f"{Path(model).stem}-{hash_json(model)}", {"init": model, "lr": cfg.lr}, arms)
        for model in cfg.models
    }
    claim_report_files(cfg.out, "table4.md", "table4.csv")
    launch(cfg, list(trials.values()), alone=True)  # two large models may not fit

    report, rows = Report(cfg, "table4", list(trials.values()), "Table 4"), []
    scores = {(model, *key): t.score(names[key]) for model, t in trials.items() for key in names}
    report.csv("table4", "model,task,seed,score", [(*key, x) for key, x in scores.items()])
    for model in trials:
        medians = [median(scores[model, task, seed] for seed in seeds) for task in tasks]
        rows.append([plain(model), *(f"{x:.1f}" for x in [*medians, fmean(medians)])])
    average = "Avg" if len(tasks) == len(GLUE_TASKS) else f"Avg of {len(tasks)}"
    report.add(f"Validation (dev) scores: the median over {cfg.seeds} seeds.")
    report.table(
        ["Model", *(GLUE_TASKS[task].directory_name for task in tasks), average], rows, show=True
    )
    return report.write("table4.md")


if __name__ == "__main__":
    run_cli(main)
