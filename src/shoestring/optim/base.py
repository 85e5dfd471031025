"""The spec that registers an optimizer, and the parts that the hand-written ones share."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from shoestring.optim.groups import Group
from shoestring.settings.schema import OptimizerSettings

State = dict[str, Any]

ADAMW_LR = 1e-3
_LEAST_RMS = 1e-3  # so that a weight that starts at zero can move


@dataclass(frozen=True)
class OptimizerSpec:
    """A spec describes an optimizer to the rest of shoestring. It needs only `build` and `lr`."""

    build: Callable[[list[Group], OptimizerSettings, torch.dtype], torch.optim.Optimizer]
    lr: float  # the usual rate, for a model of about BERT's size
    beta1: float = 0.9
    beta2: float = 0.999
    epsilon: float = 1e-8
    moments: int = 2  # tensors of state for each weight, at least
    matrices_only: bool = False  # AdamW then steps the other weights
    spectral: bool = False  # the rate is a step's spectral norm, so it holds at any width
    pretraining_lr: float | None = None  # if it is not `lr`
    extra_passes: Callable[[OptimizerSettings], float] = lambda _: 0  # per update
    # For one whose steps are a share of each weight's own size:
    relative: Callable[[OptimizerSettings], bool] = lambda _: False
    relative_lr: float | None = None  # if it is not `lr`
    width_power: float = 0.45  # how fast the rate rises as the model gets narrower
    plain_vectors: Callable[[OptimizerSettings], bool] = lambda _: False  # they step as in Adam

    def defaults(self) -> dict[str, float]:
        """Return this optimizer's usual rate, betas and epsilon, by the names of their settings."""
        return {
            "optimizer.lr": self.lr,
            "optimizer.beta1": self.beta1,
            "optimizer.beta2": self.beta2,
            "optimizer.epsilon": self.epsilon,
        }


class PerMatrixOptimizer(torch.optim.Optimizer):
    """This base class steps each matrix of a fused weight on its own.

    A subclass names its tensors of state in `moments`, and writes `update`.
    """

    moments: tuple[str, ...] = ()

    def __init__(self, params: Iterable[Any], lr: float, **constants: Any) -> None:
        super().__init__(params, {"lr": lr, "weight_decay": 0.0, "parts": None, **constants})

    def update(self, weight: Tensor, gradient: Tensor, state: State, group: Group) -> None:
        """Step one matrix or vector in place, and advance its moments in `state`."""
        raise NotImplementedError

    def state_of(self, weight: Tensor) -> State:
        """Return a weight's state, whose moments start at zero."""
        state = self.state[weight]
        if "step" not in state:
            state.update({name: torch.zeros_like(weight) for name in self.moments}, step=0)
        return state

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        """Call `update` on each matrix of each weight that has a gradient."""
        for weight, gradient, group in weights_with_gradients(self):
            state = self.state_of(weight)
            state["step"] += 1
            tensors = [weight, gradient, *(state[name] for name in self.moments)]
            for part, part_gradient, *moments in split_fused(tensors, group):
                part_state = state | dict(zip(self.moments, moments, strict=True))
                self.update(part, part_gradient, part_state, group)


def weights_with_gradients(optimizer: torch.optim.Optimizer) -> list[tuple[Tensor, Tensor, Group]]:
    """Return each weight that has a gradient, with that gradient and its parameter group."""
    found = []
    for group in optimizer.param_groups:
        for weight in group["params"]:
            if weight.grad is not None:
                found.append((weight, weight.grad, group))
    return found


def split_fused(tensors: list[Tensor], group: Group) -> list[tuple[Tensor, ...]]:
    """Return, for each matrix in a fused weight, its rows of each of the tensors."""
    if not group["parts"]:
        return [tuple(tensors)]
    pieces = [tensor.split(group["parts"]) for tensor in tensors]
    return list(zip(*pieces, strict=True))


def floored_rms(weight: Tensor) -> Tensor:
    """Return ρ(w) = max(1e-3, RMS(w)), the size to which a relative step is scaled."""
    return (weight.norm() / weight.numel() ** 0.5).clamp(min=_LEAST_RMS)


def advance_moments(gradient: Tensor, state: State, group: Group) -> tuple[float, float]:
    """Advance Adam's moments, and return their bias corrections 1 − β1ᵗ and 1 − β2ᵗ.

    m ← β1·m + (1−β1)g and v ← β2·v + (1−β2)g²
    """
    beta1, beta2 = group["betas"]
    state["mean"].lerp_(gradient, 1 - beta1)
    state["square"].mul_(beta2).addcmul_(gradient, gradient, value=1 - beta2)
    return 1 - beta1 ** state["step"], 1 - beta2 ** state["step"]


def decay_and_step(weight: Tensor, direction: Tensor, group: Group) -> None:
    """Apply w ← (1−ηλ)w − η·direction. In a `relative` group the direction is scaled by ρ(w)."""
    if group["relative"]:
        direction.mul_(floored_rms(weight))
    weight.mul_(1 - group["lr"] * group["weight_decay"]).sub_(direction, alpha=group["lr"])
