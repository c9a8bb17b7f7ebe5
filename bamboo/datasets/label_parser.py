"""The parser of a label column, for images and text. docs/data.md states the rules."""

import math
import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

from bamboo import UserError
from bamboo.datasets.labels import collect_classes, normalize_label
from bamboo.datasets.numbers import is_number, parse_numbers, parse_single_number

NEVER_A_CLASS = re.compile(r"|NaN|nan|<NA>|\\N|#N/A|#[A-Z/0]+[!?]")  # pandas, SQL and Excel
MISSING_MARKER = re.compile(
    r"(?i)n[./]?a\.?|nan|null|none|nil|missing|undefined|unlabell?ed|\(blank\)|\[\]|[-\u2013\u2014?.]+"
)
SENTINEL_VALUES = {-9, -99, -999, -9999, -99999, -100}  # -100 is PyTorch's ignore_index
SENTINEL_RATIO = 10  # -999 is a real value if another label is -99.9 or less
MEASUREMENT = re.compile(r"[$€£¥]?[+-]?[\d.,]+ ?(%|°?[a-z]{1,3})?")  # $5, 12% or 3.5 kg
IDENTIFIER = re.compile(r"0\d")  # a leading zero, as in 007
LIST_SYNTAX = re.compile(r"[^;|][;|]|^[\[({].*,")  # a;b, a|b or [a, b]
INNER_HYPHEN = re.compile(r"\b-\b")  # as in sci-fi, but not A-
LABEL_SEPARATORS = (r"\s*[,/+&]\s*|\s+and\s+", r"\s+")
LIST_PUNCTUATION = "[](){}'\" "
SIGNIFICANT_PUNCTUATION = "#*%-"  # as in C#, 3* and A-
MIN_ROWS_FOR_OUTLIER = 11
SUM_TOLERANCE = 2e-4  # relative; a spreadsheet rounds its totals
OUTLIER_RATIO = 2  # beside the classes 0 to 4, the maximum inlier is 2 * 4 + 1
MAX_NUMERIC_CLASSES = 10  # more distinct numbers are measurements, unless they are class indices
MAX_RARE_CLASSES = 20  # more distinct names need MIN_ROWS_PER_NAME
MIN_ROWS_PER_NAME = 2  # on average
MIN_ROWS_PER_INDEX = 3  # on average; with fewer, the column may hold row numbers
MAX_INDEX_RATIO = 1.1  # 100 distinct class indices may reach 110, as some classes have no rows


class Label(NamedTuple):
    text: str
    path: Path
    line_number: int

    def make_error(self, reason: str) -> UserError:
        location = f"{self.path}, line {self.line_number}"
        return UserError(f"{location}: the label {self.text[:50]!r} {reason}")


def is_numeric(text: str) -> bool:
    return text.isdecimal() or is_number(text)


def find_missing_markers(labels: Iterable[Label], regression: bool | None = None) -> set[str]:
    """Return the texts among `labels` that are missing values.

    NA, -999 and -1 can be missing only among numbers. If `regression` is False they are classes,
    and if it is True, -1 is a target.
    """
    texts = {label.text for label in labels}
    missing = set(filter(NEVER_A_CLASS.fullmatch, texts))
    markers = set(filter(MISSING_MARKER.fullmatch, texts))
    normalized_texts = {text: normalize_label(text) for text in texts - missing - markers}
    numbers = set(normalized_texts.values())
    if regression is False or not all(map(is_numeric, numbers)):
        return missing
    sentinels = find_sentinels(numbers)
    if not regression and classify_minus_one(numbers - sentinels) == "missing":
        sentinels.add("-1")
    markers |= {text for text, number in normalized_texts.items() if number in sentinels}
    return missing | markers


def find_sentinels(numbers: set[str]) -> set[str]:
    """Return those of `numbers` that are in SENTINEL_VALUES and far below all the others."""
    values = {text: parse_single_number(text) for text in numbers}
    other_values = set(values.values()) - SENTINEL_VALUES
    threshold = SENTINEL_RATIO * min(other_values, default=0)
    sentinels = set()
    for text, value in values.items():
        is_symmetric_scale = other_values - {0} == {-value}  # -100, 0 and 100
        if value in SENTINEL_VALUES and value < threshold and not is_symmetric_scale:
            sentinels.add(text)
    return sentinels


def classify_minus_one(texts: Collection[str]) -> Literal["missing", "ambiguous", "valid"]:
    """Return what the label -1 means beside the normalized labels `texts`."""
    other_texts = set(texts) - {"-1"}
    if other_texts in ({"0"}, {"0", "1"}):
        return "ambiguous"  # a withheld label, or the negative class
    are_class_numbers = all(text.isdecimal() for text in other_texts)
    return "missing" if are_class_numbers and other_texts != {"1"} else "valid"


def infer_classes(labels: Sequence[Label], advice: str, allows_codes: bool = False) -> list[str]:
    """Return the classes of `labels`, of which none is missing, or an empty list for regression.

    It raises if they could be read in another way, and `advice` then says how to choose one.
    `allows_codes` states that integers are classes, however many there are.
    """
    first_labels: dict[str, Label] = {}
    for label in labels:
        first_labels.setdefault(normalize_label(label.text), label)
    counts = Counter(normalize_label(label.text) for label in labels)
    reject_ambiguous_labels(first_labels, counts, advice)
    reject_mixed_types(first_labels, counts, advice)
    reject_similar_labels(first_labels, counts, advice)

    values: dict[str, float] = {}
    spellings = {label.text for label in labels}
    if all(map(is_number, spellings)):
        parsed = parse_numbers(spellings, labels[0].path)
        values = {text: parsed[label.text] for text, label in first_labels.items()}
    is_regression = not all(value.is_integer() for value in values.values())

    if values and not allows_codes:
        reject_outlier(first_labels, counts, values, advice)
    if is_regression:
        return []
    if not allows_codes:
        reject_measurements(labels[0], counts, values.values(), advice)
    return collect_classes(label.text for label in labels)


def reject_ambiguous_labels(labels: dict[str, Label], counts: Counter[str], advice: str) -> None:
    """Raise for the rarest of `labels` that may be a missing value, or several labels."""
    for text, _ in reversed(counts.most_common()):
        is_ambiguous_number = text == "-1" and classify_minus_one(counts) == "ambiguous"
        if is_ambiguous_number or MISSING_MARKER.fullmatch(text):
            reason = "may be a missing value or a class; empty the cell, rename the class"
            raise labels[text].make_error(f"{reason}, or {advice}")
        if is_multi_label(text, counts):
            reason = "has several labels, but multi-label classification is not supported; keep one"
            raise labels[text].make_error(f"{reason}, or {advice}")


def reject_mixed_types(labels: dict[str, Label], counts: Counter[str], advice: str) -> None:
    """Raise if `labels` has numbers and names, for the rarest label of the smaller group."""
    numbers = [text for text, _ in counts.most_common() if is_numeric(text)]
    names = [text for text, _ in counts.most_common() if not is_numeric(text)]
    if numbers and names:
        minority = min(numbers, names, key=len)
        reason = "is in a column that mixes numbers with text; correct it"
        raise labels[minority[-1]].make_error(f"{reason}, or {advice}")


def is_multi_label(text: str, texts: Collection[str]) -> bool:
    """Return whether `text` is a list, or joins other `texts`. "Sci/Tech" alone is one label."""
    if LIST_SYNTAX.search(text):
        return True
    if "," in text and not is_number(text):
        return any(part.strip(LIST_PUNCTUATION) in texts for part in text.split(","))
    for separator in LABEL_SEPARATORS:
        parts = re.split(separator, text.strip(LIST_PUNCTUATION))
        if len(parts) > 1 and all(part in texts for part in parts):
            return True
    return False


def reject_similar_labels(labels: dict[str, Label], counts: Counter[str], advice: str) -> None:
    """Raise if two of `labels`, by normalized text, differ only in punctuation or spacing."""
    label_by_letters: dict[str, Label] = {}
    for text, _ in counts.most_common():
        letters = "".join(filter(is_significant, INNER_HYPHEN.sub("", text)))
        if not letters or is_numeric(text):
            continue
        other = label_by_letters.setdefault(letters, labels[text])
        if other is not labels[text]:
            reason = f"differs from {other.text[:50]!r} only in punctuation or spacing"
            raise labels[text].make_error(f"{reason}; correct it, or {advice}")


def is_significant(character: str) -> bool:
    is_punctuation_or_space = unicodedata.category(character)[0] in "PZC"
    return not is_punctuation_or_space or character in SIGNIFICANT_PUNCTUATION


def reject_outlier(
    labels: dict[str, Label], counts: Counter[str], values: dict[str, float], advice: str
) -> None:
    """Raise for a label that occurs once and is the sum of the others, or far from all classes."""
    single_texts = [text for text, count in counts.items() if count == 1]
    if not single_texts or counts.total() < MIN_ROWS_FOR_OUTLIER:
        return
    text = single_texts[-1]
    value = values[text]
    other_values = [values[other] for other in counts if other != text]
    other_sum = math.fsum(values[other] * counts[other] for other in counts if other != text)
    is_sum = value > max(other_values) and math.isclose(value, other_sum, rel_tol=SUM_TOLERANCE)
    has_classes = len(single_texts) == 1 and all(other.is_integer() for other in other_values)
    max_inlier = OUTLIER_RATIO * max(map(abs, other_values)) + 1
    is_far = not value.is_integer() or abs(value) > max_inlier
    if is_sum or (has_classes and is_far):
        reason = f"is unlike all others, as in a totals row; delete the row, or {advice}"
        raise labels[text].make_error(reason)


def reject_measurements(
    first_label: Label, counts: Counter[str], values: Collection[float], advice: str
) -> None:
    """Raise if there are too many distinct labels, unless they count up from 0 or 1."""
    class_count = len(counts)
    rows_per_class = counts.total() / class_count
    if all(map(MEASUREMENT.fullmatch, counts)) and not any(map(IDENTIFIER.match, counts)):
        are_indices = (
            min(values, default=None) in (0, 1)
            and max(values) <= MAX_INDEX_RATIO * class_count
            and rows_per_class >= MIN_ROWS_PER_INDEX
        )
        are_classes = class_count <= MAX_NUMERIC_CLASSES or are_indices
    else:
        are_classes = class_count <= MAX_RARE_CLASSES or rows_per_class >= MIN_ROWS_PER_NAME
    if not are_classes:
        reason = f"is one of {class_count} distinct labels, which look like measurements"
        raise first_label.make_error(f"{reason}; {advice}")
