"""Building a model's optimizers."""

import torch
from torch import nn
from torch.optim import Optimizer

from shoestring.optim.adamw import ADAMW
from shoestring.optim.base import OptimizerSpec
from shoestring.optim.groups import parameter_groups
from shoestring.optim.imported import imported_spec
from shoestring.optim.lookahead import Lookahead
from shoestring.optim.sparse_adam import SparseAdam
from shoestring.settings.registry import OPTIMIZERS, load_spec
from shoestring.settings.schema import OptimizerSettings


def optimizer_spec(settings: OptimizerSettings) -> OptimizerSpec:
    name = settings.name
    return load_spec(OPTIMIZERS[name]) if name in OPTIMIZERS else imported_spec(name)


def build_optimizers(
    model: nn.Module, settings: OptimizerSettings, dtype: torch.dtype
) -> list[Optimizer]:
    """Optimizers that between them step every trainable parameter once."""
    spec, groups = optimizer_spec(settings), parameter_groups(model, settings)
    tables = [group for group in groups if group["by_row"]]
    dense = [group for group in groups if not group["by_row"]]
    own = [group for group in dense if group["role"] == "matrix" or not spec.matrices_only]
    others = [group for group in dense if group["role"] != "matrix" and spec.matrices_only]
    shares = ((spec, own), (ADAMW, others))
    optimizers = [each.build(share, settings, dtype) for each, share in shares if share]
    if tables:
        optimizers.append(SparseAdam(tables, settings.lr, settings.table_beta2, settings.epsilon))
    return optimizers


def build_lookahead(settings: OptimizerSettings) -> Lookahead | None:
    return Lookahead(settings.lookahead, settings.lookahead_share) if settings.lookahead else None
