"""Telling what shoestring wrote from a user's text. It goes by content, as names are common."""

import re
from pathlib import Path

from shoestring.utils.files import LOCK, is_unfinished

_KEY = "[0-9a-f]{24}"
_CACHE_FILE = re.compile(
    rf"(texts|tokens|tokenizers)/{_KEY}\.lock|(speeds|revisions)/{_KEY}\.json"
    rf"|kernels/{_KEY}\.\w+|verified/{_KEY}"
)
_CACHE_FOLDERS = {  # the files that mark an entry, by its kind
    "texts": ["texts.json"],
    "tokenizers": ["tokenizer.json"],
    "inputs": ["texts.jsonl", "texts.zip", "stdin", "pipe"],
    "downloads": [".stamps.json"],
}
_RECORDS = {  # a file that marks its folder, and the top-level keys that make it ours
    "run.json": ("version", "starts"),
    "comparison.json": ("version", "question"),
    "summary.json": ("weights_sha256", "tasks"),  # a suite of runs
    "corpus.json": ("version", "tokenizer_sha256"),
}
_RECORD_BYTES = 2**20  # in which those keys are looked for
_CARD_LINE = '\nNAME = "."  # this folder, or its name on the Hub\n'
_PRICES = r'\{\n  "version": \d+,\n  "machine": '
_REPORT = r"<!doctype html>\n(.*\n){3}.*default-src 'none'; img-src data:; style-src"
_OPENINGS = {  # how our single files begin, by suffix
    ".csv": r"\ufeff(budget,variant,verdict,|run,budget,status,|quantity,budget,value,"
    r"|file,row,id\n|.*,prediction(,confidence|,cut|,unfinished)*\n)",
    ".jsonl": r'\{.*, "prediction": ("[^"]*"|-?\d+|true|false), "confidence": [\d.e-]+'
    r'(, "cut": \w+)?\}\n',
    ".json": _PRICES,
    "": _PRICES,
    ".html": _REPORT,
    ".htm": _REPORT,
}


def is_own_output(path: Path) -> bool:
    """Tell whether shoestring wrote a file or a folder: a run, a report, the cache and so on."""
    path = path.resolve()
    if is_unfinished(path):
        return True
    if path.is_dir():
        return _is_own_folder(path)
    if _CACHE_FILE.fullmatch(f"{path.parent.name}/{path.name}"):
        return True
    opening = _OPENINGS.get(path.suffix.lower())
    return bool(opening and re.match(opening, _read_start(path)))


def is_model(folder: Path) -> bool:
    """Tell whether a folder holds a Hugging Face model, whoever wrote it.

    An export of a published model keeps its card, so nothing tells it from anyone's.
    """
    return '"model_type"' in _read_start(folder / "config.json") and _holds(folder, "*.safetensors")


def _is_own_folder(folder: Path) -> bool:
    cache_files = _CACHE_FOLDERS.get(folder.parent.name, [])
    if re.fullmatch(_KEY, folder.name) and _holds(folder, *cache_files):
        return True
    for name, keys in _RECORDS.items():
        record = _read_start(folder / name, _RECORD_BYTES)
        if all(f'\n  "{key}": ' in record for key in keys):
            return True
    has_settings = "\ncheckpoint:" in _read_start(folder / "config.yaml")
    if has_settings and _holds(folder, LOCK, "checkpoints/step-*"):  # a Trainer's
        return True
    if _read_start(folder / "Modelfile").startswith("FROM ./model.gguf\n"):
        return True
    if '"shoestring_onnx_version"' in _read_start(folder / "config.json"):
        return True
    return _CARD_LINE in _read_start(folder / "README.md") and _holds(folder, "*.safetensors")


def _holds(folder: Path, *patterns: str) -> bool:
    """Tell whether anything in a folder matches one of the globs."""
    return any(any(folder.glob(pattern)) for pattern in patterns)


def _read_start(path: Path, size: int = 2**16) -> str:
    """Return a file's first bytes as text, or nothing if it cannot be read.

    Such a file is for its reader to report.
    """
    try:
        if not path.is_file():  # opening a pipe would wait for ever
            return ""
        with path.open("rb") as file:
            return file.read(size).decode(errors="replace")
    except OSError:
        return ""
