"""Fitting corpus and budget to each other: how much text to read, and with what vocabulary."""

import logging
import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from shoestring.data.corpus import Corpus, open_corpus
from shoestring.data.sampler import repetition_factor
from shoestring.data.token_store import TokenStore
from shoestring.errors import InputError
from shoestring.planning.sizing import Resources, size_run, tokens_bought
from shoestring.settings.request import Request
from shoestring.settings.schema import SMALLEST_VOCABULARY
from shoestring.tokenizer.tokenizer import Tokenizer

log = logging.getLogger(__name__)

_BYTES_PER_TOKEN = 4  # until there is a tokenizer
_SPARE, _ALWAYS_TOKENIZED, _ENDLESS = 2.5, 2**24, 1e15  # a factor, then bytes
_SUSPECT_OVERLAP = 0.1
Measure = Callable[[Request, Resources], Resources]


class Fitted(NamedTuple):
    request: Request
    resources: Resources
    store: TokenStore
    identity: str


def fit_corpus(
    request: Request,
    measure: Measure = lambda _, resources: resources,
    tokenizer: Tokenizer | None = None,
) -> Fitted:
    """Settle the vocabulary on a guess at the corpus's tokens, then count them.

    `measure` adds what is known of the hardware.
    """
    corpus = open_corpus(request.settings, tokenizer)
    request = _with_settled_vocabulary(request, corpus).fixing({"data.weights": corpus.weights})
    if "data.max_bytes" not in request.fixed:
        request = request.fixing({"data.max_bytes": _bytes_needed(request, corpus, measure)})
    identity, size = corpus.read(request.settings.data.max_bytes)
    resources = measure(request, Resources(max(1, size / _BYTES_PER_TOKEN)))
    vocab_size = size_run(request, resources).data.vocab_size
    store = corpus.tokenize(vocab_size)
    if not store.train.text_tokens():
        raise InputError(
            "The tokenizer leaves nothing of the text. Change data.tokenizer or clean.normalise."
        )
    if (overlap := store.manifest.get("valid_overlap", 0)) > _SUSPECT_OVERLAP:
        cure = (
            "Choose other text for --valid"
            if request.settings.valid
            else "Try --set clean.duplicates=true --set clean.repeats=75"
        )
        log.warning(
            f"{overlap:.0%} of the validation text is also in training, which flatters the "
            f"score. {cure}."
        )
    tokens = max(1, len(store.train.tokens) - 1)
    resources = replace(
        resources, corpus_tokens=tokens, repetition_factor=repetition_factor(store, corpus.weights)
    )
    return Fitted(request.fixing({"data.vocab_size": vocab_size}), resources, store, identity)


def _with_settled_vocabulary(request: Request, corpus: Corpus) -> Request:
    if not corpus.vocab_sizes:
        return request
    allowed = [max(size, SMALLEST_VOCABULARY) for size in corpus.vocab_sizes]
    asked = request.given.get("data.vocab_size", allowed[0])
    if asked not in allowed:
        raise InputError(
            f"Setting data.vocab_size={asked}: the tokenizer is made already, with "
            f"{corpus.vocab_sizes[-1]} entries. Drop the setting, or make a new one from the text."
        )
    return request.fixing({"data.vocab_size": asked})


def _bytes_needed(request: Request, corpus: Corpus, measure: Measure) -> int | None:
    """A power of two, so that similar budgets share a cache entry. None stands for all."""
    size = min(corpus.likely_bytes(), _ENDLESS)
    if size <= _ALWAYS_TOKENIZED or request.settings.required_budget().unit == "epochs":
        return None
    resources = measure(request, Resources(size / _BYTES_PER_TOKEN))
    needed = _SPARE * _BYTES_PER_TOKEN * tokens_bought(size_run(request, resources), resources)
    return max(_ALWAYS_TOKENIZED, 2 ** min(62, math.ceil(math.log2(needed))))
