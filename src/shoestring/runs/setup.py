"""Assembling a run's model and loop from its settings."""

import logging
from typing import Any, NamedTuple

import torch

from shoestring.budget.clock import Clock, ReplayClock
from shoestring.budget.prices import BilledClock, Prices
from shoestring.checkpoint.load_model import open_model
from shoestring.checkpoint.run_folder import RunFolder
from shoestring.checkpoint.store import Checkpoints
from shoestring.distributed.device import Hardware
from shoestring.engine.compile import compile_blocks
from shoestring.engine.loop import Loop
from shoestring.engine.methods import MethodUpdater, Unread
from shoestring.engine.step import Updater, build_updater
from shoestring.errors import ShoestringError
from shoestring.events import Finished, Usage
from shoestring.methods.registry import depth_policy, selector
from shoestring.models.init import inherited, init_model
from shoestring.models.transformer import Transformer
from shoestring.objectives.data_module import PretrainDataModule
from shoestring.observers.files import read_metrics
from shoestring.planning.plan import DataModule
from shoestring.runs.identity import require_same_inputs
from shoestring.settings.keys import updated
from shoestring.settings.schema import Settings
from shoestring.utils.signals import Control

log = logging.getLogger(__name__)

_PLAIN = {"prices": None, "max_steps": None, "depth.policy": "fixed", "parallel.strategy": "ddp"}


class Opened(NamedTuple):
    """All that a run is built from."""

    settings: Settings
    data_module: DataModule
    hardware: Hardware


def build_loop(opened: Opened, folder: RunFolder, control: Control) -> tuple[Transformer, Loop]:
    settings, data_module, hardware = opened
    torch.manual_seed(settings.seed)
    model = init_model(
        folder.read_architecture(), "normal" if settings.from_model else settings.model.init
    )
    task = data_module.task(model, settings)
    if not hardware.group.is_main:  # so that dropout differs
        torch.manual_seed(hash((settings.seed, hardware.group.rank)))
    updater, examples = (
        build_updater(settings, model, task, hardware),
        data_module.examples(settings),
    )
    updater.policy, updater.selector = (
        depth_policy(settings),
        selector(settings, updater.proxy_losses),
    )
    updater.is_scoring_free = bool(updater.selector) and settings.selection.free
    loop = Loop(
        settings,
        updater,
        Unread(examples) if updater.selector else examples,
        data_module.validation(task),
        _clock(settings, folder, updater),
        control,
        Checkpoints(folder.checkpoints),
    )
    if folder.replayed.exists() and loop.saver:
        roll_backs = read_metrics(folder.replayed, "rollback")
        loop.saver.scripted_steps = {line["to_step"] for line in roll_backs}
    return model, loop


def _clock(settings: Settings, folder: RunFolder, updater: MethodUpdater) -> Clock:
    budget = settings.required_budget()
    if folder.replayed.exists():
        return ReplayClock(budget, read_metrics(folder.replayed, "update"))
    if settings.prices:
        prices = Prices.read(str(folder.prices))
        return BilledClock(
            budget, lambda _: prices.seconds(updater.bill, settings.optimizer.name), True
        )
    if updater.selector is None:
        return Clock(budget)
    broadcast = updater.hardware.group.broadcast
    return BilledClock(
        budget, lambda seconds: max(1e-6, seconds - broadcast(updater.bill.free_seconds)), False
    )


def warm_up_shapes(opened: Opened, model: Transformer, updater: Updater) -> None:
    """Run the planned shapes off the clock, compiling them if so set. No weight changes."""
    settings, group = opened.settings, opened.hardware.group

    def rehearse() -> None:
        for examples, plan in opened.data_module.rehearsals(settings, group.world_size):
            updater.accumulate(examples, plan, rehearsal=True)

    def prepare() -> int | None:
        if settings.compile == "true":
            log.info("Compiling, off the clock.")
        if settings.compile != "true" or not compile_blocks(model.blocks(), rehearse):
            rehearse()
        return updater.limit.rows

    with updater.hardware.fork_rng():
        limits = [prepare()] if updater.spread.is_sharded else group.on_all(prepare)
    updater.limit.rows = min(filter(None, limits), default=None)
    if group.world_size > 1:  # until its first exchange, DDP counts every block rehearsed as in use
        with updater.hardware.fork_rng():
            updater.accumulate(
                *next(iter(opened.data_module.rehearsals(settings, group.world_size)))
            )
    updater.discard_gradients()


def resume_or_load(opened: Opened, folder: RunFolder, model: Transformer, loop: Loop) -> int | None:
    """Load the latest checkpoint and return its step, or else load the model to start from."""
    step, name = loop.resume(), opened.settings.from_model

    def inherit() -> None:
        require_same_inputs(folder, opened.settings, ["from_model"])
        weights = inherited(model.config, open_model(str(name), quiet=True)[0])
        loop.updater.load_weights({f"model.{key}": w for key, w in weights.items()}, strict=False)

    if step is None and name:
        loop.group.on_all(inherit)
    return step


def train_proxy(opened: Opened, folder: RunFolder) -> tuple[Any, Usage]:
    """Its task and its cost. It has checkpoints of its own, so a resume does not train it again."""
    settings, data_module, hardware = opened
    assert isinstance(data_module, PretrainDataModule)
    own = {
        "budget": f"{settings.selection.proxy_tokens}tokens",
        "seed": (settings.seed + 1) % 2**63,
    }
    settings = updated(settings, _PLAIN | own | {"checkpoint.enabled": True, "checkpoint.keep": 2})
    torch.manual_seed(settings.seed)
    model = init_model(folder.read_architecture(), settings.model.init)
    updater = build_updater(settings, model, data_module.task(model, settings), hardware)
    examples, clock = data_module.examples(settings, "proxy"), Clock(settings.required_budget())
    loop = Loop(settings, updater, examples, None, clock, Control(), Checkpoints(folder.proxy))
    loop.resume()
    if not clock.exhausted:
        log.info(f"Training the proxy model for {settings.budget}, off the clock.")
    for event in loop:
        if isinstance(event, Finished) and event.status != "finished":
            raise ShoestringError(
                "The proxy model diverged. Start again with a lower optimizer.lr."
            )
    updater.discard_gradients()
    return updater.task.eval(), clock.usage
