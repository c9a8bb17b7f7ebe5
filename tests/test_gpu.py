"""Every script on an accelerator agrees with the CPU. `pytest -m gpu` runs this on CUDA or MPS.

The same tests run with the CPU as the device under `-m slow`, so that they keep working.
"""

from pathlib import Path

import pytest
import torch
from support.commands import call_main, interrupt_run, train
from support.datasets import PHOTO_PATH, TABLE_ROWS, run_predict, write_table
from support.figures import read_curves
from support.runs import read_log, read_result

import bamboo

# Each case is a script and its flags. A value that names a fixture stands for that fixture.
TRAINING_CASES = {
    "vit": ("train_vit.py", {"data": "images_path", "ema": 0.9, "cutmix": 1, "clip": 1}),
    "mae": ("pretrain_mae.py", {"data": "images_path", "micro_batch": 3}),
    "bert": ("pretrain_bert.py", {"data": "corpus_path", "next_sentence": True}),
    "causal": ("pretrain_bert.py", {"data": "corpus_path", "objective": "causal"}),
    "finetune-images": ("finetune.py", {"data": "images_path", "init": "mae_run"}),
    "finetune-text": ("finetune.py", {"data": "table_path", "init": "bert_run"}),
    "probe": ("finetune.py", {"data": "images_path", "init": "mae_run", "probe": True}),
    "contrastive": ("examples/pretrain_contrastive.py", {"data": "images_path", "workers": 0}),
    "dino": ("examples/pretrain_dino.py", {"data": "images_path", "workers": 0}),
}


@pytest.fixture(
    params=[
        pytest.param("accelerator", marks=pytest.mark.gpu),
        pytest.param("cpu", marks=pytest.mark.slow),
    ]
)
def device(request):
    if request.param == "cpu":
        return "cpu"
    if torch.cuda.is_available():
        return "cuda"
    if torch.mps.is_available():
        return "mps"
    pytest.skip("torch finds neither CUDA nor MPS")


@pytest.fixture(autouse=True)
def reset_compiler(device):
    """On the CPU, trace the same graphs but generate no code, which needs a C++ compiler."""
    torch.compiler.reset()
    if device == "cpu":
        torch.compiler.set_default_backend("aot_eager")
    yield
    torch.compiler.set_default_backend("inductor")


@pytest.fixture
def table_path():
    return write_table("table.csv", TABLE_ROWS)


def get_case(request, name):
    script, flags = TRAINING_CASES[name]
    fixture_flags = {
        key: request.getfixturevalue(flags[key]) for key in flags.keys() & {"data", "init"}
    }
    return script, flags | fixture_flags


def read_losses(run_directory):
    training_losses = [entry["loss"] for entry in read_log(run_directory)]
    return [*training_losses, read_result(run_directory)["val_loss"]]


@pytest.mark.parametrize("name", TRAINING_CASES)
def test_training_matches_cpu(request, device, name):
    script, flags = get_case(request, name)
    expected = read_losses(train(script, Path("cpu"), **flags, precision="fp32"))

    for run_name, run_flags, tolerance in [
        ("eager", {"precision": "fp32", "compile": False}, 2e-3),
        ("compiled", {"precision": "fp32", "compile": True}, 2e-3),
        ("default", {"watch": True}, 5e-2),  # bf16 and compiled, where the device supports them
    ]:
        run = train(script, Path(run_name), **flags, **run_flags, device=device)

        assert read_losses(run) == pytest.approx(expected, rel=tolerance), run_name


@pytest.mark.parametrize("name", ["vit", "bert"])
def test_resume_matches_uninterrupted_run(request, device, name):
    script, flags = get_case(request, name)
    flags |= {"device": device, "precision": "fp32", "compile": False, "save_every": 3}
    flags |= {"dropout": 0.1} if name == "bert" else {"drop_path": 0.2, "erase": 0.5, "workers": 1}
    expected = read_losses(train(script, Path("uninterrupted"), **flags))

    interrupt_run(script, Path("resumed"), 4, **flags)
    actual = read_losses(train(script, Path("resumed"), **flags))

    assert actual == pytest.approx(expected, rel=1e-4)


def test_model_trained_on_device_evaluates_on_cpu(device, images_path):
    run = train("train_vit.py", Path("run"), data=images_path, device=device, compile=False)

    evaluation = call_main("finetune.py", init=run, data=images_path, eval_only=True, device="cpu")

    expected = read_result(run)["val_loss"]
    assert read_result(evaluation)["val_loss"] == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(
    ("figure", "flags"),
    [
        ("figure1", {"samples": 8}),
        ("figure3", {"samples": 8, "layer_by_layer": True}),
        ("figure2", {}),
        ("bound", {"samples": 8}),
    ],
)
def test_analysis_matches_cpu(device, figure, flags):
    call_main("analyze.py", figure, **flags, device="cpu", out="expected")

    call_main("analyze.py", figure, **flags, device=device, out="actual")

    actual = read_curves(f"actual/{figure}.csv")
    for key, expected_curve in read_curves(f"expected/{figure}.csv").items():
        assert actual[key] == pytest.approx(expected_curve, rel=1e-2, abs=1e-3), key


@pytest.mark.parametrize(
    ("model", "example"),
    [("included:vit", str(PHOTO_PATH)), ("included:text-classifier", "a fine film")],
    ids=["image", "text"],
)
def test_prediction_matches_cpu(capsys, device, model, example):
    (expected,) = run_predict(capsys, model, example, device="cpu")
    expected_maps = bamboo.load(model, device="cpu").attention(example)

    (actual,) = run_predict(capsys, model, example, device=device)
    actual_maps = bamboo.load(model, device=device).attention(example)

    assert actual["label"] == expected["label"]
    assert float(actual["confidence"]) == pytest.approx(float(expected["confidence"]), abs=1e-3)
    torch.testing.assert_close(actual_maps, expected_maps, rtol=0, atol=1e-3)
