"""How much of the budget is spent."""

import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import asdict, dataclass, replace
from itertools import chain, pairwise
from typing import Any, NotRequired, TypedDict

from shoestring.budget.plans import plan_update
from shoestring.budget.schedules import warming
from shoestring.events import UpdatePlan, Usage
from shoestring.records import Line
from shoestring.settings.schema import ScheduleSettings, Settings
from shoestring.utils.units import Amount

_ROUNDING = 1e-9  # sums of floats can fall a hair short of a whole number


@dataclass(frozen=True)
class Bill:
    """What one update ran."""

    plan: UpdatePlan  # with the rows that got a backward pass
    layers: int | None
    tokens: int = 0
    flops: float = 0.0
    has_extra_pass: bool = False
    scored: Sequence[int] = ()  # the rows of each forward pass of a selector
    scoring_layers: int = 0
    free_seconds: float = 0.0  # that are not charged


@dataclass
class Plateau:
    """Lowers the rate when held-out scores stop improving."""

    factor: float = 1.0
    best: float | None = None
    misses: int = 0

    def note(self, loss: float, schedule: ScheduleSettings) -> None:
        is_best = math.isfinite(loss) and (self.best is None or loss < self.best)
        self.best, self.misses = (loss, 0) if is_best else (self.best, self.misses + 1)
        if self.misses == schedule.plateau:
            self.factor, self.misses = self.factor * schedule.plateau_factor, 0


class ClockState(TypedDict):
    budget: float
    total: float
    usage: dict[str, Any]
    anchor: Sequence[float]
    last: tuple[float, int]
    plateau: NotRequired[dict[str, Any]]


class Clock:
    forced_saves: Collection[int] = ()  # steps: a replay saves where its original went back to

    def __init__(self, budget: Amount) -> None:
        self.budget = budget
        self.total = budget.size  # less, where a deadline cuts the budget
        self.usage, self.plateau = Usage(), Plateau()
        self._anchor: Sequence[float] = (0, 0)  # progress and spent when the total last changed
        self._last_cost = 0.0
        self._last_rows = 1

    @property
    def spent(self) -> float:
        return getattr(self.usage, self.budget.unit)

    @property
    def progress(self) -> float:
        progress, spent = self._anchor
        if self.spent >= self.total * (1 - _ROUNDING):
            return 1.0
        return progress + (1 - progress) * (self.spent - spent) / (self.total - spent)

    @property
    def exhausted(self) -> bool:
        # Seconds cannot be met exactly, so end on whichever update lands nearest.
        slack = self._last_cost / 2 if self.budget.unit == "seconds" else 0.0
        return self.spent + slack >= self.total * (1 - _ROUNDING)

    def aim_at(self, total: float) -> None:
        """Spread the rest of the schedule over another total. Progress does not jump."""
        if total != self.total and not self.exhausted:
            self._anchor, self.total = (self.progress, self.spent), total

    def next_plan(self, settings: Settings) -> UpdatePlan:
        plan, factor = plan_update(settings, self.usage.steps, self.progress), self.plateau.factor
        if amount := settings.schedule.warmup_amount:
            factor *= warming(getattr(self.usage, amount.unit) / amount.size, settings.schedule)
        plan = replace(plan, rate=plan.rate * factor)
        if self.budget.unit in ("seconds", "steps") or not self._last_cost:
            return plan
        # The other budgets are spent row by row, so the last update can be trimmed to fit.
        rows_left = (self.total - self.spent) / self._last_cost * self._last_rows
        return replace(plan, rows=max(1, min(plan.rows, math.ceil(rows_left - 1e-6))))

    def charge(self, cost: Usage, rows: int, bill: Bill) -> Usage:
        """Returns the cost as it was charged."""
        self.usage += cost
        self._last_cost, self._last_rows = getattr(cost, self.budget.unit), rows
        return cost

    def crossed(self, interval: Amount | None, since: Usage) -> bool:
        """Has a multiple of `interval` gone by since that reading?"""
        if interval is None:
            return False
        unit, size = interval.unit, interval.size
        if unit == "progress":
            unit, size = self.budget.unit, size * self.total
        before, now = (int(getattr(use, unit) / size + _ROUNDING) for use in (since, self.usage))
        return now > before

    def state_dict(self) -> ClockState:
        return {
            "budget": self.budget.size,
            "total": self.total,
            "usage": asdict(self.usage),
            "anchor": self._anchor,
            "last": (self._last_cost, self._last_rows),
            "plateau": asdict(self.plateau),
        }

    def load_state_dict(self, state: ClockState) -> None:
        self.usage, self.plateau = Usage(**state["usage"]), Plateau(**state.get("plateau", {}))
        self._last_cost, self._last_rows = state["last"]
        if state["budget"] == self.budget.size:  # else the run has been extended since
            self.total, self._anchor = state["total"], tuple(state["anchor"])


class ReplayClock(Clock):
    def __init__(
        self, budget: Amount, updates: Iterable[Line], saves: Collection[int] = ()
    ) -> None:
        """`updates` are that run's lines of metrics.jsonl, one for each step.

        Only two are held at a time, so going back to an earlier step iterates over them again.
        """
        super().__init__(budget)
        self._updates, self.forced_saves = updates, saves
        self._rewind()

    @property
    def progress(self) -> float:
        return self._last_and_next()[0]["progress"]

    @property
    def exhausted(self) -> bool:
        return not self._last_and_next()[1]

    def next_plan(self, settings: Settings) -> UpdatePlan:
        return UpdatePlan(self.usage.steps, **self._last_and_next()[1]["plan"])

    def charge(self, cost: Usage, rows: int, bill: Bill) -> Usage:
        seconds = self._last_and_next()[1]["seconds"] - self.usage.seconds
        return super().charge(replace(cost, seconds=seconds), rows, bill)

    def _rewind(self) -> None:
        self._pairs = pairwise(chain([{"progress": 0.0}], self._updates, [{}]))
        self._step, self._pair = 0, next(self._pairs)

    def _last_and_next(self) -> tuple[Line, Line]:
        if self.usage.steps < self._step:
            self._rewind()
        while self._step < self.usage.steps:
            self._step, self._pair = self._step + 1, next(self._pairs, self._pair)
        return self._pair
