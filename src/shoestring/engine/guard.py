"""Detecting NaNs and loss spikes, and choosing whether to skip, roll back or stop."""

import math
from dataclasses import dataclass
from typing import Literal

from shoestring.engine.optimizers import Optimizers
from shoestring.events import Problem, UpdatePlan
from shoestring.settings.schema import RecoverySettings

Response = Literal["apply", "skip", "roll_back", "stop"]

_WINDOW = 50  # updates that the running mean and variance of the loss reach back
_MIN_SAMPLES = 20  # updates before they are trusted
_MIN_SPIKE = 2.0  # nats; a very steady loss would otherwise make any step a spike
_UPDATES_PER_ROLLBACK = 1000  # good updates that earn one roll-back again


@dataclass
class GuardState:
    """What the guard remembers. Checkpoints store it."""

    mean: float = 0.0
    variance: float = 0.0
    samples: int = 0
    length: int = 0  # of the rows that the mean describes
    bad_in_a_row: int = 0
    last_problem: Problem | None = None
    good: int = 0  # since the start, or the last roll-back
    roll_backs: int = 0
    proven_step: int = 0  # the latest whose weights then gave a normal loss


class DivergenceGuard:
    """Watches each update's loss and gradients, and decides what to do about a bad one."""

    def __init__(self, settings: RecoverySettings, can_roll_back: bool) -> None:
        self.state = GuardState()
        self.response: Response = "apply"  # to the latest update
        self._settings = settings
        self._stops = settings.policy == "stop"
        self._skips = "skip" in settings.policy
        self._rolls_back = "rollback" in settings.policy and can_roll_back

    def load(self, state: GuardState) -> None:
        self.state = state

    def forget_losses(self) -> None:
        """Expect another level of loss from here on, as when the rate returns to its peak."""
        self.state.samples = 0

    def check(
        self, plan: UpdatePlan, loss: float, norm: float, optimizers: Optimizers, loss_scale: float
    ) -> Problem | None:
        """Set `response` for this update, and return the reason if it must not be applied."""
        problem = self._find_problem(loss, norm, plan.length)
        if problem and not optimizers.is_finite():
            problem = "weights"
        if problem is None:
            self.response = "apply"
        elif problem == "gradients" and loss_scale > 1:
            problem = "overflow"  # routine in fp16, where a lower scale is the cure
            self.response = "skip"
        else:
            self.response = self.respond(problem)
        if self.response != "apply":
            return problem
        self._note_good(plan.step, loss, plan.length)
        return None

    def _find_problem(self, loss: float, gradient_norm: float, length: int) -> Problem | None:
        """Return what is wrong with an update's loss or gradients, if anything."""
        if not math.isfinite(loss):
            return "loss"
        if not math.isfinite(gradient_norm):
            return "gradients"
        state = self.state
        deviations = self._settings.spike
        if deviations is None or state.samples < _MIN_SAMPLES or length != state.length:
            return None
        excess = max(_MIN_SPIKE, abs(state.mean) / 2, deviations * state.variance**0.5)
        if loss > state.mean + excess:
            return "spike"
        return None

    def respond(self, problem: Problem) -> Response:
        """Count a problem, and return the mildest remedy that the settings still allow."""
        state = self.state
        state.bad_in_a_row += 1
        state.last_problem = problem
        if self._skips and problem != "weights" and state.bad_in_a_row <= self._settings.max_skips:
            return "skip"
        if self._rolls_back and state.roll_backs < self._settings.max_rollbacks:
            return "roll_back"
        if problem == "spike" and not self._stops:
            state.samples = 0  # no remedy helped, so this is just how the data is now
            return "apply"
        return "stop"

    def _note_good(self, step: int, loss: float, length: int) -> None:
        """Record that the weights of `step` gave this loss, and that its update is applied."""
        state = self.state
        if length != state.length:  # rows of another length have another level of loss
            state.samples = 0
            state.length = length
        state.samples += 1
        weight = 1 / min(state.samples, _WINDOW)
        change = loss - state.mean
        state.mean += weight * change
        state.variance = (1 - weight) * (state.variance + weight * change * change)
        state.bad_in_a_row = 0
        state.proven_step = step
        state.good += 1
        if state.good % _UPDATES_PER_ROLLBACK == 0:
            state.roll_backs = max(0, state.roll_backs - 1)

    def note_roll_back(self, step: int, then: GuardState) -> None:
        """Record that at `step` the weights went back to a checkpoint with the state `then`."""
        self.state = GuardState(
            mean=then.mean,
            variance=then.variance,
            samples=then.samples,
            length=then.length,
            roll_backs=self.state.roll_backs + 1,
            proven_step=step,
        )

    def is_hopeless(self, progress: float) -> bool:
        """Tell whether the loss is still over `recovery.stop_above` when it is time to judge."""
        limit = self._settings.stop_above
        if limit is None or progress < self._settings.stop_after:
            return False
        return self.state.samples > 0 and self.state.mean > limit

    def has_recovered(self) -> bool:
        """Tell whether the weights can be trusted, at the end of the budget."""
        state = self.state
        if state.bad_in_a_row and state.last_problem != "spike":
            return state.bad_in_a_row == 1 and state.good > 1  # one bad batch can be chance
        if not state.roll_backs:
            return True
        if self._stops:
            return state.good > 0
        return state.good > self._settings.max_skips
