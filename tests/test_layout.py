"""The rules of the layout: which modules may import which."""

import ast
import sys

import pytest
from support.commands import ROOT, run_python
from support.runs import read_result

SCRIPT_NAMES = {path.stem for path in ROOT.glob("*.py")}
PACKAGE_PATHS = sorted(ROOT.glob("bamboo/**/*.py"))
SOURCE_PATHS = [*ROOT.glob("*.py"), *ROOT.glob("examples/*.py"), *PACKAGE_PATHS]
BASIC_MODULES = ("bamboo.UserError", "bamboo.files", "bamboo.terminal", "bamboo.csv_files")
BASIC_MODULES += ("bamboo.outputs",)


def list_imports(path):
    """Return the full name of everything that `path` imports."""
    names = []
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            names += [f"{node.module}.{alias.name}" for alias in node.names]
    return names


def list_project_imports(package):
    """Return the names from this project that any module of `package` imports."""
    names = []
    for path in ROOT.glob(f"bamboo/{package}/*.py"):
        names += [name for name in list_imports(path) if name.startswith(("bamboo", "model"))]
    assert names
    return names


@pytest.mark.parametrize(
    ("package", "dependencies"),
    [("train", ["bamboo.datasets.hashing"]), ("datasets", []), ("plotting", [])],
)
def test_generic_package_imports_no_model_or_data_module(package, dependencies):
    allowed_prefixes = (*BASIC_MODULES, f"bamboo.{package}", *dependencies)

    names = list_project_imports(package)

    assert [name for name in names if not name.startswith(allowed_prefixes)] == []


@pytest.mark.parametrize(
    ("package", "forbidden_prefixes"),
    [
        ("images", ("bamboo.text",)),
        ("text", ("bamboo.images",)),
        ("hub", ("bamboo.pretrained", "bamboo.inference", "bamboo.commands")),
    ],
)
def test_package_does_not_import_its_siblings_or_callers(package, forbidden_prefixes):
    names = list_project_imports(package)

    assert [name for name in names if name.startswith(forbidden_prefixes)] == []


def test_package_imports_no_script_but_model():
    forbidden_names = SCRIPT_NAMES - {"model"} | {"examples"}
    for path in PACKAGE_PATHS:
        top_level_names = {name.split(".")[0] for name in list_imports(path)}
        assert top_level_names.isdisjoint(forbidden_names), path


def test_model_imports_only_torch_and_the_block_lookup():
    names = list_imports(ROOT / "model.py")

    third_party_names = [
        name for name in names if name.split(".")[0] not in sys.stdlib_module_names
    ]

    other_names = [name for name in third_party_names if not name.startswith("torch")]
    assert other_names == ["bamboo.blocks.registry.find_block_class"]


def test_source_imports_only_the_required_packages():
    allowed_names = {"bamboo", "torch", "numpy", "PIL", "tqdm", *SCRIPT_NAMES}
    for path in SOURCE_PATHS:
        top_level_names = {name.split(".")[0] for name in list_imports(path)}
        if path.stem == "any_model":
            top_level_names.remove("transformers")
        assert top_level_names - sys.stdlib_module_names <= allowed_names, path


def test_only_hub_package_imports_the_extra():
    for path in SOURCE_PATHS:
        if "bamboo.hub.extra.import_extra" in list_imports(path):
            assert path.parent.name == "hub", path


def test_one_module_changes_the_import_system():
    paths = []
    for path in [*ROOT.glob("*.py"), *PACKAGE_PATHS]:
        source = path.read_text("utf-8")
        if "sys.path" in source or "sys.modules" in source or "runpy" in source:
            paths.append(path)

    assert paths == [ROOT / "bamboo" / "imports.py"]


def test_importing_changes_no_global_limit():
    program = """
import csv, warnings, torch, numpy, tqdm
from PIL import Image
before = csv.field_size_limit(), Image.MAX_IMAGE_PIXELS, list(warnings.filters)
import finetune, analyze, pretrain_bert, bamboo.images.layouts
assert (csv.field_size_limit(), Image.MAX_IMAGE_PIXELS, list(warnings.filters)) == before
"""
    run_python("-c", program)


def test_identity_of_train_vit_has_only_the_code_that_affects_its_result(vit_run):
    file_names = read_result(vit_run)["identity"]["code"].keys()

    assert {"model.py", "bamboo/checkpoint.py", "bamboo/images/augment.py"} <= file_names
    assert {"bamboo/images/layouts.py", "bamboo/blocks/crate.py"} <= file_names  # imported lazily
    unrelated = ("analyze.py", "bamboo/plotting/", "bamboo/text/", "bamboo/hub/", "bamboo/studies/")
    assert [name for name in file_names if name.startswith(unrelated)] == []
