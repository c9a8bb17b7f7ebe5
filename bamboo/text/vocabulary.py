"""Learning a WordPiece vocabulary from a corpus."""

from collections import Counter
from collections.abc import Iterable

from bamboo import UserError
from bamboo.text.corpus import Corpus
from bamboo.text.tokenizers import (
    BERT_SPECIAL_TOKENS,
    TokenizerDescription,
    build_tokenizer,
    describe_wordpiece,
)

SAMPLE_BYTES = 2**23  # of the corpus, to learn from
MIN_VOCABULARY_SIZE = 64
MAX_SUBWORD_LENGTH = 6  # characters


def learn_vocabulary(
    corpus: Corpus, size: int, strip_accents: bool = False
) -> TokenizerDescription:
    """Return a tokenizer of up to `size` tokens: frequent characters, words, then subwords.

    `strip_accents` also drops the vowel signs of many scripts. Only older runs have it.
    """
    if size < MIN_VOCABULARY_SIZE:
        raise UserError(f"--vocabulary {size} is too small; the minimum is {MIN_VOCABULARY_SIZE}")
    word_counts = count_words(corpus, strip_accents)
    tokens = dict.fromkeys(BERT_SPECIAL_TOKENS)  # an ordered set

    # Characters take at most half of the vocabulary, and words two thirds of the remainder.
    for character, _ in count_characters(word_counts).most_common(size // 2):
        tokens[character] = None
    max_word_count = (size - len(tokens)) * 2 // 3
    for word, _ in word_counts.most_common(max_word_count):
        tokens[word] = None

    rare_words = [word for word in word_counts if word not in tokens]
    for subword, _ in count_subwords(rare_words).most_common():
        tokens[subword] = None
    return describe_wordpiece(list(tokens)[:size], lowercase=True)


def count_words(corpus: Corpus, strip_accents: bool) -> Counter[str]:
    description = describe_wordpiece(BERT_SPECIAL_TOKENS, lowercase=True)
    tokenizer = build_tokenizer(description, strip_accents=strip_accents)
    word_counts: Counter[str] = Counter()
    for line in corpus.sample_lines(SAMPLE_BYTES):
        word_counts.update(tokenizer.split_words(line))
    return word_counts


def count_characters(word_counts: Counter[str]) -> Counter[str]:
    """Count the words that start with each character c, and those that continue with it, as ##c."""
    character_counts: Counter[str] = Counter()
    for word, count in word_counts.items():
        counts = {word[0]: count}
        for character in word[1:]:
            counts[f"##{character}"] = count
        character_counts.update(counts)
    return character_counts


def count_subwords(words: Iterable[str]) -> Counter[str]:
    """Count the proper prefixes and suffixes of `words` that have two or more characters."""
    subword_counts: Counter[str] = Counter()
    for word in words:
        max_length = min(MAX_SUBWORD_LENGTH, len(word) - 1)
        for length in range(2, max_length + 1):
            subword_counts[word[:length]] += 1
            subword_counts[f"##{word[-length:]}"] += 1
    return subword_counts
