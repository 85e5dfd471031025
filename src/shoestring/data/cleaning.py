"""A text store, cleaned as the settings ask: filter, drop duplicates, cut repeats."""

from collections import Counter
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import numpy as np

from shoestring.data.cache import Journal, cached, entry
from shoestring.data.dedup import find_repeats, first_copies, whole_characters
from shoestring.data.text_store import FILES, Passages, TextStore, append_document, seal_text_store
from shoestring.data.tokenize import encoded
from shoestring.data.workers import Workers
from shoestring.errors import InputError
from shoestring.settings.schema import CleanSettings, Settings
from shoestring.tokenizer.tokenizer import Tokenizer
from shoestring.tokenizer.train import train_tokenizer
from shoestring.utils.console import Meter
from shoestring.utils.files import remove

_FILTER_VOCAB_SIZE, _FILTER_SAMPLE_BYTES = 32_768, 16_000_000


def cleaned(
    store: TextStore, settings: Settings, tokenizer: Tokenizer | None, workers: Workers
) -> TextStore:
    """The filter counts with `tokenizer`, or with one that it trains for the purpose."""
    clean = settings.clean
    asked = clean.max_tokens_per_character, clean.duplicates, clean.repeats
    if not any(asked):
        return store
    folder = entry(
        settings.data,
        "texts",
        store.identity,
        store.dropped,
        store.notices,
        asked,
        tokenizer and tokenizer.identity,
    )
    return cached(folder, TextStore, lambda fresh: _write(fresh, store, clean, tokenizer, workers))


def _write(
    folder: Path,
    store: TextStore,
    clean: CleanSettings,
    tokenizer: Tokenizer | None,
    workers: Workers,
) -> None:
    documents, dropped = store.documents, Counter(store.dropped)

    def keep(wanted: np.ndarray, reason: str) -> Passages:
        dropped[reason] += int((~wanted).sum())
        return documents.with_spans(documents.spans[wanted])

    if cutoff := clean.max_tokens_per_character:
        tokenizer = tokenizer or train_tokenizer(
            documents.sample(_FILTER_SAMPLE_BYTES), _FILTER_VOCAB_SIZE
        )
        documents = keep(compressible(documents, tokenizer, cutoff, workers), "filtered")
        if not len(documents):
            raise InputError(
                f"Setting clean.max_tokens_per_character={cutoff} drops every document. Raise it."
            )
    if clean.duplicates:
        documents = keep(first_copies(documents), "duplicate")
    scratch = folder / "scratch"
    remove(scratch)
    scratch.mkdir()
    texts: Iterator[str] = iter(documents)
    if clean.repeats:
        texts = _without(documents, find_repeats(documents, clean.repeats, scratch), dropped)
    bounds = documents.spans[:, 1].searchsorted(
        [part.spans[-1, 1] for part in store.sources], "right"
    )
    counts = [0] * len(bounds)
    with Journal(folder, FILES) as journal:
        for source, size in enumerate(np.diff(bounds, prepend=0)):
            for text in filter(None, islice(texts, size)):
                append_document(journal, text)
                counts[source] += 1
    del texts  # which closes its files
    remove(scratch)
    if 0 in counts:
        raise InputError(
            f"Cleaning leaves nothing of corpus number {counts.index(0) + 1}. Leave it out, or "
            "loosen the clean settings."
        )
    seal_text_store(folder, counts, dropped, store.notices)


def _without(
    documents: Passages, cuts: Iterator[tuple[int, int]], dropped: Counter[str]
) -> Iterator[str]:
    """Each document less its cuts, or an empty string if only space is left."""
    never = (2**62, 2**62)
    cut = next(cuts, never)
    for (start, end), document in zip(documents.each_span(), documents, strict=True):
        while cut[1] <= start:
            cut = next(cuts, never)
        if cut[0] >= end:
            yield document
            continue
        text, kept, reached = document.encode(), [], 0
        while cut[0] < end:
            first, last = whole_characters(text, max(0, cut[0] - start), cut[1] - start)
            kept.append(text[reached:first])
            reached = max(reached, last)
            dropped["repeated_passages"] += 1
            if cut[1] > end:
                break
            cut = next(cuts, never)
        rest = b"".join([*kept, text[reached:]])
        dropped["repeated_bytes"] += len(text) - len(rest)
        left = rest.decode()
        if not left.strip():
            dropped["repeated"] += 1
            left = ""
        yield left


def compressible(
    documents: Passages, tokenizer: Tokenizer, cutoff: float, workers: Workers
) -> np.ndarray:
    """tokens < cutoff × characters. Markup, tables of numbers and noise need many more."""
    meter, kept = Meter("Filtering", documents.size), []
    workers.start(documents.size)
    for batch in encoded([documents], tokenizer, workers):
        tokens = np.diff(batch.starts, append=len(batch.ids)) - 1
        kept.append(tokens < cutoff * batch.characters)
        meter.advance(batch.bytes)
    return np.concatenate(kept)
