"""Sorting a model's parameters by the part they play, which decides their rate and decay."""

import fnmatch
from collections.abc import Sequence
from typing import Any

from torch import nn

from shoestring.errors import InputError
from shoestring.settings.schema import OptimizerSettings

Group = dict[str, Any]
_HEADS = ("head", "head_spelling", "lm_head", "classifier", "order")


def parameter_groups(model: nn.Module, settings: OptimizerSettings) -> list[Group]:
    """Torch parameter groups, each with a `role`. Those of the block matrices come first."""
    scales = {
        "matrix": 1.0,
        "tensor": 1.0,
        "embedding": settings.embedding_scale,
        "head": settings.head_scale,
        "vector": settings.vector_scale,
    }
    decays = {"embedding": settings.embedding_decay, "head": settings.head_decay, "vector": 0.0}
    spared = _spared(model, settings.no_decay)
    groups: dict[tuple[object, ...], Group] = {}
    for name, parameter in model.named_parameters():
        if not parameter.requires_grad:
            continue
        owner_name = name.rpartition(".")[0]
        owner = model.get_submodule(owner_name)
        role = _role(owner_name, owner, parameter)
        decay = settings.weight_decay if decays.get(role) is None else decays[role]
        group: Group = {
            "role": role,
            "parts": getattr(owner, "parts", None),  # the rows of each matrix in a fused weight
            "by_row": settings.tables == "rows" and hasattr(owner, "sparse"),
            "lr": settings.lr * scales[role],
            "weight_decay": 0.0 if name in spared else decay,
        }
        groups.setdefault(tuple(group.values()), group | {"params": []})["params"].append(parameter)
    return sorted(groups.values(), key=lambda group: list(scales).index(group["role"]))


def _spared(model: nn.Module, patterns: Sequence[str]) -> set[str]:
    names = [name for name, _ in model.named_parameters()]
    for pattern in patterns:
        if not fnmatch.filter(names, pattern):
            raise InputError(
                f"Setting optimizer.no_decay: '{pattern}' matches no weight. Their names are like "
                f"{', '.join(names[:6])}."
            )
    return {name for pattern in patterns for name in fnmatch.filter(names, pattern)}


def _role(owner_name: str, owner: nn.Module, parameter: nn.Parameter) -> str:
    if parameter.ndim < 2:
        return "vector"
    if owner_name.rpartition(".")[2] in _HEADS or getattr(owner, "role", None) == "head":
        return "head"
    if isinstance(owner, nn.Embedding):
        return "embedding"
    return "matrix" if parameter.ndim == 2 else "tensor"
