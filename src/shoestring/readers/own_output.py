"""Telling what shoestring wrote from a user's text. It goes by content, as names are common."""

import re
from pathlib import Path

from shoestring.utils.files import LOCK, PARTIAL

_KEY = "[0-9a-f]{24}"
_CACHE_FILE = re.compile(
    rf"(texts|tokens|tokenizers)/{_KEY}\.lock|(speeds|revisions)/{_KEY}\.json"
    rf"|kernels/{_KEY}\.\w+|verified/{_KEY}"
)
_CACHE_FOLDERS = {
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
_CARD_LINE = '\nNAME = "."  # this folder, or its name on the Hub\n'
_PRICES = r'\{\n  "version": \d+,\n  "machine": '
_REPORT = r"<!doctype html>\n(.*\n){3}.*default-src 'none'; img-src data:; style-src"
_OPENINGS = {
    ".csv": r"\ufeff(budget,variant,verdict,|run,budget,status,|quantity,budget,value,"
    r"|.*,prediction(,confidence|,cut|,unfinished)*\n)",
    ".jsonl": r'\{.*, "prediction": ("[^"]*"|-?\d+|true|false), "confidence": [\d.e-]+'
    r'(, "cut": \w+)?\}\n',
    ".json": _PRICES,
    "": _PRICES,
    ".html": _REPORT,
    ".htm": _REPORT,
}


def is_own_output(path: Path) -> bool:
    path = path.resolve()
    if path.name.startswith(".") and path.name.endswith(PARTIAL):
        return True
    if path.is_dir():
        return _is_own_folder(path)
    if _CACHE_FILE.fullmatch(f"{path.parent.name}/{path.name}"):
        return True
    opening = _OPENINGS.get(path.suffix.lower())
    return bool(opening and re.match(opening, _head(path)))


def is_model(folder: Path) -> bool:
    """An export of a published model keeps its card, so nothing tells it from anyone's."""
    return '"model_type"' in _head(folder / "config.json") and any(folder.glob("*.safetensors"))


def _is_own_folder(folder: Path) -> bool:
    def holds(*patterns: str) -> bool:
        return any(any(folder.glob(pattern)) for pattern in patterns)

    if re.fullmatch(_KEY, folder.name) and holds(*_CACHE_FOLDERS.get(folder.parent.name, [])):
        return True
    for name, keys in _RECORDS.items():
        head = _head(folder / name, 2**20)
        if all(f'\n  "{key}": ' in head for key in keys):
            return True
    if "\ncheckpoint:" in _head(folder / "config.yaml") and holds(LOCK, "checkpoints/step-*"):
        return True  # a Trainer's
    if _head(folder / "Modelfile").startswith("FROM ./model.gguf\n"):
        return True
    return _CARD_LINE in _head(folder / "README.md") and holds("*.safetensors")


def _head(path: Path, size: int = 2**16) -> str:
    """Empty for a file that is missing or cannot be read, which is for its reader to report."""
    try:
        if not path.is_file():  # opening a pipe would wait for ever
            return ""
        with path.open("rb") as file:
            return file.read(size).decode(errors="replace")
    except OSError:
        return ""
