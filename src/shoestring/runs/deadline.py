"""Limits on one command, as opposed to the run: --pause-after and --deadline."""

import logging
import math
import time
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice, takewhile
from typing import Any

from shoestring.engine.loop import Loop
from shoestring.events import Event, Started, Updated, Usage
from shoestring.protocols import Part
from shoestring.settings.request import Request
from shoestring.utils.signals import Control
from shoestring.utils.units import Amount, format_count, format_duration, parse_budget

log = logging.getLogger(__name__)

_EXIT_SECONDS = 3.0  # for Python to start and end, and for the sample text
_SCORING_SHARE = 0.05  # most of the time left that the final evaluation may take
_COMPILE_SECONDS = 300  # with less time than this, a slow compile could eat most of it


class Pause:
    """An observer that asks for a stop once this command has used so much, set-up included."""

    def __init__(self, after: Amount, began: float, control: Control) -> None:
        self._after, self._began, self._control = after, began, control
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
        self.allowed, self._end = allowed, began + allowed.size
        self._warned = False

    def seconds_left(self) -> float:
        return self._end - time.time() - _EXIT_SECONDS

    def for_sizing(self, request: Request) -> Request:
        """The request with the time that there really is, to choose a model that suits it."""
        budget, left = request.settings.required_budget(), max(1.0, self.seconds_left())
        if request.settings.task.name and "task.folds" not in request.given:
            request = request.fixing({"task.folds": 1})  # only the last fit could be cut short
        if request.settings.compile == "auto" and not self.allows_compiling():
            request = request.fixing({"compile": False})
        if budget.unit != "seconds" and request.settings.schedule.name == "trapezoid":
            # Sizing would shorten it for the whole budget, of which little may be spent.
            request = request.fixing({"schedule.cooldown": request.settings.schedule.cooldown})
        if budget.unit == "seconds" and not request.settings.prices and budget.size > 0.75 * left:
            return request.fixing({"budget": str(parse_budget(f"{0.75 * left:.1f}s"))})
        return request

    def allows_compiling(self) -> bool:
        return self.seconds_left() >= _COMPILE_SECONDS

    def attach(self, loop: Loop) -> None:
        """Time a little scoring, to know how much to set aside for the end."""
        self._loop, self._scoring_seconds = loop, 0.0
        validation = loop.validation
        if validation is None:
            return
        some = loop.settings.eval.batch * loop.group.world_size
        for _ in range(2 if loop.core.hardware.is_accelerator else 1):  # the first loads kernels
            start = time.perf_counter()
            if (trial := loop.score("the deadline's trial evaluation", some)) is None:
                break
        most = None  # without a trial, scoring simply ends when the time is up
        if trial:
            each = 1.25 * (time.perf_counter() - start) / trial.examples
            fit = loop.group.broadcast(max(0.0, _SCORING_SHARE * self.seconds_left() / each))
            most = max(trial.examples, int(fit))
            sizes = (size for _, size in validation(loop.settings.eval.max_examples))
            if most < (whole := sum(sizes)):
                log.info(
                    f"To keep the deadline, {most:,} of {whole:,} held-out examples are scored."
                )
            self._scoring_seconds = each * min(most, whole)

        def in_time(limit: int | None, part: Part = "all") -> Iterator[tuple[Any, int]]:
            batches = iter(validation(min(filter(None, (most, limit)), default=None), part))
            yield from islice(batches, 1)
            yield from takewhile(lambda _: self.seconds_left() > self._writing_seconds(), batches)

        loop.replace_validation(in_time)

    def __call__(self, event: Event) -> None:
        clock, now = self._loop.clock, time.time()
        if isinstance(event, Started):
            self._start_time, self._start_spent = now, clock.spent
        elif isinstance(event, Updated):
            elapsed = now - self._start_time
            left = self.seconds_left() - self._scoring_seconds - 2 * self._writing_seconds()
            if elapsed >= 0.03 * left:  # any sooner, the pace is a guess
                pace = (clock.spent - self._start_spent) / elapsed
                fits = max(0.0, left - event.cost.seconds) * pace
                whole = math.floor(fits) if clock.budget.unit == "steps" else fits
                total = min(clock.budget.size, clock.spent + whole)
                self._loop.control.cut_budget(total)
                self._warn_once(total)

    def _writing_seconds(self) -> float:
        return 2 * self._loop.recovery.save_seconds

    def _warn_once(self, total: float) -> None:
        budget = self._loop.clock.budget
        if total < budget.size and not self._warned:
            self._warned, timed = True, budget.unit == "seconds"
            about = format_duration(total) if timed else f"{format_count(total)} {budget.unit}"
            log.warning(f"The deadline cuts the budget from {budget} to about {about}.")
