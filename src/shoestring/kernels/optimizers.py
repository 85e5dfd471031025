"""The costly parts of Muon and sparse Adam: the bindings of optimizers.c."""

from collections.abc import Sequence

import torch
from torch import Tensor, float32, int64

from shoestring.kernels.build import call, require_valid_ids


def sparse_adam(
    weight: Tensor, square: Tensor, rows: Tensor, gradient: Tensor, *constants: float
) -> None:
    """Update some rows of a table in place, by Adam with one second moment to a row and no first.

    `square` holds those moments. `constants` are β2, 1 − β2ᵗ, the rate and ε.
    """
    count = len(rows)
    width = weight.shape[1]
    require_valid_ids(rows, len(weight))
    call(
        "sparse_adam",
        float32,
        count,
        width,
        (rows, int64, (count,)),
        (gradient.contiguous(), float32, (count, width)),
        (weight, float32, weight.shape),
        (square, float32, (len(weight), 1)),
        *map(float, constants),
    )


def orthogonalised(
    matrices: Tensor, rounds: Sequence[Sequence[float]], dtype: torch.dtype
) -> Tensor:
    """Return a stack of matrices after Newton-Schulz rounds, each of three coefficients."""
    results = torch.empty_like(matrices)
    call(
        "orthogonalise",
        dtype,
        *matrices.shape,
        len(rounds),
        (torch.tensor(rounds, dtype=float32), float32, (len(rounds), 3)),
        (matrices, float32, matrices.shape),
        (results, float32, matrices.shape),
    )
    return results
