"""When to save, writing in the background, and which checkpoints to keep."""

import logging
import math
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import NamedTuple

from shoestring.budget.clock import Clock
from shoestring.budget.schedules import decay_start
from shoestring.distributed.group import ProcessGroup
from shoestring.distributed.out_of_memory import reporting_shortage, sharing_shortage
from shoestring.errors import ShoestringError
from shoestring.events import Saved, Usage
from shoestring.settings.schema import Settings
from shoestring.store.checkpoints import Checkpoints, snapshot
from shoestring.store.state import Checkpoint, ManagerState
from shoestring.utils.files import remove

log = logging.getLogger(__name__)

_WORK_PER_SAVE, _MIN_SECONDS = 100, 5.0  # so saving takes a hundredth of the time at most
_KEPT_WHILE_RUNNING = 3
BEFORE_DECAY, BEST = "before_decay", "best"
_WORK_PER_WRITE = 4  # so that the disk is mostly idle, and a save on request seldom waits


class _Write(NamedTuple):
    """A checkpoint that has been begun, and not yet reported."""

    progress: float
    usage: Usage
    stall: float  # seconds for which training has waited
    outcome: Future[float]  # the seconds that went by in the background


class CheckpointManager:
    def __init__(
        self, checkpoints: Checkpoints, settings: Settings, clock: Clock, group: ProcessGroup
    ) -> None:
        self.checkpoints, self._group = checkpoints, group
        self.last_step: int | None = None
        self.kept: dict[str, int] = {}  # steps that pruning spares, by the reason why
        self.save_seconds = 0.0  # that a save is expected to take, until it is on the disk
        self._stall_seconds = 0.0  # the part of them for which training waits
        self._write: _Write | None = None
        self._clock, self._enabled = clock, settings.checkpoint.enabled
        self._every = settings.checkpoint.every if self._enabled else None
        keep = settings.checkpoint.keep or _KEPT_WHILE_RUNNING
        self._keep = None if keep == "all" else keep
        keeps_best = settings.eval.enabled and settings.checkpoint.keep_best
        self._is_keeping_asked_for = bool(settings.checkpoint.keep or keeps_best or self._every)
        self._keeps_best = settings.eval.enabled and (
            settings.checkpoint.keep_best or (self._enabled and settings.checkpoint.export_best)
        )
        self._decay_start = decay_start(settings.schedule)
        self._best_loss = math.inf
        self._saved_at = clock.usage

    def is_due(self, before: Usage) -> bool:
        """Asked at the start, and after each update with the usage from before it."""
        clock, step = self._clock, self._clock.usage.steps
        if self._enabled and BEFORE_DECAY not in self.kept and clock.progress >= self._decay_start:
            self.kept[BEFORE_DECAY] = step
            return True
        if step in self._clock.forced_saves or self.kept.get(BEST) == step:
            return True
        if not self._enabled:
            return False
        if self.last_step is None:
            return True
        if step < max(self._clock.forced_saves, default=0):
            return False
        if self._every:
            return clock.crossed(self._every, before)
        waited = clock.usage.seconds - self._saved_at.seconds
        return self._write is None and waited >= max(
            _MIN_SECONDS, _WORK_PER_SAVE * self._stall_seconds, _WORK_PER_WRITE * self.save_seconds
        )

    def note_score(self, loss: float) -> None:
        if self._keeps_best and loss < self._best_loss:
            self._best_loss, self.kept[BEST] = loss, self._clock.usage.steps

    def begin_save(self, gather: Callable[[], Checkpoint], in_background: bool) -> None:
        """A collective. The save before it must have been finished."""
        assert self._write is None
        start, clock = time.perf_counter(), self._clock
        state, step, outcome = gather(), clock.usage.steps, Future[float]()
        spared = [*self.kept.values(), *clock.forced_saves]

        @reporting_shortage()
        def write() -> None:
            self.checkpoints.save(step, state)
            self.checkpoints.prune(self._keep, spared)

        with sharing_shortage(self._group):
            if self._group.is_main and in_background:
                state = snapshot(state)
                _start_thread(write, outcome)
            else:
                if self._group.is_main:
                    write()
                outcome.set_result(0.0)
        stall = self._group.broadcast(time.perf_counter() - start)
        self._write = _Write(clock.progress, clock.usage, stall, outcome)
        self.save_seconds = max(self.save_seconds, stall)
        self.last_step, self._saved_at = step, clock.usage

    def finish_save(self, wait: bool) -> Saved | None:
        """A collective: the save that is now on the disk, if any. A failure is raised in all."""
        write, group, start = self._write, self._group, time.perf_counter()
        if write is None or not (wait or group.broadcast(write.outcome.done())):
            return None
        self._write = None
        background = group.on_main(write.outcome.result)
        step, waited = write.usage.steps, time.perf_counter() - start
        growth = 1 if step else 3  # at first there is no optimizer state
        self._stall_seconds = growth * write.stall
        self.save_seconds = growth * (write.stall + background)
        return Saved(write.progress, write.usage, self.checkpoints.path(step), write.stall + waited)

    def keep_one(self, best_step: int | None) -> None:
        """Delete all of a finished run's checkpoints but one, unless the settings ask for more.

        It is the latest from which the run can be extended, and its model be trained again.
        """
        steps = self.checkpoints.steps()
        if self._is_keeping_asked_for or not steps:
            return
        useful = [step for step in (self.kept.get(BEFORE_DECAY), best_step) if step in steps]
        spared = min(useful, default=steps[-1])
        for step in steps:
            if step != spared:
                remove(self.checkpoints.path(step))

    def close(self) -> None:
        """After an error, a write must not outlast the folder's lock. Ctrl-C does not wait."""
        if self._write is None or isinstance(sys.exception(), KeyboardInterrupt):
            return
        if error := self._write.outcome.exception():
            log.warning(str(error))

    def load_latest(self) -> tuple[int, Checkpoint] | None:
        start, found = time.perf_counter(), self._load_first(lambda steps: steps[::-1])
        # A fair guess, until there is a save.
        self.save_seconds = self._stall_seconds = self._group.broadcast(time.perf_counter() - start)
        return found

    def load_good(self, proven_step: int) -> tuple[int, Checkpoint] | None:
        """The latest with weights that proved good or, failing that, the oldest."""
        return self._load_first(
            lambda steps: sorted(steps, key=lambda s: (s > proven_step, abs(s - proven_step)))
        )

    def load_better_than(self, loss: float) -> tuple[int, Checkpoint] | None:
        if BEST not in self.kept or loss <= self._best_loss:
            return None
        return self._load_first(lambda steps: [step for step in steps if step == self.kept[BEST]])

    def _load_first(
        self, ordered: Callable[[list[int]], list[int]]
    ) -> tuple[int, Checkpoint] | None:
        """The main process finds an intact one, and the others then read it too."""
        group, checkpoints = self._group, self.checkpoints
        with group.barrier():
            found = checkpoints.load_first(ordered(checkpoints.steps())) if group.is_main else None
        step = group.all_gather(found[0] if found else None)[0]
        if step is None:
            return None
        with group.barrier():
            found = found or checkpoints.load_first([step], set_aside=False)
            if found is None:
                raise ShoestringError(
                    f"Process {group.rank} cannot read {checkpoints.path(step)}. "
                    "Check the shared storage."
                )
        return found

    def state_dict(self) -> ManagerState:
        return {"kept": self.kept, "best_loss": None if BEST not in self.kept else self._best_loss}

    def load_state_dict(self, state: ManagerState, extended: bool) -> None:
        self.kept = state["kept"]
        if extended:
            self.kept.pop(BEFORE_DECAY, None)  # the decay now begins later
        self._best_loss = math.inf if state["best_loss"] is None else state["best_loss"]
        self.last_step, self._saved_at = self._clock.usage.steps, self._clock.usage


def _start_thread(write: Callable[[], None], outcome: Future[float]) -> None:
    """A daemon, unlike an executor's, so that a disk that hangs cannot keep the process alive."""

    def run() -> None:
        start = time.perf_counter()
        try:
            write()
        except BaseException as error:  # for the main thread to raise
            outcome.set_exception(error)
        else:
            outcome.set_result(time.perf_counter() - start)

    threading.Thread(target=run, name="checkpoint", daemon=True).start()
