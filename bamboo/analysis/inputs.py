"""The images or token sequences that a model is measured on."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from bamboo import UserError
from bamboo.analysis.settings import AnalysisSettings
from bamboo.files import PACKAGE_DIRECTORY
from bamboo.images.collection import ImageCollection
from bamboo.images.datasets import ValidationImageDataset
from bamboo.images.decoding import PixelConversion
from bamboo.images.inputs import is_image_file, load_single_image
from bamboo.images.sources import load_image_splits
from bamboo.inference import Model
from bamboo.pretrained import reject_default_data
from bamboo.terminal import warn_once
from bamboo.text.corpus import Corpus, iterate_texts
from bamboo.text.sources import REVIEWS_PATH, resolve_source
from bamboo.text.tokenizers import Tokenizer
from bamboo.train.loader import Loader
from model import ImageEncoder, TextEncoder

PHOTOS_DIRECTORY = PACKAGE_DIRECTORY / "data" / "photos"
DEFAULT_TOKEN_COUNT = 2**14  # the 95% confidence interval of a mean cosine is then about 0.01 wide
MIN_UNSPLIT_IMAGE_COUNT = 64
MAX_BATCH_ELEMENTS = 2**20  # in one layer's hidden states
MAX_SEQUENCE_TOKENS = 126  # with BERT's two special tokens, its usual length of 128
MAX_CHARACTERS_PER_TOKEN = 16  # far above any language's mean. It bounds how much text is read


@dataclass
class ModelInputs:
    iterate_batches: Callable[[], Iterator[Tensor]]  # images (B, C, size, size) or ids (B, T)
    description: str  # for a caption
    token_labels: tuple[str, ...] = ()  # of a single sentence: one for each measured token


def load_inputs(model: Model, cfg: AnalysisSettings) -> ModelInputs:
    """Return `cfg.samples` images of --data or sequences of --text, whichever `model` takes."""
    if isinstance(model.encoder, ImageEncoder):
        return load_image_inputs(model, cfg, cfg.samples)
    check_text_source(model.name, cfg)
    reject_default_data(model.checkpoint, model.name, cfg.text, "--text")
    input_ids, description = select_sequences(
        cfg.text,
        cfg.samples,
        model.tokenizer,
        max_length=model.encoder.text.length,
        encoding=cfg.encoding,
        column=cfg.text_column,
    )
    return batch_sequences(input_ids, description, model.encoder)


def load_single_input(model: Model, cfg: AnalysisSettings) -> ModelInputs:
    """Return one image of --data, or --sentence, whichever `model` takes."""
    if isinstance(model.encoder, ImageEncoder):
        return load_image_inputs(model, cfg, count=1)
    return encode_sentence(cfg.sentence, model.tokenizer, model.encoder)


def check_sentence(model: Model, cfg: AnalysisSettings) -> None:
    """Raise if `model` is a text model that cannot read --sentence."""
    if isinstance(model.encoder, TextEncoder):
        encode_sentence(cfg.sentence, model.tokenizer, model.encoder)


def load_image_inputs(model: Model, cfg: AnalysisSettings, count: int | None) -> ModelInputs:
    assert isinstance(model.encoder, ImageEncoder)
    reject_default_data(model.checkpoint, model.name, cfg.data, "--data")
    config = model.encoder.image
    images, description = select_images(
        cfg.data,
        count,
        image_size=config.size,
        patch_count=config.grid**2,
        pixel_conversion=model.checkpoint.pixel_conversion,
        encoding=cfg.encoding,
    )
    dataset = ValidationImageDataset(images, config, cache=False)
    batch_size = max(1, MAX_BATCH_ELEMENTS // model.encoder.positions.numel())
    loader = Loader(torch.device("cpu"), micro_batch_size=batch_size)

    def iterate_batches() -> Iterator[Tensor]:
        for batch in loader.iterate_evaluation(dataset):
            yield batch.inputs

    return ModelInputs(iterate_batches, description)


def select_images(
    source: str | None,
    count: int | None,
    *,
    image_size: int,
    patch_count: int,
    pixel_conversion: PixelConversion,
    encoding: str,
) -> tuple[ImageCollection, str]:
    """Return up to `count` validation images of `source`, and their description.

    If `source` has no splits of its own, training images make up a shortfall.
    """
    if source and is_image_file(source):
        return load_single_image(source, pixel_conversion), f"the image {Path(source).name}"
    # The bundled dataset is 28 px and grayscale, so a model of large images gets the photos.
    use_photos = source is None and image_size > 64
    splits = load_image_splits(
        str(PHOTOS_DIRECTORY) if use_photos else source,
        encoding=encoding,
        pixel_conversion=pixel_conversion,
        requires_train=False,
    )
    if splits.name:
        for note in splits.notes:
            warn_once(note)

    validation_count = count or max(1, DEFAULT_TOKEN_COUNT // patch_count)
    validation = splits.validation[splits.validation.get_spaced_indices(validation_count)]
    shortfall = 0
    if not splits.is_presplit:
        shortfall = max(0, (count or MIN_UNSPLIT_IMAGE_COUNT) - len(validation))
    train = splits.train[splits.train.get_spaced_indices(shortfall)]
    images = validation + train
    if all(images.read(index, min_size=1) is None for index in range(len(images))):
        raise UserError(f"none of the {len(images)} images selected from {source} could be read")

    noun = "bundled photo" if use_photos else "image"
    if len(train) == 0:
        noun = f"validation {noun}"
    if len(images) > 1:
        noun += "s"
    description = f"{len(images):,} {noun}"
    if not use_photos:
        description += f" of {splits.name or 'Fashion-MNIST'}"
    return images, description


def select_sequences(
    source: str | None,
    count: int | None,
    tokenizer: Tokenizer,
    max_length: int,
    encoding: str = "utf-8",
    column: str = "text",
) -> tuple[Tensor, str]:
    """Return up to `count` sequences of at most `max_length` ids, (count, T), and a description.

    They come from the validation split or, without one, from the end of the text, which
    pre-training uses for validation.
    """
    corpus = Corpus(str(resolve_source(source, REVIEWS_PATH)), encoding, column)
    for note in corpus.notes:
        warn_once(note)
    prefix = tokenizer.prefix_ids
    suffix = tokenizer.suffix_ids
    # The first token is never measured, so a tokenizer without a prefix gets one token more.
    length = min(MAX_SEQUENCE_TOKENS + 1 - len(prefix), max_length - len(prefix) - len(suffix))
    count = count or DEFAULT_TOKEN_COUNT // length

    text = read_corpus_tail(corpus, max_characters=MAX_CHARACTERS_PER_TOKEN * count * length)
    ids = tokenizer.encode(text)
    if len(ids) < 4:
        raise UserError(f"--text {source} has {len(ids)} tokens; it needs at least 4")
    flag_and_value = f"--text {source or 'reviews'}"
    check_known_tokens(ids, tokenizer, flag_and_value)

    length = min(length, len(ids))
    starts = range(0, len(ids) - length + 1, length)
    if corpus.validation:
        stride = max(1, len(starts) // count)
        starts = starts[::stride]
    starts = starts[-count:]
    selected_ids = [ids[start : start + length] for start in starts]
    check_known_tokens([*sequence for sequence in selected_ids], tokenizer, flag_and_value)
    sequences = [prefix + sequence + suffix for sequence in selected_ids]
    description = f"{len(sequences):,} {describe_corpus(corpus)}, of {length} tokens each"
    return torch.tensor(sequences), description


def check_known_tokens(ids: list[int], tokenizer: Tokenizer, flag_and_value: str) -> None:
    """Raise, naming `flag_and_value`, if `ids` are mostly [UNK]."""
    try:
        tokenizer.check_unknown_fraction(np.bincount(np.array(ids, dtype=np.int64)))
    except UserError as error:
        raise UserError(f"{flag_and_value}: {error}") from error


def read_corpus_tail(corpus: Corpus, max_characters: int) -> str:
    """Return the end of the validation text or, if there is none, of the training text."""
    text = ""
    for chunk in reversed(corpus.validation or corpus.train):
        text = "\n".join([*iterate_texts([chunk]), text])
        if len(text) > max_characters:
            break
    return text[-max_characters:].strip()


def describe_corpus(corpus: Corpus) -> str:
    bundled_name = "film reviews" if corpus.path == REVIEWS_PATH else "speeches"
    name = corpus.name or bundled_name
    if corpus.validation:
        return f"validation sequences of {name}"
    return f"sequences from the end of {name}"


def batch_sequences(input_ids: Tensor, description: str, encoder: TextEncoder) -> ModelInputs:
    max_id = int(input_ids.max())
    if max_id >= encoder.text.vocabulary:
        raise UserError(
            f"the model's tokenizer gives the id {max_id}, but its embedding has only"
            f" {encoder.text.vocabulary} rows"
        )
    elements_per_sequence = input_ids.shape[1] * encoder.config.width
    batch_size = max(1, MAX_BATCH_ELEMENTS // elements_per_sequence)
    return ModelInputs(lambda: iter(input_ids.split(batch_size)), description)


def encode_sentence(sentence: str, tokenizer: Tokenizer, encoder: TextEncoder) -> ModelInputs:
    special_token_count = len(tokenizer.prefix_ids) + len(tokenizer.suffix_ids)
    max_token_count = min(MAX_SEQUENCE_TOKENS, encoder.text.length - special_token_count)
    ids = tokenizer.encode(sentence)
    check_known_tokens(ids, tokenizer, f"--sentence {sentence!r}")
    if not 3 <= len(ids) <= max_token_count:
        raise UserError(f"--sentence has {len(ids)} tokens; it must have 3 to {max_token_count}")
    ids = tokenizer.prefix_ids + ids
    input_ids = torch.tensor([ids + tokenizer.suffix_ids])
    inputs = batch_sequences(input_ids, f'the sentence "{sentence}"', encoder)
    inputs.token_labels = tuple(tokenizer.decode_token(token_id).strip() for token_id in ids[1:])
    return inputs


def check_text_source(model_name: str, cfg: AnalysisSettings) -> None:
    """Reject or warn about --data without --text, because a text model ignores --data."""
    if cfg.text or not cfg.data:
        return
    path = Path(cfg.data)
    may_be_images = path.suffix == ".npz" or path.is_dir() or is_image_file(cfg.data)
    if len(cfg.models) == 1 or not may_be_images:  # otherwise another model may read them
        raise UserError(f"{model_name} is a text model, so give --text; --data is for images")
    warn_once("note: text models are measured on the bundled reviews; for other text, give --text")
