"""The hidden record, in each output directory, of the files that Bamboo wrote there.

A line has a digest and a file name, so a file that the user has edited or replaced is the user's.
Lines are only appended, each before its file appears. Several processes may therefore write to
one directory without a lock, and a killed process leaves none of its files unrecorded.
"""

import hashlib
import os
from collections import defaultdict
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from urllib.parse import quote, unquote

from bamboo.legacy_outputs import find_legacy_outputs

RECORD_NAME = ".bamboo-outputs"
PARTIAL = "partial"  # in place of a digest, for a temporary file
DIGEST_BYTES = 2**20  # all of a figure or a table, and the start of a checkpoint


def compute_digest(path: Path, suffix: str) -> str:
    """Hash the start of `path`. If `suffix` is that of a log, which grows, hash its first line."""
    with path.open("rb") as file:
        read = file.readline if suffix == ".jsonl" else file.read
        return hashlib.sha256(read(DIGEST_BYTES)).hexdigest()[:16]


def read_record(directory: Path) -> dict[str, set[str]]:
    """Return the digest of each version of each file that was written to `directory`."""
    digests_by_name = defaultdict(set)
    with suppress(OSError):
        for line in (directory / RECORD_NAME).read_text("ascii", errors="replace").split("\n"):
            digest, _, quoted_name = line.partition(" ")
            digests_by_name[unquote(quoted_name, errors="surrogateescape")].add(digest)
    return dict(digests_by_name)


def add_to_record(path: Path, digest: str) -> None:
    if digest in read_record(path.parent).get(path.name, ()):
        return
    with (path.parent / RECORD_NAME).open("ab", buffering=0) as file:
        # The leading newline ends a line that a full disk has cut short.
        file.write(f"\n{digest} {quote(os.fsencode(path.name))}".encode())
        os.fsync(file.fileno())


def find_outputs(directory: Path, names: Collection[str]) -> set[str]:
    """Return those of `names`, all the entries of `directory`, that are as Bamboo wrote them."""
    record = read_record(directory)
    outputs = find_legacy_outputs(directory, names) - record.keys()
    for name in record.keys() & names:
        if matches_record(directory / name, record[name]):
            outputs.add(name)
    return outputs


def is_output(path: Path) -> bool:
    """Return whether the file at `path` is as Bamboo wrote it."""
    digests = read_record(path.parent).get(path.name)
    if digests is None:
        return path.name in find_legacy_outputs(path.parent, os.listdir(path.parent))
    return matches_record(path, digests)


def matches_record(path: Path, digests: set[str]) -> bool:
    if PARTIAL in digests:
        return True
    with suppress(OSError):
        if path.is_file():
            digest = compute_digest(path, path.suffix)
            # Another process may have replaced the file since `digests` were read.
            return digest in digests or digest in read_record(path.parent).get(path.name, ())
    return False
