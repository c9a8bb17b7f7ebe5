"""Batches of labeled texts. Texts of similar length share a batch, to minimize padding."""

from collections.abc import Sequence

import numpy as np
import torch

from bamboo.text.labeled import TextSplit
from bamboo.text.tokenizers import Tokenizer, collate_inputs
from bamboo.train.batches import Batch, BatchDataset, get_epoch_permutation

MAX_BATCHES_PER_BUCKET = 32


class TextClassificationDataset(BatchDataset):
    """The examples of `split`, truncated to `max_length` tokens and sorted by length."""

    max_eval_batch_size = 64  # a larger batch would span many lengths

    def __init__(self, split: TextSplit, tokenizer: Tokenizer, max_length: int) -> None:
        self.tokenizer = tokenizer
        self.labels = split.labels
        texts_per_example = max(map(len, split.texts), default=1)
        special_token_count = tokenizer.count_special_tokens(texts_per_example)
        max_token_count = max_length - special_token_count

        self.examples = []  # the token ids of each text of each example
        self.truncated_count = 0
        lengths = []
        for texts in split.texts:
            encoded_texts = [tokenizer.encode(text) for text in texts]
            if sum(map(len, encoded_texts)) > max_token_count:
                self.truncated_count += 1
            step = -1 if tokenizer.truncates_left else 1
            example = truncate_texts([ids[::step] for ids in encoded_texts], max_token_count)
            example = [ids[::step] for ids in example]
            self.examples.append(example)
            lengths.append(special_token_count + sum(map(len, example)))
        self.lengths = np.array(lengths, np.int64)
        self.sorted_indices = self.lengths.argsort(stable=True)

    def __len__(self) -> int:
        return len(self.examples)

    def __getitem__(self, positions: Sequence[int]) -> Batch:
        indices = self.get_indices(positions)
        examples = [self.examples[index] for index in indices]
        inputs = collate_inputs(examples, self.tokenizer)
        labels = torch.from_numpy(self.labels[indices])
        return Batch(inputs, labels, list(positions))

    def get_indices(self, positions: Sequence[int]) -> np.ndarray:
        """Return the index of the example at each of `positions`."""
        return self.sorted_indices[list(positions)]

    def check_unknown_fraction(self) -> None:
        """Raise if most of the tokens are [UNK]."""
        if self.examples:
            token_ids = np.concatenate([*example for example in self.examples])
            self.tokenizer.check_unknown_fraction(np.bincount(token_ids))


class ShuffledTextClassificationDataset(TextClassificationDataset):
    """The endless shuffled training stream, with length bucketing.

    Each bucket of consecutive examples is sorted by length and divided into batches, and these
    batches are shuffled.
    """

    def __init__(
        self, split: TextSplit, tokenizer: Tokenizer, max_length: int, *, batch_size: int, seed: int
    ) -> None:
        super().__init__(split, tokenizer, max_length)
        self.batch_size = batch_size
        self.seed = seed

    def get_indices(self, positions: Sequence[int]) -> np.ndarray:
        # A small dataset has smaller buckets, or every epoch would have the same batches.
        batch_count = min(MAX_BATCHES_PER_BUCKET, len(self) // (4 * self.batch_size))
        batch_count = max(1, batch_count)
        bucket_size = batch_count * self.batch_size
        bucket_index, offset = divmod(positions[0], bucket_size)

        indices = self.get_shuffled_indices(bucket_index * bucket_size, bucket_size)
        length_order = self.lengths[indices].argsort(stable=True)
        batches = indices[length_order].reshape(batch_count, self.batch_size)
        rng = np.random.default_rng([self.seed, bucket_index, batch_count])
        shuffled_batches = rng.permutation(batches)
        return shuffled_batches.ravel()[offset : offset + len(positions)]

    def get_shuffled_indices(self, start: int, count: int) -> np.ndarray:
        """Return `count` example indices of the stream from position `start`, before bucketing."""
        epochs, offsets = np.divmod(np.arange(start, start + count), len(self))
        indices = []
        for epoch in np.unique(epochs):
            permutation = get_epoch_permutation(len(self), self.seed, int(epoch))
            indices.append(permutation[offsets[epochs == epoch]])
        return np.concatenate(indices)


def truncate_texts(texts: list[list[int]], max_token_count: int) -> list[np.ndarray]:
    """Truncate one or two `texts` to `max_token_count` tokens in total.

    As in BERT, tokens are removed from the longer text, or from the second if the two are equal.
    """
    if len(texts) == 1:
        return [np.array(texts[0][:max_token_count], np.int32)]
    first, second = texts
    first_limit = max(max_token_count - len(second), (max_token_count + 1) // 2)
    first_length = min(len(first), first_limit)
    second_length = max_token_count - first_length
    return [np.array(first[:first_length], np.int32), np.array(second[:second_length], np.int32)]
