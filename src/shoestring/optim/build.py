"""Building a model's optimizers."""

import torch
from torch import nn
from torch.optim import Optimizer

from shoestring.optim.adamw import ADAMW
from shoestring.optim.base import OptimizerSpec
from shoestring.optim.groups import group_parameters
from shoestring.optim.imported import import_optimizer
from shoestring.optim.lookahead import Lookahead
from shoestring.optim.sparse_adam import SparseAdam
from shoestring.settings.registry import OPTIMIZERS, load_spec
from shoestring.settings.schema import OptimizerSettings


def optimizer_spec(settings: OptimizerSettings) -> OptimizerSpec:
    """Return the spec of the optimizer that `optimizer.name` names or gives the import path of."""
    if settings.name in OPTIMIZERS:
        return load_spec(OPTIMIZERS[settings.name])
    return import_optimizer(settings.name)


def build_optimizers(
    model: nn.Module, settings: OptimizerSettings, dtype: torch.dtype
) -> list[Optimizer]:
    """Build optimizers that between them step every trainable parameter once."""
    spec = optimizer_spec(settings)
    main_groups = []
    adamw_groups = []
    table_groups = []
    for group in group_parameters(model, settings):
        if group["by_row"]:
            table_groups.append(group)
        elif spec.matrices_only and group["role"] != "matrix":
            adamw_groups.append(group)
        else:
            main_groups.append(group)
    optimizers = []
    if main_groups:
        optimizers.append(spec.build(main_groups, settings, dtype))
    if adamw_groups:
        optimizers.append(ADAMW.build(adamw_groups, settings, dtype))
    if table_groups:
        optimizers.append(
            SparseAdam(table_groups, settings.lr, settings.table_beta2, settings.epsilon)
        )
    return optimizers


def build_lookahead(settings: OptimizerSettings) -> Lookahead | None:
    """Build the Lookahead that the settings ask for, or return None if they ask for none."""
    if not settings.lookahead:
        return None
    return Lookahead(settings.lookahead, settings.lookahead_share)
