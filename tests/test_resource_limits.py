"""Inputs and models that exceed memory, caches that cannot be written, and orphaned workers."""

import errno
import json
import os
import signal
import struct
import sys
import time
import zlib
from pathlib import Path
from unittest.mock import patch

import pytest
from support.commands import (
    TINY_FLAGS,
    get_user_error,
    list_child_pids,
    run_python,
    start_python,
    train,
)
from support.datasets import find_integers, read_speeches
from support.ranks import Job

from bamboo.datasets.tables import MAX_LINE_LENGTH
from bamboo.images.decoding import MAX_PIXEL_COUNT

# Prints the messages as a JSON object. A MemoryError ends it with a nonzero exit status.
READ_UNDER_MEMORY_LIMIT = """
import json
import resource
import sys
from pathlib import Path

from bamboo import UserError
from bamboo.hub.weights import read_safetensors
from bamboo.images.decoding import read_image
from bamboo.text.chunks import Chunk
from bamboo.datasets.tables import read_columns


def get_error(function, *args):
    try:
        function(*args)
    except UserError as error:
        return str(error)


directory = Path(sys.argv[1])
used_bytes = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
limit = used_bytes + 2**28
resource.setrlimit(resource.RLIMIT_AS, (limit, limit))

assert read_image(directory / "huge.png") is None
chunk = Chunk(directory / "line.csv", start=0, is_last=True, is_json=False)
messages = {
    "weights": get_error(read_safetensors, directory / "model.safetensors"),
    "table": get_error(read_columns, directory / "line.csv", ["text", "label"]),
    "corpus": get_error(list, chunk.read_lines()),
}
print(json.dumps(messages))
"""


def encode_png_chunk(chunk_type, data):
    checksum = zlib.crc32(chunk_type + data)
    return struct.pack(">I", len(data)) + chunk_type + data + struct.pack(">I", checksum)


def list_descendant_pids(pid):
    descendants = []
    for child_pid in list_child_pids(pid):
        descendants += [child_pid, *list_descendant_pids(child_pid)]
    return descendants


def is_running(pid):
    return Path(f"/proc/{pid}/fd/1").exists()  # a zombie has no file descriptors


def test_oversized_inputs_are_rejected_before_allocation(tmp_path):
    header = encode_png_chunk(b"IHDR", struct.pack(">2I5B", 50_000, 50_000, 8, 2, 0, 0, 0))
    pixel_data = encode_png_chunk(b"IDAT", zlib.compress(bytes(99)))
    Path("huge.png").write_bytes(b"\x89PNG\r\n\x1a\n" + header + pixel_data)
    Path("model.safetensors").write_bytes((2**40).to_bytes(8, "little"))  # the header's length
    with open("line.csv", "wb") as file:
        file.truncate(2**32)  # a sparse file, which uses no disk space

    process = run_python("-c", READ_UNDER_MEMORY_LIMIT, tmp_path)

    assert "huge.png" in process.stderr
    assert MAX_PIXEL_COUNT in find_integers(process.stderr)
    assert "Traceback" not in process.stderr
    messages = json.loads(process.stdout)
    assert "model.safetensors" in messages["weights"]
    for reader in ("table", "corpus"):
        assert "line.csv" in messages[reader]
        assert MAX_LINE_LENGTH in find_integers(messages[reader])


@pytest.mark.parametrize(
    ("script", "flags", "expected_values"),
    [
        pytest.param("train_vit.py", {"depth": 1024, "width": 16384}, {1024, 16384}, id="vit"),
        pytest.param(
            "train_vit.py", {"image_size": 2048, "patch": 1}, {1 + 2048**2}, id="vit-token-count"
        ),
        pytest.param(
            "pretrain_mae.py",
            {"decoder_depth": 1024, "decoder_width": 16384},
            {1024, 16384},
            id="mae-decoder",
        ),
        pytest.param("pretrain_bert.py", {"depth": 1024, "width": 16384}, {1024, 16384}, id="bert"),
        pytest.param(
            "finetune.py",
            {"init": "included:vit", "depth": 12, "width": 64, "image_size": 2044},
            {(2044 // 7) ** 2},
            id="finetune-token-count",
        ),
    ],
)
def test_model_larger_than_memory_is_rejected_before_allocation(script, flags, expected_values):
    with patch("os.sysconf", return_value=2**17):  # page size x page count = 16 GiB
        message = get_user_error(train, script, "run", **flags)

    assert expected_values <= set(find_integers(message))


def test_unwritable_cache_directory_is_rejected(corpus_path, monkeypatch):
    Path("regular-file").touch()
    monkeypatch.setenv("BAMBOO_CACHE", "regular-file/cache")

    message = get_user_error(train, "pretrain_bert.py", "run", data=corpus_path)

    assert "regular-file/cache" in message


def test_full_disk_during_tokenization_exits_without_traceback(corpus_path):
    flags = TINY_FLAGS | {"data": corpus_path, "vocabulary": 321, "out": "run"}

    job = Job("pretrain_bert.py", max_file_bytes=2000, **flags)

    assert job.wait_for_exit() == [1]
    output = job.read_output()
    assert os.strerror(errno.EFBIG) in output
    assert "Traceback" not in output


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="finds the workers in /proc")
@pytest.mark.parametrize("start_method", ["fork", "forkserver"])
@pytest.mark.parametrize("module", ["pretrain_bert", "train_vit"])
def test_workers_exit_when_parent_is_killed(tmp_path, monkeypatch, module, start_method):
    monkeypatch.setenv("BAMBOO_CACHE", str(tmp_path / "cache"))
    if module == "pretrain_bert":
        corpus_path = tmp_path / "corpus.txt"
        corpus_path.write_text(read_speeches(2**21) * 10, "utf-8")  # enough for tokenizer workers
        flags = {"data": corpus_path}
    else:
        flags = {"workers": 2, "steps": 10**6}
    code = (
        f"import multiprocessing, {module}\n"
        f"multiprocessing.set_start_method({start_method!r})\n"
        f"{module}.main()"
    )
    process = start_python("-c", code, **TINY_FLAGS | flags, out=tmp_path / "run")
    # Beside the two workers, forkserver starts the server and a resource tracker.
    expected_count = 2 if start_method == "fork" else 4
    while len(descendant_pids := list_descendant_pids(process.pid)) < expected_count:
        assert process.poll() is None, process.communicate()[0]
        time.sleep(0.05)

    process.send_signal(signal.SIGKILL)
    process.communicate(timeout=60)  # returns once every process has closed the inherited pipe

    assert not any(map(is_running, descendant_pids))
