"""Each script in examples/ starts both by its path and as a module."""

import pytest
from support.commands import ROOT, run_python

EXAMPLE_PATHS = sorted((ROOT / "examples").glob("*.py"))
EXAMPLE_NAMES = [path.stem for path in EXAMPLE_PATHS]


@pytest.mark.parametrize("name", EXAMPLE_NAMES)
def test_example_runs_by_path_from_another_directory(name, tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)

    process = run_python(ROOT / "examples" / f"{name}.py", "--help", cwd=tmp_path)

    assert "--out" in process.stdout


@pytest.mark.parametrize("name", EXAMPLE_NAMES)
def test_example_runs_as_module(name):
    process = run_python("-m", f"examples.{name}", "--help")

    assert "--out" in process.stdout
