"""Building a model's optimizers."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from shoestring.optim.adamwscale import AdamWScale
from shoestring.optim.groups import Group, parameter_groups
from shoestring.optim.imported import load_optimizer, takes_only_matrices
from shoestring.optim.lamb import Lamb
from shoestring.optim.lion import Lion
from shoestring.optim.lookahead import Lookahead
from shoestring.optim.muon import Muon
from shoestring.optim.sophia import Sophia
from shoestring.optim.sparse_adam import SparseAdam
from shoestring.settings.schema import OptimizerSettings

Builder = Callable[[list[Group], OptimizerSettings, torch.dtype], list[Optimizer]]


def _betas(s: OptimizerSettings) -> dict[str, Any]:
    return {"lr": s.lr, "betas": (s.beta1, s.beta2)}


def _adam(s: OptimizerSettings) -> dict[str, Any]:
    return _betas(s) | {"eps": s.epsilon}


def _adamw(groups: list[Group], s: OptimizerSettings, dtype: torch.dtype) -> list[Optimizer]:
    return [torch.optim.AdamW(groups, **_adam(s), fused=True)]


def _on_matrices(
    build: Callable[[list[Group]], Optimizer], groups: list[Group], s: OptimizerSettings
) -> list[Optimizer]:
    """With AdamW for all other weights."""
    matrices = [group for group in groups if group["role"] == "matrix"]
    others = [group for group in groups if group["role"] != "matrix"]
    optimizers = [build(matrices)] if matrices else []
    return optimizers + (_adamw(others, s, torch.float32) if others else [])


def _muon(groups: list[Group], s: OptimizerSettings, dtype: torch.dtype) -> list[Optimizer]:
    dtype = torch.float32 if dtype == torch.float16 else dtype  # too narrow a range to iterate in
    muon = partial(Muon, momentum=s.momentum, ramp=200, rounds=s.rounds, dtype=dtype)
    return _on_matrices(muon, groups, s)


def _imported(groups: list[Group], s: OptimizerSettings, dtype: torch.dtype) -> list[Optimizer]:
    build = load_optimizer(s.name)
    return _on_matrices(build, groups, s) if takes_only_matrices(s.name) else [build(groups)]


OPTIMIZERS: dict[str, Builder] = {
    "adamw": _adamw,
    "adamwscale": lambda groups, s, _: [AdamWScale(groups, **_adam(s))],
    "adafactor": lambda groups, s, _: [torch.optim.Adafactor(groups, eps=(1e-15, 1e-3))],
    "lamb": lambda groups, s, _: [Lamb(groups, **_adam(s), plain_undecayed=s.plain_undecayed)],
    "lion": lambda groups, s, _: [Lion(groups, **_betas(s), relative=s.relative)],
    "sophia": lambda groups, s, _: [
        Sophia(groups, **_betas(s), relative=s.relative, rho=s.rho, every=s.curvature_every)
    ],
    "muon": _muon,
}


def build_optimizers(
    model: nn.Module, settings: OptimizerSettings, dtype: torch.dtype
) -> list[Optimizer]:
    """Optimizers that between them step every trainable parameter once."""
    groups = parameter_groups(model, settings)
    tables = [group for group in groups if group["by_row"]]
    others = [group for group in groups if not group["by_row"]]
    optimizers = OPTIMIZERS.get(settings.name, _imported)(others, settings, dtype) if others else []
    if tables:
        optimizers.append(SparseAdam(tables, settings.lr, settings.table_beta2, settings.epsilon))
    return optimizers


def build_lookahead(settings: OptimizerSettings) -> Lookahead | None:
    return Lookahead(settings.lookahead, settings.lookahead_share) if settings.lookahead else None
