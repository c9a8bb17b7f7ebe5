"""What differs on other platforms: multiprocessing start methods, paths and Python versions."""

import os
import shutil
import subprocess
import sys
from unittest.mock import patch

import pytest
from support.commands import ROOT, TINY_FLAGS, run_python, train
from support.datasets import make_image_names, write_images
from support.runs import assert_same_weights, read_result

from bamboo.studies.launch import words_in

CRASHING_SCRIPT = """\
import multiprocessing
import train_vit

multiprocessing.set_start_method("forkserver")
train_vit.all_reduce_mean = None  # it is first called when the workers have loaded a batch
train_vit.main()
"""


@pytest.fixture
def spawn_start_method(tmp_path, monkeypatch):
    """Make subprocesses spawn their workers, as on macOS and Windows."""
    (tmp_path / "sitecustomize.py").write_text(
        "import multiprocessing\nmultiprocessing.set_start_method('spawn', force=True)\n"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))


def test_crash_does_not_hang_on_forkserver_workers(images_path, tmp_path):
    flags = dict(TINY_FLAGS, data=images_path, workers=1, out=tmp_path)

    process = run_python("-c", CRASHING_SCRIPT, **flags, check=False)

    assert process.returncode == 1
    assert "TypeError: 'NoneType'" in process.stderr


@pytest.mark.slow
def test_spawned_loader_worker_matches_loading_in_process(spawn_start_method, tmp_path):
    photos = write_images(tmp_path / "photos", make_image_names("a", "b", count=10))
    flags = dict(TINY_FLAGS, data=photos, pack=16, epochs=2, steps=None, crop_area=0.5)

    run_python("-m", "bamboo", "train_vit", **flags, workers=1, threads=1, out=tmp_path / "spawned")

    expected = train("train_vit.py", tmp_path / "in-process", **flags, workers=0)
    assert_same_weights(tmp_path / "spawned", expected)


@pytest.mark.slow
def test_bert_trains_under_spawn(spawn_start_method, corpus_path, tmp_path, monkeypatch):
    monkeypatch.setenv("BAMBOO_CACHE", str(tmp_path / "cache"))  # so that it tokenizes the corpus
    flags = dict(TINY_FLAGS, data=corpus_path, vocabulary=300)

    run_python("pretrain_bert.py", **flags, out=tmp_path / "run")

    assert read_result(tmp_path / "run")["examples"] > 0


def test_study_flags_keep_backslashes_on_windows():
    with patch.object(sys, "platform", "win32"):
        argv = words_in(r'--data "C:\my photos" --out D:\x')

    assert argv == ["--data", r"C:\my photos", "--out", r"D:\x"]


def test_run_sh_rejects_old_python_and_removes_its_venv(tmp_path):
    shutil.copy(ROOT / "run.sh", tmp_path)
    for python_path in (tmp_path / "bin/python3", tmp_path / ".venv/bin/python"):
        python_path.parent.mkdir(parents=True)
        python_path.write_text("#!/bin/sh\nexit 1\n")  # as the version check does on Python 3.9
        python_path.chmod(0o755)
    for name in ("dirname", "rm"):
        (tmp_path / "bin" / name).symlink_to(shutil.which(name))
    environment = os.environ | {"PATH": str(tmp_path / "bin")}

    process = subprocess.run(
        [shutil.which("bash"), "run.sh"], env=environment, capture_output=True, text=True
    )

    assert process.returncode == 1
    assert "3.15" in process.stderr
    assert not (tmp_path / ".venv").exists()
