"""Pre-train a masked autoencoder (MAE): mask some patches of an image and predict their pixels.

    python pretrain_mae.py                              a few minutes, on the bundled Fashion-MNIST
    torchrun pretrain_mae.py --depth 48 --width 384     the paper's deep, narrow shape
    python pretrain_mae.py --init facebook/vit-mae-base --data photos/
    torchrun --nproc-per-node 8 pretrain_mae.py --recipe paper --data imagenet/

It needs no labels. Pass its output directory to finetune.py or analyze.py.
"""

import math
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bamboo import UserError, pretrained
from bamboo.analysis.reconstructions import draw_reconstructions
from bamboo.blocks.registry import get_block_mae_class, get_block_mae_defaults, list_block_names
from bamboo.checkpoint import Checkpoint
from bamboo.images.data import load_image_data
from bamboo.images.datasets import ValidationImageDataset
from bamboo.model_checks import check_config, check_memory
from bamboo.run import Run
from bamboo.train.batches import VALIDATION_SEED, sample_mask_noise
from bamboo.train.cli import run_cli
from bamboo.train.distributed import all_reduce_mean, print_rank0
from bamboo.train.evaluation import average_metrics
from bamboo.train.flags import CommonSettings, Flags, flag, parse_flags, reject_flags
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
from model import (
    PAPER_SHAPES,
    Config,
    ImageConfig,
    ImageEncoder,
    Transformer,
    build_sincos_positions,
    gather_tokens,
    get_default_head_count,
    make_linear,
    make_norm,
    patchify,
)
lazy from analyze import watch  # a lazy import (Python 3.15) runs on first use, here by --watch


@dataclass
class Settings(CommonSettings):
    """The hyperparameters. Each field is a flag, and the defaults are the `quick` recipe.

    `flag` takes a default, a help text and a valid range. CommonSettings adds seed, recipe, size,
    precision, micro_batch, workers, out and the other settings that every script has.
    """

    mask_ratio: float = flag(0.5, "fraction of the patches to mask", maximum=1, group="objective")
    normalize_targets: bool = flag(True, "normalize each target patch to zero mean, unit variance")
    decoder_depth: int = flag(1, "number of decoder blocks", minimum=1, maximum=1024)
    decoder_width: int = flag(64, "hidden size of the decoder", minimum=4, maximum=16384)
    decoder_heads: int | None = flag(None, "decoder heads (default: as for --heads)", minimum=1)

    depth: int = flag(12, "number of transformer blocks", minimum=1, maximum=1024, group="model")
    width: int = flag(64, "hidden size", minimum=4, maximum=16384)
    heads: int | None = flag(None, "attention heads (default: width / 64, at least 4)", minimum=1)
    block: str = flag("standard", f"block type: {', '.join(list_block_names())}")
    norm: Literal["pre", "post"] = flag("pre", "pre-LN or post-LN")
    shrink_branches: bool = flag(True, "scale residual projections by 1 / sqrt(2 depth) at init")
    drop_path: float = flag(0.0, "stochastic depth rate of the last block", maximum=0.99)
    init: str | None = flag(None, "an MAE to continue training, instead of random weights")
    pixels: str | None = flag(None, pretrained.PIXELS_HELP)

    steps: int = flag(2000, "number of optimizer steps", group="optimization")
    epochs: float | None = flag(None, "number of epochs, instead of --steps")
    batch_size: int = flag(128, "batch size over all ranks", minimum=1, maximum=2**20)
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
    crop_area: float = flag(1.0, "minimum area of the random resized crop", minimum=0.01, maximum=1)
    flip: bool | None = flag(None, "random horizontal flip (default: Fashion-MNIST and CIFAR-10)")
    randaugment: float = flag(0.0, "RandAugment magnitude; 0 disables it", maximum=10)
    erase: float = flag(0.0, "probability of random erasing", maximum=1)


# Replaces the `quick` recipe for a fully trained --init: fewer steps, and a lower learning rate
PRETRAINED_RECIPE = dict(steps=100, batch_size=16, optimizer="adamw", lr=1e-5)


def get_quick_recipe(flags: Flags) -> Flags:
    """Return the default learning rate, scaled for another --width or --optimizer.

    It goes as 1 / sqrt(width) for Muon, and as `adamw_factor` (a tuned constant) / width for AdamW.
    """
    cfg = Settings(**flags)
    factor = get_lr_factor(cfg.optimizer, cfg.width, adamw_factor=0.8)
    default_factor = get_lr_factor(Settings.optimizer, Settings.width, adamw_factor=0.8)
    return {"lr": Settings.lr * factor / default_factor}


def get_paper_recipe(flags: Flags) -> Flags:
    """The paper gives the epochs, and takes everything else from MAE (He et al.)."""
    size = flags.get("size", "base")
    batch_size = flags.get("batch_size", 4096)
    epochs = 1600 if size == "base" else 800
    return dict(
        PAPER_SHAPES[size],
        size=size,
        mask_ratio=0.75,
        decoder_depth=8,
        decoder_width=512,
        decoder_heads=16,
        shrink_branches=False,
        epochs=epochs,
        batch_size=batch_size,
        optimizer="adamw",
        lr=1.5e-4 * batch_size / 256,
        warmup=40 / epochs,
        weight_decay=0.05,
        beta2=0.95,
        image_size=224,
        patch=14 if size == "huge" else 16,
        crop_area=0.2,
        flip=True,
    )


def parse_settings(argv: list[str] | None) -> tuple[Settings, Checkpoint | None]:
    """Merge the defaults, the recipe and the flags. Also return the checkpoint in --init."""
    flags = parse_flags(Settings, __doc__, argv)
    requested = Settings(**flags)
    init = None
    if requested.init:
        init = pretrained.open_init(requested)
        flags = pretrained.get_mae_settings(init, flags) | flags
    else:
        reject_flags(flags, ["pixels"], "a run without --init")
    flags = PAPER_SHAPES.get(flags.get("size", ""), {}) | flags  # --size sets depth and width

    if requested.recipe == "paper":
        recipe = get_paper_recipe(flags)
    elif init is not None and init.origin != "quick":  # not one of our small models
        recipe = PRETRAINED_RECIPE
    else:
        recipe = get_quick_recipe(flags)
    cfg = Settings(**(recipe | flags))
    block_defaults = get_block_mae_defaults(cfg, flags)  # empty for the standard block
    return Settings(**(recipe | block_defaults | flags)), init


class MAE(nn.Module):
    """Each masked patch needs its own prediction, so the hidden states must stay distinct.

    Shapes: B batch size, N patches, V visible patches, M masked patches, P values in a patch,
    E hidden size of the decoder.
    """

    def __init__(
        self,
        encoder: ImageEncoder,
        decoder_config: Config,
        *,
        mask_ratio: float,
        normalize_targets: bool,
    ) -> None:
        super().__init__()
        image = encoder.image
        self.normalize_targets = normalize_targets
        self.patch_count = image.grid**2
        # Round down; the 1e-9 keeps 0.999... from losing a patch.
        self.visible_count = int(self.patch_count * (1 - mask_ratio) + 1e-9)
        if not 0 < self.visible_count < self.patch_count:
            masked_count = self.patch_count - self.visible_count
            raise UserError(
                f"--mask-ratio {mask_ratio} masks {masked_count} of {self.patch_count} patches; "
                f"it must mask 1 to {self.patch_count - 1}"
            )

        E = decoder_config.width
        self.encoder = encoder
        self.encoder.positions.requires_grad_(False)  # fixed sinusoids
        self.encoder_norm = make_norm(encoder.config)
        self.decoder_embed = make_linear(encoder.config.width, E)
        self.mask_token = nn.Parameter(0.02 * torch.randn(1, 1, E))
        self.positions = nn.Buffer(build_sincos_positions(image.grid, E))  # the decoder's
        self.decoder = Transformer(decoder_config)
        self.decoder_norm = make_norm(decoder_config)
        self.head = make_linear(E, image.patch**2 * image.channels)

    def split_patches(self, noise: Tensor) -> tuple[Tensor, Tensor]:
        """Return the visible (B, V) and the masked (B, M) patch indices, from (B, N) `noise`."""
        shuffled_indices = noise.argsort(dim=1, stable=True)
        visible_indices = shuffled_indices[:, : self.visible_count]
        masked_indices = shuffled_indices[:, self.visible_count :]
        return visible_indices, masked_indices

    def predict_patches(
        self, images: Tensor, visible_indices: Tensor, masked_indices: Tensor
    ) -> Tensor:
        x = self.encoder(images, visible_indices)  # the encoder never sees a masked patch
        x = self.decoder_embed(self.encoder_norm(x))  # (B, 1 + V, E)

        # Patch i has row 1 + i of the positions. The tokens before the patches have row 0.
        prefix_count = x.shape[1] - self.visible_count
        position_indices = F.pad(1 + visible_indices, (prefix_count, 0), value=0)
        x = x + self.positions[position_indices]
        mask_tokens = self.mask_token + self.positions[1 + masked_indices]  # (B, M, E)
        x = torch.cat([x, mask_tokens], dim=1)  # no need to unshuffle: attention ignores order
        x = self.decoder(x)

        masked_count = masked_indices.shape[1]
        x = self.decoder_norm(x[:, -masked_count:])  # only the mask tokens
        return self.head(x).float()  # (B, M, P)

    def compute_target_statistics(self, patches: Tensor) -> tuple[Tensor | float, Tensor | float]:
        """Return the mean and the standard deviation that normalize each of `patches`."""
        if not self.normalize_targets:
            return 0.0, 1.0
        mean = patches.mean(dim=2, keepdim=True)
        variance = patches.var(dim=2, keepdim=True)
        return mean, (variance + 1e-6).sqrt()

    def forward(self, images: Tensor, noise: Tensor) -> Tensor:
        """Return each image's loss, (B,): the mean squared error over its masked patches."""
        visible_indices, masked_indices = self.split_patches(noise)
        patches = patchify(images, self.encoder.image.patch)  # (B, N, P)
        target = gather_tokens(patches, masked_indices)  # (B, M, P)
        mean, std = self.compute_target_statistics(target)
        target = (target - mean) / std
        prediction = self.predict_patches(images, visible_indices, masked_indices)
        return (prediction - target).square().mean(dim=(1, 2))


def attach_decoder(cfg: Settings, encoder: ImageEncoder, decoder_config: Config) -> MAE:
    mae_class = get_block_mae_class(cfg.block, MAE)  # MAE itself, for the standard block
    return mae_class(
        encoder, decoder_config, mask_ratio=cfg.mask_ratio, normalize_targets=cfg.normalize_targets
    )


def build_mae(cfg: Settings, image_config: ImageConfig) -> MAE:
    config = Config(
        depth=cfg.depth,
        width=cfg.width,
        heads=cfg.heads or get_default_head_count(cfg.width),
        block=cfg.block,
        norm=cfg.norm,
        drop_path=cfg.drop_path,
    )
    decoder_config = Config(
        depth=cfg.decoder_depth,
        width=cfg.decoder_width,
        heads=cfg.decoder_heads or get_default_head_count(cfg.decoder_width),
    )
    patch_count = image_config.grid**2
    check_config(config, token_count=int((1 - cfg.mask_ratio) * patch_count))
    check_config(decoder_config, token_count=patch_count, flag_prefix="--decoder-")
    torch.manual_seed(cfg.seed)
    mae = attach_decoder(cfg, ImageEncoder(config, image_config), decoder_config)
    if cfg.shrink_branches:
        mae.encoder.transformer.scale_residual_init()
    return mae


def load_mae(cfg: Settings, init: Checkpoint) -> MAE:
    assert init.decoder is not None
    encoder = pretrained.load_encoder(init, drop_path=cfg.drop_path)
    pretrained.resize_encoder(encoder, cfg.image_size)
    check_memory(init.decoder, token_count=encoder.image.grid**2)
    mae = attach_decoder(cfg, encoder, init.decoder)
    pretrained.load_decoder(mae, init)
    return mae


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


def evaluate(mae: MAE, dataset: ValidationImageDataset, loader: Loader) -> dict[str, float]:
    losses = []
    with eval_mode(mae):
        for batch in loader.iterate_evaluation(dataset):
            noise = sample_mask_noise(batch, mae.patch_count, VALIDATION_SEED)
            losses += mae(batch.inputs, noise).tolist()
    return average_metrics(expected_count=len(dataset), val_loss=losses)


def reconstruct_patches(mae: MAE, images: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    """Return the (B, N, P) patches twice: with the masked ones zeroed, and with them predicted."""
    visible_indices, masked_indices = mae.split_patches(noise)
    patches = patchify(images, mae.encoder.image.patch)
    mean, std = mae.compute_target_statistics(gather_tokens(patches, masked_indices))
    prediction = mae.predict_patches(images, visible_indices, masked_indices) * std + mean
    indices = masked_indices[:, :, None].expand_as(prediction)
    return patches.scatter(1, indices, 0.0), patches.scatter(1, indices, prediction)


def save_reconstructions(mae: MAE, dataset: ValidationImageDataset, stem: Path) -> None:
    indices = dataset.images.get_spaced_indices(8).tolist()
    batch = dataset[indices].to(mae.mask_token.device)
    noise = sample_mask_noise(batch, mae.patch_count, VALIDATION_SEED)
    with eval_mode(mae):
        masked_patches, reconstructed_patches = reconstruct_patches(mae, batch.inputs, noise)
    draw_reconstructions(
        stem,
        originals=batch.inputs,
        masked_patches=masked_patches,
        reconstructed_patches=reconstructed_patches,
        config=dataset.config,
        is_normalized=mae.normalize_targets,
    )


def main(argv: list[str] | None = None) -> Path:
    cfg, init = parse_settings(argv)
    runtime = init_runtime(cfg)  # the device, the precision and the process group
    data = load_image_data(cfg, use_labels=False, init=init)
    if cfg.epochs is not None:
        cfg.steps = math.ceil(cfg.epochs * len(data.train) / cfg.batch_size)
    if cfg.recipe == "quick" and dict(depth=cfg.depth, width=cfg.width) in PAPER_SHAPES.values():
        print_rank0(
            f"This is the paper's shape on a small dataset, at {data.image_config.size} px.",
            "The paper trains for 800 to 1,600 epochs of ImageNet: --recipe paper --data DIR",
        )

    mae = build_mae(cfg, data.image_config) if init is None else load_mae(cfg, init)
    model = runtime.prepare_model(mae)  # the device, torch.compile, and DDP
    optimizer = make_optimizer(
        mae,
        cfg.optimizer,
        lr=cfg.lr,
        weight_decay=cfg.weight_decay,
        beta2=cfg.beta2,
        use_bf16=runtime.use_bf16,
        get_lr_scale=partial(get_depth_lr_scale, depth=cfg.depth) if cfg.damp_depth else None,
    )

    example_image = torch.zeros(1, *data.image_config.shape, device=runtime.device)
    example_noise = torch.zeros(1, mae.patch_count, device=runtime.device)
    example = (example_image, example_noise)
    micro_batch_size = cfg.micro_batch or estimate_micro_batch_size(mae, *example)
    loader = Loader(runtime.device, micro_batch_size, cfg.workers)

    with Run(  # owns the output directory, and resumes from the checkpoint in it
        __file__,
        cfg,
        runtime,
        kind="mae",
        model=mae,
        optimizer=optimizer,
        data=data,
        flops_per_example=3 * count_flops(mae, *example),  # backward costs two forward passes
        init=init,
        figures=["reconstruction"],
    ) as run:
        steps = range(run.step, cfg.steps)
        for step, micro_batches in loader.iterate_training(data.train, steps, cfg.batch_size):
            set_lr(optimizer, get_lr(step, cfg))
            step_loss = torch.zeros((), device=runtime.device)
            for batch in micro_batches:  # gradient accumulation; on a laptop there is just one
                torch.manual_seed(batch.derive_seed(cfg.seed))  # so that a resume is exact
                noise = sample_mask_noise(batch, mae.patch_count, cfg.seed)  # (B, N), uniform
                with runtime.sync_gradients(model, batch.is_last):  # DDP's no_sync, until the last
                    with runtime.autocast():
                        losses = model(batch.inputs, noise)  # (B,)
                    loss = losses.mean() * batch.weight  # this micro-batch's fraction of the batch
                    loss.backward()
                step_loss += loss.detach()
            if cfg.clip:
                nn.utils.clip_grad_norm_(mae.parameters(), cfg.clip)
            optimizer.step()
            optimizer.zero_grad()

            run.log(loss=all_reduce_mean(step_loss))
            if run.should_evaluate():
                run.log(**evaluate(mae, data.validation, loader))
            if run.should_watch():
                watch(mae.encoder, data.validation, step + 1, run.output_directory)
            run.end_step()  # writes the log and saves a checkpoint, when they are due

        metrics = evaluate(mae, data.validation, loader)
        if run.writes_results:  # only on rank 0
            save_reconstructions(mae, data.validation, run.output_directory / "reconstruction")
        return run.finish(metrics)


if __name__ == "__main__":
    run_cli(main)
