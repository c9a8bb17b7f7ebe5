"""Fuzzing the readers of tables, vocabularies and checkpoints, which may raise only UserError."""

import random
from pathlib import Path

import pytest
import torch
from support.commands import get_user_error
from support.datasets import TABLE_COLUMNS, generate_mutations
from support.runs import read_checkpoint

from bamboo import UserError
from bamboo.datasets.tables import read_columns
from bamboo.hub.vocabulary import open_vocabulary
from bamboo.pretrained import open_checkpoint
from bamboo.text.tokenizers import build_tokenizer


def read_table(path):
    return read_columns(path, TABLE_COLUMNS)


def encode_with_vocabulary(path):
    tokenizer = build_tokenizer(open_vocabulary(str(path)))
    return tokenizer.encode("éb b \0 \ud800")


@pytest.mark.parametrize(
    ("contents", "read_file"),
    [
        ('title\ntext\tlabel\n"é" a\t1\nb\t0\n', read_table),
        ('text,label\n"a,\nb",1\nc,0\n', read_table),
        ("[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\né\n##b\n", encode_with_vocabulary),
    ],
    ids=["tsv", "csv", "vocabulary"],
)
def test_mutated_text_file_is_read_or_rejected_in_one_line(contents, read_file):
    path = Path("vocab.txt")
    mutation_count = 300

    rejected_count = 0
    for mutated in generate_mutations(contents.encode(), mutation_count):
        path.write_bytes(mutated)
        try:
            values = read_file(path)
        except UserError as error:
            assert "\n" not in str(error)
            rejected_count += 1
        else:
            assert len(values) > 0

    assert 0 < rejected_count < mutation_count


def test_checkpoint_with_flipped_bits_is_rejected_or_read_unchanged(vit_run):
    original = (vit_run / "checkpoint.pt").read_bytes()
    expected_weights = read_checkpoint(vit_run)["model"]
    offsets = random.Random(0).sample(range(len(original)), 60)

    rejected_count = 0
    for offset in offsets:
        mutated = bytearray(original)
        mutated[offset] ^= 0x55
        Path("mutated.pt").write_bytes(mutated)
        try:
            checkpoint = open_checkpoint("mutated.pt")
        except UserError as error:
            assert "mutated.pt" in str(error)
            rejected_count += 1
        else:
            torch.testing.assert_close(checkpoint.weights, expected_weights, rtol=0, atol=0)

    assert rejected_count > 30


def test_checkpoint_tensor_marked_as_directory_is_rejected(vit_run):
    """No CRC covers the attributes in a zip archive's central directory."""
    data = bytearray((vit_run / "checkpoint.pt").read_bytes())
    header_offset = data.rindex(b"PK\x01\x02", 0, data.rindex(b"/data/0"))
    external_attributes_offset = header_offset + 38
    data[external_attributes_offset] |= 0x10  # the MS-DOS directory attribute
    Path("mutated.pt").write_bytes(data)

    assert "mutated.pt" in get_user_error(open_checkpoint, "mutated.pt")
