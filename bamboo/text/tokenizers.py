"""Text to token ids: BERT's WordPiece. bamboo/hub/ has the tokenizers of pretrained models."""

import re
import string
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch

from bamboo import UserError
from model import PADDING_SEGMENT

# The keyword arguments of a tokenizer. Checkpoints store them, so they must keep their names.
TokenizerDescription = dict[str, Any]
TokenIds = Sequence[int] | np.ndarray

BERT_SPECIAL_TOKENS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
MAX_WORD_LENGTH = 100  # characters; WordPiece encodes a longer word as [UNK]
MAX_CACHED_WORDS = 2**18
CJK_IDEOGRAPH = re.compile(
    "[\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\U00020000-\U0002a6df\U0002a700-\U0002b81f"
    "\U0002b920-\U0002ceaf\U0002f800-\U0002fa1f]"
)


class TranslationTable(dict[int, str]):
    """A table for str.translate that calls `translate_character` once per distinct character."""

    def __init__(self, translate_character: Callable[[str], str]) -> None:
        self.translate_character = translate_character

    def __missing__(self, code_point: int) -> str:
        self[code_point] = self.translate_character(chr(code_point))
        return self[code_point]


class Tokenizer:
    """Splits text into words, and each word into subword tokens.

    `ids` is the vocabulary, and `specials` are the tokens that are never split. The model expects
    the token `first` at the start of a sequence, and `last` after each text.
    """

    # Before the second text of a pair. None if the tokenizer's pairs have another layout.
    pair_prefix_ids: Sequence[int] | None = ()
    unknown_token = "[UNK]"
    truncates_left = False
    embedding_count: int | None = None  # of the model, which may lack a token that was added

    def __init__(
        self, ids: dict[str, int], specials: list[str], first: str | None, last: str | None
    ) -> None:
        self.ids = ids
        self.size = max(ids.values()) + 1
        self.prefix_ids = [ids[first]] if first else []
        self.suffix_ids = [ids[last]] if last else []
        longest_first = sorted(specials, key=len, reverse=True)
        alternatives = "|".join(map(re.escape, longest_first)) or "(?!)"  # (?!) never matches
        self.special_token_pattern = re.compile(f"({alternatives})")
        self.word_cache: dict[str, list[int]] = {}

    @cached_property
    def tokens_by_id(self) -> dict[int, str]:
        return {token_id: token for token, token_id in self.ids.items()}

    def split_words(self, text: str) -> Iterable[str]:
        raise NotImplementedError

    def encode_word(self, word: str) -> list[int]:
        raise NotImplementedError

    def encode(self, text: str) -> list[int]:
        """Return the token ids of `text`, without `prefix_ids` and `suffix_ids`."""
        token_ids = []
        # The parts alternate between ordinary text and special tokens.
        for index, part in enumerate(self.special_token_pattern.split(text)):
            if index % 2 == 1:
                token_ids.append(self.ids[part])
                continue
            for word in self.split_words(part):
                word_ids = self.word_cache.get(word)
                if word_ids is None:
                    word_ids = self.encode_and_cache_word(word)
                token_ids += word_ids
        return token_ids

    def encode_and_cache_word(self, word: str) -> list[int]:
        word_ids = self.encode_word(word)
        if self.embedding_count and max(word_ids, default=0) >= self.embedding_count:
            raise UserError(
                f"the token {self.decode_token(max(word_ids))!r} has the id {max(word_ids)}, but "
                f"the model's embedding has only {self.embedding_count} rows; resize the embedding"
            )
        if len(self.word_cache) > MAX_CACHED_WORDS:
            self.word_cache.clear()
        if len(word) <= MAX_WORD_LENGTH:
            self.word_cache[word] = word_ids
        return word_ids

    def decode_token(self, token_id: int) -> str:
        """Return the token for display, or "[token_id]" if it is not in the vocabulary."""
        return self.tokens_by_id.get(token_id, f"[{token_id}]")

    def count_special_tokens(self, text_count: int) -> int:
        """Return the number of special tokens in a sequence of `text_count` texts."""
        count = len(self.prefix_ids) + text_count * len(self.suffix_ids)
        if text_count < 2:
            return count
        if self.pair_prefix_ids is None:
            raise UserError("the model's tokenizer has no template for a pair; give one text")
        return count + len(self.pair_prefix_ids)

    def check_unknown_fraction(self, token_counts: np.ndarray) -> None:
        """Raise if [UNK] is over half of `token_counts`, a dataset's count of each token id."""
        unknown_id = self.ids.get(self.unknown_token)
        if unknown_id is None or unknown_id >= len(token_counts):
            return
        unknown_count = token_counts[unknown_id]
        total_count = token_counts.sum()
        if unknown_count > total_count / 2:
            raise UserError(
                f"{unknown_count / total_count:.0%} of the tokens are [UNK]; "
                "use a vocabulary and a model for the language of this text"
            )


class WordPieceTokenizer(Tokenizer):
    def __init__(
        self,
        ids: dict[str, int],
        specials: list[str],
        first: str | None,
        last: str | None,
        lowercase: bool,
        strip_accents: bool,
    ) -> None:
        super().__init__(ids, specials, first, last)
        self.lowercase = lowercase
        self.strip_accents = strip_accents
        self.cleaning_table = TranslationTable(self.clean_character)
        self.normalization_table = TranslationTable(self.normalize_character)

    def clean_character(self, character: str) -> str:
        """Remove a control character, and make a CJK ideograph a word of its own."""
        if character in "\t\n\r":
            return " "
        if character == "\ufffd" or unicodedata.category(character) in ("Cc", "Cf", "Co"):
            return ""
        if CJK_IDEOGRAPH.match(character):
            return f" {character} "
        return character

    def normalize_character(self, character: str) -> str:
        """Strip accents and lowercase, as configured, and make punctuation a word of its own."""
        category = unicodedata.category(character)
        if self.strip_accents and category == "Mn":
            return ""
        if category.startswith("P") or character in string.punctuation:
            return f" {character} "
        if self.lowercase:
            return character.lower()
        return character

    def split_words(self, text: str) -> Iterable[str]:
        text = text.translate(self.cleaning_table)
        if self.strip_accents:
            text = unicodedata.normalize("NFD", text)
        return text.translate(self.normalization_table).split()

    def encode_word(self, word: str) -> list[int]:
        """Encode `word` by greedy longest match from the left, or as [UNK] if that fails."""
        if len(word) > MAX_WORD_LENGTH:
            return [self.ids["[UNK]"]]
        token_ids = []
        start = 0
        marker = ""
        while start < len(word):
            for end in range(len(word), start, -1):
                token = marker + word[start:end]
                if token in self.ids:
                    break
            else:
                return [self.ids["[UNK]"]]
            token_ids.append(self.ids[token])
            start = end
            marker = "##"  # of a token that continues a word
        return token_ids


def build_tokenizer(description: TokenizerDescription, **overrides: Any) -> Tokenizer:
    return WordPieceTokenizer(**description | overrides)


def has_marks(token: str) -> bool:
    """Return whether stripping accents would change `token`. It also decomposes Hangul."""
    if not unicodedata.is_normalized("NFD", token):
        return True
    return any(unicodedata.category(character) == "Mn" for character in token)


def describe_wordpiece(tokens: list[str], lowercase: bool) -> TokenizerDescription:
    """Return the description of a BERT tokenizer whose vocab.txt has the lines `tokens`.

    Accents are stripped only if no token has any, so that "café" is "cafe" and not [UNK].
    """
    return {
        "ids": {token: token_id for token_id, token in enumerate(tokens)},
        "specials": BERT_SPECIAL_TOKENS,
        "first": "[CLS]",
        "last": "[SEP]",
        "lowercase": lowercase,
        "strip_accents": lowercase and not any(map(has_marks, tokens)),
    }


def collate_inputs(
    examples: Sequence[Sequence[TokenIds]], tokenizer: Tokenizer, min_length: int = 1
) -> torch.Tensor:
    """Return the token ids and segment ids of `examples`, with shape (B, T, 2).

    Each sequence is [CLS] first text [SEP] second text [SEP], padded to at least `min_length`.
    """
    length = min_length
    for texts in examples:
        token_count = sum(map(len, texts)) + tokenizer.count_special_tokens(len(texts))
        length = max(length, token_count)

    inputs = np.full((len(examples), length, 2), (0, PADDING_SEGMENT), np.int64)
    for sequence, texts in zip(inputs, examples, strict=True):
        start = 0
        prefix_ids: Sequence[int] = tokenizer.prefix_ids
        for segment_id, text in enumerate(texts):
            token_ids = np.concatenate([prefix_ids, text, tokenizer.suffix_ids])
            end = start + len(token_ids)
            sequence[start:end, 0] = token_ids
            sequence[start:end, 1] = segment_id
            start = end
            prefix_ids = tokenizer.pair_prefix_ids or []
    return torch.from_numpy(inputs)
