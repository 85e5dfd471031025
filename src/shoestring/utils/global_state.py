"""Every change that shoestring makes to the state of the whole process.

Only `float32_by_default` is undone afterwards. Importing the package changes nothing.
"""

import codecs
import csv
import ctypes
import os
import platform
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from shoestring.utils.cores import usable_cores
from shoestring.utils.idle_threads import watch_for_busy_cores

_M_TRIM_THRESHOLD = -1  # the parameters of glibc's mallopt
_M_MMAP_THRESHOLD = -3

_lock = threading.Lock()
_found: list[Any] = []  # the default that each call in progress met: the first is the caller's


@contextmanager
def float32_by_default() -> Iterator[None]:
    """Make float32 torch's default type inside a block, or in a function that this decorates.

    The default is the whole process's, so the last call to end restores it.
    """
    torch = sys.modules.get("torch")
    if torch is None:  # nobody has set it, and importing is slow
        yield
        return
    with _lock:
        _found.append(torch.get_default_dtype())
        torch.set_default_dtype(torch.float32)
    try:
        yield
    finally:
        with _lock:
            torch.set_default_dtype(_found.pop())


def fit_threads_to_cores() -> None:
    """Give torch no more threads than the process has cores, and have them share busy ones."""
    import torch

    if "OMP_NUM_THREADS" not in os.environ and torch.get_num_threads() > usable_cores():
        torch.set_num_threads(usable_cores())  # torch ignores a container's quota
    if torch.get_num_threads() > 1:
        watch_for_busy_cores()


def configure_process() -> None:
    """Have glibc keep freed memory for reuse. Call it before training or scoring."""
    if platform.libc_ver()[0] == "glibc":
        # By default glibc hands large blocks back after every update, and faults them in again.
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**30)
        libc.mallopt(_M_MMAP_THRESHOLD, 2**25)  # the most that glibc allows


def release_freed_memory() -> None:
    """Hand back what `configure_process` has glibc keep for the next update."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def reset_compiler() -> None:
    """Make torch.compile forget earlier runs, and compile each block as one graph."""
    import torch

    torch._dynamo.config.optimize_ddp = False  # a block is small enough to be one graph
    torch.compiler.reset()  # earlier runs in this process count against a limit of shapes


def import_from_working_directory() -> None:
    """Let the user's modules in the working directory be imported."""
    here = str(Path.cwd())
    if here not in sys.path:
        sys.path.append(here)


def raise_csv_field_limit(characters: int) -> None:
    """Allow cells of that many characters. The csv module has one limit for all its readers."""
    csv.field_size_limit(max(csv.field_size_limit(), characters))


def register_surrogate_handler() -> str:
    """Register an error handler that decodes bad bytes as a lone surrogate, and return its name.

    The built-in surrogateescape raises on bad bytes below 128, which UTF-16 can have.
    """
    name = "shoestring.mark"
    codecs.register_error(name, lambda error: ("\udcff", error.end))
    return name
