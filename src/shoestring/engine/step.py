"""The training step."""

import logging
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from shoestring.budget.clock import Bill
from shoestring.distributed.device import Hardware
from shoestring.distributed.parallelize import Parallel, parallelize
from shoestring.engine.averaging import WeightAverage
from shoestring.engine.batches import BatchLoader
from shoestring.engine.evaluate import MetricSums
from shoestring.engine.guard import DivergenceGuard
from shoestring.engine.loss_scaler import LossScaler
from shoestring.engine.optimizers import Optimizers
from shoestring.errors import ShoestringError, is_out_of_memory
from shoestring.events import Problem, UpdatePlan
from shoestring.models.train_module import TrainModule
from shoestring.optim.build import build_lookahead, build_optimizers
from shoestring.protocols import Examples, MicroBatches
from shoestring.records import MethodSummary
from shoestring.settings.schema import Settings
from shoestring.store.gather import unshard
from shoestring.store.state import StepState
from shoestring.utils.global_state import configure_process

log = logging.getLogger(__name__)

_RATE_POWERS = {"none": 0, "sqrt": 0.5, "linear": 1}  # of the number of processes


class StepResult(NamedTuple):
    """What one update did, and what it is to be charged for."""

    plan: UpdatePlan  # with the rows that were read, and the micro-batch that memory allowed
    metrics: dict[str, float]
    gradient_norm: float  # before clipping
    skipped: Problem | None
    bill: Bill


class TrainStep:
    """One optimizer update, with gradient accumulation, on any number of processes."""

    def __init__(
        self,
        parallel: Parallel,
        optimizers: Optimizers,
        hardware: Hardware,
        clip: float | None,
        guard: DivergenceGuard,
        scaler: LossScaler,
        average: WeightAverage,
    ) -> None:
        self.module = parallel.module
        self.parallel = parallel
        self.optimizers = optimizers
        self.hardware = hardware
        self.group = hardware.group
        self.guard = guard
        self.scaler = scaler
        self.average = average
        self._clip = clip
        self._loader = BatchLoader(self.module, hardware)
        self.micro_metrics: list[dict[str, float]] | None = None  # of the latest passes, if kept
        self.micro_limit: int | None = None  # once memory has run out

    def __call__(self, examples: Examples, cursor: int, plan: UpdatePlan) -> StepResult:
        return self.update(self._loader.read(examples, cursor, plan), plan)

    def update(self, rows: Any, plan: UpdatePlan) -> StepResult:
        """Train on the rows: forward, backward, reduce, clip and step."""
        passes = 1
        if self.optimizers.wants_curvature(plan.step):
            self._estimate_curvature(rows, plan)
            passes = 2
        plan, batches, sums = self.forward_backward_in_memory(rows, plan)
        self._loader.prefetch(rows, plan)
        norm = self.reduce_and_clip(batches, sums, self._clip)
        metrics = sums.means() if sums.items("loss") else {"loss": 0.0}  # an empty batch is no NaN
        skipped = self.guard.check(plan, metrics["loss"], norm, self.optimizers, self.scaler.scale)
        if not skipped:
            self.optimizers.step(plan.rate)
            self.average.note_update(plan)
        self.scaler.update(overflowed=not math.isfinite(norm))
        bill = Bill(
            plan,
            self.module.active_layers(),
            tokens=passes * batches.tokens,
            flops=passes * batches.flops,
            has_extra_pass=passes > 1,
        )
        return StepResult(plan, metrics, norm, skipped, bill)

    def forward_backward(
        self, rows: Any, plan: UpdatePlan, sync: bool = True
    ) -> tuple[MicroBatches, MetricSums]:
        """Accumulate gradients, normalized by the whole update's counts, whatever the split."""
        self.optimizers.zero_grad()
        hardware = self.hardware
        sums = MetricSums()
        if self.micro_metrics is not None:
            self.micro_metrics = []
        batches, weights, totals = self._loader.share(rows, plan, sync)
        scale = self.group.world_size * self.scaler.scale  # DDP and FSDP average, and we sum
        for number, (batch, weight) in enumerate(zip(batches, weights, strict=True), 1):
            with (
                self.parallel.gradient_sync(sync and number == len(batches)),
                hardware.backend.attention_kernels(self.module.shapes_repeat),
            ):
                with hardware.autocast():
                    terms = self.parallel.wrapped(hardware.move(batch))
                losses = [terms[name].total / max(1, n) for name, n in totals.counts.items()]
                (torch.stack(losses).sum() * (weight * scale)).backward()
            sums.add(terms, weight)
            if self.micro_metrics is not None and weight:
                own = MetricSums()
                own.add(terms)
                self.micro_metrics.append(own.means())
        return totals, sums

    def reduce_and_clip(self, batches: MicroBatches, sums: MetricSums, clip: float | None) -> float:
        """Sum the metrics over the processes, clip the gradients, and return their norm.

        This is the update's only wait for a GPU.
        """
        gradients = self.optimizers.gradients()
        # Unless they are sharded, every process has the same gradients, which must count once.
        local_part = gradients if self.group.is_main or self.parallel.is_sharded else []
        norm = sums.all_reduce(self.group, nn.utils.get_total_norm(local_part))
        # The counts differ only for a user's own loss, which tells its count once it has run.
        factor = batches.counts["loss"] / max(1, sums.items("loss")) / self.scaler.scale
        return clip_gradients(gradients, norm, clip, factor)

    def forward_backward_in_memory(
        self, rows: Any, plan: UpdatePlan, sync: bool = True
    ) -> tuple[UpdatePlan, MicroBatches, MetricSums]:
        """Run `forward_backward`, halving the micro-batch until it fits, and remember what did."""
        while True:
            plan = replace(plan, micro=min(plan.micro, plan.rows, self.micro_limit or plan.micro))
            try:
                batches, sums = self.forward_backward(rows, plan, sync)
                return plan, batches, sums
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
                if sync and self.group.world_size > 1:  # the others are inside a collective
                    raise ShoestringError(
                        "Out of memory. Run the same command with a lower batch.micro, or with "
                        "--set parallel.recompute=true."
                    ) from error
                if plan.micro == 1:
                    raise ShoestringError(
                        "Out of memory, even with the smallest micro-batch. Free some memory, or "
                        "choose a smaller model or shorter rows."
                    ) from error
            self.hardware.backend.empty_cache()  # only here has the traceback let go of tensors
            self.micro_limit = (plan.micro + 1) // 2
            log.warning(f"Out of memory: going on with batch.micro={self.micro_limit}.")

    def agree_on_micro_limit(self) -> None:
        """Adopt the smallest micro-batch that any process has had to fall back to."""
        limits = self.group.all_gather(self.micro_limit)
        self.micro_limit = min(filter(None, limits), default=None)

    def _estimate_curvature(self, rows: Any, plan: UpdatePlan) -> None:
        """Show the optimizers the gradients of labels that the model samples for these rows."""
        with self.module.sampling_labels():
            _, batches, sums = self.forward_backward_in_memory(rows, plan)
        if math.isfinite(self.reduce_and_clip(batches, sums, clip=None)):
            self.optimizers.note_curvature(sums.items("loss"))

    @contextmanager
    def eval_module(self) -> Iterator[TrainModule]:
        """Provide the module unsharded, with the weights to score or export. All must call."""
        with self.optimizers.eval_weights(), self.parallel.unsharded() as module:
            yield module

    @property
    def core(self) -> "TrainStep":
        return self

    def summary(self) -> MethodSummary:
        return {}

    def state_dict(self) -> StepState:
        own = self.optimizers.state_dict()
        average = unshard(self.average.state_dict(), self.group)
        return {**own, "loss_scale": self.scaler.state_dict(), "methods": {"average": average}}

    def load_state_dict(self, state: StepState) -> None:
        self.optimizers.load_state_dict(state)
        self.scaler.load_state_dict(state["loss_scale"])
        self.average.load_state_dict(state["methods"]["average"])


class Step(Protocol):
    """A `TrainStep`, or a method around one: see `engine.methods`."""

    @property
    def core(self) -> TrainStep:
        """Return the `TrainStep` inside all the methods."""

    def __call__(self, examples: Examples, cursor: int, plan: UpdatePlan) -> StepResult: ...

    def summary(self) -> MethodSummary:
        """Return what the methods add to the run's summary."""

    def state_dict(self) -> StepState: ...

    def load_state_dict(self, state: StepState) -> None: ...


def clip_gradients(
    gradients: list[Tensor], norm: float, limit: float | None, factor: float = 1.0
) -> float:
    """Set g ← factor·g, then g ← g·min(1, limit/‖g‖), and return that norm over all of g."""
    norm *= factor
    if limit is not None and norm > limit:
        factor *= limit / norm
    if factor != 1.0:
        torch._foreach_mul_(gradients, factor)
    return norm


def build_train_step(
    settings: Settings,
    module: TrainModule,
    hardware: Hardware,
    can_roll_back: bool = False,
    optimizer: Optimizer | None = None,
) -> TrainStep:
    """Put a module on the hardware, and build its step. An `optimizer` replaces the settings'."""
    parallel = parallelize(module.to(hardware.device).train(), settings, hardware)
    configure_process()
    if optimizer is not None:
        optimizers = Optimizers(parallel, [optimizer], hardware.group)
    else:
        is_one_cpu = not hardware.is_accelerator and hardware.group.world_size == 1
        if settings.optimizer.tables == "rows" and is_one_cpu:
            module.use_sparse_gradients()  # elsewhere a dense one costs less than finding its rows
        scaled = settings.optimizer.model_copy(update={"lr": _scale_rate(settings)})
        built = build_optimizers(module.model, scaled, hardware.dtype)
        optimizers = Optimizers(parallel, built, hardware.group, build_lookahead(scaled))
    guard = DivergenceGuard(settings.recovery, can_roll_back)
    scaler = LossScaler(settings.optimizer if hardware.precision == "fp16" else None)
    average = WeightAverage(parallel.module, settings.schedule)
    step = TrainStep(
        parallel, optimizers, hardware, settings.optimizer.clip, guard, scaler, average
    )
    if settings.log.micro_batches:
        step.micro_metrics = []
    return step


def _scale_rate(settings: Settings) -> float:
    """Return `optimizer.lr`, scaled for the number of processes by `parallel.rate_scaling`."""
    processes = settings.parallel.processes or 1
    factor = processes ** _RATE_POWERS[settings.parallel.rate_scaling]
    if factor != 1:
        log.info(f"parallel.rate_scaling multiplies every rate by {factor:.3g}.")
    return settings.optimizer.lr * factor
