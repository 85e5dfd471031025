"""Reference time: each piece of work costs the seconds that it once took on one machine."""

from collections import defaultdict
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Literal

import numpy as np
from pydantic import BaseModel, ValidationError

from shoestring.budget.clock import Bill, Clock
from shoestring.errors import InputError
from shoestring.events import Usage
from shoestring.settings.keys import Flat, as_flat, require_known
from shoestring.settings.schema import Settings
from shoestring.settings.validators import Count, NonNegative, Section
from shoestring.utils.files import read_json

VERSION = 1
_PUBLISHED = Path(__file__).parent / "published_prices"
Kind = Literal["update", "curvature", "forward"]


class Price(Section):
    kind: Kind
    optimizer: str | None = None  # of an update
    layers: Count
    length: Count
    sampled: bool = False  # the softmax
    rows: Count
    seconds: NonNegative


class Prices(BaseModel):
    version: int = VERSION
    machine: str
    settings: Flat  # the model that they are for
    defaults: Flat = {}  # what a run takes unless told otherwise
    proportional: bool = False  # to the rows, also beyond those listed
    prices: list[Price]

    @classmethod
    def read(cls, name: str) -> "Prices":
        path = _PUBLISHED / f"{name}.json" if name in ("t5", "bert") else Path(name).expanduser()
        if not path.is_file():
            raise InputError(
                f"There is no price file {name}. Make one with `calibrate`, or name t5 or bert."
            )
        try:
            prices = cls.model_validate(read_json(path, VERSION))
        except ValidationError as error:
            place = ".".join(map(str, error.errors()[0]["loc"]))
            raise InputError(
                f"{name} is not a price file: see its '{place}'. Run `calibrate` again."
            ) from None
        require_known([*prices.settings, *prices.defaults], name)
        if any(price.seconds == 0 for price in prices.prices if price.kind == "update"):
            raise InputError(f"{name} has an update that costs nothing. Run `calibrate` again.")
        return prices

    def seconds(self, bill: Bill, settings: Settings) -> float:
        layers, plan = bill.layers or 1, bill.plan  # an update without any block counts as one
        work = (layers, plan.length, plan.progress < settings.softmax.sampled_until, plan.rows)
        total = self._of("update", settings.optimizer.name, *work)
        if bill.has_extra_pass:
            total += self._of("curvature", None, *work)
        return total + sum(
            self._of("forward", None, bill.scoring_layers, plan.length, False, rows)
            for rows in bill.scored
        )

    def require_same_model(self, settings: Settings) -> None:
        own = as_flat(settings)
        if other := [key for key, value in self.settings.items() if own[key] != value]:
            raise InputError(
                f"The prices are for {other[0]}={self.settings[other[0]]}, not {own[other[0]]}. "
                "Run `calibrate` with the settings of this run."
            )

    @cached_property
    def _table(self) -> dict[tuple[object, ...], list[tuple[int, float]]]:
        table: dict[tuple[object, ...], list[tuple[int, float]]] = defaultdict(list)
        for p in sorted(self.prices, key=lambda price: price.rows):
            table[p.kind, p.optimizer, p.layers, p.length, p.sampled].append((p.rows, p.seconds))
        return dict(table)

    def _of(
        self, kind: Kind, optimizer: str | None, layers: int, length: int, sampled: bool, rows: int
    ) -> float:
        known = self._table.get((kind, optimizer, layers, length, sampled), [])
        if known and known[0][0] <= rows <= known[-1][0]:
            return float(np.interp(rows, [n for n, _ in known], [seconds for _, seconds in known]))
        if known and self.proportional:
            return known[-1][1] * rows / known[-1][0]
        what = f"an update with {optimizer}" if optimizer else f"a {kind} pass"
        raise InputError(
            f"The prices have none for {what}: {layers} layers, {rows} rows of {length}, "
            f"{'sampled' if sampled else 'full'} softmax. Run `calibrate` with these settings."
        )


class ReferenceClock(Clock):
    """Charges each update its price, whatever it took."""

    def __init__(self, settings: Settings, prices: Prices) -> None:
        super().__init__(settings.required_budget())
        self._settings, self._prices = settings, prices

    @property
    def exhausted(self) -> bool:
        return self.progress == 1

    def charge(self, cost: Usage, rows: int, bill: Bill) -> Usage:
        seconds = self._prices.seconds(bill, self._settings)
        return super().charge(replace(cost, seconds=seconds), rows, bill)
