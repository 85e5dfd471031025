"""The transformers format. A model that is in it already is copied, without using our layers."""

import logging
import re
import shutil
from functools import partial
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file

from shoestring.errors import InputError
from shoestring.exports.card import make_class_card
from shoestring.exports.source import Source, Writer, load_checkpoint
from shoestring.hub import contents
from shoestring.hub.card import CARD, MODULE_CARD, make_model_card, read_card
from shoestring.hub.folder import load_model, read_config, write_model, write_weights
from shoestring.hub.formats.base import older_rope_keys
from shoestring.hub.formats.registry import FORMATS
from shoestring.store.find_model import find_local
from shoestring.store.load_model import hub_name
from shoestring.store.run_folder import RunFolder
from shoestring.tokenizer.load import open_tokenizer
from shoestring.utils.files import read_json, write_json, write_text

log = logging.getLogger(__name__)


def prepare(source: Source, _dtype: str) -> Writer:
    """Return what writes the model as a transformers folder. Refuse one that is not whole."""
    if isinstance(source.place, RunFolder):
        model, tokenizer = load_checkpoint(source.place)
        base = hub_name(source.place.read_settings().from_model)
        return partial(write_model, model=model, tokenizer=tokenizer, base=base)
    original = source.place
    is_local = find_local(source.name, quiet=True) is not None
    files = _list_model_files(original, source.name)
    card = _choose_card(original, source.name, source.history, is_local)
    if is_local:
        exported = set(files)
        if source.history:
            exported.add(original / CARD)
        _warn_of_other_files(original, source.name, exported)
    return partial(_copy_model, original=original, files=files, card=card)


def _list_model_files(folder: Path, name: str) -> list[Path]:
    """Return all files that a copy of the model needs. Refuse if one is missing or damaged."""
    read_config(folder, name)
    weights = contents.weight_files(folder)
    open_tokenizer(str(folder))
    for file in contents.matching(folder, ["[0-9]_*/config.json"]):
        if "in_features" in read_json(file) and not file.with_name(contents.WEIGHTS).is_file():
            raise InputError(
                f"The layer {file.parent.name} of {name} has no {contents.WEIGHTS}, and would be "
                "lost. Save the model in that format."
            )
    others = contents.matching(folder, [*contents.SETTINGS, *contents.EXTRAS])
    files = [*others, *_list_code_files(folder, name), *weights]
    for file in files:
        if file.suffix == ".safetensors":
            _read_metadata(file)
    return files


def _list_code_files(folder: Path, name: str) -> list[Path]:
    """Return the Python files that the model's `auto_map` names, and those that they import."""
    configs = contents.matching(folder, ["config.json", "tokenizer_config.json"])
    auto_maps = str([read_json(file).get("auto_map") for file in configs])
    unread = re.findall(r"'(\w+)\.\w+'", auto_maps)
    files: list[Path] = []
    while unread:
        file = folder / f"{unread.pop(0)}.py"
        if file in files:
            continue
        if not file.is_file():
            raise InputError(f"{name} lacks {file.name}, which its auto_map needs. Put it back.")
        files.append(file)
        unread += re.findall(r"(?m)^\s*from \.(\w+) import", file.read_text("utf-8", "replace"))
    return files


def _choose_card(folder: Path, name: str, history: str, is_local: bool) -> str:
    """Return the card for a copy. `history` is empty for a model that we did not train."""
    hf_config = read_config(folder, name)
    if not history:
        if not is_local and (folder / CARD).is_file():  # published, with its licence and credit
            return read_card(folder)
        return make_class_card(hf_config)
    if MODULE_CARD in read_card(folder):
        return read_card(folder)
    needs_own_code = "auto_map" in hf_config and hf_config["model_type"] not in FORMATS
    if needs_own_code:  # which an export never runs
        return f"{make_class_card(hf_config)}\n{history}"
    model, tokenizer = load_model(folder, name, quiet=True)
    return make_model_card(model, tokenizer, history)


def _warn_of_other_files(folder: Path, name: str, exported: set[Path]) -> None:
    others = set(contents.list_visible_files(folder)) - exported
    names = {path.relative_to(folder).parts[0] for path in others}
    if names:
        log.warning(f"These files of {name} are not exported: {', '.join(sorted(names))}.")


def _copy_model(folder: Path, original: Path, files: list[Path], card: str) -> None:
    """Copy these files of `original` into `folder`, without the local paths that they hold."""
    write_text(folder / CARD, card)
    for file in files:
        target = folder / file.relative_to(original)
        target.parent.mkdir(exist_ok=True)
        if file.suffix == ".safetensors":
            _copy_weights(file, target)
        elif file.name.endswith(("config.json", "special_tokens_map.json")):
            _copy_settings(file, target)
        else:
            shutil.copyfile(file, target)


def _read_metadata(file: Path) -> dict[str, str]:
    """Return the metadata of a safetensors file. Refuse one whose header is damaged."""
    try:
        with safe_open(file, "pt") as opened:
            return opened.metadata() or {}
    except SafetensorError as error:
        raise InputError(f"Cannot load {file}: {error}. Restore it from a copy.") from error


def _copy_weights(file: Path, target: Path) -> None:
    metadata = _read_metadata(file)
    public = _drop_paths(metadata, file)
    if public == metadata:
        shutil.copyfile(file, target)
    else:
        write_weights(target, load_file(file), public)


def _copy_settings(file: Path, target: Path) -> None:
    fields = read_json(file)
    public = _drop_paths(fields, file) | older_rope_keys(fields)
    if public == fields:
        shutil.copyfile(file, target)
    else:
        write_json(target, public)


def _drop_paths(fields: dict[str, Any], file: Path) -> dict[str, Any]:
    """Return the fields of a file without those that hold a path, and say which those are."""
    public = contents.without_paths(fields)
    if dropped := [key for key in fields if key not in public]:
        log.info(f"Paths are left out of {file.name}: {', '.join(dropped)}.")
    return public
