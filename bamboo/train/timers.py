"""The clocks of a run: how fast it trains, and when its next checkpoint is due."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

MIN_SAVE_INTERVAL_SECONDS = 30
MAX_SAVE_INTERVAL_SECONDS = 540


class ThroughputTimer:
    def __init__(self, step: int, total_seconds: float) -> None:
        self.total_seconds = total_seconds  # of training, over all resumes
        self.last_step = step
        self.last_time = time.perf_counter()

    def measure_steps_per_second(self, step: int) -> float:
        """Return the rate since the previous call."""
        now = time.perf_counter()
        elapsed = now - self.last_time
        steps_per_second = (step - self.last_step) / elapsed
        self.total_seconds += elapsed
        self.last_step = step
        self.last_time = now
        return steps_per_second


class SaveTimer:
    """Spaces checkpoints so that saving takes about 2% of the time."""

    def __init__(self, parameter_count: int) -> None:
        self.save_seconds = parameter_count / 1e7  # an estimate, until a save has been timed
        self.last_save_time = time.perf_counter()

    def is_due(self) -> bool:
        interval = max(MIN_SAVE_INTERVAL_SECONDS, 50 * self.save_seconds)
        interval = min(interval, MAX_SAVE_INTERVAL_SECONDS)
        return time.perf_counter() - self.last_save_time > interval

    @contextmanager
    def time_save(self) -> Iterator[None]:
        start_time = time.perf_counter()
        yield
        self.last_save_time = time.perf_counter()
        self.save_seconds = self.last_save_time - start_time
