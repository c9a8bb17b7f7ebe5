"""Recognizing by their contents the outputs that no record lists.

Earlier versions kept no record, and `cp DIR/* ...` does not copy one. A name only selects a file
to inspect. New kinds of output need nothing here.
"""

import json
import re
import struct
import zipfile
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Any

HEAD_BYTES = 2**20
SVG_START = (
    b'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 1600 900"'
    b' font-family="Helvetica, Arial, sans-serif" fill="#222222">'
)
PNG_START = b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR" + struct.pack(">II", 1600, 900)
CSV_START = re.compile(
    rb"(model,layer,measure,value|step,layer,value|photo,row,column,object"
    rb"|scene,objects,overlap,box_overlap|model,task,seed,score|block,lr,val_loss"
    rb"|arm,depth,width,(seed|step),[\w,]+)\n"
)
LOG_START = re.compile(rb'\{"step": \d+, .*"seconds": .*"examples_per_second": ')
REPORT_START = re.compile(rb"# .*\n\n    python -m bamboo (study|map|blocks|table4)\b")
REPORT_NAMES = {"report.md", "blocks.md", "table4.md"}
EXPORT_NAMES = {
    "config.json",
    "model.safetensors",
    "training.pt",
    "preprocessor_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "vocab.txt",
}


def find_legacy_outputs(directory: Path, names: Collection[str]) -> set[str]:
    """Return those of `names`, all the entries of `directory`, that have Bamboo's contents."""
    names = set(names)
    outputs = find_run_files(directory, names) | find_figures_and_reports(directory, names)
    if "config.json" in names:
        config = read_json_object(directory / "config.json")
        if config.get("written_by") == "bamboo":
            outputs |= EXPORT_NAMES & names
    return outputs


def find_run_files(directory: Path, names: set[str]) -> set[str]:
    outputs = set()
    if "checkpoint.pt" in names and is_run_checkpoint(directory / "checkpoint.pt"):
        outputs.add("checkpoint.pt")
    if "result.json" in names:
        identity = read_json_object(directory / "result.json").get("identity")
        if isinstance(identity, dict) and {"script", "settings", "code"} <= identity.keys():
            outputs.add("result.json")
    if "result.json" in outputs:  # the first release wrote these at other sizes, with no SVG
        for name in {"loss.png", "reconstruction.png"} & names:
            if (read_head(directory / name) or b"").startswith(b"\x89PNG"):
                outputs.add(name)
    # A run that stopped before its first checkpoint has left only its lock file and its log.
    if "log.jsonl" in names and (outputs or ".lock" in names):
        head = read_head(directory / "log.jsonl")
        if head is not None and (head == b"" or LOG_START.match(head)):
            outputs.add("log.jsonl")
    return outputs


def find_figures_and_reports(directory: Path, names: set[str]) -> set[str]:
    outputs = set()
    companions = set()  # the PNG and CSV files that were written with them
    for name in names:
        if name.endswith(".svg") and read_head(directory / name, len(SVG_START)) == SVG_START:
            outputs.add(name)
            stem = name.removesuffix(".svg")
            companions |= {f"{stem}.png", f"{stem}.csv"}
    for name in REPORT_NAMES & names:
        if REPORT_START.match(read_head(directory / name) or b""):
            outputs.add(name)
            companions |= {"reconstruction.png", "results.csv", "tuning.csv", "table4.csv"}

    for name in companions & names:
        head = read_head(directory / name) or b""
        if head.startswith(PNG_START) or CSV_START.match(head):
            outputs.add(name)
    return outputs


def is_run_checkpoint(path: Path) -> bool:
    """Return whether the pickle in the torch file at `path` has the keys of a run's identity."""
    if not read_head(path, size=1):
        return False
    try:
        with zipfile.ZipFile(path) as archive:
            (name,) = [name for name in archive.namelist() if name.endswith("/data.pkl")]
            pickle_bytes = archive.read(name)
    except Exception:  # a corrupt archive can fail in any part of the reader
        return False
    return all(key in pickle_bytes for key in (b"format", b"identity", b"script", b"settings"))


def read_head(path: Path, size: int = HEAD_BYTES) -> bytes | None:
    """Return the first `size` bytes of `path`, or None if it is not a readable regular file."""
    with suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                return file.read(size)
    return None


def read_json_object(path: Path) -> dict[str, Any]:
    """Return the JSON object at `path`, or {} if the file holds anything else."""
    with suppress(ValueError, RecursionError):
        value = json.loads(read_head(path) or b"")
        if isinstance(value, dict):
            return value
    return {}
