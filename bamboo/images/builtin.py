"""Locating and downloading the datasets that --data accepts by name: Fashion-MNIST and CIFAR-10."""

import hashlib
import os
from dataclasses import dataclass
from http.client import HTTPException
from pathlib import Path
from urllib.request import urlopen

from tqdm import tqdm

from bamboo import UserError
from bamboo.files import get_cache_directory, lock_directory, open_atomic

DOWNLOAD_TIMEOUT = 60  # seconds without a response


@dataclass(frozen=True)
class BuiltinDataset:
    url: str
    checksums: dict[str, str]  # the published MD5 of each file


FASHION_MNIST_CHECKSUMS = {
    "train-images-idx3-ubyte.gz": "8d4fb7e6c68d591d4c3dfef9ec88bf0d",
    "train-labels-idx1-ubyte.gz": "25c81989df183df01b3e8a0aad5dffbe",
    "t10k-images-idx3-ubyte.gz": "bef4ecab320f06d8554ea6380940ec79",
    "t10k-labels-idx1-ubyte.gz": "bb300cfdad3c16e7a12a480ee83cd310",
}
CIFAR_CHECKSUMS = {"cifar-10-binary.tar.gz": "c32a1d4ab5d03f1284b67883e8d87530"}
BUILTIN_DATASETS = {
    "fashion-mnist": BuiltinDataset(
        url="http://fashion-mnist.s3-website.eu-central-1.amazonaws.com",
        checksums=FASHION_MNIST_CHECKSUMS,
    ),
    "cifar10": BuiltinDataset(
        url="https://www.cs.toronto.edu/~kriz",
        checksums=CIFAR_CHECKSUMS,
    ),
}
CIFAR_PATH_NAMES = (
    *CIFAR_CHECKSUMS,
    "cifar-10-python.tar.gz",
    "cifar-10-batches-bin",
    "cifar-10-batches-py",
)
LOCAL_DIRECTORIES = (Path(), Path("data"), Path("data/FashionMNIST/raw"))


def fetch_dataset(name: str) -> Path:
    """Return the path of the dataset `name`. Without a local copy, download it to the cache."""
    dataset = BUILTIN_DATASETS[name]
    cache_directory = get_cache_directory() / "data" / name
    for directory in (*LOCAL_DIRECTORIES, cache_directory):
        if name == "cifar10":
            cifar_path = find_cifar(directory)
            if cifar_path:
                return cifar_path
        if all(has_md5(directory / file_name, md5) for file_name, md5 in dataset.checksums.items()):
            return directory

    base_url = os.getenv("BAMBOO_MIRROR", dataset.url).rstrip("/")
    with lock_directory(cache_directory):
        for file_name, md5 in dataset.checksums.items():
            path = cache_directory / file_name
            if not has_md5(path, md5):
                download_file(f"{base_url}/{file_name}", path, md5)
    return cache_directory


def download_file(url: str, path: Path, md5: str) -> None:
    """Download `url`, and move it to `path` only if its checksum is `md5`."""
    try:
        with urlopen(url, timeout=DOWNLOAD_TIMEOUT) as response:
            size = getattr(response, "length", None)
            with tqdm.wrapattr(response, "read", size, disable=None) as progress:
                contents = b"".join(iter(lambda: progress.read(2**20), b""))
    except (OSError, HTTPException, ValueError) as error:
        raise UserError(f"cannot download {url}: {error}. --data also takes a copy") from error
    if hashlib.md5(contents, usedforsecurity=False).hexdigest() != md5:
        raise UserError(f"{url} is not the published file: its MD5 checksum differs")
    with open_atomic(path) as file:
        file.write(contents)


def has_md5(path: Path, md5: str) -> bool:
    if not path.is_file():
        return False
    return hashlib.md5(path.read_bytes(), usedforsecurity=False).hexdigest() == md5


def find_cifar(path: Path) -> Path | None:
    """Return the CIFAR-10 archive or extracted directory that `path` is or contains."""
    candidates = [path / name for name in CIFAR_PATH_NAMES]
    if path.name in CIFAR_PATH_NAMES:
        candidates = [path]
    for candidate in candidates:
        if candidate.exists():
            return candidate
    return None
