"""Scoring a language model on a task without training it, by the likelihood of candidates.

A decoder's score is a log-probability. An encoder's is the pseudo-log-likelihood of Salazar et al.
(2020), for which each token is masked in turn.
"""

import logging
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import takewhile
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from shoestring.distributed.device import Hardware
from shoestring.errors import InputError
from shoestring.events import ScoresJSON
from shoestring.models.base import Model, TokenScorer
from shoestring.models.train_module import eval_mode
from shoestring.settings.architecture import Architecture
from shoestring.settings.request import Request
from shoestring.store.load_model import require_token_head
from shoestring.tables.questions import Question
from shoestring.tasks.base import padded
from shoestring.tokenizer.characters import warn_of_unseen
from shoestring.tokenizer.special_tokens import Vocabulary
from shoestring.tokenizer.tokenizer import Tokenizer
from shoestring.utils.console import Meter
from shoestring.utils.global_state import configure_process

log = logging.getLogger(__name__)

METRIC = "accuracy"
_CPU_TOKENS, _GPU_TOKENS = 1024, 16_384  # in a batch


class Candidate(NamedTuple):
    ids: tuple[int, ...]  # of its context and itself
    start: int  # the first that is scored


class Window(NamedTuple):
    """A row for the model, in which ids[start:stop] count towards a candidate's score."""

    ids: tuple[int, ...]
    start: int
    stop: int
    owner: int


class Likelihood(NamedTuple):
    log_probability: float
    is_greedy: bool  # every token was the likeliest


def require_scorable(config: Architecture, name: str, task: str) -> None:
    if config.decoder_layers:
        raise InputError(
            f"{name} is an encoder-decoder, which gives no likelihood of a text. For --task "
            f"{task}, name a decoder{'' if task == 'lambada' else ' or an encoder'}."
        )
    require_token_head(config, name)
    if task == "lambada" and not config.causal:
        raise InputError(
            f"{name} is an encoder: its masks would give away the length of the last word. For "
            "--task lambada name a decoder, or use blimp, piqa or choice."
        )


def score_zero_shot(
    model: Model,
    tokenizer: Tokenizer,
    task: str,
    questions: Sequence[Question],
    request: Request,
) -> ScoresJSON:
    config, vocab = model.config, Vocabulary.of(tokenizer)
    length = request.settings.data.length if "data.length" in request.given else config.length
    if not config.family_spec.shortest_row <= length <= config.length:
        raise InputError(
            f"Setting data.length={length}: the model takes from "
            f"{config.family_spec.shortest_row} to {config.length}."
        )
    warn_of_unseen(config, (text for each in questions for text in each.texts()), "the examples")
    room = length if config.causal else length - 2
    # What a decoder's sentences begin with alike cannot change which of them is likelier.
    candidates = _tokenize(questions, tokenizer, skip_shared=task == "blimp" and config.causal)
    cut = [
        question.place
        for question, own in zip(questions, candidates, strict=True)
        if any(len(candidate.ids) > room for candidate in own)
    ]
    if cut:
        log.warning(
            f"{len(cut):,} of {len(questions):,} examples do not fit in {length:,} tokens, so "
            f"their context was cut. The first is at {cut[0]}."
        )
    distinct = [*dict.fromkeys(candidate for own in candidates for candidate in own)]
    split = _causal_windows if config.causal else _masked_windows
    windows = [w for n, each in enumerate(distinct) for w in split(each, n, room, vocab, config)]
    configure_process()
    hardware = Hardware.choose(request.settings)
    model.to(hardware.device)
    rows = request.settings.eval.batch if "eval.batch" in request.given else None
    size = sum(len(text.encode()) for question in questions for text in question.texts())
    batches = _batches(windows, _GPU_TOKENS if hardware.is_accelerator else _CPU_TOKENS, rows)
    found = dict(zip(distinct, _likelihoods(model, [*batches], vocab, size), strict=True))
    results = [[found[candidate] for candidate in own] for own in candidates]
    if task == "lambada":
        scores = _last_word_scores(candidates, results, config.vocab_size)
    else:
        scores = _choice_scores(questions, results, is_blimp=task == "blimp")
    return scores | {"cut": len(cut)}


def _tokenize(
    questions: Sequence[Question], tokenizer: Tokenizer, skip_shared: bool
) -> list[list[Candidate]]:
    """Context and choice together, so that the tokens are those of running text."""
    contexts = tokenizer.encode_all([question.context.rstrip() for question in questions])
    wholes = iter(tokenizer.encode_all([text for each in questions for text in each.texts()]))
    unknown_ids, unknown = set(tokenizer.special_ids) - tokenizer.control_ids, []
    candidates = []
    for question, context in zip(questions, contexts, strict=True):
        rows = [next(wholes) for _ in question.choices]
        if not all(rows) or context in rows:
            raise InputError(
                f"{question.place}: the model's tokenizer finds no token in a choice. Reword it."
            )
        if not all(map(unknown_ids.isdisjoint, rows)):
            unknown.append(question.place)
        columns = zip(*rows, *([] if skip_shared else [context]), strict=False)
        shared = len([*takewhile(lambda column: len(set(column)) == 1, columns)])
        start = min(shared, min(map(len, rows)) - 1)
        candidates.append([Candidate(tuple(row), start) for row in rows])
    if unknown:
        log.warning(
            f"{len(unknown):,} of {len(questions):,} examples have text that the tokenizer does "
            f"not know. The first is at {unknown[0]}."
        )
    return candidates


def _causal_windows(
    candidate: Candidate, owner: int, room: int, vocab: Vocabulary, config: Architecture
) -> Iterator[Window]:
    """Only context is ever cut: a candidate that is itself too long is scored in pieces."""
    ids = (vocab.end if config.origin.start_id is None else config.origin.start_id, *candidate.ids)
    step = room if len(candidate.ids) - candidate.start <= room else room // 2
    for start in range(candidate.start + 1, len(ids), step):
        stop = min(start + step, len(ids))
        first = max(0, stop - room - 1)
        yield Window(ids[first:stop], start - first, stop - first, owner)


def _masked_windows(
    candidate: Candidate, owner: int, room: int, vocab: Vocabulary, _: Architecture
) -> Iterator[Window]:
    """One for each token, with as much as fits around it."""
    ids, framed = candidate.ids, dict[int, tuple[int, ...]]()
    for place in range(candidate.start, len(ids)):
        first = max(0, min(place - room // 2, len(ids) - room))
        if first not in framed:
            framed[first] = (vocab.start, *ids[first : first + room], vocab.separator)
        yield Window(framed[first], place - first + 1, place - first + 2, owner)


def _batches(windows: list[Window], tokens: int, rows: int | None) -> Iterator[list[Window]]:
    windows, start = sorted(windows, key=lambda window: -len(window.ids)), 0
    while start < len(windows):
        size = rows or max(1, tokens // len(windows[start].ids))
        yield windows[start : start + size]
        start += size


@torch.no_grad()
def _likelihoods(
    model: Model, batches: list[list[Window]], vocab: Vocabulary, text_bytes: int
) -> list[Likelihood]:
    """By owner. Always in float32."""
    windows = [window for batch in batches for window in batch]
    totals, misses = torch.zeros(2, max(w.owner for w in windows) + 1, dtype=torch.float64)
    score, meter = model.token_scorer(), Meter("Scoring", text_bytes)
    done, work = 0, sum(len(window.ids) for window in windows)
    with eval_mode(model):
        for batch in batches:
            losses, hits = _window_scores(model, score, batch, vocab)
            owners = torch.tensor([w.owner for w in batch for _ in range(w.start, w.stop)])
            totals.index_add_(0, owners, -losses.cpu().double())
            misses.index_add_(0, owners, (~hits).cpu().double())
            done += sum(len(window.ids) for window in batch)
            meter.reach(done / work * text_bytes)
    if totals.isnan().any():
        raise InputError("The model's likelihoods are NaN. Name one that has not diverged.")
    return [*map(Likelihood, totals.tolist(), (misses == 0).tolist())]


def _window_scores(
    model: Model, score: TokenScorer, batch: list[Window], vocab: Vocabulary
) -> tuple[Tensor, Tensor]:
    """The head sees only the positions that count."""
    ids, is_real = (each.to(model.device) for each in padded([w.ids for w in batch], vocab.pad))
    starts, stops = ids.new_tensor([(w.start, w.stop) for w in batch]).T[..., None]
    places = torch.arange(ids.shape[1], device=ids.device)
    counts = (starts <= places) & (places < stops)
    targets = ids[counts]
    if model.config.causal:  # padding comes last, where no real token sees it
        inputs, mask, counts = ids[:, :-1], None, counts[:, 1:]
    else:
        inputs, mask = ids.masked_fill(counts, vocab.mask), is_real
    return score(model.token_states(inputs, mask, places=counts.flatten().nonzero()[:, 0]), targets)


def _accuracy(right: np.ndarray, chances: np.ndarray, weights: np.ndarray) -> ScoresJSON:
    """With equal weights, the standard error is √(p(1 − p)/n)."""
    accuracy, shares = float(np.average(right, weights=weights)), weights / weights.sum()
    return {
        "examples": len(right),
        METRIC: accuracy,
        "chance": float(np.average(chances, weights=weights)),
        "standard_error": math.sqrt(accuracy * (1 - accuracy) * (shares @ shares)),
    }


def _last_word_scores(
    candidates: list[list[Candidate]], results: list[list[Likelihood]], vocab_size: int
) -> ScoresJSON:
    losses = -np.array([word.log_probability for (word,) in results])
    right = np.array([word.is_greedy for (word,) in results])
    chances = np.array([vocab_size ** (word.start - len(word.ids)) for (word,) in candidates])
    perplexity = float(np.exp(losses.mean()))
    return _accuracy(right, chances, np.ones(len(right))) | {
        "perplexity": perplexity,
        "perplexity_standard_error": perplexity * float(losses.std()) / math.sqrt(len(losses)),
    }


def _choice_scores(
    questions: Sequence[Question], results: list[list[Likelihood]], is_blimp: bool
) -> ScoresJSON:
    def margins(by_length: bool) -> np.ndarray:
        """By how much each right answer beats its best rival."""
        found = []
        for question, own in zip(questions, results, strict=True):
            scores = [
                each.log_probability / (len(choice) if by_length else 1)
                for each, choice in zip(own, question.choices, strict=True)
            ]
            found.append(scores.pop(question.answer) - max(scores))
        return np.array(found)

    summed = margins(by_length=False)
    if len(ties := np.flatnonzero(summed == 0)):
        log.warning(
            f"In {len(ties):,} of {len(questions):,} examples the answer ties with another choice, "
            f"which counts as wrong. The first is at {questions[ties[0]].place}."
        )
    right, chances = summed > 0, np.array([1 / len(each.choices) for each in questions])
    if not is_blimp:
        weights = np.ones(len(right))
        normalised = _accuracy(margins(by_length=True) > 0, chances, weights)
        return _accuracy(right, chances, weights) | {
            "accuracy_norm": normalised[METRIC],
            "accuracy_norm_standard_error": normalised["standard_error"],
        }
    sizes = Counter(question.file for question in questions)  # each file counts alike
    weights = np.array([max(sizes.values()) / sizes[question.file] for question in questions])
    fields = np.array([question.field for question in questions])
    members = {name: fields == name for name in sorted({*fields.tolist()} - {""})}
    return _accuracy(right, chances, weights) | {
        "fields": {
            name: _accuracy(right[own], chances[own], weights[own]) for name, own in members.items()
        }
    }
