"""Bamboo as an installed package, used from a directory of the user's own."""

import shutil
import subprocess
import sys
import zipfile

import pytest
import torch
from support.commands import ROOT, TINY_FLAGS, apply_diff, run_python
from support.figures import read_csv_rows, read_curves

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def site_packages(tmp_path_factory):
    """Return a directory with the contents of Bamboo's wheel."""
    source = tmp_path_factory.mktemp("source") / "bamboo"
    ignored = shutil.ignore_patterns(".*", "runs", "build", "*.egg-info")
    shutil.copytree(ROOT, source, ignore=ignored)
    program = "from setuptools import build_meta; build_meta.build_wheel('dist')"
    subprocess.run([sys.executable, "-c", program], cwd=source, check=True, capture_output=True)
    directory = tmp_path_factory.mktemp("site")
    with zipfile.ZipFile(next((source / "dist").glob("*.whl"))) as wheel:
        wheel.extractall(directory)
    return directory


@pytest.fixture(autouse=True)
def install_wheel(site_packages, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(site_packages))


def test_wheel_has_every_module_under_one_name(site_packages):
    names = [path.name for path in site_packages.iterdir() if path.suffix != ".dist-info"]

    assert names == ["bamboo"]
    for path in ROOT.glob("bamboo/**/*.py"):
        assert (site_packages / path.relative_to(ROOT)).is_file()


def test_installed_package_ignores_an_unrelated_model_module(tmp_path):
    run_python("-m", "bamboo", "pretrain_mae", cwd=tmp_path, **TINY_FLAGS, block="sas", out="run")
    (tmp_path / "model.py").write_text("IS_USER_MODULE = True")
    program = """
import sys, bamboo
assert "torch" not in sys.modules
hidden_states = bamboo.load("included:text-masked").layers("a fine film")
import model
from bamboo import analyze
assert model.IS_USER_MODULE and sys.modules["model"] is model
assert len(analyze.cosine(hidden_states)) == 12
analyze.main(["figure1", "run", "--samples", "2"])
import pickle
from bamboo.train.profiling import count_flops
encoder = pickle.loads(pickle.dumps(bamboo.load("included:vit").encoder))
assert count_flops(encoder, encoder.positions.new_zeros(1, 1, 28, 28)) > 0
"""
    run_python("-c", program, cwd=tmp_path)

    assert (tmp_path / "run" / "reconstruction.png").exists()


# A block that outputs constant hidden states, and a measure that reads their value
STUDENT_DIFF = """
--- model.py
-        if self.post_norm:
+        if not self.training:
+            return torch.full_like(x, 7.0)
+        if self.post_norm:
--- analyze.py
+def mean_value(hidden_states):
+    return hidden_states.mean(dim=(1, 2))
+MEASURES = (
+    mean_value,
-MEASURES = (
--- analyze.py
-SIMILARITY_MEASURE = centered_abs_cosine
+SIMILARITY_MEASURE = mean_value
"""


@pytest.mark.parametrize("stage", ["train_vit.py", "pretrain_bert.py"])
def test_copied_scripts_use_the_students_edits(tmp_path, stage):
    for name in (stage, "model.py", "analyze.py"):
        shutil.copy(ROOT / name, tmp_path)
    apply_diff(tmp_path, STUDENT_DIFF)
    sample = str(ROOT / "bamboo/data/photos/cat.jpg") if stage == "train_vit.py" else "a fine film"

    run_python(stage, cwd=tmp_path, **TINY_FLAGS, watch=True, out="run")
    run_python("analyze.py", "figure1", "run", cwd=tmp_path, samples=2, out="figures")
    program = f"import bamboo, torch; torch.save(bamboo.load('run').layers({sample!r}), 'x.pt')"
    run_python("-c", program, cwd=tmp_path)

    assert {float(row["value"]) for row in read_csv_rows("run/smoothing.csv")} == {7}
    assert read_curves("figures/figure1.csv")["run", "mean_value"] == [7, 7]
    assert (torch.load("x.pt") == 7).all()


def test_launcher_uses_the_students_model(tmp_path):
    shutil.copy(ROOT / "model.py", tmp_path)
    shutil.copy(ROOT / "analyze.py", tmp_path)
    apply_diff(tmp_path, STUDENT_DIFF)
    launcher = ["-P", "-m", "bamboo"]  # like the `bamboo` command, -P omits the working directory

    run_python(*launcher, "train_vit", cwd=tmp_path, **TINY_FLAGS, out="run")
    run_python(*launcher, "analyze", "figure1", "run", cwd=tmp_path, samples=2, out="figures")

    assert read_curves("figures/figure1.csv")["run", "mean_value"] == [7, 7]
    with open("model.py", "a") as file:
        file.write("# Another edit makes another run.")
    process = run_python(*launcher, "train_vit", cwd=tmp_path, check=False, **TINY_FLAGS, out="run")
    assert "model.py" in process.stderr
