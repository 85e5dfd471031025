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
        ranked, ids = logits.topk(min(self.top_k or len(logits), len(logits)))
        chances = ((ranked - ranked[0]) / max(self.temperature, 1e-30)).softmax(dim=0)
        likelier = chances.cumsum(dim=0) - chances
        chances = chances * (likelier < self.top_p)
        return torch.zeros_like(logits).scatter(0, ids, chances / chances.sum())

    def sampler(self, banned: Sequence[int]) -> Callable[[Tensor], int]:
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
    """An encoder's token for each mask from the left, given those before it."""
    ids, score = torch.tensor([row], device=model.device), model.scorer()
    for place in (place for place, token in enumerate(row) if token == mask):
        outputs = model.token_states(ids, places=ids.new_tensor([place]))
        ids[0, place] = token = draw(score(outputs.states)[0])
        yield token


def likeliest(logits: Tensor) -> Tensor:
    return logits.argmax(dim=1)


@torch.inference_mode()
def answers(
    model: Model,
    prompts: Sequence[Sequence[int]],
    bounds: Sequence[int],
    max_tokens: int,
    choose: Callable[[Tensor], Tensor] = likeliest,
) -> list[list[int]]:
    """What follows each prompt, up to an end id, and all in one batch.

    `bounds` are the id that an encoder-decoder's output starts from, and then the end ids. A
    decoder whose context is full goes on from its later half.
    """

    def write(rows: Sequence[Sequence[int]], limits: list[int]) -> list[list[int]]:
        if isinstance(model, LogitsModel):
            return model.generate(rows, bounds, min(limits), choose)
        assert isinstance(model, Transformer)
        if model.config.causal:
            return _decode(_DecoderBatch(model, rows, max(limits)), limits, ends, choose)
        return _decode(_EncoderDecoderBatch(model, rows, start, max(limits)), limits, ends, choose)

    start, *ends = bounds
    if model.config.origin.stock and not model.config.causal:  # its positions may be learned
        max_tokens = min(max_tokens, model.config.length - 1)
    if not max_tokens:
        return [[] for _ in prompts]
    if model.config.causal:
        written = _continued(write, prompts, model.config.length, ends, max_tokens)
    else:
        written = write(prompts, [max_tokens] * len(prompts))
    return [row[:-1] if row[-1] in ends else row for row in written]


def _continued(
    write: Callable[[list[list[int]], list[int]], list[list[int]]],
    prompts: Sequence[Sequence[int]],
    length: int,
    ends: Collection[int],
    max_tokens: int,
) -> list[list[int]]:
    """Rows that fill their context sit out until the rest are done, and then go on together."""
    contexts = [min(length, len(prompt) + _MOST_CACHED) for prompt in prompts]
    windows = {row: [*prompt[-contexts[row] :]] for row, prompt in enumerate(prompts)}
    written: list[list[int]] = [[] for _ in prompts]
    while windows:
        limits = [
            min(max_tokens - len(written[row]), contexts[row] + 1 - len(window))
            for row, window in windows.items()
        ]
        for row, tokens in zip([*windows], write([*windows.values()], limits), strict=True):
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
    choose: Callable[[Tensor], Tensor],
) -> list[list[int]]:
    """Each row's tokens, up to its limit or to an end id, which is included."""
    written: list[list[int]] = [[] for _ in limits]
    rows, tokens = [*range(len(limits))], None

    def room(row: int) -> int:
        has_ended = written[row] and written[row][-1] in ends
        return 0 if has_ended else limits[row] - len(written[row])

    while going := [place for place, row in enumerate(rows) if room(row)]:
        if tokens is not None and 2 * len(going) <= len(rows):  # worth copying the caches
            places = _on(batch.device, torch.tensor(going))
            batch.keep(places)
            rows, tokens = [rows[place] for place in going], tokens[places]
        steps = []
        for _ in range(min(_tokens_per_wait(batch.device), max(map(room, rows)))):
            tokens = choose(batch.logits_after(tokens))
            steps.append(tokens)
        for row, chosen in zip(rows, torch.stack(steps, dim=1).tolist(), strict=True):
            for token in chosen:
                if room(row):
                    written[row].append(token)
    return written


def _tokens_per_wait(device: torch.device) -> int:
    """To see which rows have ended, the host must wait for an accelerator."""
    return 1 if device.type == "cpu" else 4


class _DecoderBatch:
    """Prompts are padded at their ends, and later tokens attend past the padding in the cache."""

    def __init__(self, model: Transformer, prompts: Sequence[Sequence[int]], steps: int) -> None:
        self._model, self._score, self.device = model, model.scorer(), model.device
        self._shortest, self._longest = min(map(len, prompts)), max(map(len, prompts))
        self._caches = [KeyValueCache(self._longest + steps) for _ in range(model.config.layers)]
        ids, self._mask = _padded(prompts, self.device)
        self._ids = F.pad(ids, (0, steps))  # by position, so with no padding inside a row
        self._last = self._mask.sum(dim=1, keepdim=True) - 1  # each row's latest position
        self._states: Tensor | None = None  # by position, for a pointer

    def logits_after(self, tokens: Tensor | None) -> Tensor:
        """Of the next token in each row. The first call takes None, and reads the prompts."""
        state = self._read_prompts() if tokens is None else self._read(tokens)
        logits = self._score(state[:, 0])
        if self._states is None:
            return logits
        size = self._longest
        copies = self._model.pointer_weights(self._states[:, :size], self._ids[:, :size])
        assert copies is not None
        firsts = size * torch.arange(len(logits), device=self.device)
        return copies.at(firsts + self._last[:, 0]).mixed_into(logits)

    def _read_prompts(self) -> Tensor:
        hidden = self._model.hidden(self._ids[:, : self._longest], caches=self._caches)
        if self._model.pointer is not None:
            self._states = F.pad(hidden, (0, 0, 0, self._ids.shape[1] - self._longest))
        return _at(hidden, self._last)

    def _read(self, tokens: Tensor) -> Tensor:
        model, context = self._model, self._model.config.length
        # A row that has filled the context stays at its end, and what it writes is not used.
        self._shortest, self._longest = self._shortest + 1, min(self._longest + 1, context)
        self._last = (self._last + 1).clamp(max=context - 1)
        self._ids.scatter_(1, self._last, tokens[:, None])
        self._mask = F.pad(self._mask, (0, 1), value=True)
        # The span that holds each row's new token and, for bigrams, the one before it.
        first = self._shortest - 2
        x = _at(model.embedding(self._ids[:, first : self._longest], first), self._last - first)
        state = model.stack(x, self._mask, self._caches)
        if self._states is not None:
            self._states.scatter_(1, self._last[..., None].expand_as(state), state)
        return state

    def keep(self, rows: Tensor) -> None:
        self._ids, self._mask, self._last = self._ids[rows], self._mask[rows], self._last[rows]
        self._states = None if self._states is None else self._states[rows]
        for cache in self._caches:
            cache.keep(rows)


class _EncoderDecoderBatch:
    def __init__(
        self, model: Transformer, prompts: Sequence[Sequence[int]], start: int, steps: int
    ) -> None:
        self._model, self._score, self.device = model, model.scorer(), model.device
        self._caches = [KeyValueCache(steps) for _ in range(model.config.decoder_layers)]
        ids, mask = _padded(prompts, self.device)
        self._mask = mask if len({*map(len, prompts)}) > 1 else None
        self._source = model.hidden(ids, self._mask)
        self._starts = ids.new_full((len(ids),), start)

    def logits_after(self, tokens: Tensor | None) -> Tensor:
        ids = (self._starts if tokens is None else tokens)[:, None]
        return self._score(self._model.decoded(ids, self._source, self._mask, self._caches)[:, 0])

    def keep(self, rows: Tensor) -> None:
        self._source = self._source[rows]
        self._mask = None if self._mask is None else self._mask[rows]
        for cache in self._caches:
            cache.keep(rows)


def _padded(rows: Sequence[Sequence[int]], device: torch.device) -> tuple[Tensor, Tensor]:
    """The ids, and where they are not padding."""
    ids = _on(device, pad_sequence([*map(torch.tensor, rows)], batch_first=True, padding_value=-1))
    return ids.clamp(min=0), ids >= 0


def _at(states: Tensor, positions: Tensor) -> Tensor:
    """[rows, 1, width], for one position in each row."""
    return states.gather(1, positions[..., None].expand(-1, -1, states.shape[2]))


def _on(device: torch.device, tensor: Tensor) -> Tensor:
    return backend_of(device).transfer(tensor, device)
