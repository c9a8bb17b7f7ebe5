"""Fashion-MNIST and CIFAR-10, as small files in the official formats. torchvision is the oracle."""

import gzip
import hashlib
import pickle
import socket
import struct
import tarfile
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pytest
from support.commands import get_user_error
from support.datasets import generate_mutations, load_labeled_images, write_images
from torchvision.datasets import CIFAR10, FashionMNIST

from bamboo import UserError
from bamboo.images.builtin import BUILTIN_DATASETS, CIFAR_PATH_NAMES, FASHION_MNIST_CHECKSUMS
from bamboo.images.builtin_formats import CIFAR_BATCHES

MIRROR_DIRECTORY = "fashion-mirror"  # "fashion" in a path tells Fashion-MNIST from MNIST


def write_idx_array(path, array):
    """Write `array` to `path`, and compressed to `path`.gz."""
    header = struct.pack(f">4B{array.ndim}I", 0, 0, 8, array.ndim, *array.shape)
    data = header + array.astype(np.uint8).tobytes()
    path.write_bytes(data)
    path.with_suffix(".gz").write_bytes(gzip.compress(data))


def write_mnist(directory):
    rng = np.random.default_rng(0)
    directory.mkdir(parents=True)
    for prefix, count in [("train", 30), ("t10k", 10)]:
        images = rng.integers(0, 256, (count, 28, 28))
        write_idx_array(directory / f"{prefix}-images-idx3-ubyte", images)
        write_idx_array(directory / f"{prefix}-labels-idx1-ubyte", np.arange(count) % 10)
    return directory


def write_cifar(directory):
    """Write the Python and the binary version, each extracted and as an archive."""
    rng = np.random.default_rng(0)
    python_directory = directory / "cifar-10-batches-py"
    binary_directory = directory / "cifar-10-batches-bin"
    python_directory.mkdir(parents=True)
    binary_directory.mkdir()
    for name in CIFAR_BATCHES:
        pixels = rng.integers(0, 4, (10, 3072), np.uint8)
        labels = rng.permutation(10)
        batch = {b"data": pixels, b"labels": labels.tolist()}
        (python_directory / name).write_bytes(pickle.dumps(batch, protocol=3))
        rows = np.column_stack([labels.astype(np.uint8), pixels])
        (binary_directory / f"{name}.bin").write_bytes(rows.tobytes())

    for version, batch_directory in [("python", python_directory), ("binary", binary_directory)]:
        with tarfile.open(directory / f"cifar-10-{version}.tar.gz", "w:gz") as archive:
            archive.add(batch_directory, batch_directory.name)
    return directory


def patch_checksums(monkeypatch, name, directory):
    """Make the files in `directory` the published files of the dataset `name`."""
    checksums = BUILTIN_DATASETS[name].checksums
    for file_name in checksums:
        md5 = hashlib.md5((directory / file_name).read_bytes()).hexdigest()
        monkeypatch.setitem(checksums, file_name, md5)


@pytest.fixture(autouse=True)
def unreachable_mirror_url(tmp_path, monkeypatch):
    """Start with an empty cache, and a mirror whose socket is bound but refuses connections."""
    monkeypatch.setenv("BAMBOO_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with socket.socket() as bound_socket:
        bound_socket.bind(("127.0.0.1", 0))
        _, port = bound_socket.getsockname()
        url = f"http://127.0.0.1:{port}"
        monkeypatch.setenv("BAMBOO_MIRROR", url)
        yield url


@pytest.fixture
def mirror_requests(tmp_path, monkeypatch, unreachable_mirror_url):
    """Serve MIRROR_DIRECTORY as the mirror, and yield the list of the requested paths."""
    requested_paths = []

    class RecordingHandler(SimpleHTTPRequestHandler):
        def log_message(self, *args):
            requested_paths.append(self.path)

    handler = partial(RecordingHandler, directory=tmp_path / MIRROR_DIRECTORY)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv("BAMBOO_MIRROR", f"http://127.0.0.1:{server.server_port}")
        yield requested_paths
        server.shutdown()


# File formats


def test_idx_reader_matches_torchvision(tmp_path):
    directory = write_mnist(tmp_path / "FashionMNIST" / "raw")
    expected = FashionMNIST(tmp_path)

    splits = load_labeled_images(directory)

    assert np.array_equal(splits.train.items[..., 0], expected.data)
    assert splits.train.labels.tolist() == expected.targets.tolist()
    assert splits.train.classes == expected.classes
    assert len(splits.validation) == 10


def test_mnist_classes_are_digits(tmp_path):
    directory = write_mnist(tmp_path / "digits" / "raw")

    assert load_labeled_images(directory).train.classes == list("0123456789")


def test_fashion_mnist_checksums_match_torchvision():
    assert list(FASHION_MNIST_CHECKSUMS.items()) == FashionMNIST.resources


@pytest.mark.parametrize("name", [pytest.param("", id="parent-directory"), *CIFAR_PATH_NAMES])
def test_cifar_reader_matches_torchvision(tmp_path, monkeypatch, name):
    directory = write_cifar(tmp_path / "dataset")

    splits = load_labeled_images(directory / name)

    original_load = pickle.load

    def load_with_string_keys(file, **options):
        """Python 2 wrote the official files, so torchvision expects str keys."""
        return {key.decode(): value for key, value in original_load(file).items()}

    monkeypatch.setattr(pickle, "load", load_with_string_keys)
    monkeypatch.setattr(CIFAR10, "_check_integrity", lambda self: True)
    monkeypatch.setattr(CIFAR10, "_load_meta", lambda self: None)
    for actual, is_train in [(splits.train, True), (splits.validation, False)]:
        expected = CIFAR10(directory, train=is_train)
        assert np.array_equal(actual.items, expected.data)
        assert actual.labels.tolist() == expected.targets


def test_cifar_pickle_cannot_call_functions():
    directory = write_cifar(Path("dataset")) / "cifar-10-batches-py"
    (directory / "test_batch").write_bytes(b"cos\nmkdir\n(Vcreated\ntR.")  # os.mkdir("created")

    assert str(directory) in get_user_error(load_labeled_images, directory)
    assert not Path("created").exists()


@pytest.mark.parametrize(
    ("write_dataset", "source", "archive_name"),
    [
        (write_mnist, "dataset", "train-images-idx3-ubyte.gz"),
        (write_cifar, "dataset/cifar-10-binary.tar.gz", "cifar-10-binary.tar.gz"),
        (write_cifar, "dataset/cifar-10-python.tar.gz", "cifar-10-python.tar.gz"),
    ],
    ids=["idx", "cifar-binary", "cifar-python"],
)
def test_corrupt_archive_is_rejected_or_read_unchanged(write_dataset, source, archive_name):
    path = write_dataset(Path("dataset")) / archive_name
    expected_fingerprint = load_labeled_images(source).fingerprint

    rejected_count = 0
    for mutated in generate_mutations(path.read_bytes(), count=100):
        path.write_bytes(mutated)
        try:
            splits = load_labeled_images(source)
        except UserError as error:
            assert source in str(error)
            rejected_count += 1
        else:
            assert splits.fingerprint == expected_fingerprint

    assert rejected_count > 50


# Loading by name


parametrize_datasets = pytest.mark.parametrize(
    ("name", "write_dataset"),
    [("fashion-mnist", write_mnist), ("cifar10", write_cifar)],
    ids=["fashion-mnist", "cifar10"],
)


def test_name_selects_dataset_in_shared_data_directory(monkeypatch):
    directory = write_mnist(Path("data"))
    write_cifar(directory)
    write_images(directory, ["train/a/x.png"])
    patch_checksums(monkeypatch, "fashion-mnist", directory)

    assert load_labeled_images("fashion-mnist").train.classes[1] == "Trouser"
    assert load_labeled_images("cifar10").train.classes[1] == "automobile"


@parametrize_datasets
def test_download_requires_checksum_and_is_cached(
    tmp_path, monkeypatch, mirror_requests, name, write_dataset
):
    directory = write_dataset(tmp_path / MIRROR_DIRECTORY)
    expected_fingerprint = load_labeled_images(directory).fingerprint
    file_paths = [f"/{file_name}" for file_name in BUILTIN_DATASETS[name].checksums]

    message = get_user_error(load_labeled_images, name)

    assert file_paths[0] in message
    assert mirror_requests == file_paths[:1]
    assert not any(path.is_file() for path in (tmp_path / "cache").rglob("[!.]*"))

    mirror_requests.clear()
    patch_checksums(monkeypatch, name, directory)
    downloaded = load_labeled_images(name)
    cached = load_labeled_images(name.upper())

    assert downloaded.fingerprint == expected_fingerprint
    assert cached.fingerprint == expected_fingerprint
    assert mirror_requests == file_paths


@parametrize_datasets
def test_unreachable_mirror_is_error_unless_local_copy_exists(
    monkeypatch, unreachable_mirror_url, name, write_dataset
):
    assert unreachable_mirror_url in get_user_error(load_labeled_images, name)

    patch_checksums(monkeypatch, name, write_dataset(Path("data")))
    assert len(load_labeled_images(name).validation) == 10
