"""Scoring a language model on text: as a whole, or token by token."""

from collections.abc import Iterator
from typing import TypedDict

import numpy as np
import torch
from torch import Tensor

from shoestring.data.corpus import tokenize_for_scoring
from shoestring.distributed.device import Hardware
from shoestring.engine.evaluate import evaluate
from shoestring.errors import InputError
from shoestring.events import Scores
from shoestring.inference.zero_shot_data import hint_at_task
from shoestring.models.loss import token_scores
from shoestring.models.transformer import Transformer
from shoestring.objectives.base import objective_spec
from shoestring.settings.keys import Flat, updated
from shoestring.settings.request import Request
from shoestring.settings.schema import Settings
from shoestring.tokenizer.special_tokens import Vocabulary
from shoestring.tokenizer.tokenizer import Tokenizer
from shoestring.utils.global_state import configure_process

_LONGEST_WINDOW, _EMBEDDER_WINDOW = 2048, 256  # unless data.length asks for more

_MOST_TOKENS, _LONGEST, _ROWS = 100_000, 512, 16


class TokenLoss(TypedDict):
    token: str
    id: int
    loss: float


def score_text(model: Transformer, tokenizer: Tokenizer, request: Request) -> Scores:
    settings, config, hardware = request.settings, model.config, Hardware.choose(request.settings)
    length = request.given.get(
        "data.length",
        min(config.length, _EMBEDDER_WINDOW if config.is_embedder else _LONGEST_WINDOW),
    )
    if length > config.length:
        raise InputError(f"Setting data.length={length}: the model takes {config.length} at most.")
    hint_at_task(settings)
    stream = tokenize_for_scoring(settings.corpus, tokenizer, settings.data)
    heads: Flat = {"objective.sentence_order": config.order_head, "model.embedding_width": None}
    heads |= {"objective.name": "passage_contrast"} if config.is_embedder else {}
    settings = updated(settings, {"data.length": length, "model.design": config.design} | heads)
    module = objective_spec(settings).module(
        model, settings, Vocabulary.of(tokenizer), np.ones(config.vocab_size)
    )
    batches = module.validation(stream, tokenizer)(settings.eval.max_examples)
    configure_process()
    return evaluate(module.to(hardware.device), batches, hardware)


def corpus_losses(model: Transformer, tokenizer: Tokenizer, settings: Settings) -> list[TokenLoss]:
    stream = tokenize_for_scoring(settings.corpus, tokenizer, settings.data)
    if stream.text_tokens() > _MOST_TOKENS:
        raise InputError(
            f"--per-token shows up to {_MOST_TOKENS:,} tokens, and this text has "
            f"{stream.text_tokens():,}. Name a shorter one."
        )
    vocab = Vocabulary.of(tokenizer)
    return [each for ids in stream.documents() for each in _losses(model, vocab, ids.tolist())]


@torch.no_grad()
def _losses(model: Transformer, vocab: Vocabulary, document: list[int]) -> Iterator[TokenLoss]:
    """A decoder predicts each from those before it. The others restore each, hidden on its own."""
    ids = [vocab.end, *document]
    is_decoder, length = model.config.causal, model.config.length
    size = min(length, 4 * _LONGEST) if is_decoder else min(length, _LONGEST) - 2
    for start in range(0, len(ids) - 1, size):
        window = torch.tensor(ids[start : start + size + 1], device=model.device)
        if is_decoder:
            hidden = model.hidden(window[None, :-1])[0]
        else:
            places = torch.arange(len(window) - 1).split(_ROWS)
            hidden = torch.cat([_at_gaps(model, window[1:], some, vocab) for some in places])
        copies = model.pointer_weights(hidden[None], window[None, :-1])
        losses, _ = token_scores(
            model.head_input(hidden), model.head_weight, window[1:], model.head_bias, copies
        )
        for token, loss in zip(window[1:].tolist(), losses.tolist(), strict=True):
            yield {"token": vocab.token_strings[token], "id": token, "loss": loss}


def _at_gaps(model: Transformer, text: Tensor, places: Tensor, vocab: Vocabulary) -> Tensor:
    def rows(before: list[int], gap: int, last: int) -> Tensor:
        framed = text.new_tensor([*before, *text.tolist(), last]).repeat(len(places), 1)
        framed[range(len(places)), places + len(before)] = gap
        return framed

    if model.decoder is None:
        hidden = model.hidden(rows([vocab.start], vocab.mask, vocab.separator))
        return hidden[range(len(places)), places + 1]
    if not len(vocab.sentinels):
        raise InputError("The model's tokenizer has no <extra_id_0>, so it cannot mark a gap.")
    gap = int(vocab.sentinels[0])
    opening = text.new_tensor([vocab.pad, gap]).repeat(len(places), 1)
    return model.decoded(opening, model.hidden(rows([], gap, vocab.end)))[:, 1]
