"""Splits that data declares are used or rejected, and training data is never evaluated."""

import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from support.commands import call_main, get_user_error, train
from support.datasets import (
    TABLE_ROWS,
    get_class_by_file_name,
    load_labeled_images,
    read_speeches,
    run_predict,
    write_images,
    write_table,
)
from support.runs import read_checkpoint, read_result

from bamboo.finetuning.leakage import find_respaced_texts
from bamboo.images.decoding import PixelConversion
from bamboo.images.sources import load_image_splits
from bamboo.text.corpus import Corpus, iterate_texts
from bamboo.text.labeled import TextSplit, load_labeled_texts
from bamboo.text.sources import hash_text

IMAGE_NAMES = [f"{'ab'[index % 2]}/x{index}.png" for index in range(8)]
EXPECTED_VALIDATION = {"x6.png": "a", "x7.png": "b"}


def write_split_table(name, train_value, test_value):
    values = [train_value] * 150 + [test_value] * 50
    rows = [(*row, value) for row, value in zip(TABLE_ROWS, values, strict=True)]
    return write_table("table.csv", rows, ["text", "label", name])


@pytest.mark.parametrize(
    "column", [("split", "train", "test"), ("is_train", 1, 0), ("group", "Training", "dev")]
)
def test_split_column_is_used_in_every_stage(column):
    table = write_split_table(*column)
    expected = [text for text, _ in TABLE_ROWS[150:]]

    assert [text for [text] in load_labeled_texts(table).validation_splits[0].texts] == expected
    assert list(iterate_texts(Corpus(table).validation)) == expected


@pytest.mark.parametrize("column", [("fold", 0, 1), ("group", "train", "holdout")])
def test_unknown_split_value_is_rejected(column):
    assert column[0] in get_user_error(load_labeled_texts, write_split_table(*column))


def test_test_file_is_used_beside_training_file_and_never_trained_on():
    train_table = write_table("news_train.csv", TABLE_ROWS[:150])
    test_table = write_table("news_test.csv", TABLE_ROWS[150:])

    assert len(load_labeled_texts(train_table).train) == 150
    assert len(load_labeled_texts(test_table).train) == 0
    assert test_table in get_user_error(Corpus, test_table, requires_train=True)


def test_run_resumes_with_its_split_after_a_test_file_is_added(bert_run):
    flags = {"init": bert_run, "data": write_table("train.csv", TABLE_ROWS[:150])}
    expected = read_result(train("finetune.py", Path("run"), **flags))["examples"]
    write_table("test.csv", TABLE_ROWS[150:])

    run = train("finetune.py", Path("run"), resume=True, **flags)

    assert read_result(run)["examples"] == expected


def test_image_split_lists_are_used():
    write_images(Path("food/images"), IMAGE_NAMES)
    stems = [name.removesuffix(".png") for name in IMAGE_NAMES]
    Path("food/meta").mkdir()
    Path("food/meta/train.txt").write_text("\n".join(stems[:6]))
    Path("food/meta/test.txt").write_text("\n".join(stems[6:]))
    Path("food/meta/test.json").write_text(json.dumps({"a": stems[6:7], "b": stems[7:]}))

    assert get_class_by_file_name(load_labeled_images("food").validation) == EXPECTED_VALIDATION


def test_unreadable_split_list_is_rejected_without_labels_too():
    write_images(Path("birds/images"), IMAGE_NAMES)
    Path("birds/train_test_split.txt").write_text("1 0\n2 1\n")

    assert "train_test_split.txt" in get_user_error(load_image_splits, "birds")


def test_json_metadata_gives_labels_and_splits_to_shards():
    names = [f"batch_{index // 4}/x{index}.png" for index in range(8)]
    root = write_images(Path("photos"), names)
    with open(root / "metadata.jsonl", "w") as file:
        for index, name in enumerate(names):
            record = {"file_name": name, "label": "ab"[index % 2], "is_test": index > 5}
            print(json.dumps(record), file=file)

    assert get_class_by_file_name(load_labeled_images(root).validation) == EXPECTED_VALIDATION


def write_files(text_by_name):
    for name, text in text_by_name.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)


@pytest.mark.parametrize(
    "names",
    [
        ("train.txt", "test_clean.txt"),
        ("train/a.txt", "dev_matched/a.txt"),
        ("eng.train.txt", "eng.testa.txt"),
        ("news.txt", "news_held_out.txt"),
    ],
)
def test_unmatched_held_out_text_is_rejected(names):
    write_files({f"corpus/{name}": f"the text of {name}\n" for name in names})

    assert Path(names[1]).parts[0] in get_user_error(Corpus, "corpus")


@pytest.mark.parametrize(
    "column",
    [
        ("in_test_set", False, True),
        ("test_set", 0, 1),
        ("data_type", "", "test"),
        ("dataset", "imdb_train", "imdb_test"),
    ],
)
def test_unused_split_indicator_is_rejected(column):
    assert column[0] in get_user_error(load_labeled_texts, write_split_table(*column))


@pytest.mark.parametrize("name", ["eval.csv", "holdout.csv", "holdout.txt"])
def test_held_out_image_list_is_rejected(name):
    root = write_images(Path("photos"), IMAGE_NAMES)
    (root / name).write_text("\n".join(IMAGE_NAMES[6:]))

    assert name in get_user_error(load_image_splits, "photos")


def test_held_out_image_files_are_rejected():
    names = [f"a/{split}_{index}.png" for split in ("train", "test") for index in range(2)]
    write_images(Path("photos"), names + IMAGE_NAMES)

    assert "test_0" in get_user_error(load_image_splits, "photos")


@pytest.mark.parametrize("key", ["split", "test_idx", "group"])
def test_split_array_is_rejected(key):
    values = np.arange(2) if key == "test_idx" else np.array(["train", "test"] * 2)
    np.savez("arrays.npz", images=np.zeros((4, 8, 8), np.uint8), **{key: values})

    assert key in get_user_error(load_image_splits, "arrays.npz")


def test_held_out_source_is_only_evaluated():
    np.savez("test.npz", images=np.zeros((4, 8, 8), np.uint8))
    write_table("reviews.csv", TABLE_ROWS[:150])

    assert "test.npz" in get_user_error(load_image_splits, "test.npz")
    assert len(load_image_splits("test.npz", requires_train=False).validation) == 4
    assert len(load_labeled_texts(write_table("reviews_test.csv", TABLE_ROWS[150:])).train) == 0


def test_predictions_are_not_labels():
    root = write_images(Path("photos"), [Path(name).name for name in IMAGE_NAMES])
    rows = [f"x{index}.png,{'ab'[index % 2]}\n" for index in range(8)]
    (root / "train.csv").write_text("filename,label\n" + "".join(rows[:6]))
    (root / "predictions.csv").write_text("filename,label\n" + "".join(rows[6:]))

    splits = load_image_splits("photos")

    assert len(splits.train) + len(splits.validation) == 6


def test_ordinary_names_with_split_words_load():
    names = ["test_tube", "bullet_train", "cat", "dog", "the_acid_test", "owl", "fox"]
    write_images(Path("photos"), [f"{name}/{name}_{index}.png" for name in names for index in "01"])
    write_files({f"books/{name}.txt": f"the text of {name}\n" for name in names})

    assert load_image_splits("photos").train.classes == sorted(names)
    assert Corpus("books").file_count == len(names)
    assert not load_labeled_texts(write_split_table("test_score", 70, 85)).is_presplit


def test_trained_texts_are_found_in_another_spacing():
    trained_hashes = np.array([hash_text("It's good, isn't it?")])
    split = TextSplit([["it 's good , is n't it ?"], ["it 's bad ."]], np.zeros(2))

    assert find_respaced_texts(split, trained_hashes).tolist() == [True, False]


def test_pairs_keep_the_split_of_the_pretrained_column():
    rows = [(text, f"peace {index}", label) for index, (text, label) in enumerate(TABLE_ROWS)]
    table = write_table("pairs.csv", rows, ["text", "answer", "label"])
    corpus = Corpus(table)
    hashes = np.array([hash_text(text) for text in iterate_texts(corpus.train)])

    texts = load_labeled_texts(table, text_columns=["text", "answer"], pretraining_hashes=hashes)

    actual = [text for text, _ in texts.validation_splits[0].texts]
    assert actual == list(iterate_texts(corpus.validation))


def test_repeated_corpus_does_not_train_on_its_tail():
    text = read_speeches(20_000)
    Path("twice.txt").write_text(text + text, "utf-8")
    lines = text.strip().splitlines()

    run = train("pretrain_bert.py", Path("run"), data="twice.txt")

    trained_hashes = read_checkpoint(run)["data"]["unlabelled"].tolist()
    assert hash_text(lines[0]) in trained_hashes
    assert hash_text(lines[-1]) not in trained_hashes


def test_negative_float_images_keep_their_range_and_the_model_keeps_its_scale():
    for index, name in enumerate(IMAGE_NAMES):
        path = Path("radar", name).with_suffix(".tif")
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.eye(8, dtype=np.float32) * 3 - 10 - index).save(path)

    run = train("train_vit.py", Path("run"), data="radar")

    assert read_checkpoint(run)["tones"] == {"clear": 128, "white": -7, "black": -17}
    call_main("finetune.py", init=run, data="radar", eval_only=True)
    stored_conversion = PixelConversion(white_level=4095)
    assert stored_conversion.fit_to_ranges([(100, 900)]) == stored_conversion
    assert "4095" in get_user_error(stored_conversion.fit_to_ranges, [(-18, -8)])


def test_predict_rejects_unknown_tokens_and_ignored_flags(capsys):
    model = "included:text-classifier"

    assert "[UNK]" in get_user_error(run_predict, capsys, model, "a fine long film", "电影")
    assert "--encoding" in get_user_error(run_predict, capsys, model, "good", encoding="cp1252")
