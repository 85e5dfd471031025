"""A clock that reads from an earlier run's log, so that a timed run can be repeated exactly."""

from collections.abc import Iterable
from dataclasses import replace
from itertools import chain, pairwise
from typing import Any

from shoestring.budget.clock import Clock
from shoestring.events import UpdatePlan, Usage
from shoestring.settings.schema import Settings
from shoestring.settings.units import Amount


class ReplayClock(Clock):
    def __init__(self, budget: Amount, updates: Iterable[dict[str, Any]]) -> None:
        """`updates` are that run's lines of metrics.jsonl, one for each step.

        Only two are held at a time, so going back to an earlier step iterates over them again.
        """
        super().__init__(budget)
        self._updates = updates
        self._rewind()

    @property
    def progress(self) -> float:
        return self._last_and_next()[0]["progress"]

    @property
    def exhausted(self) -> bool:
        return not self._last_and_next()[1]

    def next_plan(self, settings: Settings) -> UpdatePlan:
        return UpdatePlan(self.usage.steps, **self._last_and_next()[1]["plan"])

    def charge(self, cost: Usage, rows: int) -> Usage:
        seconds = self._last_and_next()[1]["seconds"] - self.usage.seconds
        return super().charge(replace(cost, seconds=seconds), rows)

    def _rewind(self) -> None:
        self._pairs = pairwise(chain([{"progress": 0.0}], self._updates, [{}]))
        self._step, self._pair = 0, next(self._pairs)

    def _last_and_next(self) -> tuple[dict[str, Any], dict[str, Any]]:
        if self.usage.steps < self._step:
            self._rewind()
        while self._step < self.usage.steps:
            self._step, self._pair = self._step + 1, next(self._pairs, self._pair)
        return self._pair
