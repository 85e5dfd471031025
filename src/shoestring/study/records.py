"""The JSON objects that a comparison stores."""

from typing import Any, Literal, NotRequired, TypedDict

from shoestring.events import ScoresJSON
from shoestring.settings.keys import Flat

VERSION = 1  # of the summary, and of a model's zero-shot scores
RECORD_VERSION = 2  # of comparison.json


class Cell(TypedDict):
    """The settings of one variant at one budget."""

    settings: Flat
    seconds: float  # the forecast for one run


Cells = dict[str, dict[str, Cell]]  # by budget, then by variant


class ComparisonRecord(TypedDict):
    """The content of comparison.json."""

    version: int
    question: Flat  # the fields of `Question`
    metric: str
    cells: Cells
    search_seed: NotRequired[int]  # or else the one after the last seed


class ScoresRecord(TypedDict):
    """The content of seed-N-scores.json, with one model's scores on a zero-shot task."""

    version: int
    inputs: str  # a fingerprint of the weights and the examples
    scores: ScoresJSON


class Verdict(TypedDict):
    interval: list[float] | None  # of the difference from the baseline
    verdict: Literal["baseline", "better", "worse", "undecided"]


class CatchUp(TypedDict):
    """How many times a variant's budget the baseline needs for the same score."""

    factor: float
    extrapolated: bool


class Change(TypedDict):
    """A setting in which a variant differs from the baseline."""

    setting: str
    baseline: Any
    value: Any


class VariantResult(Verdict):
    name: str
    mean: float | None
    difference: NotRequired[float | None]  # of that mean from the baseline's
    scores: list[float | None]
    lr: float
    lr_at_edge: bool
    catch_up: CatchUp | None
    also_changed: NotRequired[list[Change]]  # what follows from the settings that it was given
    standard_error: NotRequired[float]  # of a zero-shot score over its examples: the seeds' mean


class Estimate(TypedDict):
    value: float
    interval: list[float]  # of 95%


class BestSize(TypedDict):
    budget: float
    parameters: float
    loss: float


class Scaling(TypedDict, total=False):
    """A fitted scaling law. It has either a `problem` or all the other keys."""

    problem: str  # why the runs cannot support a fit
    best: list[BestSize]
    exponents: dict[str, Estimate]  # of the budget
    forecast_budget: float
    forecast: dict[str, Estimate]


class ComparisonSummary(TypedDict):
    """The content of summary.json. While runs are still to do, it has only the required keys."""

    version: NotRequired[int]
    status: Literal["finished", "incomplete"]
    metric: str
    tuning: NotRequired[Literal["tuned", "untuned"]]
    seeds: NotRequired[list[int]]
    chance: NotRequired[float]  # of a zero-shot task
    variants: list[VariantResult]  # at the largest budget
    budgets: NotRequired[dict[str, list[VariantResult]]]
    scaling: NotRequired[Scaling]  # of a comparison over sizes and budgets
