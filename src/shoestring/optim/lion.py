"""Lion (Chen et al., 2023): the sign of a momentum."""

from torch import Tensor

from shoestring.optim.base import OptimizerSpec, PerMatrixOptimizer, State, decay_and_step
from shoestring.optim.groups import Group


class Lion(PerMatrixOptimizer):
    """w ← (1−ηλ)w − η·sign(β1·m + (1−β1)g), and afterwards m ← β2·m + (1−β2)g"""

    moments = ("mean",)

    def update(self, weight: Tensor, gradient: Tensor, state: State, group: Group) -> None:
        beta1, beta2 = group["betas"]
        decay_and_step(weight, state["mean"].lerp(gradient, 1 - beta1).sign_(), group)
        state["mean"].lerp_(gradient, 1 - beta2)


LION = OptimizerSpec(
    lambda groups, s, _: Lion(groups, s.lr, betas=(s.beta1, s.beta2), relative=s.relative),
    lr=1e-4,
    beta2=0.99,
    moments=1,
    pretraining_lr=2e-4,
    relative=lambda s: s.relative,
    relative_lr=0.004,
)
