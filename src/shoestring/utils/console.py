"""Printing that survives a closed terminal or pipe, and a progress meter for work on bytes."""

import errno
import logging
import os
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from shoestring.utils.units import format_count, format_duration

log = logging.getLogger(__name__)

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")

_QUIET_SECONDS = 1.0


def say(line: str, stream: TextIO, end: str = "\n") -> None:
    with muting_if_gone(stream):
        print(line, end=end, file=stream, flush=True)


@contextmanager
def muting_if_gone(stream: TextIO) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.EPIPE, errno.EIO):
            raise
        with Path(os.devnull).open("wb") as nowhere:
            os.dup2(nowhere.fileno(), stream.fileno())


def printable(text: str) -> str:
    """A model can write any byte, and a terminal would obey some of them."""
    return _CONTROL.sub("\N{REPLACEMENT CHARACTER}", text)


class Meter:
    """Logs progress. Its records are marked `passing`: each one replaces the one before."""

    def __init__(self, activity: str, total_bytes: float, done: float = 0) -> None:
        self._activity, self._total = activity, total_bytes
        self._first = self._done = done
        self._began = self._told = time.monotonic()

    def advance(self, size: float) -> None:
        self.reach(self._done + size)

    def reach(self, done: float) -> None:
        self._done, now = done, time.monotonic()
        if now - self._told < _QUIET_SECONDS or done <= self._first:
            return
        self._told, rate = now, (done - self._first) / (now - self._began)
        share = f"{format_count(done)}B"
        if done <= self._total:
            share = f"{done / self._total:.0%}, {format_duration((self._total - done) / rate)} left"
        log.info(f"{self._activity}: {share}, {format_count(rate)}B/s", extra={"passing": True})
