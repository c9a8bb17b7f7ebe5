"""Tokenizing the chunks of a corpus, in this process or in a pool of worker processes."""

import os
from collections.abc import Callable, Iterator
from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from bamboo import UserError
from bamboo.text.chunks import DOCUMENT_END, Chunk
from bamboo.text.sources import hash_text
from bamboo.text.tokenizers import Tokenizer, TokenizerDescription
from bamboo.train.workers import exit_with_parent


@dataclass
class EncodedChunk:
    token_ids: np.ndarray
    line_records: np.ndarray  # (line count, 2): the offset of each line's first token, and its hash
    duplicate_count: int  # of the lines that were skipped


# Takes the chunks, and for each whether it is training text. Yields the results in order.
EncodeChunks = Callable[[list[Chunk], list[bool]], Iterator[EncodedChunk]]


@dataclass
class ChunkEncoder:
    description: TokenizerDescription
    dtype: str  # of the token ids
    validation_hashes: set[int]  # a training line with one of these hashes is skipped
    should_hash_lines: bool
    build_tokenizer: Callable[..., Tokenizer]

    @cached_property
    def tokenizer(self) -> Tokenizer:
        # "[MASK]" in the corpus is ordinary text.
        return self.build_tokenizer(self.description, specials=[])

    def encode(self, chunk: Chunk, is_training: bool) -> EncodedChunk:
        token_ids: list[int] = []
        line_records = []
        duplicate_count = 0
        for line in chunk.read_lines():
            if line is DOCUMENT_END:
                token_ids += self.tokenizer.suffix_ids
                continue
            line_hash = hash_text(line) if self.should_hash_lines else 0
            if is_training and line_hash in self.validation_hashes:
                duplicate_count += 1
                continue
            line_records.append((len(token_ids), line_hash))
            token_ids += self.tokenizer.encode(line)
        return EncodedChunk(
            token_ids=np.array(token_ids, self.dtype),
            line_records=np.array(line_records, np.int64).reshape(-1, 2),
            duplicate_count=duplicate_count,
        )


@contextmanager
def start_encoding(encoder: ChunkEncoder, worker_count: int) -> Iterator[EncodeChunks]:
    """Yield a function that maps `encoder` over chunks, in this process if `worker_count` is 1."""
    if worker_count == 1:
        yield partial(map, encoder.encode)
        return
    pool = ProcessPoolExecutor(worker_count, initializer=init_worker, initargs=(encoder,))
    try:
        start_first_worker(pool)
        yield partial(encode_in_pool, pool)
    finally:
        pool.shutdown(cancel_futures=True)


def start_first_worker(pool: ProcessPoolExecutor) -> None:
    """Wait for a worker to start, which fails if importing the main script starts a run."""
    try:
        pool.submit(os.getpid).result()
    except (BrokenProcessPool, ConnectionError, EOFError) as error:
        raise UserError(
            "the tokenizer's worker processes failed to start; in a script, "
            'call main() under `if __name__ == "__main__":`'
        ) from error


def encode_in_pool(
    pool: ProcessPoolExecutor, chunks: list[Chunk], is_training: list[bool]
) -> Iterator[EncodedChunk]:
    try:
        yield from pool.map(encode_in_worker, chunks, is_training)
    except BrokenProcessPool as error:
        raise UserError(
            "a tokenizer worker process was terminated; check the free memory and run again"
        ) from error


worker_encoder: ChunkEncoder  # set once in each worker process, which then keeps its word cache


def init_worker(encoder: ChunkEncoder) -> None:
    global worker_encoder
    exit_with_parent()
    worker_encoder = encoder


def encode_in_worker(chunk: Chunk, is_training: bool) -> EncodedChunk:
    return worker_encoder.encode(chunk, is_training)
