"""Assembling a run's model and loop from its settings."""

import logging
from contextlib import nullcontext
from typing import NamedTuple

import torch

from shoestring.budget.clock import Clock, ReplayClock
from shoestring.budget.plans import sample_plans
from shoestring.budget.prices import Prices, ReferenceClock
from shoestring.distributed.device import Hardware
from shoestring.distributed.dtensor import local
from shoestring.engine.compile import compile_step
from shoestring.engine.loop import Loop
from shoestring.engine.methods import Proxy, with_methods
from shoestring.engine.recovery import Recovery, TrainState
from shoestring.engine.step import TrainStep, build_train_step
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
    """For pretraining, fine-tuning, a proxy model and `Trainer` alike."""
    sample_plans(settings)  # as each update will, so that these settings count as used
    can_roll_back = checkpoints is not None and settings.checkpoint.enabled
    core = build_train_step(settings, module, hardware, can_roll_back, optimizer)
    clock = clock or Clock(settings.required_budget())
    state = TrainState(with_methods(core, settings, proxy), clock)
    manager = CheckpointManager(checkpoints, settings, clock, core.group) if checkpoints else None
    return Loop(settings, state, Recovery(state, manager), examples, validation, control)


def set_up_run(context: RunContext, control: Control) -> Loop:
    folder, settings, data_module, hardware = context
    proxy = _train_proxy(context) if settings.selection.policy == "rho" else None
    torch.manual_seed(settings.seed)
    module = data_module.module(_first_model(context), settings)
    if not hardware.group.is_main:  # so that dropout differs
        torch.manual_seed(hash((settings.seed, hardware.group.rank)))
    examples, validation = data_module.examples(settings), data_module.validation(module)
    checkpoints = Checkpoints(folder.checkpoints)
    loop = build_loop(
        settings,
        module,
        examples,
        validation,
        hardware,
        control,
        checkpoints,
        clock=_clock(context),
        proxy=proxy,
    )
    _warm_up_shapes(context, loop.core)
    return loop


def _first_model(context: RunContext) -> Model:
    """Random weights stand in for those that `resume_or_load` will bring."""
    folder, settings = context.folder, context.settings
    config, init = folder.read_architecture(), settings.model.init
    has_checkpoint = Checkpoints(folder.checkpoints).steps()
    if not (
        config.origin.needs_base
        or (config.origin.stock and settings.from_model and not has_checkpoint)
    ):
        return new_model(config, "normal" if settings.from_model else init)
    with context.hardware.group.barrier():
        require_same_base(folder, str(settings.from_model))
        return starting_model(config, settings, folder)


def resume_or_load(context: RunContext, loop: Loop) -> int | None:
    """Load the latest checkpoint and return its step, or else load the model to start from."""
    step, settings, model = loop.recovery.resume(), context.settings, loop.core.module.model
    if step is None and context.folder.metrics.exists() and context.folder.metrics.stat().st_size:
        log.warning("There is no intact checkpoint, so the run starts from the beginning.")
    is_loaded = isinstance(model, StockModel) and model.fresh is not None
    if step is None and settings.from_model and not is_loaded:
        with loop.group.barrier():
            require_same_inputs(context.folder, settings, ["from_model"])
            if model.config.origin.stock:
                weights = starting_model(model.config, settings, context.folder).state_dict()
            else:
                base = open_model(pin_base(context.folder, settings.from_model), quiet=True)[0]
                weights = inherited(model.config, base)
            named = {f"model.{key}": weight for key, weight in weights.items()}
            loop.core.optimizers.load_weights(named, strict=False)
    return step


def _clock(context: RunContext) -> Clock:
    folder, settings = context.folder, context.settings
    if folder.replayed.exists():
        saves = {line["to_step"] for line in read_metrics(folder.replayed, "rollback")}
        updates = read_metrics(folder.replayed, "update")
        return ReplayClock(settings.required_budget(), updates, saves)
    if settings.prices:
        return ReferenceClock(settings, Prices.read(str(folder.prices)))
    return Clock(settings.required_budget())


def _warm_up_shapes(context: RunContext, step: TrainStep) -> None:
    """Run the planned shapes off the clock, compiling them if so set. No weight changes."""
    settings, group, is_sharded = context.settings, step.group, step.parallel.is_sharded
    updates = [*context.data_module.rehearsals(settings, group.world_size)]

    def warm_up() -> None:
        reserved = _reserve_memory(step) if step.hardware.is_accelerator else []
        for rows, plan in updates:
            step.forward_backward_in_memory(rows, plan, sync=is_sharded)
        reserved.clear()

    # FSDP exchanges weights in every pass. Under DDP each process may take its own time.
    with step.hardware.fork_rng(), nullcontext() if is_sharded else group.barrier():
        if settings.compile == "true":
            log.info("Compiling, off the clock.")
        if settings.compile != "true" or not compile_step(step, warm_up):
            warm_up()
    step.agree_on_micro_limit()
    if group.world_size > 1:  # until its first all-reduce, DDP counts every block run as in use
        with step.hardware.fork_rng():
            step.forward_backward_in_memory(*updates[0])
    step.optimizers.zero_grad()


def _reserve_memory(step: TrainStep) -> list[torch.Tensor]:
    """As much as accumulated gradients and optimizer state will take, so a shortage shows now."""
    weights = [weight for weight in step.module.parameters() if weight.requires_grad]
    for optimizer in step.optimizers.all:
        copies = len(getattr(optimizer, "moments", ("mean", "square")))
        weights += copies * [w for group in optimizer.param_groups for w in group["params"]]
    return [torch.empty_like(local(weight)) for weight in weights]


def _train_proxy(context: RunContext) -> Proxy:
    """For RHO-loss: the same model, trained plainly on a fifth of the text, off the clock.

    It has checkpoints of its own, so a resume does not train it again.
    """
    folder, settings, data_module, hardware = context
    assert isinstance(data_module, PretrainDataModule)
    budget, seed = f"{settings.selection.proxy_tokens}tokens", (settings.seed + 1) % 2**63
    settings = updated(settings, _PROXY | {"budget": budget, "seed": seed})
    examples = data_module.examples(settings, "proxy")
    settings = updated(settings, {"selection.policy": "all"})
    torch.manual_seed(seed)
    model = new_model(folder.read_architecture(), settings.model.init)
    module, checkpoints = data_module.module(model, settings), Checkpoints(folder.proxy)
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
