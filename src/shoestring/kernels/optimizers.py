"""The costly parts of Muon and sparse Adam: the bindings of optimizers.c."""

from collections.abc import Sequence

import torch
from torch import Tensor, float32, int64

from shoestring.kernels.build import call, require_among


def sparse_adam(
    weight: Tensor, square: Tensor, rows: Tensor, gradient: Tensor, *constants: float
) -> None:
    """`constants` are β2, 1 − β2ᵗ, the rate and ε."""
    count, width = len(rows), weight.shape[1]
    require_among(rows, len(weight))
    call(
        "sparse_adam",
        float32,
        *(count, width),
        (rows, int64, (count,)),
        (gradient.contiguous(), float32, (count, width)),
        (weight, float32, weight.shape),
        (square, float32, (len(weight), 1)),
        *map(float, constants),
    )


def orthogonalised(
    matrices: Tensor, rounds: Sequence[Sequence[float]], dtype: torch.dtype
) -> Tensor:
    results = torch.empty_like(matrices)
    call(
        "orthogonalise",
        dtype,
        *(*matrices.shape, len(rounds)),
        (torch.tensor(rounds, dtype=float32), float32, (len(rounds), 3)),
        *((each, float32, matrices.shape) for each in (matrices, results)),
    )
    return results
