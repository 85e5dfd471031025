"""Keeping the caller's `torch.set_default_dtype` away from our models."""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

_lock = threading.Lock()
_found: list[Any] = []  # the default that each call in progress met: the first is the caller's


@contextmanager
def float32_by_default() -> Iterator[None]:
    """Also a decorator. The default is the whole process's, so the last call to end restores it."""
    if (torch := sys.modules.get("torch")) is None:  # nobody has set it, and importing is slow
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
