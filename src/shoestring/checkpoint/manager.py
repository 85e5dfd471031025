"""When to save, and which checkpoints to keep."""

import math
import time
from collections.abc import Callable
from pathlib import Path

from shoestring.budget.clock import Clock
from shoestring.budget.schedules import decay_start
from shoestring.checkpoint.state import Checkpoint, ManagerState
from shoestring.checkpoint.store import Checkpoints
from shoestring.distributed.group import ProcessGroup
from shoestring.errors import ShoestringError
from shoestring.events import Usage
from shoestring.settings.schema import Settings

_WORK_PER_SAVE, _MIN_SECONDS = 100, 5.0  # so saving takes a hundredth of the time at most
BEFORE_DECAY, BEST = "before_decay", "best"


class CheckpointManager:
    def __init__(
        self, checkpoints: Checkpoints, settings: Settings, clock: Clock, group: ProcessGroup
    ) -> None:
        self.checkpoints, self._group = checkpoints, group
        self.last_step: int | None = None
        self.kept: dict[str, int] = {}  # steps that pruning spares, by the reason why
        self.save_seconds = 0.0  # that a save is expected to take
        self._clock, self._enabled = clock, settings.checkpoint.enabled
        self._every = settings.checkpoint.every if self._enabled else None
        keep = settings.checkpoint.keep
        self._keep = None if keep == "all" else keep
        self._keeps_best = settings.eval.enabled and (
            settings.checkpoint.keep_best or (self._enabled and settings.checkpoint.export_best)
        )
        self._decay_start = decay_start(settings.schedule)
        self._best_loss = math.inf
        self._saved_at = clock.usage

    def is_due(self, before: Usage) -> bool:
        """Asked at the start, and after each update with the usage from before it."""
        clock, step = self._clock, self._clock.usage.steps
        if step in self._clock.forced_saves or self.kept.get(BEST) == step:
            return True
        if not self._enabled:
            return False
        if BEFORE_DECAY not in self.kept and clock.progress >= self._decay_start:
            self.kept[BEFORE_DECAY] = step
            return True
        if self.last_step is None:
            return True
        if step < max(self._clock.forced_saves, default=0):
            return False
        if self._every:
            return clock.crossed(self._every, before)
        waited = clock.usage.seconds - self._saved_at.seconds
        return waited >= max(_MIN_SECONDS, _WORK_PER_SAVE * self.save_seconds)

    def note_score(self, loss: float) -> None:
        if self._keeps_best and loss < self._best_loss:
            self._best_loss, self.kept[BEST] = loss, self._clock.usage.steps

    def save(self, state: Checkpoint) -> tuple[Path, float]:
        """Returns its folder, and the seconds that it took."""
        start, step = time.perf_counter(), self._clock.usage.steps
        spared = [*self.kept.values(), *self._clock.forced_saves]

        def write() -> float:
            self.checkpoints.save(step, state)
            self.checkpoints.prune(self._keep, spared)
            return time.perf_counter() - start

        seconds = self._group.on_main(write)
        self.save_seconds = seconds * (1 if step else 3)  # at first there is no optimizer state
        self.last_step, self._saved_at = step, self._clock.usage
        return self.checkpoints.path(step), seconds

    def load_latest(self) -> tuple[int, Checkpoint] | None:
        start, found = time.perf_counter(), self._load_first(lambda steps: steps[::-1])
        # A fair guess, until there is a save.
        self.save_seconds = self._group.broadcast(time.perf_counter() - start)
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
