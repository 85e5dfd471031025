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
from shoestring.store.checkpoints import Checkpoints, copy_to_host
from shoestring.store.state import Checkpoint, ManagerState
from shoestring.utils.files import remove

log = logging.getLogger(__name__)

# The reasons to spare a checkpoint from pruning.
BEFORE_DECAY = "before_decay"
BEST = "best"

_KEPT_WHILE_RUNNING = 3
_MIN_SECONDS = 5.0  # between saves
_WORK_PER_SAVE = 100  # so that saving takes a hundredth of the time at most
_WORK_PER_WRITE = 4  # so that the disk is mostly idle, and a save on request seldom waits
_GROWTH_AFTER_START = 3  # of a checkpoint's size, since the first has no optimizer state


class _Write(NamedTuple):
    """A checkpoint that has been begun, and not yet reported."""

    progress: float
    usage: Usage
    stall: float  # seconds for which training has waited
    outcome: Future[float]  # the seconds that went by in the background


class CheckpointManager:
    """Decides when a run saves, writes its checkpoints, and finds the one to go back to.

    Every process must call the methods that save or load, though only the main one writes.
    """

    def __init__(
        self, checkpoints: Checkpoints, settings: Settings, clock: Clock, group: ProcessGroup
    ) -> None:
        self.checkpoints = checkpoints
        self.last_step: int | None = None
        self.kept: dict[str, int] = {}  # steps that pruning spares, by the reason why
        self.save_seconds = 0.0  # that a save is expected to take, until it is on the disk
        self._stall_seconds = 0.0  # the part of them for which training waits
        self._settings = settings.checkpoint
        self._evaluates = settings.eval.enabled
        self._decay_start = decay_start(settings.schedule)
        self._clock = clock
        self._group = group
        self._write: _Write | None = None
        self._best_loss = math.inf
        self._saved_at = clock.usage

    def is_due(self, before: Usage) -> bool:
        """Tell whether to save now. `before` is the usage from before the latest update."""
        clock = self._clock
        step = clock.usage.steps
        is_enabled = self._settings.enabled
        if is_enabled and BEFORE_DECAY not in self.kept and clock.progress >= self._decay_start:
            self.kept[BEFORE_DECAY] = step
            return True
        if step in clock.forced_saves or self.kept.get(BEST) == step:
            return True
        if not is_enabled:
            return False
        if self.last_step is None:
            return True
        if step < max(clock.forced_saves, default=0):
            return False
        if self._settings.every:
            return clock.crossed(self._settings.every, before)
        interval = max(
            _MIN_SECONDS, _WORK_PER_SAVE * self._stall_seconds, _WORK_PER_WRITE * self.save_seconds
        )
        return self._write is None and clock.usage.seconds - self._saved_at.seconds >= interval

    def note_score(self, loss: float) -> None:
        """Mark the present step as the one to keep, if its held-out loss is the best so far."""
        settings = self._settings
        needs_best = settings.keep_best or (settings.enabled and settings.export_best)
        if needs_best and loss < self._best_loss:
            self._best_loss = loss
            self.kept[BEST] = self._clock.usage.steps

    def begin_save(self, gather: Callable[[], Checkpoint], in_background: bool) -> None:
        """Write the state that `gather` returns. The save before it must have been finished."""
        assert self._write is None
        start = time.perf_counter()
        clock = self._clock
        step = clock.usage.steps
        spared = [*self.kept.values(), *clock.forced_saves]
        outcome = Future[float]()
        state = gather()

        @reporting_shortage()
        def write() -> None:
            self.checkpoints.save(step, state)
            self.checkpoints.prune(self._count_to_keep(), spared)

        with sharing_shortage(self._group):
            if self._group.is_main and in_background:
                state = copy_to_host(state)
                _write_in_background(write, outcome)
            else:
                if self._group.is_main:
                    write()
                outcome.set_result(0.0)
        stall = self._group.broadcast(time.perf_counter() - start)
        self._write = _Write(clock.progress, clock.usage, stall, outcome)
        self.save_seconds = max(self.save_seconds, stall)
        self.last_step = step
        self._saved_at = clock.usage

    def _count_to_keep(self) -> int | None:
        """Return how many of the latest checkpoints pruning leaves, or None for all."""
        keep = self._settings.keep
        if keep == "all":
            return None
        return keep or _KEPT_WHILE_RUNNING

    def finish_save(self, wait: bool) -> Saved | None:
        """Return the save that has now reached the disk, if any. A failure is raised in all."""
        start = time.perf_counter()
        write = self._write
        if write is None:
            return None
        if not wait and not self._group.broadcast(write.outcome.done()):
            return None
        self._write = None
        background = self._group.on_main(write.outcome.result)
        waited = time.perf_counter() - start
        step = write.usage.steps
        growth = 1 if step else _GROWTH_AFTER_START
        self._stall_seconds = growth * write.stall
        self.save_seconds = growth * (write.stall + background)
        return Saved(write.progress, write.usage, self.checkpoints.path(step), write.stall + waited)

    def keep_one(self, best_step: int | None) -> None:
        """Delete all of a finished run's checkpoints but one, unless the settings ask for more.

        It is the latest from which the run can be extended, and its model be trained again.
        """
        steps = self.checkpoints.steps()
        if self._user_keeps_checkpoints() or not steps:
            return
        useful = [step for step in (self.kept.get(BEFORE_DECAY), best_step) if step in steps]
        spared = min(useful, default=steps[-1])
        for step in steps:
            if step != spared:
                remove(self.checkpoints.path(step))

    def _user_keeps_checkpoints(self) -> bool:
        """Tell whether the settings ask for checkpoints for their own sake."""
        settings = self._settings
        if settings.keep_best and self._evaluates:
            return True
        return bool(settings.keep or (settings.enabled and settings.every))

    def close(self) -> None:
        """Wait for a write, so that it does not outlast the folder's lock. Ctrl-C does not wait."""
        if self._write is None or isinstance(sys.exception(), KeyboardInterrupt):
            return
        if error := self._write.outcome.exception():
            log.warning(str(error))

    def load_latest(self) -> tuple[int, Checkpoint] | None:
        """Return the latest intact checkpoint, with its step."""
        start = time.perf_counter()
        found = self._load_first(lambda steps: steps[::-1])
        # Until there has been a save, the time of loading is a fair guess at its time.
        self.save_seconds = self._group.broadcast(time.perf_counter() - start)
        self._stall_seconds = self.save_seconds
        return found

    def load_good(self, proven_step: int) -> tuple[int, Checkpoint] | None:
        """Return the latest checkpoint up to `proven_step` or, failing that, the oldest."""
        return self._load_first(
            lambda steps: sorted(steps, key=lambda s: (s > proven_step, abs(s - proven_step)))
        )

    def load_better_than(self, loss: float) -> tuple[int, Checkpoint] | None:
        """Return the checkpoint with the best held-out loss, if that is under `loss`."""
        if BEST not in self.kept or loss <= self._best_loss:
            return None
        return self._load_first(lambda steps: [step for step in steps if step == self.kept[BEST]])

    def _load_first(self, order: Callable[[list[int]], list[int]]) -> tuple[int, Checkpoint] | None:
        """Return the first intact checkpoint in that order of steps. The main process finds it."""
        group = self._group
        checkpoints = self.checkpoints
        found = None
        with group.barrier():
            if group.is_main:
                found = checkpoints.load_first(order(checkpoints.steps()))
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
        if BEST not in self.kept:
            return {"kept": self.kept, "best_loss": None}
        return {"kept": self.kept, "best_loss": self._best_loss}

    def load_state_dict(self, state: ManagerState, extended: bool) -> None:
        self.kept = state["kept"]
        if extended:
            self.kept.pop(BEFORE_DECAY, None)  # the decay now begins later
        self._best_loss = math.inf
        if state["best_loss"] is not None:
            self._best_loss = state["best_loss"]
        self.last_step = self._clock.usage.steps
        self._saved_at = self._clock.usage


def _write_in_background(write: Callable[[], None], outcome: Future[float]) -> None:
    """Call `write` in a thread, and put its seconds or its error in `outcome`."""

    def run() -> None:
        start = time.perf_counter()
        try:
            write()
        except BaseException as error:  # for the main thread to raise
            outcome.set_exception(error)
        else:
            outcome.set_result(time.perf_counter() - start)

    # A daemon, unlike an executor's thread, so that a disk that hangs cannot keep us alive.
    threading.Thread(target=run, name="checkpoint", daemon=True).start()
