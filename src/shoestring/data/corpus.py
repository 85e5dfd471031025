"""What a run needs of a corpus, whether that is raw text or was prepared before."""

import hashlib
import logging
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import Protocol

from shoestring.data.cache import load_or_write, locate_entry
from shoestring.data.first_rules import choose_rules
from shoestring.data.gathering import gather_texts, say_what_was_read, split_by_source
from shoestring.data.overlap import remove_seen_tokens
from shoestring.data.raw_corpus import RawCorpus
from shoestring.data.sources import find_sources
from shoestring.data.token_store import Stream, TokenStore, is_token_store
from shoestring.data.tokenize import write_token_store
from shoestring.data.workers import Workers
from shoestring.errors import InputError
from shoestring.readers.separators import DETECT, find_separator, keep_texts_apart
from shoestring.readers.sources import SAMPLE
from shoestring.settings.schema import TOKENIZER_KINDS, CleanSettings, DataSettings, Settings
from shoestring.tokenizer.load import open_tokenizer
from shoestring.tokenizer.tokenizer import Tokenizer
from shoestring.tokenizer.unknown import report_unknown
from shoestring.utils.hashing import fingerprint
from shoestring.utils.units import counted

log = logging.getLogger(__name__)

_LONG_DOCUMENT = 100_000  # bytes
_SAMPLE_TOKENS = 2**18  # in which a separator is looked for


class Corpus(Protocol):
    """The text of a run, on its way to a token store. Its methods are called in this order."""

    @property
    def vocab_sizes(self) -> tuple[int, ...]:
        """Return what data.vocab_size may be, ending with the real size, if a tokenizer exists."""

    @property
    def weights(self) -> tuple[float, ...]:
        """Return the weight of each source, or nothing if the sources are joined as they are."""

    def likely_bytes(self) -> float:
        """Return how much text there may be to read."""

    def read(self, most_bytes: int | None) -> tuple[str, int]:
        """Read and split the text, and return its identity and the bytes to train on.

        The identity is equal for equal text, split alike.
        """

    def novelty(self) -> float:
        """Return the chance that a word of new text is not in this one, or 0 if it is of no use."""

    def likely_tokens(self, vocab_size: int) -> float | None:
        """Return how many tokens a run can read before it repeats a source that has more text.

        It is None if all the text was taken. Otherwise, `read` may be called again.
        """

    def tokenize(self, vocab_size: int) -> TokenStore:
        """Return the text as tokens, first training a tokenizer of that size if there is none."""


def open_corpus(
    settings: Settings, tokenizer: Tokenizer | None = None, sample_only: bool = False
) -> Corpus:
    """Return the corpus that the settings name, without reading its text yet.

    `tokenizer` is the one that the run began with. `sample_only` is for a run that began without
    recording revisions: see `Dataset`.
    """
    if not settings.corpus:
        raise InputError(f"There is no corpus. Name files or folders, or `{SAMPLE}`.")
    if settings.objective.name == "passage_contrast":  # it learns what belongs to a document
        settings = settings.model_copy(update={"data": keep_texts_apart(settings.data)})
    if len(settings.corpus) == 1 and is_token_store(Path(settings.corpus[0])):
        return PreparedCorpus(settings, tokenizer)
    return RawCorpus(settings, tokenizer, sample_only)


class PreparedCorpus:
    """A folder written by `prepare`, with its own tokenizer and split. See `Corpus`."""

    def __init__(self, settings: Settings, tokenizer: Tokenizer | None) -> None:
        store = TokenStore(Path(settings.corpus[0]))
        self._store = store
        self._settings = settings
        self._tokenizer = tokenizer
        self.vocab_sizes = (store.manifest["vocab_size"], store.tokenizer.size)
        self.weights = settings.data.weights or tuple(store.manifest.get("weights", ()))
        if changed := self._list_changed_settings():
            raise InputError(
                f"{store.folder} was prepared with another {changed[0]}. Leave the setting out, or "
                "prepare the text again."
            )
        if settings.data.separator == DETECT and self._has_joined_texts():
            raise InputError(
                f"{store.folder} holds many texts in one document, and this objective must tell "
                "them apart. Prepare it again with --recipe embedder, or accept that with "
                "--set data.example=file."
            )

    def likely_bytes(self) -> float:
        return 0

    def read(self, most_bytes: int | None) -> tuple[str, int]:
        store = self._store
        settings = self._settings
        identity = store.manifest["identity"]
        documents = len(store.train.offsets) - 1
        log.info(f"Read the prepared corpus {store.folder}: {counted(documents, 'document')}.")
        if settings.valid:
            valid = tokenize_for_scoring(settings.valid, store.tokenizer, settings.data, apart=True)
            self._store = store.with_valid(valid)
            identity = fingerprint(identity, hashlib.sha256(valid.tokens.data).hexdigest())
        return identity, store.train.bytes

    def novelty(self) -> float:
        return 0.0

    def likely_tokens(self, vocab_size: int) -> float | None:
        return None

    def tokenize(self, vocab_size: int) -> TokenStore:
        if self._tokenizer and self._tokenizer.identity != self._store.tokenizer.identity:
            raise InputError(
                f"{self._store.folder} was prepared with another tokenizer than the model's. "
                "Name the corpus that it was trained on, or plain text."
            )
        store = self._store
        is_checked = "unscored_bytes" in store.manifest and not self._settings.valid
        if is_checked or not choose_rules(self._settings.data).scores_only_unseen_text:
            return store
        with closing(Workers()) as workers:
            workers.start(store.train.tokens.nbytes)
            unseen = remove_seen_tokens(store.valid, store.train, store.tokenizer, workers)
        return store.with_valid(unseen, unscored_bytes=max(0, store.valid.bytes - unseen.bytes))

    def _has_joined_texts(self) -> bool:
        """Tell whether a file with a text on each line was taken for one document."""
        train = self._store.train
        documents = len(train.offsets) - 1
        if documents > 1 and train.bytes / documents < _LONG_DOCUMENT:
            return False
        start = next(train.documents())[:_SAMPLE_TOKENS]
        return find_separator(self._store.tokenizer.decode(start.tolist())) is not None

    def _list_changed_settings(self) -> list[str]:
        """List the settings that ask for something which the folder does not hold."""
        defaults = CleanSettings().model_dump()
        done = self._store.manifest.get("clean", defaults)
        changed = []
        for key, asked in self._settings.clean.model_dump().items():
            if asked not in (defaults[key], done.get(key)):
                changed.append(f"clean.{key}")
        if not self._has_asked_tokenizer():
            changed.append("data.tokenizer")
        if len(self.weights) not in (0, len(self._store.counts)):
            changed.append("number of data.weights")
        return changed

    def _has_asked_tokenizer(self) -> bool:
        """Tell whether data.tokenizer is its default, or describes the folder's tokenizer."""
        asked = self._settings.data.tokenizer
        if asked in TOKENIZER_KINDS:
            return asked in (TOKENIZER_KINDS[0], self._store.manifest.get("tokenizer_kind"))
        if self._tokenizer:  # the run's own copy stands for it, and `tokenize` checks that
            return True
        return open_tokenizer(asked).identity == self._store.tokenizer.identity


def tokenize_for_scoring(
    names: Sequence[str], tokenizer: Tokenizer, data: DataSettings, apart: bool = False
) -> Stream:
    """Return the named text as one held-out stream, with a source for each name if `apart`."""
    sources = find_sources(names, data, apart)
    with closing(Workers()) as workers:
        texts = gather_texts(sources, data, tokenizer, workers)
        say_what_was_read(sources, texts)
        sample = list(texts.documents.sample_for_tokenizer())
        report_unknown(tokenizer, sample, "the text", must_learn=False)
        split = split_by_source(sources, texts)

        def write(folder: Path) -> None:
            write_token_store(folder, tokenizer, train={}, valid=split, workers=workers)

        how = texts.identity, tokenizer.identity, list(split)
        folder = locate_entry(data, "tokens", "scoring", *how)
        return load_or_write(folder, TokenStore, write).valid
