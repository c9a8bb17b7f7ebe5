"""Reading a text corpus: its formats, its token cache, and the sequences that are drawn from it."""

import json
import pickle
import random
import tracemalloc
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
from support.commands import get_user_error, train
from support.hub_models import get_corpus_text, train_tokenizer
from support.text_data import (
    FIRST_INTEGER_ID,
    INTEGER_TOKENIZER,
    INTEGER_VOCABULARY,
    SEP_ID,
    load_pair_dataset,
)

from bamboo.analysis.inputs import select_sequences
from bamboo.datasets.tables import MAX_LINE_LENGTH
from bamboo.hub.download import ModelDirectory
from bamboo.hub.tokenizer import build_any_tokenizer
from bamboo.hub.vocabulary import read_tokenizer
from bamboo.text import token_cache
from bamboo.text.corpus import Corpus, iterate_texts
from bamboo.text.pretraining import IS_NEXT

DOCUMENTS = [["1 2 .", "3"], ["4 5"], ["6 [SEP] 7"]]  # the lines of each
# The literal "[SEP]" is ordinary text, which gives three unknown tokens.
DOCUMENT_TOKEN_IDS = [7, 8, 5, 9, SEP_ID, 10, 11, SEP_ID, 12, 1, 1, 1, 13, SEP_ID]


def read_token_ids(source):
    return token_cache.load_tokens(Corpus(source), INTEGER_VOCABULARY).read()


def write_wikiextractor_directory(path):
    text = ""
    for lines in DOCUMENTS:
        body = "\n\n".join(lines)
        text += f'<doc id="9" title="x">\n{body}\n</doc>\n'
    (path / "AA").mkdir(parents=True)
    (path / "AA/wiki_00").write_text(text, encoding="utf-8-sig", newline="\r\n")


def write_json_lines(path):
    records = [{"id": 1, "text": "\n".join(lines)} for lines in DOCUMENTS]
    path.write_text("".join(json.dumps(record) + "\n" for record in records))


def write_file_per_document(path):
    path.mkdir()
    for index, lines in enumerate(DOCUMENTS):
        (path / f"{index}.TXT").write_text("\r".join(lines))
    for ignored_name in ("README.md", ".DS_Store", "picture.png"):
        (path / ignored_name).write_bytes(b"\xff\xfe")


def measure_peak_tokenizing_memory(megabytes):
    line = "1999 " * 200 + "\n"
    Path("text.txt").write_text(line * 1000 * megabytes)
    tracemalloc.start()
    try:
        assert len(read_token_ids("text.txt")) == 200_000 * megabytes + 1
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    return peak_bytes


def get_pretraining_error(source):
    return get_user_error(train, "pretrain_bert.py", None, data=source)


@pytest.mark.parametrize(
    "write_corpus", [write_wikiextractor_directory, write_json_lines, write_file_per_document]
)
def test_every_corpus_format_gives_identical_tokens(write_corpus):
    write_corpus(Path("corpus"))

    assert read_token_ids("corpus").tolist() == DOCUMENT_TOKEN_IDS


def test_chunk_boundaries_do_not_split_or_drop_lines(monkeypatch):
    rng = random.Random(0)
    lines = []
    for _ in range(200):
        words = [str(rng.randrange(99)) for _ in range(rng.randrange(30))]
        lines.append(" ".join(words))
    Path("text.txt").write_text("\n".join(lines))
    monkeypatch.setattr("bamboo.text.chunks.CHUNK_BYTES", 37)

    chunks = Corpus("text.txt").train

    assert len(chunks) > 100
    assert list(iterate_texts(chunks)) == [line for line in lines if line]


def test_token_cache_is_reused_until_contents_change():
    with patch.object(token_cache, "tokenize_corpus", wraps=token_cache.tokenize_corpus) as spy:
        for text, first_integer, expected_call_count in [
            ("1 2", 1, 1),
            ("1 2", 1, 1),
            ("3 2", 3, 2),
        ]:
            Path("text.txt").write_text(text)

            assert read_token_ids("text.txt")[0] == FIRST_INTEGER_ID + first_integer
            assert spy.call_count == expected_call_count


def test_tokenizing_memory_does_not_grow_with_corpus_size():
    small_peak = measure_peak_tokenizing_memory(megabytes=2)
    large_peak = measure_peak_tokenizing_memory(megabytes=20)

    assert large_peak < 1.5 * small_peak


def test_decoding_error_names_file_and_line():
    Path("latin.txt").write_bytes(b"1 2 3 4 5\n" * 150_000 + b"caf\xe9\n")

    message = get_user_error(read_token_ids, "latin.txt")

    assert "latin.txt" in message
    assert "150001" in message
    assert "--encoding" in message


def test_json_array_is_read_as_table():
    Path("object.json").write_text('{"text": "1 2"}')
    Path("array.json").write_text('[{"text": "1 2"}, {"text": "3 4"}]')

    assert len(read_token_ids("object.json")) == 3
    assert len(read_token_ids("array.json")) == 6


def test_pretraining_rejects_missing_or_empty_directory():
    assert "my-corpus" in get_pretraining_error("my-corpus")

    Path("my-corpus").mkdir()
    assert "my-corpus" in get_pretraining_error("my-corpus")


def test_pretraining_rejects_corpus_shorter_than_sequence_length():
    Path("short.txt").write_text("a few words")

    assert "--length 64" in get_pretraining_error("short.txt")


def test_pretraining_rejects_line_over_maximum_length():
    Path("long.txt").write_bytes(b"a" * (MAX_LINE_LENGTH + 1))

    message = get_pretraining_error("long.txt")

    assert "long.txt" in message
    assert f"{MAX_LINE_LENGTH:,}" in message


def test_sentence_pairs_start_at_sentences_and_half_are_consecutive():
    # The corpus counts from 0 to 1999, with 4 integers to a sentence and 100 to a document.
    sentences = [f"{start} {start + 1} {start + 2} {start + 3} ." for start in range(0, 2000, 4)]
    documents = [" ".join(sentences[start : start + 25]) for start in range(0, 500, 25)]
    Path("wiki_00").write_text("".join(f'<doc id="1">\n{text}\n</doc>\n' for text in documents))
    first_validation_integer = 1910

    batch = load_pair_dataset("wiki_00", length=32)[range(1000)]

    is_consecutive = np.zeros(1000, bool)
    for index, sequence in enumerate(batch.inputs):
        token_ids, segment_ids = sequence.unbind(1)
        integers = token_ids - FIRST_INTEGER_ID
        first_text = integers[(segment_ids == 0) & (integers >= 0)]
        second_text = integers[(segment_ids == 1) & (integers >= 0)]
        assert (token_ids == SEP_ID).sum() == 2
        assert first_text[0] % 4 == 0
        assert first_text[0] // 100 == first_text[-1] // 100
        assert integers.max() < first_validation_integer
        is_consecutive[index] = len(second_text) > 0 and second_text[0] == first_text[-1] + 1
    is_labeled_next = (batch.labels == IS_NEXT).numpy()
    assert is_consecutive[is_labeled_next].mean() > 0.95
    assert is_consecutive[~is_labeled_next].mean() < 0.02
    assert 0.42 < is_labeled_next.mean() < 0.55


def test_dataset_is_pickled_for_workers_without_its_tokens():
    Path("text.txt").write_text("1 2 3 . " * 100_000)
    dataset = load_pair_dataset("text.txt", length=32)

    pickled_dataset = pickle.dumps(dataset)

    assert len(pickled_dataset) < 100_000
    assert pickle.loads(pickled_dataset)[range(4)].inputs.equal(dataset[range(4)].inputs)


@pytest.mark.parametrize("kind", ["wordpiece", "bpe"])
def test_analysis_sequences_ignore_bom_crlf_and_blank_lines(kind):
    train_tokenizer(kind, "tokenizer")
    description = read_tokenizer(ModelDirectory("tokenizer"), "BertTokenizer")
    tokenizer = build_any_tokenizer(description)
    text = get_corpus_text()[:3000]
    Path("plain.txt").write_text(text, encoding="utf-8")
    Path("windows.txt").write_text(text.replace("\n", "\n\n"), encoding="utf-8-sig", newline="\r\n")

    expected, _ = select_sequences("plain.txt", 10, tokenizer, max_length=20)
    actual, _ = select_sequences("windows.txt", 10, tokenizer, max_length=20)

    assert expected.shape == (10, 20)
    assert actual.equal(expected)


@pytest.mark.parametrize(
    ("contents", "expected_names"),
    [
        pytest.param("1 2 3 4 5".encode("utf-16"), ["text.txt", "--encoding"], id="utf-16"),
        pytest.param(b"\n", ["text.txt", "--text"], id="no-tokens"),
        pytest.param(None, ["text.txt"], id="missing-file"),
    ],
)
def test_analysis_rejects_unusable_text(contents, expected_names):
    path = Path("text.txt")
    if contents is not None:
        path.write_bytes(contents)

    message = get_user_error(select_sequences, path.name, 10, INTEGER_TOKENIZER, 20)

    assert all(name in message for name in expected_names)
    path.write_text("1 2 3 4 5")
    select_sequences(path.name, 10, INTEGER_TOKENIZER, 20)
