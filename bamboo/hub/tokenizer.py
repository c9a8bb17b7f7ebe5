"""A pretrained model's tokenizer, which the tokenizers library runs."""

import json
import re
from collections.abc import Iterable
from typing import Any

from bamboo import UserError
from bamboo.hub.extra import import_extra
from bamboo.migrations import convert_legacy_byte_pair_tokenizer
from bamboo.text.tokenizers import Tokenizer, TokenizerDescription, build_tokenizer

BEFORE_SPACE = re.compile(r"(?<=\S)(?= )")


def build_any_tokenizer(description: TokenizerDescription, **overrides: Any) -> Tokenizer:
    """Return the tokenizer of a `description` of any form.

    `overrides` do not apply to a tokenizer.json, which always gives the ids of transformers.
    """
    if "json" in description:
        return PretrainedTokenizer(description)
    if "merges" in description:
        return PretrainedTokenizer(convert_legacy_byte_pair_tokenizer(description | overrides))
    return build_tokenizer(description, **overrides)


def import_tokenizers() -> Any:
    return import_extra("tokenizers", "the tokenizer of a pretrained model")


def parse_tokenizer_json(text: str) -> Any:
    """Return the library's tokenizer, without padding or truncation, which our datasets do."""
    tokenizers = import_tokenizers()
    try:
        backend = tokenizers.Tokenizer.from_str(text)
    except Exception as error:  # the library has no exception class of its own
        raise UserError(f"the model's tokenizer files are malformed: {error}") from error
    backend.no_padding()
    backend.no_truncation()
    return backend


class PretrainedTokenizer(Tokenizer):
    """`description` has the vocabulary, a tokenizer.json, and the settings which that lacks."""

    def __init__(self, description: TokenizerDescription) -> None:
        super().__init__(description["ids"], specials=[], first=None, last=None)
        self.backend = parse_tokenizer_json(description["json"])
        self.backend.encode_special_tokens = description.get("split_special_tokens", False)
        self.truncates_left = description.get("truncation_side") == "left"
        self.unknown_token = getattr(self.backend.model, "unk_token", None) or "[UNK]"
        self.word_boundary = find_word_boundary(self.backend)
        self.read_template()

    def read_template(self) -> None:
        """Set the ids of the special tokens that the library adds around one text or two."""
        text = import_tokenizers().Encoding.merge([])
        text.pad(1, pad_id=self.size)  # one placeholder, whose id is not in the vocabulary
        single_ids = self.backend.post_process(text).ids
        pair_ids = self.backend.post_process(text, text).ids
        text_index = single_ids.index(self.size)
        self.prefix_ids = single_ids[:text_index]
        self.suffix_ids = single_ids[text_index + 1 :]
        self.pair_prefix_ids = pair_ids[len(single_ids) : -1 - len(self.suffix_ids)]
        if pair_ids != [*single_ids, *self.pair_prefix_ids, self.size, *self.suffix_ids]:
            self.pair_prefix_ids = None

    def split_words(self, text: str) -> Iterable[str]:
        if self.word_boundary == "space":
            return text.split(" ")
        if self.word_boundary == "before_space":
            return BEFORE_SPACE.split(text)
        return [text]

    def encode_word(self, word: str) -> list[int]:
        valid_word = word.encode(errors="replace").decode()  # the library rejects a lone surrogate
        return self.backend.encode(valid_word, add_special_tokens=False).ids

    def decode_token(self, token_id: int) -> str:
        if token_id not in self.tokens_by_id:
            return super().decode_token(token_id)
        return self.backend.decode([token_id], skip_special_tokens=False)


def find_word_boundary(backend: Any) -> str | None:
    """Return where a text can be split without changing its ids, so that words can be cached.

    The cache makes tokenizing several times as fast as the library is on whole texts.
    """
    added_tokens = backend.get_added_tokens_decoder().values()
    if any(re.search(r"\s", token.content) or token.rstrip for token in added_tokens):
        return None
    normalizer = type(backend.normalizer).__name__
    pre_tokenizer = type(backend.pre_tokenizer).__name__
    if normalizer == "BertNormalizer" and pre_tokenizer == "BertPreTokenizer":
        return "space"
    is_byte_level = pre_tokenizer == "ByteLevel" and backend.pre_tokenizer.use_regex
    if is_byte_level and backend.normalizer is None:
        return "before_space"
    return None


def build_wordpiece_backend(ids: dict[str, int], settings: dict[str, Any]) -> Any:
    """Return what transformers' BertTokenizer builds from `settings`, without added tokens."""
    tokenizers = import_tokenizers()
    backend = tokenizers.Tokenizer(
        tokenizers.models.WordPiece(ids, unk_token=settings.get("unk_token", "[UNK]"))
    )
    backend.normalizer = tokenizers.normalizers.BertNormalizer(
        handle_chinese_chars=settings.get("tokenize_chinese_chars", True),
        strip_accents=settings.get("strip_accents"),
        lowercase=settings["do_lower_case"],
    )
    backend.pre_tokenizer = tokenizers.pre_tokenizers.BertPreTokenizer()
    backend.decoder = tokenizers.decoders.WordPiece()
    return backend


def set_template(backend: Any, first: str | None, last: str | None, repeats_first: bool) -> None:
    """Make `backend` start a sequence with the token `first`, and end each text with `last`."""
    prefix = [first] if first else []
    suffix = [last] if last else []
    single = [*prefix, "$A", *suffix]
    second = [*prefix, "$B", *suffix] if repeats_first else ["$B", *suffix]
    backend.post_processor = import_tokenizers().processors.TemplateProcessing(
        single=single,
        pair=single + [f"{token}:1" for token in second],
        special_tokens=[(token, backend.token_to_id(token)) for token in prefix + suffix],
    )


def describe_backend(backend: Any, settings: dict[str, Any]) -> TokenizerDescription:
    """Return the description of `backend`. Its keys are stored in checkpoints."""
    vocabulary = backend.get_vocab()  # in a random order, on which a fingerprint must not depend
    return {
        "ids": dict(sorted(vocabulary.items(), key=lambda item: (item[1], item[0]))),
        "json": json.dumps(json.loads(backend.to_str()), sort_keys=True),
        "split_special_tokens": settings.get("split_special_tokens", False),
        "truncation_side": settings.get("truncation_side", "right"),
    }
