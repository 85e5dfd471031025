"""The training loop."""

import logging
from collections.abc import Iterator
from functools import partial

from shoestring.distributed.out_of_memory import is_shared_shortage
from shoestring.engine.best_weights import BestWeights, BestWeightsAfterProbe
from shoestring.engine.evaluate import evaluate
from shoestring.engine.first_rules import BestWeightsByFirstRules
from shoestring.engine.out_of_memory import free_memory, within_memory
from shoestring.engine.recovery import Recovery, TrainState
from shoestring.engine.stopwatch import Stopwatch
from shoestring.engine.synced_control import SyncedControl
from shoestring.events import (
    Evaluated,
    Event,
    Finished,
    MicroBatchEnded,
    Scores,
    Started,
    Status,
    Updated,
    Usage,
)
from shoestring.protocols import Examples, Part, Validation
from shoestring.settings.schema import Settings
from shoestring.utils.signals import Control

log = logging.getLogger(__name__)

_RETRIES = 2  # of an update that ran out of memory where no smaller micro-batch helps
_LEAST_SECONDS = 1e-6  # that an update is charged, so that a budget in seconds always ends


class Loop:
    """Iterate over it to train. Time that the caller takes between events is not charged."""

    def __init__(
        self,
        settings: Settings,
        state: TrainState,
        recovery: Recovery,
        examples: Examples,
        validation: Validation | None,
        control: Control,
    ) -> None:
        self.settings = settings
        self.state = state
        self.recovery = recovery
        self.clock = state.clock
        self.core = state.step.core
        self.group = self.core.group
        self.control = SyncedControl(control, self.clock, self.group)
        self.validation = validation if settings.eval.enabled else None
        self.best = BestWeights(settings, state, recovery)
        if settings.data.rules == 1:
            self.best = BestWeightsByFirstRules(settings, state, recovery)
        elif settings.task.probe and self.core.module.model.config.head.is_probed:
            self.best = BestWeightsAfterProbe(settings, state, recovery)
        self._examples = examples
        self._stopwatch = Stopwatch()
        interim = settings.eval.interim_examples
        self._interim_limit = min(interim, settings.eval.max_examples or interim)

    def __iter__(self) -> Iterator[Event]:
        with self._stopwatch.running():
            for event in self._train():
                yield event
                self.control.sync()  # an observer may have asked for something
        self.control.clear_stop()
        yield Finished(self.clock.progress, self.clock.usage, self._status() or "interrupted")

    def replace_validation(self, validation: Validation) -> None:
        self.validation = validation

    def score(self, job: str, limit: int | None, part: Part = "all") -> Scores | None:
        """Score at most `limit` held-out examples. If memory runs out, warn and skip the `job`."""

        def work() -> Scores:
            assert self.validation is not None
            with self.core.eval_module() as module:
                return evaluate(module, self.validation(limit, part), self.core.hardware)

        self.core.optimizers.zero_grad()
        return within_memory(job, work, self.core.hardware, self.core.module)

    def _train(self) -> Iterator[Event]:
        clock = self.clock
        yield Started(clock.progress, clock.usage, clock.budget)
        yield from self._save_if_due(clock.usage)
        while not self._status() and not self.control.stop:
            before = clock.usage
            yield from self._update_within_memory()
            yield from self.recovery.respond(self.core.guard.response)
            if self._is_evaluation_due(before) and not self._status():
                yield from self._evaluate_along_the_way()
            yield from self._save_if_due(before)
        yield from self._finish()

    def _update_within_memory(self) -> Iterator[Event]:
        """Make one update. If memory runs out, try again, and in the end save and fail."""
        start = self._stopwatch.read()
        # Several processes do not try again, since a step that was cut off leaves them unequal.
        retries_left = _RETRIES if self.group.world_size == 1 else 0
        while True:
            try:
                updated = self._update(start)
                break
            except Exception as error:
                if not is_shared_shortage(error, self.group):
                    raise
                self.core.optimizers.zero_grad()
                if not retries_left:
                    yield from self.recovery.save_before_failing()
                    raise
            retries_left -= 1
            free_memory(self.core.hardware)
            step = self.clock.usage.steps + 1
            log.warning(
                f"Out of memory: repeating update {step:,}, so some weights may get it twice."
            )
        for number, metrics in enumerate(self.core.micro_metrics or ()):
            yield MicroBatchEnded(updated.progress, updated.usage, number, metrics)
        yield updated

    def _update(self, start: float) -> Updated:
        """Run the step, and charge the clock for it with the time since `start`."""
        clock = self.clock
        state = self.state
        result = state.step(self._examples, state.cursor, clock.next_plan(self.settings))
        plan = result.plan
        bill = result.bill
        state.cursor += plan.rows
        per_epoch = self._examples.per_epoch()
        epochs = plan.rows / per_epoch if per_epoch else 0.0
        elapsed = self._stopwatch.read() - start - bill.free_seconds
        seconds = self.group.broadcast(max(_LEAST_SECONDS, elapsed))
        cost = clock.charge(Usage(seconds, 1, bill.tokens, bill.flops, epochs), plan.rows, bill)
        return Updated(
            clock.progress,
            clock.usage,
            metrics=result.metrics,
            gradient_norm=result.gradient_norm,
            cost=cost,
            lr=self.core.optimizers.peak_rates[0] * plan.rate,
            plan=plan,
            skipped=result.skipped,
            loss_scale=self.core.scaler.scale,
            layers=bill.layers,
        )

    def _status(self) -> Status | None:
        """Return how the run has ended, or None while there is more to do."""
        guard = self.core.guard
        if self.recovery.has_diverged:
            return "diverged"
        if self.clock.exhausted or self.clock.usage.steps == self.settings.max_steps:
            return "finished" if guard.has_recovered() else "diverged"
        if guard.is_hopeless(self.clock.progress):
            return "stopped_early"
        return None

    def _save_if_due(self, before: Usage) -> Iterator[Event]:
        yield from self.recovery.finish_save(wait=False)
        if self.recovery.is_save_due(before):
            yield from self.recovery.save()
        if self.control.take_save_request():
            yield from self.recovery.save()

    def _is_evaluation_due(self, before: Usage) -> bool:
        if before.steps == 0 and self.best.wants_first_score():
            return True
        return self.clock.crossed(self.settings.eval.every, before)

    def _evaluate_along_the_way(self) -> Iterator[Event]:
        """Score the watched examples, which may lower the rate or mark the best weights."""
        if self.validation is None:
            return
        start = self._now()
        part = self.best.watched_part(self.validation)
        scores = self.score("an evaluation", self._interim_limit, part)
        if scores is None:
            return
        self.clock.plateau.note(self.core.module.badness(scores), self.settings.schedule)
        self.best.note_score(scores)
        seconds = self._now() - start
        yield Evaluated(self.clock.progress, self.clock.usage, scores, seconds, final=False)

    def _evaluate_finally(self) -> Iterator[Event]:
        if self.validation is None:
            return
        start = self._now()
        part = self.best.reported_part(self.validation)
        scores = self.score("the final evaluation", self.settings.eval.max_examples, part)
        if scores is None:
            return
        seconds = self._now() - start
        yield Evaluated(self.clock.progress, self.clock.usage, scores, seconds, final=True)

    def _finish(self) -> Iterator[Event]:
        """Save or roll back, settle on the weights that the run ends with, and score them."""
        if self._status() != "diverged":
            yield from self.recovery.check_weights()
        status = self._status() or "interrupted"
        if status == "diverged":
            yield from self.recovery.give_up()
        elif status == "interrupted" or self.settings.checkpoint.enabled:
            yield from self.recovery.save()
        yield from self.recovery.finish_save()
        if status == "finished":
            self.core.average.replace_weights()
        if status == "finished" and self.validation is not None:
            score = partial(self.score, "the choice of the best step", self._interim_limit)
            self.best.undo_overfitting(self.validation, score)
        if status != "interrupted" and self.core.optimizers.is_finite():
            yield from self._evaluate_finally()

    def _now(self) -> float:
        """Wait for the device, and then read the stopwatch."""
        self.core.hardware.synchronize()
        return self._stopwatch.read()
