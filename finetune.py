"""Fine-tune a pre-trained encoder on labeled images or text.

    python finetune.py --init MODEL                 train all of it, with layer-wise decay
    python finetune.py --init MODEL --probe         linear probe: train only a linear head
    python finetune.py --init MODEL --eval-only     evaluate a classifier
    python finetune.py --init facebook/vit-mae-base --data photos/
    python finetune.py --init google-bert/bert-base-uncased --task mrpc --data glue/
    python finetune.py --init MODEL --data reviews.csv --text-columns review --label-column stars
    torchrun --nproc-per-node 8 finetune.py --init MODEL --recipe paper --data imagenet/

MODEL is a run directory, a checkpoint, a Hugging Face directory or a name on the Hugging Face Hub.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Literal

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bamboo import UserError, pretrained
from bamboo.checkpoint import Checkpoint
from bamboo.datasets.metrics import balanced_accuracy, majority_baseline
from bamboo.finetuning.data import TaskData, load_task_data
from bamboo.finetuning.heads import restore_head
from bamboo.finetuning.settings import get_default_pool, get_eval_only_flags, reject_unused_flags
from bamboo.model_checks import check_memory
from bamboo.run import Run
from bamboo.text.glue import GLUE_TASKS
from bamboo.train.batches import BatchDataset
from bamboo.train.cli import run_cli
from bamboo.train.distributed import all_gather_list, all_reduce_mean, print_rank0
from bamboo.train.evaluation import average_metrics
from bamboo.train.flags import CommonSettings, Flags, flag, parse_flags
from bamboo.train.loader import Loader
from bamboo.train.optimizers import (
    OptimizerName,
    get_depth_lr_scale,
    get_lr_factor,
    make_optimizer,
    set_lr,
)
from bamboo.train.profiling import count_flops, estimate_micro_batch_size
from bamboo.train.runtime import eval_mode, init_runtime
from model import Classifier, TextClassifier
lazy from analyze import watch  # a lazy import (Python 3.15) runs on first use, here by --watch

AnyClassifier = Classifier | TextClassifier
GlueTaskName = Literal["cola", "mnli", "mrpc", "qnli", "qqp", "rte", "sst-2", "sts-b"]


@dataclass
class Settings(CommonSettings):
    """The hyperparameters. Each field is a flag, and the defaults are `quick` for images.

    `flag` takes a default, a help text and a valid range. CommonSettings adds seed, recipe, size,
    precision, micro_batch, workers, out and the other settings that every script has.
    """

    init: str | None = flag(None, "the model to start from", group="model")
    probe: bool = flag(False, "linear probe: freeze the encoder and train a linear head")
    eval_only: bool = flag(False, "evaluate the classifier in --init, and train nothing")
    pool: Literal["mean", "class"] | None = flag(
        None, "the head's input: mean pooling or class token (default: the model's, or mean)"
    )
    pixels: str | None = flag(None, pretrained.PIXELS_HELP)
    drop_path: float = flag(0.0, "stochastic depth rate of the last block", maximum=0.99)

    steps: int = flag(2400, "optimizer steps", group="optimization (defaults for images)")
    epochs: float | None = flag(None, "number of epochs, instead of --steps")
    batch_size: int = flag(64, "batch size over all ranks", minimum=1, maximum=2**20)
    optimizer: OptimizerName = flag("muon", "muon uses AdamW for all but the blocks' matrices")
    lr: float = flag(2e-2, "peak learning rate; only the default scales with width", maximum=1e30)
    warmup: float = flag(0.1, "fraction of the steps with linear warmup", maximum=1)
    schedule: Literal["cosine", "linear"] = flag("cosine", "learning-rate decay after warmup")
    final_lr: float = flag(0.0, "learning rate at the end of the decay", maximum=1e30)
    damp_depth: bool = flag(False, "lower the learning rate of biases, norms and `out` with depth")
    weight_decay: float = flag(0.05, "decoupled weight decay, on matrices only", maximum=1e3)
    beta2: float = flag(0.95, "Adam's beta2", maximum=0.99999)
    clip: float = flag(0.0, "maximum gradient norm; 0 disables gradient clipping")
    layer_decay: float = flag(0.65, "layer-wise decay; the default scales with depth", maximum=1)
    label_smoothing: float = flag(0.1, "label smoothing", maximum=1)

    data: str | None = flag(None, "see docs/data.md (default: a bundled dataset)", group="data")

    tuning: bool = flag(False, "validate on part of the training split", group="for an image model")
    image_size: int | None = flag(
        None, "image size in pixels (default: the model's)", minimum=2, maximum=2048
    )
    pack: int | None = flag(None, "cache decoded images at this size", minimum=8, maximum=4096)
    crop_area: float = flag(1.0, "minimum area of the random resized crop", minimum=0.01, maximum=1)
    flip: bool | None = flag(None, "random horizontal flip (default: Fashion-MNIST and CIFAR-10)")
    randaugment: float = flag(0.0, "RandAugment magnitude; 0 disables it", maximum=10)
    erase: float = flag(0.0, "probability of random erasing", maximum=1)
    mixup: float = flag(0.0, "Mixup alpha; 0 disables it", maximum=100)
    cutmix: float = flag(1.0, "CutMix alpha; 0 disables it", maximum=100)

    task: GlueTaskName | None = flag(None, "a GLUE task", group="for a text model")
    text_columns: Sequence[str] | None = flag(None, "one or two text columns (default: text)")
    label_column: str | None = flag(None, "the label column (default: label)")
    regression: bool | None = flag(None, "regression (default: if the labels have fractions)")
    length: int | None = flag(
        None, "maximum sequence length (default: the model's; 128 for GLUE)", minimum=8
    )
    dropout: float = flag(0.0, "dropout on embeddings, attention and branches", maximum=0.9)
    widening: float = flag(0.0, "fraction of the steps with a growing attention window", maximum=1)

    depth: int | None = flag(None, "number of blocks", group="from --init; a flag must match it")
    width: int | None = flag(None, "hidden size")
    heads: int | None = flag(None, pretrained.HEADS_HELP, minimum=1)
    block: str | None = flag(None, "block type")
    norm: str | None = flag(None, "pre-LN or post-LN")
    patch: int | None = flag(None, "patch size")


# --------------------------------------------------------------------------------------------------
# Recipes. Each returns its changes to the defaults above. `init` is the checkpoint in --init, and
# `init.origin` is "quick" for our small models; any other is fully trained.

# Turns off the regularization that the defaults have for fine-tuning on images
NO_REGULARIZATION: Flags = dict(flip=False, cutmix=0.0, label_smoothing=0.0, layer_decay=1.0)


def get_quick_image_recipe(flags: Flags, init: Checkpoint) -> Flags:
    """The defaults are for depth 12 and width 64. Scale them for the shape of `init`."""
    factor = get_lr_factor(Settings(**flags).optimizer, init.config.width, adamw_factor=0.5)
    default_factor = get_lr_factor(Settings.optimizer, 64, adamw_factor=0.5)
    recipe: Flags = dict(
        lr=Settings.lr * factor / default_factor,
        # From the head to the embedding, the same total decay as over 12 blocks and an embedding
        layer_decay=Settings.layer_decay ** (13 / (init.config.depth + 1)),
    )
    if init.origin != "quick":  # it needs fewer steps and a lower learning rate
        recipe |= dict(steps=100, batch_size=16, optimizer="adamw", lr=1e-3, beta2=0.999)
        recipe |= dict(cutmix=0.0)
    return recipe


def get_paper_image_recipe(flags: Flags) -> Flags:
    """The paper's Table 5. We read its "Mixup prob." and "CutMix prob." as MAE's alphas."""
    is_base = flags["size"] == "base"  # the size of --init, unless --size is given
    epochs = 100 if is_base else 50
    return dict(
        drop_path=0.1 if is_base else 0.2,
        epochs=epochs,
        batch_size=1024,
        lr=2e-3,
        warmup=5 / epochs,
        weight_decay=0.05,
        layer_decay=0.65 if is_base else 0.75,
        label_smoothing=0.1,
        randaugment=9,
        erase=0.25,
        mixup=0.8,
        cutmix=1.0,
        # The rest is from MAE (He et al.).
        optimizer="adamw",
        final_lr=1e-6,
        beta2=0.999,
        crop_area=0.08,
        flip=True,
    )


def get_quick_text_recipe(flags: Flags, init: Checkpoint) -> Flags:
    if init.origin != "quick":
        return get_paper_text_recipe(flags) | dict(epochs=3)
    factor = get_lr_factor(Settings(**flags).optimizer, init.config.width, adamw_factor=0.5)
    return dict(
        NO_REGULARIZATION,
        epochs=3,
        batch_size=32,
        lr=2e-3 * factor,
        schedule="linear",
        damp_depth=True,
        clip=1.0,
    )


def get_paper_text_recipe(flags: Flags) -> Flags:
    """Section 5 gives the epochs, the batch size and the learning rate. The rest is BERT's."""
    task = flags.get("task")
    return dict(
        NO_REGULARIZATION,
        epochs=GLUE_TASKS[task].epochs if task else 3,
        batch_size=32,
        optimizer="adamw",
        lr=2e-5,
        warmup=0.1,
        schedule="linear",
        weight_decay=0.01,
        beta2=0.999,
        clip=1.0,
        dropout=0.1,
    )


def get_quick_probe_recipe() -> Flags:
    return dict(
        NO_REGULARIZATION,
        steps=500,
        batch_size=128,
        optimizer="adamw",
        lr=0.1,
        weight_decay=0.0,
        beta2=0.999,
    )


def get_paper_probe_recipe(flags: Flags) -> Flags:
    """The paper has no linear probe. This is MAE's (He et al.)."""
    batch_size = flags.get("batch_size", 16384)
    return dict(
        NO_REGULARIZATION,
        pool="class",
        epochs=90,
        batch_size=batch_size,
        optimizer="lars",
        lr=0.1 * batch_size / 256,
        warmup=10 / 90,
        weight_decay=0.0,
        beta2=0.999,
        crop_area=0.08,
        flip=True,
    )


def select_recipe(flags: Flags, init: Checkpoint) -> Flags:
    requested = Settings(**flags)
    is_image_model = init.image is not None
    if requested.recipe == "paper":
        if requested.probe:
            return get_paper_probe_recipe(flags)
        if is_image_model:
            return get_paper_image_recipe(flags)
        return get_paper_text_recipe(flags)
    if requested.probe:
        return get_quick_probe_recipe()
    if is_image_model:
        return get_quick_image_recipe(flags, init)
    return get_quick_text_recipe(flags, init)


def resolve_settings(flags: Flags, init: Checkpoint) -> Settings:
    """Merge the defaults, the recipe and the flags. Each overrides the one before."""
    requested = Settings(**flags)
    reject_unused_flags(flags, init)  # such as a text flag for an image model
    flags = pretrained.get_inherited_settings(init, flags) | flags  # its depth, width and so on
    if requested.eval_only:
        return Settings(**(NO_REGULARIZATION | get_eval_only_flags(flags, init)))
    if requested.probe:  # a frozen encoder must be deterministic
        flags |= dict(drop_path=0.0, dropout=0.0, widening=0.0)
    defaults: Flags = {"pool": requested.pool or get_default_pool(init)}
    settings = defaults | select_recipe(flags, init) | flags
    if settings["pool"] == "class" and init.pool == "first":
        settings["pool"] = "first"  # the model was trained to use [CLS] without a pooler
    return Settings(**settings)


def count_steps(cfg: Settings, flags: Flags, init: Checkpoint, example_count: int) -> int:
    steps_per_epoch = math.ceil(example_count / cfg.batch_size)
    if cfg.epochs is not None:
        return math.ceil(cfg.epochs * example_count / cfg.batch_size)
    if init.origin != "quick" and "steps" not in flags:
        return max(cfg.steps, steps_per_epoch)  # its short default still sees every example
    return cfg.steps


# --------------------------------------------------------------------------------------------------
# The model


class LinearProbe(nn.Linear):
    """The only trained layer under --probe. It standardizes the frozen encoder's features."""

    def __init__(self, in_features: int, out_features: int) -> None:
        super().__init__(in_features, out_features)
        nn.init.zeros_(self.weight)
        self.mean = nn.Buffer(torch.zeros(in_features))
        self.std = nn.Buffer(torch.ones(in_features))

    def forward(self, features: Tensor) -> Tensor:
        return super().forward((features - self.mean) / self.std)


def build_classifier(cfg: Settings, init: Checkpoint, class_count: int) -> AnyClassifier:
    """Return the encoder of `init` under a new head. With no classes, it predicts one number."""
    assert cfg.pool is not None
    output_count = class_count or 1
    classifier: AnyClassifier
    if init.image is not None:
        encoder = pretrained.load_encoder(init, drop_path=cfg.drop_path)
        pretrained.resize_encoder(encoder, cfg.image_size)
        check_memory(encoder.config, token_count=encoder.image.grid**2)
        torch.manual_seed(cfg.seed)
        classifier = Classifier(encoder, output_count, cfg.pool)
    else:
        encoder = pretrained.load_encoder(init, drop_path=cfg.drop_path, dropout=cfg.dropout)
        torch.manual_seed(cfg.seed)
        classifier = TextClassifier(encoder, output_count, cfg.pool)
    if cfg.probe:
        classifier.requires_grad_(False)
        classifier.head = LinearProbe(encoder.config.width, output_count)
    return classifier


def calibrate_probe(classifier: AnyClassifier, dataset: BatchDataset, loader: Loader) -> None:
    """Measure the features' mean and std once. A BatchNorm would depend on the number of ranks."""
    local_features = []
    with eval_mode(classifier):
        for batch in loader.iterate_evaluation(dataset):
            batch_features = classifier.extract_features(batch.inputs).cpu()
            first_index = batch.positions[0]  # in the dataset
            local_features.append((first_index, batch_features))
    features_in_order = sorted(all_gather_list(local_features), key=lambda pair: pair[0])
    features = torch.cat([batch_features for _, batch_features in features_in_order])
    variance = features.var(dim=0, correction=0)
    classifier.head.get_buffer("mean").copy_(features.mean(dim=0))
    classifier.head.get_buffer("std").copy_((variance + 1e-6).sqrt())


# --------------------------------------------------------------------------------------------------
# Training


def get_layer_lr_scale(name: str, parameter: Tensor, cfg: Settings, depth: int) -> float:
    """Layer-wise decay: 1 for the head, times `cfg.layer_decay` for each layer below."""
    if name.startswith("encoder.transformer.blocks."):
        layer = int(name.split(".")[3])
        distance_from_head = depth - layer
    elif name.startswith("encoder."):  # the embeddings
        distance_from_head = depth + 1
    else:
        distance_from_head = 0
    scale = cfg.layer_decay**distance_from_head
    if cfg.damp_depth:
        scale *= get_depth_lr_scale(name, parameter, depth)
    return scale


def get_lr(step: int, cfg: Settings) -> float:
    """Linear warmup to `cfg.lr`, then cosine or linear decay to `cfg.final_lr`."""
    warmup_steps = cfg.warmup * cfg.steps
    if step < warmup_steps:
        return cfg.lr * min(1, (step + 1) / warmup_steps)
    progress = (step - warmup_steps) / (cfg.steps - warmup_steps)
    if cfg.schedule == "linear":
        decay = 1 - progress
    else:
        decay = (1 + math.cos(math.pi * progress)) / 2
    return cfg.final_lr + (cfg.lr - cfg.final_lr) * decay


def get_attention_window(step: int, cfg: Settings, max_length: int) -> int | None:
    """Return how far a token may attend. --widening gives a classifier pretrain_bert.py's schedule,
    for a fair comparison.
    """
    widening_steps = cfg.widening * cfg.steps
    if step >= widening_steps:
        return None
    return round(max_length ** (step / widening_steps))


def compute_losses(outputs: Tensor, labels: Tensor, label_smoothing: float = 0.0) -> Tensor:
    """Return each example's cross-entropy, or its squared error if `outputs` is (B, 1)."""
    if outputs.shape[1] == 1:
        return (outputs[:, 0] - labels).square()
    return F.cross_entropy(outputs, labels, reduction="none", label_smoothing=label_smoothing)


def evaluate(classifier: AnyClassifier, data: TaskData, loader: Loader) -> dict[str, float]:
    """Return the loss without label smoothing, and `score`, the task's metric in percent."""
    losses = []
    split_results = []  # for each validation split (MNLI has two), its predictions and labels
    for dataset in data.validation_splits:
        predictions = []
        labels = []
        with eval_mode(classifier):
            for batch in loader.iterate_evaluation(dataset):
                outputs = classifier(batch.inputs)
                losses += compute_losses(outputs, batch.labels).tolist()
                batch_predictions = outputs.argmax(dim=1) if data.classes else outputs[:, 0]
                predictions += batch_predictions.tolist()
                labels += batch.labels.tolist()
        all_predictions = np.array(all_gather_list(predictions))
        all_labels = np.array(all_gather_list(labels))
        split_results.append((all_predictions, all_labels))

    example_count = sum(len(dataset) for dataset in data.validation_splits)
    metrics = average_metrics(expected_count=example_count, val_loss=losses)
    metric_functions = {"score": data.metric}
    if data.classes:  # these two show whether the model ignores a rare class
        metric_functions["balanced_accuracy"] = balanced_accuracy
        metric_functions["majority_baseline"] = majority_baseline
    for name, compute_metric in metric_functions.items():
        split_scores = [compute_metric(*result) for result in split_results]
        metrics[name] = 100 * fmean(split_scores)
    return metrics


def main(argv: list[str] | None = None) -> Path:
    flags = parse_flags(Settings, __doc__, argv)
    requested = Settings(**flags)
    if not requested.init:
        raise UserError("--init must name a model, such as an output directory of pretrain_mae.py")
    init = pretrained.open_init(requested)
    cfg = resolve_settings({"init": requested.init} | flags, init)
    runtime = init_runtime(cfg)  # the device, the precision and the process group
    data = load_task_data(cfg, init)
    cfg.steps = count_steps(cfg, flags, init, len(data.train))

    kind = "probe" if cfg.probe else "classifier"
    classifier = build_classifier(cfg, init, len(data.classes))
    restore_head(classifier, init, cfg, kind, data.classes)  # if `init` has one for this task
    model = runtime.prepare_model(classifier)  # the device, torch.compile, and DDP
    depth = init.config.depth
    optimizer = make_optimizer(
        classifier,
        cfg.optimizer,
        lr=cfg.lr,
        weight_decay=cfg.weight_decay,
        beta2=cfg.beta2,
        use_bf16=runtime.use_bf16,
        get_lr_scale=partial(get_layer_lr_scale, cfg=cfg, depth=depth),
        no_decay=["encoder.class_token", "encoder.positions"] if init.image else [],
    )

    largest_input = data.largest_input.to(runtime.device)
    micro_batch_size = cfg.micro_batch or estimate_micro_batch_size(classifier, largest_input)
    loader = Loader(runtime.device, micro_batch_size, cfg.workers)
    forward_flops = count_flops(classifier, data.typical_input.to(runtime.device))
    if cfg.probe and not cfg.eval_only:
        print_rank0(f"linear probe on standardized features, with --pool {cfg.pool}")
        calibrate_probe(classifier, data.calibration, loader)
    elif cfg.layer_decay < 1:
        embedding_scale = cfg.layer_decay ** (depth + 1)
        print_rank0(f"layer-wise decay scales the embedding's --lr by {embedding_scale:.2g}")

    with Run(  # owns the output directory, and resumes from the checkpoint in it
        __file__,
        cfg,
        runtime,
        kind=kind,
        model=classifier,
        optimizer=None if cfg.eval_only else optimizer,
        data=data,
        flops_per_example=forward_flops if cfg.probe else 3 * forward_flops,  # with backward
        init=init,
    ) as run:
        transformer = classifier.encoder.transformer
        steps = range(run.step, cfg.steps)
        for step, micro_batches in loader.iterate_training(data.train, steps, cfg.batch_size):
            set_lr(optimizer, get_lr(step, cfg))
            transformer.attention_window = get_attention_window(step, cfg, data.max_length)
            step_loss = torch.zeros((), device=runtime.device)
            for batch in micro_batches:  # gradient accumulation; on a laptop there is just one
                torch.manual_seed(batch.derive_seed(cfg.seed))  # so that a resume is exact
                with runtime.sync_gradients(model, batch.is_last):  # DDP's no_sync, until the last
                    with runtime.autocast():
                        outputs = model(batch.inputs)  # (B, classes), or (B, 1) in regression
                    losses = compute_losses(outputs.float(), batch.labels, cfg.label_smoothing)
                    loss = losses.mean() * batch.weight  # this micro-batch's fraction of the batch
                    loss.backward()
                step_loss += loss.detach()
            if cfg.clip:
                nn.utils.clip_grad_norm_(classifier.parameters(), cfg.clip)
            optimizer.step()
            optimizer.zero_grad()

            run.log(loss=all_reduce_mean(step_loss))
            if run.should_evaluate():
                run.log(**evaluate(classifier, data, loader))
            if run.should_watch():
                watch(classifier.encoder, data.validation_splits[0], step + 1, run.output_directory)
            run.end_step()  # writes the log and saves a checkpoint, when they are due

        transformer.attention_window = None
        return run.finish(evaluate(classifier, data, loader))


if __name__ == "__main__":
    run_cli(main)
