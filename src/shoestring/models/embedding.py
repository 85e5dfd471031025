"""From ids to the first block's input."""

import re
import zlib
from collections.abc import Sequence
from functools import lru_cache
from itertools import chain, starmap
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from shoestring.models.layers import Dropout, Head, Projection, make_norm, rms_norm
from shoestring.models.positions import Sinusoid
from shoestring.settings.architecture import Architecture
from shoestring.utils.sparse import summed_by_row

_FEATURES, _SUBWORD_SCALE = 4, 0.5
Table = nn.Embedding | Head


def rows_of(table: Table, ids: Tensor, scale: float = 1.0) -> Tensor:
    """scale·Σ table[ids], over the last dimension of `ids`."""
    weight, bags = table.weight, ids.flatten(0, -2)
    if table.sparse:
        return _SparseRows.apply(weight, bags, scale).unflatten(0, ids.shape[:-1])
    return scale * F.embedding(ids, weight).sum(dim=-2)


class _SparseRows(torch.autograd.Function):
    """Torch's own sparse gradient has a row for every use, and those are slow to merge."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, bags: Tensor, scale: float) -> Tensor:
        ctx.bags, ctx.scale, ctx.shape = bags, scale, weight.shape
        rows = F.embedding_bag(bags, weight.detach(), mode="sum")
        return rows if scale == 1 else rows.mul_(scale)

    @staticmethod
    def backward(ctx: Any, *outer: Tensor) -> tuple[Tensor, None, None]:
        return summed_by_row(ctx.bags, outer[0], ctx.shape, ctx.scale), None, None


class BigramEmbedding(nn.Embedding):
    """A vector for each token together with the one before it. Pairs share rows by a hash."""

    def forward(self, ids: Tensor) -> Tensor:
        hashes = ids * 1_000_003 + F.pad(ids, (1, -1)) * 7919
        return rows_of(self, hashes[..., None] % self.num_embeddings, 0.07)  # most are seen once


class SubwordEmbedding(nn.Embedding):
    """As in fastText: the sum of vectors for a token's hashed features, shared between tokens."""

    traits: Tensor  # [vocabulary, features]: each token's rows

    def __init__(self, vocab_size: int, width: int) -> None:
        super().__init__(vocab_size // 2, width)
        self.register_buffer("traits", torch.zeros(vocab_size, _FEATURES, dtype=torch.int64))

    def forward(self, ids: Tensor) -> Tensor:
        return rows_of(self, F.embedding(ids, self.traits), _SUBWORD_SCALE)

    def of_every_token(self) -> Tensor:
        return _SUBWORD_SCALE * F.embedding_bag(self.traits, self.weight, mode="sum")


def token_rows(table: Table, spelling: SubwordEmbedding | None, ids: Tensor) -> Tensor:
    rows = rows_of(table, ids[..., None]) if table.sparse else F.embedding(ids, table.weight)
    return rows if spelling is None else rows + spelling(ids)


class Embedding(nn.Module):
    def __init__(self, config: Architecture) -> None:
        super().__init__()
        self._config, width = config, config.table_width
        self.tokens = nn.Embedding(config.vocab_size, width)
        self.spelling = SubwordEmbedding(config.vocab_size, width) if config.spelling else None
        self.pairs = BigramEmbedding(config.pair_rows, width) if config.pair_rows else None
        self.positions: nn.Module | None = None
        if config.positions == "learned":
            self.positions = nn.Embedding(config.first_position + config.length, width)
        elif config.positions == "sinusoid":
            self.positions = Sinusoid(width)
        self.segments = nn.Embedding(config.segments, width) if config.segments else None
        self.norm = (
            make_norm(config, width) if config.embedding_norm == "learned" else nn.Identity()
        )
        self.dropout = Dropout(config)
        self.widen = (
            Projection(width, config.width, bias=config.head.transform_bias)
            if config.embedding_width
            else nn.Identity()
        )

    def look_up(self, ids: Tensor) -> Tensor:
        x = token_rows(self.tokens, self.spelling, ids)
        if self._config.embedding_norm == "folded":
            return rms_norm(x, x.new_ones(x.shape[-1]), self._config.norm_eps)
        return x

    def forward(self, ids: Tensor, start: int = 0, segments: Tensor | None = None) -> Tensor:
        x = self.look_up(ids)
        if self.pairs is not None:
            x = x + self.pairs(ids)
        if self.positions is not None:
            first = self._config.first_position + start
            x = x + self.positions(torch.arange(first, first + ids.shape[1], device=ids.device))
        if self.segments is not None:
            is_single = segments is None or self._config.segments == 1
            x = x + (self.segments.weight[0] if is_single else self.segments(segments))
        return self.widen(self.dropout(self.norm(x))).float()


def assign_subwords(module: nn.Module, token_strings: Sequence[str]) -> None:
    """Give each token its rows, in every such table of the module."""
    hashes = _hashes(tuple(token_strings))
    for table in _tables(module):
        table.traits[: len(hashes)] = hashes % table.num_embeddings


@lru_cache(maxsize=1)  # each size that is timed has the same tokens
def _hashes(tokens: tuple[str, ...]) -> Tensor:
    features = chain.from_iterable(starmap(_features, enumerate(tokens)))
    hashes = np.fromiter(map(zlib.crc32, map(str.encode, features)), np.int64)
    return torch.from_numpy(hashes).view(-1, _FEATURES)


def _features(rank: int, token: str) -> tuple[str, ...]:
    """Its prefix, suffix, lower-case form and kind. Common tokens have the lower ranks."""
    word = token.strip()
    kind = f"{token[:1].isspace():d}{word[:1].isupper():d}{word.isalpha():d}{word.isdigit():d}"
    rarity, lower = (rank * rank).bit_length(), word.lower()
    return f"<{lower[:4]}", f">{kind}{word[-2:]}", f"={lower}", f"#{kind}{rarity}"


def parameter_count(module: nn.Module) -> int:
    """As an export has them."""
    folded = {id(table.weight) for table in _tables(module)}
    of_peft = re.compile(r"\.(lora_\w+|original_module|trainable_tokens_delta)\.")
    return sum(
        weight.numel()
        for name, weight in module.named_parameters()
        if id(weight) not in folded and not of_peft.search(name)
    )


def _tables(module: nn.Module) -> list[SubwordEmbedding]:
    return [table for table in module.modules() if isinstance(table, SubwordEmbedding)]
