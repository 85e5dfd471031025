"""The path from a user's files to a token store, with each stage cached by content."""

import hashlib
import logging
from collections import Counter
from collections.abc import Sequence
from contextlib import closing
from functools import partial
from itertools import chain
from pathlib import Path

import numpy as np

from shoestring.data.cache import load_or_write, locate_entry
from shoestring.data.cleaning import clean_texts
from shoestring.data.first_rules import choose_rules
from shoestring.data.gathering import gather_texts, say_what_was_read, split_by_source
from shoestring.data.overlap import remove_seen_text
from shoestring.data.own_tokenizer import load_or_train_tokenizer
from shoestring.data.sources import Part, Source, find_sources, set_splits_aside
from shoestring.data.split import draw_passages, hold_out
from shoestring.data.text_store import Passages, Split, TextStore, hash_text, split_bytes
from shoestring.data.token_store import Provenance, TokenStore
from shoestring.data.tokenize import write_token_store
from shoestring.data.workers import Workers
from shoestring.errors import InputError
from shoestring.settings.schema import TOKENIZER_KINDS, Settings
from shoestring.tokenizer.load import open_tokenizer
from shoestring.tokenizer.tokenizer import Tokenizer
from shoestring.tokenizer.unknown import report_unknown
from shoestring.tokenizer.words import measure_novelty
from shoestring.utils.files import read_json, write_json
from shoestring.utils.hashing import fingerprint
from shoestring.utils.units import format_count, listed

log = logging.getLogger(__name__)

_ALWAYS_READ = 2**28  # bytes: runs of any budget then hold out the same text
_READING_MARGIN = 2  # times the bytes needed, for what cleaning drops and for misjudged sizes
_MOST_COUNTED = 2**24  # bytes of text whose novelty is measured


class RawCorpus:
    """Text that is yet to be read, split and tokenized. The methods are those of `Corpus`.

    `tokenizer` is a run's own copy, which then stands for whatever the settings name.
    """

    def __init__(
        self, settings: Settings, tokenizer: Tokenizer | None, sample_only: bool = False
    ) -> None:
        _require_fitting_settings(settings)
        data = settings.data
        self._settings = settings
        self._rules = choose_rules(data)
        self._valid_sources = find_sources(settings.valid, data, apart=True)
        self._sources = find_sources(
            settings.corpus, data, bool(data.weights), self._valid_sources, sample_only
        )
        if self._rules.sets_splits_aside:
            self._set_splits_aside()
        self._brought_tokenizer = None  # by the user, as opposed to one trained on this text
        self.vocab_sizes: tuple[int, ...] = ()
        if data.tokenizer not in TOKENIZER_KINDS:
            self._brought_tokenizer = tokenizer or open_tokenizer(data.tokenizer)
            self.vocab_sizes = (self._brought_tokenizer.size,)
        self._tokenizer = tokenizer or self._brought_tokenizer
        self.weights = data.weights
        self._shares = np.array(data.weights or [1]) / sum(data.weights or [1])
        self._workers = Workers()  # from reading until the end of tokenizing
        # `read` fills in the rest.
        self._read_sources: Sequence[Source] = ()  # as far as they were read
        self._stores: list[TextStore] = []  # of the corpus, and of any separate held-out text
        self._dropped: Counter[str] = Counter()
        self._whole: Split = {}  # all the training text that was read
        self._train: Split = {}  # as much of that as the budget needs
        self._valid: Split = {}
        self._whole_identity = ""
        self._train_identity = ""

    def likely_bytes(self) -> float:
        return sum(source.estimate_bytes() for source in self._sources)

    def read(self, most_bytes: int | None) -> tuple[str, int]:
        sources = self._limit_sources(most_bytes)
        if sources != self._read_sources:
            self._read_and_split(sources)
        self._train = self._whole
        if most_bytes:
            parts = zip(self._whole.items(), self._shares, strict=True)
            self._train = {
                name: draw_passages(text, round(most_bytes * share))
                for (name, text), share in parts
            }
        stores = [store.identity for store in self._stores]
        self._whole_identity = fingerprint(stores, _hash_spans(self._valid))
        self._train_identity = fingerprint(self._whole_identity, _hash_spans(self._train))
        return self._train_identity, split_bytes(self._train)

    def novelty(self) -> float:
        if self._tokenizer or split_bytes(self._whole) > _MOST_COUNTED:
            return 0.0

        def load(folder: Path) -> float:
            return read_json(folder / "words.json")["novelty"]

        def write(folder: Path) -> None:
            texts = chain.from_iterable(self._whole.values())
            write_json(folder / "words.json", {"novelty": measure_novelty(texts)})

        folder = locate_entry(self._settings.data, "words", self._whole_identity)
        return load_or_write(folder, load, write)

    def likely_tokens(self, vocab_size: int) -> float | None:
        tokenizer = self._choose_tokenizer(vocab_size)
        supplies = []
        for source, name, share in zip(self._read_sources, self._train, self._shares, strict=True):
            text = self._train[name]
            if text.size < self._whole[name].size or source.has_unread_text(self._dropped):
                supplies.append(float(_estimate_tokens(text, tokenizer) / share))
        return min(supplies, default=None)

    def tokenize(self, vocab_size: int) -> TokenStore:
        data = self._settings.data
        used_bytes = split_bytes(self._train)
        read_bytes = split_bytes(self._whole)
        if used_bytes < read_bytes:
            log.info(
                f"Using {format_count(used_bytes)} of the {format_count(read_bytes)} bytes read "
                "(see data.max_bytes)."
            )
        tokenizer = self._choose_tokenizer(vocab_size)
        names = [list(split) for split in (self._train, self._valid) if len(split) > 1]
        made_by: Provenance = {
            "vocab_size": vocab_size,
            "weights": data.weights,
            "clean": self._settings.clean.model_dump(),
            "tokenizer_kind": None if self._brought_tokenizer else data.tokenizer,
        }
        how = tokenizer.identity, names, made_by, self._dropped, data.rules
        folder = locate_entry(data, "tokens", self._train_identity, *how)
        write = partial(self._write_tokens, tokenizer, made_by)
        with closing(self._workers):
            return load_or_write(folder, TokenStore, write)

    def _set_splits_aside(self) -> None:
        """Keep the corpus's own held-out splits out of training.

        Its validation split is the held-out text, unless the settings say more.
        """
        data = self._settings.data
        valid_parts: list[Part] = []
        for number, source in enumerate(self._sources):
            self._sources[number], parts = set_splits_aside(source, data.rules)
            valid_parts += parts
        if not valid_parts:
            return
        names = listed(part.inner for part in valid_parts)
        if self._valid_sources or data.weights or not data.holdout:
            log.warning(f"Kept out of training, as the validation split: {names}.")
        else:
            log.info(f"Taking the held-out text from {names}.")
            self._valid_sources = [Source(names, valid_parts)]

    def _limit_sources(self, most_bytes: int | None) -> list[Source]:
        """Return as much of each source as is worth reading for a run that needs `most_bytes`."""
        if not most_bytes:
            return self._sources
        limits = max(_ALWAYS_READ, _READING_MARGIN * most_bytes) * self._shares
        pairs = zip(self._sources, limits, strict=True)
        return [source.limit_to(round(limit)) for source, limit in pairs]

    def _read_and_split(self, sources: Sequence[Source]) -> None:
        """Read and clean the sources, choose the held-out text, and say what was found."""
        data = self._settings.data
        tokenizer = self._brought_tokenizer
        workers = self._workers
        with workers.closed_on_error():
            valid_stores = []
            if self._valid_sources:
                valid_stores = [gather_texts(self._valid_sources, data, tokenizer, workers)]
            store = gather_texts(sources, data, tokenizer, workers)
            store = clean_texts(store, self._settings, tokenizer, workers)
        self._read_sources = sources
        self._stores = [store, *valid_stores]
        self._whole, self._valid = self._split()
        self._dropped = sum((Counter(each.dropped) for each in self._stores), Counter[str]())
        say_what_was_read(sources, store)
        for valid_store in valid_stores:
            say_what_was_read(self._valid_sources, valid_store, " to validate on")
        if tokenizer:
            sample = list(store.documents.sample_for_tokenizer())
            report_unknown(tokenizer, sample, "the corpus", must_learn=True)

    def _split(self) -> tuple[Split, Split]:
        """Return the training text and the held-out text."""
        data = self._settings.data
        whole = split_by_source(self._sources, self._stores[0])
        if self._valid_sources:
            valid = split_by_source(self._valid_sources, self._stores[1])
            if not self._settings.valid:  # nobody asked for all of it to be scored
                valid = {name: draw_passages(valid[name], data.holdout_bytes) for name in valid}
            return whole, valid
        train = {}
        valid = {}
        for (name, text), share in zip(whole.items(), self._shares, strict=True):
            size = round(min(data.holdout_bytes * share, data.holdout * text.size))
            train[name], valid[name] = hold_out(text, size, self._rules.holds_out_whole_documents)
        return train, valid

    def _choose_tokenizer(self, vocab_size: int) -> Tokenizer:
        """Return the run's or the user's tokenizer, or else one that is trained on this text."""
        if self._tokenizer:
            return self._tokenizer
        return load_or_train_tokenizer(
            self._whole, self._whole_identity, self._shares, self._settings, vocab_size
        )

    def _write_tokens(self, tokenizer: Tokenizer, made_by: Provenance, folder: Path) -> None:
        """Write the token store, with a record of the text that is behind it."""
        workers = self._workers
        workers.start(split_bytes(self._train))
        used, used_documents = self._list_used_text()
        unused_documents = sum(len(store.documents) for store in self._stores) - used_documents
        with workers.closed_on_error():  # before the files that they read are removed
            digest = workers.submit(hash_text, used)
            valid, overlap = self._choose_scored_text()

            def describe_text() -> Provenance:
                return {
                    "identity": self._train_identity,
                    "documents": used_documents,
                    "text_sha256": digest.result(),
                    "dropped": self._dropped + Counter(beyond_budget=unused_documents),
                    **made_by,
                    **overlap,
                }

            write_token_store(folder, tokenizer, self._train, valid, workers, describe_text)

    def _list_used_text(self) -> tuple[list[Passages], int]:
        """Return each store's passages that are trained on or held out, and how many documents."""
        parts = [*self._train.values(), *self._valid.values()]
        used = []
        count = 0
        for store in self._stores:
            documents = store.documents
            spans = np.concatenate([part.spans for part in parts if part.file == documents.file])
            spans = spans[np.argsort(spans[:, 0], kind="stable")]
            owners = documents.spans[:, 1].searchsorted(spans[:, 0], "right")
            count += int(np.count_nonzero(np.diff(owners, prepend=-1)))
            used.append(documents.with_spans(spans))
        return used, count

    def _choose_scored_text(self) -> tuple[Split, Provenance]:
        """Return the held-out text to score, and how much of it the training text has too.

        It is compared with all the text that was read, so that runs of any budget are scored alike.
        """
        spans = np.concatenate([text.spans for text in self._whole.values()])
        train = self._stores[0].documents.with_spans(spans)
        unseen = {
            name: remove_seen_text(text, train, self._workers) for name, text in self._valid.items()
        }
        seen_bytes = split_bytes(self._valid) - split_bytes(unseen)
        overlap = seen_bytes / max(1, split_bytes(self._valid))
        if not self._rules.scores_only_unseen_text:
            return self._valid, {"valid_overlap": overlap}
        return unseen, {"valid_overlap": overlap, "unscored_bytes": seen_bytes}


def _require_fitting_settings(settings: Settings) -> None:
    """Refuse weights that do not match the corpora, and normalising for a finished tokenizer."""
    data = settings.data
    if data.weights and len(data.weights) != len(settings.corpus):
        raise InputError(
            f"Setting data.weights has {len(data.weights)} numbers for {len(settings.corpus)} "
            "corpora. Give one for each, and put quotes around any glob."
        )
    if data.tokenizer not in TOKENIZER_KINDS and settings.clean.normalise != "none":
        raise InputError("clean.normalise cannot change an existing data.tokenizer. Leave one out.")


def _estimate_tokens(text: Passages, tokenizer: Tokenizer) -> float:
    """Return about how many tokens a text has, going by a sample."""
    sample = text.sample_for_tokenizer()
    tokens = sum(len(ids) for ids in tokenizer.encode_all(list(sample)))
    return tokens * text.size / max(1, sample.size)


def _hash_spans(split: Split) -> list[str]:
    """Return a hash, for each source, of where its passages stand in their store."""
    return [
        hashlib.sha256(text.spans.astype("<i8").tobytes()).hexdigest() for text in split.values()
    ]
