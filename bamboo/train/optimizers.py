"""Building the optimizer that --optimizer names. A script may use any of torch's instead."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Literal

from torch import Tensor, nn
from torch.optim import AdamW, Optimizer

from bamboo.train.update_rules import MOMENTUM, Lamb, Lars, Lion, Muon, ParameterGroup

OptimizerName = Literal["muon", "adamw", "lamb", "lars", "lion"]


def set_lr(optimizer: Optimizer, lr: float) -> None:
    """Set each parameter group's learning rate to `lr` times the group's own scale."""
    for group in optimizer.param_groups:
        group["lr"] = lr * group.get("lr_scale", 1.0)


def get_lr_factor(optimizer: str, width: int, adamw_factor: float) -> float:
    """Return the learning rate for `optimizer` and `width`, as a multiple of Muon's at width 64.

    `adamw_factor` is the multiple that tuning found for AdamW at width 64. The learning rate
    decreases with the width so that an update keeps its spectral norm.
    """
    if optimizer == "muon":
        return math.sqrt(64 / width)
    if optimizer == "lars":  # its update is 0.001 of a matrix's norm, at any width
        return 150 * adamw_factor
    factor = adamw_factor * 64 / width
    if optimizer == "lion":
        return factor / 5  # a sign update is larger than Adam's
    return factor


def get_depth_lr_scale(name: str, parameter: Tensor, depth: int) -> float:
    """Return a learning-rate scale that keeps an update's effect from growing with `depth`.

    The biases and norms of all blocks shift the hidden state the same way, so their updates add
    linearly. Those of the output projections add like a random walk.
    """
    if ".blocks." not in name:
        return 1.0
    if parameter.ndim <= 1:
        return min(1.0, 2 / depth)
    if name.endswith("out.weight"):
        return min(1.0, math.sqrt(2 / depth))
    return 1.0


def make_optimizer(
    model: nn.Module,
    optimizer_name: OptimizerName,
    *,
    lr: float,
    weight_decay: float,
    beta2: float,
    use_bf16: bool = False,  # for Muon's matrix products
    get_lr_scale: Callable[[str, Tensor], float] | None = None,  # of a named parameter
    no_decay: Sequence[str] = (),  # parameter names; biases and norms are never decayed
) -> Optimizer:
    """Muon takes only the blocks' weight matrices, and leaves the other parameters to AdamW."""
    # For each optimizer, its parameters by (weight decay, learning-rate scale)
    assignments: dict[str, dict[tuple[float, float], list[Tensor]]] = defaultdict(dict)
    for name, parameter in model.named_parameters():
        if not parameter.requires_grad:
            continue
        is_block_matrix = parameter.ndim == 2 and ".blocks." in name
        assigned_name = optimizer_name
        if optimizer_name == "muon" and not is_block_matrix:
            assigned_name = "adamw"
        is_decayed = parameter.ndim > 1 and name not in no_decay
        decay = weight_decay if is_decayed else 0.0
        scale = get_lr_scale(name, parameter) if get_lr_scale else 1.0
        assignments[assigned_name].setdefault((decay, scale), []).append(parameter)

    constructors: dict[str, Callable[[list[ParameterGroup]], Optimizer]] = {
        "muon": partial(Muon, bf16=use_bf16),
        "adamw": partial(AdamW, betas=(MOMENTUM, beta2), fused=True),
        "lamb": partial(Lamb, betas=(MOMENTUM, beta2)),
        "lars": Lars,
        "lion": Lion,
    }
    optimizers = []
    for name, parameters_by_setting in assignments.items():
        groups = [
            {"params": parameters, "lr": lr * scale, "weight_decay": decay, "lr_scale": scale}
            for (decay, scale), parameters in parameters_by_setting.items()
        ]
        optimizers.append(constructors[name](groups))
    return CombinedOptimizer(optimizers)


class CombinedOptimizer(Optimizer):
    """Several optimizers of disjoint parameters, used as one."""

    def __init__(self, optimizers: list[Optimizer]) -> None:
        self.optimizers: dict[str, Optimizer] = {}
        super().__init__([*optimizer.param_groups for optimizer in optimizers], {})
        self.optimizers = {type(optimizer).__name__: optimizer for optimizer in optimizers}

    def sync_param_groups(self) -> None:
        """Make `param_groups` and `state` show those of all the optimizers."""
        self.param_groups = [*optimizer.param_groups for optimizer in self.optimizers.values()]
        for optimizer in self.optimizers.values():
            self.state.update(optimizer.state)

    def add_param_group(self, param_group: ParameterGroup) -> None:
        """Add the group to AdamW, which takes any shape, or else to the only optimizer."""
        if not self.optimizers:  # the constructor's groups have their optimizers already
            self.param_groups.append(param_group)
            return
        first_optimizer = next(iter(self.optimizers.values()))
        self.optimizers.get("AdamW", first_optimizer).add_param_group(param_group)
        self.sync_param_groups()

    def step(self) -> None:  # type: ignore[override]
        for optimizer in self.optimizers.values():
            optimizer.step()
        if len(self.state) < sum(len(optimizer.state) for optimizer in self.optimizers.values()):
            self.sync_param_groups()

    def state_dict(self) -> dict[str, Any]:
        return {name: optimizer.state_dict() for name, optimizer in self.optimizers.items()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        for name, optimizer in self.optimizers.items():
            optimizer.load_state_dict(state_dict[name])
        self.sync_param_groups()
