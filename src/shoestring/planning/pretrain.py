"""Working out what a run will do: read the corpus, time the hardware, size, tokenize."""

import logging
import math
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

import torch

from shoestring.budget.plans import count_updates
from shoestring.data.sampler import require_rows, training_rows
from shoestring.data.token_store import TokenStore
from shoestring.distributed.device import Hardware
from shoestring.errors import InputError
from shoestring.kernels.build import available, start_building
from shoestring.objectives.base import objective_spec, text_tokens, with_heads_of
from shoestring.objectives.data_module import PretrainDataModule
from shoestring.planning.cards import card_of, share_of_peak
from shoestring.planning.corpus import fit_corpus
from shoestring.planning.memory import memory_shortage, run_memory
from shoestring.planning.methods import cost_of_methods
from shoestring.planning.notices import (
    AMPLE_TOKENS,
    warn_of_memory,
    warn_of_repetition,
)
from shoestring.planning.own_model import (
    configured_by,
    for_a_module,
    own_architecture,
    read_configuration,
)
from shoestring.planning.plan import Planned
from shoestring.planning.probe import flops_per_second
from shoestring.planning.published import (
    as_trained,
    describe_start,
    kept_by,
    objective_for,
    open_start,
    require_plain,
    rows_per_pass,
)
from shoestring.planning.reference_time import at_reference_speed, checked_prices, for_prices
from shoestring.planning.short_text import USEFUL_EPOCHS
from shoestring.planning.sizing import (
    Resources,
    mean_flops_per_token,
    passes_per_update,
    size_run,
    tokens_bought,
    with_micro_batch,
)
from shoestring.settings.architecture import Architecture
from shoestring.settings.designs import DESIGNS, STOCK_DESIGNS
from shoestring.settings.keys import Flat, updated
from shoestring.settings.request import Request, read_recipe
from shoestring.settings.schema import MOST_PROXY_TOKENS, TOKENIZER_KINDS, Settings
from shoestring.settings.usage import recording
from shoestring.store.load_model import parameters_of, require_token_head
from shoestring.tokenizer.characters import characters_of
from shoestring.tokenizer.special_tokens import Vocabulary
from shoestring.tokenizer.tokenizer import Tokenizer
from shoestring.utils.units import counted, format_count, format_duration

log = logging.getLogger(__name__)

_COMPILE_SECONDS = 90
_LIMITS = {
    "time": "time: a larger budget would buy a better model",
    "text": "text: more of it would buy more than a larger budget",
}

# Steps in proportion to each weight suit a model of any origin. The short cuts would harm it.
_GENTLE = {
    "optimizer.name": "adamwscale",
    "optimizer.tables": "dense",
    "batch.short_until": 0,
    "softmax.sampled_until": 0,
    "objective.table_only": False,
    "objective.restart_every": None,
}


@dataclass(frozen=True)
class Plan:
    """The settings of a run, and a forecast of what it will get through."""

    settings: Settings
    hardware: str
    parameters: int
    vocab_size: int  # the setting is an upper limit
    corpus_tokens: int
    tokens: int
    steps: int
    epochs: float
    flops: float
    memory_bytes: int | None = None  # on each device: from a trained model, or in an estimate
    seconds: float | None = None  # only in an estimate for other hardware
    assumptions: tuple[str, ...] | None = None
    limit: Literal["time", "text"] = "time"  # more of which would help the most

    def as_json(self) -> dict[str, Any]:
        known = {name: value for name, value in vars(self).items() if value is not None}
        return known | {"settings": self.settings.model_dump(mode="json")}

    def __str__(self) -> str:
        settings, model, data = self.settings, self.settings.model, self.settings.data
        compiled = ", compiled" if settings.compile == "true" else ""
        name = model.module or model.config or settings.recipe
        is_unknown = ":" in settings.depth.policy + settings.selection.policy
        caveat = ", not allowing for your own policy" if is_unknown else ""
        text = f"{self.epochs:,.2f} epochs of {format_count(self.corpus_tokens)} tokens"
        if self.corpus_tokens == AMPLE_TOKENS:
            text = "a single pass"
        return (
            f"Budget    {settings.budget} on {self.hardware}{compiled}\n"
            f"Model     {name}, {format_count(self.parameters)} parameters: width "
            f"{model.width}, layers {model.layers}, vocabulary {self.vocab_size}, length "
            f"{data.length}\n{self._start()}"
            f"Updates   {counted(settings.batch.size, 'row')} each, {settings.optimizer.name} at "
            f"{settings.optimizer.lr:g}, weight decay {settings.optimizer.weight_decay:g}, "
            f"dropout {model.dropout:g}\n{self._stages()}"
            f"Forecast  {counted(self.steps, 'update')}, {format_count(self.tokens)} tokens: "
            f"{text}{caveat}\nLimit     {_LIMITS[self.limit]}{self._estimate()}"
        )

    def _start(self) -> str:
        memory = self.memory_bytes if self.seconds is None else None
        return f"{describe_start(self.settings, memory)}\n" if self.settings.from_model else ""

    def _stages(self) -> str:
        if not (teachers := self.settings.schedule.teachers):
            return ""
        return f"Stages    {counted(teachers, 'teacher')}, then a student distilled from them\n"

    def _estimate(self) -> str:
        if self.seconds is None or self.memory_bytes is None:
            return ""
        batch, assumed = self.settings.batch, ("\n" + " " * 10).join(self.assumptions or ())
        return (
            f"\nEstimate  {format_duration(self.seconds)} of training, and "
            f"{self.memory_bytes / 1e9:,.1f} GB on each device at "
            f"{counted(min(batch.micro, batch.size), 'row')} a pass. Nothing was timed\n"
            f"Assuming  {assumed}"
        )


def plan_pretraining(
    request: Request, hardware: Hardware, must_fit: bool = True, text_for: float = 1
) -> Planned[Plan]:
    """Without `must_fit`, a run that is too large for this machine gets only a warning.

    As much text is tokenized as `text_for` such runs would read.
    """
    source = tokenizer = None
    if not hardware.is_accelerator:
        start_building(hardware.dtype)
    if request.settings.prices:
        request = for_prices(request)
    if request.settings.from_model:
        model, tokenizer = open_start(request, hardware)
        source, request = model.config, fitted_to(request, model.config, tokenizer)
        del model
    else:
        request = fresh(request)
    request, resources, store, identity = fit_corpus(
        request, partial(measured, hardware), tokenizer, text_for
    )
    settings = size_run(request, resources)
    require_rows(store, text_tokens(settings))
    if settings.prices:
        checked_prices(settings)
    if settings.depth.policy in ("stack", "drop") and settings.model.layers == 1:
        log.warning("depth.policy has little to work with in one layer. Set model.layers.")
    config = _architecture(settings, store.tokenizer, source)
    config = config.with_characters(_characters(store, source))
    if shortage := memory_shortage(settings, config, hardware):
        if must_fit:
            raise InputError(shortage)
        log.warning(shortage)
    plan = forecast(settings, config, resources, str(hardware))
    resolved: Flat = {
        "device": hardware.setting,
        "precision": hardware.precision,
        "parallel.processes": settings.parallel.processes or hardware.group.world_size,
        "compile": worth_compiling(settings, hardware, plan.flops),
    }
    if settings.selection.policy == "rho":
        training_rows(store, settings, text_tokens(settings), "proxy")  # refuses too little text
        resolved["selection.proxy_tokens"] = settings.selection.proxy_tokens or min(
            math.ceil(plan.tokens / 2), MOST_PROXY_TOKENS
        )
    settings = with_micro_batch(updated(settings, resolved), request, resources, config)
    keys = ["eval.batch", *([] if resources.accelerators else ["batch.micro"])]
    keys = [key for key in keys if key not in request.given]
    settings = updated(settings, rows_per_pass(config, settings, keys))
    plan = replace(plan, settings=settings, corpus_tokens=len(store.train.tokens))
    if source:
        plan = replace(plan, memory_bytes=round(run_memory(settings, config, hardware)))
    with recording(None):
        speed = _usual_speed(hardware) if resources.accelerators else 0
        warn_of_repetition(request, settings, resources, plan.epochs, speed)
        warn_of_memory(request, settings, config, resources)
    return Planned(plan.settings, config, PretrainDataModule(store), identity, plan)


def measured(hardware: Hardware, request: Request, resources: Resources) -> Resources:
    if request.settings.prices:
        return at_reference_speed(request, resources)
    if hardware.is_accelerator:
        resources = replace(
            resources,
            accelerators=hardware.group.world_size,
            device_bytes=hardware.free_memory(),
            precision=hardware.precision,
        )
    timed = request.settings.required_budget().unit == "seconds"
    return _with_speed(request, resources, hardware) if timed else resources


def worth_compiling(settings: Settings, hardware: Hardware, flops: float) -> bool:
    if settings.compile != "auto":
        return settings.compile == "true"
    has_kernels = not hardware.is_accelerator and available(hardware.dtype)
    if has_kernels or hardware.backend.compile_gain == 1:
        return False
    speed = hardware.backend.typical_flops * hardware.group.world_size
    return repays_compiling(settings, flops / speed)


def repays_compiling(settings: Settings, seconds: float) -> bool:
    """`seconds` is a guess at the run's length, for where the budget does not give it."""
    budget = settings.required_budget()
    if budget.unit == "seconds" and (settings.max_steps is None or seconds >= _COMPILE_SECONDS):
        seconds = budget.size
    return seconds >= _COMPILE_SECONDS


def forecast(settings: Settings, config: Architecture, resources: Resources, hardware: str) -> Plan:
    unit, (per_flop, per_token) = settings.required_budget().unit, cost_of_methods(settings)
    tokens = tokens_bought(settings, resources)
    tokens /= {"seconds": per_flop, "flops": per_flop, "steps": 1}.get(unit, per_token)
    passes = passes_per_update(settings) if unit == "tokens" else 1  # an extra one is charged
    steps, trained = count_updates(settings, tokens / passes, settings.max_steps or math.inf)
    tokens = trained * passes * per_token
    epochs = tokens * text_tokens(settings) / settings.data.length / resources.corpus_tokens
    repeats = epochs * resources.repetition_factor * objective_spec(settings).sizing.target_share
    return Plan(
        settings=settings,
        hardware=hardware,
        parameters=parameters_of(config),
        vocab_size=config.vocab_size,
        corpus_tokens=round(resources.corpus_tokens),
        tokens=round(tokens),
        steps=steps,
        epochs=epochs,
        flops=trained * passes * per_flop * mean_flops_per_token(settings),
        limit="text" if repeats > USEFUL_EPOCHS else "time",
    )


def _with_speed(request: Request, resources: Resources, hardware: Hardware) -> Resources:
    """Speed depends on size and size on speed, so it goes on until the size holds.

    It starts from a hopeful guess: a tiny model is mostly overhead, and would seem to be right.
    """
    units = resources.accelerators or 1.5 * min(4, torch.get_num_threads())
    hoped = replace(resources, flops_per_second=hardware.backend.typical_flops * units)
    settings = size_run(request, hoped)
    tried: set[tuple[int, int, int]] = set()
    while len(tried) < 4:
        if (size := (settings.model.width, settings.model.layers, settings.batch.size)) in tried:
            break
        tried.add(size)
        eager = updated(settings, {"compile": False})  # as the probe always is
        rate = flops_per_second(with_micro_batch(eager, request, resources), hardware)
        if worth_compiling(settings, hardware, rate * settings.required_budget().size):
            rate *= hardware.backend.compile_gain
        resources = replace(resources, flops_per_second=rate)
        settings = size_run(request, resources)
    return resources


def _usual_speed(hardware: Hardware) -> float:
    """FLOPs per second, for a model that keeps the accelerators busy."""
    card = card_of(hardware.backend.describe(hardware.device))
    each = card.peak(hardware.precision) * share_of_peak(768) if card else 0
    return (each or hardware.backend.typical_flops) * hardware.group.world_size


def _architecture(
    settings: Settings, tokenizer: Tokenizer, source: Architecture | None
) -> Architecture:
    vocab, ordering = Vocabulary.of(tokenizer), settings.objective.sentence_order
    objective_spec(settings).require_tokens(settings, vocab)
    if source:
        config = as_trained(source, settings)
        config = config.replace_head(pooler=True, predicts_order=True) if ordering else config
    elif settings.model.config or settings.model.module:
        config = own_architecture(settings, vocab)
    else:
        least = settings.data.vocab_size if settings.model.size == "published" else 0
        config = settings.architecture(max(tokenizer.size, least))
        config = replace(config, first_position=vocab.pad + 1) if config.first_position else config
    return with_heads_of(objective_spec(settings), config)


def _characters(store: TokenStore, source: Architecture | None) -> str | None:
    """All that the model will have been trained on."""
    if (before := source.origin.characters if source else "") is None:
        return None
    own = characters_of(store.train.tokens, store.counts.sum(axis=0), store.tokenizer)
    return own and "".join(sorted({*before, *own}))


def fresh(request: Request) -> Request:
    """For a model from random weights, which may be the user's own."""
    settings, given, model = request.settings, request.given, request.settings.model
    is_own = model.config or model.module
    if settings.lora.rank or (model.design in STOCK_DESIGNS.values() and not is_own):
        key = "lora.rank" if settings.lora.rank else f"model.design={model.design}"
        raise InputError(f"Setting {key} is for a trained model. Name one with --from.")
    if not is_own:
        return request
    require_plain(request, "this model is your own")
    if model.module:
        usual, decided = for_a_module(settings), {}
    else:
        config = read_configuration(settings)
        usual, decided = configured_by(config), decided_by(config, request)
        _require_fitting(request, config, str(given.get("recipe", usual["recipe"])), model.config)
        if settings.data.tokenizer not in TOKENIZER_KINDS:
            del usual["data.vocab_size"]
    return replace(Request.gather({}, overrides=usual | given | decided), given=given)


def _require_fitting(request: Request, config: Architecture, recipe: str, name: object) -> None:
    if DESIGNS[read_recipe(recipe)["model.design"]].family != config.family:
        raise InputError(f"The recipe {recipe} is for another family than {name}. Leave it out.")
    if request.given.get("data.length", 0) > config.length:
        raise InputError(f"Setting data.length: {name} takes {config.length} tokens at most.")


def fitted_to(request: Request, config: Architecture, tokenizer: Tokenizer) -> Request:
    name, given = request.settings.from_model, request.given
    recipe = given.get("recipe", "embedder" if config.is_embedder else config.family_spec.recipe)
    _require_fitting(request, config, recipe, name)
    decided = decided_by(config, request)
    gentle = {"recipe": recipe, **_GENTLE} | kept_by(config, request)
    gentle |= objective_for(config, tokenizer)
    if not DESIGNS[config.design].sentence_order:
        gentle["objective.sentence_order"] = False
    request = replace(Request.gather({}, overrides=gentle | given | decided), given=given)
    if config.head.labels or objective_spec(request.settings).token_head:
        require_token_head(config, str(name))
    return request


def decided_by(config: Architecture, request: Request) -> Flat:
    name, own = request.settings.from_model, request.settings.model.config
    sizes = ("design", "width", "layers", "heads", "feed_forward", "embedding_width")
    is_even = config.heads * config.head_width == config.width
    decided = {f"model.{key}": getattr(config, key) for key in sizes} | {
        "model.head_width": None if is_even else config.head_width,
        "model.positions": config.length,
        "model.size": "scaled",
        "data.tokenizer": name or (request.settings.data.tokenizer if own else "bpe"),
    }
    if clash := [key for key in decided if request.given.get(key, decided[key]) != decided[key]]:
        raise InputError(f"Setting {clash[0]} is decided by the model {name or own}. Leave it out.")
    return decided
