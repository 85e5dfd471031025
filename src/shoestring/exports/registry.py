"""The export formats. A new one is a file in this package and a line in `EXPORT_FORMATS`.

A format's file is imported on first use, so that wrong options are refused before torch has loaded.
"""

from typing import NamedTuple

from shoestring.errors import InputError
from shoestring.utils.plugins import require


class ExportFormat(NamedTuple):
    """A format's code, and what must be known of it without importing that code."""

    prepare: str  # where its function of the type `source.Prepare` is
    dtypes: tuple[str, ...] = ()  # the choices of --dtype, with the default first
    packages: tuple[str, ...] = ()  # the optional ones that it imports
    files: tuple[str, ...] = ()  # those of its own, which a push of another model removes


EXPORT_FORMATS = {
    "transformers": ExportFormat("exports.transformers:prepare"),
    "gguf": ExportFormat(
        "exports.gguf:prepare",
        dtypes=("f32", "f16", "q8_0"),
        packages=("gguf",),
        files=("model.gguf", "Modelfile"),
    ),
    "onnx": ExportFormat(
        "exports.onnx:prepare",
        dtypes=("f32", "int8"),
        packages=("onnx", "onnxscript", "onnxruntime"),
        files=("model.onnx",),
    ),
}


def require_format(name: str) -> None:
    """Refuse a format that is unknown, or whose packages are not installed."""
    if name not in EXPORT_FORMATS:
        raise InputError(f"Unknown format '{name}'. Choose from: {', '.join(EXPORT_FORMATS)}.")
    require(f"--format {name}", *EXPORT_FORMATS[name].packages)


def choose_dtype(format_name: str, asked: str | None) -> str:
    """Return the format's number type for the user's --dtype, or "" if it offers no choice."""
    offered = EXPORT_FORMATS[format_name].dtypes
    if not asked:
        return next(iter(offered), "")
    if asked.lower() not in offered:
        raise InputError(f"--dtype goes with {describe_dtypes()}.")
    return asked.lower()


def describe_dtypes() -> str:
    """List the formats that take --dtype, each with its choices."""
    return "; or with ".join(
        f"--format {name}, and is one of: {', '.join(format.dtypes)}"
        for name, format in EXPORT_FORMATS.items()
        if format.dtypes
    )
