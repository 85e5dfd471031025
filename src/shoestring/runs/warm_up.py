"""Running a run's planned shapes before its clock starts, to compile them and to try memory."""

import logging
from contextlib import nullcontext

import torch

from shoestring.distributed.dtensor import local
from shoestring.engine.compile import compile_step
from shoestring.engine.step import TrainStep
from shoestring.planning.plan import DataModule
from shoestring.settings.schema import Settings

log = logging.getLogger(__name__)

_ADAM_MOMENTS = ("mean", "square")  # stand for those of an optimizer that does not list its own


def warm_up_shapes(step: TrainStep, data_module: DataModule, settings: Settings) -> None:
    """Make a pass in each planned shape, compiling it if so set. No weight changes."""
    group = step.group
    is_sharded = step.parallel.is_sharded
    updates = list(data_module.rehearsals(settings, group.world_size))

    def warm_up() -> None:
        reserved = _reserve_memory(step)
        for rows, plan in updates:
            step.forward_backward_in_memory(rows, plan, sync=is_sharded)
        reserved.clear()

    # FSDP exchanges weights in every pass. Under DDP each process may take its own time.
    barrier = nullcontext() if is_sharded else group.barrier()
    with step.hardware.fork_rng(), barrier:
        is_compiled = False
        if settings.compile == "true":
            log.info("Compiling, off the clock.")
            is_compiled = compile_step(step, warm_up)
        if not is_compiled:
            warm_up()
    step.agree_on_micro_limit()
    if group.world_size > 1:  # until its first all-reduce, DDP counts every block run as in use
        with step.hardware.fork_rng():
            step.forward_backward_in_memory(*updates[0])
    step.optimizers.zero_grad()


def _reserve_memory(step: TrainStep) -> list[torch.Tensor]:
    """Fill as much of an accelerator as gradients and optimizer state will, to show a shortage."""
    if not step.hardware.is_accelerator:
        return []
    weights = [weight for weight in step.module.parameters() if weight.requires_grad]
    for optimizer in step.optimizers.all:
        stepped = [weight for group in optimizer.param_groups for weight in group["params"]]
        weights += stepped * len(getattr(optimizer, "moments", _ADAM_MOMENTS))
    return [torch.empty_like(local(weight)) for weight in weights]
