"""What objectives need to know of a vocabulary: its special ids, and how its pieces join."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cached_property, partial
from itertools import count, takewhile
from typing import Any

import numpy as np
from tokenizers import decoders, models

from shoestring.errors import InputError
from shoestring.settings.architecture import Architecture
from shoestring.tokenizer.tokenizer import END_OF_TEXT, Tokenizer

_NAMES = {
    "pad": ("<pad>", "[PAD]"),
    "mask": ("[MASK]", "<mask>"),
    "start": ("[CLS]", "<s>", "<cls>"),
    "separator": ("[SEP]", "</s>", "<sep>"),
}
# A letter of a script that puts spaces between words, or part of a character.
_JOINING = r"(?:[^\W_\u0e00-\u0eff\u3040-\u9fff]|\ufffd)"
_SENTENCE_END = r"(?:[.!?。！？…][\"'”’)\]»」]*\s*|\n\n)$"


class Vocabulary:
    def __init__(
        self,
        specials: Mapping[str, int],
        end: int,
        size: int,
        decode_all: Callable[[], Iterable[str]],
    ) -> None:
        def find(role: str) -> int:
            return next((specials[name] for name in _NAMES[role] if name in specials), end)

        self.end, self.size, self._decode_all = end, size, decode_all
        self.pad, self.start, self.separator = find("pad"), find("start"), find("separator")
        self._mask = find("mask")
        names = takewhile(specials.__contains__, (f"<extra_id_{n}>" for n in count()))
        self.sentinels = np.array([specials[name] for name in names], dtype=np.int64)
        self.is_text = np.ones(size, dtype=bool)
        self.is_text[[*specials.values()]] = False

    @classmethod
    def of(cls, tokenizer: Tokenizer) -> "Vocabulary":
        specials = {str(tokenizer.backend.id_to_token(i)): i for i in tokenizer.special_ids}
        return cls(specials, tokenizer.end_id, tokenizer.size, partial(_token_strings, tokenizer))

    @classmethod
    def placeholder(cls, size: int) -> "Vocabulary":
        """For timing a model before there is a tokenizer."""
        specials = {END_OF_TEXT: 0, "[MASK]": 1} | {f"<extra_id_{n}>": 2 for n in range(4096)}
        return cls(specials, 0, size, lambda: [" a" if n % 16 else "." for n in range(size)])

    @property
    def has_mask(self) -> bool:
        return self._mask != self.end

    @property
    def mask(self) -> int:
        if not self.has_mask:
            raise InputError(
                "The tokenizer has no [MASK] or <mask> token, which an encoder needs. Choose "
                "another data.tokenizer."
            )
        return self._mask

    @cached_property
    def text_ids(self) -> np.ndarray:
        return np.flatnonzero(self.is_text)

    @cached_property
    def ends_sentence(self) -> np.ndarray:
        return self._matching(_SENTENCE_END) & self.is_text

    def starts_word(self, ids: np.ndarray) -> np.ndarray:
        """Along the last axis."""
        joins_left, joins_right = self._joins
        starts = ~joins_left[ids]
        starts[..., 1:] |= ~joins_right[ids[..., :-1]]
        starts[..., 0] = True
        return starts

    @cached_property
    def _joins(self) -> tuple[np.ndarray, np.ndarray]:
        left, right = self._matching(f"^{_JOINING}"), self._matching(f"(?:{_JOINING}|^ )$")
        return left & self.is_text, right & self.is_text

    @cached_property
    def ends_paragraph(self) -> np.ndarray:
        return self._matching(r"\n\n\Z")

    @cached_property
    def token_strings(self) -> list[str]:
        return list(self._decode_all())

    def _matching(self, pattern: str) -> np.ndarray:
        return np.fromiter(map(bool, map(re.compile(pattern).search, self.token_strings)), bool)


def _token_strings(tokenizer: Tokenizer) -> Iterator[str]:
    """Each token's text, with a space before it if it begins a word."""
    backend, decoder = tokenizer.backend, tokenizer.backend.decoder
    is_wordpiece = isinstance(backend.model, models.WordPiece)
    for token in (backend.id_to_token(index) or "" for index in range(tokenizer.size)):
        if isinstance(decoder, decoders.ByteLevel):
            yield decoder.decode([token])
        elif is_wordpiece:
            yield token[2:] if token.startswith("##") else f" {token}"
        else:
            yield token.replace("▁", " ")


def special_ids(vocab: Vocabulary, config: Architecture) -> dict[str, int]:
    """By their roles in a `template`."""
    ids = {"bos": vocab.end, "eos": vocab.end, "pad": vocab.pad}
    ids |= {word: int(word) for word in template(config, is_pair=True) if word.isdigit()}
    ids |= {word: int(word) for word in template(config, is_pair=False) if word.isdigit()}
    if not config.family_spec.generates:
        framing = {"cls": vocab.start, "sep": vocab.separator, "mask": vocab.mask}
        return ids | framing | {"bos": vocab.start, "eos": vocab.separator}
    return ids | (
        {"bos": config.origin.start_id}
        if config.causal and config.origin.start_id is not None
        else {}
    )


def named_tokens(tokenizer: Tokenizer, config: Architecture) -> dict[str, Any]:
    """As tokenizer_config.json has them. A published model keeps its own."""
    vocab, name_of = Vocabulary.of(tokenizer), tokenizer.backend.id_to_token
    ids = special_ids(vocab, config)
    tokens = {f"{role}_token": name_of(ids[role]) for role in ids if role.isalpha()}
    if theirs := (config.origin.conventions or {}).get("tokenizer"):
        tokens |= {key: value for key, value in theirs.items() if value or key == "bos_token"}
    # A classifier finds the end of a row by its padding.
    return tokens | ({"pad_token": name_of(vocab.pad)} if config.head.labels else {})


def around_text(vocab: Vocabulary, config: Architecture) -> tuple[list[int], list[int]]:
    """The ids before a single text, and those after it."""
    ids, words = special_ids(vocab, config), template(config, is_pair=False)
    at = words.index("$A")
    return [ids[word] for word in words[:at]], [ids[word] for word in words[at + 1 :]]


def decoder_start(vocab: Vocabulary, config: Architecture) -> int:
    """Of an encoder-decoder's output."""
    return vocab.pad if config.origin.start_id is None else config.origin.start_id


def end_ids(vocab: Vocabulary, config: Architecture) -> list[int]:
    """Those that end what the model writes."""
    named = config.origin.generation.get("eos_token_id")
    others = named if isinstance(named, list) else [] if named is None else [named]
    is_special = (index for index in others if 0 <= index < vocab.size and not vocab.is_text[index])
    return [*dict.fromkeys([vocab.end, *is_special])]


def find_second_segment(config: Architecture) -> int:
    """Return the place in a pair's `template` from which tokens have the segment id 1.

    Unless a published tokenizer differs, these are the second text and one special token.
    """
    usual = len(template(config, is_pair=True)) - 2
    return (config.origin.conventions or {}).get("second_segment", usual)


def template(config: Architecture, is_pair: bool) -> list[str]:
    """Special tokens by their roles or as numbers, and $A and $B for the texts."""
    if framing := (config.origin.conventions or {}).get("framing"):
        return framing[is_pair]
    if config.causal:
        first = [] if config.origin.start_id is None else ["bos"]
        between, last = ["eos"] if config.head.labels else first, []
    elif config.family_spec.generates:
        first, between, last = [], ["eos"], ["eos"]
    else:  # RoBERTa, whose positions start late, doubles the separator
        first, between, last = (
            ["cls"],
            ["sep", "sep"] if config.first_position else ["sep"],
            ["sep"],
        )
    return [*first, "$A", *([*between, "$B"] if is_pair else []), *last]
