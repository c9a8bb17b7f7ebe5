"""A model's files: in a local directory, or downloaded once from the Hugging Face Hub."""

import glob
import json
import re
from pathlib import Path
from typing import Any

from tqdm import tqdm

from bamboo import UserError
from bamboo.hub.extra import import_extra

HUB_NAME = re.compile(r"([A-Za-z0-9][\w.-]*/)?[A-Za-z0-9][\w.-]*", re.ASCII)
METADATA_TIMEOUT = 30  # seconds


class ModelDirectory:
    def __init__(self, name: str) -> None:
        self.name = name
        self.path = Path(name)

    def has_file(self, file_name: str) -> bool:
        return (self.path / file_name).is_file()

    def find_file(self, *file_names: str) -> Path | None:
        """Return the first of `file_names` that the model has."""
        for file_name in file_names:
            if self.has_file(file_name):
                return self.path / file_name
        return None

    def require_file(self, *file_names: str) -> Path:
        path = self.find_file(*file_names)
        if path is None:
            raise UserError(f"{self.name} has no {' or '.join(file_names)}")
        return path

    def read_settings(self, file_name: str) -> dict[str, Any]:
        """Return the contents of a JSON file, or an empty dict if the model lacks it."""
        path = self.find_file(file_name)
        if path is None:
            return {}
        return read_json(path)


class HubDirectory(ModelDirectory):
    """A model's snapshot in the Hugging Face cache. Each file is downloaded when it is requested.

    A cached model stays at its commit, so that it needs no network and a run from it can resume.
    """

    def __init__(self, name: str) -> None:
        self.name = name
        self.hub = import_extra("huggingface_hub", f"{name} is not a local path, and a download")
        self.token: bool | None = None  # None is the user's token, and False is anonymous
        config_path = self.hub.try_to_load_from_cache(name, "config.json")
        if isinstance(config_path, str):
            self.path = Path(config_path).parent
        else:
            self.path = self.download_file("config.json", revision="main")

    def has_file(self, file_name: str) -> bool:
        if not super().has_file(file_name):
            self.download_file(file_name, revision=self.path.name)
        return super().has_file(file_name)

    def download_file(self, file_name: str, revision: str) -> Path:
        """Download `file_name` if the model has it, and return the snapshot's directory."""
        try:
            snapshot = self.hub.snapshot_download(
                self.name,
                revision=revision,
                allow_patterns=["config.json", glob.escape(file_name)],  # no match would warn
                token=self.token,
                etag_timeout=METADATA_TIMEOUT,
                tqdm_class=DownloadProgress,
            )
        except Exception as error:  # the library also passes on those of its HTTP clients
            status = getattr(getattr(error, "response", None), "status_code", None)
            if status == 401 and self.token is None:  # an expired token fails on public models too
                self.token = False
                return self.download_file(file_name, revision)
            cause = f"{type(error).__name__}: {str(error).strip().partition('\n')[0]}"
            raise UserError(
                f"{self.name} is not a local path, and its {file_name} cannot be downloaded from "
                f"{self.hub.constants.ENDPOINT} ({cause}). Check the name, the network and "
                "HF_HUB_OFFLINE; a private or gated model needs a valid HF_TOKEN"
            ) from error
        return Path(snapshot)


class DownloadProgress(tqdm):
    """A progress bar that appears only on a terminal, and only for a slow download."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        kwargs.update(disable=None, delay=1, leave=False)
        super().__init__(*args, **kwargs)


def read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError, RecursionError) as error:
        raise UserError(f"{path} is corrupt: {error}") from error
