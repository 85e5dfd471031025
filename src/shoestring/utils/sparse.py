"""Sparse gradients of tables, on a CPU. This is many times as fast as torch's `coalesce`."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

_HALF_BITS = 32
_LOW_HALF = 2**_HALF_BITS - 1


def summed_by_row(bags: Tensor, values: Tensor, shape: Sequence[int], scale: float = 1.0) -> Tensor:
    """Return a coalesced sparse table, with scale·values[n] added to each of the rows bags[n]."""
    # A row in the high half of a key and n in the low half, so that one sort orders both.
    keys = np.sort(bags.numpy() << _HALF_BITS | np.arange(len(bags))[:, None], axis=None)
    rows = keys >> _HALF_BITS
    starts = np.flatnonzero(np.diff(rows, prepend=-1))
    places = torch.from_numpy(keys & _LOW_HALF)
    sums = F.embedding_bag(places, values.contiguous(), torch.from_numpy(starts), mode="sum")
    if scale != 1:
        sums.mul_(scale)
    return _build_table(rows[starts], sums, shape)


def coalesced(table: Tensor) -> Tensor:
    """Return a sparse tensor with each of its rows once and in order, as `coalesce` does."""
    if table.is_coalesced() or not table.is_cpu or (table.sparse_dim(), table.ndim) != (1, 2):
        return table.coalesce()
    rows = table._indices()[0]
    values = table._values()
    if (rows.diff() > 0).all():  # autograd forgets that it was coalesced
        return _build_table(rows.numpy(), values, table.shape)
    return summed_by_row(rows[:, None], values, table.shape)


def _build_table(rows: np.ndarray, values: Tensor, shape: Sequence[int]) -> Tensor:
    """Return a sparse table with these rows, which must be distinct and in order."""
    indices = torch.from_numpy(rows)[None]
    return torch.sparse_coo_tensor(
        indices, values, list(shape), is_coalesced=True, check_invariants=False
    )
