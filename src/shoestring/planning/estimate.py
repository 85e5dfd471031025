"""A plan for text that is not here, or for cards that are not."""

import logging
import math
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from shoestring.budget.plans import sample_plans
from shoestring.data.corpus import open_corpus
from shoestring.data.token_store import TokenStore, is_token_store
from shoestring.devices import CUDA
from shoestring.distributed.device import Hardware
from shoestring.errors import InputError
from shoestring.objectives.base import objective_spec, with_heads_of
from shoestring.planning.cards import Card, share_of_peak
from shoestring.planning.cost import SAMPLED_PLANS, Resources, mean_flops_per_token, tokens_bought
from shoestring.planning.forecast import Plan, forecast_run
from shoestring.planning.memory import (
    count_block_weights,
    describe_shortage,
    estimate_device_memory,
)
from shoestring.planning.notices import (
    AMPLE_TOKENS,
    BYTES_PER_TOKEN,
    warn_of_memory,
    warn_of_repetition,
)
from shoestring.planning.pretrain import measured, repays_compiling
from shoestring.planning.published import adapt_for_training
from shoestring.planning.reference_time import resolve_for_prices
from shoestring.planning.short_text import guess_novelty
from shoestring.planning.sizing import fit_micro_batch, size_request
from shoestring.planning.start import resolve_for_new_model, resolve_for_trained_model
from shoestring.settings.architecture import Architecture
from shoestring.settings.request import Request
from shoestring.settings.schema import SMALLEST_VOCABULARY, TOKENIZER_KINDS, Settings
from shoestring.store.find_model import name_tokenizer
from shoestring.store.load_model import outline
from shoestring.tokenizer.load import open_tokenizer
from shoestring.tokenizer.tokenizer import Tokenizer
from shoestring.utils.units import format_count

log = logging.getLogger(__name__)

# These are assumed, not measured.
_SHORTEST_UPDATE = 0.01  # seconds, since the host has to launch each kernel
_MOST_TOKENS = 5e6  # that the host can feed to one card in a second
_CARDS_PER_MACHINE = 8
_NETWORK = 25  # GB/s between machines
_SHARE_OF_LINK = 0.5
_SPEED_WITH_RECOMPUTE = 0.75  # three passes' work takes four
_SIZING_ROUNDS = 4


class _Text(NamedTuple):
    """The size of a corpus, and for the plan's assumptions how that is known."""

    tokens: float
    assumption: str


@dataclass(frozen=True)
class _Cluster:
    """Several cards of one kind, and a model of their speed."""

    count: int
    card: Card
    precision: str

    def __str__(self) -> str:
        if self.count == 1:
            return f"{self.card.name}, {self.precision}"
        return f"{self.count} × {self.card.name}, {self.precision}"

    def should_compile(self, settings: Settings, flops: float) -> bool:
        """Tell whether a run of that many FLOPs would be compiled."""
        if settings.compile != "auto":
            return settings.compile == "true"
        return repays_compiling(settings, flops / CUDA.typical_flops / self.count)

    def estimate_share_of_peak(self, settings: Settings) -> float:
        """Return the share of the cards' peak that the forward and backward passes reach."""
        share = share_of_peak(settings.model.width)
        if settings.parallel.recompute:
            share *= _SPEED_WITH_RECOMPUTE
        if settings.compile != "true":
            share /= CUDA.compile_gain
        return share

    @property
    def bandwidth(self) -> float:
        """Return the bytes per second that one card exchanges with the next."""
        link = self.card.link
        if self.count > _CARDS_PER_MACHINE:
            link = min(link, _NETWORK)
        return 1e9 * _SHARE_OF_LINK * link

    def estimate_exchange_seconds(self, settings: Settings) -> float:
        """Return an update's time in exchanges: gradients go round twice, and new weights once."""
        config = settings.architecture()
        tables = 1 if config.tied else 2
        table_rows = config.vocab_size * tables + config.pair_rows
        weights = count_block_weights(config) + table_rows * config.table_width
        gradient_bytes = 4 if settings.parallel.compress == "none" else 2
        return (2 * gradient_bytes + 4) * weights * (1 - 1 / self.count) / self.bandwidth

    def estimate_speed(self, settings: Settings) -> float:
        """Return the FLOPs per second of all the cards, over a whole run."""
        per_token = mean_flops_per_token(settings)
        length = settings.data.length
        card_speed = self.card.peak(self.precision) * self.estimate_share_of_peak(settings)
        tokens_per_second = min(card_speed / per_token, _MOST_TOKENS)
        exchange = self.estimate_exchange_seconds(settings)

        def time_update(rows: int) -> float:
            computing = math.ceil(rows / self.count) * length / tokens_per_second
            return max(_SHORTEST_UPDATE, computing) + exchange

        batches = [plan.rows for plan in sample_plans(settings, SAMPLED_PLANS)]
        return per_token * length * fmean(batches) / fmean(time_update(rows) for rows in batches)


def estimate_for_cards(
    request: Request, count: int, card: Card, corpus_tokens: float | None
) -> Plan:
    """Plan for cards that are not here. Nothing is timed or tokenized."""
    if request.settings.device != "auto":
        log.warning(f"Setting device={request.settings.device} has no effect with --hardware.")
    request, source, text = _resolve_for_inputs(request, corpus_tokens)
    precision = request.settings.precision
    cluster = _Cluster(count, card, card.precision if precision == "auto" else precision)
    sized, resources = _size_for_cluster(request, cluster, text.tokens)
    config = _choose_architecture(sized.settings, source)
    plan = forecast_run(fit_micro_batch(sized, resources, config), config, resources, str(cluster))
    busy_speed = count * card.estimate_busy_speed(cluster.precision)
    warn_of_repetition(request, plan.settings, resources, plan.epochs, busy_speed)
    warn_of_memory(request, plan.settings, config, resources)
    seconds = plan.flops / resources.flops_per_second
    return replace(
        plan,
        memory_bytes=round(estimate_device_memory(plan.settings, config, cluster.precision, count)),
        seconds=round(seconds, 3),
        assumptions=(*_list_assumptions(cluster, plan, seconds), text.assumption),
    )


def estimate_here(request: Request, hardware: Hardware, corpus_tokens: float) -> Plan:
    """Plan for this machine, which is timed, and for a text of that size, which is not read."""
    if request.settings.prices:
        request = resolve_for_prices(request)
    request, source, _ = _resolve_for_inputs(request, corpus_tokens)
    resources = Resources(corpus_tokens, novelty=guess_novelty(corpus_tokens))
    resources = measured(hardware, request, resources)
    sized = size_request(request, resources)
    config = _choose_architecture(sized.settings, source)
    sized = fit_micro_batch(sized, resources, config)
    if shortage := describe_shortage(sized.settings, config, hardware):
        log.warning(shortage)
    plan = forecast_run(sized, config, resources, str(hardware))
    warn_of_repetition(request, plan.settings, resources, plan.epochs, speed=0)
    return plan


def _choose_architecture(settings: Settings, source: Architecture | None) -> Architecture:
    return with_heads_of(objective_spec(settings), source or settings.architecture())


def _resolve_for_inputs(
    request: Request, corpus_tokens: float | None
) -> tuple[Request, Architecture | None, _Text]:
    """Add what the model and the tokenizer decide, without loading weights or reading text.

    Return the request, the architecture of any model that it continues, and the text's size.
    """
    source = None
    tokenizer = None
    if name := request.settings.from_model:
        source = adapt_for_training(outline(name, request.settings), request.settings)
        tokenizer = open_tokenizer(name_tokenizer(name))
        request = resolve_for_trained_model(request, source, tokenizer)
    else:
        request = resolve_for_new_model(request)
    store = _open_prepared_corpus(request.settings)
    if store:
        tokenizer = store.tokenizer
    elif tokenizer is None and request.settings.data.tokenizer not in TOKENIZER_KINDS:
        tokenizer = open_tokenizer(request.settings.data.tokenizer)
    if tokenizer:
        vocab_size = max(tokenizer.size, SMALLEST_VOCABULARY)
        request = request.override({"data.vocab_size": vocab_size}, "data")
    return request, source, _find_text_size(request.settings, corpus_tokens, store, tokenizer)


def _open_prepared_corpus(settings: Settings) -> TokenStore | None:
    if len(settings.corpus) != 1:
        return None
    folder = Path(settings.corpus[0]).expanduser()
    return TokenStore(folder) if is_token_store(folder) else None


def _find_text_size(
    settings: Settings, tokens: float | None, store: TokenStore | None, tokenizer: Tokenizer | None
) -> _Text:
    """Return the tokens that were given, or those of a prepared corpus, or a guess."""
    if tokens:
        assumption = f"{format_count(tokens)} tokens of text, as given"
        if settings.corpus:
            assumption += ", in place of the corpus's own"
        return _Text(tokens, assumption)
    if store:
        return _Text(len(store.train.tokens), "the prepared corpus's tokens")
    if not settings.corpus and settings.required_budget().unit != "epochs":
        return _Text(AMPLE_TOKENS, "text enough to read none twice")
    text_bytes = open_corpus(settings, tokenizer).likely_bytes() if settings.corpus else math.inf
    if not 0 < text_bytes < math.inf:
        raise InputError("The size of the text is unknown. Give it, as in --corpus-tokens 100B.")
    return _Text(
        max(1, text_bytes / BYTES_PER_TOKEN),
        f"{BYTES_PER_TOKEN} bytes to a token, and a size of text guessed from the files' sizes",
    )


def _size_for_cluster(
    request: Request, cluster: _Cluster, corpus_tokens: float
) -> tuple[Request, Resources]:
    """Size the run and estimate its speed, each from the other in turn."""
    resources = Resources(
        corpus_tokens,
        accelerators=cluster.count,
        flops_per_second=cluster.count * cluster.card.peak(cluster.precision) / 2,
        device_bytes=1e9 * cluster.card.gigabytes,
        precision=cluster.precision,
        novelty=guess_novelty(corpus_tokens),
    )
    size_follows_speed = request.settings.required_budget().unit == "seconds"
    rounds = _SIZING_ROUNDS if size_follows_speed else 1
    for _ in range(rounds):
        sized = size_request(request, resources)
        settings = sized.settings
        flops = tokens_bought(settings, resources) * mean_flops_per_token(settings)
        in_use = {
            "precision": cluster.precision,
            "parallel.processes": settings.parallel.processes or cluster.count,
            "compile": cluster.should_compile(settings, flops),
        }
        sized = sized.override(in_use, "hardware")
        resources = replace(resources, flops_per_second=cluster.estimate_speed(sized.settings))
    return sized, resources


def _list_assumptions(cluster: _Cluster, plan: Plan, seconds: float) -> list[str]:
    card = cluster.card
    settings = plan.settings
    compiled = "compiled" if settings.compile == "true" else "not compiled"
    exchanges = "no exchanges"
    if cluster.count > 1:
        share = plan.steps * cluster.estimate_exchange_seconds(settings) / seconds
        exchanges = f"{share:.0%} of the time in exchanges, at {cluster.bandwidth / 1e9:g} GB/s"
    return [
        f"a dense peak of {card.peak(cluster.precision) / 1e12:g} TFLOPs per second in "
        f"{cluster.precision}, and {card.gigabytes:g} GB free, on each card",
        f"{cluster.estimate_share_of_peak(settings):.0%} of that peak at width "
        f"{settings.model.width}, {compiled}",
        f"at least {_SHORTEST_UPDATE * 1000:g} ms for an update, and at most "
        f"{format_count(_MOST_TOKENS)} tokens per second for a card",
        exchanges,
        "no time for tokenizing, compiling, scoring or saving",
    ]
