"""Which files of a transformers folder make up its model, and which of their fields are private."""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from shoestring.errors import InputError
from shoestring.tokenizer.load import FILES as TOKENIZER_FILES
from shoestring.utils.files import read_json

WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"
ORDER_WEIGHTS = "sentence_order.safetensors"  # ForMaskedLM would call them unexpected
CHAT_TEMPLATES = ["chat_template.j*", "additional_chat_templates/*.jinja"]
SETTINGS = [
    *TOKENIZER_FILES,
    *CHAT_TEMPLATES,
    *("added_tokens.json", "generation_config.json", "adapter_config.json", "modules.json"),
]
_PATH_KEY = re.compile(r"(?!base_model_).*_(file|dir|path)")
_ABSOLUTE = re.compile(r"(~?/|[A-Za-z]:[\\/]|\\\\)[^\n]+[\\/][^\n]+")


def matching(folder: Path, patterns: Iterable[str]) -> list[Path]:
    return sorted({path for pattern in patterns for path in folder.glob(pattern) if path.is_file()})


def visible_files(folder: Path) -> list[Path]:
    files = matching(folder, ["**/*"])
    return [path for path in files if "/." not in f"/{path.relative_to(folder).as_posix()}"]


def weight_names(folder: Path) -> list[str]:
    """The files that transformers would read, and its index if it would use one."""
    first = read_json(folder / "config.json").get("transformers_weights") or (
        INDEX if (folder / INDEX).is_file() and not (folder / WEIGHTS).is_file() else WEIGHTS
    )
    names = [str(first)]
    if names[0].endswith(".index.json"):
        places = read_json(folder / first).get("weight_map")
        if not isinstance(places, dict):
            raise InputError(f"{folder / first} has no weight_map. Save the model again.")
        names += sorted({*map(str, places.values())})
    for name in names:
        if not re.fullmatch(r"[^/\\:]+\.safetensors(\.index\.json)?", name):
            raise InputError(
                f"{folder} keeps weights in {name}, which is not a safetensors file in that "
                "folder. Save the model again."
            )
    return names


def weight_files(folder: Path) -> list[Path]:
    files = [folder / name for name in weight_names(folder)]
    if missing := [file.name for file in files if not file.is_file()]:
        raise InputError(f"{folder} has no {missing[0]}. Save the model in that format.")
    return [*files, *matching(folder, [ORDER_WEIGHTS])]


def without_paths(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Transformers notes where it found each file. No reader needs that."""
    return {
        key: value
        for key, value in fields.items()
        if not (isinstance(value, str) and (_PATH_KEY.fullmatch(key) or _ABSOLUTE.fullmatch(value)))
    }
