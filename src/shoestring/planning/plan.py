"""What planning hands to a run: its settings, its model's architecture and its data."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

from shoestring.distributed.device import Hardware
from shoestring.events import UpdatePlan
from shoestring.models.base import Model
from shoestring.models.train_module import TrainModule
from shoestring.protocols import Examples, Validation
from shoestring.settings.architecture import Architecture
from shoestring.settings.schema import Settings
from shoestring.tokenizer.tokenizer import Tokenizer

Forecast = TypeVar("Forecast", covariant=True)


class DataModule(Protocol):
    """A run's data, and the loss on it: all that pretraining and fine-tuning differ in."""

    @property
    def tokenizer(self) -> Tokenizer: ...

    def module(self, model: Model, settings: Settings) -> TrainModule:
        """Wrap the model in the module that computes its loss."""

    def examples(self, settings: Settings) -> Examples:
        """Return the training examples, in the run's order."""

    def validation(self, module: Any) -> Validation | None:
        """Return the held-out batches for that module, or None if there are none."""

    def rehearsals(self, settings: Settings, processes: int) -> Iterable[tuple[Any, UpdatePlan]]:
        """Yield an update of each shape that is worth warming up, or compiling."""

    def sizes(self) -> dict[str, int]:
        """Return the sizes of the data, for the summary and the model card."""

    def write_predictions(self, folder: Path, module: Any, hardware: Hardware) -> None:
        """Write the model's predictions for any test splits into the folder."""


class Planned(NamedTuple, Generic[Forecast]):
    """The result of planning a pretraining or a fine-tuning run."""

    settings: Settings
    config: Architecture
    data_module: DataModule
    identity: str  # of the data
    forecast: Forecast  # which the user is shown
