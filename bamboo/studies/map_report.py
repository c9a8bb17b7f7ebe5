"""The map's two pictures: a dot for the rise of each run, and accuracy against depth."""

from functools import partial
from statistics import fmean

from bamboo.plotting.charts import DotRow, draw_dot_chart
from bamboo.studies.arms import Trial
from bamboo.studies.lesson import CLASSIFIER, FINE_TUNED, MASKED
from bamboo.studies.report import Claims, Report, ends, method, over_depth

AT_ITS_BEST = f"{FINE_TUNED}, best lr"
SLOWER = f"{CLASSIFIER}, that lower lr"  # at the lesson's own, a deep one may learn nothing


def report_rises(report: Report, panels: dict[str, list[DotRow]], seeds: int) -> None:
    counts = " ".join(f"{name}: {count_of(rows)}" for name, rows in panels.items())
    caption = [MAP.format(seeds=seeds), counts]
    report.picture(
        "map", TITLE, draw_dot_chart(TITLE, "rise in token cosine similarity", panels, caption)
    )
    report.say(counts)


def count_of(rows: list[DotRow]) -> str:
    pairs = [row.dots for row in rows if {CLASSIFIER, MASKED} <= row.dots.keys()]
    ahead = sum(min(pair[CLASSIFIER]) > max(pair[MASKED]) for pair in pairs)
    row_count = f"{ahead} of {len(pairs)} rows"
    return f"every classifier over-smooths more than every {MASKED} in {row_count}."


def rows_of(title: str, seeds: list[Trial]) -> list[DotRow]:
    """One for the classifier and the masked model, and one for each fine-tuning of the lesson's."""

    def rises(arm: str) -> list[float]:
        return [trial.rise(trial.find_arm(arm)) for trial in seeds]

    def accuracy(arm: str) -> str:
        return f"{fmean(score_of(arm, trial) for trial in seeds):.1f}%"

    roles = [arm.role for arm in seeds[0].arms.values()]
    pair = {x: rises(x) for x in (CLASSIFIER, MASKED) if x in roles}
    rows = [DotRow(title, pair, accuracy(CLASSIFIER))]
    if FINE_TUNED in roles:
        for arm, how in [(FINE_TUNED, "at the same lr"), (AT_ITS_BEST, "at its best lr")]:
            rows.append(DotRow(f"Fine-tuned {how}", {FINE_TUNED: rises(arm)}, accuracy(arm)))
    return rows


def score_of(role: str, trial: Trial) -> float:
    return trial.score(trial.find_arm(role))


def margins(kind: str, shallow: Trial, deep: Trial) -> Claims:
    scratch, tuned = (score_of(x, deep) - score_of(x, shallow) for x in (SLOWER, AT_ITS_BEST))
    return {
        (f"On {kind}, depth hurts the classifier", "accuracy drop, in points"): -scratch,
        (f"On {kind}, depth helps the {MASKED}", "accuracy gain, in points"): tuned,
        (f"On {kind}, depth hurts the classifier more", "the gain plus the drop"): tuned - scratch,
    }


def report_depth(report: Report, trials: dict[str, list[Trial]]) -> None:
    """The paper's Figure 4, from the trials of each kind."""
    report.add("## Does depth hurt the classifier more?", DEPTH)
    scores, panels = {x: partial(score_of, x) for x in (CLASSIFIER, AT_ITS_BEST, SLOWER)}, []
    for kind, own in trials.items():
        own = sorted((trial for trial in own if "best" in trial.arms), key=lambda trial: trial.key)
        shallow, deep = ([t for t in own if t.shape == end.shape] for end in (own[0], own[-1]))
        report.claims([margins(kind, *pair) for pair in zip(shallow, deep, strict=True)])
        panels.append(over_depth(kind.capitalize(), f"accuracy on {kind} (%)", own, scores))
    report.add(method(len(deep)))
    report.figure("figure4", "Figure 4. Does depth help?", panels, FIGURE_4, *map(ends, panels))


TITLE = "When does a supervised classifier over-smooth?"
MAP = (
    "Each row changes one setting of the first lesson, and has a dot for each of {seeds} seed(s)."
    " The rise is the token cosine similarity (centered_abs_cosine) in the last layer minus that in"
    " the first, on 16,384 validation tokens of film reviews or Fashion-MNIST. The paper expects it"
    " to be large in a classifier and 0 in an MAE or BERT. On the right is the validation accuracy."
    " lr is the learning rate."
)
DEPTH = "From the shallowest to the deepest, with both models at the same, lower learning rate."
FIGURE_4 = (
    "A deeper model is narrower, for equal compute. The paper expects depth to help the MAE or"
    " BERT, and not the classifier. The MAE or BERT has trained for twice as many steps."
)
