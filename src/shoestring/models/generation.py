"""Sampling tokens from a model."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from shoestring.errors import InputError
from shoestring.models.attention import KeyValueCache
from shoestring.models.transformer import Transformer

_MOST_CACHED = 8192  # new tokens: some models claim a context far beyond any memory


@dataclass(frozen=True)
class SamplingConfig:
    temperature: float  # 0 always takes the likeliest token
    top_k: int  # 0 for no limit
    top_p: float
    seed: int

    def __post_init__(self) -> None:
        for name, valid, rule in [
            ("temperature", 0 <= self.temperature < math.inf, "0 or more"),
            ("top-k", self.top_k >= 0, "0 or more"),
            ("top-p", 0 < self.top_p <= 1, "above 0 and at most 1"),
            ("seed", 0 <= self.seed < 2**63, "from 0 to 2^63 - 1"),
        ]:
            if not valid:
                raise InputError(f"--{name} must be {rule}.")

    def probabilities(self, logits: Tensor) -> Tensor:
        if self.temperature == 0:
            return torch.zeros_like(logits).scatter(0, logits.argmax(), 1.0)
        ranked, ids = logits.sort(descending=True, stable=True)
        ranked = ranked[: self.top_k or None]
        chances = ((ranked - ranked[0]) / max(self.temperature, 1e-30)).softmax(dim=0)
        likelier = chances.cumsum(dim=0) - chances
        chances = chances * (likelier < self.top_p)
        return torch.zeros_like(logits).scatter(0, ids[: len(chances)], chances / chances.sum())

    def sampler(self, banned: Sequence[int]) -> Callable[[Tensor], int]:
        generator = torch.Generator().manual_seed(self.seed)

        def draw(logits: Tensor) -> int:
            logits = logits.float().cpu().index_fill(0, torch.tensor(banned).long(), -torch.inf)
            if self.temperature == 0:
                return int(logits.argmax())
            return int(self.probabilities(logits).multinomial(1, generator=generator))

        return draw


@torch.inference_mode()
def continuation(
    model: Transformer, prompt: Sequence[int], sampling: SamplingConfig, banned: Sequence[int] = ()
) -> Iterator[int]:
    """A decoder's tokens, without end. When the context is full, go on from its later half."""
    context, draw = min(model.config.length, len(prompt) + _MOST_CACHED), sampling.sampler(banned)
    window, score = list(prompt[-context:]), model.scorer()
    while True:
        caches = [KeyValueCache(context) for _ in range(model.config.layers)]
        while len(window) <= context:
            window.append(draw(_next_logits(model, score, window, caches)))
            yield window[-1]
        window = window[-max(1, context // 2) :]


def _next_logits(
    model: Transformer,
    score: Callable[[Tensor], Tensor],
    window: list[int],
    caches: list[KeyValueCache],
) -> Tensor:
    ids = torch.tensor([window[caches[0].length :]], device=model.device)
    # Bigrams and the pointer need the earlier ids, so such a model reads the whole window again.
    needs_ids = model.config.pair_rows or model.config.pointer_width
    hidden = model.hidden(ids, caches=() if needs_ids else caches)
    logits, copies = score(hidden[0, -1:]), model.pointer_weights(hidden, ids)
    return (copies.at(slice(-1, None)).mixed_into(logits) if copies else logits)[0]


@torch.inference_mode()
def fillings(
    model: Transformer, row: Sequence[int], mask: int, draw: Callable[[Tensor], int]
) -> Iterator[int]:
    """An encoder's token for each mask from the left, given those before it."""
    ids, score = torch.tensor([row], device=model.device), model.scorer()
    for place in (place for place, token in enumerate(row) if token == mask):
        ids[0, place] = token = draw(score(model.hidden(ids)[0, place]))
        yield token


@torch.inference_mode()
def answers(
    model: Transformer,
    ids: Tensor,
    attention_mask: Tensor | None,
    bounds: tuple[int, int],
    max_tokens: int,
    draw: Callable[[Tensor], int],
) -> list[list[int]]:
    """An encoder-decoder's output for each row, between the two ids of `bounds`."""
    source, (start, end) = model.hidden(ids, attention_mask), bounds
    caches = [KeyValueCache(max_tokens) for _ in range(model.config.decoder_layers)]
    rows, score = [[start] for _ in ids], model.scorer()
    for step in range(max_tokens):
        last = torch.tensor([row[-1:] for row in rows], device=model.device)
        all_logits = score(model.decoded(last, source, attention_mask, caches)[:, 0])
        for row, logits in zip(rows, all_logits, strict=True):
            row.append(end if step and row[-1] == end else draw(logits))
        if all(row[-1] == end for row in rows):
            break
    return [[token for token in row[1:] if token != end] for row in rows]
