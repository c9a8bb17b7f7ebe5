"""The study on text, as in the paper's Table 4: BERT at each depth, and then labelled tasks."""

from collections.abc import Callable
from functools import partial
from statistics import fmean

from bamboo.studies.arms import Arm, Trial, by_shape
from bamboo.studies.launch import analyze
from bamboo.studies.plan import Plan
from bamboo.studies.report import Claims, Report, ends, method, over_depth, with_interval
from bamboo.train.flags import Flags


def arms_for(glue: str | None, tasks: list[str]) -> dict[str, Arm]:
    """Without `glue`, the one task is the embedded reviews."""
    arms = {
        "untrained": Arm("pretrain_bert.py", "", {"steps": 0}),
        "bert": Arm("pretrain_bert.py", "BERT"),
    }
    for task in tasks:
        arms[task] = Arm("finetune.py", task, {"data": glue, "task": glue and task}, init="bert")
    return arms


def margins(shallow: Trial, deep: Trial, tasks: list[str]) -> Claims:
    lead = shallow.loss("bert") - deep.loss("bert")
    gain = fmean(deep.score(task) - shallow.score(task) for task in tasks)
    return {
        ("The deeper BERT has a lower validation loss", "shallow minus deep"): lead,
        ("Table 4: the deeper BERT scores higher", "points, mean over tasks"): gain,
    }


def report_text(report: Report, trials: list[Trial], tasks: list[str], cfg: Plan) -> None:
    scores = {task: partial(Trial.score, arm=task) for task in tasks}
    mask_loss = partial(Trial.loss, arm="bert")
    values: dict[str, Callable[[Trial], float]] = {"mask_loss": mask_loss, **scores}
    results = [(name, *t.key, f(t)) for t in trials for name, f in values.items()]
    report.csv("results", "arm,depth,width,seed,score", results)

    shapes, rows = by_shape(trials), []
    for seeds in shapes:
        flops = seeds[0].flops("bert")
        cost = f"{flops / 1e12:.3g} ({flops / trials[0].flops('bert'):.2f}x)"
        cells = [with_interval(list(map(f, seeds)), ".2f") for f in values.values()]
        rows.append([seeds[0].shape, cost, *cells])
    report.table(["Depth x width", "Pre-training TFLOP", *values], rows, show=True)
    report.add(NOTE.format(**trials[0].result("bert")), method(len(shapes[0])))
    if len(shapes) > 1:
        report.claims([margins(*pair, tasks) for pair in zip(shapes[0], shapes[-1], strict=True)])

    losses = over_depth("Pre-training", "validation loss at [MASK]", trials, {"BERT": mask_loss})
    panels = [losses, over_depth("Fine-tuning", "score", trials, scores)]
    report.figure("figure4", "Loss and scores against depth", panels, EXPECTED, *map(ends, panels))
    arms = [(trial, arm) for arm in ("bert", "untrained") for trial in trials]
    dashed = [f"{trial.shape}, untrained" for trial in trials]
    labels = [trial.shape for trial in trials] + dashed
    flags: Flags = dict(labels=labels, dashed=sorted(set(dashed)), text=cfg.data, device=cfg.device)
    analyze("figure1", arms, report.folder, **flags)
    report.add("![Token standard deviation and cosine similarity by layer](figure1.png)")
    report.losses(trials, ["bert"])


EXPECTED = "A deeper model is narrower, for equal compute. The paper expects it to be better."
NOTE = """\
The unigram baseline has a loss of {unigram_loss:.2f}. FLOPs include attention and
the output layer, which shrinks with the width."""
