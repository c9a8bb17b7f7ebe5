"""Content hashes. Checkpoints store them and splits depend on them, so they must not change."""

import hashlib
import json

import numpy as np


def hash_bytes(contents: bytes | memoryview | np.ndarray) -> int:
    """Return the first 63 bits of the SHA-256 of `contents`, which fit a non-negative int64."""
    digest = hashlib.sha256(contents).digest()
    return int.from_bytes(digest[:8], "big") >> 1


def compute_fingerprint(*parts: object) -> str:
    """Return 16 hex digits that identify `parts`: arrays by their bytes, others by their repr."""
    part_hashes = []
    for part in parts:
        if isinstance(part, np.ndarray):
            part_hashes.append(hash_bytes(part))
        else:
            part_hashes.append(hash_bytes(ascii(part).encode()))
    combined_hash = hash_bytes(ascii(part_hashes).encode())
    return f"{combined_hash:016x}"


def hash_json(value: object, length: int = 8) -> str:
    """Return the first `length` hex digits of the SHA-256 of `value` as JSON with sorted keys."""
    text = json.dumps(value, sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:length]
