"""The command that turns texts into vectors."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from shoestring.cli import options
from shoestring.cli.output import show
from shoestring.utils.units import counted


def embed(
    model: options.Model,
    file: Annotated[
        str, Argument(metavar="PATH", help="A table, JSON, a text on each line, or a folder.")
    ],
    out: Annotated[Path, Option(metavar="FILE", help="A new .npy file.")],
    assignments: options.Set = None,
    as_json: options.Json = False,
) -> None:
    """Write a vector for each row of a file, or each file of a folder.

    The vectors have unit length, and a .csv file beside them says which row each is of.
    """
    from shoestring.api.embed import embed_and_count

    found, index = embed_and_count(model, file, out, options.overrides(assignments))
    rows, dimensions = found.vectors.shape
    result: dict[str, object] = {"out": str(out), "rows": rows, "dimensions": dimensions}
    result |= {"cut": found.cut, "empty": found.empty, "index": str(index)}
    if found.unspelt:
        result["unspelt"] = found.unspelt
    written = f"Wrote {counted(rows, 'vector')} of {dimensions:,} numbers to {out}"
    show(result, f"{written}, and their files and rows to {index}", as_json)
