"""Choosing text: some to hold out, and only as much of the rest as a budget can read."""

import re

import numpy as np

from shoestring.data.shuffling import shuffled
from shoestring.data.text_store import Passages
from shoestring.utils.hashing import golden_ratio_sequence
from shoestring.utils.text import last_boundary

_FEWEST_PASSAGES = 8  # that held-out endings are spread over
_ENOUGH_DOCUMENTS = 20  # to hold out whole ones
_TYPICAL_SHARE = 0.25  # of the text, which the documents short enough to hold out must have
_CUT_REACH = 2000  # bytes before an ending, in which a natural break is looked for
_FEWEST_STRETCHES = 256  # that are drawn from long documents
_SHORTEST_STRETCH = 2048  # bytes
_BREAK_REACH = 200  # bytes after the end of a stretch, in which a space is looked for


def hold_out(
    documents: Passages, size: int, prefer_whole: bool = True
) -> tuple[Passages, Passages]:
    """Return the training text, and about `size` bytes that are held out from it.

    These are whole documents where there are enough, and otherwise their endings. An ending has
    the names and the topic of a text that was trained on, so it is too easy.

    The split depends on the text alone, so runs with any seed or tokenizer are scored alike.
    """
    if size <= 0:
        return documents, documents.with_spans(documents.spans[:0])
    longest = max(1, size // min(len(documents), _FEWEST_PASSAGES))
    order = shuffled(np.arange(min(len(documents), size)), len(documents), key=0)
    fits = documents.lengths <= size
    are_typical = documents.lengths[fits].sum() >= _TYPICAL_SHARE * documents.size
    if prefer_whole and len(documents) >= _ENOUGH_DOCUMENTS and are_typical:
        longest = size
        order = order[fits[order]]
    starts, ends = documents.spans.T
    cuts = ends.copy()  # where the held-out part of each document begins
    missing = size
    for index in order:
        cuts[index] = _cut_off_ending(documents, index, longest)
        missing -= ends[index] - cuts[index]
        if missing <= 0:
            break
    train = _drop_empty(np.stack([starts, cuts], axis=1))
    valid = _drop_empty(np.stack([cuts, ends], axis=1))
    return documents.with_spans(train), documents.with_spans(valid)


def _cut_off_ending(documents: Passages, index: int, size: int) -> int:
    """Return the offset of a natural break a little more than `size` bytes before a document's end.

    It is the document's start if the document is no longer than that.
    """
    start, end = documents.spans[index]
    if end - start <= size:
        return start
    reach = min(size, _CUT_REACH)
    first = max(start, end - size - reach)
    [tail] = documents.with_spans(np.array([[first, end]]))
    lead = tail.encode()[:reach].decode(errors="ignore")
    ending = tail[last_boundary(lead) :]
    return int(end - len(ending.encode()))


def draw_passages(documents: Passages, size: int) -> Passages:
    """Return about `size` bytes from all over: whole documents if short, and else stretches."""
    if documents.size <= size:
        return documents
    longest = max(_SHORTEST_STRETCH, size // _FEWEST_STRETCHES)
    stretches, owners = _cut_into_stretches(documents, longest)
    order = np.argsort(golden_ratio_sequence(np.arange(len(stretches))))
    lengths = stretches[:, 1] - stretches[:, 0]
    enough = lengths[order].cumsum().searchsorted(size, side="right")
    chosen = np.sort(order[: max(1, enough)])
    spans = stretches[chosen]
    bounds = documents.spans[owners[chosen]]
    for row, side in np.argwhere(spans != bounds):
        spans[row, side] = _find_next_break(documents, spans[row, side], bounds[row, 1])
    return documents.with_spans(_drop_empty(_join_neighbours(spans, bounds)))


def _cut_into_stretches(documents: Passages, longest: int) -> tuple[np.ndarray, np.ndarray]:
    """Return spans of at most `longest` bytes that cover the text, and the document of each."""
    counts = (documents.lengths + longest - 1) // longest
    owners = np.repeat(np.arange(len(documents)), counts)
    first_of_owner = (counts.cumsum() - counts)[owners]
    owner_starts, owner_ends = documents.spans[owners].T
    starts = owner_starts + (np.arange(len(owners)) - first_of_owner) * longest
    return np.stack([starts, np.minimum(starts + longest, owner_ends)], axis=1), owners


def _join_neighbours(spans: np.ndarray, bounds: np.ndarray) -> np.ndarray:
    """Join the spans that meet inside a document. `bounds` are the spans of their documents."""
    meets_previous = (spans[1:, 0] == spans[:-1, 1]) & (spans[1:, 0] != bounds[1:, 0])
    opens = np.append(True, ~meets_previous)
    closes = np.append(~meets_previous, True)
    return np.stack([spans[opens, 0], spans[closes, 1]], axis=1)


def _drop_empty(spans: np.ndarray) -> np.ndarray:
    return spans[spans[:, 0] < spans[:, 1]]


def _find_next_break(documents: Passages, offset: int, end: int) -> int:
    """Return the offset of the next space or, failing that, of the start of a character."""
    [ahead] = documents.with_spans(np.array([[offset, min(end, offset + _BREAK_REACH)]])).encoded()
    found = re.search(rb"[ \n]", ahead) or re.search(rb"[^\x80-\xbf]", ahead)
    if not found:
        return end
    return offset + found.start()
