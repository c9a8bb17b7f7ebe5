"""Labeled texts in CSV, TSV and JSONL files: their cells, labels, splits and encodings."""

import json
from pathlib import Path

import pytest
from support.commands import call_main, get_user_error, train
from support.datasets import TABLE_COLUMNS, TABLE_ROWS, find_integers, read_speeches, write_table
from support.runs import read_checkpoint

from bamboo.datasets.tables import read_columns
from bamboo.text.corpus import Corpus, iterate_texts
from bamboo.text.labeled import load_labeled_texts


def load_with_labels(labels, **options):
    """Load a table of 60 rows that cycles through `labels`."""
    rows = [(f"text {index}", labels[index % len(labels)]) for index in range(60)]
    return load_labeled_texts(write_table("table.csv", rows), **options)


def list_texts(split):
    return [text for (text,) in split.texts]


def change_case_and_spacing(rows):
    return [(" " + text.upper().replace(" ", "  "), label) for text, label in rows]


# Cells


def test_long_multiline_cell_is_read_completely():
    expected = [["a, b\n" * 50_000 + "c", "1"], ["d", "0"]]
    path = Path(write_table("table.csv", expected))

    assert [row.cells for row in read_columns(path, TABLE_COLUMNS)] == expected


def test_empty_text_column_is_rejected():
    table = write_table("table.csv", [("", label) for _, label in TABLE_ROWS])

    message = get_user_error(load_labeled_texts, table)

    assert "table.csv" in message
    assert "'text'" in message


def test_jsonl_and_csv_give_same_dataset_and_analysis(bert_run):
    lines = read_speeches(9000).splitlines()
    rows = [(line, index % 2) for index, line in enumerate(lines) if line]
    write_table("texts.csv", rows)
    records = [json.dumps({"Text": text, "label": label}) + "\n" for text, label in rows]
    Path("texts.jsonl").write_text("".join(records))

    call_main("analyze.py", "figure1", bert_run, text="texts.csv", out="csv")
    call_main("analyze.py", "figure1", bert_run, text="texts.jsonl", out="jsonl")

    expected_fingerprint = load_labeled_texts("texts.csv").fingerprint
    assert load_labeled_texts("texts.jsonl").fingerprint == expected_fingerprint
    assert Path("jsonl/figure1.csv").read_text() == Path("csv/figure1.csv").read_text()


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_non_utf8_table_requires_encoding_flag(encoding):
    rows = [(f"café {text}", label) for text, label in TABLE_ROWS]
    expected_fingerprint = load_labeled_texts(write_table("utf8.csv", rows)).fingerprint
    table = write_table("encoded.csv", rows, encoding=encoding)

    message = get_user_error(load_labeled_texts, table)

    assert "encoded.csv" in message
    assert "--encoding" in message
    assert load_labeled_texts(table, encoding=encoding).fingerprint == expected_fingerprint


def test_unknown_encoding_is_rejected():
    table = write_table("table.csv", TABLE_ROWS)

    assert "--encoding utf-9" in get_user_error(load_labeled_texts, table, encoding="utf-9")


# Labels


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        pytest.param(["1,200.5", "950"], [950, 1200.5], id="comma-thousands"),
        pytest.param(["1.200,5", "3"], [3, 1200.5], id="point-thousands"),
        pytest.param(["1 200,5", "0,25"], [0.25, 1200.5], id="space-thousands"),
        pytest.param(["3.800", "5.000"], [3.8, 5], id="three-decimals"),
        pytest.param(["1,200,000", "1,200", "7.5"], [7.5, 1200, 1.2e6], id="millions"),
        pytest.param(["-2.5e3", ".5"], [-2500, 0.5], id="exponent"),
    ],
)
def test_number_format_is_inferred_from_whole_column(labels, expected):
    texts = load_with_labels(labels)

    mean, std = texts.label_scale
    actual = sorted(set(texts.train.labels.astype(float) * std + mean))
    tolerance = 1e-6 * max(map(abs, expected))
    assert actual == pytest.approx(expected, abs=tolerance)


@pytest.mark.parametrize(
    ("labels", "invalid_label", "valid_label"),
    [
        pytest.param(["950"], "1,200", "1200", id="comma-is-ambiguous"),
        pytest.param(["950"], "2.200", "2.2", id="point-is-ambiguous"),
        pytest.param(["1.5"], "2,5", "2.5", id="two-decimal-marks"),
        pytest.param(["1.5", "2.5"], "high", "3.5", id="not-a-number"),
        pytest.param(["cat", "dog"], "cat, dog", "owl", id="multi-label-comma"),
        pytest.param(["a", "b"], "b|a", "c", id="multi-label-pipe"),
        pytest.param(["['a']", "['b']"], "['a', 'b']", "['c']", id="multi-label-list"),
        pytest.param(["1", "2"], "1,2", "1,3", id="multi-label-numbers"),
    ],
)
def test_ambiguous_label_is_rejected(labels, invalid_label, valid_label):
    message = get_user_error(load_with_labels, [*labels, invalid_label])

    assert "table.csv" in message
    assert invalid_label in message
    assert len(load_with_labels([*labels, valid_label]).train) > 0


def test_many_distinct_labels_require_regression_flag():
    labels = [f"${index}" for index in range(60)]

    message = get_user_error(load_with_labels, labels)

    assert 60 in find_integers(message)
    assert "--no-regression" in message
    assert len(load_with_labels(labels, regression=False).classes) == 60


@pytest.mark.parametrize(
    ("labels", "regression"),
    [
        pytest.param(["Sci/Tech", "Sports"], None, id="slash"),
        pytest.param(["01", "1", "001"], None, id="leading-zeros"),
        pytest.param(["good", "very good"], None, id="shared-word"),
        pytest.param(["1.1", "1.10"], False, id="equal-as-numbers"),
    ],
)
def test_class_labels_are_compared_as_text(labels, regression):
    assert sorted(load_with_labels(labels, regression=regression).classes) == sorted(labels)


# Splits


@pytest.mark.parametrize(
    ("header", "row"),
    [
        pytest.param(["text"], ["new"], id="no-label-column"),
        pytest.param(TABLE_COLUMNS, ["new", "-1"], id="integer-placeholder"),
        pytest.param(TABLE_COLUMNS, ["new", "-1.0"], id="float-placeholder"),
        pytest.param(TABLE_COLUMNS, ["new", ""], id="empty-label"),
    ],
)
def test_unlabeled_test_table_is_skipped_in_finetuning_and_pretraining(header, row):
    write_table("dataset/zip/my_train.csv", TABLE_ROWS)
    write_table("dataset/zip/my_test.tsv", [row], header, delimiter="\t")

    texts = load_labeled_texts("dataset")
    corpus = Corpus("dataset")

    (validation,) = texts.validation_splits
    assert len(texts.train + validation) == 200
    assert "my_test.tsv" in texts.notes[0]
    assert list(iterate_texts(corpus.validation)) == list_texts(validation)


def test_malformed_test_table_is_rejected_not_skipped():
    write_table("dataset/train.csv", TABLE_ROWS[:100])
    write_table("dataset/test.csv", [*TABLE_ROWS[100:], ["a row with no label cell"]])

    message = get_user_error(load_labeled_texts, "dataset")

    assert "test.csv" in message
    assert find_integers(message) == [102, 1, 2]  # the line, and its actual and expected cell count


def test_duplicates_up_to_case_and_spacing_share_split():
    table = write_table("table.csv", TABLE_ROWS + change_case_and_spacing(TABLE_ROWS))

    texts = load_labeled_texts(table)

    (validation,) = texts.validation_splits
    train_ids = {text.split()[-1] for text in list_texts(texts.train)}
    validation_ids = {text.split()[-1] for text in list_texts(validation)}
    assert train_ids.isdisjoint(validation_ids)
    assert len(validation) == 2 * len(validation_ids)


def test_incomplete_rows_and_duplicates_of_validation_rows_are_counted():
    repeated_row = TABLE_ROWS[-1]
    write_table("dataset/train.csv", [*TABLE_ROWS, repeated_row, ("", "no"), ("the peace", "")])
    write_table("dataset/dev.csv", change_case_and_spacing(TABLE_ROWS[:50]))

    texts = load_labeled_texts("dataset")

    assert len(texts.train) == 151
    # Each note has a count, then the first line numbers.
    assert [find_integers(note) for note in texts.notes] == [[1, 203], [1, 204], [50, 2, 3, 4]]


# Tokenization for fine-tuning


def test_mostly_unknown_tokens_are_rejected_in_finetuning(bert_run):
    rows = [(f"λόγος {'ω' * index}", label) for index, (_, label) in enumerate(TABLE_ROWS[:40])]
    table = write_table("greek.csv", rows)

    assert "[UNK]" in get_user_error(call_main, "finetune.py", init=bert_run, data=table)


def test_texts_are_truncated_to_model_length_and_counted(corpus_path, capsys):
    bert_run = train("pretrain_bert.py", "bert", data=corpus_path, length=200, steps=0)
    rows = [("war " * (150 + index), label) for index, (_, label) in enumerate(TABLE_ROWS[:60])]
    table = write_table("table.csv", rows)

    run = train("finetune.py", Path("run"), init=bert_run, data=table, steps=0)

    assert read_checkpoint(run)["reads"]["length"] == 200
    output_lines = capsys.readouterr().out.splitlines()
    assert [11, 200] in [find_integers(line) for line in output_lines]
