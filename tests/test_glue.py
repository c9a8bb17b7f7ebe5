"""GLUE: the official files, the tasks' metrics, and the table4 command."""

import re
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import scipy.stats
import sklearn.metrics
from support.commands import call_main, get_user_error
from support.figures import read_csv_rows
from support.runs import read_result
from support.text_data import GLUE_HEADERS, GLUE_ROW_COUNT, write_glue_task

import finetune
from bamboo.datasets import metrics
from bamboo.text.glue import load_glue

WINDOWS_OPTIONS = {"line_separator": "\n\n", "encoding": "utf-8-sig", "newline": "\r\n"}
APPENDED_LINE_NUMBER = GLUE_ROW_COUNT + 2  # after the header and the rows


def generate_binary_pairs():
    """Yield predictions and labels, some of which are constant."""
    rng = np.random.default_rng(0)
    for _ in range(100):
        count = rng.integers(2, 30)
        predictions = rng.random(count) < rng.choice([0, 0.3, 0.5, 1])
        labels = rng.random(count) < rng.choice([0, 0.3, 0.5, 1])
        yield predictions.astype(float), labels.astype(float)


@pytest.mark.parametrize("name", GLUE_HEADERS)
@pytest.mark.parametrize("options", [{}, WINDOWS_OPTIONS], ids=["plain", "bom-crlf-blank-lines"])
def test_official_layout_is_read(name, options):
    expected_texts, expected_labels = write_glue_task(name, **options)
    if name == "STS-B":
        expected_labels = [2.5 * index for index in expected_labels]
    validation_split_count = 2 if name == "MNLI" else 1

    for source in ("glue", f"glue/{name}"):
        data = load_glue(name.lower(), source)

        assert data.train.texts == expected_texts
        assert data.train.labels.tolist() == expected_labels
        validation_sizes = [len(split) for split in data.validation_splits]
        assert validation_sizes == [GLUE_ROW_COUNT] * validation_split_count


@pytest.mark.parametrize(
    ("row", "expected_values"),
    [
        pytest.param(b"1\tonly one", ["2", "4"], id="too-few-cells"),
        pytest.param(b"1\ta\tb\tc\tentailment", ["5", "4"], id="too-many-cells"),
        pytest.param(b"1\ta\tb\tmaybe", ["maybe"], id="unknown-label"),
        pytest.param(b"1\tcaf\xe9\tb\tentailment", ["UTF-8"], id="latin-1"),
    ],
)
def test_invalid_row_error_names_file_line_and_value(row, expected_values):
    write_glue_task("RTE")
    with open("glue/RTE/dev.tsv", "ab") as file:
        file.write(b"\n" + row)

    message = get_user_error(load_glue, "rte", "glue")

    for value in ["dev.tsv", APPENDED_LINE_NUMBER, *expected_values]:
        assert re.search(rf"\b{value}\b", message), value


def test_malformed_qqp_rows_are_skipped_and_reported():
    write_glue_task("QQP")
    with open("glue/QQP/train.tsv", "a") as file:
        file.write("\n1\t2\t3\thalf of\nthe question\t0")

    data = load_glue("qqp", "glue")

    assert len(data.train) == GLUE_ROW_COUNT
    note = data.summarize()[1]
    numbers = [int(number) for number in re.findall(r"\d+", note)]
    assert numbers == [2, APPENDED_LINE_NUMBER, APPENDED_LINE_NUMBER + 1]  # the count, the lines


@pytest.mark.filterwarnings("ignore")  # scikit-learn warns about constant inputs
def test_matthews_correlation_matches_scikit_learn():
    for predictions, labels in generate_binary_pairs():
        expected = sklearn.metrics.matthews_corrcoef(labels, predictions)

        assert metrics.matthews(predictions, labels) == pytest.approx(expected, abs=1e-9)


def test_f1_and_accuracy_matches_scikit_learn():
    for predictions, labels in generate_binary_pairs():
        f1 = sklearn.metrics.f1_score(labels, predictions, zero_division=0)
        accuracy = sklearn.metrics.accuracy_score(labels, predictions)

        assert metrics.f1_and_accuracy(predictions, labels) == pytest.approx((f1 + accuracy) / 2)


@pytest.mark.filterwarnings("ignore")  # SciPy warns about constant inputs
def test_spearman_correlation_matches_scipy_with_ties():
    rng = np.random.default_rng(0)
    for _ in range(100):
        count = rng.integers(2, 30)
        predictions = rng.integers(rng.choice([1, 3, 99]), size=count) / 2
        labels = rng.integers(rng.choice([1, 3, 99]), size=count) / 2
        expected = np.nan_to_num(scipy.stats.spearmanr(predictions, labels).statistic)

        assert metrics.spearman(predictions, labels) == pytest.approx(expected, abs=1e-9)


@pytest.mark.usefixtures("in_process_studies")
def test_table4_reports_medians_over_seeds_and_reuses_finished_runs(bert_run):
    for name in GLUE_HEADERS:
        write_glue_task(name)
    Path("a|b").symlink_to(bert_run)  # the name must be escaped in a Markdown table

    with patch.object(finetune, "main", wraps=finetune.main) as finetune_main:
        for _ in range(2):
            call_main("bamboo/studies/table4.py", "a|b", data="glue", seeds=3, steps=2, out="table")
            assert finetune_main.call_count == 8 * 3  # tasks and seeds

    scores = [float(row["score"]) for row in read_csv_rows("table/table4.csv")]
    medians = np.median(np.reshape(scores, (8, 3)), axis=1)
    cells = " | ".join(f"{score:.1f}" for score in [*medians, medians.mean()])
    assert f"| a\\|b | {cells} |" in Path("table/table4.md").read_text()
    [mnli_run] = Path("table").glob("*/mnli-seed0")
    assert read_result(mnli_run)["examples"] == 2 * GLUE_ROW_COUNT
