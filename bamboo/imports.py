"""Making the top-level scripts importable, which they are not once Bamboo is installed.

Our modules say `import model`. In a user's project that name may be their edited copy of our
model.py, which we then use, or an unrelated file, which we must leave alone.
"""

import runpy
import sys
from importlib import import_module
from importlib.machinery import PathFinder
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType

from bamboo.files import SCRIPTS_DIRECTORY


def is_bamboo_model(path: Path) -> bool:
    """Return whether `path` is our model.py, or a copy of it."""
    if not path.is_file():
        return False
    source = path.read_bytes()
    return b"\nBLOCKS" in source and b"\ndef attend(" in source


def has_bamboo_model() -> bool:
    """Return whether `import model` would find such a file."""
    spec = PathFinder.find_spec("model")
    return spec is not None and spec.origin is not None and is_bamboo_model(Path(spec.origin))


def import_with_scripts(name: str) -> ModuleType:
    """Import the module `name`, which may import our scripts, from a user's program."""
    if not has_bamboo_model():
        return import_privately(name)
    sys.path.append(str(SCRIPTS_DIRECTORY))  # for the scripts that the user has not copied
    try:
        return import_module(name)
    finally:
        sys.path.pop()


def import_privately(name: str) -> ModuleType:
    """Import `name` with our model.py in place of any module of the user's with that name."""
    user_model = sys.modules.get("model")
    sys.modules["model"] = load_script("model")
    try:
        import_module("bamboo.blocks.registry")  # a lazy import would get the user's `model`
        return import_module(name) if name.startswith("bamboo.") else load_script(name)
    finally:
        del sys.modules["model"]
        if user_model is not None:
            sys.modules["model"] = user_model


def load_script(name: str) -> ModuleType:
    """Import our script `name` under the name that it has in the wheel, where pickle finds it."""
    module_name = f"bamboo.scripts.{name}"
    if module_name not in sys.modules:
        spec = spec_from_file_location(module_name, SCRIPTS_DIRECTORY / f"{name}.py")
        assert spec is not None and spec.loader is not None
        sys.modules[module_name] = module_from_spec(spec)
        spec.loader.exec_module(sys.modules[module_name])
    return sys.modules[module_name]


def run_script(path: Path, project_directory: Path | None) -> None:
    """Run `path` as `python path` would. Scripts in `project_directory` replace our own."""
    sys.path.insert(0, str(SCRIPTS_DIRECTORY))
    if project_directory is not None:
        sys.path.insert(0, str(project_directory))
    runpy.run_path(str(path), run_name="__main__")
