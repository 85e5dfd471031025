"""Assembling a run's model and loop from its settings."""

import logging
from typing import NamedTuple

import torch
from safetensors.torch import load_file

from shoestring.budget.clock import Clock, ReplayClock
from shoestring.budget.prices import Prices, ReferenceClock
from shoestring.distributed.device import Hardware
from shoestring.engine.loop import Loop
from shoestring.engine.methods import Proxy, with_methods
from shoestring.engine.recovery import Recovery, TrainState
from shoestring.engine.step import build_train_step
from shoestring.errors import ShoestringError
from shoestring.events import Finished
from shoestring.models.base import Model
from shoestring.models.init import inherited
from shoestring.models.stock import StockModel
from shoestring.models.train_module import TrainModule
from shoestring.objectives.data_module import PretrainDataModule
from shoestring.observers.files import read_metrics
from shoestring.planning.plan import DataModule
from shoestring.protocols import Examples, Validation
from shoestring.runs.identity import require_same_inputs
from shoestring.runs.warm_up import warm_up_shapes
from shoestring.settings.keys import updated
from shoestring.settings.schema import Settings
from shoestring.store.checkpoints import Checkpoints
from shoestring.store.load_model import (
    new_model,
    open_model,
    pin_base,
    require_same_base,
    starting_model,
)
from shoestring.store.manager import CheckpointManager
from shoestring.store.run_folder import RunFolder
from shoestring.utils.signals import Control

log = logging.getLogger(__name__)

_SEEDS = 2**63  # how many there are
# How the training of RHO-loss's proxy differs from the run's.
_PROXY = {
    "prices": None,
    "max_steps": None,
    "depth.policy": "fixed",
    "parallel.strategy": "ddp",
    "checkpoint.enabled": True,
    "checkpoint.keep": 2,
}


class RunContext(NamedTuple):
    """All that a run is built from."""

    folder: RunFolder
    settings: Settings
    data_module: DataModule
    hardware: Hardware


def build_loop(
    settings: Settings,
    module: TrainModule,
    examples: Examples,
    validation: Validation | None,
    hardware: Hardware,
    control: Control,
    checkpoints: Checkpoints | None,
    *,
    clock: Clock | None = None,
    proxy: Proxy | None = None,
    optimizer: torch.optim.Optimizer | None = None,
) -> Loop:
    """Put a loop together, for pretraining, fine-tuning, a proxy model and `Trainer` alike."""
    can_roll_back = checkpoints is not None and settings.checkpoint.enabled
    core = build_train_step(settings, module, hardware, can_roll_back, optimizer)
    clock = clock or Clock(settings.required_budget())
    state = TrainState(with_methods(core, settings, proxy), clock)
    manager = None
    if checkpoints:
        manager = CheckpointManager(checkpoints, settings, clock, core.group)
    return Loop(settings, state, Recovery(state, manager), examples, validation, control)


def set_up_run(context: RunContext, control: Control) -> Loop:
    """Return a run's loop, warmed up. `resume_or_load` then gives it its weights."""
    folder, settings, data_module, hardware = context
    proxy = None
    if settings.selection.policy == "rho":
        proxy = _train_proxy(context)
    torch.manual_seed(settings.seed)
    module = data_module.module(_build_model(context), settings)
    if not hardware.group.is_main:  # so that dropout differs
        torch.manual_seed(hash((settings.seed, hardware.group.rank)))
    loop = build_loop(
        settings,
        module,
        data_module.examples(settings),
        data_module.validation(module),
        hardware,
        control,
        Checkpoints(folder.checkpoints),
        clock=_build_clock(context),
        proxy=proxy,
    )
    warm_up_shapes(loop.core, data_module, settings)
    return loop


def _build_model(context: RunContext) -> Model:
    """Build the run's model. Random weights stand in for those that `resume_or_load` brings."""
    folder, settings, _, hardware = context
    config = folder.read_architecture()
    has_checkpoint = bool(Checkpoints(folder.checkpoints).steps())
    starts_as_stock = config.origin.stock and settings.from_model and not has_checkpoint
    if config.origin.needs_base or starts_as_stock:
        with hardware.group.barrier():
            require_same_base(folder, str(settings.from_model))
            return starting_model(config, settings, folder)
    if settings.from_model:
        return new_model(config)
    return new_model(config, settings.model.init)


def resume_or_load(context: RunContext, loop: Loop) -> int | None:
    """Load the latest checkpoint and return its step, or else load the model to start from."""
    step = loop.recovery.resume()
    if step is not None:
        return step
    metrics = context.folder.metrics
    if metrics.exists() and metrics.stat().st_size:
        log.warning("There is no intact checkpoint, so the run starts from the beginning.")
    model = loop.core.module.model
    is_loaded = isinstance(model, StockModel) and model.fresh is not None
    if context.settings.from_model and not is_loaded:
        with loop.group.barrier():
            _load_starting_weights(context, loop)
    if context.folder.head.exists():
        head = {f"model.{name}": weight for name, weight in load_file(context.folder.head).items()}
        loop.core.optimizers.load_weights(head, strict=False)
    return None


def open_untrained(context: RunContext) -> Model:
    """Load the model that a fine-tuning run starts from, under a head that may be new."""
    folder, settings, _, hardware = context
    require_same_inputs(folder, settings, ["from_model"])
    config = folder.read_architecture()
    with hardware.fork_rng():
        torch.manual_seed(settings.seed)
        if config.origin.stock:
            return starting_model(config, settings, folder)
        base, _ = open_model(pin_base(folder, str(settings.from_model)), quiet=True)
        model = new_model(config)
    model.load_state_dict(inherited(config, base), strict=False)
    return model


def _load_starting_weights(context: RunContext, loop: Loop) -> None:
    """Copy the weights of `from_model` into the loop's model. New heads keep their own."""
    folder, settings, _, _ = context
    config = loop.core.module.model.config
    require_same_inputs(folder, settings, ["from_model"])
    if config.origin.stock:
        weights = starting_model(config, settings, folder).state_dict()
    else:
        base, _ = open_model(pin_base(folder, str(settings.from_model)), quiet=True)
        weights = inherited(config, base)
    named = {f"model.{name}": weight for name, weight in weights.items()}
    loop.core.optimizers.load_weights(named, strict=False)


def _build_clock(context: RunContext) -> Clock:
    """Return a clock that replays another run, charges listed prices, or counts what is spent."""
    folder, settings, _, _ = context
    if folder.replayed.exists():
        saves = {line["to_step"] for line in read_metrics(folder.replayed, "rollback")}
        updates = read_metrics(folder.replayed, "update")
        return ReplayClock(settings.required_budget(), updates, saves)
    if settings.prices:
        return ReferenceClock(settings, Prices.read(str(folder.prices)))
    return Clock(settings.required_budget())


def _train_proxy(context: RunContext) -> Proxy:
    """Train RHO-loss's proxy off the clock: the same model, plainly, on a fifth of the text.

    It has checkpoints of its own, so a resume does not train it again.
    """
    folder, settings, data_module, hardware = context
    assert isinstance(data_module, PretrainDataModule)
    budget = f"{settings.selection.proxy_tokens}tokens"
    seed = (settings.seed + 1) % _SEEDS
    settings = updated(settings, _PROXY | {"budget": budget, "seed": seed})
    examples = data_module.examples(settings, "proxy")
    settings = updated(settings, {"selection.policy": "all"})
    torch.manual_seed(seed)
    model = new_model(folder.read_architecture(), settings.model.init)
    module = data_module.module(model, settings)
    checkpoints = Checkpoints(folder.proxy)
    loop = build_loop(settings, module, examples, None, hardware, Control(), checkpoints)
    loop.recovery.resume()
    if not loop.clock.exhausted:
        log.info(f"Training the proxy model for {budget}, off the clock.")
    for event in loop:
        if isinstance(event, Finished) and event.status != "finished":
            raise ShoestringError(
                "The proxy model diverged. Start again with a lower optimizer.lr."
            )
    loop.core.optimizers.zero_grad()
    return Proxy(module.eval(), loop.clock.usage)
