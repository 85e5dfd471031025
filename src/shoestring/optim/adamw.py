"""AdamW, Adafactor, and nanoT5's AdamW with Adafactor's scaling by the size of each weight."""

import torch
from torch import Tensor

from shoestring.optim.base import (
    ADAMW_LR,
    OptimizerSpec,
    PerMatrixOptimizer,
    State,
    advance_moments,
    floored_rms,
)
from shoestring.optim.groups import Group
from shoestring.settings.schema import OptimizerSettings


class AdamWScale(PerMatrixOptimizer):
    """AdamW whose step is in proportion to ρ(w), the root mean square of the weight.

    w ← w − η·ρ(w)·[√(1−β2ᵗ)/(1−β1ᵗ)]·m/(√v + ε), then w ← (1−ηλ)w
    """

    moments = ("mean", "square")

    def update(self, weight: Tensor, gradient: Tensor, state: State, group: Group) -> None:
        mean_correction, square_correction = advance_moments(gradient, state, group)
        divisor = state["square"].sqrt().add_(group["eps"]).div_(floored_rms(weight))
        rate = group["lr"] * square_correction**0.5 / mean_correction
        weight.addcdiv_(state["mean"], divisor, value=-rate)
        if group["weight_decay"]:
            weight.mul_(1 - group["lr"] * group["weight_decay"])


def _build_adamw(
    groups: list[Group], settings: OptimizerSettings, _: torch.dtype
) -> torch.optim.AdamW:
    betas = (settings.beta1, settings.beta2)
    return torch.optim.AdamW(groups, settings.lr, betas, settings.epsilon, fused=True)


def _build_adamw_scale(
    groups: list[Group], settings: OptimizerSettings, _: torch.dtype
) -> AdamWScale:
    betas = (settings.beta1, settings.beta2)
    return AdamWScale(groups, settings.lr, betas=betas, eps=settings.epsilon)


def _build_adafactor(groups: list[Group], *_: object) -> torch.optim.Adafactor:
    return torch.optim.Adafactor(groups, eps=(1e-15, 1e-3))


ADAMW = OptimizerSpec(_build_adamw, lr=ADAMW_LR)
ADAMWSCALE = OptimizerSpec(_build_adamw_scale, lr=2e-2, epsilon=1e-6, relative=lambda _: True)
ADAFACTOR = OptimizerSpec(_build_adafactor, lr=1e-2, moments=0, relative=lambda _: True)
