"""Small image and text datasets for the tests, and helpers that load or classify them."""

import csv
import io
import lzma
import os
import random
import re
from pathlib import Path

import numpy as np
from PIL import Image

from bamboo.files import PACKAGE_DIRECTORY, walk_files
from bamboo.images.collection import ImageCollection
from bamboo.images.decoding import NO_LABEL, has_image_suffix
from bamboo.images.sources import add_hashes, load_image_splits
from bamboo.text.sources import SPEECHES_PATH
from model import ImageConfig
from support.commands import call_main

PHOTO_PATH = PACKAGE_DIRECTORY / "data" / "photos" / "cat.jpg"
# With mean 0 and standard deviation 1, normalization only scales the pixels to [0, 1].
IDENTITY_IMAGE_CONFIG = ImageConfig(size=16, patch=4, mean=(0.0,) * 3, std=(1.0,) * 3)
TABLE_COLUMNS = ["text", "label"]
TABLE_ROWS = [(f"the war {index}", ["no", "yes"][index % 2]) for index in range(200)]


def read_speeches(size):
    """Return the first `size` bytes of the bundled corpus, extended to the end of that line."""
    with lzma.open(SPEECHES_PATH) as file:
        data = file.read(size)
        if not data.endswith(b"\n"):
            data += file.readline()
    return data.decode()


def write_table(name, rows, header=TABLE_COLUMNS, encoding="utf-8", **options):
    """Write a CSV file and return its path as a string. `options` are passed to `csv.writer`."""
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    with open(name, "w", newline="", encoding=encoding) as file:
        csv.writer(file, **options).writerows([header, *rows])
    return str(name)


def make_image_names(*directories, count=4):
    """Return DIRECTORY/0.png to DIRECTORY/{count - 1}.png for each of `directories`."""
    return [f"{directory}/{index}.png" for directory in directories for index in range(count)]


def write_images(root, names, size=(16, 16)):
    """Write noise images and return `root`. The pixels depend only on the name and `size`."""
    width, height = size
    for name in names:
        rng = np.random.default_rng(list(os.fsencode(name)))
        pixels = rng.integers(0, 256, (height, width, 3), np.uint8)
        path = root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(path)
    return root


def write_photos(root, count=4):
    """Write smooth RGB images of irregular sizes, alternately portrait and landscape."""
    root.mkdir(parents=True, exist_ok=True)
    for index in range(count):
        low_resolution = np.random.default_rng(index).integers(0, 256, (9, 9, 3), np.uint8)
        if index % 2:
            size = (333 + 40 * index, 250)
        else:
            size = (241, 300 + 31 * index)
        Image.fromarray(low_resolution).resize(size).save(root / f"{index}.png")
    return root


def list_images(root):
    """Return an unlabeled collection of every image under `root`, with content hashes."""
    names = sorted(os.fsencode(name) for name in walk_files(root) if has_image_suffix(name))
    labels = np.full(len(names), NO_LABEL)
    images = ImageCollection(items=np.array(names), labels=labels, classes=[], root=root)
    hashed_images, _ = add_hashes(images)
    return hashed_images


def load_labeled_images(source):
    """Load `source` as a classifier does, which requires valid labels."""
    splits = load_image_splits(str(source))
    splits.assign_class_indices()
    return splits


def get_class_by_file_name(images):
    """Return the class name of each file of the collection `images`, by its base name."""
    pairs = zip(images.get_names(), images.labels, strict=True)
    return {Path(name).name: images.classes[label] for name, label in pairs}


def find_integers(text):
    """Return the counts and line numbers in `text`, in order. Commas may separate thousands."""
    matches = re.findall(r"\d+(?:,\d{3})*", text)
    return [int(match.replace(",", "")) for match in matches]


def generate_mutations(data, count):
    """Yield `count` copies of `data`, each with one random insertion, replacement or truncation."""
    rng = random.Random(0)
    for _ in range(count):
        max_offset = rng.choice([40, len(data)])  # half of the mutations hit the header
        offset = rng.randrange(min(len(data), max_offset))
        inserted = rng.choice([b"", rng.randbytes(1), rng.randbytes(5), b'"', b"\n", b"\0", b"\t"])
        tail_offset = rng.choice([offset, offset + 1, offset + 1, len(data)])
        yield data[:offset] + inserted + data[tail_offset:]


def run_predict(capsys, *positional, **flags):
    """Run the predict command, and return the rows of its CSV output as dicts."""
    capsys.readouterr()
    call_main("bamboo/commands/predict.py", *positional, **flags)
    output = capsys.readouterr().out
    return list(csv.DictReader(io.StringIO(output)))
