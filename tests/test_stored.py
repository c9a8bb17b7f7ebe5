"""Checkpoints of every earlier format open, evaluate, and resume to the same result."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from support.commands import call_main, get_user_error
from support.datasets import read_speeches
from support.figures import read_curves
from support.runs import read_checkpoint, read_result

from bamboo.checkpoint import encode_checkpoint, load_checkpoint
from bamboo.images.sources import BUNDLED_IMAGES_PATH
from bamboo.migrations import FORMAT

STORED_DIRECTORY = Path(__file__).parent / "stored"
STORED_NAMES = sorted(f"{path.parent.name}/{path.stem}" for path in STORED_DIRECTORY.glob("*/*.pt"))


@pytest.fixture(autouse=True)
def write_stored_inputs(tmp_path):
    with np.load(BUNDLED_IMAGES_PATH) as arrays:
        images = arrays["images"][:100]
        labels = arrays["labels"][:100]
    np.savez(tmp_path / "images.npz", images=images, labels=labels)
    (tmp_path / "text.txt").write_bytes(read_speeches(20_000).encode())
    rows = "".join(f"word {index},{index % 2}\n" for index in range(40))
    (tmp_path / "table.csv").write_text(f"text,label\n{rows}")


@pytest.fixture
def resume_stored_run(request):
    """Return a function that finishes a stored run in run/, and returns its expected loss."""

    def resume(stored_name):
        format_name, name = stored_name.split("/")
        if format_name == "format1":
            request.getfixturevalue("torch_muon_coefficients")  # as that release had
        shutil.copytree(STORED_DIRECTORY / format_name, ".", dirs_exist_ok=True)
        expected = json.loads(Path("expected.json").read_text())[name]
        Path("run").mkdir()
        shutil.copy(f"{name}.pt", "run/checkpoint.pt")
        call_main(*expected["command"].split(), out="run", resume=True)
        return expected["val_loss"]

    return resume


@pytest.mark.parametrize("stored_name", STORED_NAMES)
def test_stored_run_resumes_to_its_result(resume_stored_run, stored_name):
    stored_log = torch.load(STORED_DIRECTORY / f"{stored_name}.pt", weights_only=True)["log"]

    expected_loss = resume_stored_run(stored_name)

    assert read_result(Path("run"))["val_loss"] == pytest.approx(expected_loss, rel=1e-4)
    checkpoint = read_checkpoint(Path("run"))
    assert checkpoint["format"] == FORMAT
    assert checkpoint["log"][:4] == stored_log  # with its timings, so it did not start over


@pytest.mark.parametrize("stored_name", STORED_NAMES)
def test_stored_model_can_be_analyzed(stored_name):
    path = str(STORED_DIRECTORY / f"{stored_name}.pt")
    if not stored_name.endswith("reviews"):  # the others were trained on a user's data
        assert path in get_user_error(call_main, "analyze.py", "figure1", path)

    call_main("analyze.py", "figure1", path, data="images.npz", text="text.txt", out="figures")

    assert read_curves("figures/figure1.csv")[path, "std"][0] > 0


@pytest.mark.parametrize("stored_name", STORED_NAMES)
def test_migration_keeps_every_key_and_tensor(stored_name):
    path = STORED_DIRECTORY / f"{stored_name}.pt"
    stored = torch.load(path, weights_only=True)

    migrated = encode_checkpoint(load_checkpoint(path))

    assert stored.keys() - migrated.keys() <= {"losses"}  # which became `pending`
    actual_tensors = list(migrated["model"].values())
    torch.testing.assert_close(actual_tensors, list(stored["model"].values()), rtol=0, atol=0)
    assert not [name for name in migrated["model"] if "bridge" in name or "deviation" in name]


@pytest.mark.parametrize(
    ("stored_name", "data"),
    [
        ("format1/vit", "images.npz"),
        ("format1/text", "table.csv"),
        ("format1/reviews", None),
        ("format1-data-record/probe", "images.npz"),
        ("format1-data-record/text", "table.csv"),
    ],
)
def test_stored_classifier_is_evaluated_on_its_own_split(resume_stored_run, stored_name, data):
    expected_loss = resume_stored_run(stored_name)
    stored_path = STORED_DIRECTORY / f"{stored_name}.pt"

    finished = read_result(call_main("finetune.py", init="run", data=data, eval_only=True))
    unfinished = read_result(call_main("finetune.py", init=stored_path, data=data, eval_only=True))

    assert finished["val_loss"] == pytest.approx(expected_loss, rel=1e-4)
    assert unfinished["examples"] == finished["examples"] == read_result(Path("run"))["examples"]


@pytest.mark.parametrize(("name", "data"), [("vit", "images.npz"), ("text", "table.csv")])
@pytest.mark.parametrize("flags", [{"eval_only": True}, {"steps": 1}], ids=["evaluate", "train"])
def test_classifier_without_record_rejects_changed_data(name, data, flags):
    init = STORED_DIRECTORY / "format1" / f"{name}.pt"
    call_main("finetune.py", init=init, data=data, **flags)
    with np.load("images.npz") as arrays:
        reversed_arrays = {key: array[::-1] for key, array in arrays.items()}
    np.savez("images.npz", **reversed_arrays)
    with open("table.csv", "a") as table:
        table.write("word 40,0\n")

    message = get_user_error(call_main, "finetune.py", init=init, data=data, **flags)

    assert "--init" in message


def test_classifier_without_record_is_evaluated_on_a_test_table_alone():
    init = STORED_DIRECTORY / "format1" / "text.pt"
    Path("splits").mkdir()
    for split in ("train", "test"):
        Path(f"splits/{split}.csv").write_text(Path("table.csv").read_text().replace("word", split))

    # Splits are no proof that the model never saw the rows.
    get_user_error(call_main, "finetune.py", init=init, data="splits", eval_only=True)
    run = call_main("finetune.py", init=init, data="splits/test.csv", eval_only=True)

    assert read_result(run)["examples"] == 40


def test_unfinished_checkpoint_is_named_in_a_warning(capsys):
    init = STORED_DIRECTORY / "format1" / "vit.pt"

    call_main("finetune.py", init=init, data="images.npz", eval_only=True)

    assert str(init) in capsys.readouterr().err


def test_slim_copy_is_smaller_and_has_the_same_loss(images_path, vit_run):
    call_main("bamboo/commands/slim.py", vit_run, out="slim.pt")
    run = call_main("finetune.py", init="slim.pt", data=images_path, eval_only=True)

    assert Path("slim.pt").stat().st_size < (vit_run / "checkpoint.pt").stat().st_size / 2
    assert read_result(run)["val_loss"] == pytest.approx(read_result(vit_run)["val_loss"], rel=1e-3)


def test_slim_does_not_overwrite_a_file(vit_run):
    path = vit_run / "checkpoint.pt"

    assert "--out" in get_user_error(call_main, "bamboo/commands/slim.py", vit_run, out=path)

    assert "optimizer" in read_checkpoint(vit_run)
