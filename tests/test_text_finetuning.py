"""finetune.py on text models."""

import random
from pathlib import Path

import pytest
import torch
import transformers as hf
from support.commands import call_main, get_user_error, interrupt_run, run_python, train
from support.datasets import write_table
from support.hub_models import REAL_BERT, train_tokenizer
from support.runs import (
    assert_same_weights,
    randomize_parameters,
    read_checkpoint,
    read_log,
    read_result,
)
from support.text_data import GLUE_ROW_COUNT, WORDS, write_glue_task

import finetune
from bamboo.finetuning.data import load_task_data
from bamboo.hub.tokenizer import build_any_tokenizer
from bamboo.pretrained import open_checkpoint
from bamboo.text.classification import ShuffledTextClassificationDataset
from bamboo.text.glue import load_glue
from bamboo.text.labeled import load_labeled_texts

BATCH_SIZE = 4
MAX_LENGTH = 64


def train_with_transformers(init, task, initial_weights, steps, lr):
    """Return the losses of transformers' standard loop, on finetune.py's batches and new head."""
    data = load_glue(task, "glue")
    model = hf.BertForSequenceClassification.from_pretrained(
        init,
        num_labels=len(data.classes) or 1,
        hidden_dropout_prob=0.0,
        attention_probs_dropout_prob=0.0,
    )
    model.classifier.load_state_dict(
        {"weight": initial_weights["head.weight"], "bias": initial_weights["head.bias"]}
    )
    matrices = [parameter for parameter in model.parameters() if parameter.ndim > 1]
    vectors = [parameter for parameter in model.parameters() if parameter.ndim <= 1]
    optimizer = torch.optim.AdamW(
        [{"params": matrices}, {"params": vectors, "weight_decay": 0}], lr
    )
    scheduler = hf.get_linear_schedule_with_warmup(optimizer, 0, steps)
    tokenizer = hf.AutoTokenizer.from_pretrained(init)
    bamboo_tokenizer = build_any_tokenizer(open_checkpoint(init).tokenizer)
    dataset = ShuffledTextClassificationDataset(
        data.train, bamboo_tokenizer, MAX_LENGTH, batch_size=BATCH_SIZE, seed=0
    )

    losses = []
    for step in range(steps):
        positions = range(BATCH_SIZE * step, BATCH_SIZE * (step + 1))
        batch = data.train[dataset.get_indices(positions)]
        text_columns = [list(column) for column in zip(*batch.texts, strict=True)]
        inputs = tokenizer(*text_columns, padding=True, return_tensors="pt")
        assert inputs.input_ids.shape[1] <= MAX_LENGTH
        loss = model(**inputs, labels=torch.tensor(batch.labels)).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def assert_losses_match_transformers(init, task_name, steps, lr):
    write_glue_task(task_name)
    task = task_name.lower()
    flags = {
        "init": init,
        "task": task,
        "data": "glue",
        "batch_size": BATCH_SIZE,
        "length": MAX_LENGTH,
        "dropout": 0,
        "lr": lr,
        "warmup": 0,
        "precision": "fp32",
        "device": "cpu",
        "save_every": 99,
    }

    initial_run = call_main("finetune.py", **flags, steps=0, out="initial")
    trained_run = call_main("finetune.py", **flags, steps=steps, out="trained")

    actual = [entry["loss"] for entry in read_log(trained_run)]
    expected = train_with_transformers(init, task, read_checkpoint(initial_run)["model"], steps, lr)
    assert actual == pytest.approx(expected, rel=2e-3)


@pytest.fixture
def mrpc_run(bert_run):
    write_glue_task("MRPC")
    write_glue_task("SST-2")
    return call_main("finetune.py", init=bert_run, task="MRPC", data="glue", steps=1, out="first")


@pytest.mark.parametrize("task_name", ["MRPC", "STS-B", "SST-2"])
def test_losses_match_transformers(task_name):
    tokenizer = train_tokenizer("wordpiece", "bert")
    config = hf.BertConfig(
        vocab_size=len(tokenizer),
        hidden_size=16,
        num_hidden_layers=2,
        num_attention_heads=2,
        intermediate_size=32,
    )
    randomize_parameters(hf.BertModel(config)).save_pretrained("bert")

    assert_losses_match_transformers("bert", task_name, steps=12, lr=3e-3)


@pytest.mark.download
def test_losses_match_transformers_on_real_bert():
    assert_losses_match_transformers(REAL_BERT, "MRPC", steps=8, lr=2e-5)


@pytest.mark.parametrize("pool", ["mean", "class"])
@torch.no_grad()
def test_logits_do_not_depend_on_padding(bert_run, pool):
    rows = [["of the " * index, index % 2] for index in range(12)]
    table_path = write_table("texts.csv", rows, header=["text", "label"])
    init = open_checkpoint(str(bert_run))
    cfg = finetune.resolve_settings({"pool": pool, "data": table_path}, init)
    dataset = load_task_data(cfg, init).train
    classifier = randomize_parameters(finetune.build_classifier(cfg, init, class_count=2)).eval()

    padded_logits = classifier(dataset[range(11)].inputs)
    unpadded_logits = torch.cat([classifier(dataset[[index]].inputs) for index in range(11)])

    torch.testing.assert_close(padded_logits, unpadded_logits, atol=1e-4, rtol=1e-4)


def test_sentence_pair_run_resumes_evaluates_on_two_ranks_and_exports(bert_run, tmp_path):
    rng = random.Random(0)
    pairs = []
    for _ in range(300):
        pairs.append((" ".join(rng.choices(WORDS, k=4)), rng.choice(["war", "peace"])))
    rows = [f'"{question}";{answer};{answer.upper()}\n' for question, answer in pairs]
    table_path = tmp_path / "pairs.csv"
    table_path.write_text("Q;A;Kind\n" + "".join(rows), "utf-8")
    flags = {
        "init": bert_run,
        "data": table_path,
        "text_columns": ["q", "a"],
        "label_column": "kind",
        "steps": 150,
        "lr": 1e-2,
        "pool": "class",
        "dropout": 0.1,
        "save_every": 30,
    }

    run = train("finetune.py", tmp_path / "uninterrupted", **flags)
    expected = read_result(run)
    assert expected["score"] > 95

    interrupt_run("finetune.py", tmp_path / "resumed", 40, **flags)
    resumed_run = train("finetune.py", tmp_path / "resumed", **flags)
    assert_same_weights(resumed_run, run)

    evaluation_flags = {"data": table_path, "micro_batch": 7, "device": "cpu"}
    evaluation = tmp_path / "evaluation"
    run_python("finetune.py", ranks=2, init=run, eval_only=True, out=evaluation, **evaluation_flags)
    for key in ("score", "examples", "val_loss"):
        assert read_result(evaluation)[key] == pytest.approx(expected[key], rel=1e-4)

    call_main("bamboo/commands/export.py", run, out="exported")
    pipeline = hf.pipeline("text-classification", "exported")
    inputs = [{"text": question, "text_pair": answer} for question, answer in pairs[:20]]
    predicted_labels = [prediction["label"] for prediction in pipeline(inputs)]
    assert predicted_labels == [answer.upper() for _, answer in pairs[:20]]


def test_probe_on_bundled_reviews_keeps_encoder_frozen(bert_run):
    run = call_main("finetune.py", init=bert_run, probe=True, steps=5, out="probe")

    checkpoint = read_checkpoint(run)
    [validation] = load_labeled_texts(None).validation_splits
    assert checkpoint["classes"] == ["negative", "positive"]
    assert read_result(run)["examples"] == len(validation)
    initial_embedding = read_checkpoint(bert_run)["model"]["encoder.embed.weight"]
    assert checkpoint["model"]["encoder.embed.weight"].equal(initial_embedding)


def test_evaluation_on_another_glue_task_is_rejected(mrpc_run):
    flags = {"init": mrpc_run, "data": "glue", "eval_only": True}

    message = get_user_error(call_main, "finetune.py", **flags, task="sst-2")

    assert "mrpc" in message
    assert "sst-2" in message
    call_main("finetune.py", **flags, task="mrpc")


@pytest.mark.parametrize(("task", "is_head_kept"), [("mrpc", True), ("sst-2", False)])
def test_head_is_kept_only_for_same_glue_task(mrpc_run, task, is_head_kept):
    run = call_main("finetune.py", init=mrpc_run, task=task, data="glue", steps=0, out="second")

    head = read_checkpoint(run)["model"]["head.weight"]
    original_head = read_checkpoint(mrpc_run)["model"]["head.weight"]
    assert head.equal(original_head) == is_head_kept


def test_glue_model_evaluates_on_table_with_explicit_columns(mrpc_run):
    table_path = Path("glue/SST-2/dev.tsv")

    run = call_main(
        "finetune.py", init=mrpc_run, eval_only=True, data=table_path, text_columns="sentence"
    )

    assert read_result(run)["examples"] == GLUE_ROW_COUNT
