"""Finding, splitting and decoding the files of a pre-training corpus."""

import json
from pathlib import Path

import pytest
from support.commands import get_user_error, train
from support.datasets import TABLE_ROWS, find_integers, write_table
from support.runs import read_checkpoint, read_result

from bamboo.text.corpus import Corpus, iterate_texts
from bamboo.text.labeled import load_labeled_texts


def write_files(directory, text_by_name, encoding="utf-8"):
    for name, text in text_by_name.items():
        path = Path(directory, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding)


def read_training_lines(source, encoding="utf-8"):
    return list(iterate_texts(Corpus(source, encoding).train))


@pytest.mark.parametrize(
    ("train_name", "validation_name", "test_name"),
    [
        pytest.param("wiki.train.raw", "wiki.valid.raw", "wiki.test.raw", id="files"),
        pytest.param("z/train/a", "z/dev/b.txt", "z/test/unused", id="directories"),
    ],
)
def test_presplit_corpus_trains_only_on_training_split(
    capsys, train_name, validation_name, test_name
):
    text_by_name = {
        train_name: "a a a a\n" * 100 + "B  b b a\n",  # the last line is a validation line
        validation_name: "b b b a\n" * 50,
        test_name: "a b a b\n" * 70,
    }
    write_files("corpus", text_by_name)

    run = train("pretrain_bert.py", Path("run"), data="corpus")

    output_lines = capsys.readouterr().out.splitlines()
    integers_by_line = [find_integers(line) for line in output_lines]
    summary_index = integers_by_line.index([2, 401, 201])  # files, training and validation tokens
    assert Path(test_name).name in output_lines[summary_index + 1]
    assert integers_by_line[summary_index + 2] == [1]  # the count of duplicate lines
    unigram_loss = read_result(run)["unigram_loss"]
    assert f"unigram_loss {unigram_loss:.6g}" in "\n".join(output_lines)


def test_every_file_is_read_or_reported():
    names = ["licensed to kill.txt", "guide.rst", "Vol. 2", "LICENSE", "a.pdf", "z.txt"]
    write_files("corpus", {name: name[0] for name in names})
    Path("corpus/copy of z.txt").write_text("z")

    corpus = Corpus("corpus")

    assert list(iterate_texts(corpus.train)) == ["V", "g", "l", "z"]
    other_type_note, duplicate_note = corpus.notes
    assert find_integers(other_type_note) == [2]
    assert "LICENSE, a.pdf" in other_type_note
    assert find_integers(duplicate_note) == [1]
    assert "copy of z.txt" in duplicate_note


def test_test_file_without_training_split_is_rejected():
    write_files("corpus", {"guide.txt": "a", "test.txt": "b"})

    assert "test.txt" in get_user_error(Corpus, "corpus")

    Path("corpus/guide.txt").rename("corpus/train.txt")
    assert read_training_lines("corpus") == ["a"]


def test_nested_splits_are_rejected():
    names = ["news/train.txt", "news/test.txt", "wiki/train.txt", "wiki/test.txt"]
    write_files("corpus", {name: name for name in names})

    assert "corpus/news" in get_user_error(Corpus, "corpus")
    assert read_training_lines("corpus/news") == ["news/train.txt"]


@pytest.mark.parametrize("source", ["rows.jsonl", "directory"])
def test_labeled_corpus_has_same_validation_split_as_finetuning(source):
    records = [json.dumps({"text": text, "label": label}) + "\n" for text, label in TABLE_ROWS]
    Path("rows.jsonl").write_text("".join(records))
    write_table("directory/rows.csv", TABLE_ROWS)
    Path("directory/description.txt").write_text("Some rows.")
    (expected,) = load_labeled_texts(source).validation_splits

    actual = [[text] for text in iterate_texts(Corpus(source).validation)]

    assert actual == expected.texts


@pytest.mark.parametrize(
    ("encoding", "lines"),
    [
        pytest.param("cp1252", ["un café", "noir"], id="cp1252"),
        pytest.param("utf-16", ["un café", "noir"], id="utf-16"),
        pytest.param("utf-16-le", ["only", "ascii"], id="utf-16-that-is-valid-utf-8"),
    ],
)
def test_non_utf8_corpus_requires_encoding_flag(encoding, lines):
    Path("corpus.txt").write_text("\n".join(lines), encoding)

    message = get_user_error(read_training_lines, "corpus.txt")

    assert "corpus.txt" in message
    assert "--encoding" in message
    assert read_training_lines("corpus.txt", encoding) == lines


def test_mostly_unknown_tokens_are_rejected_in_pretraining(bert_run):
    Path("greek.txt").write_text("λόγος " * 500, "utf-8")
    Path("english.txt").write_text("the " * 500, "utf-8")
    tokens = read_checkpoint(bert_run)["tokenizer"]["ids"]
    Path("vocab.txt").write_text("\n".join(tokens), "utf-8")
    flags = {"vocabulary": "vocab.txt", "steps": 0}

    message = get_user_error(train, "pretrain_bert.py", "greek", data="greek.txt", **flags)

    assert "[UNK]" in message
    train("pretrain_bert.py", "english", data="english.txt", **flags)


def test_corpus_that_is_mostly_duplicates_is_rejected():
    lines = "".join(f"the war of {index} days\n" for index in range(120))
    Path("twice.txt").write_text(lines * 2)
    Path("often.txt").write_text(lines * 30)
    train("pretrain_bert.py", Path("twice"), data="twice.txt", length=16)

    message = get_user_error(train, "pretrain_bert.py", Path("often"), data="often.txt", length=16)

    assert "--data" in message
