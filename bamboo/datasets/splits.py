"""Recognizing the names of splits, and choosing a validation split for data that has none."""

import re
from collections.abc import Collection
from pathlib import Path

import numpy as np

SPLIT_BY_WORD = {
    "train": "train",
    "training": "train",
    "val": "val",
    "valid": "val",
    "validation": "val",
    "dev": "val",
    "test": "test",
    "testing": "test",
}
IGNORED_WORD = re.compile(
    r"sets?|data(set)?|images?|imgs?|split|of|te?xt|[ct]sv|jsonl?|ndjson|npz|raw|tokens|md"
)
# Punctuation or digits, a camelCase boundary, or the start of the suffix in "trainset".
WORD_BOUNDARY = re.compile(r"[\W\d_]+|(?<=[a-z])(?=[A-Z])|(?=(?i:set|data)\b)")
# The words of val and test, and the synonyms that do not say which of the two they mean
HELD_OUT_WORD = re.compile(
    r"(?i)val(id(ation)?)?|dev|test(ing|[ab])?|tst|eval(uation)?|h[eo]ld[\W_]?out|unseen"
)

VALIDATION_SPLITS = ("val", "test")
VALIDATION_HASH_LIMIT = 2**63 // 10  # the lowest 10% of the range of a 63-bit hash
SMALL_DATASET_SIZE = 100


def parse_split_name(name: str) -> tuple[str | None, str]:
    """Return the split that `name` mentions last, or None, and its other significant words.

    For example, "seg_train_images" gives ("train", "seg").
    """
    words = [word.casefold() for word in WORD_BOUNDARY.split(name) if word]
    split = None
    for index in reversed(range(len(words))):
        if words[index] in SPLIT_BY_WORD:
            split = SPLIT_BY_WORD[words.pop(index)]
            break
    other_words = [word for word in words if not IGNORED_WORD.fullmatch(word)]
    return split, " ".join(other_words)


def get_exact_split(name: str) -> str | None:
    """Return "train", "val" or "test" if `name` is that split with no other significant word."""
    split, other_words = parse_split_name(name)
    if other_words:
        return None
    return split


def strip_held_out_words(name: str) -> str | None:
    """Return the other significant words of `name`, or None if it has no HELD_OUT_WORD."""
    if not HELD_OUT_WORD.search(name):
        return None
    words = WORD_BOUNDARY.split(re.sub(r"(?i)(h[eo]ld)[\W_]?out", r"\1out", name))
    other_words = [word for word in words if not HELD_OUT_WORD.fullmatch(word)]
    if other_words == words:
        return None
    return " ".join(
        word.casefold() for word in other_words if word and not IGNORED_WORD.fullmatch(word.lower())
    )


def has_held_out_word(name: str) -> bool:
    return strip_held_out_words(name) is not None


def find_held_out_names(names: Collection[str], may_be_classes: bool = False) -> list[str]:
    """Return the `names` whose HELD_OUT_WORD denotes a split, unlike that of test_tube.

    It does if it is the only significant word, if another name has the remaining words, if another
    name is train, or if at least half of `names` have a split word. With `may_be_classes`, the last
    two conditions become one: a name is train, and all the others have a HELD_OUT_WORD.
    """
    words_by_name = {
        name: words for name in names if (words := strip_held_out_words(name)) is not None
    }
    if not words_by_name:
        return []
    parsed_names = [parse_split_name(name) for name in names if name not in words_by_name]
    if may_be_classes:
        are_splits = set(parsed_names) == {("train", "")}
    else:
        split_count = len(words_by_name) + sum(split == "train" for split, _ in parsed_names)
        are_splits = ("train", "") in parsed_names or 2 * split_count >= len(names)
    base_words = {"", *(words for _, words in parsed_names)}
    return [name for name, words in words_by_name.items() if are_splits or words in base_words]


def find_sibling_splits(path: Path) -> dict[Path, str]:
    """Return the split of each entry beside `path` whose name differs only by its split."""
    split, words = parse_split_name(path.name)
    siblings = {}
    if split:
        for sibling in sorted(path.parent.glob("[!.]*")):
            sibling_split, sibling_words = parse_split_name(sibling.name)
            if sibling_split and sibling_split != split and sibling_words == words:
                siblings[sibling] = sibling_split
    return siblings


def is_validation_path(path: Path) -> bool:
    """Return whether `path` is named as val or test, or as seg_test is beside seg_train."""
    path = path.resolve()
    split, other_words = parse_split_name(path.name)
    if split not in VALIDATION_SPLITS:
        return False
    return not other_words or "train" in find_sibling_splits(path).values()


def is_held_out_path(path: Path) -> bool:
    """Return whether `path` is named as held-out data, as reviews_test.csv is beside reviews.csv.

    This extends `is_validation_path`, the rule of earlier runs.
    """
    path = path.resolve()
    words = strip_held_out_words(path.name)
    if words is None or parse_split_name(words)[0] == "train":
        return is_validation_path(path)
    siblings = [sibling for sibling in path.parent.glob("[!.]*") if sibling.suffix == path.suffix]
    parsed_names = {parse_split_name(sibling.name) for sibling in siblings}
    has_training_sibling = bool(parsed_names & {(None, words), ("train", words), ("train", "")})
    return not words or has_training_sibling or is_validation_path(path)


def resolve_split(outer_split: str, inner_split: str) -> str:
    """Combine the splits of a file and of its row, so that test data never becomes training data.

    Either may be "", for none.
    """
    if outer_split in VALIDATION_SPLITS:
        return outer_split
    return inner_split or outer_split


def select_validation_mask(hashes: np.ndarray, for_tuning: bool = False) -> np.ndarray:
    """Return a boolean mask of the examples whose hash is in the lowest 10% of the hash range.

    With under 100 distinct hashes, or none in that range, it selects the lowest 10% of the
    distinct hashes instead. `for_tuning` selects an independent subset, by the low 32 bits.
    """
    if for_tuning:
        hashes = (hashes % 2**32) << 31
    unique_hashes = np.unique(hashes)  # sorted
    if len(unique_hashes) < SMALL_DATASET_SIZE or unique_hashes[0] >= VALIDATION_HASH_LIMIT:
        validation_count = max(1, len(unique_hashes) // 10)
        return np.isin(hashes, unique_hashes[:validation_count])
    return hashes < VALIDATION_HASH_LIMIT
