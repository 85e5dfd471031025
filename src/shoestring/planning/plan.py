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
    """All that pretraining and fine-tuning differ in."""

    @property
    def tokenizer(self) -> Tokenizer: ...

    def module(self, model: Model, settings: Settings) -> TrainModule: ...

    def examples(self, settings: Settings) -> Examples: ...

    def validation(self, module: Any) -> Validation | None: ...

    def rehearsals(self, settings: Settings, processes: int) -> Iterable[tuple[Any, UpdatePlan]]:
        """Updates in the shapes that are worth warming up, or compiling."""

    def sizes(self) -> dict[str, int]:
        """For the summary and the model card."""

    def write_predictions(self, folder: Path, module: Any, hardware: Hardware) -> None:
        """For any test splits."""


class Planned(NamedTuple, Generic[Forecast]):
    settings: Settings
    config: Architecture
    data_module: DataModule
    identity: str  # of the data
    forecast: Forecast  # which the user is shown
