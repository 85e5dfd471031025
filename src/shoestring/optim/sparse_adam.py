"""Adam for tables, of which an update uses only a few rows."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from shoestring.kernels.build import serve
from shoestring.kernels.optimizers import sparse_adam
from shoestring.optim.base import PerMatrixOptimizer, State
from shoestring.optim.groups import Group

_DECAY_EVERY = 16


class SparseAdam(PerMatrixOptimizer):
    """v ← β2·v + (1−β2)·mean(g²), for each row;  w ← w − η·g/(√(v/(1−β2ᵗ)) + ε)

    Without momentum, a row that has no gradient stays as it is. So a sparse gradient gives the same
    step as a dense one, at the cost of its rows alone. Weight decay has to touch every row: small
    amounts of it are saved up over several updates.
    """

    def __init__(self, params: Iterable[Any], lr: float, beta2: float, eps: float) -> None:
        super().__init__(params, lr, beta2=beta2, eps=eps)

    def update(self, weight: Tensor, gradient: Tensor, state: State, group: Group) -> None:
        state = self.state[weight]
        if "square" not in state:
            state.update(square=weight.new_zeros(len(weight), 1), kept=1.0)
        state["kept"] *= 1 - group["lr"] * group["weight_decay"]
        if state["kept"] < (1 if state["step"] % _DECAY_EVERY == 0 else 0.99):
            weight.mul_(state["kept"])
            state["kept"] = 1.0
        beta2, rows = group["beta2"], None
        square, correction = state["square"].mul_(beta2), 1 - beta2 ** state["step"]
        if gradient.is_sparse:
            gradient = gradient.coalesce()
            rows, gradient = gradient.indices()[0], gradient.values()
            if serve(gradient):
                constants = beta2, correction, group["lr"], group["eps"]
                sparse_adam(weight, square, rows, gradient, *constants)
                return
        fresh = torch.linalg.vector_norm(gradient, dim=1, keepdim=True).square_()
        fresh *= (1 - beta2) / weight.shape[1]
        square = square.add_(fresh) if rows is None else square.index_add_(0, rows, fresh)[rows]
        step = gradient * (-group["lr"] / ((square / correction).sqrt() + group["eps"]))
        if rows is None:
            weight.add_(step)
        else:
            weight.index_add_(0, rows, step)
