"""Train a vision transformer (ViT) from scratch on class labels: the paper's supervised baseline.

    python train_vit.py                       a few minutes, on the bundled Fashion-MNIST
    torchrun --nproc-per-node 8 train_vit.py --recipe paper --data imagenet/

With the same seed and shape, its encoder starts from the same weights as pretrain_mae.py's.
"""

import copy
import math
from collections import defaultdict
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import nn

from bamboo.blocks.registry import get_block_encoder_class, get_block_vit_defaults, list_block_names
from bamboo.images.data import load_image_data
from bamboo.model_checks import check_config
from bamboo.run import Run
from bamboo.train.batches import BatchDataset
from bamboo.train.cli import run_cli
from bamboo.train.distributed import all_gather_list, all_reduce_mean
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
from model import PAPER_SHAPES, Classifier, Config, ImageConfig, get_default_head_count
lazy from analyze import watch  # a lazy import (Python 3.15) runs on first use, here by --watch


@dataclass
class Settings(CommonSettings):
    """The hyperparameters. Each field is a flag, and the defaults are the `quick` recipe.

    `flag` takes a default, a help text and a valid range. CommonSettings adds seed, recipe, size,
    precision, micro_batch, workers, out and the other settings that every script has.
    """

    depth: int = flag(12, "number of transformer blocks", minimum=1, maximum=1024, group="model")
    width: int = flag(64, "hidden size", minimum=4, maximum=16384)
    heads: int | None = flag(None, "attention heads (default: width / 64, at least 4)", minimum=1)
    block: str = flag("standard", f"block type: {', '.join(list_block_names())}")
    norm: Literal["pre", "post"] = flag("pre", "pre-LN or post-LN")
    shrink_branches: bool = flag(True, "scale residual projections by 1 / sqrt(2 depth) at init")
    drop_path: float = flag(0.0, "stochastic depth rate of the last block", maximum=0.99)
    pool: Literal["mean", "class"] = flag("mean", "the head's input: mean pooling or class token")

    steps: int = flag(2400, "number of optimizer steps", group="optimization")
    epochs: float | None = flag(None, "number of epochs, instead of --steps")
    batch_size: int = flag(64, "batch size over all ranks", minimum=1, maximum=2**20)
    optimizer: OptimizerName = flag("muon", "muon uses AdamW for all but the blocks' matrices")
    lr: float = flag(5e-3, "peak learning rate; only the default scales with width", maximum=1e30)
    warmup: float = flag(0.1, "fraction of the steps with linear warmup", maximum=1)
    schedule: Literal["cosine", "linear"] = flag("cosine", "learning-rate decay after warmup")
    final_lr: float = flag(0.0, "learning rate at the end of the decay", maximum=1e30)
    damp_depth: bool = flag(False, "lower the learning rate of biases, norms and `out` with depth")
    weight_decay: float = flag(0.2, "decoupled weight decay, on matrices only", maximum=1e3)
    beta2: float = flag(0.95, "Adam's beta2", maximum=0.99999)
    clip: float = flag(0.0, "maximum gradient norm; 0 disables gradient clipping")
    label_smoothing: float = flag(0.1, "label smoothing", maximum=1)
    ema: float = flag(0.0, "also evaluate an EMA of the weights, with this decay", maximum=1)

    data: str | None = flag(None, "see docs/data.md (default: bundled Fashion-MNIST)", group="data")
    tuning: bool = flag(False, "validate on part of the training split, to tune hyperparameters")
    image_size: int | None = flag(
        None, "image size in pixels (default: the data's, up to 64)", minimum=2, maximum=2048
    )
    patch: int | None = flag(None, "patch size (default: 1/4 or 1/8 of the image)", minimum=1)
    pack: int | None = flag(None, "cache decoded images at this size", minimum=8, maximum=4096)
    crop_area: float = flag(1.0, "minimum area of the random resized crop", minimum=0.01, maximum=1)
    flip: bool | None = flag(None, "random horizontal flip (default: Fashion-MNIST and CIFAR-10)")
    randaugment: float = flag(0.0, "RandAugment magnitude; 0 disables it", maximum=10)
    erase: float = flag(0.0, "probability of random erasing", maximum=1)
    mixup: float = flag(0.4, "Mixup alpha; 0 disables it", maximum=100)
    cutmix: float = flag(0.0, "CutMix alpha; 0 disables it", maximum=100)


def get_quick_recipe(flags: Flags) -> Flags:
    """Return the default learning rate, scaled for another --width or --optimizer.

    It goes as 1 / sqrt(width) for Muon, and as `adamw_factor` (a tuned constant) / width for AdamW.
    """
    cfg = Settings(**flags)
    factor = get_lr_factor(cfg.optimizer, cfg.width, adamw_factor=0.4)
    default_factor = get_lr_factor(Settings.optimizer, Settings.width, adamw_factor=0.4)
    return {"lr": Settings.lr * factor / default_factor}


def get_paper_recipe(flags: Flags) -> Flags:
    """The paper follows MAE's recipe for training from scratch (He et al., Table 11)."""
    size = flags.get("size", "base")
    batch_size = flags.get("batch_size", 4096)
    epochs = 300 if size == "base" else 200
    return dict(
        PAPER_SHAPES[size],
        size=size,
        shrink_branches=False,
        drop_path=0.1 if size == "base" else 0.2,
        epochs=epochs,
        batch_size=batch_size,
        optimizer="adamw",
        lr=1e-4 * batch_size / 256,
        warmup=20 / epochs,
        weight_decay=0.3,
        beta2=0.95,
        label_smoothing=0.1,
        ema=0.9999,
        image_size=224,
        patch=14 if size == "huge" else 16,
        crop_area=0.08,
        flip=True,
        randaugment=9,
        mixup=0.8,
        cutmix=1.0,
    )


def parse_settings(argv: list[str] | None) -> Settings:
    """Merge the defaults, the recipe and the flags. Each overrides the one before."""
    flags = parse_flags(Settings, __doc__, argv)
    flags = PAPER_SHAPES.get(flags.get("size", ""), {}) | flags  # --size sets depth and width
    requested = Settings(**flags)
    if requested.recipe == "paper":
        recipe = get_paper_recipe(flags)
    else:
        recipe = get_quick_recipe(flags)
    recipe |= get_block_vit_defaults(requested.block)  # empty for the standard block
    return Settings(**(recipe | flags))


def build_vit(cfg: Settings, image_config: ImageConfig, class_count: int) -> Classifier:
    config = Config(
        depth=cfg.depth,
        width=cfg.width,
        heads=cfg.heads or get_default_head_count(cfg.width),
        block=cfg.block,
        norm=cfg.norm,
        drop_path=cfg.drop_path,
    )
    check_config(config, token_count=1 + image_config.grid**2)
    torch.manual_seed(cfg.seed)
    encoder_class = get_block_encoder_class(cfg.block)  # ImageEncoder, for the standard block
    vit = Classifier(encoder_class(config, image_config), class_count, cfg.pool)
    if cfg.shrink_branches:
        vit.encoder.transformer.scale_residual_init()
    return vit


def get_lr(step: int, cfg: Any) -> float:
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


@torch.no_grad()
def update_ema(ema_model: nn.Module, model: nn.Module, decay: float) -> None:
    """ema = decay x ema + (1 - decay) x weights"""
    for ema_parameter, parameter in zip(ema_model.parameters(), model.parameters(), strict=True):
        ema_parameter.lerp_(parameter, 1 - decay)


def evaluate(vit: Classifier, dataset: BatchDataset, loader: Loader) -> dict[str, float]:
    """Return the cross-entropy without label smoothing, and `score`, the accuracy in percent."""
    losses = []
    accuracies = []
    labels = []
    with eval_mode(vit):
        for batch in loader.iterate_evaluation(dataset):
            logits = vit(batch.inputs)
            is_correct = logits.argmax(dim=1) == batch.labels
            losses += F.cross_entropy(logits, batch.labels, reduction="none").tolist()
            accuracies += (100.0 * is_correct).tolist()
            labels += batch.labels.tolist()
    metrics = average_metrics(expected_count=len(dataset), val_loss=losses, score=accuracies)

    # These two show whether the model ignores a rare class.
    all_labels = all_gather_list(labels)  # of every rank
    all_accuracies = all_gather_list(accuracies)
    accuracies_by_class = defaultdict(list)
    for label, accuracy in zip(all_labels, all_accuracies, strict=True):
        accuracies_by_class[label].append(accuracy)
    largest_class_size = max(len(values) for values in accuracies_by_class.values())
    metrics["balanced_accuracy"] = fmean(fmean(values) for values in accuracies_by_class.values())
    metrics["majority_baseline"] = 100 * largest_class_size / len(all_labels)
    return metrics


def main(argv: list[str] | None = None) -> Path:
    cfg = parse_settings(argv)
    runtime = init_runtime(cfg)  # the device, the precision and the process group
    data = load_image_data(cfg, use_labels=True)
    if cfg.epochs is not None:
        cfg.steps = math.ceil(cfg.epochs * len(data.train) / cfg.batch_size)

    vit = build_vit(cfg, data.image_config, len(data.classes))
    model = runtime.prepare_model(vit)  # the device, torch.compile, and DDP
    ema_model = copy.deepcopy(vit) if cfg.ema else None
    optimizer = make_optimizer(
        vit,
        cfg.optimizer,
        lr=cfg.lr,
        weight_decay=cfg.weight_decay,
        beta2=cfg.beta2,
        use_bf16=runtime.use_bf16,
        get_lr_scale=partial(get_depth_lr_scale, depth=cfg.depth) if cfg.damp_depth else None,
        no_decay=["encoder.class_token", "encoder.positions"],
    )

    example = torch.zeros(1, *data.image_config.shape, device=runtime.device)
    micro_batch_size = cfg.micro_batch or estimate_micro_batch_size(vit, example)
    loader = Loader(runtime.device, micro_batch_size, cfg.workers)

    with Run(  # owns the output directory, and resumes from the checkpoint in it
        __file__,
        cfg,
        runtime,
        kind="classifier",
        model=vit,
        optimizer=optimizer,
        data=data,
        flops_per_example=3 * count_flops(vit, example),  # backward costs two forward passes
        extra_state={"ema": ema_model},
    ) as run:
        steps = range(run.step, cfg.steps)
        for step, micro_batches in loader.iterate_training(data.train, steps, cfg.batch_size):
            set_lr(optimizer, get_lr(step, cfg))
            step_loss = torch.zeros((), device=runtime.device)
            for batch in micro_batches:  # gradient accumulation; on a laptop there is just one
                torch.manual_seed(batch.derive_seed(cfg.seed))  # so that a resume is exact
                with runtime.sync_gradients(model, batch.is_last):  # DDP's no_sync, until the last
                    with runtime.autocast():
                        logits = model(batch.inputs)  # (B, classes)
                    # With Mixup or CutMix, the labels are (B, classes) probabilities.
                    loss = F.cross_entropy(
                        logits.float(), batch.labels, label_smoothing=cfg.label_smoothing
                    )
                    loss = loss * batch.weight  # this micro-batch's fraction of the batch
                    loss.backward()
                step_loss += loss.detach()
            if cfg.clip:
                nn.utils.clip_grad_norm_(vit.parameters(), cfg.clip)
            optimizer.step()
            optimizer.zero_grad()
            if ema_model is not None:
                update_ema(ema_model, vit, cfg.ema)

            run.log(loss=all_reduce_mean(step_loss))
            if run.should_evaluate():
                run.log(**evaluate(vit, data.validation, loader))
            if run.should_watch():
                watch(vit.encoder, data.validation, step + 1, run.output_directory)
            run.end_step()  # writes the log and saves a checkpoint, when they are due

        metrics = evaluate(vit, data.validation, loader)  # the paper's baselines use no EMA
        if ema_model is not None:
            metrics["ema_score"] = evaluate(ema_model, data.validation, loader)["score"]
        return run.finish(metrics)


if __name__ == "__main__":
    run_cli(main)
