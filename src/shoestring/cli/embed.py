"""The command that turns texts into vectors."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from shoestring.cli import options
from shoestring.cli.output import show
from shoestring.utils.units import counted


def embed(
    model: options.Model,
    file: Annotated[str, Argument(metavar="FILE", help="A table or JSON, or a text on each line.")],
    out: Annotated[Path, Option(metavar="FILE", help="A new .npy file.")],
    assignments: options.Set = None,
    as_json: options.Json = False,
) -> None:
    """Write a vector for each row of a file.

    The vectors have unit length, and are in the order of the rows.
    """
    from shoestring.api.embed import embed_and_count

    found = embed_and_count(model, file, out, options.overrides(assignments))
    rows, dimensions = found.vectors.shape
    result: dict[str, object] = {"out": str(out), "rows": rows, "dimensions": dimensions}
    result |= {"cut": found.cut, "empty": found.empty}
    if found.unspelt:
        result["unspelt"] = found.unspelt
    show(result, f"Wrote {counted(rows, 'vector')} of {dimensions:,} numbers to {out}", as_json)
