"""Fixtures that several test files share. Import only what requirements.txt installs."""

import io
import os
import shutil
from contextlib import redirect_stdout

import numpy as np
import pytest
import torch
from support.commands import ROOT, call_main, train
from support.datasets import read_speeches

from bamboo import UserError
from bamboo.images.sources import BUNDLED_IMAGES_PATH
from bamboo.studies import lesson
from bamboo.terminal import warn_once

torch.set_num_threads(1)  # the tests' models are too small to gain from more
# Two tests run at once, and spinning OpenMP threads would compete for their cores.
os.environ["OMP_WAIT_POLICY"] = "PASSIVE"
# In seconds, for the oracles' downloads. An inherited value of many years overflows in httpcore2.
os.environ["HF_HUB_ETAG_TIMEOUT"] = "600"


@pytest.fixture(autouse=True)
def isolate_test(tmp_path, monkeypatch):
    """Give each test the same seed, an empty working directory and no earlier warnings."""
    torch.manual_seed(0)
    monkeypatch.chdir(tmp_path)
    warn_once.cache_clear()


@pytest.fixture(scope="session", autouse=True)
def isolate_cache(tmp_path_factory, pytestconfig):
    """Only the tests that download share the user's cache directory."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        if pytestconfig.option.markexpr != "download":
            monkeypatch.setenv("BAMBOO_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


class InProcessCommand:
    """A fake Popen, which runs `python ARGV` to completion in this process."""

    def __init__(self, argv):
        if argv[0] == "-m":
            script = argv[1].replace(".", "/") + ".py"
            argv = [script, *argv[2:]]

        self.returncode = 0
        output = io.StringIO()
        with redirect_stdout(output):
            try:
                call_main(*argv)
            except UserError as error:
                self.returncode = 1
                print(error)
        self.stdout = output.getvalue().splitlines(keepends=True)

    def __enter__(self):
        return self

    def __exit__(self, *exception_info):
        pass

    def terminate(self):
        pass


@pytest.fixture
def in_process_studies(monkeypatch):
    """Run a study's many commands in this process, to skip torch's startup for each."""
    monkeypatch.setattr("bamboo.studies.launch.start", InProcessCommand)


@pytest.fixture
def small_lesson(monkeypatch, in_process_studies):
    """Shrink the lesson's models and samples so far that only its bookkeeping is tested."""
    for modality, flags in lesson.SHARED.items():
        monkeypatch.setitem(lesson.SHARED, modality, flags | {"depth": 2, "width": 16})
    monkeypatch.setattr("bamboo.analysis.inputs.DEFAULT_TOKEN_COUNT", 300)


@pytest.fixture
def torch_muon_coefficients(monkeypatch):
    """Use Jordan et al.'s five identical iterations, as torch.optim.Muon and the stored runs do."""
    coefficients = [(3.4445, -4.775, 2.0315)] * 5
    monkeypatch.setattr("bamboo.train.update_rules.NEWTON_SCHULZ_COEFFICIENTS", coefficients)


@pytest.fixture
def project_copy(tmp_path):
    """A copy of the project that a test may edit."""
    ignore = shutil.ignore_patterns(".*", "runs", "tests", "figures", "build")
    return shutil.copytree(ROOT, tmp_path / "clone", ignore=ignore)


@pytest.fixture(scope="session")
def corpus_path(tmp_path_factory):
    """A text file with 60 kB of the bundled speeches."""
    path = tmp_path_factory.mktemp("corpus") / "speeches.txt"
    path.write_text(read_speeches(60_000), encoding="utf-8")
    return path


@pytest.fixture(scope="session")
def images_path(tmp_path_factory):
    """Fashion-MNIST: 100 training images, and 101 for validation, which no world size divides."""
    with np.load(BUNDLED_IMAGES_PATH) as dataset:
        images = dataset["images"]
        labels = dataset["labels"]
    path = tmp_path_factory.mktemp("data") / "small.npz"
    np.savez(
        path,
        images=images[:100],
        labels=labels[:100],
        val_images=images[100:201],
        val_labels=labels[100:201],
    )
    return path


@pytest.fixture(scope="session")
def bert_run(corpus_path, tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("bert")
    return train("pretrain_bert.py", output_directory, data=corpus_path, vocabulary=500)


@pytest.fixture(scope="session")
def mae_run(images_path, tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("mae")
    return train("pretrain_mae.py", output_directory, data=images_path)


@pytest.fixture(scope="session")
def vit_run(images_path, tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("vit")
    return train("train_vit.py", output_directory, data=images_path, steps=30)
