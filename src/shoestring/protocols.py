"""The contracts between the loop and the parts that plug into it."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Protocol, runtime_checkable

from shoestring.events import Event, UpdatePlan

if TYPE_CHECKING:
    import numpy as np
    from torch import Tensor


class Term(NamedTuple):
    """A loss or a metric, kept as a sum and a count so that batches of any size add up."""

    total: "Tensor"
    items: "Tensor | float"
    per_example: "Tensor | None" = None


@dataclass(frozen=True)
class MicroBatches:
    """The batches of one update."""

    batches: Sequence[Any]
    counts: dict[str, int]  # the terms to minimise, with their items over all the batches
    tokens: int
    flops: float


class FromSource(NamedTuple):
    """A held-out batch that also counts towards the scores of its source."""

    source: str
    batch: Any


class Examples(Protocol):
    """An endless series in which the example at a position never changes."""

    def read(self, start: int, count: int) -> Any:
        """Return `count` examples, from position `start` on."""

    def per_epoch(self) -> int | None:
        """Return the number of examples in one pass over the data, if it is known."""


@runtime_checkable
class UsesCurvature(Protocol):
    """An optimizer that is shown, now and then, the gradients of the model's own labels."""

    def wants_curvature(self, step: int) -> bool:
        """Tell whether this update needs an extra pass, with labels that the model samples."""

    def note_curvature(self, targets: float) -> None:
        """Update the estimate from the present gradients, which are means over `targets`."""


Region = tuple[object, str]  # an object, and the name of its function to compile


@runtime_checkable
class Compilable(Protocol):
    """An optimizer with tensor arithmetic that is worth compiling."""

    def regions(self) -> list[Region]:
        """Return the functions to compile."""

    def rehearse(self) -> None:
        """Run the regions as a step would, but change nothing."""


class Probe(NamedTuple):
    """A fitted head, and what the forward passes for it cost."""

    weights: dict[str, "Tensor"]
    tokens: int
    flops: float


@runtime_checkable
class FitsProbe(Protocol):
    """A task whose head can be fitted to the frozen model before training."""

    def fit_probe(self, examples: Examples, to_device: Callable[[Any], Any]) -> Probe:
        """Fit a linear head to the model's vectors of the examples."""


class DepthPolicy(Protocol):
    """Returns the blocks that run in an update. It must give every process the same answer."""

    def __call__(self, layers: int, plan: UpdatePlan) -> Sequence[int]: ...


@runtime_checkable
class Grows(Protocol):
    """A depth policy whose new blocks start as copies of old ones, and which never shrinks."""

    def originals(self, before: int, after: int) -> dict[int, int]:
        """Map each new block to the one that it copies, when the depth grows to `after`."""


class Scored(NamedTuple):
    """Rows of token ids, with the model's loss on each."""

    rows: "np.ndarray"
    losses: "np.ndarray"  # the mean of each row's targets


class Selector(Protocol):
    """Returns the rows to train on. `draw(n)` reads and scores n more, and is charged for it.

    One that has state also has `state_dict` and `load_state_dict`.
    """

    def __call__(self, draw: Callable[[int], Scored], count: int) -> "np.ndarray": ...


Part = Literal["all", "even", "odd"]
PARTS: dict[Part, slice] = {"all": slice(None), "even": slice(0, None, 2), "odd": slice(1, None, 2)}


class Validation(Protocol):
    """Returns held-out batches with their sizes: at most `limit` examples, always the same ones.

    They come from the `part` that is named, so that one half can score what the other chose.
    """

    def __call__(self, limit: int | None, part: Part = "all") -> Iterable[tuple[Any, int]]: ...


class Observer(Protocol):
    """A function that is called with each event of a run."""

    def __call__(self, event: Event) -> None: ...
