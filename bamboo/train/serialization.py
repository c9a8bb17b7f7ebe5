"""Reading and writing torch files that hold only tensors and plain values."""

import argparse
import zipfile
from pathlib import Path
from typing import Any

import torch

from bamboo import UserError
from bamboo.outputs import open_output

DOS_DIRECTORY_ATTRIBUTE = 0x10


def write_torch_file(contents: dict[str, Any], path: Path) -> None:
    """Write `contents` atomically, with every tensor on the CPU."""
    with open_output(path) as file:
        torch.save(move_to_cpu(contents), file)


def move_to_cpu(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: move_to_cpu(item) for key, item in value.items()}
    if isinstance(value, torch.Tensor):
        return value.cpu()
    return value


def read_torch_file(path: Path) -> dict[str, Any]:
    """Read the file without running any code from it."""
    # Published weights often have their command-line flags beside them, as plain attributes.
    allowed_classes: list[Any] = [argparse.Namespace, type(Path())]
    try:
        verify_checksums(path)
        with torch.serialization.safe_globals(allowed_classes):
            return dict(torch.load(path, map_location="cpu", weights_only=True))
    except Exception as error:  # a corrupt file can fail in any part of torch's reader
        causes = "is corrupt, is not a checkpoint, or holds more than tensors and plain values"
        raise UserError(f"{path} {causes}") from error


def verify_checksums(path: Path) -> None:
    """torch writes a zip archive, but does not check its CRCs when it reads one."""
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            if archive.testzip() is not None:
                raise zipfile.BadZipFile
            # No CRC covers the attributes, and torch leaves a directory's tensor uninitialized.
            for entry in archive.infolist():
                if entry.file_size > 0 and entry.external_attr & DOS_DIRECTORY_ATTRIBUTE:
                    raise zipfile.BadZipFile
