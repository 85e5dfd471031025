"""Sophia-G (Liu et al., 2023): steps that are shortened where the loss is sharply curved."""

import torch
from torch import Tensor

from shoestring.optim.base import (
    OptimizerSpec,
    PerMatrixOptimizer,
    State,
    decay_and_step,
    weights_with_gradients,
)
from shoestring.optim.groups import Group
from shoestring.settings.schema import OptimizerSettings


class Sophia(PerMatrixOptimizer):
    """Sophia divides the momentum by the curvature h, and clips the result.

    m ← β1·m + (1−β1)g;  w ← (1−ηλ)w − η·sign(m)·min(1, |m|/(r·B·h + 1e-15))

    The state holds B·h, since the number of targets B changes from one batch to the next.
    """

    moments = ("mean", "curvature")

    def update(self, weight: Tensor, gradient: Tensor, state: State, group: Group) -> None:
        state["mean"].lerp_(gradient, 1 - group["betas"][0])
        ratio = state["mean"] / state["curvature"].mul(group["rho"]).add_(1e-15)
        decay_and_step(weight, ratio.clamp_(-1, 1), group)

    def wants_curvature(self, step: int) -> bool:
        """Tell whether this update is one at which the curvature is estimated afresh."""
        return step > 0 and step % self.defaults["every"] == 0

    @torch.no_grad()
    def note_curvature(self, targets: float) -> None:
        """Advance h ← β2·h + (1−β2)ĝ², from gradients ĝ of labels that the model itself drew."""
        for weight, gradient, group in weights_with_gradients(self):
            beta = group["betas"][1]
            curvature = self.state_of(weight)["curvature"].mul_(beta)
            curvature.addcmul_(gradient, gradient, value=(1 - beta) * targets)


def _build_sophia(groups: list[Group], settings: OptimizerSettings, _: torch.dtype) -> Sophia:
    return Sophia(
        groups,
        settings.lr,
        betas=(settings.beta1, settings.beta2),
        relative=settings.relative,
        rho=settings.rho,
        every=settings.curvature_every,
    )


SOPHIA = OptimizerSpec(
    _build_sophia,
    lr=5e-4,
    beta1=0.965,
    beta2=0.99,
    extra_passes=lambda settings: 1 / settings.curvature_every,
    relative=lambda settings: settings.relative,
    relative_lr=0.01,
)
