"""Measuring the throughput and the peak memory of subprocesses."""

import atexit
import json
import math
import os
import re
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from support.commands import ROOT, build_argv

POLL_INTERVAL = 0.05  # seconds


def start_subprocess(*args, **popen_options):
    """Start `python ARGS`, with the scripts and the `speed` package importable."""
    python_path = os.pathsep.join([str(ROOT), str(ROOT / "tests")])
    environment = os.environ | {"PYTHONPATH": python_path}
    return subprocess.Popen([sys.executable, *map(str, args)], env=environment, **popen_options)


def read_peak_memory_gib(pid):
    """Return the peak resident set size of process `pid` on Linux, and NaN elsewhere.

    `getrusage` would include the memory that the parent held when it forked.
    """
    status_path = Path(f"/proc/{pid}/status")
    if not status_path.exists():
        return math.nan
    match = re.search(r"VmHWM:\s*(\d+)", status_path.read_text())
    if match is None:  # the process has exited
        return math.nan
    return int(match[1]) / 2**20


def measure_peak_memory_gib(*args):
    """Run `python ARGS` to completion, and return its peak resident set size."""
    process = start_subprocess(*args, stdout=subprocess.DEVNULL)
    peak_gib = 0.0
    while process.poll() is None:
        peak_gib = max(peak_gib, read_peak_memory_gib(process.pid))  # ignores a NaN
        time.sleep(POLL_INTERVAL)
    if process.returncode != 0:
        raise subprocess.CalledProcessError(process.returncode, process.args)
    return peak_gib


class TrainingProcess:
    """A training subprocess that is measured through its log.jsonl, and suspended in between."""

    def __init__(self, name, args, flags, warmup_entry_count):
        self.name = name
        self.throughputs = []  # examples per second, one value for each measurement
        self.peak_memory_gib = None
        self.output_directory = tempfile.TemporaryDirectory()
        self.log_path = Path(self.output_directory.name, "log.jsonl")
        self.output_file = tempfile.TemporaryFile("w+")  # noqa: SIM115

        argv = build_argv(*args, **flags, out=self.output_directory.name)
        start_time = time.perf_counter()
        self.process = start_subprocess(*argv, stdout=self.output_file, stderr=self.output_file)
        atexit.register(self.process.kill)  # or an exception would leave it suspended forever
        self.run_for_entries(1)
        self.startup_seconds = time.perf_counter() - start_time
        self.run_for_entries(warmup_entry_count - 1)

    @property
    def median_throughput(self):
        return statistics.median(self.throughputs)

    def read_log_lines(self):
        if not self.log_path.exists():
            return []
        return self.log_path.read_text().split("\n")[:-1]  # without an incomplete last line

    def run_for_entries(self, entry_count):
        """Resume the process until it logs `entry_count` more entries, and return them."""
        start = len(self.read_log_lines())
        end = start + entry_count
        self.process.send_signal(signal.SIGCONT)
        while len(self.read_log_lines()) < end:
            if self.process.poll() is not None:
                self.output_file.seek(0)
                sys.exit(f"{self.name} exited before log entry {end}:\n{self.output_file.read()}")
            time.sleep(POLL_INTERVAL)
        self.process.send_signal(signal.SIGSTOP)
        return [json.loads(line) for line in self.read_log_lines()[start:end]]

    def measure_throughput(self, entry_count):
        """Append the throughput over `entry_count` log entries to `throughputs`."""
        # The first entry is discarded, as it includes the time that the process was suspended.
        entries = self.run_for_entries(1 + entry_count)[1:]
        entry_throughputs = [entry["examples_per_second"] for entry in entries]
        self.throughputs.append(statistics.harmonic_mean(entry_throughputs))
        self.peak_memory_gib = entries[-1].get("gpu_gib")

    def stop(self):
        if self.peak_memory_gib is None:
            self.peak_memory_gib = read_peak_memory_gib(self.process.pid)
        self.process.kill()
        self.process.wait()
        self.output_file.close()
        self.output_directory.cleanup()
