"""Seeded properties of the table reader and the label parser, for texts and images alike."""

import csv
import json
import random
from pathlib import Path

import pytest
from support.commands import get_user_error
from support.datasets import (
    find_integers,
    load_labeled_images,
    make_image_names,
    write_images,
    write_table,
)

from bamboo.datasets.tables import read_columns
from bamboo.images.sources import load_image_splits
from bamboo.text.labeled import load_labeled_texts

FRAGMENTS = ["a", "é", " b", '"', ",", ";", "\n", "\t", "{", "]", "\\"]
ROW_COUNT = 30


def load_texts(labels, **options):
    rows = [(f"text {index}", label) for index, label in enumerate(labels)]
    return load_labeled_texts(write_table("table.csv", rows), **options)


def load_text_classes(labels):
    return load_texts(labels).classes


def count_examples(data):
    return len(data.train) + len(data.validation_splits[0])


def load_image_classes(labels):
    names = [f"x{index}.png" for index in range(len(labels))]
    root = write_images(Path("images"), names, size=(4, 4))
    write_table(root / "table.csv", zip(names, labels, strict=True), header=["file", "label"])
    return load_labeled_images(root).train.classes


def insert_label(classes, label):
    """Return shuffled labels with one `label` at a seeded index, and its line number."""
    rng = random.Random(label)
    labels = classes * (ROW_COUNT // len(classes))
    rng.shuffle(labels)
    index = rng.randrange(len(labels))
    labels.insert(index, label)
    return labels, index + 2


@pytest.mark.parametrize("seed", range(20))
def test_every_format_gives_the_written_cells(seed):
    rng = random.Random(seed)
    header = ["text", "label"]
    expected = [[f"x{''.join(rng.choices(FRAGMENTS, k=4))}y", rng.choice("01")] for _ in range(20)]
    records = [dict(zip(header, row, strict=True)) for row in expected]
    write_table("a.csv", expected, quoting=rng.choice([csv.QUOTE_ALL, csv.QUOTE_MINIMAL]))
    write_table("a.tsv", expected, delimiter="\t")
    Path("array.json").write_text(json.dumps(records, indent=rng.choice([None, 2])))
    for name in ("a.jsonl", "a.ndjson", "lines.json"):
        Path(name).write_text("\n".join(map(json.dumps, records)))

    for name in ("a.csv", "a.tsv", "array.json", "a.jsonl", "a.ndjson", "lines.json"):
        assert [row.cells for row in read_columns(Path(name), header)] == expected


@pytest.mark.parametrize("seed", range(20))
def test_unpaired_quotes_never_merge_rows(seed):
    rng = random.Random(seed)
    expected = [[f"word {index}", f"{rng.random():.{rng.randint(1, 2)}}"] for index in range(40)]
    first, second = sorted(rng.sample(range(40), 2))
    expected[first][0] = f'"{expected[first][0]}'
    expected[second][0] += '"'
    lines = map(rng.choice(",\t").join, [["text", "label"], *expected])
    Path("a.csv").write_text("\n".join(lines))

    assert [row.cells for row in read_columns(Path("a.csv"), ["text", "label"])] == expected


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize("row", ["a,b", "a,b,c,d", '"a "b", c",d,e'])
def test_malformed_row_is_rejected_with_its_line_number(seed, row):
    lines = ["text,label,source", *['"a, b",c,d'] * ROW_COUNT]
    index = random.Random(seed).randrange(1, ROW_COUNT)
    lines.insert(index, row)
    Path("a.csv").write_text("\n".join(lines))

    message = get_user_error(read_columns, Path("a.csv"), ["text", "label"])

    assert find_integers(message)[0] == index + 1


@pytest.mark.parametrize(
    "row", [["Total", "30 rows"], ["Median", "2.5"], ["Average score", "2.51"], ["Sum:", "1 200"]]
)
def test_totals_row_is_rejected_with_its_line_number(row):
    path = Path(write_table("a.csv", [*[["a", "1.5"]] * ROW_COUNT, row]))

    message = get_user_error(read_columns, path, ["text", "label"])

    assert find_integers(message)[0] == ROW_COUNT + 2


@pytest.mark.parametrize(
    "row", [["Average movie", "2"], ["Total garbage", "0"], ["5 stars", "average"], ["Value", "4"]]
)
def test_example_with_a_summary_word_is_accepted(row):
    path = Path(write_table("a.csv", [["a", "1"], row]))

    assert read_columns(path, ["text", "label"])[-1].cells == row


@pytest.mark.parametrize("column", [{"0": "a", "1": "b"}, ["a", "b"]])
def test_column_oriented_json_is_rejected_with_the_pandas_argument(column):
    Path("a.json").write_text(json.dumps({"text": column, "label": column}))

    assert 'orient="records"' in get_user_error(load_labeled_texts, "a.json")


@pytest.mark.parametrize("regression", [None, True])
@pytest.mark.parametrize(
    ("scores", "sentinel", "expected_count"),
    [
        (["0.5", "4.93"], "-999", ROW_COUNT),
        (["-0,53", "4,93"], "-999,00", ROW_COUNT),
        (["-350.5", "4.93"], "-999", ROW_COUNT + 1),
    ],
)
def test_sentinel_is_missing_only_far_below_the_scores(
    scores, sentinel, expected_count, regression
):
    labels, _ = insert_label(scores, sentinel)

    assert count_examples(load_texts(labels, regression=regression)) == expected_count


def test_legacy_regression_run_retains_its_sentinel_targets():
    labels, _ = insert_label(["0.5", "4.93"], "-999")

    assert count_examples(load_texts(labels, classes=[], is_legacy=True)) == len(labels)


@pytest.mark.parametrize("label", ["-1", "-100", "NA"])
def test_no_regression_takes_each_label_as_a_class(label):
    data = load_texts([label, "0", "1", "2", ""] * 10, regression=False)

    assert set(data.classes) == {label, "0", "1", "2"}
    assert count_examples(data) == 40


def test_unlabeled_directory_is_rejected_only_if_labels_are_required():
    root = write_images(Path("images"), make_image_names("cat", "dog", "Unlabeled"), size=(4, 4))

    assert "Unlabeled" in get_user_error(load_labeled_images, root)
    assert len(load_image_splits(str(root)).train) > 0


@pytest.mark.parametrize("load_classes", [load_text_classes, load_image_classes])
class TestLabelColumn:
    @pytest.mark.parametrize("marker", ["NA", "nan", "NULL", "None", "?", "N/A", "-1", "-1.0", ""])
    def test_marker_among_class_numbers_is_not_a_class(self, load_classes, marker):
        labels, _ = insert_label(["0", "1", "2"], marker)

        assert load_classes(labels) == ["0", "1", "2"]

    @pytest.mark.parametrize("sentinel", ["-100", "-999", "-9.0"])
    def test_sentinel_among_class_numbers_is_not_a_class(self, load_classes, sentinel):
        assert load_classes([sentinel, "0", "1"] * 10) == ["0", "1"]

    @pytest.mark.parametrize("classes", [["-100", "0", "100"], ["-100", "-50", "0", "50"]])
    def test_sentinel_value_on_a_scale_is_a_class(self, load_classes, classes):
        assert set(load_classes(classes * 10)) == set(classes)

    @pytest.mark.parametrize(
        ("classes", "label"),
        [
            *[(["cat", "dog"], label) for label in ["cat.", "None", "cat;owl", "cat, owl", "7"]],
            *[(["0", "1"], label) for label in ["-1", "yes", "15", "0.5"]],
        ],
    )
    def test_ambiguous_label_is_rejected_with_its_line_number(self, load_classes, classes, label):
        labels, line_number = insert_label(classes, label)

        assert find_integers(get_user_error(load_classes, labels))[0] == line_number

    @pytest.mark.parametrize("classes", [["-1", "1"], ["0", "4"], ["C", "C#", "C++"], ["A", "A-"]])
    def test_unusual_classes_are_accepted(self, load_classes, classes):
        assert sorted(load_classes(classes * 15)) == classes

    def test_measurements_are_not_classes(self, load_classes):
        assert "table.csv" in get_user_error(load_classes, list(range(20, 32)) * 4)
        assert len(load_classes(list(range(12)) * 4)) == 12
