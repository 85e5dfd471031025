"""A plan for text that is not here, or for cards that are not."""

import logging
import math
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean

from shoestring.budget.flops import block_weights
from shoestring.budget.plans import sample_plans
from shoestring.data.corpus import open_corpus
from shoestring.data.token_store import TokenStore, is_token_store
from shoestring.devices import CUDA
from shoestring.distributed.device import Hardware
from shoestring.errors import InputError
from shoestring.objectives.base import objective_spec, with_heads_of
from shoestring.planning.cards import Card, share_of_peak
from shoestring.planning.memory import memory_shortage
from shoestring.planning.notices import (
    AMPLE_TOKENS,
    BYTES_PER_TOKEN,
    warn_of_memory,
    warn_of_repetition,
)
from shoestring.planning.pretrain import (
    Plan,
    fitted_to,
    forecast,
    fresh,
    measured,
    repays_compiling,
)
from shoestring.planning.published import as_trained
from shoestring.planning.reference_time import for_prices
from shoestring.planning.short_text import novelty_of_prose
from shoestring.planning.sizing import (
    Resources,
    device_memory,
    mean_flops_per_token,
    size_run,
    tokens_bought,
    with_micro_batch,
)
from shoestring.settings.architecture import Architecture
from shoestring.settings.keys import updated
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
_CARDS_PER_MACHINE, _NETWORK = 8, 25  # GB/s between machines
_SHARE_OF_LINK = 0.5


@dataclass(frozen=True)
class _Cluster:
    count: int
    card: Card
    precision: str

    def __str__(self) -> str:
        return f"{f'{self.count} × ' * (self.count > 1)}{self.card.name}, {self.precision}"

    def compiles(self, settings: Settings, flops: float) -> bool:
        if settings.compile != "auto":
            return settings.compile == "true"
        return repays_compiling(settings, flops / CUDA.typical_flops / self.count)

    def share(self, settings: Settings) -> float:
        """Of the peak, in the forward and backward passes."""
        share = share_of_peak(settings.model.width) * (0.75 if settings.parallel.recompute else 1)
        return share / (1 if settings.compile == "true" else CUDA.compile_gain)

    @property
    def bandwidth(self) -> float:
        """Bytes per second."""
        link = self.card.link if self.count <= _CARDS_PER_MACHINE else min(self.card.link, _NETWORK)
        return 1e9 * _SHARE_OF_LINK * link

    def exchange_seconds(self, settings: Settings) -> float:
        """Of an update: gradients go round the ring twice, and the new weights once."""
        config = settings.architecture()
        blocks = 1 if config.shared_blocks else config.layers + config.decoder_layers
        tables = config.vocab_size * (1 if config.tied else 2) + config.pair_rows
        weights = blocks * block_weights(config) + tables * config.table_width
        each = 2 * (4 if settings.parallel.compress == "none" else 2) + 4
        return each * weights * (1 - 1 / self.count) / self.bandwidth

    def flops_per_second(self, settings: Settings) -> float:
        """Over a whole run, by all the cards."""
        per_token, length = mean_flops_per_token(settings), settings.data.length
        rate = min(self.card.peak(self.precision) * self.share(settings) / per_token, _MOST_TOKENS)
        exchange = self.exchange_seconds(settings)

        def seconds(rows: int) -> float:
            return max(_SHORTEST_UPDATE, math.ceil(rows / self.count) * length / rate) + exchange

        rows = [plan.rows for plan in sample_plans(settings, 20)]
        return per_token * length * fmean(rows) / fmean(map(seconds, rows))


def estimate(request: Request, count: int, card: Card, corpus_tokens: float | None) -> Plan:
    """Nothing is timed or tokenized."""
    if request.settings.device != "auto":
        log.warning(f"Setting device={request.settings.device} has no effect with --hardware.")
    request, source, tokenizer = _with_model(request)
    request, corpus_tokens, about_text = _text(request, corpus_tokens, tokenizer)
    asked = request.settings.precision
    cluster = _Cluster(count, card, card.precision if asked == "auto" else asked)
    settings, resources = _sized(request, cluster, corpus_tokens)
    config = with_heads_of(objective_spec(settings), source or settings.architecture())
    settings = with_micro_batch(settings, request, resources, config)
    plan = forecast(settings, config, resources, str(cluster))
    busy = count * card.peak(cluster.precision) * share_of_peak(768)
    warn_of_repetition(request, settings, resources, plan.epochs, busy)
    warn_of_memory(request, settings, config, resources)
    seconds = plan.flops / resources.flops_per_second
    return replace(
        plan,
        memory_bytes=round(device_memory(settings, resources, config)),
        seconds=round(seconds, 3),
        assumptions=(*_assumptions(cluster, plan, seconds), about_text),
    )


def estimate_here(request: Request, hardware: Hardware, corpus_tokens: float) -> Plan:
    """Plan for this machine, which is timed, and for a text of that size, which is not read."""
    if request.settings.prices:
        request = for_prices(request)
    request, source, tokenizer = _with_model(request)
    request, corpus_tokens, _ = _text(request, corpus_tokens, tokenizer)
    text = Resources(corpus_tokens, novelty=novelty_of_prose(corpus_tokens))
    resources = measured(hardware, request, text)
    settings = size_run(request, resources)
    config = with_heads_of(objective_spec(settings), source or settings.architecture())
    settings = with_micro_batch(settings, request, resources, config)
    if shortage := memory_shortage(settings, config, hardware):
        log.warning(shortage)
    plan = forecast(settings, config, resources, str(hardware))
    warn_of_repetition(request, settings, resources, plan.epochs, speed=0)
    return plan


def _with_model(request: Request) -> tuple[Request, Architecture | None, Tokenizer | None]:
    """Fit the request to the model that it starts from, if any, without loading the weights."""
    name = request.settings.from_model
    if not name:
        return fresh(request), None, None
    source = as_trained(outline(name, request.settings), request.settings)
    tokenizer = open_tokenizer(name_tokenizer(name))
    return fitted_to(request, source, tokenizer), source, tokenizer


def _sized(request: Request, cluster: _Cluster, corpus_tokens: float) -> tuple[Settings, Resources]:
    """Speed depends on size and size on speed, so each is worked out from the other in turn."""
    resources = Resources(
        corpus_tokens,
        accelerators=cluster.count,
        flops_per_second=cluster.count * cluster.card.peak(cluster.precision) / 2,
        device_bytes=1e9 * cluster.card.gigabytes,
        precision=cluster.precision,
        novelty=novelty_of_prose(corpus_tokens),
    )
    for _ in range(4 if request.settings.required_budget().unit == "seconds" else 1):
        settings = size_run(request, resources)
        flops = tokens_bought(settings, resources) * mean_flops_per_token(settings)
        resolved = {
            "precision": cluster.precision,
            "parallel.processes": settings.parallel.processes or cluster.count,
            "compile": cluster.compiles(settings, flops),
        }
        settings = updated(settings, resolved)
        resources = replace(resources, flops_per_second=cluster.flops_per_second(settings))
    return settings, resources


def _text(
    request: Request, tokens: float | None, tokenizer: Tokenizer | None
) -> tuple[Request, float, str]:
    """With the vocabulary, if that is settled; the corpus's tokens; and how they are known."""
    names, kind = request.settings.corpus, request.settings.data.tokenizer
    store = None
    if len(names) == 1 and is_token_store(folder := Path(names[0]).expanduser()):
        store = TokenStore(folder)
        tokenizer = store.tokenizer
    if tokenizer is None and kind not in TOKENIZER_KINDS:
        tokenizer = open_tokenizer(kind)
    if tokenizer:
        request = request.fixing({"data.vocab_size": max(tokenizer.size, SMALLEST_VOCABULARY)})
    if tokens:
        unread = ", in place of the corpus's own" if names else ""
        return request, tokens, f"{format_count(tokens)} tokens of text, as given{unread}"
    if store:
        return request, len(store.train.tokens), "the prepared corpus's tokens"
    if not names and request.settings.required_budget().unit != "epochs":
        return request, AMPLE_TOKENS, "text enough to read none twice"
    text_bytes = open_corpus(request.settings, tokenizer).likely_bytes() if names else math.inf
    if not 0 < text_bytes < math.inf:
        raise InputError("The size of the text is unknown. Give it, as in --corpus-tokens 100B.")
    about = f"{BYTES_PER_TOKEN} bytes to a token, and a size of text guessed from the files' sizes"
    return request, max(1, text_bytes / BYTES_PER_TOKEN), about


def _assumptions(cluster: _Cluster, plan: Plan, seconds: float) -> list[str]:
    card, settings = cluster.card, plan.settings
    exchanging = plan.steps * cluster.exchange_seconds(settings) / seconds
    return [
        f"a dense peak of {card.peak(cluster.precision) / 1e12:g} TFLOPs per second in "
        f"{cluster.precision}, and {card.gigabytes:g} GB free, on each card",
        f"{cluster.share(settings):.0%} of that peak at width {settings.model.width}, "
        f"{'compiled' if settings.compile == 'true' else 'not compiled'}",
        f"at least {_SHORTEST_UPDATE * 1000:g} ms for an update, and at most "
        f"{format_count(_MOST_TOKENS)} tokens per second for a card",
        f"{exchanging:.0%} of the time in exchanges, at {cluster.bandwidth / 1e9:g} GB/s"
        if cluster.count > 1
        else "no exchanges",
        "no time for tokenizing, compiling, scoring or saving",
    ]
