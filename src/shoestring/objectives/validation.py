"""Held-out text in consecutive windows, none of which crosses into another document."""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from shoestring.data.token_store import Stream
from shoestring.protocols import PARTS, FromSource, Part, Validation
from shoestring.settings.schema import EvalSettings


class Window(NamedTuple):
    """This is a batch of held-out windows. Past its size, a row repeats its last token."""

    tokens: np.ndarray  # [rows, 1 + longest], from the token before the window
    sizes: np.ndarray  # [rows, 1]
    places: np.ndarray  # of each token in its source, to key draws that no setting changes

    @property
    def mask(self) -> np.ndarray:
        """Return [rows, longest] flags, which are true where a window has a token of its own."""
        return np.arange(1, self.tokens.shape[1]) <= self.sizes


class Windows:
    """This cuts held-out text into windows of at most `length`. Calling it yields their batches."""

    def __init__(
        self, stream: Stream, length: int, settings: EvalSettings, to_batch: Callable[[Window], Any]
    ) -> None:
        self._tokens = stream.own_tokens()
        self._batch_size = settings.batch
        self._to_batch = to_batch
        offsets = stream.offsets - stream.offsets[0]
        targets = np.diff(offsets) - 1  # nothing in a document predicts its first token
        per_document = (targets + length - 1) // length
        documents = np.repeat(np.arange(len(per_document)), per_document)
        first_windows = per_document.cumsum() - per_document
        places = np.arange(len(documents)) - first_windows[documents]
        documents = documents[PARTS[settings.part]]
        places = places[PARTS[settings.part]]
        self._starts = offsets[documents] + places * length
        self._sizes = np.minimum(length, offsets[documents + 1] - 1 - self._starts)

    def __call__(self, limit: int | None, part: Part = "all") -> Iterator[tuple[Any, int]]:
        """Yield each batch and its number of windows, from at most `limit` evenly spread ones."""
        all_starts, all_sizes = self._select(part)
        total = len(all_starts)
        chosen = np.linspace(0, total, min(total, limit or total), endpoint=False, dtype=np.int64)
        chosen = chosen[np.argsort(-all_sizes[chosen], kind="stable")]  # so that few are padded
        for first in range(0, len(chosen), self._batch_size):
            windows = chosen[first : first + self._batch_size]
            starts = all_starts[windows, None]
            sizes = all_sizes[windows, None]
            places = starts + np.minimum(np.arange(sizes.max() + 1), sizes)
            tokens = self._tokens[places].astype(np.int64)
            yield self._to_batch(Window(tokens, sizes, places)), len(windows)

    def _select(self, part: Part) -> tuple[np.ndarray, np.ndarray]:
        """Return the starts and sizes of a part's windows. A single window is cut in two."""
        starts = self._starts
        sizes = self._sizes
        if part != "all" and len(starts) == 1 and sizes[0] > 1:
            half = sizes[0] // 2
            starts = np.array([starts[0], starts[0] + half])
            sizes = np.array([half, sizes[0] - half])
        return starts[PARTS[part]], sizes[PARTS[part]]


def validate_by_source(
    stream: Stream, validation_of: Callable[[Stream], Validation]
) -> Validation | None:
    """Return the held-out batches, marked by source if there are several, or None without text."""
    if not stream.text_tokens():
        return None
    if not stream.sources:
        return validation_of(stream)
    parts = {
        name: validation_of(part) for name, part in stream.sources.items() if part.text_tokens()
    }

    def batches(limit: int | None, part: Part = "all") -> Iterator[tuple[Any, int]]:
        for name, validation in parts.items():
            share = stream.sources[name].text_tokens() / stream.text_tokens()
            own_limit = None
            if limit:
                own_limit = math.ceil(limit * share)
            for batch, size in validation(own_limit, part):
                yield FromSource(name, batch), size

    return batches
