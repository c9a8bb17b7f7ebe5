"""Labeled texts: reading a table's columns, inferring its labels, and batching its examples."""

import csv
import random
from pathlib import Path

import numpy as np
import pytest
import torch
from support.commands import get_user_error
from support.datasets import write_table
from support.text_data import INTEGER_TOKENIZER

from bamboo.datasets.tables import MissingColumnError, read_columns
from bamboo.text.classification import ShuffledTextClassificationDataset, truncate_texts
from bamboo.text.labeled import TextSplit, load_labeled_texts
from model import PADDING_SEGMENT

HEADER = ["text", "label"]
CSV_EDGE_CASES = ["a", "é", " b", '"', ",", ";", "\u2028", "\n", "\n\n", "\t", ",1\n"]


def read_cells(path):
    return [row.cells for row in read_columns(Path(path), HEADER)]


def write_integer_label_table():
    rows = [[f"t{index}", 500 * index] for index in range(60)]
    return write_table("texts.csv", rows, header=HEADER)


@pytest.mark.parametrize("seed", range(40))
def test_csv_writer_output_round_trips(seed):
    rng = random.Random(seed)
    delimiter = rng.choice(",;\t")
    expected = []
    for _ in range(20):
        text = "x" + "".join(rng.choices(CSV_EDGE_CASES, k=5)) + "y"
        expected.append([text, rng.choice("01")])
    quoting = rng.choice([csv.QUOTE_ALL, csv.QUOTE_MINIMAL])
    encoding = rng.choice(["utf-8", "utf-8-sig"])
    with open("texts.csv", "w", encoding=encoding, newline="") as file:
        writer = csv.writer(file, delimiter=delimiter, quoting=quoting)
        writer.writerows([["A title row"], [], ["id", "LABEL", " Text"]])
        writer.writerows([7, label, text] for text, label in expected)
        writer.writerow(["", "", ""])

    assert read_cells("texts.csv") == expected


@pytest.mark.parametrize("delimiter", [",", "\t"], ids=["comma", "tab"])
def test_unbalanced_quotes_do_not_merge_rows(delimiter):
    rows = [['"open', "a"], ["plain", "b"], ['say "hi" now', "a"], ['"again', "b"]]
    Path("texts.csv").write_text("\n".join(delimiter.join(row) for row in [HEADER, *rows]))

    assert read_cells("texts.csv") == rows


@pytest.mark.parametrize(
    ("labels", "expected_classes"),
    [
        pytest.param(["Yes", "no", "yes"], ["no", "Yes"], id="case-insensitive"),
        pytest.param(["10", "2.0", "2"], ["2.0", "10"], id="integers"),
        pytest.param(["1", "2,5"], [], id="decimal-comma-regression"),
    ],
)
def test_classes_are_inferred_and_splits_share_no_text(labels, expected_classes):
    rows = [[f"text {index % 100}", labels[index % len(labels)]] for index in range(300)]
    table_path = write_table("texts.csv", rows, header=HEADER, delimiter=";")

    data = load_labeled_texts(table_path)

    [validation] = data.validation_splits
    train_texts = {text for [text] in data.train.texts}
    validation_texts = {text for [text] in validation.texts}
    assert data.classes == expected_classes
    assert len(train_texts | validation_texts) == 100
    assert 0 < len(validation_texts) < 20
    assert train_texts.isdisjoint(validation_texts)


def test_missing_column_error_names_column():
    table_path = write_table("texts.csv", [["good", 1], ["bad", 0]], header=HEADER)

    with pytest.raises(MissingColumnError, match="review") as caught:
        load_labeled_texts(table_path, text_columns=["review"])

    assert "\n" not in str(caught.value)


def test_many_integer_labels_require_regression_flag():
    table_path = write_integer_label_table()

    assert "--regression" in get_user_error(load_labeled_texts, table_path)
    assert len(load_labeled_texts(table_path, regression=False).classes) == 60


def test_regression_labels_are_standardized():
    table_path = write_integer_label_table()

    labels = load_labeled_texts(table_path, regression=True).train.labels

    assert labels.mean() == pytest.approx(0, abs=1e-5)
    assert labels.std() == pytest.approx(1, abs=1e-5)


def test_pair_truncation_matches_bert_algorithm():
    rng = random.Random(0)
    for _ in range(500):
        first = list(range(rng.randrange(20)))
        second = list(range(rng.randrange(20)))
        max_token_count = rng.randrange(25)

        actual = [text.tolist() for text in truncate_texts([first, second], max_token_count)]

        while len(first) + len(second) > max_token_count:
            longer = first if len(first) > len(second) else second
            longer.pop()
        assert actual == [first, second]


def test_bucketed_batches_cover_each_epoch_with_little_padding():
    example_count = 2048
    rng = random.Random(0)
    texts = [["1 " * rng.randint(1, 60)] for _ in range(example_count)]
    split = TextSplit(texts, labels=np.arange(example_count))  # the label identifies the example
    dataset = ShuffledTextClassificationDataset(split, INTEGER_TOKENIZER, 64, batch_size=8, seed=0)

    batches = [dataset[range(start, start + 8)] for start in range(0, 2 * example_count, 8)]

    first_epoch = batches[: len(batches) // 2]
    second_epoch = batches[len(batches) // 2 :]
    for epoch in (first_epoch, second_epoch):
        labels = torch.cat([batch.labels for batch in epoch])
        segment_ids = torch.cat([batch.inputs[:, :, 1].flatten() for batch in epoch])
        assert sorted(labels.tolist()) == list(range(example_count))
        assert (segment_ids == PADDING_SEGMENT).float().mean() < 0.05
    assert not first_epoch[0].labels.equal(second_epoch[0].labels)
    micro_batch = dataset[range(11, 14)]
    assert micro_batch.labels.equal(first_epoch[1].labels[3:6])
