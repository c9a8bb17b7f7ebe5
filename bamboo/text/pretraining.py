"""Sequences to pre-train on: contiguous text, or BERT's pairs for next sentence prediction."""

import random
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from bamboo import UserError
from bamboo.checkpoint import get_data_fingerprint, load_resumed_checkpoint
from bamboo.datasets.hashing import hash_json
from bamboo.datasets.info import DataInfo
from bamboo.terminal import warn_once
from bamboo.text.corpus import Corpus
from bamboo.text.token_cache import TokenizedCorpus, load_tokens
from bamboo.text.tokenizers import (
    Tokenizer,
    TokenizerDescription,
    collate_inputs,
)
from bamboo.train.batches import Batch, BatchDataset, sample_index

MAX_VALIDATION_TOKENS = 2**17
MAX_REPEATED_FRACTION = 0.05  # of the validation tail; ordinary text repeats a few short lines
MAX_DUPLICATE_FRACTION = 0.5  # of the training tokens, that skipping such lines may remove
MIN_DISTINCT_LINES = 100
SHORT_SEQUENCE_PROBABILITY = 0.1  # BERT's short_seq_prob
SENTENCE_END_MARKS = ".!?。"
# The labels of next sentence prediction
IS_NEXT = 0
NOT_NEXT = 1


class PretrainingDataset(BatchDataset):
    """Training sequences of `length` tokens or, if `seed` is None, validation sequences.

    These come from the validation split of the corpus, or else from its last 5%. With `tuning`,
    they come from the end of the training text instead.
    """

    def __init__(
        self,
        tokens: TokenizedCorpus,
        tokenizer: Tokenizer,
        length: int,
        *,
        next_sentence: bool,
        tuning: bool,
        seed: int | None,
    ) -> None:
        self.tokenized_corpus = tokens
        self.tokenizer = tokenizer
        self.length = length
        self.next_sentence = next_sentence
        self.seed = seed
        special_token_count = 3 if next_sentence else 2  # [CLS], and a [SEP] after each text
        self.max_token_count = length - special_token_count
        self.sentence_end_ids = [
            tokenizer.ids[mark] for mark in SENTENCE_END_MARKS if mark in tokenizer.ids
        ]

        train_range, validation_range = split_token_range(tokens, self.max_token_count, tuning)
        if min(len(train_range), len(validation_range)) < self.max_token_count:
            raise UserError(
                f"the corpus has {len(train_range)} training and {len(validation_range)} "
                f"validation tokens, too few for sequences of --length {length}"
            )
        self.token_range = validation_range if seed is None else train_range

    def __len__(self) -> int:
        return len(self.token_range) // self.max_token_count

    def __getitem__(self, positions: Sequence[int]) -> Batch:
        tokens = np.asarray(self.read_tokens())  # slicing a plain array is faster than a memmap
        examples = []
        labels = []
        for position in positions:
            start, rng = self.sample_start(position)
            if self.next_sentence:
                texts, label = self.sample_pair(tokens, start, rng)
            else:
                texts = [tokens[start : start + self.max_token_count]]
                label = IS_NEXT
            examples.append(texts)
            labels.append(label)
        inputs = collate_inputs(examples, self.tokenizer, self.length)
        return Batch(inputs, torch.tensor(labels), list(positions))

    def read_tokens(self) -> np.ndarray:
        return self.tokenized_corpus.read()[self.token_range.start : self.token_range.stop]

    def sample_start(self, position: int) -> tuple[int, random.Random]:
        """Return the token offset of the sequence at `position`, and its random generator."""
        if self.seed is None:
            return position * self.max_token_count, random.Random(position)
        # The random shift gives each epoch different sequence boundaries.
        index, rng = sample_index(position, len(self), self.seed)
        start = index * self.max_token_count + rng.randrange(self.max_token_count)
        last_start = len(self.token_range) - self.max_token_count
        return min(start, last_start), rng

    def sample_pair(
        self, tokens: np.ndarray, start: int, rng: random.Random
    ) -> tuple[list[np.ndarray], int]:
        """Return sentences from `start`, then their continuation or random ones, and the label."""
        token_count = self.max_token_count
        if rng.random() < SHORT_SEQUENCE_PROBABILITY:
            token_count = rng.randint(2, self.max_token_count)
        text = self.extract_sentences(tokens, start, token_count)

        is_sentence_end = np.isin(text[:-1], self.sentence_end_ids)
        boundaries = (np.flatnonzero(is_sentence_end) + 1).tolist()
        if boundaries:
            boundary = rng.choice(boundaries)
            if rng.random() < 0.5:
                return [text[:boundary], text[boundary:]], IS_NEXT
        else:
            boundary = (len(text) + 1) // 2
        random_start = rng.randrange(len(tokens))
        random_text = self.extract_sentences(tokens, random_start, token_count - boundary)
        return [text[:boundary], random_text], NOT_NEXT

    def extract_sentences(self, tokens: np.ndarray, start: int, token_count: int) -> np.ndarray:
        """Return up to `token_count` tokens of a document, from the next sentence after `start`."""
        document_end_id = self.tokenizer.suffix_ids[0]
        window = tokens[start : start + self.max_token_count + token_count]
        is_end = np.isin(window, [*self.sentence_end_ids, document_end_id])
        precedes_sentence = is_end[:-1] & ~is_end[1:]
        sentence_starts = np.flatnonzero(precedes_sentence[: self.max_token_count]) + 1
        if len(sentence_starts) > 0:
            window = window[sentence_starts[0] :]

        text = window[:token_count]
        document_ends = np.flatnonzero(text == document_end_id)
        if len(document_ends) > 0:
            return text[: document_ends[0]]
        return text

    def count_tokens(self) -> np.ndarray:
        """Return the count of each token id in about 64 evenly spaced blocks, at most."""
        block_size = 2**18
        stride = max(block_size, len(self.token_range) // 64)
        counts = np.zeros(self.tokenizer.size)
        for start in range(0, len(self.token_range), stride):
            block = self.read_tokens()[start : start + block_size]
            counts += np.bincount(block, minlength=len(counts))
        return counts


def split_token_range(
    tokens: TokenizedCorpus, min_token_count: int, tuning: bool
) -> tuple[range, range]:
    """Return the offsets in `tokens` of the training text and of the validation text."""
    offsets = range(len(tokens.read()))
    tail_length = min(len(offsets) // 20, MAX_VALIDATION_TOKENS)
    tail_length = max(min_token_count, tail_length)
    validation_start = tokens.validation_start
    if validation_start is None:
        validation_start = -tail_length

    train_range = offsets[:validation_start]
    if tuning:
        return train_range[:-tail_length], train_range[-tail_length:]
    return train_range, offsets[validation_start:][:MAX_VALIDATION_TOKENS]


class PretrainingDataSettings(Protocol):
    data: str | None
    encoding: str
    text_column: str
    vocabulary: str  # a size to learn, a vocab.txt, or the name of a model
    length: int
    next_sentence: bool
    tuning: bool
    seed: int
    out: str | None
    resume: bool


@dataclass
class PretrainingData:
    train: PretrainingDataset
    validation: PretrainingDataset
    tokenizer: Tokenizer
    unigram_losses: Tensor  # (vocabulary,): -log of each token's frequency in the training text
    info: DataInfo


def load_pretraining_data(
    cfg: PretrainingDataSettings,
    select_vocabulary: Callable[[Any, Corpus], TokenizerDescription],
    build_tokenizer: Callable[..., Tokenizer],
) -> PretrainingData:
    """Tokenize and split `cfg.data`, with the tokenizer that the two functions give."""
    resumed_fingerprint = get_data_fingerprint(load_resumed_checkpoint(cfg))
    corpus = open_corpus(cfg, resumed_fingerprint)
    description = select_vocabulary(cfg, corpus)
    tokenizer = build_tokenizer(description)
    tokens = load_tokens(corpus, description, build_tokenizer)
    if not corpus.validation and corpus.fingerprint != resumed_fingerprint:
        tail_line_count = count_repeated_tail_lines(tokens)
        if tail_line_count:
            corpus.hold_out_tail(tail_line_count)
            tokens = load_tokens(corpus, description, build_tokenizer)

    def build_dataset(seed: int | None) -> PretrainingDataset:
        return PretrainingDataset(
            tokens,
            tokenizer,
            cfg.length,
            next_sentence=cfg.next_sentence,
            tuning=cfg.tuning,
            seed=seed,
        )

    train = build_dataset(cfg.seed)
    validation = build_dataset(seed=None)
    token_counts = train.count_tokens()
    tokenizer.check_unknown_fraction(token_counts)
    tokenizer.check_unknown_fraction(validation.count_tokens())
    smoothed_counts = torch.from_numpy(token_counts + 1)  # add-one smoothing
    unigram_losses = -(smoothed_counts / smoothed_counts.sum()).log()

    info = DataInfo(
        name=corpus.name,
        fingerprints={"data": corpus.fingerprint, "vocabulary": hash_json(description)},
        training_hashes=tokens.read_line_hashes(end=len(train.token_range)),
        is_labeled=False,
        summary=summarize_corpus(corpus, train, validation),
        checkpoint_fields={"tokenizer": description},
    )
    return PretrainingData(train, validation, tokenizer, unigram_losses, info)


def open_corpus(cfg: PretrainingDataSettings, resumed_fingerprint: str) -> Corpus:
    """Return the corpus of `cfg.data`, split as it was in the run that is resumed, if any."""
    if resumed_fingerprint:
        with suppress(UserError):
            corpus = Corpus(cfg.data, cfg.encoding, cfg.text_column, is_legacy=True)
            if corpus.fingerprint == resumed_fingerprint:
                return corpus
    return Corpus(cfg.data, cfg.encoding, cfg.text_column, requires_train=True)


def count_repeated_tail_lines(tokens: TokenizedCorpus) -> int:
    """Return the number of lines in the validation tail if the training text repeats it, else 0."""
    train_range, validation_range = split_token_range(tokens, min_token_count=1, tuning=False)
    offsets, hashes = tokens.read_line_records().T
    lengths = np.diff(offsets, append=validation_range.stop)
    is_tail = offsets + lengths > train_range.stop
    duplicate_token_count = lengths[~is_tail & np.isin(hashes, hashes[is_tail])].sum()
    if duplicate_token_count > MAX_DUPLICATE_FRACTION * len(train_range):
        if len(np.unique(hashes)) >= MIN_DISTINCT_LINES:
            raise UserError("most of --data repeats its validation lines; remove duplicate lines")
        # A toy corpus has too few distinct lines for any split to be a test.
        warn_once("warning: the corpus repeats a few lines, so val_loss measures memorization")
        return 0
    is_repeated = is_tail & np.isin(hashes, hashes[~is_tail])
    if lengths[is_repeated].sum() > MAX_REPEATED_FRACTION * lengths[is_tail].sum():
        return int(is_tail.sum())
    return 0


def summarize_corpus(
    corpus: Corpus, train: PretrainingDataset, validation: PretrainingDataset
) -> list[str]:
    lines = [
        f"{corpus.file_count} file(s): {len(train.token_range):,} training and "
        f"{len(validation.token_range):,} validation tokens"
    ]
    lines += corpus.notes
    duplicate_count = train.tokenized_corpus.duplicate_count
    if duplicate_count:
        lines.append(f"skipped {duplicate_count:,} line(s) that duplicate validation lines")
    return lines
