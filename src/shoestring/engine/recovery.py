"""Saving, resuming, and rolling back when the guard says so."""

import logging
from collections.abc import Iterator
from dataclasses import asdict, dataclass

from shoestring.budget.clock import Clock
from shoestring.distributed.device import Hardware
from shoestring.engine.guard import GuardState, Response
from shoestring.engine.step import Step
from shoestring.events import Event, RolledBack, Usage
from shoestring.store.manager import BEST, CheckpointManager
from shoestring.store.rng import rng_states, set_rng_states
from shoestring.store.state import Checkpoint

log = logging.getLogger(__name__)


@dataclass
class TrainState:
    """All that changes during a run."""

    step: Step
    clock: Clock
    cursor: int = 0  # examples read so far


def saves_in_background(hardware: Hardware) -> bool:
    """Tell whether a thread writes the checkpoints. On a CPU it would slow the timed updates."""
    return hardware.is_accelerator


class Recovery:
    """Saves and restores a run's state. Without a `manager`, there is nothing to go back to.

    The methods that yield events do their work as they are iterated.
    """

    def __init__(self, state: TrainState, manager: CheckpointManager | None) -> None:
        self._state = state
        self._clock = state.clock
        self._core = state.step.core
        self._guard = state.step.core.guard
        self._manager = manager
        self.has_diverged = False

    @property
    def save_seconds(self) -> float:
        """Return the seconds that a save is expected to take."""
        if self._manager is None:
            return 0.0
        return self._manager.save_seconds

    def resume(self) -> int | None:
        """Load the latest intact checkpoint, and return its step."""
        if self._manager is None:
            return None
        found = self._manager.load_latest()
        if found is None:
            return None
        step, checkpoint = found
        hardware = self._core.hardware
        self._state.step.load_state_dict(checkpoint["updater"])
        self._state.cursor = checkpoint["cursor"]
        self._clock.load_state_dict(checkpoint["clock"])
        self._guard.load(GuardState(**checkpoint["guard"]))
        is_extended = checkpoint["clock"]["budget"] != self._clock.budget.size
        self._manager.load_state_dict(checkpoint["saver"], is_extended)
        if hardware.group.rank < len(checkpoint["random"]):  # a new rank keeps its own seed
            set_rng_states(checkpoint["random"][hardware.group.rank], hardware.device)
        return step

    def is_save_due(self, before: Usage) -> bool:
        """Tell whether to save now, which is never right after a bad update."""
        if self._manager is None or self._guard.state.bad_in_a_row:
            return False
        return self._manager.is_due(before)

    def note_score(self, loss: float) -> None:
        """Have the present weights kept, if this held-out loss is the best so far."""
        if self._manager:
            self._manager.note_score(loss)

    @property
    def has_best(self) -> bool:
        """Tell whether a checkpoint is kept for its held-out loss."""
        return self._manager is not None and BEST in self._manager.kept

    def restore_better_than(self, loss: float) -> int | None:
        """Load the best weights if they scored under `loss`, and return their step."""
        if self._manager is None:
            return None
        found = self._manager.load_better_than(loss)
        if found is None:
            return None
        step, checkpoint = found
        log.info(f"The last weights score worse than those of step {step:,}, which are kept.")
        self._core.optimizers.load_eval_state(checkpoint["updater"])
        return step

    def keep_one_checkpoint(self, best_step: int | None) -> None:
        """Delete the checkpoints that a finished run can spare."""
        if self._manager:
            self._manager.keep_one(best_step)

    def save(self) -> Iterator[Event]:
        """Save any new steps, if the weights are finite. `finish_save` ends a background save."""
        if self._has_unsaved_steps():
            yield from self.check_weights()
            yield from self._write()

    def save_before_failing(self) -> Iterator[Event]:
        """Save and wait for the disk, and tell the user where the run will go on."""
        yield from self.save()
        yield from self.finish_save()
        if self._manager and self._manager.last_step:
            step = self._manager.last_step
            log.warning(f"The run is saved at step {step:,}. The same command goes on from there.")

    def finish_save(self, wait: bool = True) -> Iterator[Event]:
        """Yield `Saved` for a save that has reached the disk, and `wait` for one under way."""
        if self._manager and (saved := self._manager.finish_save(wait)):
            yield saved

    def close(self) -> None:
        """Wait for any write in the background."""
        if self._manager:
            self._manager.close()

    def check_weights(self) -> Iterator[Event]:
        """Roll back or stop if the weights are not finite."""
        if not self._core.optimizers.is_finite():
            yield from self.respond(self._guard.respond("weights"))

    def respond(self, response: Response) -> Iterator[Event]:
        """Carry out the guard's response, if it is to stop or to roll back."""
        if response == "stop":
            self.has_diverged = True
        elif response == "roll_back":
            yield from self._roll_back()
            yield from self._write()

    def give_up(self) -> Iterator[Event]:
        """End the run as diverged, with the last good weights if there are any."""
        self.has_diverged = True
        yield from self._roll_back()

    def _roll_back(self) -> Iterator[Event]:
        """Load the last weights known to be good. The clock and the data are not rewound."""
        yield from self.finish_save()
        self._core.optimizers.zero_grad()
        clock = self._clock
        found = None
        if self._manager:
            found = self._manager.load_good(self._guard.state.proven_step)
        if found is None:
            self.has_diverged = True
            return
        step, checkpoint = found
        self._state.step.load_state_dict(checkpoint["updater"])
        self._guard.note_roll_back(clock.usage.steps, GuardState(**checkpoint["guard"]))
        yield RolledBack(clock.progress, clock.usage, step)

    def _has_unsaved_steps(self) -> bool:
        if self._manager is None or self.has_diverged:
            return False
        return self._manager.last_step != self._clock.usage.steps

    def _write(self) -> Iterator[Event]:
        """Write a checkpoint of any new steps, without checking the weights."""
        if self._manager is None or not self._has_unsaved_steps():
            return
        yield from self.finish_save()
        in_background = saves_in_background(self._core.hardware)
        self._manager.begin_save(self._gather_checkpoint, in_background)
        if not in_background:
            yield from self.finish_save()

    def _gather_checkpoint(self) -> Checkpoint:
        """Return the run's state, which is whole only in the main process. All must call."""
        assert self._manager is not None
        hardware = self._core.hardware
        return {
            "updater": self._state.step.state_dict(),
            "clock": self._clock.state_dict(),
            "cursor": self._state.cursor,
            "guard": asdict(self._guard.state),
            "saver": self._manager.state_dict(),
            "random": hardware.group.all_gather(rng_states(hardware.device)),
        }
