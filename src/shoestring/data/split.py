"""Choosing text: some to hold out, and only as much of the rest as a budget can read."""

import re
from typing import TypeVar

import numpy as np

from shoestring.data.sampler import shuffled
from shoestring.data.text_store import Passages
from shoestring.utils.text import last_boundary

_FEWEST_PASSAGES, _ENOUGH_DOCUMENTS = 8, 20

_GOLDEN = 0.6180339887498949
_FEWEST_STRETCHES, _SHORTEST_STRETCH = 256, 2048
Places = TypeVar("Places", int, np.ndarray)


def hold_out(
    documents: Passages, size: int, prefer_whole: bool = True
) -> tuple[Passages, Passages]:
    """Split off about `size` bytes: whole documents where there are enough, else their endings.

    An ending has the names and the topic of a text that was trained on, so it is too easy.

    The split depends on the text alone, so runs with any seed or tokenizer are scored alike.
    """
    if size <= 0:
        return documents, documents.with_spans(documents.spans[:0])
    longest = max(1, size // min(len(documents), _FEWEST_PASSAGES))
    cuts = documents.spans[:, 1].copy()
    order = shuffled(np.arange(min(len(documents), size)), len(documents), key=0)
    fits = documents.lengths <= size
    if prefer_whole and len(documents) >= _ENOUGH_DOCUMENTS and _is_typical(documents, fits):
        longest, order = size, order[fits[order]]
    for index in order:
        start, end = documents.spans[index]
        cuts[index] = start if end - start <= longest else _cut_near(documents, index, longest)
        size -= end - cuts[index]
        if size <= 0:
            break
    train = np.stack([documents.spans[:, 0], cuts], axis=1)
    valid = np.stack([cuts, documents.spans[:, 1]], axis=1)
    return (
        documents.with_spans(train[train[:, 0] < train[:, 1]]),
        documents.with_spans(valid[valid[:, 0] < valid[:, 1]]),
    )


def _is_typical(documents: Passages, chosen: np.ndarray) -> bool:
    """Tell whether those documents hold enough of the text to stand for all of it."""
    return bool(documents.lengths[chosen].sum() >= documents.size / 4)


def _cut_near(documents: Passages, index: int, ending: int) -> int:
    """The offset of a natural break, a little more than `ending` bytes before a document's end."""
    start, end = documents.spans[index]
    reach = min(ending, 2000)
    first = max(start, end - ending - reach)
    [tail] = documents.with_spans(np.array([[first, end]]))
    lead = tail.encode()[:reach].decode(errors="ignore")
    return int(end - len(tail[last_boundary(lead) :].encode()))


def turn(places: Places) -> Places | float:
    """The golden-ratio sequence in [0, 1): the places below any bound are evenly spread."""
    return places * _GOLDEN % 1.0


def draw(documents: Passages, size: int) -> Passages:
    """About `size` bytes: whole documents where they are short, else stretches of them."""
    if documents.size <= size:
        return documents
    longest = max(_SHORTEST_STRETCH, size // _FEWEST_STRETCHES)
    counts = -(-documents.lengths // longest)
    owners = np.repeat(np.arange(len(documents)), counts)
    first, last = documents.spans[owners].T
    starts = first + (np.arange(len(owners)) - (counts.cumsum() - counts)[owners]) * longest
    stretches = np.stack([starts, np.minimum(starts + longest, last)], axis=1)
    order = np.argsort(turn(np.arange(len(owners))))
    enough = np.diff(stretches[order])[:, 0].cumsum().searchsorted(size, side="right")
    chosen = np.sort(order[: max(1, enough)])
    spans, bounds = stretches[chosen], documents.spans[owners[chosen]]
    for row, side in np.argwhere(spans != bounds):
        spans[row, side] = _next_break(documents, spans[row, side], bounds[row, 1])
    # Neighbours from one document become one passage again.
    joined = np.append(False, (spans[1:, 0] == spans[:-1, 1]) & (spans[1:, 0] != bounds[1:, 0]))
    spans = np.stack([spans[~joined, 0], spans[~np.roll(joined, -1), 1]], axis=1)
    return documents.with_spans(spans[spans[:, 0] < spans[:, 1]])


def _next_break(documents: Passages, offset: int, end: int) -> int:
    """The next space, or failing that the start of a character."""
    [ahead] = documents.with_spans(np.array([[offset, min(end, offset + 200)]])).encoded()
    found = re.search(rb"[ \n]", ahead) or re.search(rb"[^\x80-\xbf]", ahead)
    return offset + found.start() if found else end
