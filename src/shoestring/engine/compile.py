"""Compiling a model's blocks for the shapes that a run has planned, and for no others."""

import logging
import warnings
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn

from shoestring.errors import ShoestringError
from shoestring.utils.global_state import reset_compiler

log = logging.getLogger(__name__)


def compile_blocks(blocks: Iterable[nn.Module], warm_up: Callable[[], None]) -> bool:
    """Compile for what `warm_up` runs. Any other shape later runs eagerly, at no cost in time.

    Returns whether it worked. If not, the blocks are left as they were.
    """
    blocks = list(blocks)
    eager = [block.forward for block in blocks]
    try:
        reset_compiler()
        compiled = [torch.compile(forward, dynamic=False, fullgraph=True) for forward in eager]
        _set_forwards(blocks, compiled)
        with (
            warnings.catch_warnings(action="ignore"),
            torch._dynamo.config.patch(recompile_limit=64),
        ):
            warm_up()
    except ShoestringError:
        raise
    except Exception as error:  # compilers fail in many ways, and none should end a run
        reason = (str(error).strip() or type(error).__name__).splitlines()[0][:200]
        log.warning(f"Cannot compile, so training runs eagerly and a little slower: {reason}")
        _set_forwards(blocks, eager)
        return False
    _set_forwards(blocks, map(torch.compiler.set_stance("eager_on_recompile"), compiled))
    return True


def _set_forwards(blocks: list[nn.Module], forwards: Iterable[Callable[..., Any]]) -> None:
    for block, forward in zip(blocks, forwards, strict=True):
        block.forward = forward
