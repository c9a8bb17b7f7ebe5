"""The choice of device, precision and compilation, and the timers of a run."""

import time
from itertools import pairwise
from unittest.mock import patch

import pytest
import torch
import torch._dynamo
from support.commands import EXACT_FLAGS, train
from support.runs import assert_equivalent_training, read_checkpoint, read_result

from bamboo.run import Run
from bamboo.train.runtime import Runtime, select_device, supports_bf16, supports_compile


@pytest.mark.parametrize(("capability", "expected"), [((7, 0), "cpu"), ((7, 5), "cuda")])
def test_gpu_is_selected_only_if_torch_has_kernels_for_it(monkeypatch, capability, expected):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_90", "compute_120"])
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: capability)

    assert select_device(None).type == expected


@pytest.mark.parametrize(
    ("capability", "expected"), [((7, 5), False), ((8, 0), True)], ids=["turing", "ampere"]
)
def test_gpu_supports_bf16_from_ampere_on(capability, expected):
    with patch("torch.cuda.get_device_capability", return_value=capability):
        assert supports_bf16(torch.device("cuda")) is expected


@pytest.mark.parametrize("device_type", ["cpu", "mps"])
def test_emulated_bf16_is_not_used(device_type):
    with patch("torch.cpu.get_capabilities", return_value={"avx2": True}):
        assert not supports_bf16(torch.device(device_type))


@pytest.mark.parametrize("missing", [None, "ampere", "headers", "compiler"])
def test_compile_is_supported_only_with_all_triton_requirements(monkeypatch, tmp_path, missing):
    if missing != "headers":
        (tmp_path / "Python.h").touch()
    capability = (7, 0) if missing == "ampere" else (8, 0)
    monkeypatch.setattr("sysconfig.get_path", lambda name: tmp_path)
    monkeypatch.setattr("shutil.which", lambda name: missing != "compiler")
    monkeypatch.setattr("importlib.util.find_spec", lambda name: name)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: capability)

    assert supports_compile() == (missing is None)


def test_compiled_run_matches_eager_run_and_has_same_weight_names(images_path, tmp_path):
    compile_module = torch.nn.Module.compile
    compiled_blocks = []

    def compile_without_inductor(block, **options):  # Inductor needs a C++ compiler and a minute
        compile_module(block, backend="aot_eager", fullgraph=True, **options)
        compiled_blocks.append(block)

    flags = dict(EXACT_FLAGS, data=images_path, micro_batch=4)
    eager = train("pretrain_mae.py", tmp_path / "eager", **flags)
    torch.compiler.reset()

    with patch.object(torch.nn.Module, "compile", compile_without_inductor):
        compiled = train("pretrain_mae.py", tmp_path / "compiled", **flags, compile=True)

    assert len(compiled_blocks) == 3  # two in the encoder and one in the decoder
    assert read_checkpoint(compiled)["model"].keys() == read_checkpoint(eager)["model"].keys()
    assert_equivalent_training(compiled, eager)


def test_uneven_micro_batches_do_not_hit_recompile_limit(corpus_path, monkeypatch):
    compile_module = torch.nn.Module.compile
    monkeypatch.setattr(
        torch.nn.Module,
        "compile",
        lambda block, **options: compile_module(block, backend="eager", **options),
    )
    flags = dict(block="sas", depth=3, batch_size=7, micro_batch=3, compile=True)

    with torch._dynamo.config.patch(fail_on_recompile_limit_hit=True):
        train("pretrain_bert.py", None, **flags, data=corpus_path, vocabulary=300)

    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] > 0
    torch._dynamo.reset()


@pytest.mark.parametrize(
    ("gpu_name", "expected"),
    [("H100 80GB HBM3", 989e12), ("H100 PCIe", 756e12), ("RTX A1000", None)],
)
def test_peak_flops_depend_on_gpu_name(gpu_name, expected):
    runtime = Runtime(torch.device("cuda"), use_bf16=True, use_compile=False)

    with patch("torch.cuda.get_device_name", return_value=f"NVIDIA {gpu_name}"):
        assert runtime.get_peak_flops() == expected


def test_log_has_throughput_and_mfu(images_path, tmp_path):
    peak_flops = 1e12

    with patch.object(Runtime, "get_peak_flops", return_value=peak_flops):
        train("train_vit.py", tmp_path, data=images_path, steps=100, batch_size=8)

    entries = read_checkpoint(tmp_path)["log"]  # one for each step
    total_seconds = sum(8 / entry["examples_per_second"] for entry in entries)
    assert total_seconds == pytest.approx(entries[-1]["seconds"], abs=0.002)
    flops_per_second = (
        read_result(tmp_path)["flops_per_example"] * entries[3]["examples_per_second"]
    )
    assert entries[3]["mfu"] == pytest.approx(flops_per_second / peak_flops)


@pytest.mark.parametrize("save_seconds", [0.125, 3, 60])
def test_save_interval_is_at_most_10_minutes_with_low_overhead(images_path, save_seconds):
    current_time = 0.0
    save_times = []
    end_step = Run.end_step

    def end_step_after_10_seconds(run):
        nonlocal current_time
        current_time += 10
        end_step(run)

    def fake_save(checkpoint, path):
        nonlocal current_time
        current_time += save_seconds
        save_times.append(current_time)

    with (
        patch.object(time, "perf_counter", lambda: current_time),
        patch.object(Run, "end_step", end_step_after_10_seconds),
        patch("bamboo.run.save_checkpoint", fake_save),
    ):
        train("train_vit.py", "run", data=images_path, steps=200, depth=1)

    timed_saves = save_times[:-1]  # the last step always saves
    intervals = [later - earlier - save_seconds for earlier, later in pairwise(timed_saves)]
    assert max(intervals) <= 600
    overhead = save_seconds / min(intervals)
    assert overhead < 0.03 or min(intervals) > 500
