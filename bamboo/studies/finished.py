"""Remembering the commands that have succeeded, so that a study does not start them again.

A command stays finished while the code, the paths that it names and the files that it wrote keep
their sizes and dates. After any change it is started, and the script decides what is left to do.
"""

import json
import re
from contextlib import suppress
from itertools import pairwise
from pathlib import Path

from bamboo import UserError
from bamboo.datasets.hashing import hash_json
from bamboo.files import (
    PACKAGE_DIRECTORY,
    SCRIPTS_DIRECTORY,
    get_cache_directory,
    make_output_directory,
    walk_files,
    write_text_atomic,
)

# Finds a path that a student has made the default of a flag, in a script's source
EDITED_INPUT = r'\b(?:data|text|vocabulary): .*flag\("([^"]+)"'


class Notes:
    """Names the note of each command. It looks at an input once, when a command first has it."""

    def __init__(self) -> None:
        self.stamps: dict[str, str] = {}
        self.code = stamp(
            [PACKAGE_DIRECTORY, *SCRIPTS_DIRECTORY.glob("*.py"), SCRIPTS_DIRECTORY / "examples"]
        )

    def note_for(self, words: list[str]) -> Path:
        """The file that stands for this command, on this code and these inputs."""
        named = [word.rpartition("=")[2] for word in words] + words
        files = (re.sub(r"^examples\.(\w+)$", r"examples/\1.py", word) for word in words)
        script = SCRIPTS_DIRECTORY / next(file for file in files if file.endswith(".py"))
        named += re.findall(EDITED_INPUT, script.read_text("utf-8"))
        outs = {after for word, after in pairwise(words) if word == "--out"}
        inputs = sorted(set(named) - outs - {""})
        self.stamps |= {name: stamp([Path(name)]) for name in inputs if name not in self.stamps}
        key = [str(Path.cwd()), words, self.code, [self.stamps[name] for name in inputs]]
        return get_cache_directory() / "studies" / f"{hash_json(key, length=64)}.json"


def recall(note: Path) -> list[Path]:
    """What the command wrote, if all of that is still as it was."""
    with suppress(OSError, ValueError):
        names, then = json.loads(note.read_bytes())
        if stamp(written := list(map(Path, names))) == then:
            return written
    return []


def remember(note: Path, written: list[Path]) -> None:
    with suppress(UserError):  # without a cache, a study is only slower to run again
        make_output_directory(note.parent)
        write_text_atomic(note, json.dumps([list(map(str, written)), stamp(written)]))


def stamp(paths: list[Path]) -> str:
    """Of the name, size and dates of every file at or under these paths."""
    found = []
    for path in paths:
        with suppress(OSError):  # most words of a command are no path
            inside = (
                {*(x.name for x in path.iterdir()), *walk_files(path)} if path.is_dir() else {""}
            )
            for file in (path / name for name in sorted(inside - {".lock"})):
                if file.is_file() and (status := file.stat()):
                    found.append((str(file), status.st_size, status.st_mtime, status.st_ctime))
    return hash_json(found, length=64)
