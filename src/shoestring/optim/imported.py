"""An optimizer from another package, named by its import path."""

import logging
from collections.abc import Callable
from functools import cache

import torch
from torch.optim import Optimizer

from shoestring.errors import InputError
from shoestring.optim.base import ADAMW_LR, OptimizerSpec
from shoestring.optim.groups import Group
from shoestring.utils import plugins

log = logging.getLogger(__name__)

Builder = Callable[[list[Group]], Optimizer]
_TRIAL_SHAPES = {"matrix": (8, 8), "vector": (8,)}  # by role


@cache
def import_optimizer(path: str) -> OptimizerSpec:
    """Return a spec for the optimizer class at an import path. It is given AdamW's rates."""
    build = plugins.load(path, "optimizer.name")
    matrices_only = _takes_only_matrices(build, path)
    return OptimizerSpec(
        lambda groups, *_: build(groups), ADAMW_LR, moments=0, matrices_only=matrices_only
    )


def _takes_only_matrices(build: Builder, path: str) -> bool:
    """Tell by a trial step whether an optimizer fails on vectors. Refuse one that always fails."""
    if _try_step(build, ["matrix", "vector"]) is None:
        return False
    error = _try_step(build, ["matrix"])
    if error:
        raise InputError(
            f"Setting optimizer.name: {path} cannot take a plain step: {error!r}. Check its "
            "arguments, or name an optimizer that needs only parameter groups and no closure."
        ) from error
    log.info(f"{path} takes only matrices, so AdamW steps the tables, norms and biases.")
    return True


def _try_step(build: Builder, roles: list[str]) -> Exception | None:
    """Step a small random weight of each role, and return the error that this raises, if any."""
    with torch.random.fork_rng([]):
        groups = []
        for role in roles:
            weight = torch.nn.Parameter(torch.randn(_TRIAL_SHAPES[role]))
            weight.grad = torch.randn_like(weight)
            constants = {"parts": None, "by_row": False, "lr": ADAMW_LR, "weight_decay": 0.0}
            groups.append({"params": [weight], "role": role, **constants})
        try:
            optimizer = build(groups)
            if hasattr(optimizer, "train"):
                optimizer.train()
            optimizer.step()
        except Exception as error:  # it is the user's code
            return error
    return None
