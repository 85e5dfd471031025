"""Printing that survives a closed terminal or pipe, and a progress meter for work on bytes."""

import errno
import io
import logging
import os
import re
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from shoestring.utils.units import format_count, format_duration

log = logging.getLogger(__name__)

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_SURROGATE = re.compile(r"[\ud800-\udfff]")
_NO_BYTE = re.compile(r"[\ud800-\udc7f\udd00-\udfff]")  # the other surrogates stand for bytes

_QUIET_SECONDS = 1.0  # between two reports of a meter


@contextmanager
def muting_log(below: int = logging.ERROR) -> Iterator[None]:
    """Drop the package's notices inside, for work whose notices have been given before."""
    logger = logging.getLogger("shoestring")
    level = logger.level
    logger.setLevel(max(level, below))
    try:
        yield
    finally:
        logger.setLevel(level)


def say(line: str, stream: TextIO, end: str = "\n") -> None:
    """Print a line at once, unless nobody reads the stream any more."""
    with muting_if_gone(stream):
        print(line, end=end, file=stream, flush=True)


@contextmanager
def muting_if_gone(stream: TextIO) -> Iterator[None]:
    """If a write inside finds the terminal or the pipe closed, discard all further output."""
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.EPIPE, errno.EIO):
            raise
        with Path(os.devnull).open("wb") as nowhere:
            os.dup2(nowhere.fileno(), stream.fileno())


def configure_streams() -> None:
    """Make pipes and files UTF-8, whatever the locale. A terminal keeps its own encoding."""
    handlers = (
        (sys.stdin, "surrogateescape"),
        (sys.stdout, "backslashreplace"),  # so that no character is lost where it cannot be shown
        (sys.stderr, "backslashreplace"),
    )
    for stream, errors in handlers:
        if not isinstance(stream, io.TextIOWrapper):
            continue
        encoding = stream.encoding if stream.isatty() else "utf-8"
        stream.reconfigure(encoding=encoding, errors=errors)


def repair_typed(text: str) -> str:
    """Read as UTF-8 whatever bytes of an argument or a turn the locale could not decode."""
    if not _SURROGATE.search(text):
        return text
    escaped = _NO_BYTE.sub("\N{REPLACEMENT CHARACTER}", text)
    repaired = escaped.encode(errors="surrogateescape").decode(errors="replace")
    if "\N{REPLACEMENT CHARACTER}" in repaired:
        log.warning(f"Replaced what is not UTF-8 in {repaired[:40]!r}.")
    return repaired


def printable(text: str) -> str:
    """Replace the control characters, which a model can write and a terminal would obey."""
    return _CONTROL.sub("\N{REPLACEMENT CHARACTER}", text)


class Meter:
    """Logs progress. Its records are marked `passing`: each one replaces the one before."""

    def __init__(self, activity: str, total_bytes: float, done: float = 0) -> None:
        self._activity = activity
        self._total = total_bytes
        self._done = done
        self._done_at_start = done
        self._began = time.monotonic()
        self._last_told = self._began

    def advance(self, size: float) -> None:
        """Count `size` more bytes as done."""
        self.reach(self._done + size)

    def reach(self, done: float) -> None:
        """Count `done` bytes as done in all, and log that unless it was logged a moment ago."""
        self._done = done
        now = time.monotonic()
        if now - self._last_told < _QUIET_SECONDS or done <= self._done_at_start:
            return
        self._last_told = now
        rate = (done - self._done_at_start) / (now - self._began)
        share = f"{format_count(done)}B"
        if done <= self._total:
            share = f"{done / self._total:.0%}, {format_duration((self._total - done) / rate)} left"
        log.info(f"{self._activity}: {share}, {format_count(rate)}B/s", extra={"passing": True})
