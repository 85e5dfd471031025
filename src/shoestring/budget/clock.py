"""How much of the budget is spent."""

import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import asdict, dataclass, replace
from itertools import chain, pairwise
from typing import Any, TypedDict

from shoestring.budget.plans import plan_update
from shoestring.budget.schedules import warmup_factor
from shoestring.events import UpdatePlan, Usage
from shoestring.records import Line
from shoestring.settings.schema import ScheduleSettings, Settings
from shoestring.utils.units import Amount

_ROUNDING = 1e-9  # sums of floats can fall a hair short of a whole number
_ROW_ROUNDING = 1e-6  # and the rows that are left can come out a hair over one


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
        """Record a held-out loss. Lower the factor after `schedule.plateau` misses in a row."""
        if math.isfinite(loss) and (self.best is None or loss < self.best):
            self.best = loss
            self.misses = 0
        else:
            self.misses += 1
        if self.misses == schedule.plateau:
            self.factor *= schedule.plateau_factor
            self.misses = 0


class ClockState(TypedDict):
    """What a checkpoint stores of a clock."""

    budget: float
    total: float
    usage: dict[str, Any]
    anchor: Sequence[float]
    last: tuple[float, int]
    plateau: dict[str, Any]


class Clock:
    """Counts what a run has spent, turns that into progress, and plans the next update."""

    forced_saves: Collection[int] = ()  # steps: a replay saves where its original went back to

    def __init__(self, budget: Amount) -> None:
        self.budget = budget
        self.total = budget.size  # less, where a deadline cuts the budget
        self.usage = Usage()
        self.plateau = Plateau()
        self._anchor: Sequence[float] = (0, 0)  # progress and spent when the total last changed
        self._last_cost = 0.0
        self._last_rows = 1

    @property
    def spent(self) -> float:
        """Return how much has been spent, in the budget's unit."""
        return getattr(self.usage, self.budget.unit)

    @property
    def progress(self) -> float:
        """Return the share of the budget that has been spent, from 0 to 1."""
        progress, spent = self._anchor
        if self.spent >= self.total * (1 - _ROUNDING):
            return 1.0
        return progress + (1 - progress) * (self.spent - spent) / (self.total - spent)

    @property
    def exhausted(self) -> bool:
        """Tell whether the budget has no room for another update."""
        spent = self.spent
        if self.budget.unit == "seconds":  # which cannot be met exactly: end on the nearest update
            spent += self._last_cost / 2
        return spent >= self.total * (1 - _ROUNDING)

    def aim_at(self, total: float) -> None:
        """Spread the rest of the schedule over another total. Progress does not jump."""
        if total != self.total and not self.exhausted:
            self._anchor = (self.progress, self.spent)
            self.total = total

    def next_plan(self, settings: Settings) -> UpdatePlan:
        """Return the plan of the next update, trimmed if the budget has too little left."""
        plan = plan_update(settings, self.usage.steps, self.progress)
        factor = self.plateau.factor
        if warmup := settings.schedule.warmup_amount:
            share = getattr(self.usage, warmup.unit) / warmup.size
            factor *= warmup_factor(share, settings.schedule)
        plan = replace(plan, rate=plan.rate * factor)
        if self.budget.unit in ("seconds", "steps") or not self._last_cost:
            return plan
        # The other budgets are spent row by row, so the last update can be trimmed to fit.
        rows_left = (self.total - self.spent) / self._last_cost * self._last_rows
        return replace(plan, rows=max(1, min(plan.rows, math.ceil(rows_left - _ROW_ROUNDING))))

    def charge(self, cost: Usage, rows: int, bill: Bill) -> Usage:
        """Add an update's cost to the usage, and return the cost as it was charged."""
        self.usage += cost
        self._last_cost = getattr(cost, self.budget.unit)
        self._last_rows = rows
        return cost

    def crossed(self, interval: Amount | None, since: Usage) -> bool:
        """Tell whether a multiple of `interval` has gone by since the usage was `since`."""
        if interval is None:
            return False
        unit = interval.unit
        size = interval.size
        if unit == "progress":
            unit = self.budget.unit
            size *= self.total
        before = int(getattr(since, unit) / size + _ROUNDING)
        now = int(getattr(self.usage, unit) / size + _ROUNDING)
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
        self.usage = Usage(**state["usage"])
        self.plateau = Plateau(**state["plateau"])
        self._last_cost, self._last_rows = state["last"]
        if state["budget"] == self.budget.size:  # else the run has been extended since
            self.total = state["total"]
            self._anchor = tuple(state["anchor"])


class ReplayClock(Clock):
    """Repeats the plans and seconds of another run's updates, from its lines of metrics.jsonl.

    Only two lines are held at a time, so going back to an earlier step iterates over them again.
    """

    def __init__(
        self, budget: Amount, updates: Iterable[Line], saves: Collection[int] = ()
    ) -> None:
        super().__init__(budget)
        self._updates = updates
        self.forced_saves = saves
        self._rewind()

    @property
    def progress(self) -> float:
        last, _ = self._find_last_and_next()
        return last["progress"]

    @property
    def exhausted(self) -> bool:
        _, upcoming = self._find_last_and_next()
        return not upcoming

    def next_plan(self, settings: Settings) -> UpdatePlan:
        _, upcoming = self._find_last_and_next()
        return UpdatePlan(self.usage.steps, **upcoming["plan"])

    def charge(self, cost: Usage, rows: int, bill: Bill) -> Usage:
        _, upcoming = self._find_last_and_next()
        seconds = upcoming["seconds"] - self.usage.seconds
        return super().charge(replace(cost, seconds=seconds), rows, bill)

    def _rewind(self) -> None:
        self._pairs = pairwise(chain([{"progress": 0.0}], self._updates, [{}]))
        self._pair = next(self._pairs)
        self._step = 0

    def _find_last_and_next(self) -> tuple[Line, Line]:
        """Return the lines of the latest update and of the next, which is empty at the end."""
        if self.usage.steps < self._step:
            self._rewind()
        while self._step < self.usage.steps:
            self._pair = next(self._pairs, self._pair)
            self._step += 1
        return self._pair
