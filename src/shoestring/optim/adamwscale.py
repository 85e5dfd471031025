"""nanoT5's AdamW, with Adafactor's scaling by the size of each weight."""

from torch import Tensor

from shoestring.optim.base import PerMatrixOptimizer, State, advance_moments, own_size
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
