"""A wrapper of `tokenizers` that never truncates, pads, or finds special tokens in plain text."""

import hashlib
import json
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property, lru_cache
from pathlib import Path

import numpy as np
import tokenizers
from tokenizers import decoders, models

from shoestring.errors import InputError
from shoestring.utils.text import pieces

END_OF_TEXT = "<|endoftext|>"
PAD = "<pad>"
_UNKNOWN = ("<unk>", "[UNK]")
# A long text is read in pieces, so large that the first nearly always has tokens to spare.
_CHARACTERS_PER_TOKEN = 16
_SPARE_TOKENS = 256
_HIDING_PREFIX = "\0\ufffe"  # no text holds it, so a token that begins so is never matched
# Qwen2's rule for splitting words, which llama.cpp and vLLM know.
WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


class Tokenizer:
    """Turns text into ids and back, and knows the token that ends a text."""

    def __init__(self, backend: tokenizers.Tokenizer, end_token: str = END_OF_TEXT) -> None:
        backend.no_truncation()
        backend.no_padding()
        backend.encode_special_tokens = True  # "<pad>" in a document is five characters
        self.backend = backend
        self.end_token = end_token
        vocab = backend.get_vocab()
        self.end_id: int = vocab[end_token]
        self.size: int = max(vocab.values()) + 1

    def __reduce__(self) -> tuple[object, ...]:
        return _unpickle, (self.backend.to_str(), self.end_token, self._encoder_json)

    @classmethod
    def load(cls, path: Path, end_token: str = END_OF_TEXT) -> "Tokenizer":
        """Read a tokenizer.json as it is, and check that it has the end token."""
        backend = read_backend(path)
        if backend.token_to_id(end_token) is None:
            raise InputError(f"The tokenizer {path} has no end-of-text token {end_token}.")
        return cls(backend, end_token)

    def save(self, path: Path) -> None:
        path.write_bytes(self.backend.to_str().encode())

    @cached_property
    def identity(self) -> str:
        """Return a hash that is equal if text gets the same ids, however an export frames them."""
        parts = json.loads(self.backend.to_str()) | {"post_processor": self.end_token}
        for token in parts["added_tokens"]:
            if token["special"]:
                token["lstrip"] = False
        return hashlib.sha256(json.dumps(parts).encode()).hexdigest()

    @cached_property
    def special_ids(self) -> list[int]:
        """Return the ids of all special tokens, in order."""
        added = self.backend.get_added_tokens_decoder()
        return sorted(index for index, token in added.items() if token.special)

    @cached_property
    def control_ids(self) -> frozenset[int]:
        """Return the special ids that stand for no text at all."""
        unknown = {self.backend.token_to_id(token) for token in _UNKNOWN}
        return frozenset(self.special_ids) - unknown

    @cached_property
    def unknown_ids(self) -> frozenset[int]:
        """Return the ids that stand for text which the tokenizer cannot spell."""
        return frozenset(self.special_ids) - self.control_ids

    @cached_property
    def is_exact(self) -> bool:
        """Tell whether the tokens spell the text byte for byte."""
        return isinstance(self.backend.decoder, decoders.ByteLevel) and not self.backend.normalizer

    @cached_property
    def cuts_cleanly(self) -> bool:
        """Tell whether text cut before a space gives the ids that it gives when whole."""
        whole, first, second = self.encode_all(["the end of it", "the end", " of it"])
        return whole == first + second

    @cached_property
    def splits_at_spaces(self) -> bool:
        """Tell whether a token is known to start at every space that follows a word."""
        added = self.backend.get_added_tokens_decoder().values()
        if self.backend.normalizer or not self.backend.pre_tokenizer:
            return False
        stored = json.loads(self.backend.pre_tokenizer.__getstate__())
        steps = stored.get("pretokenizers") or [stored]
        first = steps[0]
        is_gpt2 = first["type"] == "ByteLevel" and first["use_regex"]
        return (
            (is_gpt2 or first.get("pattern") == {"Regex": WORDS})
            and not any(step.get("add_prefix_space") for step in steps)
            and all(token.special for token in added)
        )

    @cached_property
    def byte_lengths(self) -> np.ndarray:
        """Return the UTF-8 bytes that each id stands for: a guess, unless `is_exact`."""
        is_bytewise = isinstance(self.backend.decoder, decoders.ByteLevel)
        lengths = np.zeros(self.size, dtype=np.int64)
        for token, index in self.backend.get_vocab().items():
            if is_bytewise:  # such a token spells each byte with one character
                lengths[index] = len(token)
            else:
                lengths[index] = len(token.replace("▁", " ").encode())
        lengths[list(self.control_ids)] = 0
        return lengths

    def encode(self, text: str) -> list[int]:
        """Return the ids of a text, with no special token around them."""
        return self.encode_all([text])[0]

    def encode_all(self, texts: Sequence[str]) -> list[list[int]]:
        """Return the ids of each text, with no special token around them."""
        return [each.ids for each in _run_encoder(self._encoder.encode_batch_fast, texts)]

    def encode_enough(
        self, texts: Iterable[str], room: int, from_end: bool = False
    ) -> list[list[int]]:
        """Encode texts that will be cut to `room` ids: each whole, or until it has more than that.

        Tokenizing takes some 200 bytes for each character, so the rest of a long text is left
        alone. With `from_end`, these are the last ids of each text instead of the first.
        """
        size = _CHARACTERS_PER_TOKEN * (room + _SPARE_TOKENS)
        parts = [pieces(text, size) for text in texts]
        if from_end:
            parts = [reversed(list(each)) for each in parts]
        rows = self.encode_all([next(each) for each in parts])
        for ids, rest in zip(rows, parts, strict=True):
            while len(ids) <= room and (piece := next(rest, None)):
                if from_end:
                    ids[:0] = self.encode(piece)
                else:
                    ids.extend(self.encode(piece))
        return rows

    def encode_with_ends(self, texts: Sequence[str]) -> list[tuple[list[int], list[int]]]:
        """Return the ids of each text, and the character at which each token ends."""
        encodings = _run_encoder(self._encoder.encode_batch, texts)
        return [(each.ids, [end for _, end in each.offsets]) for each in encodings]

    def decode(self, ids: Sequence[int]) -> str:
        """Return the text of the ids, less any special tokens."""
        return self.backend.decode(ids)

    def without_framing(self, ids: Sequence[int]) -> Sequence[int]:
        """Return the ids without the start, end and padding ids around them."""
        start = 0
        end = len(ids)
        while start < end and ids[start] in self.control_ids:
            start += 1
        while start < end and ids[end - 1] in self.control_ids:
            end -= 1
        return ids[start:end]

    def copy_of_encoder(self) -> tokenizers.Tokenizer:
        """Return a new `tokenizers` object that finds no special tokens in text."""
        encoder = tokenizers.Tokenizer.from_str(self._encoder_json or self.backend.to_str())
        encoder.encode_special_tokens = True
        return encoder

    @cached_property
    def _encoder(self) -> tokenizers.Tokenizer:
        """Return the `tokenizers` object that encodes text, and finds no special tokens in it."""
        if self._encoder_json is None:
            return self.backend
        return self.copy_of_encoder()

    @cached_property
    def _encoder_json(self) -> str | None:
        """Return the tokenizer as JSON with its control tokens hidden, or None if it has no need.

        Only Unigram and WordLevel match special tokens in plain text.
        """
        if not isinstance(self.backend.model, models.Unigram | models.WordLevel):
            return None
        parts = json.loads(self.backend.to_str())
        vocab = parts["model"]["vocab"]
        unknown_token = parts["model"].get("unk_token")
        for index in self.control_ids:
            token = self.backend.id_to_token(index)
            if isinstance(vocab, list) and index < len(vocab):
                vocab[index][0] = f"{_HIDING_PREFIX}{token}"
            elif isinstance(vocab, dict) and token in vocab and token != unknown_token:
                vocab[f"{_HIDING_PREFIX}{token}"] = vocab.pop(token)
        parts["added_tokens"] = [
            token
            for token in parts["added_tokens"]
            if not token["special"] or token["id"] >= len(vocab)
        ]
        return json.dumps(parts)


def _run_encoder(
    encode: Callable[..., list[tokenizers.Encoding]], texts: Sequence[str]
) -> list[tokenizers.Encoding]:
    """Call one of the library's batch encoders, and turn its failure into an `InputError`."""
    try:
        return encode(texts, add_special_tokens=False)
    except Exception as error:  # the library raises nothing more specific
        raise InputError(
            f"The tokenizer cannot spell this text: {error}. Choose another data.tokenizer."
        ) from error


@lru_cache(maxsize=1)  # a worker is sent the same one for each stage
def _unpickle(backend: str, end_token: str, encoder: str | None) -> Tokenizer:
    """Rebuild a tokenizer that was sent to a worker process."""
    tokenizer = Tokenizer(tokenizers.Tokenizer.from_str(backend), end_token)
    tokenizer._encoder_json = encoder  # one more trip through JSON could round Unigram's scores
    return tokenizer


def read_backend(path: Path) -> tokenizers.Tokenizer:
    """Read a tokenizer.json into an object of the `tokenizers` library."""
    try:
        return tokenizers.Tokenizer.from_str(path.read_text(encoding="utf-8-sig"))
    except Exception as error:  # the library raises nothing more specific
        raise InputError(
            f"Cannot read the tokenizer {path}: {error}. It should be a tokenizer.json."
        ) from error
