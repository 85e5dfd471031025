"""Running out of memory in one process, as an error that all of them raise together."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from shoestring.distributed.group import ProcessGroup
from shoestring.errors import ShoestringError, is_out_of_memory


class OutOfMemoryError(ShoestringError, torch.OutOfMemoryError):
    """A shortage that every process raises, so that they recover without waiting for each other."""


@contextmanager
def reporting_shortage(remedy: str = "choose a smaller model") -> Iterator[None]:
    """Turn a failed allocation into an `OutOfMemoryError`, which a barrier can pass on."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        raise OutOfMemoryError(f"Out of memory. Free some, or {remedy}.") from error


@contextmanager
def sharing_shortage(group: ProcessGroup) -> Iterator[None]:
    """Raise in every process if one runs out of memory inside.

    Allocate here what a collective will need, so that all enter it or none does.
    """
    with group.barrier(), reporting_shortage():
        yield


def is_shared_shortage(error: BaseException, group: ProcessGroup) -> bool:
    """Tell whether an error is a shortage of memory that every process knows of."""
    if group.world_size > 1:
        return isinstance(error, OutOfMemoryError)
    return is_out_of_memory(error) or is_out_of_memory(error.__cause__ or error)
