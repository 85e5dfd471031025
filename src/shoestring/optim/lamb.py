"""LAMB (You et al., 2019): Adam's direction, at a length in proportion to the weight's."""

import torch
from torch import Tensor

from shoestring.optim.base import OptimizerSpec, PerMatrixOptimizer, State, advance_moments
from shoestring.optim.groups import Group


class Lamb(PerMatrixOptimizer):
    """u = m̂/(√v̂ + ε) + λw;  w ← w − η·(‖w‖/‖u‖)·u, with a ratio of 1 if either norm is 0"""

    moments = ("mean", "square")

    def update(self, weight: Tensor, gradient: Tensor, state: State, group: Group) -> None:
        first, second = advance_moments(gradient, state, group)
        divisor = state["square"].sqrt().mul_(first / second**0.5).add_(first * group["eps"])
        direction = (state["mean"] / divisor).add_(weight, alpha=group["weight_decay"])
        if group["weight_decay"] or not group["plain_undecayed"]:
            size, length = weight.norm(), direction.norm()
            direction.mul_(torch.where((size > 0) & (length > 0), size / length, 1.0))
        weight.sub_(direction, alpha=group["lr"])


LAMB = OptimizerSpec(
    lambda groups, s, _: Lamb(
        groups, s.lr, betas=(s.beta1, s.beta2), eps=s.epsilon, plain_undecayed=s.plain_undecayed
    ),
    lr=1e-2,
    epsilon=1e-6,
    relative=lambda _: True,
    width_power=0.25,
    plain_vectors=lambda s: s.plain_undecayed,
)
