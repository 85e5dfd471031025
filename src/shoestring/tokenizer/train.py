"""Training a tokenizer. All three kinds work on bytes, so any of them can spell any text."""

import logging
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

import tokenizers
from tokenizers import Regex, decoders, models, normalizers, pre_tokenizers, trainers

from shoestring.tokenizer.tokenizer import END_OF_TEXT, PAD, WORDS, Tokenizer
from shoestring.utils.text import pieces

log = logging.getLogger(__name__)

_RESERVED = [END_OF_TEXT, PAD, "[MASK]", "[SEP]"]
_LONGEST_TOKEN = 64  # bytes
_LONGEST_UNIGRAM = 24  # bytes
_LONGEST_PIECE = 1024  # characters that the trainer gets at once
_SMALL_SAMPLE = 16_000_000  # bytes
_SAMPLE_BYTES_PER_ENTRY = 500
_MOST_SENTINELS = 100  # as in T5
_ENTRIES_PER_SENTINEL = 64
_OFTEN = 4  # times that a word occurs, up to which it is not thinned out
_WORDS_PER_TEXT = 256  # of thinned text
_MOST_LISTED = 12  # characters in a warning
_SPACE_AFTER_WORD = re.compile(r"(?<=\S) ")


def sample_bytes(kind: str, vocab_size: int) -> int:
    """Return how many bytes of text to train a tokenizer on."""
    size = max(_SMALL_SAMPLE, _SAMPLE_BYTES_PER_ENTRY * vocab_size)
    if kind == "unigram":  # its training is by far the slowest
        return size // 4
    return size


def train_tokenizer(
    texts: Iterable[str], vocab_size: int, kind: str = "bpe", normalise: str = "none"
) -> Tokenizer:
    """Train a byte-level tokenizer of the kind bpe, unigram or wordpiece."""
    backend = _build_untrained(kind, normalise)
    if sample_bytes(kind, vocab_size) > _SMALL_SAMPLE:
        texts = _thin_out_frequent_words(texts)
    # Merging is quadratic in the length of a word, and some text has no spaces.
    short_texts = (piece for text in texts for piece in pieces(text, _LONGEST_PIECE))
    backend.train_from_iterator(short_texts, _build_trainer(kind, vocab_size))
    if kind == "wordpiece":
        # The library's own WordPiece trainer is BPE too. The space byte does the work of "##".
        backend.model = models.WordPiece(
            backend.get_vocab(), unk_token=PAD, continuing_subword_prefix=""
        )
    return Tokenizer(backend)


def _build_untrained(kind: str, normalise: str) -> tokenizers.Tokenizer:
    """Return a tokenizer that splits text into words and bytes, but has no vocabulary yet."""
    backend = tokenizers.Tokenizer(models.Unigram() if kind == "unigram" else models.BPE())
    if normalise != "none":
        backend.normalizer = _build_normalizer(normalise)
    steps = [
        pre_tokenizers.Split(Regex(WORDS), "isolated"),
        pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
    ]
    if kind != "bpe":  # their work grows with the square of a word's length
        steps.append(pre_tokenizers.Split(Regex(f".{{1,{_LONGEST_TOKEN}}}"), "isolated"))
    backend.pre_tokenizer = pre_tokenizers.Sequence(steps)
    backend.decoder = decoders.ByteLevel()
    return backend


def _build_trainer(kind: str, vocab_size: int) -> trainers.Trainer:
    """Return a trainer that reserves our special tokens, and an entry for every byte."""
    sentinel_count = min(_MOST_SENTINELS, vocab_size // _ENTRIES_PER_SENTINEL)
    sentinels = [f"<extra_id_{number}>" for number in range(sentinel_count)]
    common: dict[str, Any] = {
        "vocab_size": vocab_size,
        "special_tokens": _RESERVED + sentinels,
        "initial_alphabet": pre_tokenizers.ByteLevel.alphabet(),
        "show_progress": False,
    }
    if kind == "unigram":
        return trainers.UnigramTrainer(**common, max_piece_length=_LONGEST_UNIGRAM)
    return trainers.BpeTrainer(**common, min_frequency=2, max_token_length=_LONGEST_TOKEN)


def _thin_out_frequent_words(texts: Iterable[str]) -> Iterator[str]:
    """Yield the texts' words, each count cut to about its square root, to halve training time.

    A large vocabulary gives every frequent word an entry anyway, and the rare ones decide the rest.
    """
    counts = Counter[str]()
    for text in texts:
        if "  " in text:
            first, *words = _SPACE_AFTER_WORD.split(text)
        else:  # much quicker
            first, *words = text.split(" ")
        counts.update(words)
        yield first
    kept = []
    for word, count in counts.items():
        times = min(count, round((_OFTEN * count) ** 0.5))
        kept.append(f" {word}" * times)
    for start in range(0, len(kept), _WORDS_PER_TEXT):
        yield "".join(kept[start : start + _WORDS_PER_TEXT])


def warn_of_deletions(texts: Iterable[str]) -> None:
    """Warn of the characters that clean.normalise=ascii would delete from the texts."""
    folding = normalizers.Sequence(_list_folding_steps())
    deleted = Counter[str]()
    total = 0
    for text in texts:
        deleted.update(re.findall("[^\0-\x7f]", folding.normalize_str(text)))
        total += len(text)
    if deleted:
        examples = " ".join(character for character, _ in deleted.most_common(_MOST_LISTED))
        log.warning(
            f"clean.normalise=ascii deletes {deleted.total() / total:.2%} of the characters, such "
            f"as {examples}. nfkc would keep them."
        )


def _build_normalizer(name: str) -> normalizers.Normalizer:
    """Return the normalizer for a value of clean.normalise: nfkc or ascii."""
    quotes = normalizers.Replace(Regex("``|''"), '"')
    spaces = normalizers.Replace(Regex(" {2,}"), " ")
    if name == "nfkc":
        return normalizers.Sequence([quotes, normalizers.NFKC(), normalizers.Lowercase(), spaces])
    only_ascii = normalizers.Replace(Regex(r"[^\x00-\x7F]+"), "")
    return normalizers.Sequence([quotes, *_list_folding_steps(), spaces, only_ascii])


def _list_folding_steps() -> list[normalizers.Normalizer]:
    """Return the steps that make text lower case and take off its accents."""
    return [normalizers.NFD(), normalizers.Lowercase(), normalizers.StripAccents()]
