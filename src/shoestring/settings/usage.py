"""Finding the settings that have no effect: they are the ones that nothing reads.

So code reads a setting only where it matters, and a part of the loop reads its own when it is
built, before training starts.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

Reads = set[tuple[type, str]]  # a section's class, and the name of a field

_reads = ContextVar[Reads | None]("reads", default=None)


def note_read(section: type, name: str) -> None:
    if (reads := _reads.get()) is not None:
        reads.add((section, name))


@contextmanager
def recording(reads: Reads | None) -> Iterator[None]:
    """Add to `reads` every setting that is read inside. With None, reading does not count."""
    token = _reads.set(reads)
    try:
        yield
    finally:
        _reads.reset(token)
