"""The command that turns texts into vectors."""

import os
from typing import TYPE_CHECKING

from shoestring.api.arguments import Overrides, request_for_one_use, to_optional_path
from shoestring.errors import InputError
from shoestring.readers.spooling import Corpus
from shoestring.settings.effects import Use
from shoestring.utils.files import PathLike, require_new_file
from shoestring.utils.global_state import float32_by_default

if TYPE_CHECKING:
    import numpy as np

    from shoestring.inference.embed import Embedded


def embed(
    model: PathLike,
    file: Corpus,
    out: PathLike | None = None,
    *,
    settings: Overrides | None = None,
) -> "np.ndarray":
    """Return a float32 vector of unit length for each row of `file`, in order.

    With `out`, a new .npy file, they go there as they are made, and the result is a view of it.
    """
    return embed_and_count(model, file, out, settings).vectors


@float32_by_default()
def embed_and_count(
    model: PathLike, file: Corpus, out: PathLike | None, settings: Overrides | None
) -> "Embedded":
    """Do what `embed` does, and return the vectors with the counts that the CLI reports."""
    path = to_optional_path(out)
    if path and path.suffix != ".npy":
        raise InputError(f"--out {path} should end in .npy.")
    if path:
        require_new_file(path)
    with request_for_one_use(file, settings) as request:
        if not request.settings.corpus:
            raise InputError("There is nothing to embed. Name a file.")
        from shoestring.inference.embed import embed_file

        request.warn_of_unused(Use("embed", "embed", request.settings))
        return embed_file(os.fspath(model), request, path)
