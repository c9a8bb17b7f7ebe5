"""Contrastive pre-training (SimCLR, Chen et al. 2020): match two augmented views of one image.

    python examples/pretrain_contrastive.py         a few minutes, on the bundled Fashion-MNIST
    torchrun --nnodes 4 --nproc-per-node 8 --node-rank R --master-addr FIRST_MACHINE \\
        examples/pretrain_contrastive.py --recipe paper --data imagenet/

Like classification, it makes one prediction for a whole image. The loss compares the whole batch,
which rules out gradient accumulation, so the paper's batch needs 32 GPUs of 80 GB.
docs/objectives.md walks through this file.
"""

import math
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bamboo import UserError
from bamboo.blocks.registry import get_block_encoder_class, list_block_names
from bamboo.images.data import load_multi_view_data
from bamboo.images.views import MultiViewDataset, ViewConfig
from bamboo.model_checks import check_config
from bamboo.run import Run
from bamboo.train.cli import run_cli
from bamboo.train.distributed import all_gather_with_grad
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
from bamboo.train.profiling import count_flops
from bamboo.train.runtime import eval_mode, init_runtime
from model import PAPER_SHAPES, Classifier, Config, ImageConfig, get_default_head_count, make_linear
from train_vit import get_lr
lazy from analyze import watch  # a lazy import (Python 3.15) runs on first use, here by --watch


@dataclass
class Settings(CommonSettings):
    """The hyperparameters. Each field is a flag, and the defaults are the `quick` recipe.

    `flag` takes a default, a help text and a valid range. CommonSettings adds seed, recipe, size,
    precision, micro_batch, workers, out and the other settings that every script has.
    """

    temperature: float = flag(0.2, "temperature of the loss", minimum=1e-3, group="objective")
    outputs: int = flag(64, "output size of the projection head", minimum=1, maximum=2**16)
    crop_area: float = flag(0.4, "minimum area of a view's random crop", minimum=0.01, maximum=1)
    color: float = flag(0.5, "strength of the color jitter", maximum=1)
    blur_chance: float = flag(0.0, "probability of Gaussian blur", maximum=1)

    depth: int = flag(12, "number of transformer blocks", minimum=1, maximum=1024, group="model")
    width: int = flag(64, "hidden size", minimum=4, maximum=16384)
    heads: int | None = flag(None, "attention heads (default: width / 64, at least 4)", minimum=1)
    block: str = flag("standard", f"block type: {', '.join(list_block_names())}")
    norm: Literal["pre", "post"] = flag("pre", "pre-LN or post-LN")
    shrink_branches: bool = flag(True, "scale residual projections by 1 / sqrt(2 depth) at init")
    drop_path: float = flag(0.0, "stochastic depth rate of the last block", maximum=0.99)
    pool: Literal["mean", "class"] = flag("mean", "the head's input: mean pooling or class token")

    steps: int = flag(800, "number of optimizer steps", group="optimization")
    epochs: float | None = flag(None, "number of epochs, instead of --steps")
    batch_size: int = flag(64, "batch size over all ranks", minimum=2, maximum=2**20)
    optimizer: OptimizerName = flag("muon", "muon uses AdamW for all but the blocks' matrices")
    lr: float = flag(5e-3, "peak learning rate; only the default scales with width", maximum=1e30)
    warmup: float = flag(0.1, "fraction of the steps with linear warmup", maximum=1)
    schedule: Literal["cosine", "linear"] = flag("cosine", "learning-rate decay after warmup")
    final_lr: float = flag(0.0, "learning rate at the end of the decay", maximum=1e30)
    damp_depth: bool = flag(False, "lower the learning rate of biases, norms and `out` with depth")
    weight_decay: float = flag(0.05, "decoupled weight decay, on matrices only", maximum=1e3)
    beta2: float = flag(0.95, "Adam's beta2", maximum=0.99999)
    clip: float = flag(0.0, "maximum gradient norm; 0 disables gradient clipping")

    data: str | None = flag(None, "see docs/data.md (default: bundled Fashion-MNIST)", group="data")
    tuning: bool = flag(False, "validate on part of the training split, to tune hyperparameters")
    image_size: int | None = flag(
        None, "image size in pixels (default: the data's, up to 64)", minimum=2, maximum=2048
    )
    patch: int | None = flag(None, "patch size (default: 1/4 or 1/8 of the image)", minimum=1)
    pack: int | None = flag(None, "cache decoded images at this size", minimum=8, maximum=4096)
    flip: bool = flag(True, "random horizontal flip of each view")


def get_quick_recipe(flags: Flags) -> Flags:
    """Return the default learning rate, scaled for another --width or --optimizer.

    It goes as 1 / sqrt(width) for Muon, and as `adamw_factor` (a tuned constant) / width for AdamW.
    """
    cfg = Settings(**flags)
    factor = get_lr_factor(cfg.optimizer, cfg.width, adamw_factor=0.4)
    default_factor = get_lr_factor(Settings.optimizer, Settings.width, adamw_factor=0.4)
    return {"lr": Settings.lr * factor / default_factor}


def get_paper_recipe(flags: Flags) -> Flags:
    """SimCLR's recipe, which was made for a ResNet, on the paper's deep, narrow shape."""
    size = flags.get("size", "base")
    batch_size = flags.get("batch_size", 4096)
    return dict(
        PAPER_SHAPES[size],
        size=size,
        temperature=0.1,
        outputs=128,
        crop_area=0.08,
        color=1.0,
        blur_chance=0.5,
        shrink_branches=False,
        epochs=100,
        batch_size=batch_size,
        optimizer="lars",
        lr=0.3 * batch_size / 256,
        warmup=0.1,
        weight_decay=1e-6,
        image_size=224,
        patch=16,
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
    if requested.micro_batch:
        raise UserError("--micro-batch would change this loss, whose negatives are the whole batch")
    return Settings(**(recipe | flags))


def get_views(cfg: Settings, image_config: ImageConfig) -> list[ViewConfig]:
    """Both views of an image are drawn from the same augmentations."""
    view = ViewConfig(
        size=image_config.size,
        area_range=(cfg.crop_area, 1),
        flip=cfg.flip,
        # Brightness, contrast, saturation and hue
        jitter=(0.8 * cfg.color, 0.8 * cfg.color, 0.8 * cfg.color, 0.2 * cfg.color),
        grayscale_prob=0.2,
        blur_prob=cfg.blur_chance,
    )
    return [view, view]


def build_model(cfg: Settings, image_config: ImageConfig) -> Classifier:
    """Return the ViT of train_vit.py, with the same initial weights, under a projection head."""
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
    vit = Classifier(encoder_class(config, image_config), class_count=1, pool=cfg.pool)
    if cfg.shrink_branches:
        vit.encoder.transformer.scale_residual_init()
    vit.head = nn.Sequential(
        make_linear(cfg.width, 4 * cfg.width),
        nn.GELU(),
        make_linear(4 * cfg.width, cfg.outputs),
    )
    return vit


def project_views(model: nn.Module, views: list[Tensor]) -> Tensor:
    """Return the (B, 2, outputs) projections of two `views`, each (B, C, size, size)."""
    projections = model(torch.cat(views)).float()  # (2 B, outputs)
    return torch.stack(projections.chunk(2), dim=1)


def compute_contrastive_loss(projections: Tensor, temperature: float) -> Tensor:
    """Return each image's InfoNCE loss, (B,). A view must find its positive among 2 B - 1."""
    z = F.normalize(projections.flatten(0, 1), dim=1)  # (2 B, outputs); positive pairs are adjacent
    logits = z @ z.T / temperature  # cosine similarities
    logits.fill_diagonal_(-math.inf)  # a view is not its own positive
    indices = torch.arange(len(z), device=z.device)
    positive_indices = indices.view(-1, 2).flip(1).flatten()  # 1, 0, 3, 2, ...
    losses = F.cross_entropy(logits, positive_indices, reduction="none")
    return losses.view(-1, 2).mean(dim=1)


def evaluate(
    vit: Classifier, dataset: MultiViewDataset, loader: Loader, cfg: Settings
) -> dict[str, float]:
    losses = []
    with eval_mode(vit):
        for batch in loader.iterate_evaluation(dataset):
            projections = project_views(vit, batch.inputs)
            losses += compute_contrastive_loss(projections, cfg.temperature).tolist()
    return average_metrics(expected_count=len(dataset), val_loss=losses)


def main(argv: list[str] | None = None) -> Path:
    cfg = parse_settings(argv)
    runtime = init_runtime(cfg)  # the device, the precision and the process group
    data = load_multi_view_data(cfg, get_views)
    # More negatives raise the loss, so a validation batch is no larger than a training batch.
    data.validation.max_eval_batch_size = min(cfg.batch_size, data.validation.max_eval_batch_size)
    if cfg.epochs is not None:
        cfg.steps = math.ceil(cfg.epochs * len(data.train) / cfg.batch_size)

    vit = build_model(cfg, data.image_config)
    model = runtime.prepare_model(vit)  # the device, torch.compile, and DDP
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

    example = torch.zeros(2, *data.image_config.shape, device=runtime.device)  # two views
    loader = Loader(runtime.device, worker_count=cfg.workers)  # no gradient accumulation

    with Run(  # owns the output directory, and resumes from the checkpoint in it
        __file__,
        cfg,
        runtime,
        kind="contrastive",
        model=vit,
        optimizer=optimizer,
        data=data,
        flops_per_example=3 * count_flops(vit, example),  # backward costs two forward passes
    ) as run:
        steps = range(run.step, cfg.steps)
        for step, (batch,) in loader.iterate_training(data.train, steps, cfg.batch_size):
            set_lr(optimizer, get_lr(step, cfg))
            torch.manual_seed(batch.derive_seed(cfg.seed))  # so that a resume is exact
            with runtime.sync_gradients(model, batch.is_last):
                with runtime.autocast():
                    projections = project_views(model, batch.inputs)
                projections = all_gather_with_grad(projections, cfg.batch_size)  # of every rank
                loss = compute_contrastive_loss(projections, cfg.temperature).mean()
                loss.backward()
            if cfg.clip:
                nn.utils.clip_grad_norm_(vit.parameters(), cfg.clip)
            optimizer.step()
            optimizer.zero_grad()

            run.log(loss=loss)
            if run.should_evaluate():
                run.log(**evaluate(vit, data.validation, loader, cfg))
            if run.should_watch():
                watch(vit.encoder, data.validation_images, step + 1, run.output_directory)
            run.end_step()  # writes the log and saves a checkpoint, when they are due

        return run.finish(evaluate(vit, data.validation, loader, cfg))


if __name__ == "__main__":
    run_cli(main, memory_advice="use more ranks, or a smaller --batch-size or model")
