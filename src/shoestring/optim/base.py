"""What an optimizer says of itself, and what the hand-written ones share."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from shoestring.optim.groups import Group
from shoestring.settings.schema import OptimizerSettings

State = dict[str, Any]


ADAMW_LR = 1e-3


@dataclass(frozen=True)
class OptimizerSpec:
    """All that the rest of shoestring knows of an optimizer. Only `build` and `lr` are needed."""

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
        return {f"optimizer.{k}": getattr(self, k) for k in ("lr", "beta1", "beta2", "epsilon")}


class PerMatrixOptimizer(torch.optim.Optimizer):
    """Steps each matrix of a fused weight on its own, with the tensors named in `moments`."""

    moments: tuple[str, ...] = ()

    def __init__(self, params: Iterable[Any], lr: float, **constants: Any) -> None:
        super().__init__(params, {"lr": lr, "weight_decay": 0.0, "parts": None, **constants})

    def update(self, weight: Tensor, gradient: Tensor, state: State, group: Group) -> None:
        raise NotImplementedError

    def state_of(self, weight: Tensor) -> State:
        state = self.state[weight]
        if "step" not in state:
            state.update({name: torch.zeros_like(weight) for name in self.moments}, step=0)
        return state

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for weight in (weight for weight in group["params"] if weight.grad is not None):
                state = self.state_of(weight)
                state["step"] += 1
                tensors = [weight, weight.grad, *(state[name] for name in self.moments)]
                split = (t.split(group["parts"]) if group["parts"] else [t] for t in tensors)
                for part, gradient, *moments in zip(*split, strict=True):
                    own = dict(zip(self.moments, moments, strict=True))
                    self.update(part, gradient, state | own, group)


def own_size(weight: Tensor) -> Tensor:
    """ρ(w) = max(1e-3, RMS(w))"""
    return (weight.norm() / weight.numel() ** 0.5).clamp(min=1e-3)


def advance_moments(gradient: Tensor, state: State, group: Group) -> tuple[float, float]:
    """Adam's m ← β1·m + (1−β1)g and v ← β2·v + (1−β2)g². Returns 1 − β1ᵗ and 1 − β2ᵗ."""
    beta1, beta2 = group["betas"]
    state["mean"].lerp_(gradient, 1 - beta1)
    state["square"].mul_(beta2).addcmul_(gradient, gradient, value=1 - beta2)
    return 1 - beta1 ** state["step"], 1 - beta2 ** state["step"]


def decay_and_step(weight: Tensor, direction: Tensor, group: Group) -> None:
    """w ← (1−ηλ)w − η·direction, which is scaled by ρ(w) in a `relative` group."""
    if group["relative"]:
        direction.mul_(own_size(weight))
    weight.mul_(1 - group["lr"] * group["weight_decay"]).sub_(direction, alpha=group["lr"])
