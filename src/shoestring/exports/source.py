"""The model that is to be exported, as each format is given it."""

import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from shoestring.errors import InputError
from shoestring.exports.card import read_training_section
from shoestring.hub.conventions import list_unused_parts
from shoestring.hub.folder import load_model, save_model
from shoestring.models.base import Model
from shoestring.models.stock import StockModel
from shoestring.store.load_model import latest_model
from shoestring.store.run_folder import RunFolder
from shoestring.tokenizer.tokenizer import Tokenizer


@dataclass(frozen=True)
class Source:
    """A model by the user's name for it, and its transformers folder or its unfinished run."""

    name: str
    place: Path | RunFolder

    @property
    def history(self) -> str:
        """Return the section of its model card that tells of its training, if it has one."""
        if isinstance(self.place, RunFolder):
            return ""
        return read_training_section(self.place)

    def load(self, format_title: str, converter: str) -> tuple[Model, Tokenizer]:
        """Load the model to convert it: with adapters merged, and in our layers if they hold it.

        A model of which loading would lose a part is refused. The message names the format, and
        the `converter` that the user can try instead.
        """
        if isinstance(self.place, RunFolder):
            return _load_merged_checkpoint(self.place)
        model, tokenizer = load_model(self.place, self.name)
        if lost := list_unused_parts(self.place):
            raise InputError(
                f"In {format_title}, {self.name} would lose {'; '.join(lost)}. Use --format "
                f"transformers, and convert that with {converter}."
            )
        return model, tokenizer


# It writes the export's files, among them a README.md, into an empty folder.
Writer = Callable[[Path], None]
# A format's entry point, which takes a source and one of the format's dtypes. It writes nothing,
# and raises InputError for a model that the format cannot hold.
Prepare = Callable[[Source, str], Writer]


def load_checkpoint(run: RunFolder) -> tuple[Model, Tokenizer]:
    """Load the newest model of a run that has not ended."""
    if run.read_architecture().origin.module:  # an export imports no code that a folder names
        raise InputError(f"{run.path} is from model.module, and has not ended. Resume it first.")
    return latest_model(run)


def _load_merged_checkpoint(run: RunFolder) -> tuple[Model, Tokenizer]:
    model, tokenizer = load_checkpoint(run)
    if not isinstance(model, StockModel):
        return model, tokenizer
    # Saving merges any adapters, after which our own layers may be able to hold the model.
    with tempfile.TemporaryDirectory() as scratch:
        merged = Path(scratch, "model")
        save_model(merged, model, tokenizer)
        return load_model(merged, str(run.path))
