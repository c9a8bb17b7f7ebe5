"""A run keeps a valid checkpoint through kills, signals, a full disk, a second run and NaNs."""

import math
import os
import random
import re
import signal
import time
from pathlib import Path
from unittest.mock import patch

import pytest
from support.commands import (
    RANDOM_AUGMENTATION_FLAGS,
    TINY_FLAGS,
    get_user_error,
    interrupt_run,
    list_child_pids,
    start_python,
    train,
)
from support.ranks import Job
from support.runs import (
    assert_same_weights,
    count_log_entries,
    read_checkpoint,
    read_directory_bytes,
    read_log,
    wait_for_log_entries,
)

from bamboo.run import DivergenceError, Run


def find_integers(text):
    """Return the integers that are words of their own, and so not part of a path or a time."""
    return [int(digits) for digits in re.findall(r"(?<!\S)(\d+)[.,;]?(?!\S)", text)]


def assert_saved_step_is_reported(output, run_directory, total_steps):
    step = read_checkpoint(run_directory)["step"]
    assert 0 < step < total_steps
    # The settings come before the last line that names the directory.
    _, _, training_output = output.rpartition(str(run_directory))
    assert step in find_integers(training_output), output


def has_partial_checkpoint(run_directory):
    return any(run_directory.glob("checkpoint.pt.*.partial"))


def start_and_kill_job(ranks, flags, *, after_training, during_save, delay):
    run_directory = flags["out"]
    job = Job("pretrain_mae.py", ranks, **flags)
    job.wait_until(lambda: "recipe=" in job.read_output())  # the settings are printed first
    if after_training:
        entry_count = count_log_entries(run_directory)
        job.wait_until(lambda: count_log_entries(run_directory) > entry_count + 1)
    if during_save:
        job.wait_until(lambda: has_partial_checkpoint(run_directory))
    else:
        time.sleep(delay)
    job.send_signal(signal.SIGKILL)
    assert job.wait_for_exit() == [-signal.SIGKILL] * ranks


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 2])
def test_resume_after_50_kills_matches_uninterrupted_run(images_path, tmp_path, ranks):
    flags = TINY_FLAGS | RANDOM_AUGMENTATION_FLAGS
    flags |= {"data": images_path, "steps": 500, "save_every": 1, "threads": 1}
    killed = tmp_path / "killed"
    uninterrupted = tmp_path / "uninterrupted"
    generator = random.Random(0)

    interrupted_save_count = 0
    for attempt in range(50):
        start_and_kill_job(
            ranks,
            flags | {"out": killed},
            after_training=attempt % 5 != 0,  # the other jobs are killed during startup
            during_save=attempt % 2 == 1,
            delay=generator.uniform(0, 0.02),
        )
        interrupted_save_count += has_partial_checkpoint(killed)

    assert interrupted_save_count >= 5
    assert 0 < read_checkpoint(killed)["step"] < 500

    for run_directory in (killed, uninterrupted):
        job = Job("pretrain_mae.py", ranks, **flags, out=run_directory)
        assert job.wait_for_exit() == [0] * ranks, job.read_output()

    assert_same_weights(killed, uninterrupted)
    assert read_log(killed) == read_log(uninterrupted)
    assert not any(killed.glob("*.partial"))


def stop_job_with_signal(signal_number, ranks, flags):
    """Signal a job during training, and assert that it saves and exits cleanly."""
    run_directory = flags["out"]
    job = Job("train_vit.py", ranks, **flags)
    job.wait_until(lambda: count_log_entries(run_directory))

    os.killpg(job.processes[-1].pid, signal_number)  # this rank must notify the others

    assert job.wait_for_exit() == [128 + signal_number] * ranks, job.read_output()
    assert_saved_step_is_reported(job.read_output(), run_directory, flags["steps"])
    assert "Traceback" not in job.read_output()


@pytest.mark.parametrize(
    ("signal_number", "ranks", "workers"),
    [
        pytest.param(signal.SIGINT, 1, 1, id="sigint-with-worker"),
        pytest.param(signal.SIGTERM, 1, 0, id="sigterm"),
        pytest.param(signal.SIGTERM, 1, 1, id="sigterm-with-worker"),
        pytest.param(signal.SIGTERM, 2, 0, id="sigterm-two-ranks"),
    ],
)
def test_signal_saves_checkpoint_before_exit(images_path, tmp_path, signal_number, ranks, workers):
    flags = dict(TINY_FLAGS, data=images_path, steps=300, save_every=300, threads=1)

    stop_job_with_signal(
        signal_number, ranks, flags | {"workers": workers, "out": tmp_path / "run"}
    )


@pytest.mark.parametrize("ranks", [1, 2])
def test_resume_after_signal_matches_uninterrupted_run(images_path, tmp_path, ranks):
    flags = dict(TINY_FLAGS, data=images_path, steps=300, save_every=300, threads=1, workers=0)
    resumed = tmp_path / "resumed"
    uninterrupted = tmp_path / "uninterrupted"
    stop_job_with_signal(signal.SIGINT, ranks, flags | {"out": resumed})

    for run_directory in (resumed, uninterrupted):
        job = Job("train_vit.py", ranks, **flags, out=run_directory)
        assert job.wait_for_exit() == [0] * ranks, job.read_output()

    assert_same_weights(resumed, uninterrupted)
    assert read_log(resumed) == read_log(uninterrupted)


@pytest.mark.skipif(not Path("/proc/self/task").exists(), reason="it finds the workers in /proc")
@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGHUP], ids=lambda s: s.name)
def test_run_saves_when_its_workers_are_signaled_first(images_path, tmp_path, signal_number):
    """A job scheduler sends SIGTERM to every process, and a closed terminal sends SIGHUP."""
    flags = dict(TINY_FLAGS, data=images_path, steps=5000, save_every=5000, workers=1)
    run_directory = tmp_path / "run"
    job = Job("train_vit.py", **flags, out=run_directory)
    job.wait_until(lambda: count_log_entries(run_directory))

    for worker_pid in list_child_pids(job.processes[0].pid):
        os.kill(worker_pid, signal.SIGTERM)
    time.sleep(0.3)
    job.send_signal(signal_number)

    assert job.wait_for_exit() == [128 + signal_number], job.read_output()
    assert read_checkpoint(run_directory)["step"] > 0


@pytest.mark.slow
def test_interrupting_torchrun_saves_its_run(images_path, tmp_path):
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node", 2]
    run_directory = tmp_path / "run"
    flags = dict(TINY_FLAGS, data=images_path, steps=9000, out=run_directory)
    process = start_python(*launcher, "train_vit.py", **flags)
    wait_for_log_entries(run_directory, process)

    process.send_signal(signal.SIGINT)
    output, _ = process.communicate(timeout=60)

    assert process.returncode != 0
    assert_saved_step_is_reported(output, run_directory, flags["steps"])


@pytest.mark.slow
def test_terminating_study_saves_its_run(images_path, tmp_path):
    flags = dict(data=images_path, shape=[1, 8], steps=9000, device="cpu", out=tmp_path)
    run_directory = tmp_path / "1x8-seed0/pretrained"
    process = start_python("-m", "bamboo", "study", **flags)
    wait_for_log_entries(run_directory, process)

    process.send_signal(signal.SIGTERM)
    output, _ = process.communicate(timeout=60)

    assert process.returncode != 0
    last_lines = output.strip().splitlines()[-6:]
    assert_saved_step_is_reported("\n".join(last_lines), run_directory, flags["steps"])
    assert "Traceback" not in output


def test_full_disk_keeps_previous_checkpoint(images_path, tmp_path):
    run_directory = tmp_path / "run"
    flags = dict(TINY_FLAGS, data=images_path, save_every=2)
    interrupt_run("train_vit.py", run_directory, 2, **flags)

    job = Job("train_vit.py", max_file_bytes=20_000, **flags, resume=True, out=run_directory)

    assert job.wait_for_exit() == [1]
    last_line = job.read_output().splitlines()[-1]
    assert last_line.startswith("error:")
    assert str(run_directory / "checkpoint.pt") in last_line
    assert read_checkpoint(run_directory)["step"] == 2
    assert not any(run_directory.glob("*.partial"))


def test_run_directory_is_locked_until_its_run_exits(images_path, tmp_path):
    run_directory = tmp_path / "run"
    flags = dict(TINY_FLAGS, data=images_path, steps=40, save_every=1, resume=True)
    job = Job("train_vit.py", **flags, out=run_directory)
    job.wait_until(lambda: count_log_entries(run_directory))
    job.send_signal(signal.SIGSTOP)

    try:
        contents = read_directory_bytes(run_directory)
        message = get_user_error(train, "train_vit.py", run_directory, **flags)

        assert str(run_directory) in message
        assert read_directory_bytes(run_directory) == contents
    finally:
        job.send_signal(signal.SIGKILL)
        job.wait_for_exit()

    train("train_vit.py", run_directory, **flags)

    assert read_checkpoint(run_directory)["step"] == 40


def test_nan_loss_reports_its_step_and_keeps_last_finite_checkpoint(images_path, tmp_path):
    log = Run.log

    def log_nan_at_step_13(run, loss):
        if run.step == 12:  # the number of completed steps
            loss = loss * math.nan
        log(run, loss=loss)

    with patch.object(Run, "log", log_nan_at_step_13), pytest.raises(DivergenceError) as error_info:
        train("train_vit.py", tmp_path, data=images_path, steps=1000, save_every=5)

    message = str(error_info.value)
    assert "\n" not in message
    assert find_integers(message) == [13]
    assert read_checkpoint(tmp_path)["step"] == 10
    assert not (tmp_path / "result.json").exists()
