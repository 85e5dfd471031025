"""The training loop."""

import logging
from collections.abc import Iterator

from shoestring.budget.clock import Clock
from shoestring.budget.schedules import warming
from shoestring.distributed.group import ProcessGroup
from shoestring.distributed.out_of_memory import is_shared_shortage
from shoestring.engine.evaluate import evaluate
from shoestring.engine.out_of_memory import free_memory, within_memory
from shoestring.engine.recovery import Recovery, TrainState
from shoestring.engine.stopwatch import Stopwatch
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
        self.settings, self.state, self.recovery = settings, state, recovery
        self._examples = examples
        self.clock, self.core, self.group = state.clock, state.step.core, state.step.core.group
        self.control = SyncedControl(control, self.clock, self.group)
        self.validation = validation if settings.eval.enabled else None
        self._max_steps, self._stopwatch = settings.max_steps, Stopwatch()
        self._eval_every = settings.eval.every if self.validation else None
        self._final_limit = settings.eval.max_examples if self.validation else None
        self._exports_best = settings.checkpoint.export_best and bool(self._eval_every)
        self.best_step: int | None = None  # once its weights have replaced the last ones
        interim = settings.eval.interim_examples if self._eval_every else 0
        # Read now, so that they count as used.
        _ = self._eval_every and settings.schedule.plateau and settings.schedule.plateau_factor
        _ = self._exports_best and settings.data.rules
        _ = settings.schedule.warmup_amount and warming(0, settings.schedule)
        self._interim_limit = min(interim, self._final_limit or interim)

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
        """On the held-out data. None, with a warning that names the `job`, if memory runs out."""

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
                yield from self._evaluate(final=False)
            yield from self._save_if_due(before)
        yield from self._finish()

    def _update_within_memory(self) -> Iterator[Event]:
        """Several processes do not try again, since a step that was cut off leaves them unequal."""
        start, number = self._stopwatch.read(), self.clock.usage.steps + 1
        for retries in range(_RETRIES if self.group.world_size == 1 else 0, -1, -1):
            try:
                updated = self._update(start)
                break
            except Exception as error:
                if not is_shared_shortage(error, self.group):
                    raise
                self.core.optimizers.zero_grad()
                if not retries:
                    yield from self.recovery.save_before_failing()
                    raise
            free_memory(self.core.hardware)
            log.warning(
                f"Out of memory: repeating update {number:,}, so some weights may get it twice."
            )
        for number, metrics in enumerate(self.core.micro_metrics or ()):
            yield MicroBatchEnded(updated.progress, updated.usage, number, metrics)
        yield updated

    def _update(self, start: float) -> Updated:
        clock, state = self.clock, self.state
        result = state.step(self._examples, state.cursor, clock.next_plan(self.settings))
        plan, bill = result.plan, result.bill
        state.cursor += plan.rows
        per_epoch = self._examples.per_epoch()
        epochs = plan.rows / per_epoch if per_epoch else 0.0
        elapsed = self._stopwatch.read() - start - bill.free_seconds
        seconds = self.group.broadcast(max(1e-6, elapsed))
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
        """None while there is more to do."""
        if self.recovery.has_diverged:
            return "diverged"
        if self.clock.exhausted or self.clock.usage.steps == self._max_steps:
            return "finished" if self.core.guard.has_recovered() else "diverged"
        return "stopped_early" if self.core.guard.is_hopeless(self.clock.progress) else None

    def _save_if_due(self, before: Usage) -> Iterator[Event]:
        yield from self.recovery.finish_save(wait=False)
        if self.recovery.is_save_due(before):
            yield from self.recovery.save()
        if self.control.take_save_request():
            yield from self.recovery.save()

    def _is_evaluation_due(self, before: Usage) -> bool:
        if self._exports_best and self.settings.from_model and not before.steps:
            return True  # the model that the run starts from may stay the best
        return self.clock.crossed(self._eval_every, before)

    def _evaluate(self, final: bool) -> Iterator[Event]:
        if self.validation is None:
            return
        start = self._now()
        if final:
            scores = self.score("the final evaluation", self._final_limit, self._reported_part())
        else:
            scores = self.score("an evaluation", self._interim_limit, self._watched_part())
        if scores is None:
            return
        if not final:
            badness = self.core.module.badness(scores)
            self.clock.plateau.note(badness, self.settings.schedule)
            if self._may_be_kept():
                self.recovery.note_score(badness)
        yield Evaluated(self.clock.progress, self.clock.usage, scores, self._now() - start, final)

    def _finish(self) -> Iterator[Event]:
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
        if status == "finished" and self._exports_best:
            self._undo_overfitting()
        if status != "interrupted" and self.core.optimizers.is_finite():
            yield from self._evaluate(final=True)

    def _undo_overfitting(self) -> None:
        """Go back to the best weights along the way, if the last ones are clearly worse."""
        if not self.recovery.has_best:
            return
        part, module = self._watched_part(), self.core.module
        if part == "all" and self.settings.data.rules > 1:
            return  # nothing would be left to score them on
        last = self.score("the choice of the best step", self._interim_limit, part)
        if last is None:
            return
        threshold = module.badness(last)
        if self.settings.data.rules > 1:
            threshold -= module.noise(last)
        self.best_step = self.recovery.restore_better_than(threshold)

    def _watched_part(self) -> Part:
        """Return the held-out examples that may steer the run: half, if they can be halved."""
        can_steer = self._exports_best or self.settings.schedule.plateau
        if not can_steer or self.validation is None or self.settings.data.rules == 1:
            return "all"
        if any(self.validation(1, "odd")):
            return "even"
        return "all"

    def _reported_part(self) -> Part:
        """Return the held-out examples of the final score: none that changed the weights."""
        was_steered = self.best_step is not None or self.clock.plateau.factor != 1
        if was_steered and self._watched_part() == "even":
            return "odd"
        return "all"

    def _may_be_kept(self) -> bool:
        """Tell whether the present weights could come to be preferred to the last ones."""
        settings, model = self.settings, self.core.module.model
        if settings.depth.policy == "stack":
            layers = model.config.layers
            if len(model.depth.active(layers, training=False)) < layers:
                return False
        if settings.from_model or settings.checkpoint.keep_best or settings.data.rules == 1:
            return True
        # A new model that reads its text only once cannot overfit it.
        return self.clock.usage.epochs > self.clock.progress

    def _now(self) -> float:
        self.core.hardware.synchronize()
        return self._stopwatch.read()


class SyncedControl:
    """Requests reach one process at any moment. After `sync`, all of them act on the same ones."""

    def __init__(self, control: Control, clock: Clock, group: ProcessGroup) -> None:
        self._control, self._clock, self._group = control, clock, group
        self.stop = self._save = False
        self._total = -1.0  # of the budget; negative until a deadline cuts it

    def cut_budget(self, total: float) -> None:
        self._total = total

    def take_save_request(self) -> bool:
        asked, self._save = self._save, False
        return asked

    def clear_stop(self) -> None:
        self.stop = self._control.stop_requested = False

    def sync(self) -> None:
        control = self._control
        asked = control.save_requested
        if asked:  # else a request that arrives just now would be lost
            control.save_requested = False
        stop, save, signal, total = self._group.all_reduce_max(
            control.stop_requested, asked, control.signal or 0, self._total
        )
        self.stop, self._save = bool(stop), self._save or bool(save)
        if signal:
            control.signal = control.signal or int(signal)
        if total >= 0:
            self._clock.aim_at(total)
