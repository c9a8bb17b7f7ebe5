"""Device placement without a GPU. The meta device, which has shapes but no values, acts as one."""

import math
from contextlib import nullcontext
from unittest.mock import patch

import pytest
import torch
import torch._dynamo  # it cannot be imported once torch.Generator is patched
from support.commands import call_main, train
from support.datasets import write_photos
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

import bamboo
from bamboo.run import Run

aten = torch.ops.aten
# CUDA lets these operations mix CPU and device tensors.
MIXED_DEVICE_OPERATIONS = (aten.copy_.default, aten.index.Tensor, aten.index_put_.default)


def list_tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def fake_synchronizing_operation(operation, args, kwargs):
    """Return a result for an operation that reads values from the device, or None for any other."""
    is_masked_index = operation is aten.index.Tensor and list_tensors(args)[1].dtype == torch.bool
    if is_masked_index or operation is aten.nonzero.default:  # the values determine the shape
        cpu_args = tree_map_only(torch.Tensor, lambda x: torch.ones_like(x, device="cpu"), args)
        return operation(*cpu_args).to("meta")
    if operation is aten._local_scalar_dense.default:
        return torch.ones((), dtype=args[0].dtype).item()
    if operation is aten._to_copy.default and str(kwargs.get("device")) == "cpu":
        return torch.ones(args[0].shape, dtype=kwargs.get("dtype") or args[0].dtype)
    return None


class FakeAccelerator(TorchDispatchMode):
    """Fails where CUDA or MPS would, and counts host-device synchronizations."""

    def __init__(self):
        super().__init__()
        self.sync_count = 0
        self.operation_count = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        inputs = list_tensors((args, kwargs))
        if any(tensor.is_meta for tensor in inputs):
            self.operation_count += 1
            has_cpu_input = any(not tensor.is_meta and tensor.ndim > 0 for tensor in inputs)
            if operation not in MIXED_DEVICE_OPERATIONS:
                assert not has_cpu_input, f"mixed devices in {operation}"
            result = fake_synchronizing_operation(operation, args, kwargs)
            if result is not None:
                self.sync_count += 1
                return result

        result = operation(*args, **kwargs)
        for tensor in list_tensors(result):
            if tensor.is_meta:
                assert tensor.dtype != torch.float64, f"float64 on the device in {operation}"
        return result


@pytest.fixture
def accelerator(monkeypatch):
    """Make every script select the meta device, with fakes for what that device lacks."""
    for module_name in ("bamboo.train.runtime", "bamboo.inference"):
        monkeypatch.setattr(f"{module_name}.select_device", lambda name: torch.device("meta"))

    tolist = torch.Tensor.tolist
    generator_class = torch.Generator
    monkeypatch.setattr(torch.Tensor, "tolist", lambda tensor: tolist(tensor.cpu()))
    monkeypatch.setattr(torch, "Generator", lambda device=None: generator_class())
    monkeypatch.setattr(torch, "autocast", lambda *args, **kwargs: nullcontext())
    monkeypatch.setattr(torch.mps, "recommended_max_memory", lambda: 2**33)
    monkeypatch.setattr(
        "bamboo.train.optimizers.AdamW", lambda groups, betas, fused: torch.optim.AdamW(groups)
    )
    return FakeAccelerator()


def test_fake_accelerator_rejects_mixed_devices(accelerator):
    with accelerator, pytest.raises(AssertionError, match="mixed devices"):
        torch.ones(3, device="meta") + torch.ones(3)


def test_fake_accelerator_rejects_float64(accelerator):
    with accelerator, pytest.raises(AssertionError, match="float64"):
        torch.ones(3).double().to("meta")


def test_fake_accelerator_counts_each_kind_of_synchronization(accelerator):
    with accelerator:
        x = torch.ones(3, device="meta")
        x.tolist()
        x[0].item()
        bool(x[0])
        x.cpu()
        x[x > 0]

    assert accelerator.sync_count == 5


@pytest.mark.parametrize(
    ("script", "script_flags"),
    [
        pytest.param("pretrain_mae.py", {}, id="mae"),
        pytest.param(
            "pretrain_mae.py", {"optimizer": "lamb", "micro_batch": 3, "clip": 1}, id="mae-lamb"
        ),
        pytest.param(
            "train_vit.py", {"ema": 0.9, "mixup": 1, "drop_path": 0.1, "erase": 1}, id="vit"
        ),
        pytest.param("pretrain_bert.py", {"dropout": 0.1}, id="bert"),
        pytest.param("examples/pretrain_contrastive.py", {}, id="contrastive"),
        pytest.param("examples/pretrain_dino.py", {}, id="dino"),
        pytest.param("finetune.py", {"init": "mae_run"}, id="finetune-images"),
        pytest.param(
            "finetune.py", {"init": "mae_run", "probe": True, "optimizer": "lars"}, id="probe"
        ),
        pytest.param("finetune.py", {"init": "bert_run", "data": None}, id="finetune-text"),
    ],
)
def test_training_step_does_not_synchronize(
    request, images_path, corpus_path, script, script_flags
):
    data_path = corpus_path if script == "pretrain_bert.py" else images_path
    flags = {"data": data_path, "steps": 3} | script_flags
    if "init" in flags:
        flags["init"] = request.getfixturevalue(flags["init"])
    accelerator = request.getfixturevalue("accelerator")  # only now, as --init trains on the CPU
    end_step = Run.end_step
    sync_counts = []
    operation_counts = []

    def end_step_and_record_counts(run):
        # Logging and progress reports do synchronize, so make sure that neither is due.
        run.log_interval = 100
        run.progress.start_time = math.inf
        end_step(run)
        sync_counts.append(accelerator.sync_count)
        operation_counts.append(accelerator.operation_count)

    with accelerator, patch.object(Run, "end_step", end_step_and_record_counts):
        train(script, "run", **flags)

    assert sync_counts[1] == sync_counts[0]
    assert operation_counts[1] > operation_counts[0] + 50


@pytest.mark.parametrize("figure", ["figure1", "bound"])
def test_analyze_runs_on_device(images_path, mae_run, vit_run, bert_run, accelerator, figure):
    models = [mae_run, vit_run, bert_run]

    with accelerator:
        call_main("analyze.py", figure, *models, data=images_path, text="embedded", samples=4)

    assert accelerator.operation_count > 100


def test_predict_runs_on_device(tmp_path, vit_run, accelerator):
    photos = write_photos(tmp_path / "photos")

    with accelerator:
        call_main("bamboo/commands/predict.py", vit_run, photos)

    assert accelerator.operation_count > 10


def test_attention_is_computed_on_device_and_returned_on_cpu(tmp_path, vit_run, accelerator):
    photos = write_photos(tmp_path / "photos", count=1)

    with accelerator:
        attention = bamboo.load(vit_run).attention(photos / "0.png")

    assert attention.is_cpu
    assert accelerator.operation_count > 10
