"""The optimizers, parameter groups and learning-rate schedules, against torch's and timm's."""

import copy
from functools import partial

import pytest
import timm.optim
import torch
from torch import nn

import finetune
import pretrain_bert
import pretrain_mae
import train_vit
from bamboo.train.optimizers import make_optimizer, set_lr
from bamboo.train.update_rules import Lars, Lion, Muon, orthogonalize
from model import Classifier, Config, ImageConfig, ImageEncoder

MUON_TOLERANCE = 0.04  # relative; torch's Muon always rounds to bf16

parametrize_script = pytest.mark.parametrize(
    "script", [pretrain_mae, train_vit, pretrain_bert, finetune], ids=lambda script: script.__name__
)


def compute_updates(build_optimizer, shapes):
    """Return the total update of a parameter of each shape, after three steps with a fixed seed."""
    torch.manual_seed(0)
    initial_values = [torch.randn(shape) for shape in shapes]
    parameters = [value.clone().requires_grad_() for value in initial_values]
    optimizer = build_optimizer(parameters)
    for _ in range(3):
        for parameter in parameters:
            parameter.grad = torch.randn_like(parameter)
        optimizer.step()
    pairs = zip(parameters, initial_values, strict=True)
    return [parameter.detach() - initial_value for parameter, initial_value in pairs]


@pytest.mark.parametrize("use_bf16", [True, False], ids=["bf16", "fp32"])
def test_batched_muon_matches_torch(torch_muon_coefficients, use_bf16):
    shapes = [(48, 16), (16, 16), (16, 64), (48, 16)]
    options = {"lr": 0.1, "weight_decay": 0.1}
    torch_muon = partial(torch.optim.Muon, **options, momentum=0.9, adjust_lr_fn="match_rms_adamw")

    actual_updates = compute_updates(partial(Muon, **options, bf16=use_bf16), shapes)
    expected_updates = compute_updates(torch_muon, shapes)

    for actual, expected in zip(actual_updates, expected_updates, strict=True):
        assert (actual - expected).norm() < MUON_TOLERANCE * expected.norm()


def test_muon_updates_each_strip_of_large_matrix_as_separate_matrix(torch_muon_coefficients):
    matrix = torch.zeros(192, 160)
    matrix.grad = torch.randn(192, 160)
    strips = []
    for strip_gradient in matrix.grad.split(64):
        strip = torch.zeros(64, 160)
        strip.grad = strip_gradient.clone()
        strips.append(strip)

    Muon([matrix], lr=0.1, bf16=False).step()
    torch.optim.Muon(strips, lr=0.1, adjust_lr_fn="match_rms_adamw").step()

    assert (matrix - torch.cat(strips)).norm() < MUON_TOLERANCE * matrix.norm()


def test_orthogonalize_takes_singular_values_near_1_and_keeps_zero_matrix():
    U = torch.linalg.qr(torch.randn(40, 10)).Q
    V = torch.linalg.qr(torch.randn(10, 10)).Q
    singular_values = torch.logspace(-3, 0, 10)
    matrix = U * singular_values @ V.T
    matrices = torch.stack([matrix, torch.zeros_like(matrix)])

    actual, actual_for_zero = orthogonalize(matrices, use_bf16=False)

    assert torch.linalg.matrix_norm(actual - U @ V.T, ord=2) < 0.25
    assert not actual_for_zero.any()


@pytest.mark.parametrize(("row_count", "column_count"), [(64, 64), (256, 64), (64, 1536)])
def test_orthogonalize_does_not_diverge_in_bf16(row_count, column_count):
    # With entries of one magnitude, rounding errors add up. A weighted sum of two such matrices
    # of rank 1 can have any singular value up to 1.
    columns = torch.randn(2, 200, row_count, 1).sign()
    rows = torch.randn(2, 200, 1, column_count).sign()
    first_terms, second_terms = columns * rows
    matrices = first_terms + torch.rand(200, 1, 1) ** 3 * second_terms

    orthogonalized = orthogonalize(matrices, use_bf16=True)

    assert torch.linalg.matrix_norm(orthogonalized, ord=2).max() < 1.5


def test_lars_matches_timm():
    def build_timm_lars(parameters):
        matrix, bias = parameters
        groups = [{"params": [matrix], "always_adapt": True}, {"params": [bias]}]
        return timm.optim.Lars(groups, lr=2, momentum=0.9)

    shapes = [(5, 4), (5,)]

    actual = compute_updates(partial(Lars, lr=2), shapes)
    expected = compute_updates(build_timm_lars, shapes)

    torch.testing.assert_close(actual, expected)


def test_lion_matches_timm():
    shapes = [(5, 4), (5,)]
    options = {"lr": 0.1, "weight_decay": 0.5}

    actual = compute_updates(partial(Lion, **options), shapes)
    expected = compute_updates(partial(timm.optim.Lion, **options), shapes)

    torch.testing.assert_close(actual, expected)


def test_lamb_with_gradient_clipping_matches_timm():
    model = nn.Sequential(nn.Linear(4, 5), nn.Linear(5, 3))
    optimizer = make_optimizer(model, "lamb", lr=1.0, weight_decay=0.01, beta2=0.999)
    set_lr(optimizer, 0.1)
    timm_model = copy.deepcopy(model)
    timm_groups = [
        {"params": [layer.weight for layer in timm_model]},
        {"params": [layer.bias for layer in timm_model], "weight_decay": 0},
    ]
    timm_optimizer = timm.optim.Lamb(timm_groups, lr=0.1)  # it clips the gradients itself
    parameter_pairs = list(zip(model.parameters(), timm_model.parameters(), strict=True))

    for gradient_scale in (5, 0.01, 1, 3):
        for parameter, timm_parameter in parameter_pairs:
            parameter.grad = gradient_scale * torch.randn_like(parameter)
            timm_parameter.grad = parameter.grad.clone()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        timm_optimizer.step()

        torch.testing.assert_close(model.state_dict(), timm_model.state_dict())


@pytest.mark.parametrize("optimizer_name", ["muon", "adamw", "lamb", "lars", "lion"])
def test_zero_initialized_matrix_gets_updates_of_normal_size(optimizer_name):
    initial_random_matrix = 0.02 * torch.randn(32, 32)
    matrices = nn.ParameterList([torch.zeros(32, 32), initial_random_matrix.clone()])
    model = nn.ModuleDict({"transformer": nn.ModuleDict({"blocks": matrices})})
    optimizer = make_optimizer(model, optimizer_name, lr=1.0, weight_decay=0.01, beta2=0.99)
    gradient = torch.randn(32, 32)

    for step in range(50):
        set_lr(optimizer, 1e-3 * (step + 1) / 50)  # warmup makes the first step tiny
        for matrix in matrices:
            matrix.grad = gradient.clone()
        optimizer.step()

    zero_matrix_update = matrices[0].norm()
    random_matrix_update = (matrices[1] - initial_random_matrix).norm()
    assert 0.8 < zero_matrix_update / random_matrix_update < 1.25


def find_parameter_group(optimizer, parameter):
    """Return the group of `parameter`, which must be in exactly one."""
    matching_groups = []
    for group in optimizer.param_groups:
        if any(member is parameter for member in group["params"]):
            matching_groups.append(group)
    assert len(matching_groups) == 1
    return matching_groups[0]


@pytest.mark.parametrize(("optimizer_name", "muon_matrix_count"), [("adamw", 0), ("muon", 4 * 48)])
def test_parameter_groups_have_layer_wise_lr_and_weight_decay(optimizer_name, muon_matrix_count):
    image_config = ImageConfig(size=8, patch=4, mean=(0,), std=(1,))
    model = Classifier(ImageEncoder(Config(depth=48, width=8, heads=2), image_config), 3)
    cfg = finetune.Settings(layer_decay=0.65, damp_depth=False)

    optimizer = make_optimizer(
        model,
        optimizer_name,
        lr=1.0,
        weight_decay=0.05,
        beta2=0.999,
        get_lr_scale=partial(finetune.get_layer_lr_scale, cfg=cfg, depth=48),
        no_decay=["encoder.positions"],
    )
    set_lr(optimizer, 2e-3)

    groups = {}
    for name, parameter in model.named_parameters():
        groups[name] = find_parameter_group(optimizer, parameter)
    for name, distance_from_head, weight_decay in [
        ("head.weight", 0, 0.05),
        ("norm.weight", 0, 0),
        ("encoder.transformer.blocks.47.mlp.up.weight", 1, 0.05),
        ("encoder.transformer.blocks.0.attention.qkv.bias", 48, 0),
        ("encoder.embed.weight", 49, 0.05),
        ("encoder.positions", 49, 0),
    ]:
        assert groups[name]["lr"] == pytest.approx(2e-3 * 0.65**distance_from_head, abs=0)
        assert groups[name]["weight_decay"] == weight_decay
    muon_names = [name for name, group in groups.items() if "betas" not in group]
    assert len(muon_names) == muon_matrix_count


@parametrize_script
def test_linear_schedule_decays_to_final_lr(script):
    cfg = script.Settings(steps=100, warmup=0.1, lr=2.0, final_lr=0.5, schedule="linear")

    assert script.get_lr(70, cfg) == pytest.approx(1.0)


@parametrize_script
def test_cosine_schedule_warms_up_and_then_matches_torch(script):
    cfg = script.Settings(steps=100, warmup=0.1, lr=2.0, final_lr=0.5, schedule="cosine")
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=2.0)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, T_max=90, eta_min=0.5)

    assert [script.get_lr(step, cfg) for step in (0, 4, 9)] == pytest.approx([0.2, 1.0, 2.0])
    for step in range(10, 100):
        assert script.get_lr(step, cfg) == pytest.approx(scheduler.get_last_lr()[0])
        optimizer.step()
        scheduler.step()
