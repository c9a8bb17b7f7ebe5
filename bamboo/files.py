"""Listing, reading and locking files, and atomic writes that survive a kill or a full disk."""

import lzma
import os
import re
import sqlite3
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import IO, Any, BinaryIO

from bamboo import UserError
from bamboo.output_record import find_outputs
from bamboo.terminal import warn_once

PACKAGE_DIRECTORY = Path(__file__).resolve().parent
# An installed package contains the scripts; in a clone they are next to the package.
if (PACKAGE_DIRECTORY / "scripts").is_dir():
    SCRIPTS_DIRECTORY = PACKAGE_DIRECTORY / "scripts"
else:
    SCRIPTS_DIRECTORY = PACKAGE_DIRECTORY.parent

SYSTEM_NAMES = ("__MACOSX", "@eaDir", "$RECYCLE.BIN", "System Volume Information", "__pycache__")
DEFAULT_LOCK_TIMEOUT = 24 * 60 * 60  # seconds


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name in SYSTEM_NAMES


def list_directory(directory: Path) -> list[os.DirEntry[str]]:
    """Return the entries of `directory`, except hidden files, system files and Bamboo's outputs."""
    with os.scandir(directory) as iterator:
        entries = list(iterator)
    outputs = find_outputs(directory, [entry.name for entry in entries])
    return [entry for entry in entries if not is_hidden(entry.name) and entry.name not in outputs]


def walk_files(directory: Path, ancestors: frozenset[Path] = frozenset()) -> Iterator[str]:
    """Yield the relative POSIX path of each file under `directory` that `list_directory` lists."""
    real_path = directory.resolve()
    if real_path in ancestors:  # a symlink cycle
        return
    for entry in list_directory(directory):
        if entry.is_dir():
            for relative_path in walk_files(Path(entry), ancestors | {real_path}):
                yield f"{entry.name}/{relative_path}"
        else:
            yield entry.name


def get_natural_sort_key(name: str) -> tuple[list[str], str]:
    """Return a sort key that orders "2" before "10"."""
    parts = []
    for part in re.split(r"(\d+)", name):
        if part.isdigit():
            part = part.zfill(20)
        parts.append(part)
    return parts, name


def get_cache_directory() -> Path:
    """Return $BAMBOO_CACHE, else $XDG_CACHE_HOME/bamboo, else ~/.cache/bamboo."""
    override = os.getenv("BAMBOO_CACHE")
    if override:
        return Path(override)
    cache_home = os.getenv("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(cache_home, "bamboo")


@contextmanager
def lock_directory(directory: Path, timeout: float = DEFAULT_LOCK_TIMEOUT) -> Iterator[None]:
    """Lock `directory`, which is in the cache, and delete the files of killed writers from it."""
    with hold_lock(directory, timeout):
        for stale_file in directory.glob("*.[0-9]*.partial"):
            stale_file.unlink()
        yield


@contextmanager
def hold_lock(directory: Path, timeout: float) -> Iterator[None]:
    """Create `directory` and hold its exclusive lock, waiting up to `timeout` seconds for it.

    The lock is an SQLite transaction, which is portable and is released if the process is killed.
    """
    make_output_directory(directory)
    with ExitStack() as stack:
        try:
            connection = sqlite3.connect(directory / ".lock", timeout=timeout)
            stack.enter_context(closing(connection))
            connection.executescript("PRAGMA journal_mode = OFF; BEGIN EXCLUSIVE")
        except sqlite3.Error as error:
            if error.sqlite_errorcode == sqlite3.SQLITE_BUSY:
                message = f"another run is writing to {directory}; stop it, or wait for it to end"
                raise UserError(message) from error
            warn_once(f"warning: {directory} cannot be locked; do not start a second run in it")
        yield


@contextmanager
def open_for_reading(path: Path, mode: str = "rb", **options: str) -> Iterator[IO[Any]]:
    """Open `path`, decompressing it if its suffix is .xz. A read error becomes a UserError."""
    open_file: Callable[..., IO[Any]] = open
    if path.suffix == ".xz":
        open_file = lzma.open
    try:
        with open_file(path, mode, **options) as file:
            yield file
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from error
    except (lzma.LZMAError, EOFError) as error:
        raise UserError(f"cannot read {path}: {error}") from error


@contextmanager
def translate_write_errors(path: Path) -> Iterator[None]:
    """Turn a failure to write `path` into a UserError."""
    try:
        yield
    except OSError as error:
        raise UserError(f"cannot write to {path}: {error.strerror}") from error
    except RuntimeError as error:  # torch.save wraps the OSError of a full disk
        cause = error.__context__ or error
        reason = getattr(cause, "strerror", cause)
        raise UserError(f"cannot write to {path}: {reason}") from error


def make_output_directory(directory: Path) -> None:
    """Create `directory` and check that it is writable, so that a run fails before its work."""
    with translate_write_errors(directory):
        directory.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=directory).close()


def get_partial_path(path: Path) -> Path:
    """Return the temporary file in which this process writes `path`."""
    return path.with_name(f"{path.name}.{os.getpid()}.partial")


@contextmanager
def open_atomic(path: Path) -> Iterator[BinaryIO]:
    """Yield a temporary file that replaces `path` only once it is completely written.

    This is for the cache. A file in an output directory is written by `outputs.open_output`.
    """
    temporary_path = get_partial_path(path)
    with translate_write_errors(path):
        try:
            with temporary_path.open("wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            temporary_path.replace(path)
        finally:
            temporary_path.unlink(missing_ok=True)


def write_text_atomic(path: Path, text: str) -> None:
    with open_atomic(path) as file:
        file.write(text.encode(errors="backslashreplace"))
