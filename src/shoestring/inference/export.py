"""One `export` command."""

import logging
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

from shoestring.checkpoint.load_model import fetch, find_local, latest_model
from shoestring.checkpoint.run_folder import RunFolder
from shoestring.errors import InputError
from shoestring.hub.card import CARD, copy_card, model_card, training_section_in
from shoestring.hub.contents import visible_files
from shoestring.hub.copy import EXTRAS, copy_model, model_files
from shoestring.hub.folder import load_model, losses, save_model
from shoestring.hub.gguf import save_gguf
from shoestring.utils.files import file_sha256, read_json, require_vacant

log = logging.getLogger(__name__)

Writer = Callable[[Path], None]


def export_model(name: str, folder: Path, format: str) -> None:
    """A folder that holds this very export already is left as it is."""
    write = _writer(name, format)
    if folder.is_dir() and visible_files(folder):
        with tempfile.TemporaryDirectory() as scratch:
            write(fresh := Path(scratch, "export"))
            if _digests(fresh) == _digests(folder):
                return
    require_vacant(folder, "Export to a new or empty folder.")
    write(folder)


def _writer(name: str, format: str) -> Writer:
    local = find_local(name)
    source = local or fetch(name, [CARD, "*.py", *EXTRAS])
    if isinstance(source, RunFolder):
        model, tokenizer = latest_model(source)
        save = save_gguf if format == "gguf" else save_model
        return partial(save, model=model, tokenizer=tokenizer, history="")
    history = training_section_in(source)
    if format == "gguf":
        model, tokenizer = load_model(source, name)
        if lost := [*losses(source, model.config.family)]:
            raise InputError(
                f"In GGUF, {name} would lose {'; '.join(lost)}. Use --format transformers, and "
                "convert that with llama.cpp."
            )
        return partial(save_gguf, model=model, tokenizer=tokenizer, history=history)
    files = model_files(source, name)
    if history:
        model, tokenizer = load_model(source, name, quiet=True)
        card = model_card(model.config, tokenizer, history)
    elif local is None and (source / CARD).is_file():  # published, with its licence and credit
        card = (source / CARD).read_text("utf-8", "replace")
    else:
        card = copy_card(read_json(source / "config.json"))
    kept = {*files, source / CARD} if history else {*files}
    others = {path.relative_to(source).parts[0] for path in {*visible_files(source)} - kept}
    if local and others:
        log.warning(f"These files of {name} are not exported: {', '.join(sorted(others))}.")
    return partial(copy_model, source=source, files=files, card=card)


def _digests(folder: Path) -> dict[Path, str]:
    return {path.relative_to(folder): file_sha256(path) for path in visible_files(folder)}
