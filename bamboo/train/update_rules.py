"""The optimizers that we implement: Muon, Lion, LARS and LAMB."""

import math
from collections import defaultdict
from collections.abc import Sequence
from itertools import batched
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

ParameterGroup = dict[str, Any]
GroupedParameters = Sequence[tuple[Any, ParameterGroup]]  # each parameter with its group

MOMENTUM = 0.9
STRIP_ROWS = 64  # Muon orthogonalizes a large matrix in strips of this many rows
MAX_STACKED_ELEMENTS = 2**22  # bounds the memory of one batched Muon update
# Each (a, b, c) is the a s + b s^3 + c s^5 that comes closest to 1 over the range that the previous
# one leaves, with a 2% margin for rounding. All five take 0.0007 <= s <= 1 to within 0.25 of 1.
NEWTON_SCHULZ_COEFFICIENTS = [
    (8.318, -23.711, 16.912),
    (4.125, -2.946, 0.528),
    (3.978, -2.848, 0.517),
    (3.488, -2.516, 0.482),
    (2.523, -1.805, 0.409),
]


class BaseOptimizer(Optimizer):
    """`step` passes every parameter that has a gradient to the subclass's `update_parameters`."""

    def __init__(self, params: Any, **defaults: Any) -> None:
        super().__init__(params, {"lr": 1e-3, "weight_decay": 0.0, **defaults})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        parameters = []
        for group in self.param_groups:
            group["step"] = group.get("step", 0) + 1
            parameters += [(p, group) for p in group["params"] if p.grad is not None]
        self.update_parameters(parameters)

    def update_parameters(self, parameters: GroupedParameters) -> None:
        raise NotImplementedError

    def get_buffer(self, parameter: Tensor, name: str) -> Tensor:
        """Return the state `name` of `parameter`, which starts as zeros."""
        state = self.state[parameter]
        if name not in state:
            state[name] = torch.zeros_like(parameter)
        return state[name]

    def compute_trust_ratio(
        self, parameter: Tensor, update: Tensor, coefficient: float = 1.0
    ) -> Tensor:
        """Return coefficient x |parameter| / |update|, or 1 if either norm is 0.

        A matrix that starts near 0, as a classifier's head does, would stay there. It therefore
        counts as one with a std of 1, which gives LAMB the step size of Adam.
        """
        state = self.state[parameter]
        if "least_norm" not in state:
            is_zero = parameter.square().mean().sqrt() < 1e-4
            state["least_norm"] = is_zero * math.sqrt(parameter.numel())
        parameter_norm = parameter.norm().maximum(state["least_norm"])
        ratio = coefficient * parameter_norm / update.norm()
        return torch.where(ratio.isfinite() & (ratio > 0), ratio, 1.0)


class Muon(BaseOptimizer):
    """Momentum whose update has all of its singular values near 1 (Jordan et al., 2024).

    It is a cheaper torch.optim.Muon(momentum=0.9, adjust_lr_fn="match_rms_adamw"). It batches
    matrices of one shape, and each Newton-Schulz iteration has its own coefficients. The cost grows
    with the square of the shorter side, so a large matrix is orthogonalized strip by strip.
    """

    def update_parameters(self, parameters: GroupedParameters) -> None:
        by_shape = defaultdict(list)
        for parameter, group in parameters:
            by_shape[parameter.shape].append((parameter, group))
        for shape, same_shape in by_shape.items():
            stack_size = max(1, MAX_STACKED_ELEMENTS // shape.numel())
            for stack in batched(same_shape, stack_size, strict=False):
                self.update_stack(stack)

    def update_stack(self, stack: GroupedParameters) -> None:
        """A `torch.foreach` function applies one operation to a whole list of tensors."""
        matrices = [matrix for matrix, _ in stack]
        groups = [group for _, group in stack]
        gradients = [matrix.grad for matrix in matrices]
        velocities = [self.get_buffer(matrix, "velocity") for matrix in matrices]
        torch.foreach.lerp_(velocities, gradients, 1 - MOMENTUM)
        nesterov_updates = torch.foreach.lerp(gradients, velocities, MOMENTUM)

        row_count, column_count = matrices[0].shape
        strip_rows = row_count
        if min(row_count, column_count) > 2 * STRIP_ROWS and row_count % STRIP_ROWS == 0:
            strip_rows = STRIP_ROWS
        strips = torch.stack(nesterov_updates).view(-1, strip_rows, column_count)
        strips = orthogonalize(strips, self.defaults["bf16"])
        updates = strips.view(-1, row_count, column_count).unbind()

        # Match the usual RMS of AdamW's update, so that one learning rate suits both.
        scale = 0.2 * math.sqrt(max(strip_rows, column_count))
        step_sizes = [-group["lr"] * scale for group in groups]
        decay_factors = [1 - group["lr"] * group["weight_decay"] for group in groups]
        torch.foreach.mul_(updates, step_sizes)
        torch.foreach.mul_(matrices, decay_factors)
        torch.foreach.add_(matrices, updates)


def orthogonalize(matrices: Tensor, use_bf16: bool) -> Tensor:
    """Take a batch of matrices U S V^T to about U V^T, by Newton-Schulz iterations."""
    is_tall = matrices.shape[1] > matrices.shape[2]
    x = matrices / matrices.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)
    if use_bf16:
        x = x.bfloat16()
    for a, b, c in NEWTON_SCHULZ_COEFFICIENTS:  # each singular value s becomes a s + b s^3 + c s^5
        gram = x.mT @ x if is_tall else x @ x.mT  # the smaller of the two
        polynomial = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)  # P = b G + c G^2
        if is_tall:
            x = torch.baddbmm(x, x, polynomial, beta=a)  # a X + X P
        else:
            x = torch.baddbmm(x, polynomial, x, beta=a)  # a X + P X
    return x.to(matrices.dtype)


class Lion(BaseOptimizer):
    """Each weight moves by the learning rate, along its momentum's sign (Chen et al., 2023)."""

    def update_parameters(self, parameters: GroupedParameters) -> None:
        for parameter, group in parameters:
            momentum = self.get_buffer(parameter, "mean")
            direction = momentum.lerp(parameter.grad, 1 - MOMENTUM).sign_()
            parameter.mul_(1 - group["lr"] * group["weight_decay"])
            parameter.sub_(direction, alpha=group["lr"])
            momentum.lerp_(parameter.grad, 1 - 0.99)


class Lars(BaseOptimizer):
    """Momentum, with each matrix's gradient rescaled to 0.001 of its norm (You et al., 2017)."""

    def update_parameters(self, parameters: GroupedParameters) -> None:
        for parameter, group in parameters:
            update = parameter.grad + group["weight_decay"] * parameter
            if parameter.ndim > 1:
                update *= self.compute_trust_ratio(parameter, update, coefficient=0.001)
            velocity = self.get_buffer(parameter, "velocity")
            velocity.mul_(MOMENTUM).add_(update)
            parameter -= group["lr"] * velocity


class Lamb(BaseOptimizer):
    """Adam, with each decayed tensor's update rescaled to that tensor's norm (You et al., 2019)."""

    def update_parameters(self, parameters: GroupedParameters) -> None:
        for parameter, group in parameters:
            beta1, beta2 = group["betas"]
            first_moment = self.get_buffer(parameter, "mean")
            second_moment = self.get_buffer(parameter, "square")
            first_moment.lerp_(parameter.grad, 1 - beta1)
            second_moment.lerp_(parameter.grad.square(), 1 - beta2)

            first_corrected = first_moment / (1 - beta1 ** group["step"])
            second_corrected = second_moment / (1 - beta2 ** group["step"])
            update = first_corrected / (second_corrected.sqrt() + 1e-6)
            if group["weight_decay"]:
                update.add_(parameter, alpha=group["weight_decay"])
                update *= self.compute_trust_ratio(parameter, update)
            parameter -= group["lr"] * update
