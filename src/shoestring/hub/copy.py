"""Exporting a transformers folder as it is, without passing it through our layers."""

import logging
import re
import shutil
from pathlib import Path

from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file

from shoestring.errors import InputError
from shoestring.hub import contents
from shoestring.hub.card import CARD
from shoestring.hub.folder import read_config, write_weights, writing
from shoestring.hub.formats.base import older_keys
from shoestring.hub.lora import FOLDER as ADAPTER
from shoestring.tokenizer.load import open_tokenizer
from shoestring.utils.files import read_json, write_json, write_text

log = logging.getLogger(__name__)

SENTENCE_FILES = [  # the pooling, prompts and heads of sentence-transformers
    "sentence_*_config.json",
    "config_sentence_transformers.json",
    "[0-9]_*/config.json",
    f"[0-9]_*/{contents.WEIGHTS}",
]
EXTRAS = ["LICEN[CS]E*", "NOTICE*", f"{ADAPTER}/adapter_*", *SENTENCE_FILES]  # for other programs


def model_files(source: Path, name: str) -> list[Path]:
    """All that a copy needs. One that could not be whole is refused."""
    read_config(source, name)
    weights = contents.weight_files(source)
    open_tokenizer(str(source))
    for file in contents.matching(source, ["[0-9]_*/config.json"]):
        if "in_features" in read_json(file) and not file.with_name(contents.WEIGHTS).is_file():
            raise InputError(
                f"The layer {file.parent.name} of {name} has no {contents.WEIGHTS}, and would be "
                "lost. Save the model in that format."
            )
    classes = contents.matching(source, ["config.json", "tokenizer_config.json"])
    modules = re.findall(r"'(\w+)\.\w+'", str([read_json(f).get("auto_map") for f in classes]))
    code = [source / f"{module}.py" for module in dict.fromkeys(modules)]
    for file in code:  # it grows by what each file imports from beside it
        if not file.is_file():
            raise InputError(f"{name} lacks {file.name}, which its auto_map needs. Put it back.")
        imported = re.findall(r"(?m)^\s*from \.(\w+) import", file.read_text("utf-8", "replace"))
        code += {source / f"{module}.py" for module in imported} - {*code}
    return [*contents.matching(source, [*contents.SETTINGS, *EXTRAS]), *code, *weights]


def copy_model(folder: Path, source: Path, files: list[Path], card: str) -> None:
    with writing(folder) as fresh:
        write_text(fresh / CARD, card)
        for file in files:
            (target := fresh / file.relative_to(source)).parent.mkdir(exist_ok=True)
            if file.suffix == ".safetensors":
                _copy_weights(file, target)
            elif file.name.endswith(("config.json", "special_tokens_map.json")):
                _copy_settings(file, target)
            else:
                shutil.copyfile(file, target)


def _copy_weights(file: Path, target: Path) -> None:
    try:
        with safe_open(file, "pt") as opened:
            metadata = opened.metadata() or {}
    except SafetensorError as error:
        raise InputError(f"Cannot load {file}: {error}. Restore it from a copy.") from error
    if (public := _public(metadata, file)) == metadata:
        shutil.copyfile(file, target)
    else:
        write_weights(target, load_file(file), public)


def _copy_settings(file: Path, target: Path) -> None:
    fields = read_json(file)
    if (public := _public(fields, file) | older_keys(fields)) == fields:
        shutil.copyfile(file, target)
    else:
        write_json(target, public)


def _public(fields: dict[str, str], file: Path) -> dict[str, str]:
    public = contents.without_paths(fields)
    if dropped := [key for key in fields if key not in public]:
        log.info(f"Paths are left out of {file.name}: {', '.join(dropped)}.")
    return public
