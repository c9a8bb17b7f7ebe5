"""Readers for the official file formats of MNIST, Fashion-MNIST and CIFAR-10."""

import gzip
import io
import pickle
import tarfile
from pathlib import Path

import numpy as np

from bamboo import UserError
from bamboo.images.arrays import make_labeled_collection
from bamboo.images.builtin import FASHION_MNIST_CHECKSUMS, find_cifar, has_md5
from bamboo.images.collection import ImageCollection
from bamboo.images.contents import SourceContents

FASHION_MNIST_CLASSES = (
    "T-shirt/top",
    "Trouser",
    "Pullover",
    "Dress",
    "Coat",
    "Sandal",
    "Shirt",
    "Sneaker",
    "Bag",
    "Ankle boot",
)
CIFAR_CLASSES = (
    "airplane",
    "automobile",
    "bird",
    "cat",
    "deer",
    "dog",
    "frog",
    "horse",
    "ship",
    "truck",
)
CIFAR_TRAIN_BATCHES = tuple(f"data_batch_{number}" for number in range(1, 6))
CIFAR_TEST_BATCHES = ("test_batch",)
CIFAR_BATCHES = CIFAR_TRAIN_BATCHES + CIFAR_TEST_BATCHES
CIFAR_IMAGE_BYTES = 3 * 32 * 32
MAX_FILE_BYTES = 2**28  # after decompression; the largest official file has 47 MB


def read_builtin_dataset(path: Path, name: str | None = None) -> SourceContents | None:
    """Return the dataset `name`, or whichever one `path` holds, or None if it holds none."""
    try:
        if not name and (path / "train").is_dir():  # class directories, maybe beside their archive
            return None
        if name != "fashion-mnist":
            cifar_path = find_cifar(path)
            if cifar_path:
                return read_cifar(cifar_path)
        if has_idx_files(path):
            train = read_idx_split(path, prefix="train")
            test = read_idx_split(path, prefix="t10k")
            return SourceContents({"train": train, "test": test})
    except Exception as error:  # gzip, tarfile and pickle each raise several exception types
        raise UserError(f"{path} is corrupt or incomplete: {error!r:.200}") from error
    return None


def read_with_size_limit(file: io.Reader[bytes]) -> bytes:
    data = file.read(MAX_FILE_BYTES)
    if len(data) == MAX_FILE_BYTES:
        raise ValueError(f"it decompresses to a file of over {MAX_FILE_BYTES:,} bytes")
    return data


def has_idx_files(directory: Path) -> bool:
    path = directory / "train-images-idx3-ubyte"
    return path.is_file() or path.with_suffix(".gz").is_file()


def read_idx_split(directory: Path, prefix: str) -> ImageCollection:
    pixels = read_idx_array(directory / f"{prefix}-images-idx3-ubyte", ndim=3)
    labels = read_idx_array(directory / f"{prefix}-labels-idx1-ubyte", ndim=1)
    class_names = None
    if is_fashion_mnist(directory):
        class_names = np.array(FASHION_MNIST_CLASSES)
    return make_labeled_collection(
        pixels[..., None],
        labels=labels,
        class_names=class_names,
        location=f"{directory}: {prefix}-labels",
    )


def read_idx_array(path: Path, ndim: int) -> np.ndarray:
    """Read `path`.gz or `path`: the bytes 0, 0, 8, `ndim`, the big-endian shape, and the data."""
    compressed_path = path.with_suffix(".gz")
    if compressed_path.exists():
        with gzip.open(compressed_path) as compressed_file:
            data = read_with_size_limit(compressed_file)
    else:
        with path.open("rb") as file:
            data = read_with_size_limit(file)
    if data[:4] != bytes([0, 0, 8, ndim]):
        raise ValueError(f"{path.name} has no IDX header")
    shape = np.frombuffer(data, ">u4", count=ndim, offset=4).tolist()
    return np.frombuffer(data, np.uint8, offset=4 + 4 * ndim).reshape(shape)


def is_fashion_mnist(directory: Path) -> bool:
    """Decide by the name of `directory` or a checksum, because MNIST has the same file names."""
    directory_names = "".join(directory.resolve().parts[-2:])
    if "fashion" in directory_names.lower():
        return True
    file_name = "t10k-labels-idx1-ubyte.gz"
    return has_md5(directory / file_name, FASHION_MNIST_CHECKSUMS[file_name])


def read_cifar(path: Path) -> SourceContents:
    read_batches = read_cifar_directory if path.is_dir() else read_cifar_archive
    batches = read_batches(path)
    contents = SourceContents()
    for split, batch_names in (("train", CIFAR_TRAIN_BATCHES), ("test", CIFAR_TEST_BATCHES)):
        rows = np.concatenate([batches[name] for name in batch_names])
        pixels = rows[:, 1:].reshape(-1, 3, 32, 32)
        contents.splits[split] = make_labeled_collection(
            pixels.transpose(0, 2, 3, 1).copy(),
            labels=rows[:, 0],
            class_names=np.array(CIFAR_CLASSES),
            location=f"{path}: labels",
        )
    return contents


def read_cifar_directory(directory: Path) -> dict[str, np.ndarray]:
    batches = {}
    for path in directory.iterdir():
        if path.stem in CIFAR_BATCHES:
            with path.open("rb") as file:
                batches[path.stem] = read_cifar_batch(file, path.suffix)
    return batches


def read_cifar_archive(path: Path) -> dict[str, np.ndarray]:
    batches = {}
    with gzip.open(path) as stream, tarfile.open(fileobj=stream, mode="r|") as archive:
        for member in archive:
            member_path = Path(member.name)
            if member_path.stem not in CIFAR_BATCHES:
                continue
            file = archive.extractfile(member)
            if file is None:
                raise ValueError(f"{member.name} is not a regular file")
            batches[member_path.stem] = read_cifar_batch(file, member_path.suffix)
        read_with_size_limit(stream)  # gzip verifies its checksum at the end of the stream
    return batches


def read_cifar_batch(file: io.Reader[bytes], suffix: str) -> np.ndarray:
    """Return one row for each image in `file`: its label, then its red, green and blue planes."""
    data = read_with_size_limit(file)
    if suffix == ".bin":
        return np.frombuffer(data, np.uint8).reshape(-1, 1 + CIFAR_IMAGE_BYTES)
    batch = RestrictedUnpickler(io.BytesIO(data), encoding="bytes").load()
    pixel_bytes = batch[b"data"][-1]  # the last item in the pickled state of an ndarray
    pixels = np.frombuffer(pixel_bytes, np.uint8).reshape(-1, CIFAR_IMAGE_BYTES)
    labels = np.array(batch[b"labels"], np.uint8)
    return np.column_stack([labels, pixels])


class RestrictedUnpickler(pickle.Unpickler):
    """Replaces every global with a stub, because a pickle can otherwise call any function."""

    def find_class(self, module: str, name: str) -> type:
        return PickleStub


class PickleStub(list[object]):
    """Ignores its constructor's arguments, and stores the pickled state as its items."""

    def __init__(self, *args: object) -> None: ...

    __setstate__ = list.extend
