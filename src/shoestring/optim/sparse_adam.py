"""Adam for tables, of which an update uses only a few rows."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from shoestring.kernels.build import serve
from shoestring.kernels.optimizers import sparse_adam
from shoestring.optim.base import PerMatrixOptimizer, State
from shoestring.optim.groups import Group

_DECAY_EVERY = 16  # updates
_LEAST_KEPT = 0.99  # decay that has been saved up past this is applied at once


class SparseAdam(PerMatrixOptimizer):
    """This Adam has no momentum, and one second moment for each row of a table.

    v ← β2·v + (1−β2)·mean(g²), for each row;  w ← w − η·g/(√(v/(1−β2ᵗ)) + ε)

    Without momentum, a row that has no gradient stays as it is. So a sparse gradient gives the same
    step as a dense one, at the cost of its rows alone. Weight decay has to touch every row: small
    amounts of it are saved up over several updates.
    """

    def __init__(self, params: Iterable[Any], lr: float, beta2: float, eps: float) -> None:
        super().__init__(params, lr, beta2=beta2, eps=eps)

    def update(self, weight: Tensor, gradient: Tensor, state: State, group: Group) -> None:
        state = self.state[weight]  # the stored one, since this adds to it
        if "square" not in state:
            state.update(square=weight.new_zeros(len(weight), 1), kept=1.0)
        _decay_when_due(weight, state, group)
        square = state["square"].mul_(group["beta2"])
        correction = 1 - group["beta2"] ** state["step"]
        if gradient.is_sparse:
            _step_rows(weight, gradient.coalesce(), square, correction, group)
        else:
            square.add_(_new_squares(gradient, group))
            weight.add_(_scale_gradient(gradient, square / correction, group))


def _decay_when_due(weight: Tensor, state: State, group: Group) -> None:
    """Add this update's weight decay to what is saved up, and apply it all if it is time."""
    state["kept"] *= 1 - group["lr"] * group["weight_decay"]
    is_due = state["step"] % _DECAY_EVERY == 0 or state["kept"] < _LEAST_KEPT
    if is_due and state["kept"] < 1:
        weight.mul_(state["kept"])
        state["kept"] = 1.0


def _step_rows(
    weight: Tensor, gradient: Tensor, square: Tensor, correction: float, group: Group
) -> None:
    """Step only the rows that a coalesced sparse gradient has."""
    rows = gradient.indices()[0]
    values = gradient.values()
    if serve(values):
        constants = (group["beta2"], correction, group["lr"], group["eps"])
        sparse_adam(weight, square, rows, values, *constants)
        return
    square.index_add_(0, rows, _new_squares(values, group))
    weight.index_add_(0, rows, _scale_gradient(values, square[rows] / correction, group))


def _new_squares(gradient: Tensor, group: Group) -> Tensor:
    """Return (1−β2)·mean(g²) for each row, which is what this update adds to v."""
    squares = torch.linalg.vector_norm(gradient, dim=1, keepdim=True).square_()
    return squares.mul_((1 - group["beta2"]) / gradient.shape[1])


def _scale_gradient(gradient: Tensor, corrected_square: Tensor, group: Group) -> Tensor:
    """Return the step −η·g/(√v̂ + ε)."""
    return gradient * (-group["lr"] / (corrected_square.sqrt() + group["eps"]))
