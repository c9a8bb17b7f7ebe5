"""Claiming, writing and deleting output files. A file that Bamboo did not write is left alone."""

import os
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from bamboo import UserError
from bamboo.files import (
    get_partial_path,
    make_output_directory,
    open_atomic,
    translate_write_errors,
)
from bamboo.output_record import (
    PARTIAL,
    add_to_record,
    compute_digest,
    find_outputs,
    is_output,
    read_record,
)


def claim_outputs(directory: Path, names: Iterable[str]) -> None:
    """Create `directory`, and raise unless each of `names` may be written there.

    A command calls this before its work, with all the names that it may write.
    """
    make_output_directory(directory)
    for name in names:
        check_replaceable(directory / name)


def check_replaceable(path: Path) -> None:
    with translate_write_errors(path):
        if os.path.lexists(path) and not is_output(path):
            raise UserError(
                f"{path} would be overwritten, but Bamboo did not write it or it has been edited; "
                "move it, or choose another --out"
            )


@contextmanager
def open_output(path: Path) -> Iterator[BinaryIO]:
    """Yield a file that atomically replaces `path`, and record it as Bamboo's."""
    check_replaceable(path)
    partial_path = get_partial_path(path)
    with translate_write_errors(path):
        add_to_record(partial_path, PARTIAL)
    with open_atomic(path) as file:
        yield file
        file.flush()
        add_to_record(path, compute_digest(partial_path, path.suffix))


def write_output_text(path: Path, text: str) -> None:
    with open_output(path) as file:
        file.write(text.encode(errors="backslashreplace"))


def record_output(path: Path) -> None:
    """Record the existing file at `path`, which the caller knows to be Bamboo's."""
    with translate_write_errors(path):
        add_to_record(path, compute_digest(path, path.suffix))


def list_outputs(directory: Path) -> list[str]:
    """Return the sorted names of the files in `directory` that are as Bamboo wrote them."""
    return sorted(find_outputs(directory, os.listdir(directory)))


def delete_outputs(directory: Path, names: Collection[str]) -> None:
    """Delete those of `names` that Bamboo wrote to `directory`."""
    with translate_write_errors(directory):
        for name in list_outputs(directory):
            if name in names:
                (directory / name).unlink(missing_ok=True)


def delete_partial_outputs(directory: Path, names: Collection[str]) -> None:
    """Delete the temporary files of killed writers of `names`. No other writer may be running."""
    partial_names = []
    for name, digests in read_record(directory).items():
        if PARTIAL in digests and name.rsplit(".", maxsplit=2)[0] in names:
            partial_names.append(name)
    delete_outputs(directory, partial_names)
