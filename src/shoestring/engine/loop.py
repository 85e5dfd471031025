"""The one training loop."""

import threading
import time
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from dataclasses import asdict

from shoestring.budget.clock import Clock
from shoestring.checkpoint.manager import CheckpointManager
from shoestring.checkpoint.rng import rng_states, set_rng_states
from shoestring.checkpoint.store import Checkpoints, State
from shoestring.distributed.group import ProcessGroup
from shoestring.engine.evaluate import evaluate
from shoestring.engine.recovery import DivergenceGuard, GuardState, Response
from shoestring.engine.step import Updater
from shoestring.events import (
    Evaluated,
    Event,
    Finished,
    Problem,
    RolledBack,
    Saved,
    Started,
    Status,
    Updated,
    Usage,
)
from shoestring.protocols import Examples, Validation
from shoestring.settings.schema import Settings
from shoestring.utils.signals import Control

_BEAT, _LONGEST_GAP = 0.1, 0.5  # seconds


class Loop:
    """Iterate over it to train. Time that the caller takes between events is not charged."""

    def __init__(
        self,
        settings: Settings,
        updater: Updater,
        examples: Examples,
        validation: Validation | None,
        clock: Clock,
        control: Control,
        checkpoints: Checkpoints | None,
    ) -> None:
        self.settings, self.updater, self.examples = settings, updater, examples
        self.validation = validation if settings.eval.enabled else None
        self.clock, self.hardware = clock, updater.hardware
        self.group, self.orders = (
            updater.hardware.group,
            SyncedControl(control, clock, updater.hardware.group),
        )
        self.saver = (
            CheckpointManager(checkpoints, settings, clock, self.group) if checkpoints else None
        )
        self.guard = DivergenceGuard(
            settings.recovery, bool(checkpoints) and settings.checkpoint.enabled
        )
        self._max_steps, self._eval_every = settings.max_steps, None
        if self.validation:
            self._eval_every, self._most_scored = settings.eval.every, settings.eval.max_examples
        if self._eval_every:
            interim = settings.eval.interim_examples
            self._most_scored_interim = min(interim, self._most_scored or interim)
        self.cursor = 0  # examples read so far
        self._stopwatch = Stopwatch()
        self._diverged = False

    def __iter__(self) -> Iterator[Event]:
        clock = self.clock
        with self._stopwatch.running():
            yield Started(clock.progress, clock.usage, clock.budget)
            self.orders.agree()
            yield from self._save_if_due(clock.usage)
            while not self._outcome() and not self.orders.stop:
                before = clock.usage
                yield from self._update()
                if clock.crossed(self._eval_every, before) and not self._outcome():
                    yield from self._evaluate(final=False)
                yield from self._save_if_due(before)
            status = yield from self._finish()
        self.orders.control.stop_requested = False
        yield Finished(clock.progress, clock.usage, status)

    def _outcome(self) -> Status | None:
        if self._diverged:
            return "diverged"
        if self.clock.exhausted or self.clock.usage.steps == self._max_steps:
            return "finished" if self.guard.has_recovered() else "diverged"
        return "stopped_early" if self.guard.is_hopeless(self.clock.progress) else None

    def _update(self) -> Iterator[Event]:
        clock, updater, start = self.clock, self.updater, self._stopwatch.read()
        plan = clock.next_plan(self.settings)
        plan, work, outcome = updater.find_gradients(
            self.examples.read(self.cursor, plan.rows), plan
        )
        problem, response = self._judge(outcome.metrics["loss"], outcome.gradient_norm, plan.length)
        if response == "apply":
            updater.step(plan.rate)
            self.guard.note_good(plan.step, outcome.metrics["loss"], plan.length)
        updater.adjust_loss_scale()
        self.cursor += plan.rows
        epochs = plan.rows / size if (size := self.examples.per_epoch()) else 0.0
        seconds = self.group.broadcast(self._stopwatch.read() - start)
        cost = clock.charge(Usage(seconds, 1, work.tokens, work.flops, epochs), plan.rows)
        lr, skipped = updater.peak_rates[0] * plan.rate, None if response == "apply" else problem
        yield Updated(
            clock.progress,
            clock.usage,
            *outcome,
            cost,
            lr,
            plan,
            skipped,
            updater.loss_scale,
            updater.active_layers,
        )
        self.orders.agree()
        yield from self._recover(response)

    def _judge(self, loss: float, norm: float, length: int) -> tuple[Problem | None, Response]:
        problem = self.guard.problem(loss, norm, length)
        if problem is None:
            return None, "apply"
        if not self.updater.is_finite():
            problem = "weights"
        elif problem == "gradients" and self.updater.loss_scale > 1:
            return "overflow", "skip"  # routine in fp16: a lower scale is the cure
        return problem, self.guard.respond(problem)

    def _recover(self, response: Response) -> Iterator[Event]:
        self._diverged |= response == "stop"
        if response == "roll_back":
            yield from self._roll_back()
            yield from self._save()

    def _roll_back(self) -> Iterator[Event]:
        """Return to the last weights known to be good. The clock and the data go on."""
        clock, proven = self.clock, self.guard.record.proven_step
        found = self.saver.load_good(proven) if self.saver else None
        if found is None:
            self._diverged = True
            return
        step, state = found
        self.updater.load_state_dict(state["updater"])
        self.guard.note_roll_back(clock.usage.steps, GuardState(**state["guard"]))
        yield RolledBack(clock.progress, clock.usage, step)

    def _save_if_due(self, before: Usage) -> Iterator[Event]:
        if self.saver and not self.guard.record.bad_in_a_row and self.saver.is_due(before):
            yield from self._save()
        if self.orders.save:
            self.orders.save = False
            yield from self._save()

    def _save(self) -> Iterator[Event]:
        clock, saver = self.clock, self.saver
        if not saver or self._diverged or saver.last_step == clock.usage.steps:
            return
        if self.updater.is_finite():
            seconds = saver.save(self.state_dict())
            yield Saved(
                clock.progress, clock.usage, saver.checkpoints.path(clock.usage.steps), seconds
            )
            self.orders.agree()
        else:
            yield from self._recover(self.guard.respond("weights"))

    def _evaluate(self, final: bool) -> Iterator[Event]:
        if self.validation is None:
            return
        limit, start = self._most_scored if final else self._most_scored_interim, self._now()
        with self.updater.scored_task() as task:
            scores = evaluate(task, task, self.validation(limit), self.hardware)
        if self.saver and not final:
            self.saver.note_score(scores.metrics["loss"])
        yield Evaluated(self.clock.progress, self.clock.usage, scores, self._now() - start, final)
        self.orders.agree()

    def _finish(self) -> Generator[Event, None, Status]:
        if self._outcome() != "diverged" and not self.updater.is_finite():
            yield from self._recover(self.guard.respond("weights"))
        status = self._outcome() or "interrupted"
        if status == "diverged":
            self._diverged = True
            yield from self._roll_back()
        elif status == "interrupted" or self.settings.checkpoint.enabled:
            yield from self._save()
        if status != "interrupted" and self.updater.is_finite():
            yield from self._evaluate(final=True)
        return status

    def _now(self) -> float:
        self.hardware.wait()
        return self._stopwatch.read()

    def state_dict(self) -> State:
        return {
            "updater": self.updater.state_dict(),
            "clock": self.clock.state_dict(),
            "cursor": self.cursor,
            "guard": asdict(self.guard.record),
            "saver": self.saver.state_dict() if self.saver else None,
            "random": self.group.all_gather(rng_states(self.hardware.device)),
        }

    def resume(self) -> int | None:
        """Take up the latest sound checkpoint, and return its step."""
        if not self.saver or not (found := self.saver.load_latest()):
            return None
        step, state = found
        self.updater.load_state_dict(state["updater"])
        self.clock.load_state_dict(state["clock"])
        self.cursor, self.guard.record = state["cursor"], GuardState(**state["guard"])
        self.saver.load_state_dict(
            state["saver"], state["clock"]["budget"] != self.clock.budget.size
        )
        if self.group.rank < len(state["random"]):  # one that is new keeps its own seed
            set_rng_states(state["random"][self.group.rank], self.hardware.device)
        return step


class SyncedControl:
    def __init__(self, control: Control, clock: Clock, group: ProcessGroup) -> None:
        self.control, self._clock, self._group = control, clock, group
        self.stop = self.save = False
        self.wanted_total: float | None = None  # of the budget, where a deadline cuts it

    def agree(self) -> None:
        control, wanted = self.control, self.wanted_total
        if asked := control.save_requested:
            control.save_requested = False
        stop, save, signal, total = self._group.all_reduce_max(
            control.stop_requested, asked, control.signal or 0, -1 if wanted is None else wanted
        )
        self.stop, self.save = bool(stop), self.save or bool(save)
        if signal:
            control.signal = control.signal or int(signal)
        if total >= 0:
            self._clock.aim_at(total)


class Stopwatch:
    """A thread looks at the time often. A long gap in which nothing computed was a suspension.

    A slow update or a wait for data lets the thread run, or uses the processor, and so counts.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._suspended = 0.0
        self._seen = time.perf_counter(), time.process_time()

    def read(self) -> float:
        with self._lock:
            before, self._seen = self._seen, (time.perf_counter(), time.process_time())
            gap, computed = self._seen[0] - before[0], self._seen[1] - before[1]
            if gap > _LONGEST_GAP and computed < gap / 2:
                self._suspended += gap - min(computed, _BEAT)
            return self._seen[0] - self._suspended

    @contextmanager
    def running(self) -> Iterator[None]:
        done = threading.Event()

        def beat() -> None:
            while not done.wait(_BEAT):
                self.read()

        threading.Thread(target=beat, name="stopwatch", daemon=True).start()
        try:
            yield
        finally:
            done.set()
