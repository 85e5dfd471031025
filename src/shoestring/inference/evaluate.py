"""Scoring a language model on text: as a whole, or token by token."""

from collections.abc import Iterator
from typing import TypedDict

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from shoestring.data.corpus import tokenize_for_scoring
from shoestring.distributed.device import Hardware
from shoestring.engine.evaluate import evaluate
from shoestring.errors import InputError
from shoestring.events import Scores
from shoestring.models.base import Model, TokenStates
from shoestring.objectives.base import objective_spec
from shoestring.planning.published import objective_for, rows_per_pass
from shoestring.readers.separators import keep_texts_apart
from shoestring.settings.keys import Flat, updated
from shoestring.settings.request import Request
from shoestring.settings.schema import Settings
from shoestring.tables.questions import hint_at_task
from shoestring.tokenizer.characters import decoded, warn_of_unseen
from shoestring.tokenizer.special_tokens import Vocabulary, around_text, decoder_start
from shoestring.tokenizer.tokenizer import Tokenizer
from shoestring.utils.global_state import configure_process

_LONGEST_WINDOW, _EMBEDDER_WINDOW = 2048, 256  # unless data.length asks for more

_MOST_TOKENS, _LONGEST, _ROWS = 100_000, 512, 16


class TokenLoss(TypedDict):
    token: str
    id: int
    loss: float


def score_text(model: Model, tokenizer: Tokenizer, request: Request) -> Scores:
    settings, config, hardware = request.settings, model.config, Hardware.choose(request.settings)
    length = request.given.get(
        "data.length",
        min(config.length, _EMBEDDER_WINDOW if config.is_embedder else _LONGEST_WINDOW),
    )
    if length > config.length:
        raise InputError(f"Setting data.length={length}: the model takes {config.length} at most.")
    hint_at_task(settings)
    data = settings.data
    if config.is_embedder:
        data = keep_texts_apart(data)
    stream = tokenize_for_scoring(settings.corpus, tokenizer, data)
    warn_of_unseen(config, decoded(stream.tokens, tokenizer), "the scored text")
    heads: Flat = {
        "objective.sentence_order": config.head.predicts_order,
        "model.embedding_width": None,
    }
    heads |= {"objective.name": "passage_contrast"} if config.is_embedder else {}
    heads |= {} if "objective.name" in request.given else objective_for(config, tokenizer)
    settings = updated(settings, {"data.length": length, "model.design": config.design} | heads)
    if "eval.batch" not in request.given:
        settings = updated(settings, rows_per_pass(config, settings, ["eval.batch"]))
    module = objective_spec(settings).module(
        model, settings, Vocabulary.of(tokenizer), np.ones(config.vocab_size)
    )
    batches = module.validation(stream, tokenizer)(settings.eval.max_examples)
    configure_process()
    return evaluate(module.to(hardware.device), batches, hardware)


def corpus_losses(model: Model, tokenizer: Tokenizer, settings: Settings) -> list[TokenLoss]:
    stream = tokenize_for_scoring(settings.corpus, tokenizer, settings.data)
    if stream.text_tokens() > _MOST_TOKENS:
        raise InputError(
            f"--per-token shows up to {_MOST_TOKENS:,} tokens, and this text has "
            f"{stream.text_tokens():,}. Name a shorter one."
        )
    vocab = Vocabulary.of(tokenizer)
    return [each for ids in stream.documents() for each in _losses(model, vocab, ids.tolist())]


@torch.no_grad()
def _losses(model: Model, vocab: Vocabulary, document: list[int]) -> Iterator[TokenLoss]:
    """A decoder predicts each from those before it. The others restore each, hidden on its own."""
    ids = [vocab.end, *document]
    is_decoder, length, score = model.config.causal, model.config.length, model.token_scorer()
    size = min(length, 4 * _LONGEST) if is_decoder else min(length, _LONGEST) - 2
    for start in range(0, len(ids) - 1, size):
        window = torch.tensor(ids[start : start + size + 1], device=model.device)
        if is_decoder:
            outputs = model.token_states(window[None, :-1])
        else:
            places = torch.arange(len(window) - 1, device=model.device).split(_ROWS)
            outputs = TokenStates(
                torch.cat([_at_gaps(model, window[1:], p, vocab) for p in places])
            )
        losses, _ = score(outputs, window[1:])
        for token, loss in zip(window[1:].tolist(), losses.tolist(), strict=True):
            yield {"token": vocab.token_strings[token], "id": token, "loss": loss}


def _at_gaps(model: Model, text: Tensor, places: Tensor, vocab: Vocabulary) -> Tensor:
    (before, after), rows = around_text(vocab, model.config), torch.arange(len(places)).to(places)
    framed, places = text.new_tensor([*before, *text.tolist(), *after]), places + len(before)
    inputs = framed.repeat(len(places), 1)
    if not model.config.decoder_layers:
        inputs[rows, places] = vocab.mask
        return model.token_states(inputs, places=rows * len(framed) + places).states
    start = decoder_start(vocab, model.config)
    if len(vocab.sentinels):
        inputs[rows, places] = gap = int(vocab.sentinels[0])
        opening, places = text.new_tensor([start, gap]), torch.ones_like(places)
    else:  # it writes the whole text
        inputs[rows, places], opening = vocab.mask, F.pad(framed[:-1], (1, 0), value=start)
    openings = opening.repeat(len(places), 1)
    return model.token_states(inputs, None, None, openings, rows * len(opening) + places).states
