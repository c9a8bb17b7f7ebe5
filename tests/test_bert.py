"""pretrain_bert.py: its objectives, its attention window and its training loop."""

import json
import math
import random
import re
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from support.commands import (
    EXACT_FLAGS,
    ROOT,
    TINY_FLAGS,
    build_argv,
    call_main,
    interrupt_run,
    run_python,
    train,
)
from support.figures import read_csv_rows
from support.runs import (
    assert_same_weights,
    randomize_parameters,
    read_adam_moments,
    read_checkpoint,
    read_log,
    read_result,
)
from support.text_data import (
    FIRST_INTEGER_ID,
    INTEGER_TOKENIZER,
    INTEGER_VOCABULARY,
    MASK_ID,
    PERIOD_ID,
    SEP_ID,
    load_pair_dataset,
)

from bamboo.checkpoint import Checkpoint, save_checkpoint
from bamboo.hub.export import export_weights
from bamboo.hub.families import BERT
from bamboo.pretrained import open_checkpoint
from bamboo.text.tokenizers import collate_inputs
from bamboo.train.batches import Batch
from bamboo.train.profiling import count_flops
from model import PADDING_SEGMENT, Transformer
from pretrain_bert import IGNORE_INDEX, Settings, build_bert, get_attention_window, make_targets

VOCABULARY_SIZE = INTEGER_TOKENIZER.size
WIDTH = 16
LENGTH = 20


def make_settings(**overrides):
    cfg = Settings(
        depth=2,
        width=WIDTH,
        heads=2,
        norm="post",
        length=LENGTH,
        mask_ratio=0.15,
        sinusoids=False,
        init_std=0.2,
    )
    return replace(cfg, **overrides)


def make_batch(text_lengths, length=LENGTH):
    """Return a batch of random tokens. `text_lengths` has one or two lengths for each example."""
    examples = []
    for index, lengths in enumerate(text_lengths):
        texts = []
        for text_length in lengths:
            rng = np.random.default_rng(index)
            texts.append(rng.integers(FIRST_INTEGER_ID, 2000, text_length))
        examples.append(texts)
    inputs = collate_inputs(examples, INTEGER_TOKENIZER, length)
    labels = torch.arange(len(examples)) % 2
    return Batch(inputs, labels, positions=list(range(len(examples))))


def make_lm_batch(batch, cfg):
    return make_targets(batch, INTEGER_TOKENIZER, cfg, seed=0)


def load_in_transformers(checkpoint):
    """Export `checkpoint`, and return it as the transformers class that the export names."""
    save_checkpoint(checkpoint, Path("bert.pt"))
    call_main("bamboo/commands/export.py", "bert.pt", out="exported")
    [class_name] = json.loads(Path("exported/config.json").read_text())["architectures"]
    model_class = getattr(hf, class_name)
    model, loading_info = model_class.from_pretrained("exported", output_loading_info=True)
    assert not any(loading_info.values())
    return model


def compute_transformers_loss(model, batch, lm_batch, cfg):
    input_ids = lm_batch.input_ids
    if cfg.objective == "causal":
        labels = input_ids.where(input_ids != SEP_ID, IGNORE_INDEX)
    else:
        labels = torch.full_like(input_ids, IGNORE_INDEX)
        labels.scatter_(1, lm_batch.target_indices, lm_batch.targets)
    options = {"next_sentence_label": batch.labels} if cfg.next_sentence else {}
    outputs = model(
        input_ids,
        attention_mask=lm_batch.segment_ids != PADDING_SEGMENT,
        token_type_ids=lm_batch.segment_ids.clamp(min=0),
        labels=labels,
        **options,
    )
    return outputs.loss


def get_gradients(model):
    return {name: parameter.grad for name, parameter in model.named_parameters()}


def record_attention_windows(script, output_directory, **flags):
    """Train for 4 steps. Return the windows of those steps, and of the last evaluation batch."""
    training_windows = []
    calls = []
    forward = Transformer.forward

    def record_forward(transformer, *inputs):
        is_training = torch.is_grad_enabled() and transformer.training
        calls.append((is_training, transformer.attention_window))
        if is_training:
            training_windows.append(transformer.attention_window)
        return forward(transformer, *inputs)

    with patch.object(Transformer, "forward", record_forward):
        train(script, output_directory, data="reviews", widening=1, steps=4, length=16, **flags)
    is_training, last_window = calls[-1]
    assert not is_training
    return training_windows[-4:], last_window


@pytest.mark.parametrize(
    ("overrides", "text_lengths"),
    [
        pytest.param({}, [[18]] * 3, id="masked"),
        pytest.param({"next_sentence": True}, [[8, 9], [2, 3], [1, 12]], id="next-sentence"),
        pytest.param({"objective": "causal"}, [[18]] * 3, id="causal"),
    ],
)
def test_loss_and_gradients_match_transformers(overrides, text_lengths):
    cfg = make_settings(**overrides)
    bert = randomize_parameters(build_bert(cfg, VOCABULARY_SIZE))
    checkpoint = Checkpoint(
        kind=cfg.objective,
        origin="quick",
        config=bert.encoder.config,
        weights=bert.state_dict(),
        text=bert.encoder.text,
        tokenizer=INTEGER_VOCABULARY,
    )
    reference = load_in_transformers(checkpoint)
    reloaded = open_checkpoint("exported")
    assert reloaded.config == checkpoint.config
    assert reloaded.tokenizer["ids"] == INTEGER_VOCABULARY["ids"]
    batch = make_batch(text_lengths)
    lm_batch = make_lm_batch(batch, cfg)

    token_logits, next_sentence_logits = bert(*lm_batch.model_inputs)
    loss = F.cross_entropy(token_logits.flatten(0, 1), lm_batch.targets.flatten())
    if cfg.next_sentence:
        loss += F.cross_entropy(next_sentence_logits, batch.labels)
    loss.backward()

    expected_loss = compute_transformers_loss(reference, batch, lm_batch, cfg)
    expected_loss.backward()
    torch.testing.assert_close(loss, expected_loss)
    gradients = export_weights(replace(checkpoint, weights=get_gradients(bert)), BERT)
    torch.testing.assert_close(gradients, get_gradients(reference), atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize(("objective", "target_count"), [("masked", 3), ("causal", 19)])
def test_logits_are_computed_only_at_target_indices(objective, target_count):
    cfg = make_settings(objective=objective)
    lm_batch = make_lm_batch(make_batch([[18]]), cfg)

    flops = count_flops(build_bert(cfg, VOCABULARY_SIZE), *lm_batch.model_inputs)

    block_multiply_adds = LENGTH * (12 * WIDTH**2 + 2 * LENGTH * WIDTH)
    head_multiply_adds = target_count * WIDTH * (WIDTH + VOCABULARY_SIZE)
    assert flops == 2 * (cfg.depth * block_multiply_adds + head_multiply_adds)


def test_attention_window_grows_exponentially_and_then_is_removed():
    cfg = make_settings(widening=0.5, steps=100)

    windows = [get_attention_window(step, cfg) for step in (0, 25, 50, 100)]

    assert windows == [1, 4, None, None]


@pytest.mark.parametrize(("objective", "lookahead"), [("masked", 2), ("causal", 0)])
@torch.no_grad()
def test_logits_depend_only_on_tokens_in_attention_window(objective, lookahead):
    cfg = make_settings(depth=1, objective=objective)
    bert = randomize_parameters(build_bert(cfg, VOCABULARY_SIZE))
    bert.encoder.transformer.attention_window = 2
    input_ids, segment_ids, target_indices = make_lm_batch(make_batch([[18]]), cfg).model_inputs
    target_index = int(target_indices[0, 2])
    original_logits, _ = bert(input_ids, segment_ids, target_indices)

    for index in range(LENGTH):
        edited_ids = input_ids.clone()
        edited_ids[0, index] = PERIOD_ID
        logits, _ = bert(edited_ids, segment_ids, target_indices)

        has_changed = not logits[0, 2].equal(original_logits[0, 2])
        assert has_changed == (-2 <= index - target_index <= lookahead), index


def test_finetuning_uses_same_window_schedule_and_training_rows_as_pretraining():
    pretraining_windows = record_attention_windows("pretrain_bert.py", "bert", vocabulary=500)
    finetuning_windows = record_attention_windows("finetune.py", "finetuned", init="bert")

    assert pretraining_windows == ([1, 2, 4, 8], None)
    assert finetuning_windows == ([1, 2, 4, 8], None)
    assert open_checkpoint("bert").data_record.name is None  # the reviews are bundled
    record = open_checkpoint("finetuned").data_record
    np.testing.assert_array_equal(record.labeled_hashes, record.unlabeled_hashes)


def test_masking_is_80_10_10_skips_special_tokens_and_differs_per_example():
    batch = make_batch([[60, 65], [10, 7]] * 1000, length=128)
    token_ids = batch.inputs[:, :, 0]

    lm_batch = make_lm_batch(batch, make_settings(length=128))

    is_target = lm_batch.targets != IGNORE_INDEX
    original_ids = token_ids.gather(1, lm_batch.target_indices)[is_target]
    corrupted_ids = lm_batch.input_ids.gather(1, lm_batch.target_indices)[is_target]
    assert is_target.sum(dim=1).tolist() == [19, 3] * 1000
    assert original_ids.equal(lm_batch.targets[is_target])
    assert original_ids.min() > MASK_ID  # the last of the special tokens
    assert (corrupted_ids == MASK_ID).float().mean().item() == pytest.approx(0.8, abs=0.01)
    assert (corrupted_ids == original_ids).float().mean().item() == pytest.approx(0.1, abs=0.01)
    assert (lm_batch.input_ids != token_ids).sum() == (corrupted_ids != original_ids).sum()
    assert len(lm_batch.target_indices[::2].unique(dim=0)) == 1000


@pytest.mark.parametrize("token_count", [1, 0])
@pytest.mark.parametrize("attention_window", [1, LENGTH])
def test_nearly_empty_sequence_gives_finite_gradients(token_count, attention_window):
    cfg = make_settings(next_sentence=True)
    bert = build_bert(cfg, VOCABULARY_SIZE)
    bert.encoder.transformer.attention_window = attention_window
    lm_batch = make_lm_batch(make_batch([[token_count, 0]]), cfg)

    token_logits, next_sentence_logits = bert(*lm_batch.model_inputs)
    loss = token_logits.logsumexp(dim=2).sum() + next_sentence_logits.sum()
    loss.backward()

    assert (lm_batch.targets != IGNORE_INDEX).sum() == token_count
    assert all(parameter.grad.isfinite().all() for parameter in bert.parameters())


@pytest.mark.slow
def test_gradients_with_unequal_target_counts_do_not_depend_on_batch_split(corpus_path, tmp_path):
    flags = EXACT_FLAGS | {"data": corpus_path, "vocabulary": 500, "next_sentence": True, "clip": 0}
    distributed_run = tmp_path / "distributed"

    unsplit_run = train("pretrain_bert.py", tmp_path / "unsplit", **flags)
    accumulated_run = train("pretrain_bert.py", tmp_path / "accumulated", micro_batch=2, **flags)
    run_python(
        "pretrain_bert.py", ranks=2, **TINY_FLAGS | flags, micro_batch=3, out=distributed_run
    )

    expected_moments = read_adam_moments(unsplit_run)
    expected_loss = read_result(unsplit_run)["val_loss"]
    for run in (accumulated_run, distributed_run):
        torch.testing.assert_close(read_adam_moments(run), expected_moments, rtol=1e-3, atol=1e-6)
        assert read_result(run)["val_loss"] == pytest.approx(expected_loss, rel=1e-5)

    # The 42 training sequences must have unequal lengths, and so unequal target counts.
    dataset = load_pair_dataset(corpus_path, 64, read_checkpoint(unsplit_run)["tokenizer"])
    segment_ids = dataset[range(42)].inputs[:, :, 1]
    lengths = (segment_ids != PADDING_SEGMENT).sum(dim=1)
    assert len(lengths.unique()) > 2


@pytest.mark.parametrize(
    "overrides",
    [{"recipe": "paper", "length": 32}, {"objective": "causal"}],
    ids=["paper", "causal"],
)
def test_resume_matches_uninterrupted_run(corpus_path, tmp_path, overrides):
    flags = {"data": corpus_path, "vocabulary": 500, "save_every": 2, "eval_every": 2} | overrides
    uninterrupted_run = train("pretrain_bert.py", tmp_path / "uninterrupted", **flags)

    interrupt_run("pretrain_bert.py", tmp_path / "resumed", 3, **flags)
    resumed_run = train("pretrain_bert.py", tmp_path / "resumed", **flags)

    assert_same_weights(resumed_run, uninterrupted_run)
    assert read_log(resumed_run) == read_log(uninterrupted_run)


def test_both_objectives_have_same_initial_weights_and_can_be_analyzed(corpus_path):
    for objective in ("masked", "causal"):
        train("pretrain_bert.py", Path(objective), data=corpus_path, objective=objective, steps=0)

    call_main("analyze.py", "figure1", "masked", "causal", text=corpus_path, out=".", samples=4)

    assert_same_weights(Path("masked"), Path("causal"))
    assert len(read_csv_rows("figure1.csv")) == 2 * 2 * 7  # models, layers and measures


def test_main_runs_in_script_without_main_guard(corpus_path, tmp_path, monkeypatch):
    output_directory = tmp_path / "run"
    argv = build_argv(**TINY_FLAGS, data=corpus_path, vocabulary=500, out=output_directory)
    script_path = tmp_path / "unguarded.py"
    script_path.write_text(f"import pretrain_bert\n\npretrain_bert.main({argv!r})\n", "utf-8")
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.setenv("BAMBOO_CACHE", str(tmp_path / "empty-cache"))  # so that it must tokenize

    process = run_python(script_path, cwd=tmp_path)

    assert process.stdout.count("results in") == 1
    assert read_checkpoint(output_directory)["step"] == TINY_FLAGS["steps"]
    assert math.isfinite(read_result(output_directory)["val_loss"])


@pytest.mark.slow
def test_48_narrow_post_ln_blocks_learn_from_context(tmp_path, capsys):
    # Each line counts modulo 20, so the unigram distribution is uniform and neighbors are decisive.
    rng = random.Random(0)
    lines = []
    for _ in range(1500):
        start = rng.randrange(20)
        lines.append(" ".join(str((start + offset) % 20) for offset in range(30)))
    Path("counting.txt").write_text("\n".join(lines))
    flags = {"depth": 48, "width": 32, "length": 12, "steps": 200, "batch_size": 16}

    run = train("pretrain_bert.py", tmp_path / "deep", data="counting.txt", **flags)

    result = read_result(run)
    assert result["unigram_loss"] == pytest.approx(math.log(20), abs=0.02)
    assert result["mask_loss"] < 0.7 * result["unigram_loss"]
    sample_lines = re.findall(r"(?m)^.*\[\S+\|\d+\].*$", capsys.readouterr().out)
    assert len(sample_lines) == 3  # each shows a prediction and its target, as in [4|5]
