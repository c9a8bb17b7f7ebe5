"""Pre-train BERT by masked language modeling: mask some tokens of a text and predict them.

    python pretrain_bert.py                             a minute or two, on the bundled speeches
    python pretrain_bert.py --objective causal          a causal language model, like GPT
    torchrun --nproc-per-node 8 pretrain_bert.py --recipe paper --data wikipedia-and-books/

With the same seed and shape, both objectives start from the same weights.

Shapes: B batch size, T sequence length, K targets in a sequence. A batch's `inputs` are (B, T, 2),
each token's id and segment id, and its `labels` are those of next-sentence prediction.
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
from bamboo.blocks.registry import list_block_names
from bamboo.model_checks import check_config
from bamboo.run import Run
from bamboo.text.pretraining import PretrainingData
from bamboo.text.tokenizers import BERT_SPECIAL_TOKENS, Tokenizer
from bamboo.text_data import load_text_data
from bamboo.train.batches import VALIDATION_SEED, Batch, sample_mask_noise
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
    PADDING_SEGMENT,
    PAPER_SHAPES,
    Config,
    LanguageModel,
    TextConfig,
    TextEncoder,
    get_default_head_count,
)
lazy from analyze import watch  # a lazy import (Python 3.15) runs on first use, here by --watch

IGNORE_INDEX = -100  # cross_entropy skips a target with this value


@dataclass
class Settings(CommonSettings):
    """The hyperparameters. Each field is a flag, and the defaults are the `quick` recipe.

    `flag` takes a default, a help text and a valid range. CommonSettings adds seed, recipe, size,
    precision, micro_batch, workers, out and the other settings that every script has.
    """

    objective: Literal["masked", "causal"] = flag(
        "masked", "masked or causal language modeling", group="objective"
    )
    mask_ratio: float = flag(0.3, "fraction of the tokens to predict", minimum=0.01, maximum=1)
    next_sentence: bool = flag(False, "add BERT's next-sentence prediction loss")
    widening: float = flag(0.8, "fraction of the steps with a growing attention window", maximum=1)

    depth: int = flag(12, "number of transformer blocks", minimum=1, maximum=1024, group="model")
    width: int = flag(64, "hidden size", minimum=4, maximum=16384)
    heads: int | None = flag(None, "attention heads (default: width / 64, at least 4)", minimum=1)
    block: str = flag("standard", f"block type: {', '.join(list_block_names())}")
    norm: Literal["pre", "post"] = flag("post", "pre-LN or post-LN")
    shrink_branches: bool = flag(True, "scale residual projections by 1 / sqrt(2 depth) at init")
    dropout: float = flag(0.0, "dropout on embeddings, attention and branches", maximum=0.9)
    init_std: float | None = flag(
        None, "std of the initial weights (default: 0.8 / sqrt(width))", minimum=1e-6, maximum=1
    )
    sinusoids: bool = flag(True, "a sinusoidal position embedding, instead of a learned one")

    steps: int = flag(1500, "number of optimizer steps", group="optimization")
    epochs: float | None = flag(None, "number of epochs, instead of --steps")
    batch_size: int = flag(16, "batch size over all ranks", minimum=1, maximum=2**20)
    optimizer: OptimizerName = flag("muon", "muon uses AdamW for all but the blocks' matrices")
    lr: float = flag(1e-2, "peak learning rate; only the default scales with width", maximum=1e30)
    warmup: float = flag(0.1, "fraction of the steps with linear warmup", maximum=1)
    schedule: Literal["cosine", "linear"] = flag("linear", "learning-rate decay after warmup")
    final_lr: float = flag(0.0, "learning rate at the end of the decay", maximum=1e30)
    damp_depth: bool = flag(True, "lower the learning rate of biases, norms and `out` with depth")
    weight_decay: float = flag(0.05, "decoupled weight decay, on matrices only", maximum=1e3)
    beta2: float = flag(0.95, "Adam's beta2", maximum=0.99999)
    clip: float = flag(1.0, "maximum gradient norm; 0 disables gradient clipping")

    data: str | None = flag(None, "speeches (default), reviews, or a path", group="data")
    text_column: str = flag("text", "the text column, if --data is a table")
    tuning: bool = flag(False, "validate on part of the training split, to tune hyperparameters")
    vocabulary: str = flag("4096", "a WordPiece size to learn, a vocab.txt, or a model's name")
    length: int = flag(64, "sequence length in tokens", minimum=8, maximum=8192)


def get_quick_recipe(flags: Flags) -> Flags:
    """Return the default learning rate, scaled for another --width or --optimizer.

    It goes as 1 / sqrt(width) for Muon, and as `adamw_factor` (a tuned constant) / width for AdamW.
    """
    cfg = Settings(**flags)
    factor = get_lr_factor(cfg.optimizer, cfg.width, adamw_factor=0.4)
    default_factor = get_lr_factor(Settings.optimizer, Settings.width, adamw_factor=0.4)
    return {"lr": Settings.lr * factor / default_factor}


def get_paper_recipe(flags: Flags) -> Flags:
    """The paper gives the optimizer, batch size and learning rate. The schedule is ALBERT's, and
    the rest is BERT's.
    """
    size = flags.get("size", "base")
    return dict(
        PAPER_SHAPES[size],
        size=size,
        mask_ratio=0.15,
        next_sentence=Settings(**flags).objective == "masked",
        widening=0.0,
        shrink_branches=False,
        dropout=0.1,
        init_std=0.02,
        sinusoids=False,
        steps=125_000,
        batch_size=4096,
        optimizer="lamb",
        lr=1.76e-3,
        warmup=0.025,
        schedule="linear",
        damp_depth=False,
        weight_decay=0.01,
        beta2=0.999,
        clip=1.0,
        vocabulary="google-bert/bert-base-uncased",
        length=128,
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
    if requested.objective == "causal":
        reject_flags(flags, ["mask_ratio"], "--objective causal")
        recipe["widening"] = 0.0
    if requested.block != "standard":  # no other block has a post-LN form
        recipe["norm"] = "pre"

    cfg = Settings(**(recipe | flags))
    if cfg.objective == "causal" and cfg.next_sentence:
        raise UserError("--next-sentence needs --objective masked")
    cfg.init_std = cfg.init_std or 0.8 / cfg.width**0.5
    return cfg


@dataclass
class LanguageModelBatch:
    input_ids: Tensor  # (B, T)
    segment_ids: Tensor  # (B, T)
    target_indices: Tensor  # (B, K): the sequence positions at which the model predicts
    targets: Tensor  # (B, K): token ids, and IGNORE_INDEX where a sequence has fewer than K

    @property
    def model_inputs(self) -> tuple[Tensor, Tensor, Tensor]:
        return self.input_ids, self.segment_ids, self.target_indices


def find_predictable_tokens(token_ids: Tensor, segment_ids: Tensor, tokenizer: Tokenizer) -> Tensor:
    """Return a (B, T) mask that is False at padding and at special tokens, such as [CLS]."""
    is_predictable = segment_ids != PADDING_SEGMENT
    for token in BERT_SPECIAL_TOKENS:
        is_predictable &= token_ids != tokenizer.ids[token]
    return is_predictable


def make_masked_targets(
    batch: Batch, tokenizer: Tokenizer, mask_ratio: float, seed: int
) -> LanguageModelBatch:
    """Select `mask_ratio` of the tokens. 80% of them become [MASK], 10% random, and 10% stay."""
    token_ids, segment_ids = batch.inputs.unbind(2)
    B, T = token_ids.shape
    is_predictable = find_predictable_tokens(token_ids, segment_ids, tokenizer)
    noise = sample_mask_noise(batch, 3 * T, seed).view(B, 3, T)  # uniform from 0 to 1
    selection_noise, replacement_noise, token_noise = noise.unbind(1)

    # Shuffle each sequence's positions, with the unpredictable ones last, and select the first few.
    K = min(T - 1, max(1, round(mask_ratio * T)))
    lengths = (segment_ids != PADDING_SEGMENT).sum(dim=1, keepdim=True)
    target_counts = (mask_ratio * lengths).round().clamp(1, K)  # (B, 1)
    sort_keys = torch.where(is_predictable, selection_noise, 2.0)
    shuffled_indices = sort_keys.argsort(dim=1, stable=True)
    shuffle_order = shuffled_indices.argsort(dim=1)  # the inverse permutation
    is_selected = is_predictable & (shuffle_order < target_counts)  # (B, T)

    random_ids = (token_noise * tokenizer.size).long() % tokenizer.size
    is_replaced = is_selected & (replacement_noise < 0.9)
    is_masked = is_selected & (replacement_noise < 0.8)
    input_ids = torch.where(is_replaced, random_ids, token_ids)
    input_ids = torch.where(is_masked, tokenizer.ids["[MASK]"], input_ids)

    target_indices = shuffled_indices[:, :K]
    targets = torch.where(is_selected, token_ids, IGNORE_INDEX)  # (B, T)
    targets = targets.gather(1, target_indices)
    return LanguageModelBatch(input_ids, segment_ids, target_indices, targets)


def make_causal_targets(batch: Batch, tokenizer: Tokenizer) -> LanguageModelBatch:
    """Each position but the last predicts the next token."""
    token_ids, segment_ids = batch.inputs.unbind(2)
    B, T = token_ids.shape
    is_predictable = find_predictable_tokens(token_ids, segment_ids, tokenizer)
    # The model learns to stop from the [SEP] that ends a document, but not from the sequence's own.
    is_separator = token_ids[:, :-1] == tokenizer.ids["[SEP]"]
    is_predictable[:, :-1] |= is_separator & (segment_ids[:, 1:] == segment_ids[:, :-1])
    target_indices = torch.arange(T - 1, device=token_ids.device).expand(B, -1)
    targets = torch.where(is_predictable, token_ids, IGNORE_INDEX)[:, 1:]
    return LanguageModelBatch(token_ids, segment_ids, target_indices, targets)


def make_targets(
    batch: Batch, tokenizer: Tokenizer, cfg: Settings, seed: int
) -> LanguageModelBatch:
    if cfg.objective == "causal":
        return make_causal_targets(batch, tokenizer)
    return make_masked_targets(batch, tokenizer, cfg.mask_ratio, seed)


def init_weights(module: nn.Module, std: float) -> None:
    """Initialize as BERT does: a normal distribution truncated at 2 `std`, and zero biases."""
    for layer in module.modules():
        if isinstance(layer, nn.Linear | nn.Embedding):
            nn.init.trunc_normal_(layer.weight, std=std, a=-2 * std, b=2 * std)
        if isinstance(layer, nn.Linear) and layer.bias is not None:
            nn.init.zeros_(layer.bias)


def build_sinusoidal_positions(length: int, width: int) -> Tensor:
    """Return a (length, width) position embedding, with wavelengths of 4 to 63 tokens."""
    frequencies = torch.logspace(0.2, -1, width // 2)
    angles = torch.arange(length)[:, None] * frequencies
    return torch.cat([angles.sin(), angles.cos()], dim=1)


def build_bert(cfg: Settings, vocabulary_size: int) -> LanguageModel:
    config = Config(
        depth=cfg.depth,
        width=cfg.width,
        heads=cfg.heads or get_default_head_count(cfg.width),
        block=cfg.block,
        norm=cfg.norm,
        input_norm=True,
        eps=1e-12,
        activation="tanh_gelu" if cfg.recipe == "paper" else "gelu",  # BERT's, or the faster one
        causal=cfg.objective == "causal",
        dropout=cfg.dropout,
    )
    check_config(config, token_count=cfg.length)
    std = cfg.init_std
    assert std is not None

    torch.manual_seed(cfg.seed)
    encoder = TextEncoder(config, TextConfig(vocabulary_size, cfg.length, segments=2))
    nn.init.trunc_normal_(encoder.positions, std=std, a=-2 * std, b=2 * std)
    init_weights(encoder, std)
    if cfg.shrink_branches:
        encoder.transformer.scale_residual_init()
    if cfg.sinusoids:
        encoder.positions.data = 2 * std * build_sinusoidal_positions(cfg.length, cfg.width)
        # Frozen, or the updates overwrite them before attention has learned to use them.
        encoder.positions.requires_grad_(False)

    bert = LanguageModel(encoder, next_sentence=cfg.next_sentence)
    for layer in bert.children():
        if layer is not encoder:
            init_weights(layer, std)
    return bert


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


def get_attention_window(step: int, cfg: Settings) -> int | None:
    """Return how far a token may attend: 1 at first, growing exponentially to the whole sequence.

    With full attention from the start, a small model stays at the unigram loss for a long time,
    because a masked token's neighbors are lost in the mean of all other tokens.
    """
    widening_steps = cfg.widening * cfg.steps
    if step >= widening_steps:
        return None
    return round(cfg.length ** (step / widening_steps))


def count_targets(lm_batches: list[LanguageModelBatch]) -> Tensor:
    """Return the number of targets in this step's micro-batches, averaged over the ranks."""
    counts = [(lm_batch.targets != IGNORE_INDEX).sum() for lm_batch in lm_batches]
    mean_count = all_reduce_mean(torch.stack(counts).sum().float())
    return mean_count.clamp(min=1e-6)  # without any target the loss is 0, not 0 / 0


def evaluate(
    bert: LanguageModel, data: PretrainingData, loader: Loader, cfg: Settings
) -> dict[str, float]:
    """Return the mean cross-entropy per target, and two more losses to compare it with.

    `unigram_loss` is that of predicting from token frequencies alone. `mask_loss` counts only the
    [MASK] positions, at which the model cannot copy its input.
    """
    losses = []
    unigram_losses = []
    mask_losses = []
    next_sentence_accuracies = []
    with eval_mode(bert):
        for batch in loader.iterate_evaluation(data.validation):
            lm_batch = make_targets(batch, data.tokenizer, cfg, VALIDATION_SEED)
            token_logits, next_sentence_logits = bert(*lm_batch.model_inputs)

            is_target = lm_batch.targets != IGNORE_INDEX
            targets = lm_batch.targets[is_target]
            input_ids = lm_batch.input_ids.gather(1, lm_batch.target_indices)[is_target]
            token_losses = F.cross_entropy(token_logits[is_target], targets, reduction="none")
            losses += token_losses.tolist()
            unigram_losses += data.unigram_losses[targets.cpu()].tolist()
            mask_losses += token_losses[input_ids == data.tokenizer.ids["[MASK]"]].tolist()
            if next_sentence_logits is not None:
                is_correct = next_sentence_logits.argmax(dim=1) == batch.labels
                next_sentence_accuracies += (100.0 * is_correct).tolist()
    return average_metrics(
        val_loss=losses,
        unigram_loss=unigram_losses,
        mask_loss=mask_losses,
        next_sentence=next_sentence_accuracies,
    )


def print_predictions(bert: LanguageModel, data: PretrainingData, cfg: Settings) -> None:
    """Print the start of three validation sequences, with [prediction|target] at some targets."""
    sequence_count = len(data.validation)
    spacing = max(1, sequence_count // 3)
    example_indices = range(0, sequence_count, spacing)[:3]
    batch = data.validation[example_indices].to(bert.encoder.positions.device)
    lm_batch = make_targets(batch, data.tokenizer, cfg, VALIDATION_SEED)
    with eval_mode(bert):
        token_logits, _ = bert(*lm_batch.model_inputs)
    predicted_ids = token_logits.argmax(dim=2)  # (B, K)

    # A causal model predicts every token, from the position before it. Show every fifth.
    is_causal = cfg.objective == "causal"
    offset = 1 if is_causal else 0
    stride = 5 if is_causal else 1
    for row, token_ids in enumerate(batch.inputs[:, :, 0].tolist()):
        tokens = [data.tokenizer.decode_token(token_id) for token_id in token_ids]
        target_columns = (lm_batch.targets[row] != IGNORE_INDEX).nonzero().flatten()
        for column in target_columns[::stride].tolist():
            index = int(lm_batch.target_indices[row, column]) + offset
            prediction = data.tokenizer.decode_token(int(predicted_ids[row, column]))
            tokens[index] = f"[{prediction}|{tokens[index]}]"
        text = " ".join(tokens[1:28])  # without [CLS], and about a line long
        text = text.replace(" ##", "").replace(" [PAD]", "")
        print_rank0(f"[prediction|target] {text}")


def main(argv: list[str] | None = None) -> Path:
    cfg = parse_settings(argv)
    runtime = init_runtime(cfg)  # the device, the precision and the process group
    data = load_text_data(cfg)  # with its tokenizer, which --vocabulary learns or opens
    if cfg.epochs is not None:
        cfg.steps = math.ceil(cfg.epochs * len(data.train) / cfg.batch_size)

    bert = build_bert(cfg, data.tokenizer.size)
    model = runtime.prepare_model(bert)  # the device, torch.compile, and DDP
    optimizer = make_optimizer(
        bert,
        cfg.optimizer,
        lr=cfg.lr,
        weight_decay=cfg.weight_decay,
        beta2=cfg.beta2,
        use_bf16=runtime.use_bf16,
        get_lr_scale=partial(get_depth_lr_scale, depth=cfg.depth) if cfg.damp_depth else None,
    )

    example_batch = data.validation[[0]].to(runtime.device)
    example = make_targets(example_batch, data.tokenizer, cfg, cfg.seed).model_inputs
    micro_batch_size = cfg.micro_batch or estimate_micro_batch_size(bert, *example)
    loader = Loader(runtime.device, micro_batch_size, cfg.workers)

    with Run(  # owns the output directory, and resumes from the checkpoint in it
        __file__,
        cfg,
        runtime,
        kind=cfg.objective,
        model=bert,
        optimizer=optimizer,
        data=data,
        flops_per_example=3 * count_flops(bert, *example),  # backward costs two forward passes
    ) as run:
        steps = range(run.step, cfg.steps)
        for step, micro_batches in loader.iterate_training(data.train, steps, cfg.batch_size):
            set_lr(optimizer, get_lr(step, cfg))
            bert.encoder.transformer.attention_window = get_attention_window(step, cfg)

            # Sequences have unequal numbers of targets, so count those of the whole batch first.
            batches = list(micro_batches)
            lm_batches = [make_targets(batch, data.tokenizer, cfg, cfg.seed) for batch in batches]
            target_count = count_targets(lm_batches)

            step_loss = torch.zeros((), device=runtime.device)
            for batch, lm_batch in zip(batches, lm_batches, strict=True):  # gradient accumulation
                torch.manual_seed(batch.derive_seed(cfg.seed))  # so that a resume is exact
                with runtime.sync_gradients(model, batch.is_last):  # DDP's no_sync, until the last
                    with runtime.autocast():
                        token_logits, next_sentence_logits = model(*lm_batch.model_inputs)
                    token_logits = token_logits.flatten(0, 1).float()  # (B K, vocabulary)
                    targets = lm_batch.targets.flatten()
                    loss = F.cross_entropy(token_logits, targets, reduction="sum") / target_count
                    if next_sentence_logits is not None:
                        pair_loss = F.cross_entropy(next_sentence_logits.float(), batch.labels)
                        loss = loss + pair_loss * batch.weight
                    loss.backward()
                step_loss += loss.detach()
            if cfg.clip:
                nn.utils.clip_grad_norm_(bert.parameters(), cfg.clip)
            optimizer.step()
            optimizer.zero_grad()

            run.log(loss=all_reduce_mean(step_loss))
            if run.should_evaluate():
                run.log(**evaluate(bert, data, loader, cfg))
            if run.should_watch():
                watch(bert.encoder, data.validation, step + 1, run.output_directory)
            run.end_step()  # writes the log and saves a checkpoint, when they are due

        bert.encoder.transformer.attention_window = None
        metrics = evaluate(bert, data, loader, cfg)
        print_predictions(bert, data, cfg)
        return run.finish(metrics)


if __name__ == "__main__":
    run_cli(main)
