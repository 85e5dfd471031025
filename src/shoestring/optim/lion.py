"""Lion (Chen et al., 2023): the sign of a momentum."""

import torch
from torch import Tensor

from shoestring.optim.base import OptimizerSpec, PerMatrixOptimizer, State, decay_and_step
from shoestring.optim.groups import Group
from shoestring.settings.schema import OptimizerSettings


class Lion(PerMatrixOptimizer):
    """Lion moves every weight by the same amount, in the direction of its momentum.

    w ← (1−ηλ)w − η·sign(β1·m + (1−β1)g), and afterwards m ← β2·m + (1−β2)g
    """

    moments = ("mean",)

    def update(self, weight: Tensor, gradient: Tensor, state: State, group: Group) -> None:
        beta1, beta2 = group["betas"]
        decay_and_step(weight, state["mean"].lerp(gradient, 1 - beta1).sign_(), group)
        state["mean"].lerp_(gradient, 1 - beta2)


def _build_lion(groups: list[Group], settings: OptimizerSettings, _: torch.dtype) -> Lion:
    betas = (settings.beta1, settings.beta2)
    return Lion(groups, settings.lr, betas=betas, relative=settings.relative)


LION = OptimizerSpec(
    _build_lion,
    lr=1e-4,
    beta2=0.99,
    moments=1,
    pretraining_lr=2e-4,
    relative=lambda settings: settings.relative,
    relative_lr=0.004,
)
