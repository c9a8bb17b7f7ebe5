"""The eight GLUE tasks of the paper's Table 4, read from the official TSV files."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from bamboo import UserError
from bamboo.datasets.hashing import hash_json
from bamboo.datasets.label_parser import Label
from bamboo.datasets.messages import describe_skipped
from bamboo.datasets.metrics import Metric, accuracy, f1_and_accuracy, matthews, spearman
from bamboo.datasets.tables import parse_delimited_table, read_lines
from bamboo.text.labeled import LabeledTexts, build_text_split
from bamboo.text.table_splits import TextRow


@dataclass
class GlueTask:
    directory_name: str
    columns: tuple[str, ...]  # the texts, then the label
    classes: tuple[str, ...]  # empty for regression
    metric: Metric
    epochs: int  # as in the paper
    class_meanings: tuple[str, ...] = ()  # what pretrained models call the classes 0 and 1
    validation_splits: tuple[str, ...] = ("dev",)
    header: tuple[str, ...] | None = None  # for files that have no header row
    has_malformed_rows: bool = False  # in the official files


GLUE_TASKS = {
    "cola": GlueTask(
        directory_name="CoLA",
        columns=("text", "label"),
        classes=("0", "1"),
        metric=matthews,
        epochs=10,
        class_meanings=("unacceptable", "acceptable"),
        header=("source", "label", "mark", "text"),
    ),
    "mnli": GlueTask(
        directory_name="MNLI",
        columns=("sentence1", "sentence2", "gold_label"),
        classes=("contradiction", "entailment", "neutral"),
        metric=accuracy,
        epochs=3,
        validation_splits=("dev_matched", "dev_mismatched"),
    ),
    "mrpc": GlueTask(
        directory_name="MRPC",
        columns=("#1 String", "#2 String", "Quality"),
        classes=("0", "1"),
        metric=f1_and_accuracy,
        epochs=10,
        class_meanings=("not_equivalent", "equivalent"),
    ),
    "qnli": GlueTask(
        directory_name="QNLI",
        columns=("question", "sentence", "label"),
        classes=("entailment", "not_entailment"),
        metric=accuracy,
        epochs=3,
    ),
    "qqp": GlueTask(
        directory_name="QQP",
        columns=("question1", "question2", "is_duplicate"),
        classes=("0", "1"),
        metric=f1_and_accuracy,
        epochs=3,
        class_meanings=("not_duplicate", "duplicate"),
        has_malformed_rows=True,
    ),
    "rte": GlueTask(
        directory_name="RTE",
        columns=("sentence1", "sentence2", "label"),
        classes=("entailment", "not_entailment"),
        metric=accuracy,
        epochs=10,
    ),
    "sst-2": GlueTask(
        directory_name="SST-2",
        columns=("sentence", "label"),
        classes=("0", "1"),
        metric=accuracy,
        epochs=3,
        class_meanings=("negative", "positive"),
    ),
    "sts-b": GlueTask(
        directory_name="STS-B",
        columns=("sentence1", "sentence2", "score"),
        classes=(),
        metric=spearman,
        epochs=10,
    ),
}


def list_entries(directory: Path) -> dict[str, Path]:
    """Return the entries of `directory` by lowercase name, or none if it is not a directory."""
    if not directory.is_dir():
        return {}
    return {path.name.lower(): path for path in directory.iterdir()}


def find_glue_tasks(directory: str, requested: Sequence[str]) -> list[str]:
    """Return the `requested` tasks, or else all those that have a subdirectory in `directory`."""
    entries = list_entries(Path(directory))
    available = [task for task in GLUE_TASKS if task in entries]
    tasks = list(dict.fromkeys(task.lower() for task in requested or available))
    if not tasks or not set(tasks) <= set(available):
        raise UserError(f"{directory} has directories for {available or 'no GLUE task'}")
    return tasks


def read_glue_rows(path: Path, task: GlueTask, notes: list[str]) -> list[TextRow]:
    """Read one official file, in which quotes are ordinary text."""
    lines = list(read_lines(path))
    if not any(map(str.strip, lines)):
        raise UserError(f"{path} has no rows")
    if task.has_malformed_rows:
        tab_count = next(filter(str.strip, lines)).count("\t")
        malformed_lines = []
        for index, line in enumerate(lines):
            if line.strip() and line.count("\t") != tab_count:
                malformed_lines.append(index + 1)
                lines[index] = "\n"
        notes += describe_skipped(malformed_lines, f"malformed row(s) of {path}, at line")
    table = parse_delimited_table(path, lines, 0, "\t", quoted=False, header=task.header)
    rows = table.select_columns(task.columns)
    return [TextRow(cells[:-1], Label(cells[-1], path, number)) for number, cells in rows]


def load_glue(task: str, source: str | None) -> LabeledTexts:
    """Load `task` from `source`, which is its directory or the directory of all tasks."""
    glue_task = GLUE_TASKS[task]
    name = glue_task.directory_name
    if source is None:
        raise UserError(f"--task {task} needs --data, the directory that contains GLUE's {name}/")
    directory = list_entries(Path(source)).get(task, Path(source))
    files = list_entries(directory)

    notes: list[str] = []
    splits = []
    for split_name in ("train", *glue_task.validation_splits):
        path = files.get(f"{split_name}.tsv")
        if path is None:
            raise UserError(f"--data {source} has no {name}/{split_name}.tsv")
        rows = read_glue_rows(path, glue_task, notes)
        splits.append(build_text_split(path, rows, glue_task.classes))

    data = LabeledTexts(
        name=name,
        train=splits[0],
        validation_splits=splits[1:],
        classes=list(glue_task.classes),
        metric=glue_task.metric,
        notes=notes,
        is_benchmark=True,
    )
    data.fingerprint = hash_json(data.get_contents())
    return data
