"""The metrics of a run, averaged between the lines of log.jsonl."""

import json
import math
from pathlib import Path
from statistics import fmean

from torch import Tensor

from bamboo import UserError
from bamboo.files import translate_write_errors
from bamboo.outputs import write_output_text
from bamboo.train.distributed import RANK

Entry = dict[str, float]  # one line of the log
Pending = dict[str, list[tuple[int, float]]]  # each metric's (step, value) since the last line


class MetricLog:
    def __init__(self, path: Path, entries: list[Entry], pending: Pending) -> None:
        """Start from `entries`. Lines that a stopped run wrote after its checkpoint are dropped."""
        self.path = path
        self.entries = entries
        self.pending: dict[str, list[tuple[int, float | Tensor]]] = {
            name: list(values) for name, values in pending.items()
        }
        if RANK == 0:
            write_output_text(path, "".join(format_entry(entry) for entry in entries))

    def add(self, step: int, name: str, value: float | Tensor) -> None:
        if isinstance(value, Tensor):  # it is read later, as reading it now would stall a GPU
            if value.numel() != 1:
                raise UserError(f"run.log takes scalars, but {name} has shape {list(value.shape)}")
            value = value.detach().reshape(())
        self.pending.setdefault(name, []).append((step, value))

    def read_pending(self) -> Pending:
        pending = {}
        for name, values in self.pending.items():
            pending[name] = [(step, float(value)) for step, value in values]
        return pending

    def find_nonfinite_step(self, name: str) -> int | None:
        """Return the first pending step at which metric `name` is NaN or infinite."""
        for step, value in self.pending.get(name, []):
            if not math.isfinite(value):
                return step
        return None

    def pop_means(self) -> Entry:
        """Return each pending metric's mean, and clear them."""
        means = {}
        for name, values in self.read_pending().items():
            means[name] = fmean(value for _, value in values)
        self.pending = {}
        return means

    def append_entry(self, entry: Entry) -> None:
        self.entries.append(entry)
        if RANK != 0:
            return
        if len(self.entries) == 1:  # the output record identifies a log by its first line
            write_output_text(self.path, format_entry(entry))
        else:
            with translate_write_errors(self.path), self.path.open("a") as file:
                file.write(format_entry(entry))

    def get_latest(self, include_pending: bool) -> Entry:
        latest = dict(self.entries[-1]) if self.entries else {}
        if include_pending:
            for name, values in self.pending.items():
                _, last_value = values[-1]
                latest[name] = float(last_value)
        return latest


def format_entry(entry: Entry) -> str:
    return json.dumps(entry) + "\n"
