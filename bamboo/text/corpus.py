"""The pre-training corpus in --data: its files, splits and fingerprint."""

import hashlib
import json
import math
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from bamboo import UserError
from bamboo.datasets.messages import describe_skipped
from bamboo.datasets.split_columns import SPLIT_HEADER
from bamboo.datasets.splits import has_held_out_word, select_validation_mask
from bamboo.datasets.tables import is_json_path, read_lines
from bamboo.files import (
    get_cache_directory,
    lock_directory,
    open_atomic,
    open_for_reading,
    walk_files,
)
from bamboo.text.chunks import CHUNK_BYTES, Chunk, parse_json_record, split_into_chunks
from bamboo.text.sources import (
    NO_SPLIT,
    REVIEWS_PATH,
    SPEECHES_PATH,
    find_split_files,
    hash_text,
    resolve_source,
)
from bamboo.text.table_splits import read_table_splits

# Plain text, and names with no suffix such as WikiExtractor's wiki_00, but not a README.
TEXT_FILE = re.compile(
    r"(?i)(?!(readme|licen[sc]e|dataset_info)(\.\w+)?$)"
    r"([^.]+|.*\.(te?xt|md|rst|raw|tokens|jsonl?|ndjson|train|valid|val|dev|test|[\d ]+))"
)
TABLE_FILE = re.compile(r"(?i).*\.[ct]sv(\.xz)?")


@dataclass
class FileSummary:
    digest: bytes
    byte_count: int  # uncompressed


class Corpus:
    """The chunks of the text in `source`. For a table, the text is in `column`.

    `validation` is empty if the source has no validation split. The end of `train` then serves.
    `is_legacy` is as in `read_table_splits`. Without `requires_train`, a validation split alone is
    read as a corpus with no splits.
    """

    def __init__(
        self,
        source: str | None,
        encoding: str = "utf-8",
        column: str = "text",
        *,
        is_legacy: bool = False,
        requires_train: bool = False,
    ) -> None:
        self.path = resolve_source(source, SPEECHES_PATH)
        self.notes: list[str] = []
        self.name: str | None = self.path.resolve().name
        if self.path in (SPEECHES_PATH, REVIEWS_PATH):
            self.name = None
            encoding = "utf-8"

        files = find_corpus_files(self.path, encoding, column, self.notes, is_legacy)
        if files.keys() == {"val"}:
            if requires_train:
                raise UserError(f"--data {source} has only test data; pass the training data")
            files = find_corpus_files(self.path, encoding, column, [], is_legacy=True)
        train_files = files.get(NO_SPLIT) or files.get("train", [])
        validation_files = files.get("val") or files.get("test", [])
        content_hash, summaries = scan_files(train_files + validation_files)
        self.fingerprint = content_hash[:12]
        if validation_files:
            self.fingerprint += f"{len(train_files):04x}"  # where the splits divide
        else:
            duplicates = find_duplicates_of_tail(train_files, summaries)
            names = sorted(path.name for path in duplicates)
            self.notes += describe_skipped(names, "file(s) that duplicate validation files")
            train_files = [path for path in train_files if path not in duplicates]

        self.train = list_chunks(train_files, summaries)
        self.validation = list_chunks(validation_files, summaries)
        self.file_count = len(train_files) + len(validation_files)
        self.train_byte_count = sum(summaries[path].byte_count for path in train_files)
        if not self.train:
            raise UserError(f"{source}: found no text to train on")

    def hold_out_tail(self, line_count: int) -> None:
        """Make the last `line_count` lines the validation split, so that training skips them."""
        lines: list[str] = []
        for chunk in reversed(self.train):
            lines[:0] = iterate_texts([chunk])
            if len(lines) >= line_count:
                break
        lines = lines[-line_count:]
        if self.train[-1].is_json:
            path = cache_records(lines)
        else:
            path = cache_lines((f"{line}\n" for line in lines), ".txt")
        self.validation = split_into_chunks(path, path.stat().st_size)
        self.fingerprint += path.stem[:8]

    def sample_lines(self, byte_count: int) -> Iterator[str]:
        """Yield about `byte_count` bytes of lines, from evenly spaced training chunks."""
        stride = math.ceil(self.train_byte_count / byte_count)
        return iterate_texts(self.train[::stride])


def iterate_texts(chunks: Iterable[Chunk]) -> Iterator[str]:
    """Yield the non-empty lines of `chunks`, without the document boundaries."""
    for chunk in chunks:
        yield from filter(None, chunk.read_lines())


def is_text_file(name: str) -> bool:
    return TEXT_FILE.fullmatch(name) is not None


def find_corpus_files(
    path: Path, encoding: str, column: str, notes: list[str], is_legacy: bool
) -> dict[str, list[Path]]:
    """Return UTF-8 files by split. Tables and other encodings are converted, into the cache."""
    if is_tabular(path, encoding, column):
        return convert_tables(path, encoding, column, notes, is_legacy)
    files = find_split_files(path, is_text_file, notes, is_legacy)
    if encoding != "utf-8":
        for split, split_files in files.items():
            files[split] = [convert_to_utf8(file, encoding) for file in split_files]
    return files


def is_tabular(path: Path, encoding: str, column: str) -> bool:
    """Return whether the corpus at `path` is in tables rather than in text files."""
    if path.is_dir():
        files = [path / name for name in sorted(walk_files(path))]
        text_files = [file for file in files if is_text_file(file.name)]
    else:
        files = [path]
        text_files = [] if TABLE_FILE.fullmatch(path.name) else files
    # The larger kind is the data, so that a text file of notes does not hide the tables.
    table_files = [file for file in files if TABLE_FILE.fullmatch(file.name)]
    if sum_file_sizes(table_files) > sum_file_sizes(text_files):
        return True
    if not text_files or not all(map(is_json_path, text_files)):
        return False
    # JSON Lines is streamed, unless it has labels or splits, or its text is under another key.
    largest_file = max(text_files, key=lambda file: file.stat().st_size)
    first_line = next(filter(str.strip, read_lines(largest_file, encoding)), "{}").strip()
    if column != "text" or first_line.startswith("[") or not first_line.endswith("}"):
        return True
    record = parse_json_record(first_line, largest_file)
    has_split_flag = any(has_held_out_word(key) and isinstance(record[key], bool) for key in record)
    return "label" in record or has_split_flag or any(map(SPLIT_HEADER.fullmatch, record))


def sum_file_sizes(paths: list[Path]) -> int:
    return sum(path.stat().st_size for path in paths)


def convert_tables(
    path: Path, encoding: str, column: str, notes: list[str], is_legacy: bool
) -> dict[str, list[Path]]:
    """Cache `column` as one JSONL file a split, with the validation rows that fine-tuning uses."""
    train_rows, validation_rows = read_table_splits(
        path, [column, "label"], encoding, notes, requires_labels=False, is_legacy=is_legacy
    )
    train_texts = [row.texts[0] for row in train_rows]
    validation_texts = [row.texts[0] for row in validation_rows]
    if validation_texts and not train_texts:
        return {"val": [cache_records(validation_texts)]}
    if not validation_texts:
        hashes = np.array([hash_text(text) for text in train_texts])
        is_validation = select_validation_mask(hashes)
        validation_texts = [train_texts[index] for index in np.flatnonzero(is_validation)]
        train_texts = [train_texts[index] for index in np.flatnonzero(~is_validation)]
    return {"train": [cache_records(train_texts)], "val": [cache_records(validation_texts)]}


def cache_records(texts: list[str]) -> Path:
    lines = (json.dumps({"text": text}) + "\n" for text in texts)
    return cache_lines(lines, ".jsonl")


def convert_to_utf8(path: Path, encoding: str) -> Path:
    uncompressed_suffix = Path(path.name.removesuffix(".xz")).suffix
    return cache_lines(read_lines(path, encoding), uncompressed_suffix)


def cache_lines(lines: Iterable[str], suffix: str) -> Path:
    """Write `lines` to a UTF-8 file in the cache, named by its hash, and return its path."""
    directory = get_cache_directory() / "text"
    staging_path = directory / "converted"
    content_hash = hashlib.sha256()
    with lock_directory(directory):
        with open_atomic(staging_path) as file:
            for line in lines:
                data = line.encode()
                content_hash.update(data)
                file.write(data)
        stem = content_hash.hexdigest()[:16]
        return staging_path.replace(directory / f"{stem}{suffix}")


def scan_files(paths: list[Path]) -> tuple[str, dict[Path, FileSummary]]:
    """Return the hash of the contents of all `paths`, and a summary of each file.

    Every byte is hashed, because sizes and modification times can miss an edit.
    """
    corpus_hash = hashlib.sha256()
    summaries = {}
    for path in paths:
        file_hash = hashlib.sha256()
        with open_for_reading(path) as file:
            while data := file.read(CHUNK_BYTES):
                corpus_hash.update(data)
                file_hash.update(data)
            byte_count = file.tell()
        corpus_hash.update(str(byte_count).encode())
        summaries[path] = FileSummary(file_hash.digest(), byte_count)
    return corpus_hash.hexdigest(), summaries


def find_duplicates_of_tail(paths: list[Path], summaries: dict[Path, FileSummary]) -> set[Path]:
    """Return the `paths` that repeat a file in the last 5% of the text, the validation part."""
    tail_start = 0.95 * sum(summaries[path].byte_count for path in paths)
    tail_path_by_digest = {}
    end_offset = 0
    for path in paths:
        end_offset += summaries[path].byte_count
        if end_offset > tail_start:
            tail_path_by_digest[summaries[path].digest] = path

    duplicates = set()
    for path in paths:
        tail_path = tail_path_by_digest.get(summaries[path].digest)
        if tail_path is not None and tail_path != path:
            duplicates.add(path)
    return duplicates


def list_chunks(paths: list[Path], summaries: dict[Path, FileSummary]) -> list[Chunk]:
    return [*split_into_chunks(path, summaries[path].byte_count) for path in paths]
