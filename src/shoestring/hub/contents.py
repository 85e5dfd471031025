"""Which files of a transformers folder make up its model, and which of their fields are private."""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from shoestring.errors import InputError
from shoestring.tokenizer.load import FILES as TOKENIZER_FILES
from shoestring.utils.files import read_json

WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
ORDER_WEIGHTS = "sentence_order.safetensors"  # ForMaskedLM would call them unexpected
ADAPTER_FOLDER = "adapter"  # at an export's top, transformers would apply it a second time
ADAPTER_FILES = f"{ADAPTER_FOLDER}/adapter_*"
CHAT_TEMPLATES = ["chat_template.j*", "additional_chat_templates/*.jinja"]
SETTINGS = [
    *TOKENIZER_FILES,
    *CHAT_TEMPLATES,
    "added_tokens.json",
    "generation_config.json",
    "adapter_config.json",
    "modules.json",
]
SENTENCE_FILES = [  # the pooling, prompts and heads of sentence-transformers
    "sentence_*_config.json",
    "config_sentence_transformers.json",
    "[0-9]_*/config.json",
    f"[0-9]_*/{WEIGHTS}",
]
EXTRAS = ["LICEN[CS]E*", "NOTICE*", ADAPTER_FILES, *SENTENCE_FILES]  # for other programs

_PATH_KEY = re.compile(r"(?!base_model_).*_(file|dir|path)")
_ABSOLUTE_PATH = re.compile(r"(~?/|[A-Za-z]:[\\/]|\\\\)[^\n]+[\\/][^\n]+")
_WEIGHTS_NAME = re.compile(r"[^/\\:]+\.safetensors(\.index\.json)?")


def matching(folder: Path, patterns: Iterable[str]) -> list[Path]:
    """Return the folder's files that match any of the glob patterns, sorted."""
    return sorted({path for pattern in patterns for path in folder.glob(pattern) if path.is_file()})


def list_visible_files(folder: Path) -> list[Path]:
    """Return all files under a folder, except hidden ones and those in hidden folders."""
    return [
        path
        for path in matching(folder, ["**/*"])
        if not any(part.startswith(".") for part in path.relative_to(folder).parts)
    ]


def weight_names(folder: Path) -> list[str]:
    """Return the names of the weight files that transformers would read, any index first."""
    first = _name_first_weight_file(folder)
    names = [first]
    if first.endswith(".index.json"):
        weight_map = read_json(folder / first).get("weight_map")
        if not isinstance(weight_map, dict):
            raise InputError(f"{folder / first} has no weight_map. Save the model again.")
        names += sorted({str(name) for name in weight_map.values()})
    for name in names:
        if not _WEIGHTS_NAME.fullmatch(name):
            raise InputError(
                f"{folder} keeps weights in {name}, which is not a safetensors file in that "
                "folder. Save the model again."
            )
    return names


def _name_first_weight_file(folder: Path) -> str:
    """Return the file that transformers opens first: the weights, or the index of their shards."""
    if stated := read_json(folder / "config.json").get("transformers_weights"):
        return str(stated)
    if (folder / INDEX).is_file() and not (folder / WEIGHTS).is_file():
        return INDEX
    return WEIGHTS


def weight_files(folder: Path) -> list[Path]:
    """Return the model's weight files and any index of them. Refuse if one is missing."""
    files = [folder / name for name in weight_names(folder)]
    for file in files:
        if not file.is_file():
            raise InputError(f"{folder} has no {file.name}. Save the model in that format.")
    return [*files, *matching(folder, [ORDER_WEIGHTS])]


def without_paths(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Return the fields without those in which transformers noted where it found a file."""
    return {key: value for key, value in fields.items() if not _holds_path(key, value)}


def _holds_path(key: str, value: object) -> bool:
    if not isinstance(value, str):
        return False
    return bool(_PATH_KEY.fullmatch(key) or _ABSOLUTE_PATH.fullmatch(value))
