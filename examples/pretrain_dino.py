"""DINO (Caron et al. 2021): from any crop of an image, predict a teacher's output on a global crop.

    python examples/pretrain_dino.py                    a few minutes, on the bundled Fashion-MNIST
    python examples/pretrain_dino.py --block crate      CRATE-DINO
    torchrun --nproc-per-node 8 examples/pretrain_dino.py --recipe paper --data imagenet/

The teacher is an exponential moving average (EMA) of the student, and is the model that is saved.
"""

import copy
import math
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bamboo.blocks.registry import get_block_encoder_class, list_block_names
from bamboo.images.data import load_multi_view_data
from bamboo.images.views import MultiViewDataset, ViewConfig
from bamboo.model_checks import check_config
from bamboo.pretrained import interpolate_positions
from bamboo.run import Run
from bamboo.train.cli import run_cli
from bamboo.train.distributed import all_reduce_mean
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
from model import PAPER_SHAPES, Classifier, Config, ImageConfig, get_default_head_count, make_linear
from train_vit import get_lr, update_ema
lazy from analyze import watch  # a lazy import (Python 3.15) runs on first use, here by --watch

GLOBAL_CROP_COUNT = 2
CENTER_MOMENTUM = 0.9


@dataclass
class Settings(CommonSettings):
    """The hyperparameters. Each field is a flag, and the defaults are the `quick` recipe.

    `flag` takes a default, a help text and a valid range. CommonSettings adds seed, recipe, size,
    precision, micro_batch, workers, out and the other settings that every script has.
    """

    outputs: int = flag(256, "number of prototypes", minimum=2, maximum=2**20, group="objective")
    head_width: int = flag(256, "hidden size of the head", minimum=1, maximum=16384)
    bottleneck: int = flag(128, "bottleneck size of the head", minimum=1, maximum=16384)
    student_temperature: float = flag(0.1, "softmax temperature of the student", minimum=1e-3)
    teacher_temperature: float = flag(0.04, "softmax temperature of the teacher", minimum=1e-3)
    teacher_momentum: float = flag(0.98, "initial EMA decay of the teacher", maximum=1)
    crop_area: float = flag(
        0.4, "minimum area of a global crop, and maximum of a local one", minimum=0.05, maximum=1
    )
    small_crops: int = flag(2, "number of local crops, beside the two global ones", maximum=64)
    blur: bool = flag(False, "add Gaussian blur and solarization")

    depth: int = flag(4, "number of transformer blocks", minimum=1, maximum=1024, group="model")
    width: int = flag(64, "hidden size", minimum=4, maximum=16384)
    heads: int | None = flag(None, "attention heads (default: width / 64, at least 4)", minimum=1)
    block: str = flag("standard", f"block type: {', '.join(list_block_names())}")
    norm: Literal["pre", "post"] = flag("pre", "pre-LN or post-LN")
    shrink_branches: bool = flag(True, "scale residual projections by 1 / sqrt(2 depth) at init")
    drop_path: float = flag(0.0, "stochastic depth rate of the last block", maximum=0.99)
    pool: Literal["mean", "class"] = flag("mean", "the head's input: mean pooling or class token")

    steps: int = flag(1800, "number of optimizer steps", group="optimization")
    epochs: float | None = flag(None, "number of epochs, instead of --steps")
    batch_size: int = flag(32, "batch size over all ranks", minimum=1, maximum=2**20)
    optimizer: OptimizerName = flag("muon", "muon uses AdamW for all but the blocks' matrices")
    lr: float = flag(3e-3, "peak learning rate; only the default scales with width", maximum=1e30)
    slow_lr: float = flag(0.1, "learning-rate scale of all but the blocks' matrices", maximum=1e3)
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
    """DINO's published defaults, on the paper's shapes. DINO also raises weight decay to 0.4."""
    size = flags.get("size", "base")
    batch_size = flags.get("batch_size", 512)
    return dict(
        PAPER_SHAPES[size],
        size=size,
        outputs=65536,
        head_width=2048,
        bottleneck=256,
        teacher_momentum=0.996,
        small_crops=8,
        blur=True,
        shrink_branches=False,
        drop_path=0.1,
        pool="class",
        epochs=100,
        batch_size=batch_size,
        optimizer="adamw",
        lr=5e-4 * batch_size / 256,
        slow_lr=1.0,
        final_lr=1e-6,
        weight_decay=0.04,
        beta2=0.999,
        clip=3.0,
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
    return Settings(**(recipe | flags))


def get_views(cfg: Settings, image_config: ImageConfig) -> list[ViewConfig]:
    """Return the global crops, and then the local ones, which are 3/7 as large: 96 px of 224."""
    global_view = ViewConfig(
        size=image_config.size,
        area_range=(cfg.crop_area, 1),
        flip=cfg.flip,
        jitter=(0.4, 0.4, 0.2, 0.1),  # brightness, contrast, saturation and hue
        grayscale_prob=0.2,
    )
    local_size = round(image_config.grid * 3 / 7) * image_config.patch
    local_view = replace(global_view, size=local_size, area_range=(0.05, cfg.crop_area))
    global_views = [global_view, global_view]
    if cfg.blur:
        global_views[0] = replace(global_view, blur_prob=1)
        global_views[1] = replace(global_view, blur_prob=0.1, solarize_prob=0.2)
        local_view = replace(local_view, blur_prob=0.5)
    return global_views + cfg.small_crops * [local_view]


class DinoHead(nn.Module):
    """Each logit is the cosine similarity between the bottleneck vector and one prototype."""

    def __init__(self, cfg: Settings) -> None:
        super().__init__()
        self.mlp = nn.Sequential(
            make_linear(cfg.width, cfg.head_width),
            nn.GELU(),
            make_linear(cfg.head_width, cfg.head_width),
            nn.GELU(),
            make_linear(cfg.head_width, cfg.bottleneck),
        )
        self.prototypes = nn.Parameter(torch.randn(cfg.outputs, cfg.bottleneck))
        self.center = nn.Buffer(torch.zeros(cfg.outputs))  # an EMA of the teacher's logits

    def forward(self, x: Tensor) -> Tensor:
        x = self.mlp(x).float()
        with torch.autocast(x.device.type, enabled=False):  # a temperature magnifies rounding
            return F.normalize(x, dim=1) @ F.normalize(self.prototypes, dim=1).T


class MultiCropViT(nn.Module):
    """The encoder and final norm of `vit` under a DinoHead, for crops of two sizes."""

    def __init__(self, vit: Classifier, head: DinoHead) -> None:
        super().__init__()
        self.encoder = vit.encoder
        self.pool = vit.pool
        self.norm = vit.norm
        self.head = head

    def forward(self, views: list[Tensor]) -> Tensor:
        """Return the logits, (views, B, outputs). The global crops are first in `views`."""
        groups = [views[:GLOBAL_CROP_COUNT], views[GLOBAL_CROP_COUNT:]]
        logits = [self.compute_logits(torch.cat(group)) for group in groups if group]
        return torch.cat(logits).unflatten(0, (len(views), -1))

    def compute_logits(self, images: Tensor) -> Tensor:
        """Run the encoder with its position embedding interpolated to the size of `images`."""
        grid = images.shape[2] // self.encoder.image.patch
        positions = interpolate_positions(self.encoder.positions, grid)
        x = torch.func.functional_call(self.encoder, {"positions": positions}, images)
        pooled = x[:, 0] if self.pool == "class" else x[:, -(grid**2) :].mean(dim=1)
        return self.head(self.norm(pooled))


def build_student(cfg: Settings, image_config: ImageConfig) -> MultiCropViT:
    """The encoder has the same initial weights as that of train_vit.py."""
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
    return MultiCropViT(vit, DinoHead(cfg))


def compute_dino_loss(
    student_logits: Tensor, teacher_logits: Tensor, center: Tensor, cfg: Settings
) -> Tensor:
    """Return each image's loss, (B,): the cross-entropy from each global crop to each other crop.

    Two things prevent collapse. Centering keeps one prototype from winning for every image, and
    the teacher's low temperature keeps its distribution from becoming uniform.
    """
    targets = ((teacher_logits - center) / cfg.teacher_temperature).softmax(dim=2)
    log_probs = (student_logits / cfg.student_temperature).log_softmax(dim=2)
    losses = []
    for teacher_view, target in enumerate(targets):
        for student_view, log_prob in enumerate(log_probs):
            if student_view != teacher_view:
                losses.append(-(target * log_prob).sum(dim=1))
    return torch.stack(losses).mean(dim=0)


def get_teacher_momentum(step: int, cfg: Settings) -> float:
    """A cosine schedule from `cfg.teacher_momentum` up to 1."""
    cosine = (1 + math.cos(math.pi * step / cfg.steps)) / 2
    return 1 - (1 - cfg.teacher_momentum) * cosine


def get_lr_scale(name: str, parameter: Tensor, cfg: Settings) -> float:
    """In our short runs, the features were better when only the blocks' matrices learned fast."""
    is_block_matrix = ".blocks." in name and parameter.ndim == 2
    scale = 1.0 if is_block_matrix else cfg.slow_lr
    if cfg.damp_depth:
        scale *= get_depth_lr_scale(name, parameter, cfg.depth)
    return scale


def evaluate(
    student: MultiCropViT,
    teacher: MultiCropViT,
    dataset: MultiViewDataset,
    loader: Loader,
    cfg: Settings,
) -> dict[str, float]:
    center = teacher.head.center
    losses = []
    with eval_mode(student):
        for batch in loader.iterate_evaluation(dataset):
            teacher_logits = teacher(batch.inputs[:GLOBAL_CROP_COUNT])
            student_logits = student(batch.inputs)
            losses += compute_dino_loss(student_logits, teacher_logits, center, cfg).tolist()
    return average_metrics(expected_count=len(dataset), val_loss=losses)


def main(argv: list[str] | None = None) -> Path:
    cfg = parse_settings(argv)
    runtime = init_runtime(cfg)  # the device, the precision and the process group
    data = load_multi_view_data(cfg, get_views)
    if cfg.epochs is not None:
        cfg.steps = math.ceil(cfg.epochs * len(data.train) / cfg.batch_size)

    student = build_student(cfg, data.image_config)
    teacher = copy.deepcopy(student).requires_grad_(False).eval()
    runtime.prepare_model(teacher)
    model = runtime.prepare_model(student)  # the device, torch.compile, and DDP
    optimizer = make_optimizer(
        student,
        cfg.optimizer,
        lr=cfg.lr,
        weight_decay=cfg.weight_decay,
        beta2=cfg.beta2,
        use_bf16=runtime.use_bf16,
        get_lr_scale=partial(get_lr_scale, cfg=cfg),
        no_decay=["encoder.class_token", "encoder.positions"],
    )

    # The student's crops have as many tokens as `image_count` full-size images.
    image_count = sum((view.size / data.image_config.size) ** 2 for view in data.train.views)
    example = torch.zeros(math.ceil(image_count), *data.image_config.shape, device=runtime.device)
    micro_batch_size = cfg.micro_batch or estimate_micro_batch_size(student, [example])
    loader = Loader(runtime.device, micro_batch_size, cfg.workers)
    forward_passes = 3 * image_count + GLOBAL_CROP_COUNT  # backward costs two; the teacher has none

    with (
        Run(  # owns the output directory, and resumes from the checkpoint in it
            __file__,
            cfg,
            runtime,
            kind="dino",
            model=teacher,
            optimizer=optimizer,
            data=data,
            flops_per_example=round(forward_passes * count_flops(student, [example[:1]])),
            extra_state={"student": student},
        ) as run
    ):
        center = teacher.head.center
        steps = range(run.step, cfg.steps)
        for step, micro_batches in loader.iterate_training(data.train, steps, cfg.batch_size):
            set_lr(optimizer, get_lr(step, cfg))
            step_loss = torch.zeros((), device=runtime.device)
            batch_center = torch.zeros_like(center)
            for batch in micro_batches:  # gradient accumulation; on a laptop there is just one
                torch.manual_seed(batch.derive_seed(cfg.seed))  # so that a resume is exact
                with runtime.sync_gradients(model, batch.is_last):  # DDP's no_sync, until the last
                    with runtime.autocast():
                        teacher_logits = teacher(batch.inputs[:GLOBAL_CROP_COUNT])
                        student_logits = model(batch.inputs)
                    losses = compute_dino_loss(student_logits, teacher_logits, center, cfg)
                    loss = losses.mean() * batch.weight  # this micro-batch's fraction of the batch
                    loss.backward()
                step_loss += loss.detach()
                batch_center += teacher_logits.mean(dim=(0, 1)) * batch.weight
            if cfg.clip:
                nn.utils.clip_grad_norm_(student.parameters(), cfg.clip)
            optimizer.step()
            optimizer.zero_grad()
            center.lerp_(all_reduce_mean(batch_center), 1 - CENTER_MOMENTUM)
            update_ema(teacher, student, get_teacher_momentum(step, cfg))

            run.log(loss=all_reduce_mean(step_loss))
            if run.should_evaluate():
                run.log(**evaluate(student, teacher, data.validation, loader, cfg))
            if run.should_watch():
                watch(student.encoder, data.validation_images, step + 1, run.output_directory)
            run.end_step()  # writes the log and saves a checkpoint, when they are due

        return run.finish(evaluate(student, teacher, data.validation, loader, cfg))


if __name__ == "__main__":
    run_cli(main)
