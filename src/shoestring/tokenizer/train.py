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
_SMALL_SAMPLE = 16_000_000  # bytes
_OFTEN = 4  # times that a word occurs, up to which it is not thinned out
_SPACE_AFTER_WORD = re.compile(r"(?<=\S) ")


def sample_bytes(kind: str, vocab_size: int) -> int:
    """How much text to train on. Unigram training is by far the slowest."""
    return max(_SMALL_SAMPLE, 500 * vocab_size) // (4 if kind == "unigram" else 1)


def train_tokenizer(
    texts: Iterable[str], vocab_size: int, kind: str = "bpe", normalise: str = "none"
) -> Tokenizer:
    backend = tokenizers.Tokenizer(models.Unigram() if kind == "unigram" else models.BPE())
    if normalise != "none":
        backend.normalizer = _normalizer(normalise)
    steps = [
        pre_tokenizers.Split(Regex(WORDS), "isolated"),
        pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
    ]
    if kind != "bpe":  # their work grows with the square of a word's length
        steps.append(pre_tokenizers.Split(Regex(f".{{1,{_LONGEST_TOKEN}}}"), "isolated"))
    backend.pre_tokenizer = pre_tokenizers.Sequence(steps)
    backend.decoder = decoders.ByteLevel()
    sentinels = [f"<extra_id_{n}>" for n in range(min(100, vocab_size // 64))]
    common: dict[str, Any] = {
        "vocab_size": vocab_size,
        "special_tokens": _RESERVED + sentinels,
        "initial_alphabet": pre_tokenizers.ByteLevel.alphabet(),
        "show_progress": False,
    }
    trainer = (
        trainers.UnigramTrainer(**common, max_piece_length=24)
        if kind == "unigram"
        else trainers.BpeTrainer(**common, min_frequency=2, max_token_length=_LONGEST_TOKEN)
    )
    if sample_bytes(kind, vocab_size) > _SMALL_SAMPLE:
        texts = _thinned(texts)
    # Merging is quadratic in the length of a word, and some text has no spaces.
    backend.train_from_iterator((piece for text in texts for piece in pieces(text, 1024)), trainer)
    if kind == "wordpiece":
        # The library's own WordPiece trainer is BPE too. The space byte does the work of "##".
        backend.model = models.WordPiece(
            backend.get_vocab(), unk_token=PAD, continuing_subword_prefix=""
        )
    return Tokenizer(backend)


def _thinned(texts: Iterable[str]) -> Iterator[str]:
    """With a word's count cut to about its square root, which makes training twice as fast.

    A large vocabulary gives every frequent word an entry anyway, and the rare ones decide the rest.
    """
    counts = Counter[str]()
    for text in texts:
        first, *words = _SPACE_AFTER_WORD.split(text) if "  " in text else text.split(" ")
        counts.update(words)
        yield first
    kept = [f" {word}" * min(n, round((_OFTEN * n) ** 0.5)) for word, n in counts.items()]
    yield from ("".join(kept[first : first + 256]) for first in range(0, len(kept), 256))


def warn_of_deletions(texts: Iterable[str]) -> None:
    """Say what clean.normalise=ascii would delete."""
    folded, deleted, total = normalizers.Sequence(_folding()), Counter[str](), 0
    for text in texts:
        deleted.update(re.findall("[^\0-\x7f]", folded.normalize_str(text)))
        total += len(text)
    if deleted:
        examples = " ".join(character for character, _ in deleted.most_common(12))
        log.warning(
            f"clean.normalise=ascii deletes {deleted.total() / total:.2%} of the characters, such "
            f"as {examples}. nfkc would keep them."
        )


def _normalizer(name: str) -> normalizers.Normalizer:
    quotes = normalizers.Replace(Regex("``|''"), '"')
    spaces = normalizers.Replace(Regex(" {2,}"), " ")
    if name == "nfkc":
        return normalizers.Sequence([quotes, normalizers.NFKC(), normalizers.Lowercase(), spaces])
    return normalizers.Sequence(
        [quotes, *_folding(), spaces, normalizers.Replace(Regex(r"[^\x00-\x7F]+"), "")]
    )


def _folding() -> list[normalizers.Normalizer]:
    return [normalizers.NFD(), normalizers.Lowercase(), normalizers.StripAccents()]
