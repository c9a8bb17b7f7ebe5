"""Keeping the examples that a loaded model was trained on out of its validation split."""

import re
from typing import Any

import numpy as np

from bamboo import UserError
from bamboo.checkpoint import Checkpoint, get_data_fingerprint
from bamboo.images.sources import ImageSplits
from bamboo.migrations import LEGACY_BUNDLED_REVIEWS
from bamboo.text.labeled import LabeledTexts, TextSplit, load_labeled_texts
from bamboo.text.sources import hash_text

CLITIC = r"(n't|'s|'re|'ve|'ll|'d|'m)\b"
PUNCTUATION = r"([.,;:!?()\"])"


def exclude_training_examples(
    checkpoint: Checkpoint, data: ImageSplits | LabeledTexts, validation: Any, eval_only: bool
) -> Any:
    """Return `validation` without the examples that `checkpoint` was trained on.

    With `eval_only`, data that has no splits offers all of its examples. What is excluded is
    added to `data.notes`.
    """
    record = checkpoint.data_record
    labeled_hashes = record.labeled_hashes
    if not record.is_complete:
        if data.fingerprint != get_data_fingerprint(checkpoint):
            check_unrecorded_model(checkpoint, data, eval_only)
            if record.name is None and isinstance(data, LabeledTexts):  # the bundled reviews
                reviews = load_labeled_texts(None, previous_fingerprints=[LEGACY_BUNDLED_REVIEWS])
                labeled_hashes = np.append(labeled_hashes, reviews.train.hashes)
        elif eval_only:
            labeled_hashes = np.append(labeled_hashes, data.train.hashes)
    trained_hashes = np.append(labeled_hashes, record.unlabeled_hashes)

    uses_all_examples = eval_only and not data.is_presplit and record.is_complete
    excluded_hashes = labeled_hashes
    if uses_all_examples:
        validation = validation + data.train
        excluded_hashes = trained_hashes
    is_excluded = np.isin(validation.hashes, excluded_hashes)
    if isinstance(validation, TextSplit):
        if data.fingerprint != get_data_fingerprint(checkpoint) and len(labeled_hashes):
            is_excluded |= find_respaced_texts(validation, labeled_hashes)
        if data.is_benchmark and not eval_only:  # its training split is used as published
            is_excluded |= np.isin(validation.hashes, data.train.hashes)
    if is_excluded.all():
        raise UserError(f"--init was trained on all {len(validation):,} examples to evaluate")

    remaining = validation[~is_excluded]
    if uses_all_examples or is_excluded.any():
        counts = f"{len(remaining):,} of {len(validation):,} examples"
        data.notes.append(f"evaluating the {counts} that the model was never trained on")
    overlap_count = np.isin(remaining.hashes, trained_hashes).sum()
    if overlap_count:
        data.notes.append(
            f"warning: pre-training saw {overlap_count:,} validation examples, without labels"
        )
    return remaining


def find_respaced_texts(validation: TextSplit, trained_hashes: np.ndarray) -> np.ndarray:
    """Return a mask of the examples that were trained on with other spacing around punctuation.

    A record has only hashes, so each text is hashed in the usual spacings. SST-2 rewrote the
    bundled reviews in further ways, so those are also compared by their letters and digits.
    """
    reviews = load_labeled_texts(None)
    all_reviews = reviews.train + reviews.validation_splits[0]
    trained_reviews = all_reviews[np.isin(all_reviews.hashes, trained_hashes)]
    trained_letters = {extract_letters(text) for [text] in trained_reviews.texts}

    texts = [" ".join(example) for example in validation.texts]
    hashes = np.array([list(map(hash_text, list_spacings(text))) for text in texts])
    is_review = np.array([extract_letters(text) in trained_letters for text in texts])
    return is_review | np.isin(hashes, trained_hashes).any(axis=1)


def list_spacings(text: str) -> list[str]:
    """Return `text` spaced as "it's good.", as "it's good ." and as "it 's good ."."""
    joined = re.sub(rf"\s+{CLITIC}", r"\1", text)
    ordinary = re.sub(r"\s+(?=[.,;:!?)])|(?<=\()\s+", "", joined)
    spaced = re.sub(PUNCTUATION, r" \1 ", joined)
    return [ordinary, spaced, re.sub(CLITIC, r" \1", spaced)]


def extract_letters(text: str) -> str:
    """Return the letters and digits of `text`, without the Penn Treebank's -LRB- and -RRB-."""
    return re.sub(r"-[lr][rsc]b-|[\W_]", "", text.casefold()) or text


def check_unrecorded_model(
    checkpoint: Checkpoint, data: ImageSplits | LabeledTexts, eval_only: bool
) -> None:
    """For a model without a data record, on other data. Only the user knows if the two overlap."""
    if checkpoint.classes is None or data.is_benchmark:
        return
    cause = "--init has no record of its training examples, which may be part of --data"
    advice = "give exactly the data that it had, or"
    if eval_only and data.train:
        raise UserError(f"{cause}; {advice} unseen data alone, as a directory or table named test")
    if not eval_only and checkpoint.data_record.name is not None:
        raise UserError(f"{cause}; {advice} fine-tune a pre-trained model instead")
