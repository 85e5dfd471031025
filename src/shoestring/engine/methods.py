"""Efficient-training methods, as wrappers around the training step."""

import time
from collections.abc import Collection
from dataclasses import asdict, replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from shoestring.budget.clock import Bill
from shoestring.budget.plans import plan_update, split_evenly
from shoestring.distributed.device import Hardware
from shoestring.distributed.out_of_memory import reporting_shortage
from shoestring.engine.distillation import WithDistillation
from shoestring.engine.step import Step, StepResult, TrainStep
from shoestring.errors import InputError
from shoestring.events import UpdatePlan, Usage
from shoestring.methods.depth import copy_blocks
from shoestring.methods.registry import build_depth_policy, build_selector
from shoestring.models.train_module import TrainModule, eval_mode
from shoestring.objectives.base import Objective
from shoestring.protocols import (
    DepthPolicy,
    Examples,
    FitsProbe,
    Grows,
    MicroBatches,
    Scored,
    Selector,
)
from shoestring.records import MethodSummary
from shoestring.settings.schema import Settings
from shoestring.store.state import Stateful, StepState

_PASSES_PER_UPDATE = 3  # the backward pass costs as much as two forward ones


class Proxy(NamedTuple):
    """A frozen reference model, and what training it cost."""

    module: TrainModule
    cost: Usage


def with_methods(core: TrainStep, settings: Settings, proxy: Proxy | None = None) -> Step:
    """Wrap the training step in the methods that the settings ask for."""
    if settings.schedule.teachers:
        return WithDistillation(core, settings)
    step: Step = core
    if selector := build_selector(settings):
        step = WithSelection(core, selector, settings, proxy)
    needs_probe = settings.task.probe and not core.module.model.config.head.is_probed
    if needs_probe and isinstance(core.module, FitsProbe):
        step = WithLinearProbe(core)
    if policy := build_depth_policy(settings):
        step = WithDepthPolicy(step, policy, settings)
    return step


class WithLinearProbe:
    """Fits the head to the frozen model before the first update, which pays for it."""

    def __init__(self, core: TrainStep) -> None:
        self.core = core

    def summary(self) -> MethodSummary:
        return {}

    def state_dict(self) -> StepState:
        return self.core.state_dict()

    def load_state_dict(self, state: StepState) -> None:
        self.core.load_state_dict(state)

    def __call__(self, examples: Examples, cursor: int, plan: UpdatePlan) -> StepResult:
        if plan.step:
            return self.core(examples, cursor, plan)
        with self.core.eval_module() as module, eval_mode(module), torch.no_grad():
            assert isinstance(module, FitsProbe)
            fit = partial(module.fit_probe, examples, self.core.hardware.move)
            probe = self.core.group.on_main(reporting_shortage()(fit))
        self.core.optimizers.load_weights(probe.weights, strict=False)
        result = self.core(examples, cursor, plan)
        tokens = result.bill.tokens + probe.tokens
        flops = result.bill.flops + probe.flops
        return result._replace(bill=replace(result.bill, tokens=tokens, flops=flops))


class WithDepthPolicy:
    """Runs only the blocks that the policy names. One that `Grows` also starts new ones."""

    def __init__(self, inner: Step, policy: DepthPolicy, settings: Settings) -> None:
        self.core = inner.core
        self._inner = inner
        self._policy = policy
        self._model = inner.core.module.model
        self._optimizer_state = settings.depth.state
        self._grown = 0  # the depth that the policy has reached, if it grows

    def __call__(self, examples: Examples, cursor: int, plan: UpdatePlan) -> StepResult:
        layers = self._model.config.layers
        active = self._policy(layers, plan)
        if not isinstance(active, Collection) or any(i not in range(layers) for i in active):
            raise InputError(
                f"Setting depth.policy gave {active!r}. Return a list from range({layers})."
            )
        self._model.depth.choose(training=active)
        if isinstance(self._policy, Grows):
            if 0 < self._grown < len(active):
                self._start_blocks(self._policy.originals(self._grown, len(active)))
            self._grow_to(max(self._grown, len(active)))
        return self._inner(examples, cursor, plan)

    def _start_blocks(self, originals: dict[int, int]) -> None:
        """Make each new block a copy of its original, in the same way under any parallelism."""
        state = self.core.optimizers.state_dict(everywhere=True)
        copy_blocks(state, originals, self._optimizer_state)
        self.core.optimizers.load_state_dict(state)

    def _grow_to(self, depth: int) -> None:
        """Train and score with the first `depth` blocks, or with all of them at a depth of 0."""
        self._grown = depth
        blocks = range(depth) if depth else None
        self._model.depth.choose(training=blocks, scoring=blocks)

    def summary(self) -> MethodSummary:
        return self._inner.summary()

    def state_dict(self) -> StepState:
        state = self._inner.state_dict()
        state["methods"]["grown"] = self._grown
        if isinstance(self._policy, Stateful):
            state["methods"]["policy"] = self._policy.state_dict()
        return state

    def load_state_dict(self, state: StepState) -> None:
        self._inner.load_state_dict(state)
        self._grow_to(state["methods"]["grown"])
        if isinstance(self._policy, Stateful):
            self._policy.load_state_dict(state["methods"]["policy"])


class WithSelection:
    """Trains on the rows that the selector picks. With a proxy, it sees their excess loss."""

    def __init__(
        self, core: TrainStep, selector: Selector, settings: Settings, proxy: Proxy | None
    ) -> None:
        self.core = core
        self._selector = selector
        self._settings = settings
        self._proxy = proxy
        self._proxy_seconds = 0.0

    def __call__(self, examples: Examples, cursor: int, plan: UpdatePlan) -> StepResult:
        # A replayed plan has the rows that were read, and a trimmed one too few.
        plan = replace(plan, rows=plan_update(self._settings, plan.step, plan.progress).rows)
        pool = _Pool(self.core, self._proxy, examples, cursor, plan)
        chosen = self._selector(pool.draw, plan.rows)
        if not (isinstance(chosen, np.ndarray) and chosen.ndim == 2 and len(chosen)):
            raise InputError("Setting selection.policy gave no rows. Return some of draw(n).rows.")
        result = self.core.update(chosen, replace(plan, rows=len(chosen)))
        self._proxy_seconds += pool.proxy_seconds
        plan = replace(result.plan, rows=sum(pool.counts))
        return result._replace(plan=plan, bill=self._add_scoring(result.bill, pool))

    def _add_scoring(self, bill: Bill, pool: "_Pool") -> Bill:
        """Return the bill with the cost of scoring the pool. The proxy's part is always free."""
        if self._settings.selection.free:
            return replace(bill, free_seconds=pool.proxy_seconds + pool.seconds)
        return replace(
            bill,
            tokens=bill.tokens + pool.tokens,
            flops=bill.flops + pool.flops / _PASSES_PER_UPDATE,
            scored=pool.counts,
            scoring_layers=pool.layers,
            free_seconds=pool.proxy_seconds,
        )

    def summary(self) -> MethodSummary:
        if self._proxy is None:
            return {}
        return {"proxy": asdict(self._proxy.cost) | {"scoring_seconds": self._proxy_seconds}}

    def state_dict(self) -> StepState:
        state = self.core.state_dict()
        if isinstance(self._selector, Stateful):
            state["methods"]["selector"] = self._selector.state_dict()
        state["methods"]["proxy_seconds"] = self._proxy_seconds
        return state

    def load_state_dict(self, state: StepState) -> None:
        self.core.load_state_dict(state)
        self._proxy_seconds = state["methods"]["proxy_seconds"]
        if isinstance(self._selector, Stateful):
            self._selector.load_state_dict(state["methods"]["selector"])


class _Pool:
    """The candidates of one update, and what scoring them has cost."""

    def __init__(
        self, core: TrainStep, proxy: Proxy | None, source: Examples, cursor: int, plan: UpdatePlan
    ) -> None:
        self._core = core
        self._proxy = proxy
        self._source = source
        self._cursor = cursor
        self._plan = plan
        self.counts: list[int] = []  # the rows of each draw
        self.tokens = 0
        self.flops = 0.0
        self.seconds = 0.0
        self.proxy_seconds = 0.0
        model = core.module.model
        self.layers = len(model.depth.active(model.config.layers, training=False))

    def draw(self, count: int) -> Scored:
        """Read the next rows, and return them with their losses, less the proxy's."""
        hardware = self._core.hardware
        rows = self._source.read(self._cursor + sum(self.counts), count)
        start = time.perf_counter()
        losses, batches = row_losses(self._core.module, rows, self._plan, hardware)
        self.counts.append(count)
        self.tokens += batches.tokens
        self.flops += batches.flops
        scored = time.perf_counter()
        self.seconds += scored - start
        if self._proxy:
            proxy_losses, _ = row_losses(self._proxy.module, rows, self._plan, hardware)
            losses = losses - proxy_losses
            self.proxy_seconds += time.perf_counter() - scored
        return Scored(rows, losses)


@torch.no_grad()
def row_losses(
    module: TrainModule, rows: np.ndarray, plan: UpdatePlan, hardware: Hardware
) -> tuple[np.ndarray, MicroBatches]:
    """Return each row's mean loss in every process, and the batches that were scored.

    The loss is that of the full softmax, with the masks that training would use.
    """
    assert isinstance(module, Objective)  # the settings allow no selector elsewhere
    group = hardware.group
    own = {}  # by the number of a batch: the sum and the count of the losses of each of its rows
    plan = split_evenly(replace(plan, rows=len(rows), progress=1.0), group.world_size)
    with eval_mode(module), hardware.autocast():
        batches = module.collate(rows, plan)
        for turn in group.turns(len(batches.batches)):
            batch = batches.batches[turn % len(batches.batches)]
            losses = module(hardware.move(batch))["loss"].per_example.float().cpu()
            with_counts = torch.stack([losses, torch.ones_like(losses)], dim=1)
            empty = torch.zeros(len(batch.inputs), 2)
            own[turn] = empty.index_add(0, module.owners(batch), with_counts)
    found = {turn: sums for share in group.all_gather(own) for turn, sums in share.items()}
    pieces = torch.cat([found[turn] for turn in range(len(batches.batches))])
    totals, counts = pieces.view(len(rows), -1, 2).sum(dim=1).T  # a row may have been folded
    means = totals / counts.clamp(min=1)
    return np.nan_to_num(means.double().numpy()), batches
