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


@cache
def imported_spec(path: str) -> OptimizerSpec:
    """It is taken to want AdamW's rates."""
    build = plugins.load(path, "optimizer.name")
    matrices_only = _takes_only_matrices(build, path)
    return OptimizerSpec(
        lambda groups, *_: build(groups), ADAMW_LR, moments=0, matrices_only=matrices_only
    )


def _takes_only_matrices(build: Callable[[list[Group]], Optimizer], path: str) -> bool:
    """Found by a trial step, which also refuses one that cannot run in our loop at all."""
    if _failure(build, [(8, 8), (8,)]) is None:
        return False
    if error := _failure(build, [(8, 8)]):
        raise InputError(
            f"Setting optimizer.name: {path} cannot take a plain step: {error!r}. Check its "
            "arguments, or name an optimizer that needs only parameter groups and no closure."
        ) from error
    log.info(f"{path} takes only matrices, so AdamW steps the tables, norms and biases.")
    return True


def _failure(
    build: Callable[[list[Group]], Optimizer], shapes: list[tuple[int, ...]]
) -> Exception | None:
    with torch.random.fork_rng([]):
        groups = []
        for shape in shapes:
            weight = torch.nn.Parameter(torch.randn(shape))
            weight.grad = torch.randn(shape)
            role = "matrix" if len(shape) == 2 else "vector"
            constants = {"parts": None, "by_row": False, "lr": 1e-3, "weight_decay": 0.0}
            groups.append({"params": [weight], "role": role, **constants})
        try:
            optimizer = build(groups)
            if hasattr(optimizer, "train"):
                optimizer.train()
            optimizer.step()
        except Exception as error:  # it is the user's code
            return error
    return None
