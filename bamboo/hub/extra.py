"""The one import of the optional packages: huggingface_hub, safetensors and tokenizers."""

from importlib import import_module
from typing import Any

from bamboo import UserError


def import_extra(module_name: str, purpose: str) -> Any:
    """Return a module of the `hub` extra. If it is missing, the error names `purpose`."""
    try:
        return import_module(module_name)
    except ImportError as error:
        raise UserError(
            f"{purpose} needs {module_name.split('.')[0]}; "
            'run `pip install ".[hub]"` in a clone of Bamboo'
        ) from error
