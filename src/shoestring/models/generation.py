"""Drawing tokens from a model: to fill masks, or to follow a batch of prompts."""

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from shoestring.devices import backend_of
from shoestring.errors import InputError
from shoestring.models.attention import KeyValueCache
from shoestring.models.base import LogitsModel, Model
from shoestring.models.transformer import Transformer

_MOST_CACHED = 8192  # new tokens: some models claim a context far beyond any memory
_LOWEST_TEMPERATURE = 1e-30
_TOKENS_PER_WAIT = 4  # on an accelerator

Choose = Callable[[Tensor], Tensor]  # from [rows, vocabulary] logits to each row's next token


@dataclass(frozen=True)
class SamplingConfig:
    """How a token is drawn from a model's logits."""

    temperature: float  # 0 always takes the likeliest token
    top_k: int  # 0 for no limit
    top_p: float
    seed: int

    def __post_init__(self) -> None:
        if not 0 <= self.temperature < math.inf:
            raise InputError("--temperature must be 0 or more.")
        if not self.top_k >= 0:
            raise InputError("--top-k must be 0 or more.")
        if not 0 < self.top_p <= 1:
            raise InputError("--top-p must be above 0 and at most 1.")
        if not 0 <= self.seed < 2**63:
            raise InputError("--seed must be from 0 to 2^63 - 1.")

    def probabilities(self, logits: Tensor) -> Tensor:
        """Return each id's chance of being drawn, after the temperature, top-k and top-p."""
        if self.temperature == 0:
            return torch.zeros_like(logits).scatter(0, logits.argmax(), 1.0)
        ranked, ids = logits.topk(min(self.top_k or len(logits), len(logits)))
        chances = ((ranked - ranked[0]) / max(self.temperature, _LOWEST_TEMPERATURE)).softmax(dim=0)
        likelier = chances.cumsum(dim=0) - chances
        chances = chances.where(likelier < self.top_p, 0.0)
        return torch.zeros_like(logits).scatter(0, ids, chances / chances.sum())

    def sampler(self, banned: Sequence[int]) -> Callable[[Tensor], int]:
        """Return a seeded function that draws an id from one row of logits, but no banned id."""
        generator = torch.Generator().manual_seed(self.seed)

        def draw(logits: Tensor) -> int:
            logits = logits.float().cpu().index_fill(0, torch.tensor(banned).long(), -torch.inf)
            if self.temperature == 0:
                return int(logits.argmax())
            return int(self.probabilities(logits).multinomial(1, generator=generator))

        return draw


@torch.inference_mode()
def fillings(
    model: Model, row: Sequence[int], mask: int, draw: Callable[[Tensor], int]
) -> Iterator[int]:
    """Yield an encoder's token for each mask from the left, given the tokens drawn before it."""
    ids = torch.tensor([row], device=model.device)
    score = model.scorer()
    masked_places = [place for place, token in enumerate(row) if token == mask]
    for place in masked_places:
        outputs = model.token_states(ids, places=ids.new_tensor([place]))
        token = draw(score(outputs.states)[0])
        ids[0, place] = token
        yield token


def choose_likeliest(logits: Tensor) -> Tensor:
    return logits.argmax(dim=1)


@torch.inference_mode()
def answers(
    model: Model,
    prompts: Sequence[Sequence[int]],
    bounds: Sequence[int],
    max_tokens: int,
    choose: Choose = choose_likeliest,
) -> list[list[int]]:
    """Generate the tokens that follow each prompt, up to but without an end id, in one batch.

    `bounds` are the id that an encoder-decoder's output starts from, and then the end ids. A
    decoder whose context is full goes on from its later half.
    """
    start, *ends = bounds

    def write(rows: Sequence[Sequence[int]], limits: list[int]) -> list[list[int]]:
        """Return at most so many tokens after each row, with the end id if one is drawn."""
        if isinstance(model, LogitsModel):
            return model.generate(rows, bounds, min(limits), choose)
        assert isinstance(model, Transformer)
        if model.config.causal:
            return _decode(_DecoderBatch(model, rows, max(limits)), limits, ends, choose)
        return _decode(_EncoderDecoderBatch(model, rows, start, max(limits)), limits, ends, choose)

    if model.config.origin.stock and not model.config.causal:  # its positions may be learned
        max_tokens = min(max_tokens, model.config.length - 1)
    if not max_tokens:
        return [[] for _ in prompts]
    if model.config.causal:
        written = _write_in_windows(write, prompts, model.config.length, ends, max_tokens)
    else:
        written = write(prompts, [max_tokens] * len(prompts))
    for row in written:
        if row[-1] in ends:
            row.pop()
    return written


def _write_in_windows(
    write: Callable[[list[list[int]], list[int]], list[list[int]]],
    prompts: Sequence[Sequence[int]],
    length: int,
    ends: Collection[int],
    max_tokens: int,
) -> list[list[int]]:
    """Continue each prompt by `write`, and cut a row that fills the context to its later half.

    Such rows sit out until the rest are done, and then go on together.
    """
    contexts = [min(length, len(prompt) + _MOST_CACHED) for prompt in prompts]
    windows = {row: list(prompt[-contexts[row] :]) for row, prompt in enumerate(prompts)}
    written: list[list[int]] = [[] for _ in prompts]
    while windows:
        limits = [
            min(max_tokens - len(written[row]), contexts[row] + 1 - len(window))
            for row, window in windows.items()
        ]
        continuations = write(list(windows.values()), limits)
        for row, tokens in zip(list(windows), continuations, strict=True):
            written[row] += tokens
            windows[row] += tokens
            if tokens[-1] in ends or len(written[row]) == max_tokens:
                del windows[row]
            elif len(windows[row]) > contexts[row]:
                windows[row] = windows[row][-max(1, contexts[row] // 2) :]
    return written


def _decode(
    batch: "_DecoderBatch | _EncoderDecoderBatch",
    limits: list[int],
    ends: Collection[int],
    choose: Choose,
) -> list[list[int]]:
    """Return each row's next tokens, up to its limit or to an end id, which is included."""
    written: list[list[int]] = [[] for _ in limits]
    rows = list(range(len(limits)))  # those that the batch still holds
    tokens = None

    def count_room(row: int) -> int:
        """Return how many more tokens a row may take."""
        if written[row] and written[row][-1] in ends:
            return 0
        return limits[row] - len(written[row])

    while unfinished := [place for place, row in enumerate(rows) if count_room(row)]:
        if tokens is not None and 2 * len(unfinished) <= len(rows):  # worth copying the caches
            places = _move_to(batch.device, torch.tensor(unfinished))
            batch.keep_rows(places)
            rows = [rows[place] for place in unfinished]
            tokens = tokens[places]
        most_room = max(count_room(row) for row in rows)
        steps = []
        for _ in range(min(_tokens_per_wait(batch.device), most_room)):
            tokens = choose(batch.logits_after(tokens))
            steps.append(tokens)
        for row, chosen in zip(rows, torch.stack(steps, dim=1).tolist(), strict=True):
            for token in chosen:
                if count_room(row):
                    written[row].append(token)
    return written


def _tokens_per_wait(device: torch.device) -> int:
    """Return how many tokens to draw before the host waits to see which rows have ended."""
    if device.type == "cpu":
        return 1
    return _TOKENS_PER_WAIT


class _DecoderBatch:
    """The rows that a decoder is continuing, with their caches.

    Prompts are padded at their ends, and later tokens attend past the padding in the cache.
    """

    def __init__(self, model: Transformer, prompts: Sequence[Sequence[int]], steps: int) -> None:
        self.device = model.device
        self._model = model
        self._score = model.scorer()
        self._shortest = min(map(len, prompts))
        self._longest = max(map(len, prompts))
        self._caches = [KeyValueCache(self._longest + steps) for _ in range(model.config.layers)]
        ids, self._mask = _pad_rows(prompts, self.device)
        self._ids = F.pad(ids, (0, steps))  # by position, so with no padding inside a row
        self._last = self._mask.sum(dim=1, keepdim=True) - 1  # each row's latest position
        self._states: Tensor | None = None  # by position, for a pointer

    def logits_after(self, tokens: Tensor | None) -> Tensor:
        """Append a token to each row, and return the next logits. The first call takes None."""
        state = self._read_prompts() if tokens is None else self._read_tokens(tokens)
        logits = self._score(state[:, 0])
        if self._states is None:
            return logits
        size = self._longest
        copies = self._model.pointer_weights(self._states[:, :size], self._ids[:, :size])
        assert copies is not None
        firsts = size * torch.arange(len(logits), device=self.device)
        return copies.at(firsts + self._last[:, 0]).mixed_into(logits)

    def _read_prompts(self) -> Tensor:
        """Fill the caches, and return the [rows, 1, width] state of each prompt's last token."""
        hidden = self._model.hidden(self._ids[:, : self._longest], caches=self._caches)
        if self._model.pointer is not None:
            self._states = F.pad(hidden, (0, 0, 0, self._ids.shape[1] - self._longest))
        return _gather_positions(hidden, self._last)

    def _read_tokens(self, tokens: Tensor) -> Tensor:
        """Append a token to each row, and return its [rows, 1, width] state."""
        model = self._model
        context = model.config.length
        # A row that has filled the context stays at its end, and what it writes is not used.
        self._shortest += 1
        self._longest = min(self._longest + 1, context)
        self._last = (self._last + 1).clamp(max=context - 1)
        self._ids.scatter_(1, self._last, tokens[:, None])
        self._mask = F.pad(self._mask, (0, 1), value=True)
        # The span that holds each row's new token and, for bigrams, the one before it.
        first = self._shortest - 2
        span = model.embedding(self._ids[:, first : self._longest], first)
        state = model.stack(_gather_positions(span, self._last - first), self._mask, self._caches)
        if self._states is not None:
            self._states.scatter_(1, self._last[..., None].expand_as(state), state)
        return state

    def keep_rows(self, rows: Tensor) -> None:
        """Forget all rows but these."""
        self._ids = self._ids[rows]
        self._mask = self._mask[rows]
        self._last = self._last[rows]
        if self._states is not None:
            self._states = self._states[rows]
        for cache in self._caches:
            cache.keep_rows(rows)


class _EncoderDecoderBatch:
    """The rows that an encoder-decoder is answering: their encoded prompts, and the caches."""

    def __init__(
        self, model: Transformer, prompts: Sequence[Sequence[int]], start: int, steps: int
    ) -> None:
        self.device = model.device
        self._model = model
        self._score = model.scorer()
        self._caches = [KeyValueCache(steps) for _ in range(model.config.decoder_layers)]
        ids, mask = _pad_rows(prompts, self.device)
        has_padding = len({len(prompt) for prompt in prompts}) > 1
        self._mask = mask if has_padding else None
        self._source = model.hidden(ids, self._mask)
        self._starts = ids.new_full((len(ids),), start)

    def logits_after(self, tokens: Tensor | None) -> Tensor:
        """Append a token to each row, and return the next logits. The first call takes None."""
        if tokens is None:
            tokens = self._starts
        states = self._model.decoded(tokens[:, None], self._source, self._mask, self._caches)
        return self._score(states[:, 0])

    def keep_rows(self, rows: Tensor) -> None:
        """Forget all rows but these."""
        self._source = self._source[rows]
        if self._mask is not None:
            self._mask = self._mask[rows]
        for cache in self._caches:
            cache.keep_rows(rows)


def _pad_rows(rows: Sequence[Sequence[int]], device: torch.device) -> tuple[Tensor, Tensor]:
    """Return the rows' ids, padded at their ends, and a mask that is false at the padding."""
    tensors = [torch.tensor(row) for row in rows]
    ids = _move_to(device, pad_sequence(tensors, batch_first=True, padding_value=-1))
    return ids.clamp(min=0), ids >= 0


def _gather_positions(states: Tensor, positions: Tensor) -> Tensor:
    """Return the [rows, 1, width] states at one position in each row."""
    return states.gather(1, positions[..., None].expand(-1, -1, states.shape[2]))


def _move_to(device: torch.device, tensor: Tensor) -> Tensor:
    return backend_of(device).transfer(tensor, device)
