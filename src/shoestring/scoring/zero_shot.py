"""Scoring a language model on a task without training it, by the likelihood of candidates.

A decoder's score is a log-probability. An encoder's is the pseudo-log-likelihood of Salazar et al.
(2020), for which each token is masked in turn.
"""

import logging
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from shoestring.distributed.device import Hardware
from shoestring.errors import InputError
from shoestring.events import ScoresJSON
from shoestring.models.base import Model, TokenScorer
from shoestring.models.train_module import eval_mode
from shoestring.settings.architecture import Architecture
from shoestring.settings.request import Request
from shoestring.tables.questions import Question
from shoestring.tokenizer.characters import warn_of_unseen
from shoestring.tokenizer.special_tokens import Vocabulary
from shoestring.tokenizer.tokenizer import Tokenizer
from shoestring.utils.console import Meter
from shoestring.utils.global_state import configure_process

log = logging.getLogger(__name__)

METRIC = "accuracy"
_CPU_BATCH = 1024  # tokens
_ACCELERATOR_BATCH = 16_384
_ENCODER_FRAME = 2  # special tokens around an encoder's row


class Candidate(NamedTuple):
    """One choice of a question, as ids."""

    ids: tuple[int, ...]  # of its context and itself
    start: int  # the first that is scored


class Window(NamedTuple):
    """A row for the model, in which ids[start:stop] count towards a candidate's score."""

    ids: tuple[int, ...]
    start: int
    stop: int
    owner: int  # the candidate's number


class Likelihood(NamedTuple):
    """How likely the model finds a candidate."""

    log_probability: float
    is_greedy: bool  # every token was the likeliest


def require_scorable(config: Architecture, name: str, task: str) -> None:
    """Refuse a model that cannot give the likelihoods that the task needs."""
    suited = "a decoder" if task == "lambada" else "a decoder or an encoder"
    if config.decoder_layers:
        raise InputError(
            f"{name} is an encoder-decoder, which gives no likelihood of a text. For --task "
            f"{task}, name {suited}."
        )
    if not config.head.predicts_tokens:
        raise InputError(
            f"{name} has no head that predicts tokens. For --task {task}, name {suited} as it was "
            "pretrained."
        )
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
    """Return the model's accuracy on the questions, with its chance level and standard error."""
    config = model.config
    length = _choose_length(config, request)
    room = length if config.causal else length - _ENCODER_FRAME
    texts = [text for question in questions for text in question.texts()]
    warn_of_unseen(config, texts, "the examples")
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

    vocab = Vocabulary.of(tokenizer)
    distinct = list(dict.fromkeys(candidate for own in candidates for candidate in own))
    windows = _cut_into_windows(distinct, room, vocab, config)
    configure_process()
    hardware = Hardware.choose(request.settings)
    model.to(hardware.device)
    batches = _group_into_batches(windows, hardware, request)
    text_bytes = sum(len(text.encode()) for text in texts)
    likelihoods = _measure_likelihoods(model, batches, vocab, text_bytes)
    by_candidate = dict(zip(distinct, likelihoods, strict=True))
    results = [[by_candidate[candidate] for candidate in own] for own in candidates]

    if task == "lambada":
        scores = _score_last_words(candidates, results, config.vocab_size)
    elif task == "blimp":
        scores = _score_minimal_pairs(questions, results)
    else:
        scores = _score_choices(questions, results)
    return scores | {"cut": len(cut)}


def _choose_length(config: Architecture, request: Request) -> int:
    """Return the tokens in a row: the model's whole context, unless data.length asks for less."""
    length = config.length
    if request.is_given("data.length"):
        length = request.settings.data.length
    if not config.family_spec.shortest_row <= length <= config.length:
        raise InputError(
            f"Setting data.length={length}: the model takes from "
            f"{config.family_spec.shortest_row} to {config.length}."
        )
    return length


def _tokenize(
    questions: Sequence[Question], tokenizer: Tokenizer, skip_shared: bool
) -> list[list[Candidate]]:
    """Return each question's candidates, tokenized with their context as in running text.

    Scoring starts after the context or, with `skip_shared`, after all that they begin with alike.
    """
    contexts = tokenizer.encode_all([question.context.rstrip() for question in questions])
    wholes = iter(tokenizer.encode_all([text for each in questions for text in each.texts()]))
    with_unknown = []
    candidates = []
    for question, context in zip(questions, contexts, strict=True):
        rows = [next(wholes) for _ in question.choices]
        if not all(rows) or context in rows:
            raise InputError(
                f"{question.place}: the model's tokenizer finds no token in a choice. Reword it."
            )
        if any(tokenizer.unknown_ids.intersection(row) for row in rows):
            with_unknown.append(question.place)
        shared = _count_shared(rows if skip_shared else [*rows, context])
        start = min(shared, min(map(len, rows)) - 1)
        candidates.append([Candidate(tuple(row), start) for row in rows])
    if with_unknown:
        log.warning(
            f"{len(with_unknown):,} of {len(questions):,} examples have text that the tokenizer "
            f"does not know. The first is at {with_unknown[0]}."
        )
    return candidates


def _count_shared(rows: Sequence[Sequence[int]]) -> int:
    """Count the ids with which all the rows begin."""
    shared = 0
    for ids in zip(*rows, strict=False):
        if len(set(ids)) > 1:
            break
        shared += 1
    return shared


def _cut_into_windows(
    candidates: Sequence[Candidate], room: int, vocab: Vocabulary, config: Architecture
) -> list[Window]:
    """Return the rows, of at most `room` ids of text, in which the candidates are scored."""
    start_id = config.origin.start_id
    if start_id is None:
        start_id = vocab.end
    windows: list[Window] = []
    for owner, candidate in enumerate(candidates):
        if config.causal:
            windows += _cut_for_decoder(candidate, owner, room, start_id)
        else:
            windows += _cut_for_encoder(candidate, owner, room, vocab)
    return windows


def _cut_for_decoder(
    candidate: Candidate, owner: int, room: int, start_id: int
) -> Iterator[Window]:
    """Yield one window with the context that fits, or several if the candidate is too long."""
    ids = (start_id, *candidate.ids)
    step = room
    if len(candidate.ids) - candidate.start > room:
        step = room // 2
    for start in range(candidate.start + 1, len(ids), step):
        stop = min(start + step, len(ids))
        first = max(0, stop - room - 1)
        yield Window(ids[first:stop], start - first, stop - first, owner)


def _cut_for_encoder(
    candidate: Candidate, owner: int, room: int, vocab: Vocabulary
) -> Iterator[Window]:
    """Yield a window for each token that is scored, with as much as fits around it."""
    ids = candidate.ids
    framed: dict[int, tuple[int, ...]] = {}  # by the first place, so that windows share their ids
    for place in range(candidate.start, len(ids)):
        first = max(0, min(place - room // 2, len(ids) - room))
        if first not in framed:
            framed[first] = (vocab.start, *ids[first : first + room], vocab.separator)
        yield Window(framed[first], place - first + 1, place - first + 2, owner)


def _group_into_batches(
    windows: list[Window], hardware: Hardware, request: Request
) -> list[list[Window]]:
    """Batch windows of like length: eval.batch of them if that is given, or else by tokens."""
    tokens = _ACCELERATOR_BATCH if hardware.is_accelerator else _CPU_BATCH
    windows = sorted(windows, key=lambda window: -len(window.ids))
    batches = []
    start = 0
    while start < len(windows):
        size = max(1, tokens // len(windows[start].ids))
        if request.is_given("eval.batch"):
            size = request.settings.eval.batch
        batches.append(windows[start : start + size])
        start += size
    return batches


@torch.no_grad()
def _measure_likelihoods(
    model: Model, batches: list[list[Window]], vocab: Vocabulary, text_bytes: int
) -> list[Likelihood]:
    """Return the likelihood of each candidate, by its number. The model runs in float32."""
    windows = [window for batch in batches for window in batch]
    candidate_count = max(window.owner for window in windows) + 1
    totals = torch.zeros(candidate_count, dtype=torch.float64)
    misses = torch.zeros_like(totals)
    score = model.token_scorer()
    meter = Meter("Scoring", text_bytes)
    all_tokens = sum(len(window.ids) for window in windows)
    done = 0
    with eval_mode(model):
        for batch in batches:
            losses, hits = _score_windows(model, score, batch, vocab)
            owners = torch.tensor([w.owner for w in batch for _ in range(w.start, w.stop)])
            totals.index_add_(0, owners, -losses.cpu().double())
            misses.index_add_(0, owners, (~hits).cpu().double())
            done += sum(len(window.ids) for window in batch)
            meter.reach(done / all_tokens * text_bytes)
    if totals.isnan().any():
        raise InputError("The model's likelihoods are NaN. Name one that has not diverged.")
    pairs = zip(totals.tolist(), misses.tolist(), strict=True)
    return [Likelihood(total, is_greedy=missed == 0) for total, missed in pairs]


def _score_windows(
    model: Model, score: TokenScorer, batch: list[Window], vocab: Vocabulary
) -> tuple[Tensor, Tensor]:
    """Return the loss of each token that counts, and whether it was the likeliest."""
    rows = [torch.tensor(window.ids) for window in batch]
    ids = pad_sequence(rows, batch_first=True, padding_value=vocab.pad).to(model.device)
    sizes = ids.new_tensor([[len(window.ids)] for window in batch])
    starts = ids.new_tensor([[window.start] for window in batch])
    stops = ids.new_tensor([[window.stop] for window in batch])
    places = torch.arange(ids.shape[1], device=ids.device)
    is_scored = (starts <= places) & (places < stops)
    targets = ids[is_scored]
    if model.config.causal:
        inputs = ids[:, :-1]
        is_scored = is_scored[:, 1:]
        attention_mask = None  # padding comes last, where no real token sees it
    else:
        inputs = ids.masked_fill(is_scored, vocab.mask)
        attention_mask = places < sizes
    scored_places = is_scored.flatten().nonzero()[:, 0]
    return score(model.token_states(inputs, attention_mask, places=scored_places), targets)


def _summarise(is_right: np.ndarray, chances: np.ndarray, weights: np.ndarray) -> ScoresJSON:
    """Return the weighted accuracy. With equal weights, its standard error is √(p(1 − p)/n)."""
    accuracy = float(np.average(is_right, weights=weights))
    shares = weights / weights.sum()
    return {
        "examples": len(is_right),
        METRIC: accuracy,
        "chance": float(np.average(chances, weights=weights)),
        "standard_error": math.sqrt(accuracy * (1 - accuracy) * (shares @ shares)),
    }


def _score_last_words(
    candidates: list[list[Candidate]], results: list[list[Likelihood]], vocab_size: int
) -> ScoresJSON:
    """Return LAMBADA's scores: how often the last word is the greedy one, and its perplexity."""
    losses = -np.array([word.log_probability for (word,) in results])
    is_right = np.array([word.is_greedy for (word,) in results])
    chances = np.array([vocab_size ** (word.start - len(word.ids)) for (word,) in candidates])
    perplexity = float(np.exp(losses.mean()))
    return _summarise(is_right, chances, np.ones(len(is_right))) | {
        "perplexity": perplexity,
        "perplexity_standard_error": perplexity * float(losses.std()) / math.sqrt(len(losses)),
    }


def _score_choices(questions: Sequence[Question], results: list[list[Likelihood]]) -> ScoresJSON:
    """Return the accuracy by each choice's log-probability, and by that for each character."""
    chances = _list_chances(questions)
    weights = np.ones(len(questions))
    is_right = _judge(questions, results)
    is_right_by_length = _measure_margins(questions, results, by_length=True) > 0
    normalised = _summarise(is_right_by_length, chances, weights)
    return _summarise(is_right, chances, weights) | {
        "accuracy_norm": normalised[METRIC],
        "accuracy_norm_standard_error": normalised["standard_error"],
    }


def _score_minimal_pairs(
    questions: Sequence[Question], results: list[list[Likelihood]]
) -> ScoresJSON:
    """Return BLiMP's accuracy, in all and by field of linguistics. Each file counts alike."""
    is_right = _judge(questions, results)
    chances = _list_chances(questions)
    sizes = Counter(question.file for question in questions)
    largest = max(sizes.values())
    weights = np.array([largest / sizes[question.file] for question in questions])
    by_field = {}
    for field in sorted({question.field for question in questions if question.field}):
        own = np.array([question.field == field for question in questions])
        by_field[field] = _summarise(is_right[own], chances[own], weights[own])
    return _summarise(is_right, chances, weights) | {"fields": by_field}


def _list_chances(questions: Sequence[Question]) -> np.ndarray:
    """Return how likely a guess is to be right, for each question."""
    return np.array([1 / len(question.choices) for question in questions])


def _judge(questions: Sequence[Question], results: list[list[Likelihood]]) -> np.ndarray:
    """Tell for each question whether its answer is the likeliest choice, and warn of ties."""
    margins = _measure_margins(questions, results, by_length=False)
    ties = np.flatnonzero(margins == 0)
    if len(ties):
        log.warning(
            f"In {len(ties):,} of {len(questions):,} examples the answer ties with another choice, "
            f"which counts as wrong. The first is at {questions[ties[0]].place}."
        )
    return margins > 0


def _measure_margins(
    questions: Sequence[Question], results: list[list[Likelihood]], by_length: bool
) -> np.ndarray:
    """Return by how much each right answer beats its best rival, perhaps for each character."""
    margins = []
    for question, own in zip(questions, results, strict=True):
        scores = [each.log_probability for each in own]
        if by_length:
            pairs = zip(scores, question.choices, strict=True)
            scores = [score / len(choice) for score, choice in pairs]
        right = scores.pop(question.answer)
        margins.append(right - max(scores))
    return np.array(margins)
