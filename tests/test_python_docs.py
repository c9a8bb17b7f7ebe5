"""The code in docs/python.md and in the notebook runs, and shows over-smoothing."""

import re
import shutil
from pathlib import Path

import nbclient
import nbformat
import pytest
import torch
from support.commands import ROOT

# A line of the notebook's output: a model's name, and its token similarity at each layer
SIMILARITY_LINE = re.compile(r"(?m)^.+:((?: +\d\.\d+){3,})$")


def test_first_example_of_python_page_shows_rising_similarity():
    page = (ROOT / "docs/python.md").read_text("utf-8")
    code = re.search(r"```python\n(.*?)```", page, re.DOTALL)[1]
    Path("bamboo").symlink_to(ROOT / "bamboo")
    namespace = {}

    exec(code, namespace)

    tensors = [value for value in namespace.values() if torch.is_tensor(value)]
    [similarities] = [tensor for tensor in tensors if tensor.ndim == 1]
    assert similarities[-1] > similarities[0] + 0.2


@pytest.mark.download
def test_notebook_runs_from_zip_archive_as_in_colab(project_copy, tmp_path):
    working_directory = tmp_path / "colab"
    working_directory.mkdir()
    shutil.make_archive(working_directory / "bamboo", "zip", project_copy.parent, project_copy.name)
    notebook = nbformat.read(ROOT / "examples/tour.ipynb", as_version=4)

    nbclient.execute(notebook, cwd=working_directory)

    outputs = [*cell.get("outputs", []) for cell in notebook.cells]
    printed_text = "".join(output.get("text", "") for output in outputs)
    similarity_increases = []
    for line in SIMILARITY_LINE.findall(printed_text):
        similarities = line.split()
        similarity_increases.append(float(similarities[-1]) - float(similarities[0]))
    bert_increase, classifier_increase = similarity_increases
    assert classifier_increase > bert_increase + 0.1
    assert "cat'" in printed_text  # the end of an ImageNet label
    assert sum("image/png" in output.get("data", {}) for output in outputs) == 8
