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
    from shoestring.planning.cost import Resources

log = logging.getLogger(__name__)

_SIZING_BYTES_PER_TOKEN = 4  # until there is a tokenizer
_BYTES_PER_TOKEN = 4.5  # of English, with a vocabulary of the usual size
# The text to read, as multiples of what a run needs.
_LEAST_SPARE = 1.1
_SPARE = 1.2
_MOST_SPARE = 1.4
_TIMED_SPARE = 1.1  # on top of that, since a run may be faster than its probe
_SIZES_PER_DOUBLING = 8
_MOST_CORRECTIONS = 4
_ALWAYS_TOKENIZED = 2**24  # bytes
_ENDLESS = 1e15  # bytes
_MUCH_OVERLAP = 0.1
Measure = Callable[[Request, "Resources"], "Resources"]  # adds what is known of the hardware


class Fitted(NamedTuple):
    """A tokenized corpus, and the request with the vocabulary and the amount of text decided."""

    request: Request
    resources: "Resources"
    store: TokenStore
    identity: str


def fit_corpus(
    request: Request, measure: Measure, tokenizer: Tokenizer | None = None, runs: float = 1
) -> Fitted:
    """Choose a vocabulary on a guess at the corpus's tokens, and tokenize text for `runs` runs."""
    request, corpus = _open_corpus(request, tokenizer)
    return _size_and_tokenize(request, corpus, measure, runs)


def tokenize_corpus(request: Request, measure: Measure) -> TokenStore:
    """Tokenize as `fit_corpus` does, but without sizing a run where that would decide nothing."""
    request, corpus = _open_corpus(request, None)
    if request.is_open("data.vocab_size") or request.is_open("data.max_bytes"):
        return _size_and_tokenize(request, corpus, measure).store
    corpus.read(request.settings.data.max_bytes)
    return _tokenize_and_check(request, corpus, request.settings.data.vocab_size)


def _open_corpus(request: Request, tokenizer: Tokenizer | None) -> tuple[Request, Corpus]:
    """Open the corpus, and add to the request the settings that the corpus alone decides."""
    corpus = open_corpus(request.settings, tokenizer)
    request = _take_existing_vocabulary(request, corpus)
    if corpus.weights != request.settings.data.weights:
        request = request.override({"data.weights": corpus.weights}, "data")
    if request.is_open("data.max_bytes"):
        reads_all = request.settings.required_budget().unit == "epochs"
        if reads_all or corpus.likely_bytes() <= _ALWAYS_TOKENIZED:
            request = request.override({"data.max_bytes": None}, "data")
    return request, corpus


def _size_and_tokenize(
    request: Request, corpus: Corpus, measure: Measure, runs: float = 1
) -> Fitted:
    """Read as much text as the runs need, size a run for it, and tokenize with its vocabulary."""
    if request.is_open("data.max_bytes"):
        likely_bytes = min(corpus.likely_bytes(), _ENDLESS)
        settings, resources = _size_for_text(request, measure, likely_bytes, novelty=0)
        needed = runs * _count_needed_tokens(settings, resources)
        limit = _add_spare(needed * _BYTES_PER_TOKEN)
        identity, size = corpus.read(limit)
        settings, resources = _size_for_text(request, measure, size, _find_novelty(request, corpus))
        limit, identity = _correct_limit(corpus, limit, identity, needed, settings.data.vocab_size)
        request = request.override({"data.max_bytes": limit}, "sizing")
    else:
        identity, size = corpus.read(request.settings.data.max_bytes)
        settings, resources = _size_for_text(request, measure, size, _find_novelty(request, corpus))
    request = request.fill({"data.vocab_size": settings.data.vocab_size}, "sizing")
    store = _tokenize_and_check(request, corpus, settings.data.vocab_size)
    resources = replace(
        resources,
        corpus_tokens=max(1, len(store.train.tokens) - 1),
        repetition_factor=repetition_factor(store, corpus.weights),
    )
    return Fitted(request, resources, store, identity)


def _size_for_text(
    request: Request, measure: Measure, text_bytes: float, novelty: float
) -> tuple[Settings, "Resources"]:
    """Size a run for a text that is not tokenized yet."""
    from shoestring.planning.cost import Resources
    from shoestring.planning.sizing import size_run

    text = Resources(max(1, text_bytes / _SIZING_BYTES_PER_TOKEN), novelty=novelty)
    resources = measure(request, text)
    return size_run(request, resources), resources


def _find_novelty(request: Request, corpus: Corpus) -> float:
    """Count the chance of a new word if it will limit the vocabulary, and else return 0."""
    from shoestring.planning.short_text import is_own_decoder

    if request.is_open("data.vocab_size") and is_own_decoder(request.settings):
        return corpus.novelty()
    return 0


def _correct_limit(
    corpus: Corpus, limit: int, identity: str, needed: float, vocab_size: int
) -> tuple[int, str]:
    """Read more or less text until it likely holds the needed tokens, and a little to spare.

    Return the limit in bytes, and the identity of the text that was read under it.
    """
    for _ in range(_MOST_CORRECTIONS):
        supply = corpus.likely_tokens(vocab_size)
        if not supply or _LEAST_SPARE <= supply / needed <= _MOST_SPARE:
            break
        corrected = _add_spare(limit * needed / supply)
        if corrected == limit:
            break
        limit = corrected
        identity, _ = corpus.read(limit)
    return limit, identity


def _tokenize_and_check(request: Request, corpus: Corpus, vocab_size: int) -> TokenStore:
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


def _take_existing_vocabulary(request: Request, corpus: Corpus) -> Request:
    """Set data.vocab_size to that of a tokenizer which exists already. Refuse any other size."""
    if not corpus.vocab_sizes:
        return request
    allowed = [max(size, SMALLEST_VOCABULARY) for size in corpus.vocab_sizes]
    request = request.suggest({"data.vocab_size": allowed[0]}, "data")
    vocab_size = request.settings.data.vocab_size
    if vocab_size not in allowed:
        raise InputError(
            f"Setting data.vocab_size={vocab_size}: the tokenizer is made already, with "
            f"{corpus.vocab_sizes[-1]} entries. Drop the setting, or make a new one from the text."
        )
    return request


def _count_needed_tokens(settings: Settings, resources: "Resources") -> float:
    """Return the tokens of text with which the run reads none twice, whatever its methods do."""
    from shoestring.objectives.base import text_tokens
    from shoestring.planning.cost import tokens_bought

    tokens = tokens_bought(settings, resources) * text_tokens(settings) / settings.data.length
    selection = settings.selection
    unit = settings.required_budget().unit
    if selection.policy == "rho":
        tokens *= selection.pool * 5 / 4  # a fifth is for its proxy
    elif selection.policy != "all":
        tokens *= 1 + max(1, selection.beta)
    if settings.depth.policy != "fixed" and unit in ("seconds", "flops"):
        tokens *= 2  # skipped blocks make tokens cheaper
    if unit == "seconds":
        tokens *= _TIMED_SPARE
    return tokens


def _add_spare(size: float) -> int:
    """Return that many bytes and some more, rounded up so that like budgets share a cache entry."""
    doublings = math.ceil(math.log2(_SPARE * size) * _SIZES_PER_DOUBLING) / _SIZES_PER_DOUBLING
    return max(_ALWAYS_TOKENIZED, round(2 ** min(62, doublings)))
