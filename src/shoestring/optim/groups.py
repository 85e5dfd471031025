"""Sorting a model's parameters by the part they play, which decides their rate and decay."""

import fnmatch
from collections.abc import Sequence
from typing import Any

from torch import nn

from shoestring.errors import InputError
from shoestring.settings.schema import OptimizerSettings

Group = dict[str, Any]
_HEADS = ("head", "head_spelling", "lm_head", "classifier", "order")
_ROLES = ("matrix", "tensor", "embedding", "head", "vector")  # in the order of their groups


def group_parameters(model: nn.Module, settings: OptimizerSettings) -> list[Group]:
    """Return torch parameter groups, each with a `role`. Those of the block matrices come first."""
    undecayed = _match_names(model, settings.no_decay)
    groups: dict[tuple[object, ...], Group] = {}
    for name, parameter in model.named_parameters():
        if not parameter.requires_grad:
            continue
        owner_name = name.rpartition(".")[0]
        owner = model.get_submodule(owner_name)
        role = _find_role(owner_name, owner, parameter)
        options: Group = {
            "role": role,
            "parts": getattr(owner, "parts", None),  # the rows of each matrix in a fused weight
            "by_row": settings.tables == "rows" and hasattr(owner, "sparse"),
            "lr": settings.lr * _lr_scale(role, settings),
            "weight_decay": _weight_decay(role, settings),
        }
        if name in undecayed:
            options["weight_decay"] = 0.0
        group = groups.setdefault(tuple(options.values()), options | {"params": []})
        group["params"].append(parameter)
    return sorted(groups.values(), key=lambda group: _ROLES.index(group["role"]))


def _lr_scale(role: str, settings: OptimizerSettings) -> float:
    """Return the factor on `optimizer.lr` for the parameters of a role."""
    scales = {
        "embedding": settings.embedding_scale,
        "head": settings.head_scale,
        "vector": settings.vector_scale,
    }
    return scales.get(role, 1.0)


def _weight_decay(role: str, settings: OptimizerSettings) -> float:
    """Return a role's own weight decay if it has one, or else `optimizer.weight_decay`."""
    decays = {"embedding": settings.embedding_decay, "head": settings.head_decay, "vector": 0.0}
    own = decays.get(role)
    if own is None:
        return settings.weight_decay
    return own


def _match_names(model: nn.Module, patterns: Sequence[str]) -> set[str]:
    """Return the parameter names that match `optimizer.no_decay`. Each pattern must match one."""
    names = [name for name, _ in model.named_parameters()]
    matched: set[str] = set()
    for pattern in patterns:
        matches = fnmatch.filter(names, pattern)
        if not matches:
            raise InputError(
                f"Setting optimizer.no_decay: '{pattern}' matches no weight. Their names are like "
                f"{', '.join(names[:6])}."
            )
        matched.update(matches)
    return matched


def _find_role(owner_name: str, owner: nn.Module, parameter: nn.Parameter) -> str:
    """Return which of `_ROLES` a parameter of the module `owner` plays."""
    if parameter.ndim < 2:
        return "vector"
    if owner_name.rpartition(".")[2] in _HEADS or getattr(owner, "role", None) == "head":
        return "head"
    if isinstance(owner, nn.Embedding):
        return "embedding"
    if parameter.ndim == 2:
        return "matrix"
    return "tensor"
