"""The gradients of one update: accumulate, average over processes, unscale, clip."""

import logging
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, TypeVar, cast

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from shoestring.budget.plans import split_evenly
from shoestring.distributed.device import Hardware
from shoestring.distributed.parallelize import Parallel, spread
from shoestring.engine.evaluate import MetricSums
from shoestring.engine.methods import MethodUpdater
from shoestring.engine.optimizers import Stepper
from shoestring.errors import ShoestringError, is_out_of_memory
from shoestring.events import UpdatePlan
from shoestring.models.transformer import Transformer
from shoestring.optim.build import build_lookahead, build_optimizers
from shoestring.optim.lookahead import Lookahead
from shoestring.protocols import MicroBatches, Task, UsesCurvature
from shoestring.settings.schema import Settings

log = logging.getLogger(__name__)
Result = TypeVar("Result")


class Outcome(NamedTuple):
    metrics: dict[str, float]
    gradient_norm: float  # before clipping


class Updater(Stepper):
    def __init__(
        self,
        spread: Parallel,
        optimizers: Sequence[Optimizer],
        hardware: Hardware,
        clip: float | None,
        lookahead: Lookahead | None = None,
    ) -> None:
        super().__init__(spread, optimizers, hardware.group, lookahead)
        self.spread, self.task, self.hardware, self.clip = spread, spread.task, hardware, clip
        self.limit, self.had_extra_pass = MicroBatchLimit(), False
        self._scaler = torch.GradScaler(hardware.device.type, enabled=hardware.precision == "fp16")
        self._every_weight = torch.optim.SGD(self.weights)  # the scaler wants an optimizer
        self.loss_scale = self._scaler.get_scale()

    @contextmanager
    def scored_task(self) -> Iterator[nn.Module]:
        """Whole, and with the weights to score or export. Every process has to ask."""
        with self.scored_weights(), self.spread.unsharded() as task:
            yield task

    @property
    def active_layers(self) -> int | None:
        return None

    def find_gradients(
        self, examples: Any, plan: UpdatePlan
    ) -> tuple[UpdatePlan, MicroBatches, Outcome]:
        """Leave clipped gradients on the weights. The plan comes back as memory allowed it."""
        has_extra_pass = self.had_extra_pass = self._measure_curvature(examples, plan)
        plan, (work, sums) = self.accumulate(examples, plan)
        self._scaler.unscale_(self._every_weight)
        norm = self._settle(work, sums, self.clip)
        metrics = sums.means() if sums.items("loss") else {"loss": 0.0}  # no targets is no fault
        if has_extra_pass:
            work = replace(work, tokens=2 * work.tokens, flops=2 * work.flops)
        return plan, work, Outcome(metrics, norm)

    def accumulate(
        self, examples: Any, plan: UpdatePlan, sample_labels: bool = False, rehearsal: bool = False
    ) -> tuple[UpdatePlan, tuple[MicroBatches, MetricSums]]:
        """Add up gradients. Dividing by the whole update's counts makes the split irrelevant."""
        group = self.hardware.group
        is_alone = group.world_size == 1 or (rehearsal and not self.spread.is_sharded)

        def attempt(plan: UpdatePlan) -> tuple[MicroBatches, MetricSums]:
            self.discard_gradients()
            work, sums = (
                cast(Task, self.task).collate(examples, split_evenly(plan, group.world_size)),
                MetricSums(),
            )
            places = group.turns(len(work.batches))
            for place in places:  # a process with nothing to do must still take part
                batch, weight = work.batches[place % len(work.batches)], place < len(work.batches)
                with self.spread.gradient_sync(place == places[-1] and not is_alone):
                    with self.hardware.autocast():
                        terms = self.spread.runner(self.hardware.move(batch), sample_labels)
                    shares = [terms[name].total / max(1, n) for name, n in work.counts.items()]
                    self._scaler.scale(
                        torch.stack(shares).sum() * (weight * group.world_size)
                    ).backward()
                sums.add(terms, weight)
            return work, sums

        return self.limit.fit(plan, attempt, may_retry=is_alone)

    def adjust_loss_scale(self) -> None:
        """Once per update: halve it after an overflow, double it after 2,000 without."""
        self._scaler.update()
        if self._scaler.get_scale() < 1:
            self._scaler.update(new_scale=1.0)
        self.loss_scale = self._scaler.get_scale()

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"loss_scale": self._scaler.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        if state["loss_scale"]:
            self._scaler.load_state_dict(state["loss_scale"])
        self.loss_scale = self._scaler.get_scale()

    def _settle(
        self, work: MicroBatches, sums: MetricSums, limit: float | None, factor: float = 1.0
    ) -> float:
        """Sum the terms and the norm over all processes, and clip. Only this waits for a GPU."""
        gradients, group = self.gradients(), self.hardware.group
        own_part = gradients if group.is_main or self.spread.is_sharded else []
        norm = sums.add_up(group, nn.utils.get_total_norm(own_part))
        # 1 for our own tasks. A user's loss tells its count only once it has run.
        factor *= work.counts["loss"] / max(1, sums.items("loss"))
        return clip_gradients(gradients, norm, limit, factor)

    def _measure_curvature(self, examples: Any, plan: UpdatePlan) -> bool:
        """An extra pass for the optimizers that ask, over examples not yet trained on."""
        asking = [
            optimizer
            for optimizer in self.optimizers
            if isinstance(optimizer, UsesCurvature) and optimizer.wants_curvature(plan.step)
        ]
        if not asking:
            return False
        _, (work, sums) = self.accumulate(examples, plan, sample_labels=True)
        if math.isfinite(self._settle(work, sums, None, 1 / self.loss_scale)):
            for optimizer in asking:
                self.call(optimizer, partial(optimizer.note_curvature, sums.items("loss")))
        return True


def clip_gradients(
    gradients: list[Tensor], norm: float, limit: float | None, factor: float = 1.0
) -> float:
    """g ← factor·g, then g ← g·min(1, limit/‖g‖) with one norm over all. Returns that norm."""
    norm *= factor
    if limit is not None and norm > limit:
        factor *= limit / norm
    if factor != 1.0:
        torch._foreach_mul_(gradients, factor)
    return norm


class MicroBatchLimit:
    """Halves the micro-batch until it fits, and remembers what did."""

    def __init__(self) -> None:
        self.rows: int | None = None

    def fit(
        self, plan: UpdatePlan, attempt: Callable[[UpdatePlan], Result], may_retry: bool
    ) -> tuple[UpdatePlan, Result]:
        while True:
            plan = replace(plan, micro=min(plan.micro, plan.rows, self.rows or plan.micro))
            try:
                return plan, attempt(plan)
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
                if not may_retry:  # the other processes are in the middle of an exchange
                    raise ShoestringError(
                        "Out of memory. Run the same command with a lower batch.micro, or with "
                        "--set parallel.recompute=true."
                    ) from error
                if plan.micro == 1:
                    raise ShoestringError(
                        "Out of memory, even with the smallest micro-batch. Free some memory, or "
                        "choose a smaller model or shorter rows."
                    ) from error
            # Only out here has the traceback let go of the failed pass's tensors.
            torch.cuda.empty_cache()
            self.rows = (plan.micro + 1) // 2
            log.warning(f"Out of memory: going on with batch.micro={self.rows}.")


def build_updater(
    settings: Settings, model: Transformer, task: nn.Module, hardware: Hardware
) -> MethodUpdater:
    """It has no methods yet."""
    parallel, optimizer = settings.parallel, settings.optimizer
    spread_out = spread(task.to(hardware.device).train(), model.blocks(), settings, hardware)
    if (
        optimizer.tables == "rows"
        and hardware.device.type == "cpu"
        and hardware.group.world_size == 1
    ):
        model.use_sparse_gradients()  # elsewhere a dense one costs less than finding its rows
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
