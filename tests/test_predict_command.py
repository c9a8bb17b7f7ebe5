"""`bamboo predict`: its CSV output for images, texts and tables, and its errors."""

import json
import random
from pathlib import Path

import numpy as np
import pytest
from support.commands import TINY_FLAGS, get_user_error, run_python, train
from support.datasets import (
    PHOTO_PATH,
    TABLE_ROWS,
    find_integers,
    make_image_names,
    read_speeches,
    run_predict,
    write_images,
    write_table,
)
from support.runs import read_result

# Images


@pytest.mark.parametrize("probe", [False, True], ids=["finetune", "probe"])
def test_predictions_reproduce_validation_metrics(mae_run, tmp_path, capsys, probe):
    root = tmp_path / "dataset"
    for directory in ("train/=a", "train/b", "val/=a", "val/b"):
        write_images(root, [f"{directory}/猫 {index}.png" for index in range(5)])
    flags = {"init": mae_run, "data": root, "probe": probe, "steps": 20, "lr": 0.01}
    run = train("finetune.py", tmp_path / "run", **flags)

    rows = run_predict(capsys, run, root / "val", top=5)

    assert len(rows) == 20  # both classes for each of 10 images
    assert {row["label"] for row in rows} == {"'=a", "b"}  # a spreadsheet formula is escaped
    correct_count = 0
    losses = []
    for index, row in enumerate(rows):
        if row["label"].lstrip("'") == Path(row["input"]).parent.name:
            is_top_prediction = index % 2 == 0
            correct_count += is_top_prediction
            losses.append(-np.log(float(row["confidence"])))
    result = read_result(run)
    assert 10 * correct_count == result["score"]
    assert np.mean(losses) == pytest.approx(result["val_loss"], rel=0.01)


def test_unreadable_image_is_counted_in_error(vit_run, capsys):
    Path("empty.jpg").touch()

    message = get_user_error(run_predict, capsys, vit_run, "empty.jpg", PHOTO_PATH)

    assert find_integers(message) == [1, 2]
    assert "empty.jpg" in capsys.readouterr().err


def test_missing_image_is_rejected(vit_run, capsys):
    assert "missing.jpg" in get_user_error(run_predict, capsys, vit_run, "missing.jpg")


def test_model_without_classifier_is_rejected(mae_run, vit_run, capsys):
    assert str(mae_run) in get_user_error(run_predict, capsys, mae_run, PHOTO_PATH)
    assert len(run_predict(capsys, vit_run, PHOTO_PATH)) == 1


def test_control_characters_in_names_are_escaped_in_output(tmp_path):
    classes = ["a\x1b[2J", "b\nscore 99"]
    root = write_images(tmp_path / "dataset", make_image_names(*classes, count=10))
    (root / classes[0] / "\x9b\u202e.png").touch()

    training = run_python("train_vit.py", **TINY_FLAGS, data=root, out=tmp_path / "run")
    prediction = run_python("-m", "bamboo", "predict", tmp_path / "run", root, check=False)

    output = training.stdout + training.stderr + prediction.stdout + prediction.stderr
    assert all(line.isprintable() for line in output.split("\n"))
    assert "\nscore 99" not in output
    assert "2 classes (a\\x1b[2J, b\\nscore 99)" in output
    assert prediction.stdout.count("\n") == 21  # the header, and the 20 readable images


# Texts


def test_regression_predictions_keep_input_order_and_label_units(bert_run, capsys):
    rows = []
    for index in range(40):
        rows.append((f"war and war and war {index}", 1000.5))
        rows.append((f"peace {index}", 3000.5))
    table = write_table("train.csv", rows)
    run = train("finetune.py", Path("run"), init=bert_run, data=table, steps=60, lr=0.01)
    Path("inputs.txt").write_text("\ufeffwar and war and war 1\r\n\r\npeace 1\r\n", "utf-8")

    predictions = run_predict(capsys, run, file="inputs.txt")

    assert [row["input"] for row in predictions] == ["war and war and war 1", "peace 1"]
    assert [float(row["label"]) for row in predictions] == pytest.approx([1000.5, 3000.5], abs=400)


def test_sentence_pair_model_takes_texts_in_pairs(bert_run, capsys):
    rows = [(text, "x", index + 0.5) for index, (text, _) in enumerate(TABLE_ROWS[:80])]
    table = write_table("train.csv", rows, header=["text", "more", "label"])
    flags = {"init": bert_run, "data": table, "text_columns": ["text", "more"], "steps": 1}
    run = train("finetune.py", Path("run"), **flags)

    predictions = run_predict(capsys, run, "a", "b", "c", "d")

    assert [(row["input"], row["second input"]) for row in predictions] == [("a", "b"), ("c", "d")]
    assert "'unpaired'" in get_user_error(run_predict, capsys, run, "unpaired")


def test_file_format_does_not_change_predictions(bert_run, capsys):
    lines = read_speeches(9000).splitlines()
    rows = [(line, index % 2) for index, line in enumerate(lines) if line]
    random.Random(0).shuffle(rows)
    write_table("texts.csv", rows)
    records = [json.dumps({"Text": text, "label": label}) for text, label in rows]
    Path("texts.jsonl").write_text("\n".join(records))
    Path("texts.txt").write_text("\n".join(text for text, _ in rows), "utf-8")
    run = train("finetune.py", Path("run"), init=bert_run, data="texts.csv")

    expected = run_predict(capsys, run, file="texts.txt")

    assert read_result(run)["examples"] > 0
    assert len(expected) == len(rows)
    assert run_predict(capsys, run, file="texts.csv") == expected
    assert run_predict(capsys, run, file="texts.jsonl") == expected
