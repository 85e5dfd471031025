"""The path from a user's files to a token store, with each stage cached by content."""

import hashlib
import logging
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import closing
from functools import partial
from itertools import chain
from pathlib import Path

import numpy as np

from shoestring.data.cache import cached, crc32, entry
from shoestring.data.cleaning import cleaned
from shoestring.data.overlap import remove_seen_text
from shoestring.data.sources import (
    Source,
    for_training,
    gather,
    locate,
    say_what_was_read,
    short_names,
)
from shoestring.data.split import draw, hold_out
from shoestring.data.text_store import Passages, TextStore
from shoestring.data.token_store import Provenance, TokenStore
from shoestring.data.tokenize import Split, split_bytes, write_token_store
from shoestring.data.workers import Workers
from shoestring.errors import InputError
from shoestring.readers.selection import listed
from shoestring.settings.schema import TOKENIZER_KINDS, Settings
from shoestring.tokenizer.load import open_tokenizer
from shoestring.tokenizer.tokenizer import Tokenizer
from shoestring.tokenizer.train import sample_bytes, train_tokenizer, warn_of_deletions
from shoestring.tokenizer.unknown import report_unknown
from shoestring.tokenizer.words import measure_novelty, weigh_by_spread
from shoestring.utils.files import fingerprint, read_json, write_json
from shoestring.utils.units import format_count

log = logging.getLogger(__name__)

_ALWAYS_READ = 2**28  # bytes: runs of any budget then hold out the same text
_MOST_COUNTED, _SHORT_TEXT, _SMALL_VOCABULARY = 2**24, 2**23, 8192  # bytes, bytes and tokens
_SAMPLE_BYTES, _SAMPLE_STRETCH = 2**18, 1024  # to find the bytes per token from
_HASHED_BYTES = 2**20  # at a time


class RawCorpus:
    """`tokenizer` is a run's own copy, which then stands for whatever the settings name."""

    def __init__(
        self, settings: Settings, tokenizer: Tokenizer | None, sample_only: bool = False
    ) -> None:
        self._settings, data = settings, settings.data
        if data.weights and len(data.weights) != len(settings.corpus):
            raise InputError(
                f"Setting data.weights has {len(data.weights)} numbers for {len(settings.corpus)} "
                "corpora. Give one for each, and put quotes around any glob."
            )
        if data.tokenizer not in TOKENIZER_KINDS and settings.clean.normalise != "none":
            raise InputError(
                "clean.normalise cannot change an existing data.tokenizer. Leave one out."
            )
        self._valid_sources = locate(settings.valid, True, data)
        self._sources = locate(
            settings.corpus, bool(data.weights), data, self._valid_sources, sample_only
        )
        if data.discovery == "full":
            self._set_splits_aside()
        self._existing = (
            None
            if data.tokenizer in TOKENIZER_KINDS
            else tokenizer or open_tokenizer(data.tokenizer)
        )
        self._tokenizer = tokenizer or self._existing
        self._shares = np.array(data.weights or [1]) / sum(data.weights or [1])
        self.vocab_sizes = (self._existing.size,) if self._existing else ()
        self.weights = data.weights
        self._workers = Workers()  # from reading until the end of tokenizing
        self._gathered: Sequence[Source] = ()

    def _set_splits_aside(self) -> None:
        """A corpus's own validation split is its held-out text, unless the settings say more."""
        data = self._settings.data
        pairs = [for_training(s, data.rules) for s in self._sources]
        self._sources = [source for source, _ in pairs]
        if not (valid := [part for _, parts in pairs for part in parts]):
            return
        names = listed(part.inner for part in valid)
        if self._valid_sources or data.weights or not data.holdout:
            log.warning(f"Kept out of training, as the validation split: {names}.")
        else:
            log.info(f"Taking the held-out text from {names}.")
            self._valid_sources = [Source(names, valid)]

    def likely_bytes(self) -> float:
        return sum(source.likely_bytes() for source in self._sources)

    def read(self, most_bytes: int | None) -> tuple[str, int]:
        if (sources := self._limited(most_bytes)) != self._gathered:
            with self._workers.closed_on_error():
                self._gathered, self._stores = sources, self._gather(sources)
            self._whole, self._valid = self._split()
            self._dropped = sum((Counter(store.dropped) for store in self._stores), Counter[str]())
            self._warn()
        self._train = self._whole
        if most_bytes:
            parts = zip(self._whole.items(), self._shares, strict=True)
            self._train = {
                name: draw(part, round(most_bytes * share)) for (name, part), share in parts
            }
        self._text = fingerprint([store.identity for store in self._stores], _digest(self._valid))
        self._identity = fingerprint(self._text, _digest(self._train))
        return self._identity, split_bytes(self._train)

    def novelty(self) -> float:
        if self._tokenizer or split_bytes(self._whole) > _MOST_COUNTED:
            return 0.0

        def write(folder: Path) -> None:
            texts = chain.from_iterable(self._whole.values())
            write_json(folder / "words.json", {"novelty": measure_novelty(texts)})

        folder = entry(self._settings.data, "words", self._text)
        return cached(folder, lambda folder: read_json(folder / "words.json")["novelty"], write)

    def likely_tokens(self, vocab_size: int) -> float | None:
        tokenizer, supplies = self._tokenizer or self._trained(vocab_size), []
        for source, name, share in zip(self._gathered, self._train, self._shares, strict=True):
            part = self._train[name]
            if part.size < self._whole[name].size or source.has_more(self._dropped):
                sample = part.sample(_SAMPLE_BYTES, _SAMPLE_STRETCH)
                tokens = sum(map(len, tokenizer.encode_all([*sample])))
                supplies.append(float(tokens * part.size / max(1, sample.size) / share))
        return min(supplies, default=None)

    def tokenize(self, vocab_size: int) -> TokenStore:
        size, whole = split_bytes(self._train), split_bytes(self._whole)
        if size < whole:
            log.info(
                f"Using {format_count(size)} of the {format_count(whole)} bytes read "
                "(see data.max_bytes)."
            )
        tokenizer, data = self._tokenizer or self._trained(vocab_size), self._settings.data
        names = [list(split) for split in (self._train, self._valid) if len(split) > 1]
        made_by: Provenance = {
            "vocab_size": vocab_size,
            "weights": data.weights,
            "clean": self._settings.clean.model_dump(),
            "tokenizer_kind": data.tokenizer if data.tokenizer in TOKENIZER_KINDS else None,
        }
        how = tokenizer.identity, names, made_by, self._dropped, data.rules
        folder = entry(data, "tokens", self._identity, *how)
        with closing(self._workers):
            return cached(folder, TokenStore, partial(self._write_tokens, tokenizer, made_by))

    def _limited(self, most_bytes: int | None) -> list[Source]:
        if not most_bytes:
            return self._sources
        # With room for what cleaning drops, and for misjudged sizes.
        limits = max(_ALWAYS_READ, 2 * most_bytes) * self._shares
        pairs = zip(self._sources, limits, strict=True)
        return [source.limited(round(limit)) for source, limit in pairs]

    def _gather(self, sources: Sequence[Source]) -> list[TextStore]:
        data, using = self._settings.data, (self._existing, self._workers)
        valid = [gather(self._valid_sources, data, *using)] if self._valid_sources else []
        return [cleaned(gather(sources, data, *using), self._settings, *using), *valid]

    def _warn(self) -> None:
        say_what_was_read(self._gathered, self._stores[0])
        for store in self._stores[1:]:
            say_what_was_read(self._valid_sources, store, " to validate on")
        if self._existing:
            sample = [*self._stores[0].documents.sample(_SAMPLE_BYTES, _SAMPLE_STRETCH)]
            report_unknown(self._existing, sample, "the corpus", must_learn=True)

    def _split(self) -> tuple[Split, Split]:
        data = self._settings.data
        whole = by_name(self._sources, self._stores[0])
        if self._valid_sources:
            valid = by_name(self._valid_sources, self._stores[1])
            if not self._settings.valid:  # nobody asked for all of it to be scored
                valid = {name: draw(part, data.holdout_bytes) for name, part in valid.items()}
            return whole, valid
        train, valid = {}, {}
        for (name, part), share in zip(whole.items(), self._shares, strict=True):
            size = min(data.holdout_bytes * share, data.holdout * part.size)
            train[name], valid[name] = hold_out(part, round(size), prefer_whole=data.rules > 1)
        return train, valid

    def _trained(self, vocab_size: int) -> Tokenizer:
        data, normalise = self._settings.data, self._settings.clean.normalise

        # A large vocabulary has room for every word, and a long text has names of all kinds.
        is_short = vocab_size <= _SMALL_VOCABULARY and split_bytes(self._whole) <= _SHORT_TEXT
        by_spread = is_short and data.spread and data.rules > 1

        def sample(size: int) -> chain[str]:
            parts = zip(self._whole.values(), self._shares, strict=True)
            return chain.from_iterable(part.sample(round(size * share)) for part, share in parts)

        def write(folder: Path) -> None:
            log.info("Training the tokenizer.")
            texts: Iterable[str] = sample(sample_bytes(data.tokenizer, vocab_size))
            if by_spread:
                texts = weigh_by_spread(texts)
            train_tokenizer(texts, vocab_size, data.tokenizer, normalise).save(
                folder / "tokenizer.json"
            )
            write_json(folder / "checksums.json", _checksums(folder))

        if normalise == "ascii":
            warn_of_deletions(sample(500_000))
        how = data.weights, data.tokenizer, vocab_size, normalise, by_spread
        folder = entry(data, "tokenizers", self._text, *how)
        return cached(folder, _load_tokenizer, write)

    def _write_tokens(self, tokenizer: Tokenizer, made_by: Provenance, folder: Path) -> None:
        train, valid, workers = [*self._train.values()], [*self._valid.values()], self._workers
        workers.start(split_bytes(self._train))
        texts, kept = [], 0
        for store in self._stores:
            spans = np.concatenate(
                [part.spans for part in train + valid if part.file == store.documents.file]
            )
            spans = spans[np.argsort(spans[:, 0], kind="stable")]
            owners = store.documents.spans[:, 1].searchsorted(spans[:, 0], "right")
            kept += int(np.count_nonzero(np.diff(owners, prepend=-1)))
            texts.append(store.documents.with_spans(spans))
        unread = sum(len(store.documents) for store in self._stores) - kept
        with workers.closed_on_error():  # before the files that they read are removed
            digest = workers.submit(_sha256, texts)
            unseen = self._find_unseen()
            seen_bytes = split_bytes(self._valid) - split_bytes(unseen)
            made_by = made_by | {"valid_overlap": seen_bytes / max(1, split_bytes(self._valid))}
            if self._settings.data.rules == 1:  # such a run keeps the score that it began with
                unseen = self._valid
            else:
                made_by["unscored_bytes"] = seen_bytes

            def provenance() -> Provenance:
                return {
                    "identity": self._identity,
                    "documents": kept,
                    "text_sha256": digest.result(),
                    "dropped": self._dropped + Counter(beyond_budget=unread),
                    **made_by,
                }

            write_token_store(folder, tokenizer, self._train, unseen, workers, provenance)

    def _find_unseen(self) -> Split:
        """Compare with all the text that was read, so that runs of any budget are scored alike."""
        spans = np.concatenate([part.spans for part in self._whole.values()])
        train = self._stores[0].documents.with_spans(spans)
        parts = self._valid.items()
        return {name: remove_seen_text(part, train, self._workers) for name, part in parts}


def _sha256(texts: Sequence[Passages]) -> str:
    """Of them all, joined end to end."""
    digest = hashlib.sha256()
    for text in texts:
        for batch in text.batches(_HASHED_BYTES):
            starts, ends = batch.spans.T
            gaps = starts[1:] != ends[:-1]
            runs = np.stack([starts[np.append(True, gaps)], ends[np.append(gaps, True)]], axis=1)
            for run in batch.with_spans(runs).encoded():
                digest.update(run)
    return digest.hexdigest()


def by_name(sources: Sequence[Source], store: TextStore) -> dict[str, Passages]:
    return dict(zip(short_names(sources), store.sources, strict=True))


def _load_tokenizer(folder: Path) -> Tokenizer:
    if read_json(folder / "checksums.json") != _checksums(folder):
        raise ValueError(f"{folder} does not match its checksum")
    return Tokenizer.load(folder / "tokenizer.json")


def _checksums(folder: Path) -> dict[str, str]:
    return {"tokenizer.json": crc32(folder / "tokenizer.json")}


def _digest(split: Split) -> list[str]:
    return [
        hashlib.sha256(part.spans.astype("<i8").tobytes()).hexdigest() for part in split.values()
    ]
