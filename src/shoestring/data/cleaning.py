"""A text store, cleaned as the settings ask: filter, drop duplicates, cut repeats."""

from collections import Counter
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import numpy as np

from shoestring.data.cache import load_or_write, locate_entry
from shoestring.data.dedup import find_first_copies, find_repeats, shrink_to_characters
from shoestring.data.journal import Journal
from shoestring.data.text_store import FILES, Passages, TextStore, append_document, seal_text_store
from shoestring.data.tokenize import encode_documents
from shoestring.data.workers import Workers
from shoestring.errors import InputError
from shoestring.settings.schema import CleanSettings, Settings
from shoestring.tokenizer.tokenizer import Tokenizer
from shoestring.tokenizer.train import train_tokenizer
from shoestring.utils.console import Meter
from shoestring.utils.files import remove

_FILTER_VOCAB_SIZE = 32_768
_FILTER_SAMPLE_BYTES = 16_000_000
_NO_MORE_CUTS = (2**62, 2**62)  # a span beyond any text


def clean_texts(
    store: TextStore, settings: Settings, tokenizer: Tokenizer | None, workers: Workers
) -> TextStore:
    """Return a store that is cleaned as the settings ask, which may be the same one.

    The filter counts with `tokenizer`, or with one that it trains for the purpose.
    """
    clean = settings.clean
    asked = clean.max_tokens_per_character, clean.duplicates, clean.repeats
    if not any(asked):
        return store
    how = asked, tokenizer and tokenizer.identity
    folder = locate_entry(
        settings.data, "texts", store.identity, store.dropped, store.notices, *how
    )
    return load_or_write(
        folder, TextStore, lambda fresh: _write_cleaned(fresh, store, clean, tokenizer, workers)
    )


def _write_cleaned(
    folder: Path,
    store: TextStore,
    clean: CleanSettings,
    tokenizer: Tokenizer | None,
    workers: Workers,
) -> None:
    """Write what cleaning leaves of a store into `folder`, with the counts of what it drops."""
    documents = store.documents
    dropped = Counter(store.dropped)
    if clean.max_tokens_per_character:
        kept = _filter_documents(documents, clean.max_tokens_per_character, tokenizer, workers)
        dropped["filtered"] += len(documents) - len(kept)
        documents = kept
    if clean.duplicates:
        kept = documents.select(find_first_copies(documents))
        dropped["duplicate"] += len(documents) - len(kept)
        documents = kept
    scratch = folder / "scratch"
    remove(scratch)
    scratch.mkdir()
    texts: Iterator[str] = iter(documents)
    if clean.repeats:
        texts = _cut_repeats(documents, find_repeats(documents, clean.repeats, scratch), dropped)
    source_ends = [source.spans[-1, 1] for source in store.sources]
    documents_per_source = np.diff(
        documents.spans[:, 1].searchsorted(source_ends, "right"), prepend=0
    )
    counts = [0] * len(store.sources)
    with Journal(folder, FILES) as journal:
        for source, count in enumerate(documents_per_source):
            for text in islice(texts, count):
                if text:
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


def _filter_documents(
    documents: Passages, cutoff: float, tokenizer: Tokenizer | None, workers: Workers
) -> Passages:
    """Return the documents with tokens < cutoff × characters.

    Markup, tables of numbers and noise need many more.
    """
    if tokenizer is None:
        tokenizer = train_tokenizer(documents.sample(_FILTER_SAMPLE_BYTES), _FILTER_VOCAB_SIZE)
    meter = Meter("Filtering", documents.size)
    workers.start(documents.size)
    are_kept = []
    for batch in encode_documents([documents], tokenizer, workers):
        tokens = np.diff(batch.starts, append=len(batch.ids)) - 1  # less the end-of-text token
        are_kept.append(tokens < cutoff * batch.characters)
        meter.advance(batch.bytes)
    kept = documents.select(np.concatenate(are_kept))
    if not len(kept):
        raise InputError(
            f"Setting clean.max_tokens_per_character={cutoff} drops every document. Raise it."
        )
    return kept


def _cut_repeats(
    documents: Passages, cuts: Iterator[tuple[int, int]], dropped: Counter[str]
) -> Iterator[str]:
    """Yield each document less the spans `cuts`, or an empty string if only space is left."""
    cut_start, cut_end = next(cuts, _NO_MORE_CUTS)
    for (start, end), document in zip(documents.each_span(), documents, strict=True):
        while cut_end <= start:
            cut_start, cut_end = next(cuts, _NO_MORE_CUTS)
        if cut_start >= end:
            yield document
            continue
        text = document.encode()
        kept = []
        reached = 0
        while cut_start < end:
            first, last = shrink_to_characters(text, max(0, cut_start - start), cut_end - start)
            kept.append(text[reached:first])
            reached = max(reached, last)
            dropped["repeated_passages"] += 1
            if cut_end > end:  # it goes on in the next document
                break
            cut_start, cut_end = next(cuts, _NO_MORE_CUTS)
        rest = b"".join([*kept, text[reached:]])
        dropped["repeated_bytes"] += len(text) - len(rest)
        left = rest.decode()
        if not left.strip():
            dropped["repeated"] += 1
            left = ""
        yield left
