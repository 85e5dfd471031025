"""Working out what a run will do: read the corpus, time the hardware, size, tokenize."""

import logging
import math
from dataclasses import replace
from functools import partial

import torch

from shoestring.data.sampler import require_rows, training_rows
from shoestring.data.token_store import TokenStore
from shoestring.distributed.device import Hardware
from shoestring.errors import InputError
from shoestring.kernels.build import available, start_building
from shoestring.objectives.base import objective_spec, text_tokens, with_heads_of
from shoestring.objectives.data_module import PretrainDataModule
from shoestring.planning.cards import card_of
from shoestring.planning.corpus import fit_corpus
from shoestring.planning.cost import Resources
from shoestring.planning.forecast import Plan, forecast_run
from shoestring.planning.memory import describe_shortage, estimate_run_memory
from shoestring.planning.notices import warn_of_memory, warn_of_repetition
from shoestring.planning.own_model import describe_own_model
from shoestring.planning.plan import Planned
from shoestring.planning.probe import flops_per_second
from shoestring.planning.published import adapt_for_training, open_starting_model, rows_per_pass
from shoestring.planning.reference_time import (
    add_reference_speed,
    read_complete_prices,
    resolve_for_prices,
)
from shoestring.planning.sizing import fit_micro_batch, size_request
from shoestring.planning.start import resolve_for_new_model, resolve_for_trained_model
from shoestring.settings.architecture import Architecture
from shoestring.settings.request import Request
from shoestring.settings.schema import MOST_PROXY_TOKENS, Settings
from shoestring.tokenizer.characters import characters_of
from shoestring.tokenizer.special_tokens import Vocabulary
from shoestring.tokenizer.tokenizer import Tokenizer

log = logging.getLogger(__name__)

_COMPILE_SECONDS = 90  # the shortest run that repays compiling
_MOST_PROBES = 4


def plan_pretraining(
    request: Request, hardware: Hardware, must_fit: bool = True, text_for: float = 1
) -> Planned[Plan]:
    """Resolve all the settings of a pretraining run, and tokenize its text.

    As much text is tokenized as `text_for` such runs would read. Without `must_fit`, a run that is
    too large for this machine gets only a warning.
    """
    if request.settings.task.folds > 1:
        raise InputError("Setting task.folds is for fine-tuning. Leave it out.")
    if not hardware.is_accelerator:
        start_building(hardware.dtype)
    if request.settings.prices:
        request = resolve_for_prices(request)
    request, source, tokenizer = _resolve_for_model(request, hardware)
    request, resources, store, identity = fit_corpus(
        request, partial(measured, hardware), tokenizer, text_for
    )
    sized = size_request(request, resources)
    _check_sized_run(sized.settings, store)
    config = _choose_architecture(sized.settings, store.tokenizer, source)
    config = config.with_characters(_list_trained_characters(store, source))
    if shortage := describe_shortage(sized.settings, config, hardware):
        if must_fit:
            raise InputError(shortage)
        log.warning(shortage)

    plan = forecast_run(sized, config, resources, str(hardware))
    if sized.settings.selection.policy == "rho":
        sized = _add_proxy_budget(sized, store, plan.tokens)
    sized = _resolve_for_hardware(sized, config, resources, hardware, plan.flops)
    settings = sized.settings
    corpus_tokens = len(store.train.tokens)
    plan = replace(plan, settings=settings, origins=sized.origins, corpus_tokens=corpus_tokens)
    if source:
        plan = replace(plan, memory_bytes=round(estimate_run_memory(settings, config, hardware)))
    speed = _estimate_busy_speed(hardware) if resources.accelerators else 0
    warn_of_repetition(request, settings, resources, plan.epochs, speed)
    warn_of_memory(request, settings, config, resources)
    return Planned(settings, config, PretrainDataModule(store), identity, plan)


def _resolve_for_model(
    request: Request, hardware: Hardware
) -> tuple[Request, Architecture | None, Tokenizer | None]:
    """Return the request, and the architecture and tokenizer of any model that it continues."""
    if not request.settings.from_model:
        return resolve_for_new_model(request), None, None
    model, tokenizer = open_starting_model(request, hardware)
    return resolve_for_trained_model(request, model.config, tokenizer), model.config, tokenizer


def _check_sized_run(settings: Settings, store: TokenStore) -> None:
    """Refuse a run that lacks text or prices, and warn of a depth policy without depth."""
    require_rows(store, text_tokens(settings))
    if settings.prices:
        read_complete_prices(settings)
    if settings.depth.policy in ("stack", "drop") and settings.model.layers == 1:
        log.warning("depth.policy has little to work with in one layer. Set model.layers.")


def _add_proxy_budget(sized: Request, store: TokenStore, run_tokens: int) -> Request:
    """Give the proxy model of RHO-loss half of the run's tokens, unless it has a budget."""
    settings = sized.settings
    training_rows(store, settings, text_tokens(settings), "proxy")  # refuses too little text
    if settings.selection.proxy_tokens:
        return sized
    tokens = min(math.ceil(run_tokens / 2), MOST_PROXY_TOKENS)
    return sized.override({"selection.proxy_tokens": tokens}, "sizing")


def _resolve_for_hardware(
    sized: Request, config: Architecture, resources: Resources, hardware: Hardware, flops: float
) -> Request:
    """Decide the device, the precision, whether to compile, and the rows of each pass."""
    in_use = {
        "device": hardware.setting,
        "precision": hardware.precision,
        "parallel.processes": sized.settings.parallel.processes or hardware.group.world_size,
        "compile": _should_compile(sized.settings, hardware, flops),
    }
    sized = fit_micro_batch(sized.override(in_use, "hardware"), resources, config)
    keys = ["eval.batch"]
    if not resources.accelerators:
        keys.append("batch.micro")
    return sized.suggest(rows_per_pass(config, sized.settings, keys), "model")


def measured(hardware: Hardware, request: Request, resources: Resources) -> Resources:
    """Return the resources with the hardware's memory and, under a budget of time, its speed."""
    if request.settings.prices:
        return add_reference_speed(request, resources)
    if hardware.is_accelerator:
        resources = replace(
            resources,
            accelerators=hardware.group.world_size,
            device_bytes=hardware.free_memory(),
            precision=hardware.precision,
        )
    if request.settings.required_budget().unit == "seconds":
        return _measure_speed(request, resources, hardware)
    return resources


def _measure_speed(request: Request, resources: Resources, hardware: Hardware) -> Resources:
    """Return the resources with the speed of the model that this very speed would buy.

    Speed depends on size and size on speed, so it times one size after another until one holds.
    It starts from a hopeful guess: a tiny model is mostly overhead, and would seem to be right.
    """
    units = resources.accelerators or 1.5 * min(4, torch.get_num_threads())
    hoped = replace(resources, flops_per_second=hardware.backend.typical_flops * units)
    sized = size_request(request, hoped)
    timed_sizes = set()
    for _ in range(_MOST_PROBES):
        settings = sized.settings
        size = (settings.model.width, settings.model.layers, settings.batch.size)
        if size in timed_sizes:
            break
        timed_sizes.add(size)
        eager = sized.override({"compile": False}, "hardware")  # as the probe always is
        speed = flops_per_second(fit_micro_batch(eager, resources).settings, hardware)
        if _should_compile(settings, hardware, speed * settings.required_budget().size):
            speed *= hardware.backend.compile_gain
        resources = replace(resources, flops_per_second=speed)
        sized = size_request(request, resources)
    return resources


def _should_compile(settings: Settings, hardware: Hardware, flops: float) -> bool:
    """Tell whether to compile a run of that many FLOPs on this hardware."""
    if settings.compile != "auto":
        return settings.compile == "true"
    has_kernels = not hardware.is_accelerator and available(hardware.dtype)
    if has_kernels or hardware.backend.compile_gain == 1:
        return False
    speed = hardware.backend.typical_flops * hardware.group.world_size
    return repays_compiling(settings, flops / speed)


def repays_compiling(settings: Settings, seconds: float) -> bool:
    """Tell whether a run is long enough to compile. `seconds` is a guess, for want of a time."""
    budget = settings.required_budget()
    ends_early = settings.max_steps is not None and seconds < _COMPILE_SECONDS
    if budget.unit == "seconds" and not ends_early:
        seconds = budget.size
    return seconds >= _COMPILE_SECONDS


def _estimate_busy_speed(hardware: Hardware) -> float:
    """Return the FLOPs per second of a model that keeps the accelerators busy."""
    card = card_of(hardware.backend.describe(hardware.device))
    if card is None:
        return hardware.backend.typical_flops * hardware.group.world_size
    return card.estimate_busy_speed(hardware.precision) * hardware.group.world_size


def _choose_architecture(
    settings: Settings, tokenizer: Tokenizer, source: Architecture | None
) -> Architecture:
    """Describe the model to train, with the objective's heads. `source` is that of --from."""
    vocab = Vocabulary.of(tokenizer)
    objective = objective_spec(settings)
    objective.require_tokens(settings, vocab)
    if source:
        config = adapt_for_training(source, settings)
        if settings.objective.sentence_order:
            config = config.replace_head(pooler=True, predicts_order=True)
    elif settings.model.config or settings.model.module:
        config = describe_own_model(settings, vocab)
    else:
        vocab_size = tokenizer.size
        if settings.model.size == "published":  # its table keeps the paper's size
            vocab_size = max(vocab_size, settings.data.vocab_size)
        config = settings.architecture(vocab_size)
        if config.first_position:  # RoBERTa counts positions from after its padding id
            config = replace(config, first_position=vocab.pad + 1)
    return with_heads_of(objective, config)


def _list_trained_characters(store: TokenStore, source: Architecture | None) -> str | None:
    """Return all the characters that the model will have been trained on, or None if unknown."""
    before = source.origin.characters if source else ""
    if before is None:
        return None
    own = characters_of(store.train.tokens, store.counts.sum(axis=0), store.tokenizer)
    if not own:
        return own
    return "".join(sorted({*before, *own}))
