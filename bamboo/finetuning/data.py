"""The labeled images or texts that finetune.py trains on, behind one interface."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from bamboo import UserError
from bamboo.checkpoint import Checkpoint, TextTask, get_data_fingerprint, load_resumed_checkpoint
from bamboo.datasets.info import DataInfo
from bamboo.datasets.metrics import Metric, accuracy
from bamboo.finetuning.heads import get_head_labels, match_head_to_directories
from bamboo.finetuning.leakage import exclude_training_examples
from bamboo.images.data import build_image_data, choose_image_config, load_run_splits
from bamboo.images.datasets import ValidationImageDataset
from bamboo.pretrained import load_tokenizer, reject_default_data
from bamboo.text.classification import ShuffledTextClassificationDataset, TextClassificationDataset
from bamboo.text.glue import load_glue
from bamboo.text.labeled import LabeledTexts, load_labeled_texts
from bamboo.train.batches import BatchDataset

MAX_CALIBRATION_EXAMPLES = 4096
GLUE_MAX_LENGTH = 128


@dataclass
class TaskData:
    train: BatchDataset
    validation_splits: Sequence[BatchDataset]  # MNLI has two, whose scores are averaged
    calibration: BatchDataset  # for a probe: some training examples, without augmentation
    classes: list[str]  # empty in regression
    metric: Metric
    max_length: int  # the most tokens in an example
    typical_input: Tensor  # a batch of one, to count FLOPs on
    largest_input: Tensor  # and to measure memory on
    info: DataInfo


def load_task_data(cfg: Any, init: Checkpoint) -> TaskData:
    """Load --data for the model `init`. Under --eval-only the training split is empty."""
    if cfg.eval_only:
        reject_default_data(init, cfg.init, cfg.data, "--data")
    if init.image is not None:
        return load_image_task(cfg, init)
    return load_text_task(cfg, init)


def load_image_task(cfg: Any, init: Checkpoint) -> TaskData:
    splits = load_run_splits(cfg, init, eval_only=cfg.eval_only)
    splits.validation = exclude_training_examples(init, splits, splits.validation, cfg.eval_only)
    if cfg.eval_only:
        head_classes = match_head_to_directories(init, splits.validation.classes)
        classes = splits.assign_class_indices(head_classes)
        splits.train = splits.train[:0]
    else:
        classes = splits.assign_class_indices()

    config = choose_image_config(cfg, splits, init)
    data = build_image_data(cfg, splits, config, classes)
    calibration_images = splits.train[splits.train.get_spaced_indices(MAX_CALIBRATION_EXAMPLES)]
    example = torch.zeros(1, *config.shape)
    return TaskData(
        train=data.train,
        validation_splits=[data.validation],
        calibration=ValidationImageDataset(calibration_images, config, cache=False),
        classes=classes,
        metric=accuracy,
        max_length=1 + config.grid**2,
        typical_input=example,
        largest_input=example,
        info=data.info,
    )


def load_text_task(cfg: Any, init: Checkpoint) -> TaskData:
    if init.config.causal and cfg.pool == "class":
        raise UserError("the first token of a causal model sees no text; use --pool mean")
    tokenizer = load_tokenizer(init)
    max_length = choose_max_length(cfg, init)
    texts = load_texts(cfg, init)
    if cfg.label_smoothing and not texts.classes and not cfg.resume:
        raise UserError(f"--label-smoothing {cfg.label_smoothing} does not apply to regression")

    train = ShuffledTextClassificationDataset(
        texts.train, tokenizer, max_length, batch_size=cfg.batch_size, seed=cfg.seed
    )
    validation_splits = [
        TextClassificationDataset(split, tokenizer, max_length) for split in texts.validation_splits
    ]
    truncated_count = 0
    for dataset in (train, *validation_splits):
        dataset.check_unknown_fraction()
        truncated_count += dataset.truncated_count
    if truncated_count:
        texts.notes.append(f"{truncated_count:,} text(s) were truncated to {max_length} tokens")

    calibration_texts = texts.train[:0]
    if cfg.probe and texts.train:
        stride = math.ceil(len(texts.train) / MAX_CALIBRATION_EXAMPLES)
        calibration_texts = texts.train[::stride]
    lengths = (validation_splits[0] if cfg.eval_only else train).lengths.clip(min=1)
    return TaskData(
        train=train,
        validation_splits=validation_splits,
        calibration=TextClassificationDataset(calibration_texts, tokenizer, max_length),
        classes=texts.classes,
        metric=texts.metric,
        max_length=max_length,
        typical_input=torch.zeros(1, round(lengths.mean()), 2, dtype=torch.long),
        largest_input=torch.zeros(1, int(lengths.max()), 2, dtype=torch.long),
        info=describe_texts(cfg, init, texts, max_length),
    )


def choose_max_length(cfg: Any, init: Checkpoint) -> int:
    assert init.text is not None
    if cfg.length is not None:
        if cfg.length > init.text.length:
            raise UserError(f"--length {cfg.length} exceeds the model's {init.text.length}")
        return cfg.length
    if cfg.task:
        return min(GLUE_MAX_LENGTH, init.text.length)
    return init.text.length


def load_texts(cfg: Any, init: Checkpoint) -> LabeledTexts:
    if cfg.task:
        texts = load_glue(cfg.task, cfg.data)
    else:
        texts = load_tables(cfg, init)
    if not texts.train and not cfg.eval_only:
        raise UserError(f"--data {cfg.data} has no training rows beside its validation split")
    texts.validation_splits = [
        exclude_training_examples(init, texts, split, cfg.eval_only)
        for split in texts.validation_splits
    ]
    if cfg.eval_only:
        texts.train = texts.train[:0]
    return texts


def load_tables(cfg: Any, init: Checkpoint) -> LabeledTexts:
    """Load --data. A resumed or evaluated model keeps its classes, and its split of that data."""
    resumed = load_resumed_checkpoint(cfg)
    fingerprints = [get_data_fingerprint(resumed), get_data_fingerprint(init)]
    trained_model = init if cfg.eval_only else resumed
    load = partial(
        load_labeled_texts,
        cfg.data,
        text_columns=cfg.text_columns or ["text"],
        label_column=cfg.label_column or "label",
        regression=cfg.regression,
        encoding=cfg.encoding,
        previous_fingerprints=fingerprints,
        label_scale=init.label_scale if cfg.eval_only else None,
    )
    classes = get_head_labels(init) if cfg.eval_only else None
    if trained_model is not None and trained_model.identity is not None:
        with suppress(UserError):
            texts = load(classes=trained_model.classes, is_legacy=True)
            if texts.fingerprint == get_data_fingerprint(trained_model):
                return texts
    return load(classes=classes, pretraining_hashes=init.data_record.unlabeled_hashes)


def describe_texts(cfg: Any, init: Checkpoint, texts: LabeledTexts, max_length: int) -> DataInfo:
    return DataInfo(
        name=texts.name,
        fingerprints={"data": texts.fingerprint},
        training_hashes=texts.train.hashes,
        is_labeled=True,
        summary=texts.summarize(),
        resolved_settings={"length": max_length},
        checkpoint_fields={
            "classes": texts.classes,
            "label_scale": texts.label_scale,
            "text_task": TextTask(cfg.task, cfg.text_columns, cfg.label_column, max_length),
            "tokenizer": init.tokenizer,
        },
    )
