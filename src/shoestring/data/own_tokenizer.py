"""The tokenizer that is trained on a corpus, cached with it."""

import logging
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from shoestring.data.cache import crc32, load_or_write, locate_entry
from shoestring.data.first_rules import choose_rules
from shoestring.data.text_store import Split, split_bytes
from shoestring.settings.schema import Settings
from shoestring.tokenizer.tokenizer import Tokenizer
from shoestring.tokenizer.train import sample_bytes, train_tokenizer, warn_of_deletions
from shoestring.tokenizer.words import weigh_by_spread
from shoestring.utils.files import read_json, write_json

log = logging.getLogger(__name__)

_SHORT_TEXT = 2**23  # bytes
_SMALL_VOCABULARY = 8192
_CHECKED_BYTES = 500_000  # for characters that normalising would delete


def load_or_train_tokenizer(
    text: Split, text_identity: str, shares: np.ndarray, settings: Settings, vocab_size: int
) -> Tokenizer:
    """Return a tokenizer that is trained on the sources of `text`, mixed in those `shares`."""
    data = settings.data
    normalise = settings.clean.normalise
    # A large vocabulary has room for every word, and a long text has names of all kinds.
    is_short = vocab_size <= _SMALL_VOCABULARY and split_bytes(text) <= _SHORT_TEXT
    by_spread = is_short and data.spread and choose_rules(data).heeds_spread

    def write(folder: Path) -> None:
        log.info("Training the tokenizer.")
        sample: Iterable[str] = _sample_text(text, shares, sample_bytes(data.tokenizer, vocab_size))
        if by_spread:
            sample = weigh_by_spread(sample)
        tokenizer = train_tokenizer(sample, vocab_size, data.tokenizer, normalise)
        tokenizer.save(folder / "tokenizer.json")
        write_json(folder / "checksums.json", _compute_checksums(folder))

    if normalise == "ascii":
        warn_of_deletions(_sample_text(text, shares, _CHECKED_BYTES))
    how = data.weights, data.tokenizer, vocab_size, normalise, by_spread
    folder = locate_entry(data, "tokenizers", text_identity, *how)
    return load_or_write(folder, _load_tokenizer, write)


def _sample_text(text: Split, shares: np.ndarray, size: int) -> Iterator[str]:
    """Yield passages of about `size` bytes in all, of which each source gives its share."""
    for passages, share in zip(text.values(), shares, strict=True):
        yield from passages.sample(round(size * share))


def _load_tokenizer(folder: Path) -> Tokenizer:
    if read_json(folder / "checksums.json") != _compute_checksums(folder):
        raise ValueError(f"{folder} does not match its checksum")
    return Tokenizer.load(folder / "tokenizer.json")


def _compute_checksums(folder: Path) -> dict[str, str]:
    return {"tokenizer.json": crc32(folder / "tokenizer.json")}
