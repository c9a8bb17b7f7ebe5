"""Controls that the paper lacks: could something other than the objective cause its results?"""

import math
from statistics import fmean

from bamboo.studies.arms import Arm, Trial
from bamboo.studies.images import matched
from bamboo.studies.report import Claims, Report, with_interval
from bamboo.train.flags import Flags


def more_decay(trial: Trial) -> Flags:
    """MAE's recipe for a ViT from scratch has 0.3, against 0.05 for the MAE itself."""
    return matched(trial) | {"weight_decay": 0.3}


def all_the_compute(trial: Trial) -> Flags:
    steps = trial.settings("vit")["steps"] * trial.flops("mae") / trial.flops("vit")
    return {"steps": math.ceil(steps)}


def other_optimizer(trial: Trial) -> Flags:
    return {"optimizer": "adamw" if trial.settings("vit")["optimizer"] == "muon" else "muon"}


def other_layer_decay(trial: Trial) -> Flags:
    quick = trial.settings("pretrained")["recipe"] == "quick"
    return {"layer_decay": 0.65 if quick else 0.65 ** (13 / (trial.flags["depth"] + 1))}


# Each differs in one thing from an arm of the study on images.
CONTROLS = {
    "vit-decay": Arm("train_vit.py", "ViT, more weight decay", more_decay, after=["pretrained"]),
    "vit-compute": Arm(
        "train_vit.py", "ViT, the MAE's compute", all_the_compute, after=["vit", "mae"]
    ),
    "vit-other": Arm("train_vit.py", "ViT, the other optimizer", other_optimizer, after=["vit"]),
    "pretrained-other": Arm("pretrain_mae.py", "", other_optimizer, after=["vit"]),
    "mae-other": Arm(
        "finetune.py", "MAE, the other optimizer", other_optimizer, "pretrained-other"
    ),
    "mae-layers": Arm("finetune.py", "MAE, the other layer decay", other_layer_decay, "pretrained"),
}


def margins(trial: Trial, other: str) -> Claims:
    def points(first: str, second: str) -> float:
        return trial.score(first) - trial.score(second)

    claims = {
        ("The MAE beats a ViT with equal total compute", "points"): points("mae", "vit-compute"),
        (f"The MAE beats the ViT under {other} too", "points"): points("mae-other", "vit-other"),
        (f"The recipe's optimizer beats {other}: ViT", "points"): points("vit", "vit-other"),
        (f"The recipe's optimizer beats {other}: MAE", "points"): points("mae", "mae-other"),
        ("The recipe's layer decay beats the other", "points"): points("mae", "mae-layers"),
    }
    for beta in ("beta_qk", "beta_v"):
        if equal := trial.curves.get(("pretrained", beta)):
            raised = fmean(trial.curves["pretrained", f"{beta} unequal"]) - fmean(equal)
            claims[f"Unequal weight decay raises `{beta}`", "its mean over layers"] = raised
    return claims


def report_controls(report: Report, seeds: list[Trial]) -> None:
    first, rows = seeds[0], []
    for arm in (arm for arm in first.arms if arm.startswith(("vit", "mae"))):
        how = first.settings(arm)
        row = [first.arms[arm].title, how["optimizer"], f"{how['steps']:,}"]
        row += [f"{how['weight_decay']:g}", f"{how.get('layer_decay', 1):.3g}"]
        row += [with_interval([trial.score(arm) for trial in seeds], ".2f")]
        suffix = {"vit-matched": "", "vit-decay": " unequal"}.get(arm)
        for key in (("pretrained", f"{beta}{suffix}") for beta in ("beta_qk", "beta_v")):
            betas = [fmean(trial.curves[key]) for trial in seeds if key in trial.curves]
            row.append(with_interval(betas, ".2f") if betas else "")
        rows.append(row)
    header = ["Arm", "Optimizer", "Steps", "Weight decay", "Layer decay", "Accuracy (%)"]
    report.add(f"## Controls, at {first.shape}")
    report.table([*header, "Mean `beta_qk` against it", "Mean `beta_v`"], rows)
    other = first.settings("vit-other")["optimizer"]
    report.claims([margins(trial, other) for trial in seeds], show=False)
