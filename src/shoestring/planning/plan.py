"""What planning hands to a run: its settings, its model's architecture and its data."""

from collections.abc import Iterable
from typing import Any, NamedTuple, Protocol

from torch import nn

from shoestring.checkpoint.run_folder import RunFolder
from shoestring.distributed.device import Hardware
from shoestring.events import UpdatePlan
from shoestring.models.transformer import Transformer
from shoestring.protocols import Examples, Validation
from shoestring.settings.architecture import Architecture
from shoestring.settings.schema import Settings
from shoestring.tokenizer.tokenizer import Tokenizer


class DataModule(Protocol):
    @property
    def tokenizer(self) -> Tokenizer: ...

    def task(self, model: Transformer, settings: Settings) -> nn.Module: ...

    def examples(self, settings: Settings) -> Examples: ...

    def validation(self, task: Any) -> Validation | None: ...

    def rehearsals(self, settings: Settings, processes: int) -> Iterable[tuple[Any, UpdatePlan]]:
        """Updates in the shapes that are worth warming up, or compiling."""

    def facts(self) -> dict[str, int]:
        """Its sizes, for the summary and the model card."""

    def conclude(self, folder: RunFolder, task: Any, hardware: Hardware) -> None:
        """Write whatever else a finished run leaves."""


class Planned(NamedTuple):
    settings: Settings
    description: str
    data_module: DataModule
    identity: str  # of the data
    config: Architecture
