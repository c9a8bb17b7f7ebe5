"""The output directory of a run: its name, its files, and whether it belongs to this run."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path

from bamboo import UserError
from bamboo.files import hold_lock
from bamboo.outputs import claim_outputs, delete_partial_outputs, list_outputs, write_output_text
from bamboo.train.identity import Identity


class RunDirectory:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.checkpoint_path = path / "checkpoint.pt"
        self.log_path = path / "log.jsonl"
        self.result_path = path / "result.json"

    @contextmanager
    def claim(self, figure_files: Sequence[str]) -> Iterator[None]:
        """Lock the directory. Raise if the run's files or `figure_files` would replace a user's.

        The checkpoint is not checked here, but by its identity.
        """
        names = [self.log_path.name, self.result_path.name, *figure_files]
        claim_outputs(self.path, names)
        with hold_lock(self.path, timeout=1):
            delete_partial_outputs(self.path, [self.checkpoint_path.name, *names])
            yield

    def read_result_identity(self) -> Identity | None:
        """Return the identity in result.json, which is all that an evaluation leaves."""
        if not self.result_path.exists():
            return None
        try:
            return Identity(**json.loads(self.result_path.read_bytes())["identity"])
        except (OSError, ValueError, KeyError, TypeError) as error:
            message = f"{self.result_path} was not written by Bamboo; choose another --out"
            raise UserError(message) from error

    def check_same_run(self, previous: Identity, current: Identity, allow_edits: bool) -> None:
        """Raise unless the `previous` run in this directory is the `current` one."""
        if previous.script != current.script:
            raise UserError(f"{self.path} holds a run of {previous.script}. Choose another --out.")
        changes = current.describe_setting_changes(previous)
        advice = "Choose another --out"
        if not changes:
            advice += ", or continue with --resume"
        if not allow_edits:
            changes += current.describe_code_changes(previous)
        if changes:
            raise UserError(f"{self.path} holds another run: {'; '.join(changes)}. {advice}.")

    def write_result(self, metrics: dict[str, float], identity: Identity) -> None:
        result = metrics | {"identity": asdict(identity)}
        write_output_text(self.result_path, json.dumps(result, indent=2) + "\n")

    def list_file_names(self) -> list[str]:
        return list_outputs(self.path)
