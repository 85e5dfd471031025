"""What a run needs of a corpus, whether that is raw text or was prepared before."""

import hashlib
import logging
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import Protocol

from shoestring.data.cache import cached, entry
from shoestring.data.overlap import remove_seen_tokens
from shoestring.data.raw_corpus import RawCorpus, by_name
from shoestring.data.sources import gather, locate, say_what_was_read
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
from shoestring.utils.files import fingerprint
from shoestring.utils.units import counted

log = logging.getLogger(__name__)

_LONG_DOCUMENT = 100_000  # bytes
_SAMPLE_TOKENS = 2**18


class Corpus(Protocol):
    """Its methods are called in this order."""

    @property
    def vocab_sizes(self) -> tuple[int, ...]:
        """If the tokenizer exists: what data.vocab_size may be, ending with the real size."""

    @property
    def weights(self) -> tuple[float, ...]: ...

    def likely_bytes(self) -> float:
        """How much text there may be to read."""

    def read(self, most_bytes: int | None) -> tuple[str, int]:
        """A name that is equal for equal text, split alike; and the bytes to train on."""

    def novelty(self) -> float:
        """The chance that a word of new text is not in this one, or 0 if that does not matter."""

    def likely_tokens(self, vocab_size: int) -> float | None:
        """How many a run can read before it repeats a source of which there is more.

        None if all the text was taken. Otherwise, `read` may be called again.
        """

    def tokenize(self, vocab_size: int) -> TokenStore: ...


def open_corpus(
    settings: Settings, tokenizer: Tokenizer | None = None, sample_only: bool = False
) -> Corpus:
    """`tokenizer` is the one that the run began with.

    `sample_only` is for a run that began without recording revisions: see `Dataset`.
    """
    if not settings.corpus:
        raise InputError(f"There is no corpus. Name files or folders, or `{SAMPLE}`.")
    if settings.objective.name == "passage_contrast":  # it learns what belongs to a document
        settings = settings.model_copy(update={"data": keep_texts_apart(settings.data)})
    if len(settings.corpus) == 1 and is_token_store(Path(settings.corpus[0])):
        return PreparedCorpus(settings, tokenizer)
    return RawCorpus(settings, tokenizer, sample_only)


class PreparedCorpus:
    """A folder written by `prepare`, with its own tokenizer and split."""

    def __init__(self, settings: Settings, tokenizer: Tokenizer | None) -> None:
        self._settings, self._tokenizer = settings, tokenizer
        self._store = store = TokenStore(Path(settings.corpus[0]))
        self.vocab_sizes = (store.manifest["vocab_size"], store.tokenizer.size)
        self.weights = settings.data.weights or tuple(store.manifest.get("weights", ()))
        if changed := self._changed_settings():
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
        store, settings = self._store, self._settings
        identity, documents = store.manifest["identity"], len(store.train.offsets) - 1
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
        store, settings = self._store, self._settings
        is_checked = "unscored_bytes" in store.manifest and not settings.valid
        if is_checked or settings.data.rules == 1:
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

    def _changed_settings(self) -> list[str]:
        """Those that ask for something which the folder does not hold."""
        store, kind = self._store, self._settings.data.tokenizer
        plain = CleanSettings().model_dump()
        done = store.manifest.get("clean", plain)
        asked = self._settings.clean.model_dump()
        changed = [f"clean.{key}" for key in asked if asked[key] not in (plain[key], done.get(key))]
        if kind in TOKENIZER_KINDS:
            fits = kind in (TOKENIZER_KINDS[0], store.manifest.get("tokenizer_kind"))
        else:
            fits = (
                bool(self._tokenizer) or open_tokenizer(kind).identity == store.tokenizer.identity
            )
        if not fits:
            changed.append("data.tokenizer")
        if len(self.weights) not in (0, len(store.counts)):
            changed.append("number of data.weights")
        return changed


def tokenize_for_scoring(
    names: Sequence[str], tokenizer: Tokenizer, data: DataSettings, apart: bool = False
) -> Stream:
    sources = locate(names, apart, data)
    with closing(Workers()) as workers:
        texts = gather(sources, data, tokenizer, workers)
        say_what_was_read(sources, texts)
        report_unknown(tokenizer, [*texts.documents.sample(2**18, 1024)], "the text", False)
        split = by_name(sources, texts)
        folder = entry(data, "tokens", "scoring", texts.identity, tokenizer.identity, list(split))
        return cached(
            folder, TokenStore, lambda new: write_token_store(new, tokenizer, {}, split, workers)
        ).valid
