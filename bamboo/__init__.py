"""The support code of the scripts: data loading, devices, checkpoints and plots.

From Python, start with `bamboo.load(MODEL)` and the measures in `bamboo.analyze`.
"""

from typing import Any

lazy from bamboo.imports import import_with_scripts


class UserError(Exception):
    """An error that the user can fix. On the command line it is one line, with no traceback."""


def __getattr__(name: str) -> Any:
    """`load` and `analyze` need torch, which takes seconds to import, so they load on first use."""
    if name == "load":
        return import_with_scripts("bamboo.inference").Model
    if name == "analyze":
        return import_with_scripts("analyze")
    raise AttributeError(f"module 'bamboo' has no attribute {name!r}")
