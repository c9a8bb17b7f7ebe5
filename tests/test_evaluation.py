"""Which examples a model is evaluated on, and the metrics and baselines that it reports."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from sklearn.metrics import balanced_accuracy_score
from support.commands import call_main, get_user_error, train
from support.datasets import (
    TABLE_ROWS,
    find_integers,
    make_image_names,
    read_speeches,
    run_predict,
    write_images,
    write_table,
)
from support.runs import read_checkpoint, read_result


def evaluate_model(model, source):
    return read_result(call_main("finetune.py", init=model, data=source, eval_only=True))


def test_eval_only_uses_every_image_that_no_stage_trained_on(tmp_path, capsys):
    for name, count in [("pretraining", 20), ("finetuning", 30), ("unseen", 7)]:
        write_images(tmp_path, make_image_names(f"{name}/a", f"{name}/b", count=count))
        for path in tmp_path.glob(f"{name}/*/*"):
            class_directory = tmp_path / "combined" / path.parent.name
            class_directory.mkdir(parents=True, exist_ok=True)
            shutil.copy(path, class_directory / f"{name}{path.name}")
    shutil.copytree("finetuning", "renamed/test")
    mae_run = train("pretrain_mae.py", "mae", data="pretraining")
    run = train("finetune.py", Path("run"), init=mae_run, data="finetuning")

    finetuning_result = evaluate_model(run, "finetuning")

    assert finetuning_result["examples"] == 6
    assert finetuning_result["val_loss"] == read_result(run)["val_loss"]
    assert evaluate_model(run, "pretraining")["examples"] == 4
    assert evaluate_model(run, "unseen")["examples"] == 14
    assert evaluate_model(run, "renamed")["examples"] == 6  # the name "test" is not trusted
    assert evaluate_model(run, "combined")["examples"] == 24
    output_lines = capsys.readouterr().out.splitlines()
    assert [24, 114] in [find_integers(line) for line in output_lines]


def test_eval_only_excludes_lines_of_pretraining_corpus():
    pretraining_rows = TABLE_ROWS[:50]
    lines = [text for text, _ in pretraining_rows]
    Path("corpus.txt").write_text("\n".join([*lines, read_speeches(20_000)]), "utf-8")
    bert_run = train("pretrain_bert.py", "bert", data="corpus.txt")
    finetuning_table = write_table("finetuning.csv", TABLE_ROWS[150:])
    run = train("finetune.py", "run", init=bert_run, data=finetuning_table)

    result = evaluate_model(run, write_table("partly-seen.csv", TABLE_ROWS[:150]))
    message = get_user_error(evaluate_model, run, write_table("seen.csv", pretraining_rows))

    assert result["examples"] == 100
    assert "--init" in message
    assert find_integers(message) == [50]


def test_eval_only_standardizes_targets_with_checkpoint_scale(bert_run, capsys):
    rows = [(text, 100.5 + index) for index, (text, _) in enumerate(TABLE_ROWS)]
    run = train("finetune.py", Path("run"), init=bert_run, data=write_table("a.csv", rows[:100]))
    table = write_table("b.csv", rows[100:])
    predictions = np.array([float(row["label"]) for row in run_predict(capsys, run, file=table)])
    targets = np.array([label for _, label in rows[100:]])
    _, label_std = read_checkpoint(run)["label_scale"]
    expected_loss = np.mean(((predictions - targets) / label_std) ** 2)

    actual_loss = evaluate_model(run, table)["val_loss"]

    assert actual_loss == pytest.approx(expected_loss, rel=1e-3)
    assert actual_loss > 5  # with the new table's own scale, it would be near 1


def test_model_of_user_data_requires_explicit_evaluation_data(vit_run, bert_run):
    image_message = get_user_error(call_main, "analyze.py", "figure1", vit_run)
    text_message = get_user_error(call_main, "analyze.py", "figure1", bert_run)
    evaluation_message = get_user_error(call_main, "finetune.py", init=vit_run, eval_only=True)

    for message in (image_message, evaluation_message):
        assert "small.npz" in message
        assert "--data" in message
    assert "--text" in text_message
    flags = {"data": "embedded", "text": "embedded", "samples": 2}
    call_main("analyze.py", "figure3", vit_run, bert_run, **flags)


def test_balanced_accuracy_and_majority_baseline_are_correct(tmp_path, capsys):
    root = write_images(tmp_path / "dataset", make_image_names("train/a", "train/b", "val/b"))
    write_images(root, make_image_names("val/a", count=12))
    run = train("train_vit.py", tmp_path / "run", data=root, steps=30)
    rows = run_predict(capsys, run, root / "val")
    targets = [Path(row["input"]).parent.name for row in rows]
    predictions = [row["label"] for row in rows]
    expected_balanced_accuracy = 100 * balanced_accuracy_score(targets, predictions)

    for result in (read_result(run), evaluate_model(run, root)):
        assert result["balanced_accuracy"] == pytest.approx(expected_balanced_accuracy)
        assert result["majority_baseline"] == pytest.approx(75)


def test_finetuning_paper_model_defaults_to_at_least_one_epoch():
    images = np.random.default_rng(0).integers(0, 256, (2000, 8, 8), np.uint8)
    labels = np.arange(2000) % 2
    np.savez("x.npz", images=images, labels=labels, val_images=~images[:2], val_labels=[0, 1])
    flags = {"recipe": "paper", "data": "x.npz", "image_size": 8, "patch": 4, "steps": 0}
    base_run = train("train_vit.py", "base", **flags)

    run = call_main("finetune.py", init=base_run, data="x.npz")

    assert read_checkpoint(run)["step"] == 2000 / 16  # at the default batch size
