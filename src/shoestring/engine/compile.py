"""Compiling a model's regions for the shapes that a run has planned, and for no others."""

import logging
import warnings
from collections.abc import Callable, Iterable
from typing import Any

import torch

from shoestring.devices import Backend
from shoestring.engine.step import TrainStep
from shoestring.errors import ShoestringError
from shoestring.protocols import Compilable, Region
from shoestring.utils.global_state import reset_compiler

log = logging.getLogger(__name__)

_MOST_SHAPES = 64  # for which one function is compiled
_LONGEST_REASON = 200  # characters


def compile_step(step: TrainStep, warm_up: Callable[[], None]) -> bool:
    """Compile a step for the shapes that `warm_up` runs, and tell whether that worked.

    The blocks are always compiled. So are the embedding, loss and optimizer on an accelerator,
    where each launch costs time.
    """
    regions: list[Region] = [(block, "forward") for block in step.module.blocks()]
    optimizers = []
    if step.hardware.is_accelerator:
        optimizers = [each for each in step.optimizers.all if isinstance(each, Compilable)]
        regions += step.module.model.regions()
        regions += [region for optimizer in optimizers for region in optimizer.regions()]

    def rehearse() -> None:
        warm_up()
        for optimizer in optimizers:
            optimizer.rehearse()

    return _compile(regions, rehearse, step.hardware.backend)


def _compile(regions: list[Region], warm_up: Callable[[], None], backend: Backend) -> bool:
    """Compile for what `warm_up` runs. Any other shape later runs eagerly, at no cost in time.

    Returns whether it worked. If not, the regions are left as they were.
    """
    eager = [getattr(owner, name) for owner, name in regions]
    try:
        reset_compiler()
        compiled = [backend.compile(function) for function in eager]
        _replace(regions, compiled)
        with (
            warnings.catch_warnings(action="ignore"),
            torch._dynamo.config.patch(recompile_limit=_MOST_SHAPES),
        ):
            warm_up()
    except ShoestringError:
        raise
    except Exception as error:  # compilers fail in many ways, and none should end a run
        reason = (str(error).strip() or type(error).__name__).splitlines()[0][:_LONGEST_REASON]
        log.warning(f"Cannot compile, so training runs eagerly and more slowly: {reason}")
        _replace(regions, eager)
        return False
    never_recompile = torch.compiler.set_stance("eager_on_recompile")
    _replace(regions, [never_recompile(function) for function in compiled])
    return True


def _replace(regions: list[Region], functions: Iterable[Callable[..., Any]]) -> None:
    """Put each function in the place of its region."""
    for (owner, name), function in zip(regions, functions, strict=True):
        setattr(owner, name, function)
