"""What objectives need to know of a vocabulary: its special ids, and how its pieces join."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cached_property, partial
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
_SENTENCE_EVERY = 16  # tokens of the placeholder vocabulary
_PLACEHOLDER_SENTINELS = 4096


class Vocabulary:
    """The special ids of a tokenizer by their roles, and which ids begin or end a unit of text.

    A role for which the tokenizer has no token falls to the `end` of a text.
    """

    def __init__(
        self,
        specials: Mapping[str, int],
        end: int,
        size: int,
        decode_all: Callable[[], Iterable[str]],
    ) -> None:
        def find(role: str) -> int:
            return next((specials[name] for name in _NAMES[role] if name in specials), end)

        self.end = end
        self.size = size
        self.pad = find("pad")
        self.start = find("start")
        self.separator = find("separator")
        self._mask = find("mask")
        self._decode_all = decode_all
        self.sentinels = np.array(_list_sentinels(specials), dtype=np.int64)
        self.is_text = np.ones(size, dtype=bool)
        self.is_text[list(specials.values())] = False

    @classmethod
    def of(cls, tokenizer: Tokenizer) -> "Vocabulary":
        """Return the vocabulary of a tokenizer."""
        specials = {str(tokenizer.backend.id_to_token(i)): i for i in tokenizer.special_ids}
        return cls(specials, tokenizer.end_id, tokenizer.size, partial(_decode_each, tokenizer))

    @classmethod
    def placeholder(cls, size: int) -> "Vocabulary":
        """Return a made-up vocabulary, for timing a model before there is a tokenizer."""

        def decode_all() -> list[str]:
            return [" a" if index % _SENTENCE_EVERY else "." for index in range(size)]

        sentinels = {f"<extra_id_{number}>": 2 for number in range(_PLACEHOLDER_SENTINELS)}
        return cls({END_OF_TEXT: 0, "[MASK]": 1} | sentinels, 0, size, decode_all)

    @property
    def has_mask(self) -> bool:
        """Tell whether there is a token that stands for a hidden one."""
        return self._mask != self.end

    @property
    def mask(self) -> int:
        """Return the id of the mask token, or refuse a tokenizer that has none."""
        if not self.has_mask:
            raise InputError(
                "The tokenizer has no [MASK] or <mask> token, which an encoder needs. Choose "
                "another data.tokenizer."
            )
        return self._mask

    @cached_property
    def text_ids(self) -> np.ndarray:
        """Return the ids that are not special."""
        return np.flatnonzero(self.is_text)

    @cached_property
    def token_strings(self) -> list[str]:
        """Return the text of each id, with a space before it if it begins a word."""
        return list(self._decode_all())

    @cached_property
    def ends_sentence(self) -> np.ndarray:
        """Tell for each id whether its text ends a sentence."""
        return self._match_each(_SENTENCE_END) & self.is_text

    @cached_property
    def ends_paragraph(self) -> np.ndarray:
        """Tell for each id whether its text ends with a blank line."""
        return self._match_each(r"\n\n\Z")

    def starts_word(self, ids: np.ndarray) -> np.ndarray:
        """Tell for each token of a text whether a word begins with it. The last axis is time."""
        starts = ~self._joins_previous[ids]
        starts[..., 1:] |= ~self._joins_next[ids[..., :-1]]
        starts[..., 0] = True
        return starts

    @cached_property
    def _joins_previous(self) -> np.ndarray:
        """Tell for each id whether it can go on with the word of the token before it."""
        return self._match_each(f"^{_JOINING}") & self.is_text

    @cached_property
    def _joins_next(self) -> np.ndarray:
        """Tell for each id whether the token after it can go on with its word."""
        return self._match_each(f"(?:{_JOINING}|^ )$") & self.is_text

    def _match_each(self, pattern: str) -> np.ndarray:
        """Tell for each id whether its text holds the regular expression."""
        search = re.compile(pattern).search
        return np.array([search(text) is not None for text in self.token_strings], dtype=bool)


def _list_sentinels(specials: Mapping[str, int]) -> list[int]:
    """Return the ids of <extra_id_0>, <extra_id_1> and so on, which mark gaps as in T5."""
    ids: list[int] = []
    while f"<extra_id_{len(ids)}>" in specials:
        ids.append(specials[f"<extra_id_{len(ids)}>"])
    return ids


def _decode_each(tokenizer: Tokenizer) -> Iterator[str]:
    """Yield each token's text, with a space before it if it begins a word."""
    backend = tokenizer.backend
    decoder = backend.decoder
    is_wordpiece = isinstance(backend.model, models.WordPiece)
    for index in range(tokenizer.size):
        token = backend.id_to_token(index) or ""
        if isinstance(decoder, decoders.ByteLevel):
            yield decoder.decode([token])
        elif is_wordpiece and token.startswith("##"):
            yield token.removeprefix("##")
        elif is_wordpiece:
            yield f" {token}"
        else:
            yield token.replace("▁", " ")


def special_ids(vocab: Vocabulary, config: Architecture) -> dict[str, int]:
    """Return the id of each special token, by the word that stands for it in a `template`."""
    ids = {"bos": vocab.end, "eos": vocab.end, "pad": vocab.pad}
    words = [*template(config, is_pair=True), *template(config, is_pair=False)]
    ids |= {word: int(word) for word in words if word.isdigit()}
    if not config.family_spec.generates:
        ids |= {"cls": vocab.start, "sep": vocab.separator, "mask": vocab.mask}
        ids |= {"bos": vocab.start, "eos": vocab.separator}
    elif config.causal and config.origin.start_id is not None:
        ids["bos"] = config.origin.start_id
    return ids


def named_tokens(tokenizer: Tokenizer, config: Architecture) -> dict[str, Any]:
    """Return the special tokens as tokenizer_config.json names them, such as `eos_token`.

    A published model keeps its own.
    """
    vocab = Vocabulary.of(tokenizer)
    name_of = tokenizer.backend.id_to_token
    ids = special_ids(vocab, config)
    tokens = {f"{role}_token": name_of(ids[role]) for role in ids if role.isalpha()}
    if theirs := (config.origin.conventions or {}).get("tokenizer"):
        tokens |= {key: value for key, value in theirs.items() if value or key == "bos_token"}
    if config.head.labels:  # a classifier finds the end of a row by its padding
        tokens["pad_token"] = name_of(vocab.pad)
    return tokens


def around_text(vocab: Vocabulary, config: Architecture) -> tuple[list[int], list[int]]:
    """Return the special ids that go before a single text, and those that go after it."""
    ids = special_ids(vocab, config)
    words = template(config, is_pair=False)
    text_place = words.index("$A")
    before = [ids[word] for word in words[:text_place]]
    after = [ids[word] for word in words[text_place + 1 :]]
    return before, after


def decoder_start(vocab: Vocabulary, config: Architecture) -> int:
    """Return the id from which an encoder-decoder begins to write."""
    if config.origin.start_id is None:
        return vocab.pad
    return config.origin.start_id


def end_ids(vocab: Vocabulary, config: Architecture) -> list[int]:
    """Return the special ids that end what the model writes."""
    named = config.origin.generation.get("eos_token_id")
    if named is None:
        return [vocab.end]
    if not isinstance(named, list):
        named = [named]
    special = [index for index in named if 0 <= index < vocab.size and not vocab.is_text[index]]
    return list(dict.fromkeys([vocab.end, *special]))


def find_second_segment(config: Architecture) -> int:
    """Return the place in a pair's `template` from which tokens have the segment id 1.

    Unless a published tokenizer differs, these are the second text and one special token.
    """
    usual = len(template(config, is_pair=True)) - 2
    return (config.origin.conventions or {}).get("second_segment", usual)


def template(config: Architecture, is_pair: bool) -> list[str]:
    """Return how the model frames a text or a pair, such as ["cls", "$A", "sep", "$B", "sep"].

    $A and $B are the texts. A special token goes by its role, or by its id.
    """
    if framing := (config.origin.conventions or {}).get("framing"):
        for_single, for_pair = framing
        return for_pair if is_pair else for_single

    first: list[str] = []
    last: list[str] = []
    if config.causal:
        if config.origin.start_id is not None:
            first = ["bos"]
        between = ["eos"] if config.head.labels else first
    elif config.family_spec.generates:
        between = ["eos"]
        last = ["eos"]
    else:
        first = ["cls"]
        between = ["sep"]
        last = ["sep"]
        if config.first_position:  # RoBERTa, whose positions start late, doubles the separator
            between = ["sep", "sep"]
    if is_pair:
        return [*first, "$A", *between, "$B", *last]
    return [*first, "$A", *last]
