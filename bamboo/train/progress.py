"""Showing a run's progress: a line after 5 s, then a bar on a terminal or ever fewer lines."""

import math
import sys
import time

from tqdm import tqdm

from bamboo.train.distributed import RANK, print_rank0
from bamboo.train.metric_log import MetricLog

FIRST_REPORT_SECONDS = 5.0
MAX_REPORT_INTERVAL_SECONDS = 600


class ProgressReporter:
    def __init__(self, first_step: int, total_steps: int) -> None:
        self.first_step = first_step
        self.total_steps = total_steps
        self.start_time = time.perf_counter()
        self.next_report_seconds = FIRST_REPORT_SECONDS
        # With disable=None, tqdm draws only on a terminal.
        self.bar = tqdm(total=total_steps, initial=first_step, delay=1, disable=RANK > 0 or None)

    def update(self, step: int, log: MetricLog) -> None:
        elapsed = time.perf_counter() - self.start_time
        seconds_per_step = elapsed / (step - self.first_step)
        is_report_due = elapsed >= self.next_report_seconds

        # Reading a pending value stalls a GPU, so do that only if the log is too far behind.
        is_log_stale = seconds_per_step > 1 or (is_report_due and not log.entries)
        latest = log.get_latest(include_pending=is_log_stale)
        names = [name for name in ("loss", "mfu") if name in latest]
        metrics = "  ".join(f"{name} {latest[name]:.4f}" for name in names)
        if metrics:
            self.bar.set_postfix_str(metrics, refresh=False)
        self.bar.update()

        if is_report_due:
            self.print_report(step, metrics, seconds_per_step)
            self.next_report_seconds = elapsed + min(2 * elapsed, MAX_REPORT_INTERVAL_SECONDS)
            if sys.stderr.isatty():
                self.next_report_seconds = math.inf

    def print_report(self, step: int, metrics: str, seconds_per_step: float) -> None:
        remaining = tqdm.format_interval(seconds_per_step * (self.total_steps - step))
        total = tqdm.format_interval(seconds_per_step * self.total_steps)
        with tqdm.external_write_mode():
            print_rank0(f"step {step} of {self.total_steps}  {metrics}  ETA {remaining} of {total}")

    def close(self) -> None:
        self.bar.close()
