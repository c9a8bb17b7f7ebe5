"""The study on images: a ViT against an MAE, and the paper's Table 3 and Figures 1 and 2."""

from pathlib import Path
from statistics import fmean

from bamboo.analysis.statistics import FLAT_THRESHOLD
from bamboo.studies.arms import Arm, Trial, by_shape
from bamboo.studies.launch import analyze
from bamboo.studies.plan import Plan
from bamboo.studies.report import Claims, Report, method
from bamboo.train.flags import Flags

# These alone can make or hide the paper's effect, so the figures' ViT takes them from the MAE.
MATCHED = ("optimizer", "lr", "final_lr", "warmup", "beta2", "weight_decay", "steps")


def matched(trial: Trial) -> Flags:
    return {name: trial.settings("pretrained")[name] for name in MATCHED}


ARMS = {
    "pretrained": Arm("pretrain_mae.py", "MAE, pre-trained"),
    "vit": Arm("train_vit.py", "ViT, own recipe"),
    "untrained": Arm("train_vit.py", "untrained", {"steps": 0}),
    "mae": Arm("finetune.py", "MAE, fine-tuned", init="pretrained"),
    "vit-matched": Arm("train_vit.py", "ViT, MAE's optimizer", matched, after=["pretrained"]),
}
SCORED = ("vit", "mae", "vit-matched")
DRAWN = (*SCORED, "pretrained", "untrained")  # in a sweep; this order gives them their colours
FIGURE_1 = ("vit-matched", "mae", "pretrained", "untrained")


def margins(trial: Trial) -> Claims:
    rise = trial.rise
    lead, vit = trial.score("mae") - trial.score("vit"), rise("vit-matched")
    claims = {
        ("Table 3: the fine-tuned MAE is more accurate", "points over the ViT's own recipe"): lead,
        ("Figure 1(b): the ViT over-smooths", "its increase in similarity"): vit,
    }
    # The paper draws the fine-tuned MAE; only the pre-trained one has had the ViT's very steps.
    for arm, name in (("mae", "fine-tuned MAE"), ("pretrained", "pre-trained MAE")):
        spread, own = rise(arm, "std") - rise("vit-matched", "std"), rise(arm)
        claims[f"Figure 1(a): the {name}'s std grows faster", "MAE minus ViT"] = spread
        claims[f"Figure 1(b): the {name} over-smooths less", "ViT minus MAE"] = vit - own
        spare = FLAT_THRESHOLD - abs(own)
        margin = f"{FLAT_THRESHOLD} minus its absolute change"
        claims[f"Figure 1(b): the {name}'s similarity is flat", margin] = spare
    for measure, name in (("beta_qk", "beta QK"), ("beta_v", "beta V")):
        if betas := trial.curves.get(("pretrained", measure)):
            share = fmean(beta > 1 for beta in betas)
            claims[f"Figure 2: most layers have {name} > 1", "fraction minus 0.5"] = share - 0.5
    return claims


def measure(cfg: Plan, trials: list[Trial], out: Path) -> None:
    """Figures 1 and 2 of each shape. The deepest one's stand in `out` itself."""
    shapes = by_shape(trials)
    for seeds in shapes:
        folder = out if seeds is shapes[-1] else out / seeds[0].shape.replace(" ", "")
        examples = tuple(arm for arm in seeds[0].arms if arm.startswith("example-"))
        drawn = DRAWN if len(shapes) > 1 else FIGURE_1
        arms = [(t, arm) for arm in drawn + examples for t in seeds]
        dashed = [ARMS["pretrained"].title, ARMS["untrained"].title]
        analyze("figure1", arms, folder, dashed=dashed, data=cfg.data, device=cfg.device)
        for vit, place, suffix in [("vit-matched", "", ""), ("vit-decay", "decay", " unequal")]:
            if vit in seeds[0].runs:
                pairs = [(t, arm) for t in seeds for arm in ("pretrained", vit)]
                analyze("figure2", pairs, folder / place, suffix)


def report_accuracy(report: Report, trials: list[Trial]) -> None:
    """Like the paper's Table 3, with the shapes as columns."""

    def cell(scores: list[float]) -> str:
        spread = f" ({min(scores):.2f} to {max(scores):.2f})" if len(scores) > 1 else ""
        return f"{fmean(scores):.2f}{spread}"

    shapes, rows = by_shape(trials), []
    for arm in SCORED:
        rows.append([f"{ARMS[arm].title} (%)", *(cell([t.score(arm) for t in x]) for x in shapes)])
    for arm in ("vit", "mae"):
        flops = [seeds[0].flops(arm) for seeds in shapes]
        cells = [f"{each / 1e12:.3g} ({each / flops[0]:.2f}x)" for each in flops]
        rows.append([f"{ARMS[arm].title}: training TFLOP", *cells])
    report.add("## Accuracy", ACCURACY.format(**trials[0].result("mae")))
    report.table(["Depth x width", *(seeds[0].shape for seeds in shapes)], rows, show=True)
    report.add(method(len(shapes[0])))
    scored = [
        (t, arm)
        for t in trials
        for arm in t.arms
        if arm != "untrained" and "score" in t.result(arm)
    ]
    results = [(arm, *t.key, t.score(arm), t.flops(arm)) for t, arm in scored]
    report.csv("results", "arm,depth,width,seed,score,train_flops", results)


def report_figures(report: Report, trials: list[Trial]) -> None:
    """At the deepest shape, where over-smoothing should show most."""
    seeds = by_shape(trials)[-1]
    report.add(f"## The paper's claims, at {seeds[0].shape}", CLAIMS)
    report.claims([margins(trial) for trial in seeds])

    report.add("## Figure 1: do the tokens over-smooth?", "![Figure 1](figure1.png)")
    report.add(MATCHING.format(**seeds[0].settings("vit-matched")))
    known = set.intersection(*(set(trial.curves) for trial in seeds))
    names = [m for a, m in seeds[0].curves if a == "mae" and all((b, m) in known for b in FIGURE_1)]
    rows = [
        [f"`{name}`", *(f"{fmean(t.curves[arm, name][-1] for t in seeds):.3f}" for arm in FIGURE_1)]
        for name in names
    ]
    report.table(["At the last layer", *(ARMS[arm].title for arm in FIGURE_1)], rows)
    report.add("## Figure 2: are the MAE's attention weights larger?")
    report.add(FIGURE_2 if ("pretrained", "beta_v") in known else NO_FIGURE_2, "## Training")

    report.losses(trials, ["vit", "pretrained", "mae"])
    report.reconstruction(seeds[0].runs["pretrained"])


ACCURACY = """\
Accuracy on {examples:,} validation images, with the range over seeds. FLOPs include attention and,
for the MAE, pre-training. Ratios are relative to the first shape."""
CLAIMS = (
    "A margin above 0 agrees with the paper. Figure 1's margins compare changes from the first"
    " block to the last, in the tokens' standard deviation (std) or cosine similarity."
)
MATCHING = """\
The matched ViT has the pre-trained MAE's optimizer ({optimizer}), learning rate ({lr:.3g}), weight
decay ({weight_decay:g}) and steps ({steps:,}), and unless the block is CRATE, its initial weights.
It keeps its own batch size and augmentation. The fine-tuned MAE has trained for more steps. That
matters in panel (a), which also grows with the scale of the weights. Shading is
the range over seeds."""
FIGURE_2 = """![Figure 2](figure2.png)

Each beta is a ratio of the pre-trained MAE's weights to the matched ViT's. The paper does not
define (b); here it is the product of the two."""
NO_FIGURE_2 = "This block lacks the separate W_Q, W_K and W_V that the figure compares."
