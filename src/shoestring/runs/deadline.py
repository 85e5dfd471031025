"""Limits on one command, as opposed to the run: --pause-after and --deadline."""

import logging
import math
import time
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from shoestring.engine.loop import Loop
from shoestring.events import Event, Started, Updated, Usage
from shoestring.protocols import Part, Validation
from shoestring.settings.request import Request
from shoestring.utils.signals import Control
from shoestring.utils.units import Amount, format_count, format_duration, parse_budget

log = logging.getLogger(__name__)

_EXIT_SECONDS = 3.0  # for Python to start and end, and for the sample text
_SCORING_SHARE = 0.05  # most of the time left that the final evaluation may take
_COMPILE_SECONDS = 300  # with less time than this, a slow compile could eat most of it
_TRAINING_SHARE = 0.75  # of the time left, for which a model is sized
_SCORING_MARGIN = 1.25  # on the time that a trial evaluation took
_LEAST_OBSERVED = 0.03  # of the time left; with less training than that, the pace is a guess


class Pause:
    """An observer that asks for a stop once this command has used so much, set-up included."""

    def __init__(self, after: Amount, began: float, control: Control) -> None:
        self._after = after
        self._began = began
        self._control = control
        self._used = Usage()

    def __call__(self, event: Event) -> None:
        if isinstance(event, Updated):
            self._used += event.cost
            used = replace(self._used, seconds=time.time() - self._began)
            if getattr(used, self._after.unit) >= self._after.size:
                self._control.request_stop()


class Deadline:
    """An observer that cuts the budget to what will fit. It counts real time, sleep and all."""

    def __init__(self, allowed: Amount, began: float) -> None:
        self.allowed = allowed
        self._end = began + allowed.size
        self._scoring_seconds = 0.0  # to set aside for the final evaluation
        self._has_warned = False

    def seconds_left(self) -> float:
        """Return the seconds that are left for work, before the process must begin to exit."""
        return self._end - time.time() - _EXIT_SECONDS

    def allows_compiling(self) -> bool:
        return self.seconds_left() >= _COMPILE_SECONDS

    def limit_request(self, request: Request) -> Request:
        """Return the request with the time that there really is, for planning to size a run by."""
        request = replace(request, has_deadline=True)
        if request.settings.compile == "auto" and not self.allows_compiling():
            request = request.override({"compile": False}, "deadline")
        budget = request.settings.required_budget()
        seconds = _TRAINING_SHARE * max(1.0, self.seconds_left())
        if budget.unit == "seconds" and not request.settings.prices and budget.size > seconds:
            return request.override({"budget": str(parse_budget(f"{seconds:.1f}s"))}, "deadline")
        return request

    def attach(self, loop: Loop) -> None:
        """Begin to watch a loop, and limit its evaluations to the time that there is."""
        self._loop = loop
        validation = loop.validation
        if validation is None:
            return
        most = self._plan_scoring(validation)

        def in_time(limit: int | None, part: Part = "all") -> Iterator[tuple[Any, int]]:
            lowest_limit = min(filter(None, (most, limit)), default=None)
            for number, batch in enumerate(validation(lowest_limit, part)):
                if number > 0 and self.seconds_left() <= self._writing_seconds():
                    return
                yield batch

        loop.replace_validation(in_time)

    def _plan_scoring(self, validation: Validation) -> int | None:
        """Set time aside for the final evaluation, and return how many examples it may score."""
        loop = self._loop
        trial = self._time_trial_evaluation()
        if trial is None:
            return None  # scoring then simply ends when the time is up
        examples, seconds = trial
        seconds_each = _SCORING_MARGIN * seconds / examples
        affordable = max(0.0, _SCORING_SHARE * self.seconds_left() / seconds_each)
        most = max(examples, int(loop.group.broadcast(affordable)))
        whole = sum(size for _, size in validation(loop.settings.eval.max_examples))
        if most < whole:
            log.info(f"To keep the deadline, {most:,} of {whole:,} held-out examples are scored.")
        self._scoring_seconds = seconds_each * min(most, whole)
        return most

    def _time_trial_evaluation(self) -> tuple[int, float] | None:
        """Return the examples and seconds of scoring one batch, or None if memory runs out."""
        loop = self._loop
        limit = loop.settings.eval.batch * loop.group.world_size
        score = partial(loop.score, "the deadline's trial evaluation", limit)
        if loop.core.hardware.is_accelerator and score() is None:  # the first call loads kernels
            return None
        start = time.perf_counter()
        scores = score()
        if scores is None:
            return None
        return scores.examples, time.perf_counter() - start

    def __call__(self, event: Event) -> None:
        if isinstance(event, Started):
            self._start_time = time.time()
            self._start_spent = self._loop.clock.spent
        elif isinstance(event, Updated):
            self._cut_budget(event.cost.seconds)

    def _cut_budget(self, update_seconds: float) -> None:
        """Aim the clock at as much as can be spent in time, at this command's pace so far."""
        clock = self._loop.clock
        elapsed = time.time() - self._start_time
        left = self.seconds_left() - self._scoring_seconds - 2 * self._writing_seconds()
        if elapsed < _LEAST_OBSERVED * left:
            return
        pace = (clock.spent - self._start_spent) / elapsed
        affordable = max(0.0, left - update_seconds) * pace
        if clock.budget.unit == "steps":
            affordable = math.floor(affordable)
        total = min(clock.budget.size, clock.spent + affordable)
        self._loop.control.cut_budget(total)
        self._warn_once(total)

    def _writing_seconds(self) -> float:
        """Return the seconds to allow for writing a checkpoint or the model: twice the expected."""
        return 2 * self._loop.recovery.save_seconds

    def _warn_once(self, total: float) -> None:
        """Tell the user, the first time that the total falls short of the budget."""
        budget = self._loop.clock.budget
        if total >= budget.size or self._has_warned:
            return
        self._has_warned = True
        if budget.unit == "seconds":
            about = format_duration(total)
        else:
            about = f"{format_count(total)} {budget.unit}"
        log.warning(f"The deadline cuts the budget from {budget} to about {about}.")
