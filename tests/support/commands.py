"""Running Bamboo's scripts, in the test's own process or in a subprocess."""

import importlib
import os
import signal
import subprocess
import sys
from pathlib import Path
from unittest.mock import patch

import pytest

from bamboo import UserError
from bamboo.run import Run

ROOT = Path(__file__).resolve().parents[2]

TINY_FLAGS = {"depth": 2, "width": 16, "batch_size": 8, "steps": 6, "device": "cpu"}
# For comparing runs numerically. No number of ranks or micro-batches divides this batch size.
EXACT_FLAGS = {"precision": "fp32", "optimizer": "adamw", "batch_size": 7, "save_every": 3}
RANDOM_AUGMENTATION_FLAGS = {
    "drop_path": 0.3,
    "crop_area": 0.5,
    "flip": True,
    "randaugment": 9,
    "erase": 0.5,
}

COMMAND_TIMEOUT = 280  # seconds


def build_argv(*positional, **flags):
    """Return command-line arguments. A flag that is None is omitted; False gives --no-NAME."""
    argv = [str(argument) for argument in positional]
    for name, value in flags.items():
        option = name.replace("_", "-")
        if value is True:
            argv.append(f"--{option}")
        elif value is False:
            argv.append(f"--no-{option}")
        elif isinstance(value, list):
            argv += [f"--{option}", *map(str, value)]
        elif value is not None:
            argv += [f"--{option}", str(value)]
    return argv


def call_main(script, *positional, **flags):
    """Call the `main` of `script`, a path under ROOT, in this process to skip torch's startup."""
    relative_path = (ROOT / script).relative_to(ROOT)
    module_name = ".".join(relative_path.with_suffix("").parts)
    module = importlib.import_module(module_name)
    return module.main(build_argv(*positional, **flags))


def train(script, out, **flags):
    """Run `script` with TINY_FLAGS, overridden by `flags`, and return `out`."""
    call_main(script, **TINY_FLAGS | flags, out=out)
    return out


def interrupt_run(script, out, step, **flags):
    """Call `train`, and stop it right after `step` without a chance to save, as a crash does."""
    end_step = Run.end_step

    def end_step_and_interrupt(run):
        end_step(run)
        if run.step == step:
            raise KeyboardInterrupt

    with patch.object(Run, "end_step", end_step_and_interrupt), pytest.raises(KeyboardInterrupt):
        train(script, out, **flags)


def get_user_error(function, *args, **kwargs):
    """Assert that `function` raises a UserError of one line, and return its message."""
    with pytest.raises(UserError) as exception_info:
        function(*args, **kwargs)
    message = str(exception_info.value)
    assert "\n" not in message, message
    return message


def run_python(*args, cwd=ROOT, ranks=None, check=True, **flags):
    """Run Python in a subprocess, under torchrun if `ranks` is given, and wait for it."""
    launcher = []
    if ranks:
        launcher = ["-m", "torch.distributed.run", "--nproc-per-node", ranks]
    command = [sys.executable, *build_argv(*launcher, *args, **flags)]
    process = subprocess.run(
        command, cwd=cwd, capture_output=True, text=True, timeout=COMMAND_TIMEOUT
    )
    if check:
        assert process.returncode == 0, process.stdout + process.stderr
    return process


def start_python(*args, cwd=ROOT, **flags):
    """Start Python in a subprocess, with stdout and stderr in one pipe."""
    return subprocess.Popen(
        [sys.executable, *build_argv(*args, **flags)],
        cwd=cwd,
        text=True,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        preexec_fn=restore_default_sigint,
    )


def restore_default_sigint():
    """A shell starts its background jobs with SIGINT ignored, which their children inherit."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)


def list_child_pids(pid):
    """Return the ids of the direct children of process `pid`, from Linux's /proc."""
    child_pids = []
    for path in Path(f"/proc/{pid}/task").glob("*/children"):
        child_pids += map(int, path.read_text().split())
    return child_pids


def kill_process_tree(process):
    """Kill `process` and its children, as torchrun's ranks have process groups of their own."""
    for pid in list_child_pids(process.pid):
        os.kill(pid, signal.SIGKILL)
    process.kill()
    process.communicate(timeout=60)


def apply_diff(directory, diff):
    """Apply a diff in the docs' format: each hunk names its file and must match exactly once."""
    for hunk in diff.split("--- ")[1:]:
        file_name, *lines = hunk.splitlines()
        old_text = "\n".join(line[1:] for line in lines if not line.startswith("+"))
        new_text = "\n".join(line[1:] for line in lines if not line.startswith("-"))
        path = directory / file_name
        source = path.read_text("utf-8")
        assert source.count(old_text) == 1, old_text
        path.write_text(source.replace(old_text, new_text), "utf-8")
