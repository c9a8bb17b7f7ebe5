"""Reporting a study: from one number a seed to a verdict, and a page of tables and figures."""

import re
import shlex
import textwrap
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from statistics import fmean

from bamboo.analysis.statistics import compute_confidence_half_width
from bamboo.csv_files import write_csv
from bamboo.datasets.hashing import hash_json
from bamboo.files import make_output_directory
from bamboo.outputs import claim_outputs, open_output, write_output_text
from bamboo.plotting.canvas import Canvas, list_figure_files
from bamboo.plotting.charts import Line, Panel, draw_line_chart
from bamboo.studies.arms import Trial, by_shape
from bamboo.studies.plan import Plan
from bamboo.terminal import print_lines

Claims = dict[tuple[str, str], float]  # (claim, how it is measured) -> above 0 if it is right


def claim_report_files(out: str | None, *names: str, figures: Sequence[str] = ()) -> None:
    """Before any run starts, claim `names` and the PNG, SVG and CSV of `figures` in --out."""
    if out:
        claim_outputs(Path(out), [*names, *list_figure_files(*figures, with_csv=True)])


class Report:
    """A Markdown page in the study's folder. The terminal gets its main table and its verdicts.

    If `quiet`, it gets no captions either, and the files are named together at the end.
    """

    def __init__(
        self, cfg: Plan, command: str, trials: list[Trial], title: str, quiet: bool = False
    ) -> None:
        runs = sorted(str(run) for trial in trials for run in trial.runs.values())
        self.folder = Path(cfg.out or f"runs/{command}-{hash_json(runs)}")
        make_output_directory(self.folder)
        typed = shlex.join(["python", "-m", "bamboo", command, *cfg.words]).splitlines()
        self.parts = [f"# {title}", "\n".join(f"    {line}" for line in typed)]  # so it stays text
        self.shown: list[str] = []
        self.quiet, self.written = quiet, list[Path]()
        seeds = len({trial.flags.get("seed") for trial in trials})
        spread = f"Shading is the range over {seeds} seeds." if seeds > 1 else "There is one seed."
        self.method = f"Data: {Path(cfg.data).name if cfg.data else 'bundled dataset'}. {spread}"

    def add(self, *paragraphs: str) -> None:
        self.parts += paragraphs

    def say(self, *paragraphs: str) -> None:
        """On the page, and in the terminal too."""
        self.add(*paragraphs)
        self.shown += [line for part in paragraphs for line in [*wrapped(part), ""]]

    def table(
        self, header: Sequence[str], rows: Iterable[Sequence[str]], show: bool = False
    ) -> None:
        lines = [f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows]]
        self.add("\n".join(lines))
        self.shown += [*lines, ""] if show else []

    def claims(self, by_seed: Sequence[Claims], show: bool = True) -> None:
        margins = {claim: [seed[claim] for seed in by_seed] for claim in by_seed[0]}
        rows = [[*claim, with_interval(x, "+.3f"), verdict(x)] for claim, x in margins.items()]
        self.table(["Claim", "Margin", "Value", "Verdict"], rows)
        self.shown += [f"{row[0]:<66} {row[-1]}" for row in rows if show]

    def figure(self, name: str, title: str, panels: list[Panel], *caption: str) -> None:
        self.picture(name, title, draw_line_chart(title, panels, [*caption, self.method]))

    def picture(self, name: str, title: str, slide: Canvas) -> None:
        slide.save(self.folder / name, print_paths=not self.quiet)
        self.written += [self.folder / f"{name}.png", self.folder / f"{name}.svg"]
        self.add(f"![{title}]({name}.png)")

    def csv(self, name: str, header: str, rows: Iterable[Sequence[object]]) -> None:
        write_csv(path := self.folder / f"{name}.csv", header.split(","), rows)
        self.wrote(path)

    def reconstruction(self, mae: Path) -> None:
        with open_output(path := self.folder / "reconstruction.png") as file:
            file.write((mae / path.name).read_bytes())
        self.wrote(path)
        self.add("![Original, masked and reconstructed images](reconstruction.png)")

    def wrote(self, path: Path) -> None:
        self.written.append(path)
        if not self.quiet:
            print_lines(f"wrote {path}")

    def losses(self, trials: list[Trial], arms: Sequence[str], *caption: str) -> None:
        """The training loss of each arm and shape, to hold another run against."""
        rows, panels = [], []
        for arm in arms:
            lines, own = [], [trial for trial in trials if arm in trial.arms]
            for seeds in by_shape(own):
                logs = [{entry["step"]: entry["loss"] for entry in t.log(arm)} for t in seeds]
                steps = sorted(set.intersection(*map(set, logs)))
                losses = [[round(log[step], 4) for step in steps] for log in logs]
                lines.append(Line(seeds[0].shape, steps, losses))
                for step, *each in zip(steps, *losses, strict=True):
                    rows.append((arm, *seeds[0].key[:2], step, min(each), max(each)))
            panels.append(Panel(own[0].arms[arm].title, "training loss", lines, "step"))
        self.csv("losses", "arm,depth,width,step,lowest,highest", rows)
        names = "Each line is labeled with its depth x width."
        self.figure("losses", "Training losses", panels, *caption, names)

    def write(self, name: str) -> Path:
        write_output_text(path := self.folder / name, "\n\n".join(self.parts) + "\n")
        print_lines("", *self.shown, f"Report: {path}")
        if self.quiet:
            print_lines(*wrapped(f"Other files: {', '.join(path.name for path in self.written)}"))
        return self.folder


def over_depth(
    title: str, y_label: str, trials: list[Trial], values: Mapping[str, Callable[[Trial], float]]
) -> Panel:
    """A line for each of `values`."""
    shapes, lines = by_shape(trials), []
    for label, value in values.items():
        rows = [list(map(value, seed)) for seed in zip(*shapes, strict=True)]
        lines.append(Line(label, [x[0].key[0] for x in shapes], rows, label == "untrained"))
    return Panel(title, y_label, lines, "depth, at equal compute")


def ends(panel: Panel) -> str:
    """For the caption of a panel over depth."""
    told = [
        f"{line.label} goes from {fmean(y[0] for y in line.ys):.3g} at {line.x[0]} layers"
        f" to {fmean(y[-1] for y in line.ys):.3g} at {line.x[-1]}"
        for line in panel.lines
    ]
    return f"Measured {panel.y_label}: {'; '.join(told)}."


def verdict(values: Sequence[float]) -> str:
    """From one margin a seed: does the 95% interval of their mean lie to one side of 0?"""
    mean = fmean(values)
    if len(values) == 1:
        return "one seed: " + ("a tie" if mean == 0 else "as claimed" if mean > 0 else "against")
    if abs(mean) <= compute_confidence_half_width(values):
        return "inconclusive"
    return "holds" if mean > 0 else "does not hold"


def with_interval(values: Sequence[float], style: str) -> str:
    interval = (
        f" ± {compute_confidence_half_width(values):{style.lstrip('+')}}" if len(values) > 1 else ""
    )
    return f"{fmean(values):{style}}{interval}"


def method(seeds: int) -> str:
    if seeds == 1:
        return (
            "This is one seed; another may give the opposite result. For verdicts, add `--seeds 3`."
        )
    return (
        f"Each value is the mean over {seeds} seeds, with its 95% confidence interval "
        "(Student's t). A claim\nholds if the interval of its margin is above 0, and does not hold "
        "if it is below. The interval covers\nthe variation over seeds, not over datasets."
    )


def wrapped(text: str) -> list[str]:
    return textwrap.wrap(text, 100, break_on_hyphens=False)


def plain(text: str) -> str:
    """Keep Markdown from reading a user's text as markup."""
    return re.sub(r"([\\`*_\[\]<>|&~])", r"\\\1", " ".join(text.split()))
