"""A corpus as one array of token ids, which is tokenized once and then memory-mapped.

A cache entry has three files: NAME.uint16 or NAME.uint32 with the token ids, NAME.lines with each
line's token offset and hash, and NAME.json, which is written last.
"""

import json
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from tqdm import tqdm

from bamboo.datasets.hashing import hash_json
from bamboo.files import get_cache_directory, lock_directory, open_atomic, write_text_atomic
from bamboo.terminal import print_lines
from bamboo.text.chunk_encoding import ChunkEncoder, EncodedChunk, start_encoding
from bamboo.text.chunks import CHUNK_BYTES, Chunk
from bamboo.text.corpus import Corpus, iterate_texts
from bamboo.text.sources import hash_text
from bamboo.text.tokenizers import Tokenizer, TokenizerDescription, build_tokenizer
from bamboo.train.runtime import CPU_COUNT

# Increment this when the same corpus and tokenizer description would give different cache files.
TOKEN_CACHE_FORMAT = 1
MAX_VALIDATION_BYTES = 2**21  # this already has more tokens than are evaluated
MAX_RECORDED_BYTES = 2**27  # the line hashes of a larger corpus would inflate every checkpoint
MAX_IN_PROCESS_BYTES = 4 * CHUNK_BYTES  # starting workers would take longer than tokenizing
MAX_WORKER_COUNT = 61  # the limit of ProcessPoolExecutor on Windows


@dataclass
class TokenizedCorpus:
    """The training tokens, followed by those of the validation split if the corpus has one."""

    path: Path
    validation_start: int | None
    duplicate_count: int  # training lines that were skipped, as the validation split has them

    def read(self) -> np.ndarray:
        """Return a new memory map, so that none is pickled for a worker or keeps pages resident."""
        if self.path.stat().st_size == 0:  # an empty file cannot be mapped
            return np.zeros(0)
        dtype = self.path.suffix.removeprefix(".")
        return np.memmap(self.path, dtype, mode="r")

    def read_line_records(self) -> np.ndarray:
        """Return (line count, 2): the offset of each line's first token, and its hash."""
        return np.fromfile(self.path.with_suffix(".lines"), np.int64).reshape(-1, 2)

    def read_line_hashes(self, end: int) -> np.ndarray:
        """Return the hashes of the lines that start before the token offset `end`."""
        offsets, hashes = self.read_line_records().T
        return hashes[offsets < end]


def load_tokens(
    corpus: Corpus,
    description: TokenizerDescription,
    build: Callable[..., Tokenizer] = build_tokenizer,
) -> TokenizedCorpus:
    """Return the tokens of `corpus` from the cache, after tokenizing it if they are not there."""
    name = f"{corpus.fingerprint}-{hash_json(description)}-v{TOKEN_CACHE_FORMAT}"
    path = get_cache_directory() / "text" / f"{name}.{select_token_dtype(description)}"
    if not is_cached(path):
        tokenize_corpus(corpus, description, path, build)
    metadata = json.loads(path.with_suffix(".json").read_bytes())
    return TokenizedCorpus(
        path, validation_start=metadata["border"], duplicate_count=metadata["copies"]
    )


def select_token_dtype(description: TokenizerDescription) -> str:
    if max(description["ids"].values()) < 2**16:
        return "uint16"
    return "uint32"


def is_cached(path: Path) -> bool:
    return all(path.with_suffix(suffix).exists() for suffix in (path.suffix, ".lines", ".json"))


def tokenize_corpus(
    corpus: Corpus, description: TokenizerDescription, path: Path, build: Callable[..., Tokenizer]
) -> None:
    """Write the cache entry `path`, unless another process writes it first."""
    validation_chunks = select_validation_chunks(corpus.validation)
    chunks = corpus.train + validation_chunks
    is_training = [index < len(corpus.train) for index in range(len(chunks))]
    should_record_lines = corpus.train_byte_count <= MAX_RECORDED_BYTES
    encoder = ChunkEncoder(
        description=description,
        dtype=select_token_dtype(description),
        validation_hashes={hash_text(text) for text in iterate_texts(validation_chunks)},
        should_hash_lines=should_record_lines or bool(validation_chunks),
        build_tokenizer=build,
    )
    worker_count = 1
    if corpus.train_byte_count > MAX_IN_PROCESS_BYTES:
        worker_count = min(CPU_COUNT, len(chunks), MAX_WORKER_COUNT)

    # The pool starts before the lock is taken. A worker imports the main script, and if that has
    # no __main__ guard, the worker would wait for the lock while this process waits for the worker.
    with start_encoding(encoder, worker_count) as encode_chunks, lock_directory(path.parent):
        if is_cached(path):
            return
        print_lines(f"tokenizing {corpus.path} into {path}")
        encoded_chunks = encode_chunks(chunks, is_training)
        progress = tqdm(encoded_chunks, total=len(chunks), unit="MB", disable=None)
        write_cache_entry(path, progress, len(corpus.train), should_record_lines)


def select_validation_chunks(chunks: list[Chunk]) -> list[Chunk]:
    """Return the leading `chunks` that fit in MAX_VALIDATION_BYTES."""
    byte_count = 0
    for index, chunk in enumerate(chunks):
        byte_count += min(CHUNK_BYTES, chunk.path.stat().st_size)
        if byte_count > MAX_VALIDATION_BYTES:
            return chunks[:index]
    return chunks


def write_cache_entry(
    path: Path, chunks: Iterable[EncodedChunk], train_chunk_count: int, should_record_lines: bool
) -> None:
    validation_start = None
    token_count = 0
    duplicate_count = 0
    with open_atomic(path) as token_file, open_atomic(path.with_suffix(".lines")) as line_file:
        for index, chunk in enumerate(chunks):
            if index == train_chunk_count:
                validation_start = token_count
            token_file.write(chunk.token_ids.tobytes())
            if should_record_lines:
                chunk.line_records[:, 0] += token_count  # from the start of the corpus
                line_file.write(chunk.line_records.tobytes())
            token_count += len(chunk.token_ids)
            duplicate_count += chunk.duplicate_count
    metadata = {"border": validation_start, "copies": duplicate_count}
    write_text_atomic(path.with_suffix(".json"), json.dumps(metadata))
