"""One `export` command, in any format."""

import tempfile
from pathlib import Path

from shoestring.exports.registry import EXPORT_FORMATS
from shoestring.exports.source import Prepare, Source, Writer
from shoestring.hub.card import CARD
from shoestring.hub.contents import EXTRAS, list_visible_files
from shoestring.hub.folder import writing
from shoestring.settings.registry import load_spec
from shoestring.store.find_model import find_model
from shoestring.utils.files import require_vacant
from shoestring.utils.hashing import file_sha256


def export_model(name: str, folder: Path, format: str, dtype: str) -> None:
    """Write a model to a new or empty folder, whole or not at all.

    A folder that already holds this very export is left as it is, so that a push can be repeated.
    """
    prepare: Prepare = load_spec(EXPORT_FORMATS[format].prepare)
    place = find_model(name, extras=[CARD, "*.py", *EXTRAS])
    write = prepare(Source(name, place), dtype)
    if _holds_same_export(folder, write):
        return
    require_vacant(folder, "Export to a new or empty folder.")
    with writing(folder) as fresh:
        write(fresh)


def _holds_same_export(folder: Path, write: Writer) -> bool:
    """Tell whether the folder has exactly the files that `write` writes."""
    if not (folder.is_dir() and list_visible_files(folder)):
        return False
    with tempfile.TemporaryDirectory() as scratch:
        trial = Path(scratch, "export")
        with writing(trial) as fresh:
            write(fresh)
        return _hash_files(trial) == _hash_files(folder)


def _hash_files(folder: Path) -> dict[Path, str]:
    return {path.relative_to(folder): file_sha256(path) for path in list_visible_files(folder)}
