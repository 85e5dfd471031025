"""From ids to the first block's input."""

import re
import zlib
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from shoestring.models.layers import Dropout, Projection, TokenHead, make_norm, rms_norm
from shoestring.models.positions import Sinusoid
from shoestring.settings.architecture import Architecture
from shoestring.utils.sparse import summed_by_row

_FEATURES = 4  # of each token's spelling
_SUBWORD_SCALE = 0.5
_BIGRAM_SCALE = 0.07  # small, since most pairs are seen only once
# The primes by which a token and the one before it are hashed.
_TOKEN_PRIME = 1_000_003
_PREVIOUS_PRIME = 7919
_PEFT_WEIGHT = re.compile(r"\.(lora_\w+|original_module|trainable_tokens_delta)\.")
Table = nn.Embedding | TokenHead


def sum_rows(table: Table, ids: Tensor, scale: float = 1.0) -> Tensor:
    """Return scale·Σ table[ids], summed over the last dimension of `ids`."""
    if table.sparse:
        bags = ids.flatten(0, -2)
        return _SparseRows.apply(table.weight, bags, scale).unflatten(0, ids.shape[:-1])
    return scale * F.embedding(ids, table.weight).sum(dim=-2)


class _SparseRows(torch.autograd.Function):
    """A sum of rows whose sparse gradient lists each row once. Torch's own is slow to merge."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, bags: Tensor, scale: float) -> Tensor:
        ctx.bags = bags
        ctx.scale = scale
        ctx.shape = weight.shape
        rows = F.embedding_bag(bags, weight.detach(), mode="sum")
        if scale != 1:
            rows.mul_(scale)
        return rows

    @staticmethod
    def backward(ctx: Any, *outer: Tensor) -> tuple[Tensor, None, None]:
        return summed_by_row(ctx.bags, outer[0], ctx.shape, ctx.scale), None, None


class BigramEmbedding(nn.Embedding):
    """A vector for each token together with the one before it. Pairs share rows by a hash."""

    def forward(self, ids: Tensor) -> Tensor:
        previous = F.pad(ids, (1, -1))
        hashes = ids * _TOKEN_PRIME + previous * _PREVIOUS_PRIME
        return sum_rows(self, hashes[..., None] % self.num_embeddings, _BIGRAM_SCALE)


class SubwordEmbedding(nn.Embedding):
    """As in fastText: the sum of vectors for a token's hashed features, shared between tokens."""

    traits: Tensor  # [vocabulary, features]: each token's rows

    def __init__(self, vocab_size: int, width: int) -> None:
        super().__init__(vocab_size // 2, width)
        self.register_buffer("traits", torch.zeros(vocab_size, _FEATURES, dtype=torch.int64))

    def forward(self, ids: Tensor) -> Tensor:
        return sum_rows(self, F.embedding(ids, self.traits), _SUBWORD_SCALE)

    def of_every_token(self) -> Tensor:
        """Return the [vocabulary, width] vectors of all tokens."""
        return _SUBWORD_SCALE * F.embedding_bag(self.traits, self.weight, mode="sum")


def look_up_rows(table: Table, spelling: SubwordEmbedding | None, ids: Tensor) -> Tensor:
    """Return each id's row of a table, plus the vector of its spelling if there is one."""
    rows = sum_rows(table, ids[..., None]) if table.sparse else F.embedding(ids, table.weight)
    if spelling is None:
        return rows
    return rows + spelling(ids)


class Embedding(nn.Module):
    """The sum of the vectors for a token and, as the design has them, its position and segment."""

    def __init__(self, config: Architecture) -> None:
        super().__init__()
        self._config = config
        width = config.table_width
        self.tokens = nn.Embedding(config.vocab_size, width)
        self.spelling = None
        if config.spelling:
            self.spelling = SubwordEmbedding(config.vocab_size, width)
        self.pairs = None
        if config.pair_rows:
            self.pairs = BigramEmbedding(config.pair_rows, width)
        self.positions: nn.Module | None = None
        if config.positions == "learned":
            self.positions = nn.Embedding(config.first_position + config.length, width)
        elif config.positions == "sinusoid":
            self.positions = Sinusoid(width)
        self.segments = None
        if config.segments:
            self.segments = nn.Embedding(config.segments, width)
        self.norm = make_norm(config, width, is_present=config.embedding_norm == "learned")
        self.dropout = Dropout(config)
        self.widen: nn.Module
        if config.embedding_width:
            self.widen = Projection(width, config.width, bias=config.head.transform_bias)
        else:
            self.widen = nn.Identity()

    def look_up(self, ids: Tensor) -> Tensor:
        """Return each token's own vector, as the table of an export holds it."""
        x = look_up_rows(self.tokens, self.spelling, ids)
        if self._config.embedding_norm == "folded":
            return rms_norm(x, x.new_ones(x.shape[-1]), self._config.norm_eps)
        return x

    def forward(self, ids: Tensor, start: int = 0, segments: Tensor | None = None) -> Tensor:
        """Embed [rows, length] ids, of which the first has the position `start`."""
        x = self.look_up(ids)
        if self.pairs is not None:
            x = x + self.pairs(ids)
        if self.positions is not None:
            first = self._config.first_position + start
            x = x + self.positions(torch.arange(first, first + ids.shape[1], device=ids.device))
        if self.segments is not None:
            if segments is None or self._config.segments == 1:
                x = x + self.segments.weight[0]
            else:
                x = x + self.segments(segments)
        return self.widen(self.dropout(self.norm(x))).float()


def assign_subwords(module: nn.Module, token_strings: Sequence[str]) -> None:
    """Give each token the rows of its spelling, in every `SubwordEmbedding` of the module."""
    hashes = _hash_spellings(tuple(token_strings))
    for table in _find_subword_tables(module):
        table.traits[: len(hashes)] = hashes % table.num_embeddings


@lru_cache(maxsize=1)  # each size that is timed has the same tokens
def _hash_spellings(tokens: tuple[str, ...]) -> Tensor:
    """Return the [tokens, features] hashes of each token's features."""
    hashes = [
        zlib.crc32(feature.encode())
        for rank, token in enumerate(tokens)
        for feature in _list_features(rank, token)
    ]
    return torch.from_numpy(np.array(hashes, np.int64)).view(-1, _FEATURES)


def _list_features(rank: int, token: str) -> tuple[str, ...]:
    """Return a token's prefix, suffix, lower-case form and kind. A higher rank is a rarer token."""
    word = token.strip()
    lower = word.lower()
    kind = f"{token[:1].isspace():d}{word[:1].isupper():d}{word.isalpha():d}{word.isdigit():d}"
    rarity = (rank * rank).bit_length()  # about 2·log₂(rank)
    return f"<{lower[:4]}", f">{kind}{word[-2:]}", f"={lower}", f"#{kind}{rarity}"


def parameter_count(module: nn.Module) -> int:
    """Count a module's parameters as its export has them: without spelling tables and adapters."""
    folded = {id(table.weight) for table in _find_subword_tables(module)}
    return sum(
        weight.numel()
        for name, weight in module.named_parameters()
        if id(weight) not in folded and not _PEFT_WEIGHT.search(name)
    )


def _find_subword_tables(module: nn.Module) -> list[SubwordEmbedding]:
    return [table for table in module.modules() if isinstance(table, SubwordEmbedding)]
