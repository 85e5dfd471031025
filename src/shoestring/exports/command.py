"""One `export` command."""

import logging
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

from shoestring.errors import InputError
from shoestring.exports.gguf import save_gguf
from shoestring.hub.card import CARD, MODULE_CARD, copy_card, model_card, training_section_in
from shoestring.hub.contents import visible_files
from shoestring.hub.conventions import left_behind
from shoestring.hub.copy import EXTRAS, copy_model, model_files
from shoestring.hub.folder import load_model, read_config, save_model
from shoestring.hub.formats.registry import FORMATS
from shoestring.models.stock import StockModel
from shoestring.store.find_model import find_local, find_model
from shoestring.store.load_model import hub_name, latest_model
from shoestring.store.run_folder import RunFolder
from shoestring.utils.files import file_sha256, read_json, require_vacant

log = logging.getLogger(__name__)

Writer = Callable[[Path], None]


def export_model(name: str, folder: Path, format: str, dtype: str) -> None:
    """A folder that holds this very export already is left as it is."""
    write = _writer(name, format, dtype)
    if folder.is_dir() and visible_files(folder):
        with tempfile.TemporaryDirectory() as scratch:
            write(fresh := Path(scratch, "export"))
            if _digests(fresh) == _digests(folder):
                return
    require_vacant(folder, "Export to a new or empty folder.")
    write(folder)


def _writer(name: str, format: str, dtype: str) -> Writer:
    local = find_local(name, quiet=True)
    source = find_model(name, extras=[CARD, "*.py", *EXTRAS])
    if isinstance(source, RunFolder):
        return partial(_write_checkpoint, source, format, dtype)
    history = training_section_in(source)
    if format == "gguf":
        model, tokenizer = load_model(source, name)
        if lost := [*left_behind(source)]:
            raise InputError(
                f"In GGUF, {name} would lose {'; '.join(lost)}. Use --format transformers, and "
                "convert that with llama.cpp."
            )
        return partial(save_gguf, model=model, tokenizer=tokenizer, history=history, dtype=dtype)
    files = model_files(source, name)
    if history and MODULE_CARD in (own := (source / CARD).read_text("utf-8", "replace")):
        card = own
    elif history and _needs_own_code(source, name):  # which an export never runs
        card = f"{copy_card(read_json(source / 'config.json'))}\n{history}"
    elif history:
        card = model_card(*load_model(source, name, quiet=True), history)
    elif local is None and (source / CARD).is_file():  # published, with its licence and credit
        card = (source / CARD).read_text("utf-8", "replace")
    else:
        card = copy_card(read_json(source / "config.json"))
    kept = {*files, source / CARD} if history else {*files}
    others = {path.relative_to(source).parts[0] for path in {*visible_files(source)} - kept}
    if local and others:
        log.warning(f"These files of {name} are not exported: {', '.join(sorted(others))}.")
    return partial(copy_model, source=source, files=files, card=card)


def _write_checkpoint(run: RunFolder, format: str, dtype: str, folder: Path) -> None:
    if run.read_architecture().origin.module:  # an export imports no code that a folder names
        raise InputError(f"{run.path} is from model.module, and has not ended. Resume it first.")
    model, tokenizer = latest_model(run)
    if format != "gguf":
        save_model(folder, model, tokenizer, base=hub_name(run.read_settings().from_model))
    elif isinstance(model, StockModel):  # which our layers may hold, once adapters are merged
        with tempfile.TemporaryDirectory() as scratch:
            save_model(merged := Path(scratch, "model"), model, tokenizer)
            save_gguf(folder, *load_model(merged, str(run.path)), "", dtype)
    else:
        save_gguf(folder, model, tokenizer, "", dtype)


def _needs_own_code(source: Path, name: str) -> bool:
    hf_config = read_config(source, name)
    return "auto_map" in hf_config and hf_config["model_type"] not in FORMATS


def _digests(folder: Path) -> dict[Path, str]:
    return {path.relative_to(folder): file_sha256(path) for path in visible_files(folder)}
