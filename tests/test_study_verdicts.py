"""A study's margins, and the verdicts that it derives from them."""

import json
import random
from dataclasses import dataclass
from pathlib import Path

import pytest
from scipy import stats

from bamboo.studies import depth, images
from bamboo.studies.arms import Trial
from bamboo.studies.report import verdict


@dataclass
class SyntheticRun:
    score: float
    std: list[float]
    similarity: list[float]
    betas: list[float]


# What the paper expects of each model
MAE_LIKE = SyntheticRun(score=90, std=[1, 3, 5], similarity=[0.2, 0.2, 0.19], betas=[0.9, 2, 2])
VIT_LIKE = SyntheticRun(score=80, std=[1, 2, 3], similarity=[0.2, 0.4, 0.6], betas=[2, 0.5, 0.5])


def make_trial(name, runs_by_arm):
    trial = Trial(name, flags={}, arms={})
    for arm, run in runs_by_arm.items():
        run_directory = Path(name, arm)
        run_directory.mkdir(parents=True)
        (run_directory / "result.json").write_text(json.dumps({"score": run.score}))
        trial.runs[arm] = run_directory
        trial.curves[arm, "std"] = run.std
        trial.curves[arm, "centered_abs_cosine"] = run.similarity
        trial.curves[arm, "beta_qk"] = run.betas
        trial.curves[arm, "beta_v"] = run.betas
    return trial


def get_reference_verdict(margins):
    result = stats.ttest_1samp(margins, 0)
    if result.pvalue >= 0.05:
        return "inconclusive"
    if result.statistic > 0:
        return "holds"
    return "does not hold"


def test_verdict_matches_t_test():
    rng = random.Random(0)
    distinct_verdicts = set()
    for _ in range(300):
        mean = rng.gauss(0, 2)
        margins = [rng.gauss(mean, 1) for _ in range(rng.randint(2, 6))]

        actual = verdict(margins)

        assert actual == get_reference_verdict(margins)
        distinct_verdicts.add(actual)
    assert len(distinct_verdicts) == 3


@pytest.mark.parametrize(
    ("margin", "expected"),
    [
        pytest.param(9, "one seed: as claimed", id="positive"),
        pytest.param(-9, "one seed: against", id="negative"),
    ],
)
def test_verdict_of_one_seed_gives_only_sign(margin, expected):
    assert verdict([margin]) == expected


@pytest.mark.parametrize(
    ("mae", "vit", "expected_sign"),
    [
        pytest.param(MAE_LIKE, VIT_LIKE, 1, id="agrees-with-paper"),
        pytest.param(VIT_LIKE, MAE_LIKE, -1, id="contradicts-paper"),
    ],
)
def test_margins_are_positive_only_if_results_agree_with_paper(mae, vit, expected_sign):
    deep = make_trial("deep", {"mae": mae, "pretrained": mae, "vit": vit, "vit-matched": vit})
    shallow = make_trial("shallow", {"mae": vit, "vit": mae})  # so that depth reverses the ranking

    margins = images.margins(deep) | depth.margins(shallow, deep)

    for claim, margin in margins.items():
        assert expected_sign * margin > 0, claim
