"""Jobs that start quickly: each rank is forked from a server that has already imported torch."""

import multiprocessing
import os
import runpy
import signal
import socket
import sys
import time
from pathlib import Path

import torch

# Each rank imports this module, and must not import bamboo before $RANK is set.
lazy from support.commands import ROOT, build_argv

FORKSERVER = multiprocessing.get_context("forkserver")
FORKSERVER.set_forkserver_preload(["torch", "torch._dynamo", "torch.distributed", "PIL.Image"])
JOB_TIMEOUT = 120  # seconds


def find_free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def run_rank(argv, environment, output_path, max_file_bytes):
    """Run the script `argv[0]` in a process group of its own, with its output in `output_path`."""
    os.setpgrp()
    for signal_number in (signal.SIGINT, signal.SIGHUP):  # a shell may have left them ignored
        signal.signal(signal_number, signal.SIG_DFL)
    os.environ.update(environment)

    output_descriptor = os.open(output_path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
    os.dup2(output_descriptor, 1)
    os.dup2(output_descriptor, 2)
    if max_file_bytes:
        import resource  # Windows lacks it

        resource.setrlimit(resource.RLIMIT_FSIZE, (max_file_bytes, max_file_bytes))

    torch.set_num_threads(1)
    multiprocessing.set_start_method("fork", force=True)
    sys.argv = argv
    runpy.run_path(argv[0], run_name="__main__")
    if environment["WORLD_SIZE"] != "1":
        time.sleep(0.3)  # a forked process skips the exit handlers that close the process group
    sys.stdout.flush()


class Job:
    """`script` running on `ranks` processes, whose output goes to NAME0.txt, NAME1.txt, ..."""

    def __init__(self, script, ranks=1, max_file_bytes=None, name="job", **flags):
        argv = build_argv(ROOT / script, **flags)
        port = find_free_port()
        self.output_paths = []
        self.processes = []
        for rank in range(ranks):
            output_path = Path(f"{name}{rank}.txt").resolve()
            output_path.write_text("")
            environment = {
                "MASTER_ADDR": "127.0.0.1",
                "MASTER_PORT": str(port),
                "RANK": str(rank),
                "WORLD_SIZE": str(ranks),
            }
            process = FORKSERVER.Process(
                target=run_rank, args=(argv, environment, output_path, max_file_bytes)
            )
            process.start()
            self.output_paths.append(output_path)
            self.processes.append(process)

    def read_output(self):
        return "".join(path.read_text() for path in self.output_paths)

    def wait_until(self, condition):
        """Poll `condition`. Fail on a timeout, or if a rank exits while it is still false."""
        deadline = time.monotonic() + JOB_TIMEOUT
        while not condition():
            assert time.monotonic() < deadline, self.read_output()
            is_running = all(process.is_alive() for process in self.processes)
            assert is_running or condition(), self.read_output()
            time.sleep(0.002)

    def send_signal(self, signal_number):
        """Signal each rank's whole process group, as a terminal and torchrun do."""
        for process in self.processes:
            os.killpg(process.pid, signal_number)

    def wait_for_exit(self):
        """Return the exit code of each rank."""
        for process in self.processes:
            process.join(JOB_TIMEOUT)
        return [process.exitcode for process in self.processes]
