"""AdamW, Adafactor, and nanoT5's AdamW with Adafactor's scaling by the size of each weight."""

import torch
from torch import Tensor

from shoestring.optim.base import (
    ADAMW_LR,
    OptimizerSpec,
    PerMatrixOptimizer,
    State,
    advance_moments,
    own_size,
)
from shoestring.optim.groups import Group


class AdamWScale(PerMatrixOptimizer):
    """w ← w − η·ρ(w)·[√(1−β2ᵗ)/(1−β1ᵗ)]·m/(√v + ε), then w ← (1−ηλ)w"""

    moments = ("mean", "square")

    def update(self, weight: Tensor, gradient: Tensor, state: State, group: Group) -> None:
        first, second = advance_moments(gradient, state, group)
        divisor = state["square"].sqrt().add_(group["eps"]).div_(own_size(weight))
        weight.addcdiv_(state["mean"], divisor, value=-group["lr"] * second**0.5 / first)
        if group["weight_decay"]:
            weight.mul_(1 - group["lr"] * group["weight_decay"])


ADAMW = OptimizerSpec(
    lambda groups, s, _: torch.optim.AdamW(groups, s.lr, (s.beta1, s.beta2), s.epsilon, fused=True),
    lr=ADAMW_LR,
)
ADAMWSCALE = OptimizerSpec(
    lambda groups, s, _: AdamWScale(groups, s.lr, betas=(s.beta1, s.beta2), eps=s.epsilon),
    lr=2e-2,
    epsilon=1e-6,
    relative=lambda _: True,
)
ADAFACTOR = OptimizerSpec(
    lambda groups, *_: torch.optim.Adafactor(groups, eps=(1e-15, 1e-3)),
    lr=1e-2,
    moments=0,
    relative=lambda _: True,
)
