"""Sophia-G (Liu et al., 2023): steps that are shortened where the loss is sharply curved."""

import torch
from torch import Tensor

from shoestring.optim.base import OptimizerSpec, PerMatrixOptimizer, State, decay_and_step
from shoestring.optim.groups import Group


class Sophia(PerMatrixOptimizer):
    """m ← β1·m + (1−β1)g;  w ← (1−ηλ)w − η·sign(m)·min(1, |m|/(r·B·h + 1e-15))

    The state holds B·h, since the number of targets B changes from one batch to the next.
    """

    moments = ("mean", "curvature")

    def update(self, weight: Tensor, gradient: Tensor, state: State, group: Group) -> None:
        state["mean"].lerp_(gradient, 1 - group["betas"][0])
        ratio = state["mean"] / state["curvature"].mul(group["rho"]).add_(1e-15)
        decay_and_step(weight, ratio.clamp_(-1, 1), group)

    def wants_curvature(self, step: int) -> bool:
        return step > 0 and step % self.defaults["every"] == 0

    @torch.no_grad()
    def note_curvature(self, targets: float) -> None:
        """h ← β2·h + (1−β2)ĝ², where the gradients ĝ are of labels drawn from the model itself."""
        for group in self.param_groups:
            beta = group["betas"][1]
            for weight in (weight for weight in group["params"] if weight.grad is not None):
                curvature = self.state_of(weight)["curvature"].mul_(beta)
                curvature.addcmul_(weight.grad, weight.grad, value=(1 - beta) * targets)


SOPHIA = OptimizerSpec(
    lambda groups, s, _: Sophia(
        groups,
        s.lr,
        betas=(s.beta1, s.beta2),
        relative=s.relative,
        rho=s.rho,
        every=s.curvature_every,
    ),
    lr=5e-4,
    beta1=0.965,
    beta2=0.99,
    extra_passes=lambda s: 1 / s.curvature_every,
    relative=lambda s: s.relative,
    relative_lr=0.01,
)
