"""The command that turns texts into vectors."""

import logging
import os
from pathlib import Path
from typing import TYPE_CHECKING

from shoestring.api.arguments import Overrides, request_for_one_use, to_optional_path
from shoestring.errors import InputError
from shoestring.readers.sources import find_files
from shoestring.readers.spooling import Corpus
from shoestring.settings.effects import Use
from shoestring.utils.files import PathLike, require_new_file
from shoestring.utils.global_state import float32_by_default

if TYPE_CHECKING:
    import numpy as np

    from shoestring.inference.embed_files import Embedded

log = logging.getLogger(__name__)


def embed(
    model: PathLike,
    file: Corpus,
    out: PathLike | None = None,
    *,
    settings: Overrides | None = None,
) -> "np.ndarray":
    """Return a float32 vector of unit length for each row of `file`, or each file of a folder.

    With `out`, a new .npy file, they go there as they are made, and the result is a view of it.
    A .csv file of the same name then gives each vector's file, row and id.
    """
    found, _ = embed_and_count(model, file, out, settings)
    return found.vectors


@float32_by_default()
def embed_and_count(
    model: PathLike, file: Corpus, out: PathLike | None, settings: Overrides | None
) -> tuple["Embedded", Path | None]:
    """Do what `embed` does. Return the vectors with their counts, and the path of any index."""
    path = to_optional_path(out)
    if path and path.suffix != ".npy":
        raise InputError(f"--out {path} should end in .npy.")
    if path:
        require_new_file(path)
    with request_for_one_use(file, settings) as request:
        if not request.settings.corpus:
            raise InputError("There is nothing to embed. Name a file.")
        index = _name_index(path, request.settings.corpus) if path else None
        from shoestring.inference.embed_files import Outputs
        from shoestring.inference.loaded import LoadedModel

        request.warn_of_unused(Use("embed", "embed", request.settings))
        outputs = Outputs(path, index) if path and index else None
        return LoadedModel(os.fspath(model), request).embed_files(outputs), index


def _name_index(vectors: Path, corpus: tuple[str, ...]) -> Path:
    """Return the new file for the index of these vectors, which is never one of the inputs."""
    index = vectors.with_suffix(".csv")
    if index.resolve() in {file.resolve() for file in find_files(corpus)}:
        other = vectors.with_suffix(".rows.csv")
        log.warning(f"{index} is an input, so the vectors' files and rows go to {other}.")
        index = other
    require_new_file(index)
    return index
