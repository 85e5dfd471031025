"""Muon (Jordan et al., 2024): momentum, made nearly orthogonal before each step."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from shoestring.optim.base import OptimizerSpec
from shoestring.optim.groups import Group
from shoestring.settings.schema import OptimizerSettings

_STACK_ELEMENTS = 2**24  # bounds the memory that one batch of matrices takes


# (a, b, c) for each round. The five are Jordan's. Each of the three is the polynomial nearest to 1
# on what the last one left (Amsel et al., 2025), and they take 0.01-1 to within 0.3 of 1.
_ROUNDS = {
    5: [(3.4445, -4.775, 2.0315)] * 5,
    3: [(7.9424, -22.2873, 15.8239), (3.6168, -2.6555, 0.5127), (2.6681, -1.9508, 0.4363)],
}


def orthogonalise(matrices: Tensor, rounds: int = 5) -> Tensor:
    """Push the singular values of [count, rows ≤ columns] matrices towards 1.

    Rounds of X ← aX + (bA + cA²)X with A = XXᵀ, from X scaled to unit norm.
    """
    x = matrices / (matrices.norm(dim=(1, 2), keepdim=True) + 1e-7)
    for a, b, c in _ROUNDS[rounds]:
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


class Muon(torch.optim.Optimizer):
    """m ← μm + (1−μ)g;  w ← (1−ηλ)w − η·√max(1, out/in)·orthogonalise((1−μ)g + μm)

    A group's `parts` gives the rows of the matrices that each weight holds, one above another.
    Over the first `ramp` updates μ rises from 0.85, since early gradients soon go stale.
    """

    has_costly_step = True  # so under DDP the processes share it out

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 0.02,
        momentum: float = 0.95,
        weight_decay: float = 0.0,
        ramp: int = 0,
        rounds: int = 5,
        dtype: torch.dtype = torch.float32,
    ) -> None:
        defaults = {"lr": lr, "momentum": momentum, "weight_decay": weight_decay, "parts": None}
        super().__init__(params, defaults)
        self._ramp, self._rounds, self._dtype = ramp, rounds, dtype

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        # Small products are mostly overhead, so matrices of one shape go through together.
        by_shape = defaultdict(list)
        for group in self.param_groups:
            for weight in (weight for weight in group["params"] if weight.grad is not None):
                if group["weight_decay"]:
                    weight.mul_(1 - group["lr"] * group["weight_decay"])
                parts = group["parts"] or len(weight)
                directions = self._direction(weight, group["momentum"]).split(parts)
                for matrix, direction in zip(weight.split(parts), directions, strict=True):
                    rate = group["lr"] * max(1, matrix.shape[0] / matrix.shape[1]) ** 0.5
                    if matrix.shape[0] > matrix.shape[1]:
                        matrix, direction = matrix.T, direction.T
                    by_shape[matrix.shape].append((matrix, direction, rate))
        for shape, alike in by_shape.items():
            count = max(1, _STACK_ELEMENTS // shape.numel())
            for start in range(0, len(alike), count):
                matrices, directions, rates = zip(*alike[start : start + count], strict=True)
                steps = orthogonalise(torch.stack(directions), self._rounds)
                for matrix, step, rate in zip(matrices, steps, rates, strict=True):
                    matrix.sub_(step, alpha=rate)

    def _direction(self, weight: Tensor, momentum: float) -> Tensor:
        assert weight.grad is not None
        state = self.state[weight]
        if not state:
            state.update(step=0, momentum=torch.zeros_like(weight))
        if state["step"] < self._ramp and momentum > 0.85:
            momentum = 0.85 + (momentum - 0.85) * state["step"] / self._ramp
        state["step"] += 1
        state["momentum"].lerp_(weight.grad, 1 - momentum)
        return weight.grad.lerp(state["momentum"], momentum).to(self._dtype)


def _build(groups: list[Group], s: OptimizerSettings, dtype: torch.dtype) -> Muon:
    dtype = torch.float32 if dtype == torch.float16 else dtype  # too narrow a range to iterate in
    return Muon(groups, momentum=s.momentum, ramp=200, rounds=s.rounds, dtype=dtype)


# The betas and epsilon are those of the AdamW beside it.
MUON = OptimizerSpec(
    _build,
    lr=2e-2,
    beta1=0.8,
    beta2=0.99,
    epsilon=1e-10,
    moments=1,
    matrices_only=True,
    spectral=True,
)
