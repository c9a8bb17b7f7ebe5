"""The identity of a run: its settings, the contents of its inputs, and its code.

The same identity resumes a run. Any other is a fresh run, with its own directory.
"""

import ast
import math
import time
from dataclasses import asdict, dataclass, fields
from importlib.machinery import PathFinder
from importlib.util import cache_from_source
from pathlib import Path
from typing import Any

from bamboo import UserError
from bamboo.datasets.hashing import hash_json
from bamboo.files import PACKAGE_DIRECTORY, SCRIPTS_DIRECTORY
from bamboo.train.flags import ExecutionSettings, Flags, format_flag

IMPORT_TIME = time.time()
# These are for plotting only, so an edit to them changes no result.
PLOTTING_MODULES = ("bamboo/plotting/", "bamboo/analysis/")


@dataclass(frozen=True)
class Identity:
    script: str  # its file name
    settings: dict[str, Any]
    inputs: dict[str, str]  # a fingerprint for each setting that is a path, so files may move
    code: dict[str, str]  # a hash for each source file

    def get_hash(self) -> str:
        return hash_json(asdict(self))

    def describe_setting_changes(self, previous: Identity) -> list[str]:
        """Return a phrase for each setting or input that differs from `previous`."""
        changes = []
        for name in find_changed_keys(previous.settings, self.settings):
            values = f"was {previous.settings[name]}, now {self.settings[name]}"
            changes.append(f"{format_flag(name)} {values}")
        for name in find_changed_keys(previous.inputs, self.inputs):
            changes.append(f"{format_flag(name)} has different contents")
        return changes

    def describe_code_changes(self, previous: Identity) -> list[str]:
        return [f"{name} has changed" for name in find_changed_keys(previous.code, self.code)]


def compute_identity(script_path: Path, settings: Flags, inputs: dict[str, str]) -> Identity:
    ignored_names = {setting.name for setting in fields(ExecutionSettings)}
    ignored_names |= {"epochs", *inputs}  # `steps` and the fingerprints stand for these
    settings = {name: value for name, value in settings.items() if name not in ignored_names}
    return Identity(script_path.name, settings, inputs, hash_code(script_path))


def find_changed_keys(previous: dict[str, Any], current: dict[str, Any]) -> list[str]:
    """A key that only one side has came with an edit, which the code's hashes already show."""
    changed_keys = []
    for key, value in current.items():
        previous_value = previous.get(key, value)
        if isinstance(value, float) and isinstance(previous_value, float):
            is_equal = math.isclose(value, previous_value)
        else:
            is_equal = value == previous_value
        if not is_equal:
            changed_keys.append(key)
    return changed_keys


def hash_code(script_path: Path) -> dict[str, str]:
    """Hash the script, and every file that it imports from beside it or from bamboo/."""
    hashes: dict[str, str] = {}
    pending = [(script_path.name, script_path)]
    while pending:
        name, path = pending.pop()
        if name in hashes:
            continue
        check_not_stale(name, path)
        source = path.read_text(encoding="utf-8")
        hashes[name] = hash_json(source)
        for imported_name in list_imported_files(source):
            imported_path = find_source_file(imported_name, script_path.parent)
            if imported_path and not imported_name.startswith(PLOTTING_MODULES):
                pending.append((imported_name, imported_path))
    return hashes


def check_not_stale(name: str, path: Path) -> None:
    """Raise if `path` was edited after Python read it: its hash would describe other code."""
    read_time = IMPORT_TIME
    bytecode_path = Path(cache_from_source(str(path)))  # reloading the module rewrites this
    if bytecode_path.exists():
        read_time = max(read_time, bytecode_path.stat().st_mtime)
    if read_time < path.stat().st_mtime < time.time():
        raise UserError(f"{name} has changed since Python imported it; restart Python")


def list_imported_files(source: str) -> list[str]:
    """Return the relative path of each imported name that may be a module."""
    module_names = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            module_names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            names = [f"{node.module}.{alias.name}" for alias in node.names]
            if names != ["analyze.watch"]:  # --watch is for plotting only, too
                module_names += [str(node.module), *names]
    return [name.replace(".", "/") + ".py" for name in module_names]


def find_source_file(relative_path: str, script_directory: Path) -> Path | None:
    if relative_path.startswith("bamboo/"):
        directories = [PACKAGE_DIRECTORY.parent]
    else:
        directories = [script_directory, SCRIPTS_DIRECTORY]
        spec = PathFinder.find_spec(relative_path.removesuffix(".py"))
        if spec and spec.origin and Path(spec.origin).parent == Path.cwd():  # the user's own copy
            directories = [Path.cwd()]
    for directory in directories:
        if (directory / relative_path).is_file():
            return directory / relative_path
    return None
