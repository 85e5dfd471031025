"""Sparse gradients of tables, on a CPU. This is many times as fast as torch's `coalesce`."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor


def summed_by_row(bags: Tensor, values: Tensor, shape: Sequence[int], scale: float = 1.0) -> Tensor:
    """A coalesced sparse table, with scale·values[n] added to each of the rows bags[n]."""
    keys = np.sort(bags.numpy() << 32 | np.arange(len(bags))[:, None], axis=None)
    starts = np.flatnonzero(np.diff(keys >> 32, prepend=-1))
    places, offsets = torch.from_numpy(keys & 0xFFFFFFFF), torch.from_numpy(starts)
    sums = F.embedding_bag(places, values.contiguous(), offsets, mode="sum")
    return _table(keys[starts] >> 32, sums if scale == 1 else sums.mul_(scale), shape)


def coalesced(table: Tensor) -> Tensor:
    if table.is_coalesced() or not table.is_cpu or (table.sparse_dim(), table.ndim) != (1, 2):
        return table.coalesce()
    rows, values = table._indices()[0], table._values()
    if (rows.diff() > 0).all():  # autograd forgets that it was
        return _table(rows.numpy(), values, table.shape)
    return summed_by_row(rows[:, None], values, table.shape)


def _table(rows: np.ndarray, values: Tensor, shape: Sequence[int]) -> Tensor:
    indices = torch.from_numpy(rows)[None]
    return torch.sparse_coo_tensor(
        indices, values, [*shape], is_coalesced=True, check_invariants=False
    )
