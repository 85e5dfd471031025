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
_PUBLISHED_NAMES = ("t5", "bert")
Kind = Literal["update", "curvature", "forward"]


class Price(Section):
    """The seconds that one piece of work took."""

    kind: Kind
    optimizer: str | None = None  # of an update
    layers: Count
    length: Count
    sampled: bool = False  # the softmax
    rows: Count
    seconds: NonNegative


class Prices(BaseModel):
    """The content of a price file, which `calibrate` writes."""

    version: int = VERSION
    machine: str
    settings: Flat  # the model that they are for
    defaults: Flat = {}  # what a run takes unless told otherwise
    proportional: bool = False  # to the rows, also beyond those listed
    prices: list[Price]

    @classmethod
    def read(cls, name: str) -> "Prices":
        """Read and check a price file, given its path or the name of a published one."""
        path = Path(name).expanduser()
        if name in _PUBLISHED_NAMES:
            path = _PUBLISHED / f"{name}.json"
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
        """Return the price of an update, with its extra pass and its selector's passes."""
        plan = bill.plan
        layers = bill.layers or 1  # an update without any block counts as one
        is_sampled = plan.progress < settings.softmax.sampled_until
        work = (layers, plan.length, is_sampled, plan.rows)
        total = self._look_up("update", settings.optimizer.name, *work)
        if bill.has_extra_pass:
            total += self._look_up("curvature", None, *work)
        return total + sum(
            self._look_up("forward", None, bill.scoring_layers, plan.length, False, rows)
            for rows in bill.scored
        )

    def require_same_model(self, settings: Settings) -> None:
        """Refuse settings that differ from those that the prices were measured with."""
        own = as_flat(settings)
        for key, priced in self.settings.items():
            if own[key] != priced:
                raise InputError(
                    f"The prices are for {key}={priced}, not {own[key]}. "
                    "Run `calibrate` with the settings of this run."
                )

    @cached_property
    def _by_work(self) -> dict[tuple[object, ...], list[Price]]:
        """Group the prices that differ only in their rows, with the fewest rows first."""
        groups: dict[tuple[object, ...], list[Price]] = defaultdict(list)
        for price in sorted(self.prices, key=lambda price: price.rows):
            work = (price.kind, price.optimizer, price.layers, price.length, price.sampled)
            groups[work].append(price)
        return dict(groups)

    def _look_up(
        self, kind: Kind, optimizer: str | None, layers: int, length: int, sampled: bool, rows: int
    ) -> float:
        """Return the seconds of one piece of work, interpolated between the listed rows."""
        known = self._by_work.get((kind, optimizer, layers, length, sampled), [])
        if known and known[0].rows <= rows <= known[-1].rows:
            listed_rows = [price.rows for price in known]
            return float(np.interp(rows, listed_rows, [price.seconds for price in known]))
        if known and self.proportional:
            return known[-1].seconds * rows / known[-1].rows
        what = f"an update with {optimizer}" if optimizer else f"a {kind} pass"
        softmax = "sampled" if sampled else "full"
        raise InputError(
            f"The prices have none for {what}: {layers} layers, {rows} rows of {length}, "
            f"{softmax} softmax. Run `calibrate` with these settings."
        )


class ReferenceClock(Clock):
    """Charges each update its price, whatever it took."""

    def __init__(self, settings: Settings, prices: Prices) -> None:
        super().__init__(settings.required_budget())
        self._settings = settings
        self._prices = prices

    @property
    def exhausted(self) -> bool:
        return self.progress == 1

    def charge(self, cost: Usage, rows: int, bill: Bill) -> Usage:
        seconds = self._prices.seconds(bill, self._settings)
        return super().charge(replace(cost, seconds=seconds), rows, bill)
