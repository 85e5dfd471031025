"""Making examples of rows, and counting the rows that give none."""

import logging
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import TypeVar

from shoestring.errors import InputError
from shoestring.readers.places import Place, Row
from shoestring.utils.units import counted

log = logging.getLogger(__name__)
Built = TypeVar("Built")

_MOST_REASONS = 3  # that a refusal lists


class SkipRowError(Exception):
    """A row gives no example. The message follows "Skipped 3 rows", as in "without a label"."""


def build_examples(
    rows: Iterable[Row],
    build: Callable[[Row], Built],
    noun: str = "row",
    remedy: str = "Fill them in.",
) -> list[tuple[Row, Built]]:
    """Return each row with what `build` makes of it, less those for which it raises SkipRowError.

    The skipped rows are counted by their reason. If no row is left, the data is refused.
    """
    built = []
    skipped = defaultdict[str, list[Place]](list)
    for row in rows:
        try:
            built.append((row, build(row)))
        except SkipRowError as reason:
            skipped[str(reason)].append(row.place)
    counts = [
        f"{counted(len(places), noun)} {reason}, the first at {places[0]}"
        for reason, places in skipped.items()
    ]
    if counts and not built:
        reasons = "; ".join(counts[:_MOST_REASONS])
        raise InputError(f"There is nothing to learn from: {reasons}. {remedy}")
    for count in counts:
        log.warning(f"Skipped {count}.")
    return built
