"""The paper's Figures 4 and 5: what depth does at equal compute."""

from functools import partial
from statistics import fmean

from bamboo.studies.arms import Trial, by_shape
from bamboo.studies.images import ARMS, DRAWN, SCORED
from bamboo.studies.report import Claims, Report, ends, over_depth

MEASURES = ("std", "centered_abs_cosine", "cosine", "effective_rank")
EXPECTED = (
    "A deeper model is narrower, for equal compute. The paper expects depth to help the"
    " MAE, and not the ViT."
)
GAPS = (
    "The paper expects both gaps to grow. The other panels have each measure's mean over the"
    " layers. Width alone changes the measures, so compare them with the untrained model."
)


def average(trial: Trial, arm: str, measure: str) -> float:
    """Over the blocks."""
    return fmean(trial.curves[arm, measure])


def std_gap(trial: Trial) -> float:
    return average(trial, "mae", "std") - average(trial, "vit", "std")


def margins(shallow: Trial, deep: Trial) -> Claims:
    mae, vit = (deep.score(arm) - shallow.score(arm) for arm in ("mae", "vit"))
    gap = std_gap(deep) - std_gap(shallow)
    return {
        ("Figure 4: depth helps the MAE", "accuracy gain, in points"): mae,
        ("Figure 4: depth does not help the ViT", "accuracy drop, in points"): -vit,
        ("Figure 5: depth helps the MAE more", "its gain minus the ViT's"): mae - vit,
        ("Figure 5: the MAE's lead in std grows", "increase in that lead"): gap,
    }


def report_depth(report: Report, trials: list[Trial]) -> None:
    shapes = by_shape(trials)
    report.add("## Figures 4 and 5: does depth help?")
    report.add("A margin above 0 agrees with the paper. A gain is from shallowest to deepest.")
    report.claims(list(map(margins, shapes[0], shapes[-1], strict=True)))

    scores = {ARMS[arm].title: partial(Trial.score, arm=arm) for arm in SCORED}
    panel = over_depth("Accuracy against depth", "accuracy (%)", trials, scores)
    examples = f"Evaluated on {trials[0].result('mae')['examples']:,} validation images."
    report.figure("figure4", "Figure 4. Does depth help?", [panel], EXPECTED, ends(panel), examples)
    rows = [(arm, *t.key, t.score(arm)) for t in trials for arm in SCORED]
    report.csv("figure4", "arm,depth,width,seed,score", rows)

    lead = {"MAE minus ViT": lambda t: t.score("mae") - t.score("vit")}
    panels = [over_depth("(a) Accuracy gap", "points", trials, lead)]
    panels += [over_depth("(b) Gap in std", "mean over layers", trials, {"MAE minus ViT": std_gap})]
    for panel in panels:  # a gap is black, so that the arms keep Figure 4's colours
        panel.reference_y, panel.lines[0].color = 0, "#000000"
    for letter, measure in zip("cdef", MEASURES, strict=True):
        means = {ARMS[arm].title: partial(average, arm=arm, measure=measure) for arm in DRAWN}
        panels.append(over_depth(f"({letter}) {measure}", "mean over layers", trials, means))
    title = "Figure 5. Does the MAE's lead grow with depth?"
    report.figure("figure5", title, panels, GAPS, ends(panels[0]), examples)
    cells = [(t, arm, measure) for t in trials for arm in ARMS for measure in MEASURES]
    values = [
        (arm, *t.key, measure, round(average(t, arm, measure), 5)) for t, arm, measure in cells
    ]
    report.csv("figure5", "arm,depth,width,seed,measure,value", values)
