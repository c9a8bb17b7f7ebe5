"""Print a trained classifier's labels and confidences, as CSV.

    python -m bamboo predict MODEL cat.jpg more-photos/
    python -m bamboo predict MODEL "a fine film" "two hours that I want back"
    python -m bamboo predict MODEL --file sentences.txt

A sentence-pair model takes its texts two at a time, or from a file of tab-separated pairs.
"""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from bamboo import UserError
from bamboo.checkpoint import TextTask
from bamboo.csv_files import format_csv
from bamboo.datasets.tables import HEADER_SEARCH_LINES, TABLE_SUFFIXES, read_columns, read_lines
from bamboo.images.datasets import ValidationImageDataset
from bamboo.images.inputs import collect_image_files, find_image_files
from bamboo.inference import LabelProbabilities, Model
from bamboo.pretrained import HEADS_HELP, PIXELS_HELP
from bamboo.text.glue import GLUE_TASKS
from bamboo.train.batches import BatchDataset
from bamboo.train.cli import run_cli
from bamboo.train.flags import Device, flag, parse_flags, reject_flags
from bamboo.train.loader import Loader
from model import Classifier

BATCH_SIZE = 32
Example = list[str]  # an image's path, a text or a sentence pair
Predictions = dict[int, LabelProbabilities | float]  # by the index of the example


@dataclass
class Settings:
    model: str = flag("", "a run directory, a checkpoint or a pretrained classifier")
    inputs: Sequence[str] = flag((), "image files and directories, or texts")
    file: str | None = flag(None, "a table with the model's text columns, or one input per line")
    encoding: str = flag("utf-8", "text encoding of --file")
    top: int = flag(1, "number of labels to print for each input", minimum=1)
    device: Device | None = flag(None, "(default: the fastest available)")
    pixels: str | None = flag(None, PIXELS_HELP)
    heads: int | None = flag(None, HEADS_HELP, minimum=1)


def read_file_lines(cfg: Settings) -> list[str]:
    """Return the non-blank lines of --file."""
    if not cfg.file:
        return []
    lines = read_lines(Path(cfg.file), cfg.encoding)
    return [line.rstrip("\n") for line in lines if line.strip()]


def get_text_columns(text_task: TextTask | None) -> Sequence[str]:
    if text_task is None:
        return ["text"]
    if text_task.task:
        return GLUE_TASKS[text_task.task].columns[:-1]  # the last column is the label
    return text_task.text_columns or ["text"]


def read_file_examples(cfg: Settings, text_task: TextTask | None) -> list[Example]:
    """Return the texts of --file, which is a table or has one example per line."""
    path = Path(cfg.file or "")
    suffix = path.suffix.lower()
    columns = get_text_columns(text_task)
    is_pair = len(columns) > 1
    lines = read_file_lines(cfg)
    first_column = columns[0].casefold()
    has_header = any(first_column in line.casefold() for line in lines[:HEADER_SEARCH_LINES])
    is_headerless_pairs = is_pair and suffix == ".tsv" and not has_header

    if suffix in TABLE_SUFFIXES and not is_headerless_pairs:
        is_glue = text_task is not None and bool(text_task.task)
        rows = read_columns(path, columns, cfg.encoding, quoted=not is_glue)
        return [row.cells for row in rows]
    if is_pair:
        return [line.split("\t") for line in lines]
    return [[line] for line in lines]


def collect_text_examples(cfg: Settings, text_task: TextTask | None) -> list[Example]:
    """Return the texts on the command line, followed by those of --file."""
    for text in cfg.inputs:
        if os.path.isfile(text) and Path(text).suffix:
            raise UserError(f"{text} is a file, but this model takes texts; give it as --file")

    column_count = len(get_text_columns(text_task))
    examples = []
    for start in range(0, len(cfg.inputs), column_count):
        examples.append(list(cfg.inputs[start : start + column_count]))
    examples += read_file_examples(cfg, text_task)
    for example in examples:
        if len(example) != column_count:
            excerpt = example[0][:60]
            raise UserError(f"this model takes pairs of texts, but {excerpt!r} is not in a pair")
    return examples


@torch.no_grad()
def predict_dataset(
    model: Model, dataset: BatchDataset, example_indices: Sequence[int], top: int
) -> Predictions:
    """Classify `dataset`. `example_indices` has the example at each of its positions."""
    predictions = {}
    loader = Loader(model.device, micro_batch_size=BATCH_SIZE)
    for batch in loader.iterate_evaluation(dataset):
        batch_logits = model.classifier(batch.inputs).cpu()
        for position, logits in zip(batch.positions, batch_logits, strict=True):
            predictions[example_indices[position]] = model.decode_logits(logits, top)
    return predictions


def format_predictions(examples: list[Example], predictions: Predictions) -> str:
    """Return a CSV table with a row for each example and predicted label."""
    input_columns = ["input", "second input"][: len(examples[0])]
    rows: list[list[object]] = [[*input_columns, "label", "confidence"]]
    for index, prediction in sorted(predictions.items()):
        if isinstance(prediction, float):  # a regression value has no confidence
            rows.append([*examples[index], float(f"{prediction:.6g}"), ""])
            continue
        for label, probability in prediction:
            rows.append([*examples[index], label, round(probability, 4)])
    return format_csv(rows)


def main(argv: list[str] | None = None) -> None:
    flags = parse_flags(Settings, __doc__, argv, positional=["model", "inputs"])
    cfg = Settings(**flags)
    if not cfg.file:
        reject_flags(flags, ["encoding"], "inputs on the command line, only to --file")
    if not cfg.inputs and not read_file_lines(cfg):
        raise UserError("give the images or texts to classify, or a --file of them")
    model = Model(cfg.model, cfg.device, cfg.pixels, cfg.heads)
    if model.checkpoint.classes == []:
        reject_flags(flags, ["top"], "a regression model")
    if model.checkpoint.image is None:
        reject_flags(flags, ["pixels"], "a text model")
    elif model.checkpoint.origin != "public":
        reject_flags(flags, ["pixels"], "a model that stores its normalization")
    if cfg.heads and cfg.heads != model.checkpoint.config.heads:
        raise UserError(f"--heads {cfg.heads} differs from the model's own; omit it")

    if isinstance(model.classifier, Classifier):
        files = find_image_files([*cfg.inputs, *read_file_lines(cfg)])
        examples = [[file] for file in files]
        images = collect_image_files(files, model.checkpoint.pixel_conversion)
        image_dataset = ValidationImageDataset(images, model.classifier.encoder.image, cache=False)
        predictions = predict_dataset(model, image_dataset, range(len(files)), cfg.top)
    else:
        examples = collect_text_examples(cfg, model.checkpoint.text_task)
        if not examples:
            raise UserError(f"--file {cfg.file} has no rows")
        text_dataset = model.make_classifier_dataset(examples)
        text_dataset.check_unknown_fraction()
        argument_count = len(cfg.inputs) // len(examples[0])
        for example in examples[:argument_count]:  # other texts must not hide an unknown one
            model.make_classifier_dataset([example]).check_unknown_fraction()
        example_indices = text_dataset.sorted_indices.tolist()
        predictions = predict_dataset(model, text_dataset, example_indices, cfg.top)

    print(format_predictions(examples, predictions), end="")
    unreadable_count = len(examples) - len(predictions)
    if unreadable_count > 0:
        raise UserError(f"{unreadable_count} of {len(examples)} images could not be read")


if __name__ == "__main__":
    run_cli(main, memory_advice="try --device cpu, or a smaller model")
