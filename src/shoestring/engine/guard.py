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
    def __init__(self, settings: RecoverySettings, can_roll_back: bool) -> None:
        self.state = GuardState()
        self.response: Response = "apply"  # to the latest update
        self._stops, self._spike = settings.policy == "stop", settings.spike
        self._max_skips = settings.max_skips if not self._stops else 0
        self._skips = "skip" in settings.policy
        may_roll_back = "rollback" in settings.policy and can_roll_back
        self._max_rollbacks = settings.max_rollbacks if may_roll_back else 0
        self._stop_above = settings.stop_above
        self._stop_after = math.inf if self._stop_above is None else settings.stop_after

    def load(self, state: GuardState) -> None:
        self.state = state

    def forget_losses(self) -> None:
        """Expect another level of loss from here on, as when the rate returns to its peak."""
        self.state.samples = 0

    def check(
        self, plan: UpdatePlan, loss: float, norm: float, optimizers: Optimizers, loss_scale: float
    ) -> Problem | None:
        """Why this update must be skipped, if it must."""
        problem = self._problem(loss, norm, plan.length)
        if problem and not optimizers.is_finite():
            problem = "weights"
        if problem == "gradients" and loss_scale > 1:  # routine in fp16: a lower scale is the cure
            problem, self.response = "overflow", "skip"
        else:
            self.response = self.respond(problem) if problem else "apply"
        if self.response != "apply":
            return problem
        self._note_good(plan.step, loss, plan.length)
        return None

    def _problem(self, loss: float, gradient_norm: float, length: int) -> Problem | None:
        state, deviations = self.state, self._spike
        if not math.isfinite(loss):
            return "loss"
        if not math.isfinite(gradient_norm):
            return "gradients"
        if deviations is None or state.samples < _MIN_SAMPLES or length != state.length:
            return None
        excess = max(_MIN_SPIKE, abs(state.mean) / 2, deviations * state.variance**0.5)
        return "spike" if loss > state.mean + excess else None

    def respond(self, problem: Problem) -> Response:
        state = self.state
        state.bad_in_a_row += 1
        state.last_problem = problem
        if self._skips and problem != "weights" and state.bad_in_a_row <= self._max_skips:
            return "skip"
        if state.roll_backs < self._max_rollbacks:
            return "roll_back"
        if problem == "spike" and not self._stops:
            state.samples = 0  # no remedy helped, so this is just how the data is now
            return "apply"
        return "stop"

    def _note_good(self, step: int, loss: float, length: int) -> None:
        """The weights of `step` gave this loss, and its update was applied."""
        state = self.state
        state.samples = state.samples + 1 if length == state.length else 1
        weight, change = 1 / min(state.samples, _WINDOW), loss - state.mean
        state.mean += weight * change
        state.variance = (1 - weight) * (state.variance + weight * change * change)
        state.length, state.bad_in_a_row, state.proven_step = length, 0, step
        state.good += 1
        if state.good % _UPDATES_PER_ROLLBACK == 0:
            state.roll_backs = max(0, state.roll_backs - 1)

    def note_roll_back(self, step: int, then: GuardState) -> None:
        """At `step`, the weights went back to a checkpoint whose guard state was `then`."""
        losses = (then.mean, then.variance, then.samples, then.length)
        self.state = GuardState(*losses, roll_backs=self.state.roll_backs + 1, proven_step=step)

    def is_hopeless(self, progress: float) -> bool:
        is_judged = progress >= self._stop_after and self.state.samples > 0
        return is_judged and self.state.mean > (self._stop_above or 0)

    def has_recovered(self) -> bool:
        """At the end of the budget: is there reason to trust the weights?"""
        state = self.state
        if state.bad_in_a_row and state.last_problem != "spike":
            return state.bad_in_a_row < min(2, state.good)
        return not state.roll_backs or state.good > self._max_skips
