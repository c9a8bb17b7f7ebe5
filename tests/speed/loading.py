"""Data loading: from stored images to a normalized batch, and from text to token ids."""

import io
import itertools
import tempfile
from contextlib import redirect_stdout
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from support.datasets import list_images
lazy import transformers as hf
lazy from timm.data import create_transform
lazy from timm.data.loader import fast_collate
lazy from timm.data.random_erasing import RandomErasing

from bamboo.hub.vocabulary import open_vocabulary
from bamboo.images.augment import Augmentation
from bamboo.images.collection import ImageCollection
from bamboo.images.datasets import TrainingImageDataset
from bamboo.images.decoding import NO_LABEL, to_pil_image
from bamboo.images.preprocessing import make_imagenet_config
from bamboo.text.corpus import Corpus, iterate_texts
from bamboo.text.token_cache import tokenize_corpus
from speed.photos import prepare_photo_dataset
from speed.stages import BERT_BASE
from speed.timing import compare_functions, measure_median_seconds

BATCH_SIZE = 50
PACK_SIZE = 256
AUGMENTATIONS = {
    "crop and flip": Augmentation(crop_area=0.2, flip=True),  # MAE's
    "Table 5": Augmentation(crop_area=0.08, flip=True, randaugment=9, erase=0.25),
}


def make_bamboo_loader(images, image_size, augmentation, pack_size=None):
    """Return a function that loads the next batch."""
    config = make_imagenet_config(image_size, patch=16)
    dataset = TrainingImageDataset(
        images, config, augmentation=augmentation, seed=0, pack_size=pack_size
    )
    start_positions = itertools.count(step=BATCH_SIZE)

    def load_batch():
        start = next(start_positions)
        return dataset[range(start, start + BATCH_SIZE)].to(torch.device("cpu"))

    return load_batch


def open_rgb_image(images, index):
    if images.root:
        return Image.open(images.get_path(index)).convert("RGB")
    return Image.fromarray(images.items[index])


def make_timm_loader(images, image_size, augmentation, use_prefetcher):
    """Return a function that loads the next batch.

    Like Bamboo, timm's prefetcher collates uint8 images, then normalizes and erases the batch.
    """
    transform = create_transform(
        image_size,
        is_training=True,
        scale=(augmentation.crop_area, 1),
        interpolation="bicubic",
        color_jitter=None,
        auto_augment="rand-m9-mstd0.5-inc1" if augmentation.randaugment else None,
        re_prob=augmentation.erase,
        re_mode="pixel",
        use_prefetcher=use_prefetcher,
    )
    random_erasing = RandomErasing(augmentation.erase, mode="pixel", device="cpu")
    mean = std = torch.ones(3, 1, 1)  # their values do not affect the cost
    indices = itertools.cycle(range(len(images)))

    def load_batch():
        batch_indices = itertools.islice(indices, BATCH_SIZE)
        samples = [transform(open_rgb_image(images, index)) for index in batch_indices]
        if not use_prefetcher:
            return torch.stack(samples)
        pixels, _ = fast_collate([(sample, 0) for sample in samples])
        return random_erasing(pixels.float().sub_(mean).div_(std))

    return load_batch


def compare_image_loaders(title, images, image_size, augmentation):
    """Print images per second, against the faster of timm with and without its prefetcher."""
    has_files = images.root is not None
    loaders = {"Bamboo": make_bamboo_loader(images, image_size, augmentation)}
    if has_files:
        loaders["packed"] = make_bamboo_loader(images, image_size, augmentation, PACK_SIZE)
    loaders["timm"] = make_timm_loader(images, image_size, augmentation, use_prefetcher=False)
    loaders["prefetcher"] = make_timm_loader(images, image_size, augmentation, use_prefetcher=True)

    calls_per_round = 2 if has_files else 20
    seconds = measure_median_seconds(loaders, round_count=5, calls_per_round=calls_per_round)
    timm_seconds = min(seconds.pop("timm"), seconds.pop("prefetcher"))
    cells = [
        f"{name} {BATCH_SIZE / batch_seconds:,.0f} ({timm_seconds / batch_seconds:.2f}x)"
        for name, batch_seconds in seconds.items()
    ]
    print(f"  {title:24}timm {BATCH_SIZE / timm_seconds:,.0f}", *cells, sep=" | ", flush=True)


def resize_into_memory(images, image_size):
    """Return `images` as an unlabeled collection that is backed by an array."""
    resized_images = []
    for index in range(len(images)):
        image = to_pil_image(images.read(index))
        resized_images.append(image.resize((image_size, image_size)))
    labels = np.full(len(images), NO_LABEL)
    return ImageCollection(items=np.stack(resized_images), labels=labels, classes=[])


def benchmark_image_loading(cfg, temporary_directory):
    photos = list_images(prepare_photo_dataset(cfg, temporary_directory))
    images_by_size = {224: photos, 32: resize_into_memory(photos, 32)}

    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    print("\nLoading, in images/s on one core")
    for image_size, images in images_by_size.items():
        for name, augmentation in AUGMENTATIONS.items():
            compare_image_loaders(f"{image_size} px, {name}", images, image_size, augmentation)
    torch.set_num_threads(thread_count)


def tokenize_without_cache(corpus, vocabulary):
    """Write to a new directory, as `tokenize_corpus` skips a cache entry that already exists."""
    with tempfile.TemporaryDirectory() as directory, redirect_stdout(io.StringIO()):
        tokenize_corpus(corpus, vocabulary, Path(directory, "tokens"))


def benchmark_tokenization(cfg, temporary_directory):
    """Tokenize --corpus with BERT's vocabulary. Both libraries may use all cores."""
    corpus = Corpus(cfg.corpus)
    vocabulary = open_vocabulary(BERT_BASE)
    hf_tokenizer = hf.AutoTokenizer.from_pretrained(BERT_BASE).backend_tokenizer

    def tokenize_with_bamboo():
        tokenize_without_cache(corpus, vocabulary)

    def tokenize_with_transformers():
        for chunk in corpus.train:
            hf_tokenizer.encode_batch_fast(list(iterate_texts([chunk])))

    compare_functions(
        f"Tokenizing {corpus.train_byte_count / 1e6:.1f} MB",
        {"Bamboo": tokenize_with_bamboo, "transformers": tokenize_with_transformers},
    )
