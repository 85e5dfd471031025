"""What the loop reports as it runs."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from shoestring.utils.units import Amount

if TYPE_CHECKING:
    from torch import Tensor

Status = Literal["finished", "interrupted", "stopped_early", "diverged"]
Problem = Literal["loss", "gradients", "weights", "spike", "overflow"]


ScoresJSON = dict[str, Any]  # `examples`, each metric, any tables, and `sources`


@dataclass(frozen=True)
class Usage:
    """Compute spent, in every unit that a budget can have."""

    seconds: float = 0.0
    steps: int = 0
    tokens: int = 0
    flops: float = 0.0
    epochs: float = 0.0

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(
            seconds=self.seconds + other.seconds,
            steps=self.steps + other.steps,
            tokens=self.tokens + other.tokens,
            flops=self.flops + other.flops,
            epochs=self.epochs + other.epochs,
        )


@dataclass(frozen=True)
class UpdatePlan:
    """Everything about one update that follows from progress."""

    step: int
    progress: float
    rate: float  # multiplies every peak learning rate
    rows: int
    micro: int
    length: int


@dataclass(frozen=True)
class Scores:
    """The result of an evaluation: the mean of each metric over the examples."""

    examples: int
    metrics: dict[str, float]
    per_example: dict[str, "Tensor"] = field(default_factory=dict)  # only when asked for
    sources: dict[str, "Scores"] = field(default_factory=dict)  # of a mixture
    tables: dict[str, Any] = field(default_factory=dict)  # a classifier's confusion

    def as_json(self) -> ScoresJSON:
        """Return the scores as a summary stores them, without the values of each example."""
        scores = {"examples": self.examples, **self.metrics, **self.tables}
        if self.sources:
            scores["sources"] = {name: source.as_json() for name, source in self.sources.items()}
        return scores


@dataclass(frozen=True)
class Event:
    """Something that happened in a run, and how far the run had come."""

    progress: float  # share of the budget spent
    usage: Usage  # since the run began

    @property
    def step(self) -> int:
        return self.usage.steps


@dataclass(frozen=True)
class Started(Event):
    """Training begins, or goes on from a checkpoint."""

    budget: Amount


@dataclass(frozen=True)
class Updated(Event):
    """An optimizer update was made, or skipped."""

    metrics: dict[str, float]
    gradient_norm: float
    cost: Usage  # of this update alone
    lr: float
    plan: UpdatePlan
    skipped: Problem | None  # why the weights were left as they were, if they were
    loss_scale: float = 1.0
    layers: int | None = None  # that ran, in a built-in model


@dataclass(frozen=True)
class MicroBatchEnded(Event):
    """A pass of this process ended. Under `log.micro_batches`, these precede their `Updated`."""

    number: int  # within the update, from 0
    metrics: dict[str, float]


@dataclass(frozen=True)
class Histogram:
    """The counts of a tensor's values between each two neighbouring edges."""

    edges: list[float]
    counts: list[int]


@dataclass(frozen=True)
class Inspected(Event):
    """The weights were inspected, at a `log.every`. The last three are empty unless asked for."""

    weight_norm: float
    step_seconds: dict[str, float]  # p50, p90 and p99 of the updates since the last look
    histograms: dict[str, Histogram]  # weights/NAME and gradients/NAME
    weights: dict[str, "Tensor"]
    gradients: dict[str, "Tensor"]  # as the optimizer saw them, after clipping


@dataclass(frozen=True)
class EpochEnded(Event):
    """A pass over the training data ended."""

    epoch: int  # from 1
    metrics: dict[str, float]  # means over its updates


@dataclass(frozen=True)
class Sampled(Event):
    """The model generated a text, at a `log.samples`."""

    text: str


@dataclass(frozen=True)
class RolledBack(Event):
    """Training diverged, and the weights went back to those of a checkpoint."""

    to_step: int


@dataclass(frozen=True)
class Saved(Event):
    """A checkpoint is on disk. If written in the background, later updates may come first."""

    folder: Path
    seconds: float  # for which training waited


@dataclass(frozen=True)
class Evaluated(Event):
    """The model was scored on held-out data."""

    scores: Scores
    seconds: float
    final: bool


@dataclass(frozen=True)
class Finished(Event):
    """Training ended or was interrupted. This is always the last event."""

    status: Status
