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
from shoestring.settings.architecture import Architecture
from shoestring.settings.keys import Flat, updated
from shoestring.settings.request import Request
from shoestring.settings.schema import Settings
from shoestring.tables.questions import hint_at_task
from shoestring.tokenizer.characters import decode_in_chunks, warn_of_unseen
from shoestring.tokenizer.special_tokens import Vocabulary, around_text, decoder_start
from shoestring.tokenizer.tokenizer import Tokenizer
from shoestring.utils.global_state import configure_process

# The tokens in a row, unless data.length asks for more.
_LONGEST_WINDOW = 2048
_EMBEDDER_WINDOW = 256

# The limits of scoring token by token.
_MOST_TOKENS = 100_000
_MASKED_WINDOW = 512  # shorter than a decoder's, since each token takes a row of its own
_MASKED_ROWS = 16  # in a batch
_FRAME = 2  # special tokens around such a row


class TokenLoss(TypedDict):
    """One token of a text, and the model's loss on it."""

    token: str
    id: int
    loss: float


def score_text(model: Model, tokenizer: Tokenizer, request: Request) -> Scores:
    """Score a model on the request's corpus, by the objective that it was pretrained with."""
    config = model.config
    hardware = Hardware.choose(request.settings)
    length = _choose_length(config, request)
    hint_at_task(request.settings)
    data = request.settings.data
    if config.is_embedder:
        data = keep_texts_apart(data)
    stream = tokenize_for_scoring(request.settings.corpus, tokenizer, data)
    warn_of_unseen(config, decode_in_chunks(stream.tokens, tokenizer), "the scored text")
    settings = _fit_settings(request, config, tokenizer, length)
    module = objective_spec(settings).module(
        model, settings, Vocabulary.of(tokenizer), np.ones(config.vocab_size)
    )
    batches = module.validation(stream, tokenizer)(settings.eval.max_examples)
    configure_process()
    return evaluate(module.to(hardware.device), batches, hardware)


def _choose_length(config: Architecture, request: Request) -> int:
    """Return the tokens in a scored row: data.length if it is given, or else a usual window."""
    if request.is_given("data.length"):
        length = request.settings.data.length
        if length > config.length:
            raise InputError(
                f"Setting data.length={length}: the model takes {config.length} at most."
            )
        return length
    if config.is_embedder:
        return min(config.length, _EMBEDDER_WINDOW)
    return min(config.length, _LONGEST_WINDOW)


def _fit_settings(
    request: Request, config: Architecture, tokenizer: Tokenizer, length: int
) -> Settings:
    """Return the request's settings with the objective and the batch that suit this model."""
    values: Flat = {
        "data.length": length,
        "model.design": config.design,
        "model.embedding_width": None,
        "objective.sentence_order": config.head.predicts_order,
    }
    if config.is_embedder:
        values["objective.name"] = "passage_contrast"
    if not request.is_given("objective.name"):
        values |= objective_for(config, tokenizer)
    settings = updated(request.settings, values)
    if request.is_given("eval.batch"):
        return settings
    return updated(settings, rows_per_pass(config, settings, ["eval.batch"]))


def corpus_losses(model: Model, tokenizer: Tokenizer, settings: Settings) -> list[TokenLoss]:
    """Return each token of a short corpus with the model's loss on it."""
    stream = tokenize_for_scoring(settings.corpus, tokenizer, settings.data)
    if stream.text_tokens() > _MOST_TOKENS:
        raise InputError(
            f"--per-token shows up to {_MOST_TOKENS:,} tokens, and this text has "
            f"{stream.text_tokens():,}. Name a shorter one."
        )
    vocab = Vocabulary.of(tokenizer)
    losses: list[TokenLoss] = []
    for document in stream.documents():
        losses += _score_each_token(model, vocab, document.tolist())
    return losses


@torch.no_grad()
def _score_each_token(model: Model, vocab: Vocabulary, document: list[int]) -> Iterator[TokenLoss]:
    """Yield the loss of each token of a document.

    A decoder predicts it from those before it. Any other model restores it, hidden on its own.
    """
    config = model.config
    ids = [vocab.end, *document]
    score = model.token_scorer()
    if config.causal:
        size = min(config.length, _LONGEST_WINDOW)
    else:
        size = min(config.length, _MASKED_WINDOW) - _FRAME
    for start in range(0, len(document), size):
        window = torch.tensor(ids[start : start + size + 1], device=model.device)
        text = window[1:]
        if config.causal:
            outputs = model.token_states(window[None, :-1])
        else:
            batches = torch.arange(len(text), device=model.device).split(_MASKED_ROWS)
            states = [_restore_hidden(model, text, places, vocab) for places in batches]
            outputs = TokenStates(torch.cat(states))
        losses, _ = score(outputs, text)
        for token, loss in zip(text.tolist(), losses.tolist(), strict=True):
            yield {"token": vocab.token_strings[token], "id": token, "loss": loss}


def _restore_hidden(model: Model, text: Tensor, places: Tensor, vocab: Vocabulary) -> Tensor:
    """Hide each of the places in a copy of the text, and return the state that predicts it."""
    before, after = around_text(vocab, model.config)
    framed = text.new_tensor([*before, *text.tolist(), *after])
    places = places + len(before)
    rows = torch.arange(len(places)).to(places)
    inputs = framed.repeat(len(places), 1)
    if not model.config.decoder_layers:
        inputs[rows, places] = vocab.mask
        return model.token_states(inputs, places=rows * len(framed) + places).states

    start = decoder_start(vocab, model.config)
    if len(vocab.sentinels):  # the decoder writes only the gap's token, after its sentinel
        sentinel = int(vocab.sentinels[0])
        inputs[rows, places] = sentinel
        written = text.new_tensor([start, sentinel])
        places = torch.ones_like(places)
    else:  # it writes the whole text
        inputs[rows, places] = vocab.mask
        written = F.pad(framed[:-1], (1, 0), value=start)
    decoder_inputs = written.repeat(len(places), 1)
    flat_places = rows * len(written) + places
    return model.token_states(inputs, None, None, decoder_inputs, flat_places).states
