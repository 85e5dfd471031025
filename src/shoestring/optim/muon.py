"""Muon (Jordan et al., 2024): momentum, made nearly orthogonal before each step."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shoestring.kernels.build import serve_product
from shoestring.kernels.optimizers import orthogonalised
from shoestring.optim.base import OptimizerSpec, split_fused, weights_with_gradients
from shoestring.optim.groups import Group
from shoestring.protocols import Region
from shoestring.settings.schema import OptimizerSettings

_STACK_ELEMENTS = 2**25  # bounds the memory that one batch of matrices takes
_FIRST_MOMENTUM = 0.85
_RAMP_UPDATES = 200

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


class _Stack(NamedTuple):
    """A stack holds matrices of one kind, with the gradient and the momentum of each."""

    kind: _Kind
    matrices: list[Tensor]
    gradients: list[Tensor]
    momenta: list[Tensor]


class Muon(torch.optim.Optimizer):
    """Muon steps each matrix along its Nesterov momentum, made nearly orthogonal.

    m ← μm + (1−μ)g;  w ← (1−ηλ)w − η·√max(1, out/in)·orthogonalise((1−μ)g + μm)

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
        self._ramp = ramp
        self._rounds = rounds
        self._dtype = dtype

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        """Step every weight that has a gradient, a stack of like matrices at a time."""
        stepped = [weight for weight, _, _ in weights_with_gradients(self)]
        for weight in stepped:
            if not self.state[weight]:
                self.state[weight].update(step=0, momentum=torch.zeros_like(weight))
        for kind, matrices, gradients, momenta in self._stack_matrices():
            torch._foreach_lerp_(momenta, gradients, 1 - kind.momentum)
            directions = self._find_directions(gradients, momenta, kind.momentum)
            if kind.weight_decay:
                torch._foreach_mul_(matrices, 1 - kind.lr * kind.weight_decay)
            rate = kind.lr * max(1, kind.shape[0] / kind.shape[1]) ** 0.5
            torch._foreach_sub_(matrices, directions.unbind(), alpha=rate)
        for weight in stepped:
            self.state[weight]["step"] += 1

    def regions(self) -> list[Region]:
        """Return the methods that are worth compiling."""
        return [(self, "orthogonalised")]

    @torch.no_grad()
    def rehearse(self) -> None:
        """Run each shape of stack once, so that it is compiled. No weight or state changes."""
        for stack in self._stack_matrices():
            self._find_directions(stack.gradients, stack.gradients, stack.kind.momentum)

    def orthogonalised(self, directions: Tensor) -> Tensor:
        """Return a stack of wide or tall matrices, each made nearly orthogonal."""
        fills_the_threads = directions.is_cpu and 2 * len(directions) >= torch.get_num_threads()
        if fills_the_threads and serve_product(directions, directions[0], self._dtype):
            return orthogonalised(directions, _ROUNDS[self._rounds], self._dtype)
        matrices = directions.to(self._dtype)
        is_tall = matrices.shape[1] > matrices.shape[2]
        if is_tall:
            matrices = orthogonalise(matrices.mT.contiguous(), self._rounds).mT
        else:
            matrices = orthogonalise(matrices, self._rounds)
        return matrices.contiguous().to(directions.dtype)

    def _find_directions(
        self, gradients: list[Tensor], momenta: list[Tensor], momentum: float
    ) -> Tensor:
        """Return orthogonalise((1−μ)g + μm) for each matrix, as one stacked tensor."""
        return self.orthogonalised(torch.stack(gradients).lerp_(torch.stack(momenta), momentum))

    def _ramp_momentum(self, final: float, step: int) -> float:
        """Return μ for a weight that has had `step` updates, on its way up to `final`."""
        if step >= self._ramp or final <= _FIRST_MOMENTUM:
            return final
        return _FIRST_MOMENTUM + (final - _FIRST_MOMENTUM) * step / self._ramp

    def _stack_matrices(self) -> Iterator[_Stack]:
        """Yield the matrices that have gradients, in stacks of one kind and of bounded size."""
        by_kind = defaultdict(list)
        for weight, gradient, group in weights_with_gradients(self):
            state = self.state.get(weight, {})  # which is empty in a rehearsal
            momentum = self._ramp_momentum(group["momentum"], state.get("step", 0))
            for parts in split_fused([weight, gradient, state.get("momentum", gradient)], group):
                kind = _Kind(parts[0].shape, group["lr"], group["weight_decay"], momentum)
                by_kind[kind].append(parts)
        for kind, alike in by_kind.items():
            count = max(1, _STACK_ELEMENTS // kind.shape.numel())
            for start in range(0, len(alike), count):
                matrices, gradients, momenta = zip(*alike[start : start + count], strict=True)
                yield _Stack(kind, list(matrices), list(gradients), list(momenta))


def _build_muon(groups: list[Group], settings: OptimizerSettings, dtype: torch.dtype) -> Muon:
    if dtype == torch.float16:  # too narrow a range to iterate in
        dtype = torch.float32
    return Muon(
        groups, momentum=settings.momentum, ramp=_RAMP_UPDATES, rounds=settings.rounds, dtype=dtype
    )


# The betas and epsilon are those of the AdamW beside it.
MUON = OptimizerSpec(
    _build_muon,
    lr=2e-2,
    beta1=0.8,
    beta2=0.99,
    epsilon=1e-10,
    moments=1,
    matrices_only=True,
    spectral=True,
)
