"""Storing a corpus in a folder of the user's choice."""

import filecmp
import logging
import shutil
from pathlib import Path
from typing import TYPE_CHECKING, Any

from shoestring.data.sampler import training_rows
from shoestring.data.token_store import (
    FILES,
    MANIFEST,
    DamagedCorpusError,
    Manifest,
    TokenStore,
    is_token_store,
    read_manifest,
)
from shoestring.errors import InputError
from shoestring.planning.corpus import Fitted, fit_corpus, tokenize_corpus
from shoestring.readers.hub_datasets import SHARD_COUNTS
from shoestring.settings.request import Request
from shoestring.utils.files import NEW_FOLDER, atomic_directory, require_vacant, writing

if TYPE_CHECKING:  # torch takes seconds to import, and only sizing a run needs it
    from shoestring.planning.sizing import Resources

log = logging.getLogger(__name__)


def prepare_corpus(request: Request, out: Path, examples: int) -> dict[str, Any]:
    settings = request.settings
    if not is_token_store(out):
        require_vacant(out, NEW_FOLDER)
    if settings.valid and len(settings.corpus) == 1 and is_token_store(Path(settings.corpus[0])):
        raise InputError("The corpus is prepared already. Give --valid to `train` instead.")
    fitted = fit_corpus(request, _measured) if examples else None
    store = fitted.store if fitted else tokenize_corpus(request, _measured)
    if not is_token_store(out):
        with atomic_directory(out) as fresh:
            _copy(store, fresh)
    else:
        _require_same_corpus(out, store)
    try:
        report = _report(TokenStore(out))
    except DamagedCorpusError:
        log.warning(f"Replacing the damaged files of {out}.")
        with writing(out):
            _copy(store, out)
        report = _report(TokenStore(out))
    if fitted:
        report["examples"] = _first_rows(fitted, examples)
    return report


def _first_rows(fitted: Fitted, count: int) -> list[str]:
    from shoestring.objectives.base import text_tokens
    from shoestring.planning.sizing import size_run

    settings, store = size_run(fitted.request, fitted.resources), fitted.store
    rows = training_rows(store, settings, text_tokens(settings)).read(0, count).tolist()
    return store.tokenizer.backend.decode_batch(rows, skip_special_tokens=False)


def _copy(store: TokenStore, folder: Path) -> None:
    for name in FILES:
        shutil.copyfile(store.folder / name, folder / name)


def _require_same_corpus(out: Path, store: TokenStore) -> None:
    """Repairing must not overwrite another corpus. Without a manifest, the other files tell."""
    try:
        manifest = read_manifest(out)
    except DamagedCorpusError:
        others = [name for name in FILES if name != MANIFEST]
        same, _, _ = filecmp.cmpfiles(out, store.folder, others, shallow=False)
        if same != others:
            raise InputError(
                f"{out} is damaged: it has no readable {MANIFEST}, and its other files are not "
                "those of this text and these settings. Delete it, or name another folder."
            ) from None
        return
    if _essence(manifest) != _essence(store.manifest):
        raise InputError(f"{out} holds a corpus prepared from other text or settings. {NEW_FOLDER}")


def _essence(manifest: Manifest) -> dict[str, object]:
    """Less what older folders did not record."""
    dropped = {why: n for why, n in manifest.get("dropped", {}).items() if why not in SHARD_COUNTS}
    unscored = manifest.get("unscored_bytes", 0)
    return {**manifest, "checksums": None, "dropped": dropped, "unscored_bytes": unscored}


def _measured(request: Request, resources: "Resources") -> "Resources":
    if request.settings.required_budget().unit != "seconds":
        return resources
    from shoestring.distributed.device import Hardware
    from shoestring.planning.pretrain import measured

    return measured(Hardware.choose(request.settings), request, resources)


def _report(store: TokenStore) -> dict[str, Any]:
    train, valid, manifest = store.train, store.valid, store.manifest
    report: dict[str, Any] = {
        "documents": manifest["documents"],
        "bytes": train.bytes + valid.bytes + manifest.get("unscored_bytes", 0),
        "tokens": train.text_tokens() + valid.text_tokens(),
        "valid_tokens": valid.text_tokens(),
        "valid_overlap": manifest.get("valid_overlap"),
        "vocab_size": store.tokenizer.size,
        "text_sha256": manifest["text_sha256"],
        "dropped": manifest["dropped"],
    }
    if train.sources:
        report["sources"] = {
            name: {"weight": weight, "bytes": part.bytes, "tokens": part.text_tokens()}
            for (name, part), weight in zip(train.sources.items(), manifest["weights"], strict=True)
        }
    return report
