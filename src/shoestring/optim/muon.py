"""Muon (Jordan et al., 2024): momentum, made nearly orthogonal before each step."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shoestring.kernels.build import serve_product
from shoestring.kernels.optimizers import orthogonalised
from shoestring.optim.base import OptimizerSpec
from shoestring.optim.groups import Group
from shoestring.protocols import Region
from shoestring.settings.schema import OptimizerSettings

_STACK_ELEMENTS = 2**25  # bounds the memory that one batch of matrices takes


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


class _Kind(NamedTuple):
    """Matrices of one kind are stepped together, since small products are mostly overhead."""

    shape: torch.Size
    lr: float
    weight_decay: float
    momentum: float


class Muon(torch.optim.Optimizer):
    """m ← μm + (1−μ)g;  w ← (1−ηλ)w − η·√max(1, out/in)·orthogonalise((1−μ)g + μm)

    A group's `parts` gives the rows of the matrices that each weight holds, one above another.
    Over the first `ramp` updates μ rises from 0.85, since early gradients soon go stale.
    """

    has_costly_step = True  # so under DDP the processes share it out
    moments = ("momentum",)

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
        for weight, _ in self._with_gradients():
            if not self.state[weight]:
                self.state[weight].update(step=0, momentum=torch.zeros_like(weight))
        for kind, (matrices, gradients, momenta) in self._stacks():
            torch._foreach_lerp_(momenta, gradients, 1 - kind.momentum)
            steps = self._steps(kind, gradients, momenta)
            if kind.weight_decay:
                torch._foreach_mul_(matrices, 1 - kind.lr * kind.weight_decay)
            rate = kind.lr * max(1, kind.shape[0] / kind.shape[1]) ** 0.5
            torch._foreach_sub_(matrices, steps.unbind(), alpha=rate)
        for weight, _ in self._with_gradients():
            self.state[weight]["step"] += 1

    def regions(self) -> list[Region]:
        return [(self, "orthogonalised")]

    @torch.no_grad()
    def rehearse(self) -> None:
        for kind, (_, gradients, _) in self._stacks():
            self._steps(kind, gradients, gradients)

    def orthogonalised(self, directions: Tensor) -> Tensor:
        """Of matrices that may be wide or tall."""
        is_shared_out = directions.is_cpu and 2 * len(directions) >= torch.get_num_threads()
        if is_shared_out and serve_product(directions, directions[0], self._dtype):
            return orthogonalised(directions, _ROUNDS[self._rounds], self._dtype)
        x, is_tall = directions.to(self._dtype), directions.shape[1] > directions.shape[2]
        x = orthogonalise(x.mT.contiguous() if is_tall else x, self._rounds)
        return (x.mT if is_tall else x).contiguous().to(directions.dtype)

    def _steps(self, kind: _Kind, gradients: list[Tensor], momenta: list[Tensor]) -> Tensor:
        return self.orthogonalised(
            torch.stack(gradients).lerp_(torch.stack(momenta), kind.momentum)
        )

    def _with_gradients(self) -> list[tuple[Tensor, Group]]:
        return [
            (w, each) for each in self.param_groups for w in each["params"] if w.grad is not None
        ]

    def _stacks(self) -> Iterator[tuple[_Kind, list[list[Tensor]]]]:
        """Lists of matrices, of their gradients and of their momenta."""
        by_kind = defaultdict(list)
        for weight, group in self._with_gradients():
            state, momentum = self.state.get(weight, {}), group["momentum"]
            if (step := state.get("step", 0)) < self._ramp and momentum > 0.85:
                momentum = 0.85 + (momentum - 0.85) * step / self._ramp
            assert weight.grad is not None
            tensors = (weight, weight.grad, state.get("momentum", weight.grad))
            for parts in zip(*(t.split(group["parts"] or len(t)) for t in tensors), strict=True):
                kind = _Kind(parts[0].shape, group["lr"], group["weight_decay"], momentum)
                by_kind[kind].append(parts)
        for kind, alike in by_kind.items():
            count = max(1, _STACK_ELEMENTS // kind.shape.numel())
            for start in range(0, len(alike), count):
                yield kind, [*map(list, zip(*alike[start : start + count], strict=True))]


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
