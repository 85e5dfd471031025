"""Fitting corpus and budget to each other: how much text to read, and with what vocabulary."""

import logging
import math
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

from shoestring.data.corpus import Corpus, open_corpus
from shoestring.data.sampler import repetition_factor
from shoestring.data.token_store import TokenStore
from shoestring.errors import InputError
from shoestring.settings.request import Request
from shoestring.settings.schema import SMALLEST_VOCABULARY, Settings
from shoestring.tokenizer.tokenizer import Tokenizer
from shoestring.utils.units import counted

if TYPE_CHECKING:  # sizing imports torch, which takes seconds that `prepare` can often save
    from shoestring.planning.sizing import Resources

log = logging.getLogger(__name__)

# Until there is a tokenizer. The second is that of English with a vocabulary of the usual size.
_SIZING_BYTES_PER_TOKEN, _BYTES_PER_TOKEN = 4, 4.5
_LEAST_SPARE, _SPARE, _MOST_SPARE = 1.1, 1.2, 1.4  # times the text that a run needs
_TIMED_SPARE = 1.1  # on top of that, since a run may be faster than its probe
_SIZES_PER_DOUBLING, _CORRECTIONS = 8, 4
_ALWAYS_TOKENIZED, _ENDLESS = 2**24, 1e15  # bytes
_MUCH_OVERLAP = 0.1
Measure = Callable[[Request, "Resources"], "Resources"]


class Fitted(NamedTuple):
    request: Request
    resources: "Resources"
    store: TokenStore
    identity: str


def fit_corpus(
    request: Request,
    measure: Measure = lambda _, resources: resources,
    tokenizer: Tokenizer | None = None,
    runs: float = 1,
) -> Fitted:
    """Settle the vocabulary on a guess at the corpus's tokens, then count them.

    `measure` adds what is known of the hardware. There is text for that many `runs`.
    """
    return _fit(*_opened(request, tokenizer), measure, runs)


def tokenize_corpus(request: Request, measure: Measure) -> TokenStore:
    """As `fit_corpus` does, but without sizing a run where that would decide nothing."""
    request, corpus = _opened(request, None)
    if not {"data.vocab_size", "data.max_bytes"} <= request.fixed.keys():
        return _fit(request, corpus, measure).store
    corpus.read(request.settings.data.max_bytes)
    return _tokenized(request, corpus, request.settings.data.vocab_size)


def _opened(request: Request, tokenizer: Tokenizer | None) -> tuple[Request, Corpus]:
    """With the settings that the corpus alone decides."""
    corpus = open_corpus(request.settings, tokenizer)
    request = _with_settled_vocabulary(request, corpus).fixing({"data.weights": corpus.weights})
    if "data.max_bytes" not in request.fixed and (
        request.settings.required_budget().unit == "epochs"
        or corpus.likely_bytes() <= _ALWAYS_TOKENIZED
    ):
        request = request.fixing({"data.max_bytes": None})
    return request, corpus


def _fit(request: Request, corpus: Corpus, measure: Measure, runs: float = 1) -> Fitted:
    from shoestring.planning.sizing import Resources, size_run

    def sized(size: float, novelty: float = 0) -> tuple[Settings, Resources]:
        text = Resources(max(1, size / _SIZING_BYTES_PER_TOKEN), novelty=novelty)
        resources = measure(request, text)
        return size_run(request, resources), resources

    if "data.max_bytes" in request.fixed:
        identity, size = corpus.read(request.settings.data.max_bytes)
        is_open = "data.vocab_size" not in request.fixed
        settings, resources = sized(size, corpus.novelty() if is_open else 0)
    else:
        needed = runs * _tokens_needed(*sized(min(corpus.likely_bytes(), _ENDLESS)))
        limit = _with_spare(needed * _BYTES_PER_TOKEN)
        identity, size = corpus.read(limit)
        settings, resources = sized(size, corpus.novelty())
        for _ in range(_CORRECTIONS):
            supply = corpus.likely_tokens(settings.data.vocab_size)
            if not supply or _LEAST_SPARE <= supply / needed <= _MOST_SPARE:
                break
            if (better := _with_spare(limit * needed / supply)) == limit:
                break
            limit, identity = better, corpus.read(better)[0]
        request = request.fixing({"data.max_bytes": limit})
    vocab_size = settings.data.vocab_size
    store = _tokenized(request, corpus, vocab_size)
    tokens = max(1, len(store.train.tokens) - 1)
    resources = replace(
        resources, corpus_tokens=tokens, repetition_factor=repetition_factor(store, corpus.weights)
    )
    return Fitted(request.fixing({"data.vocab_size": vocab_size}), resources, store, identity)


def _tokenized(request: Request, corpus: Corpus, vocab_size: int) -> TokenStore:
    store = corpus.tokenize(vocab_size)
    if not store.train.text_tokens():
        raise InputError(
            "The tokenizer leaves nothing of the text. Change data.tokenizer or clean.normalise."
        )
    _report_overlap(request.settings, store)
    return store


def _report_overlap(settings: Settings, store: TokenStore) -> None:
    """Say how much of the held-out text is not scored, because the training text has it too."""
    overlap = store.manifest.get("valid_overlap", 0)
    if not overlap:
        return
    seen = f"{overlap:.1%} of the held-out text is also in the training text"
    cure = "--set clean.duplicates=true --set clean.repeats=75 would drop the copies"
    if settings.valid:
        cure = "Name other text with --valid"
    if "unscored_bytes" not in store.manifest:
        log.warning(f"{seen}, and is scored under data.rules=1. A new run would leave it out.")
    elif not store.valid.bytes:
        log.warning(f"{seen}, so the run gets no score. {cure}.")
    elif overlap > _MUCH_OVERLAP:
        log.warning(f"{seen}, and is not scored. {cure}.")
    else:
        size = counted(store.manifest["unscored_bytes"], "held-out byte")
        log.info(f"Not scoring {size} that the training text has too.")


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


def _tokens_needed(settings: Settings, resources: "Resources") -> float:
    """Of text, for the run to read none twice. A forecast leaves out the methods' part in that."""
    from shoestring.objectives.base import text_tokens
    from shoestring.planning.sizing import tokens_bought

    tokens = tokens_bought(settings, resources) * text_tokens(settings) / settings.data.length
    selection, unit = settings.selection, settings.required_budget().unit
    rows_per_kept = {"all": 1, "rho": selection.pool * 5 / 4}  # a fifth is for rho's proxy
    tokens *= rows_per_kept.get(selection.policy, 1 + max(1, selection.beta))
    if settings.depth.policy != "fixed" and unit in ("seconds", "flops"):
        tokens *= 2  # skipped blocks make tokens cheaper
    return tokens * (_TIMED_SPARE if unit == "seconds" else 1)


def _with_spare(size: float) -> int:
    """Rounded up, so that similar budgets share a cache entry."""
    doublings = math.ceil(math.log2(_SPARE * size) * _SIZES_PER_DOUBLING) / _SIZES_PER_DOUBLING
    return max(_ALWAYS_TOKENIZED, round(2 ** min(62, doublings)))
