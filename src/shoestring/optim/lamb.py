"""LAMB (You et al., 2019): Adam's direction, at a length in proportion to the weight's."""

import torch
from torch import Tensor

from shoestring.optim.base import OptimizerSpec, PerMatrixOptimizer, State, advance_moments
from shoestring.optim.groups import Group
from shoestring.settings.schema import OptimizerSettings


class Lamb(PerMatrixOptimizer):
    """LAMB scales Adam's step by the trust ratio, which is 1 if either norm is 0.

    u = m̂/(√v̂ + ε) + λw;  w ← w − η·(‖w‖/‖u‖)·u
    """

    moments = ("mean", "square")

    def update(self, weight: Tensor, gradient: Tensor, state: State, group: Group) -> None:
        mean_correction, square_correction = advance_moments(gradient, state, group)
        divisor = state["square"].sqrt().mul_(mean_correction / square_correction**0.5)
        divisor.add_(mean_correction * group["eps"])
        direction = (state["mean"] / divisor).add_(weight, alpha=group["weight_decay"])
        if group["weight_decay"] or not group["plain_undecayed"]:
            weight_norm = weight.norm()
            step_norm = direction.norm()
            has_ratio = (weight_norm > 0) & (step_norm > 0)
            direction.mul_(torch.where(has_ratio, weight_norm / step_norm, 1.0))
        weight.sub_(direction, alpha=group["lr"])


def _build_lamb(groups: list[Group], settings: OptimizerSettings, _: torch.dtype) -> Lamb:
    return Lamb(
        groups,
        settings.lr,
        betas=(settings.beta1, settings.beta2),
        eps=settings.epsilon,
        plain_undecayed=settings.plain_undecayed,
    )


LAMB = OptimizerSpec(
    _build_lamb,
    lr=1e-2,
    epsilon=1e-6,
    relative=lambda _: True,
    width_power=0.25,
    plain_vectors=lambda settings: settings.plain_undecayed,
)
