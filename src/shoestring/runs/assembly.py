"""From settings to objects."""

import logging
from typing import NamedTuple

import torch
from torch import nn

from shoestring.budget.clock import Clock
from shoestring.budget.prices import BilledClock, Prices
from shoestring.budget.replay import ReplayClock
from shoestring.control import Control
from shoestring.engine.checkpoints import Checkpoints
from shoestring.engine.compiling import compile_blocks
from shoestring.engine.hardware import Hardware
from shoestring.engine.loop import Loop
from shoestring.engine.methods import MethodUpdater, Unread
from shoestring.engine.spreading import spread
from shoestring.engine.update import Updater
from shoestring.methods.registry import depth_policy, selector
from shoestring.models.building import fresh_model, inherited
from shoestring.models.transformer import Transformer
from shoestring.observers.metrics_file import read_metrics
from shoestring.optim.registry import build_lookahead, build_optimizers
from shoestring.runs.belonging import require_same_inputs
from shoestring.runs.finding import open_model
from shoestring.runs.folder import RunFolder
from shoestring.runs.material import Material
from shoestring.settings.schema import Settings

log = logging.getLogger(__name__)


class Opened(NamedTuple):
    """All that a run is built from."""

    settings: Settings
    material: Material
    hardware: Hardware


def build_updater(
    settings: Settings, model: Transformer, task: nn.Module, hardware: Hardware
) -> MethodUpdater:
    """It has no methods yet."""
    parallel, optimizer = settings.parallel, settings.optimizer
    spread_out = spread(task.to(hardware.device).train(), model.blocks(), settings, hardware)
    if optimizer.tables == "rows" and hardware.device.type == "cpu" and hardware.team.size == 1:
        model.give_sparse_gradients()  # elsewhere a dense one costs less than finding its rows
    power = {"none": 0, "sqrt": 0.5, "linear": 1}[parallel.rate_scaling]
    factor = (parallel.processes or 1) ** power if power else 1
    if factor != 1:
        log.info(f"parallel.rate_scaling multiplies every rate by {factor:.3g}.")
    scaled = optimizer.model_copy(update={"lr": optimizer.lr * factor})
    updater = MethodUpdater(
        spread_out,
        build_optimizers(model, scaled, hardware.dtype),
        hardware,
        optimizer.clip,
        build_lookahead(optimizer),
    )
    updater.settings = settings
    return updater


def build_loop(opened: Opened, folder: RunFolder, control: Control) -> tuple[Transformer, Loop]:
    settings, material, hardware = opened
    torch.manual_seed(settings.seed)
    model = fresh_model(
        folder.read_shape(), "normal" if settings.from_model else settings.model.init
    )
    task = material.task(model, settings)
    if not hardware.team.leads:  # so that dropout differs
        torch.manual_seed(hash((settings.seed, hardware.team.rank)))
    updater, examples = build_updater(settings, model, task, hardware), material.examples(settings)
    updater.policy, updater.selector = (
        depth_policy(settings),
        selector(settings, updater.proxy_losses),
    )
    updater.is_scoring_free = bool(updater.selector) and settings.selection.free
    loop = Loop(
        settings,
        updater,
        Unread(examples) if updater.selector else examples,
        material.validation(task),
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
    leaders = updater.hardware.team.leaders
    return BilledClock(
        budget, lambda seconds: max(1e-6, seconds - leaders(updater.bill.free_seconds)), False
    )


def warm_up(opened: Opened, model: Transformer, updater: Updater) -> None:
    """Run the planned shapes off the clock, compiling them if so set. No weight changes."""
    settings, team = opened.settings, opened.hardware.team

    def rehearse() -> None:
        for examples, plan in opened.material.rehearsals(settings, team.size):
            updater.accumulate(examples, plan, rehearsal=True)

    def prepare() -> int | None:
        if settings.compile == "true":
            log.info("Compiling, off the clock.")
        if settings.compile != "true" or not compile_blocks(model.blocks(), rehearse):
            rehearse()
        return updater.limit.rows

    with updater.hardware.borrowed_randomness():
        limits = [prepare()] if updater.spread.is_sharded else team.by_each(prepare)
    updater.limit.rows = min(filter(None, limits), default=None)
    if team.size > 1:  # until its first exchange, DDP counts every block rehearsed as in use
        with updater.hardware.borrowed_randomness():
            updater.accumulate(*next(iter(opened.material.rehearsals(settings, team.size))))
    updater.discard_gradients()


def take_up(opened: Opened, folder: RunFolder, model: Transformer, loop: Loop) -> int | None:
    """Load the latest checkpoint and return its step, or else load the model to start from."""
    step, name = loop.resume(), opened.settings.from_model

    def inherit() -> None:
        require_same_inputs(folder, opened.settings, ["from_model"])
        weights = inherited(model.shape, open_model(str(name), quiet=True)[0])
        loop.updater.load_weights({f"model.{key}": w for key, w in weights.items()}, strict=False)

    if step is None and name:
        loop.team.by_each(inherit)
    return step
