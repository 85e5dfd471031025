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
    from shoestring.planning.cost import Resources

log = logging.getLogger(__name__)


def prepare_corpus(request: Request, out: Path, examples: int) -> dict[str, Any]:
    """Tokenize a corpus into `out`, and return a report with that many of its first rows."""
    settings = request.settings
    if not is_token_store(out):
        require_vacant(out, NEW_FOLDER)
    if settings.valid and len(settings.corpus) == 1 and is_token_store(Path(settings.corpus[0])):
        raise InputError("The corpus is prepared already. Give --valid to `train` instead.")
    if not examples:
        return _describe(_store_in(out, tokenize_corpus(request, _measure_if_timed)))
    fitted = fit_corpus(request, _measure_if_timed)
    report = _describe(_store_in(out, fitted.store))
    report["examples"] = _decode_first_rows(fitted, examples)
    return report


def _store_in(out: Path, store: TokenStore) -> TokenStore:
    """Copy a token store to `out`, or repair the copy that is there, and open that copy."""
    if is_token_store(out):
        _require_same_corpus(out, store)
    else:
        with atomic_directory(out) as fresh:
            _copy(store, fresh)
    try:
        return TokenStore(out)
    except DamagedCorpusError:
        log.warning(f"Replacing the damaged files of {out}.")
        with writing(out):
            _copy(store, out)
        return TokenStore(out)


def _decode_first_rows(fitted: Fitted, count: int) -> list[str]:
    """Return the text of the first rows that a run on this corpus would train on."""
    from shoestring.objectives.base import text_tokens
    from shoestring.planning.sizing import size_run

    settings = size_run(fitted.request, fitted.resources)
    store = fitted.store
    rows = training_rows(store, settings, text_tokens(settings)).read(0, count).tolist()
    return store.tokenizer.backend.decode_batch(rows, skip_special_tokens=False)


def _copy(store: TokenStore, folder: Path) -> None:
    for name in FILES:
        shutil.copyfile(store.folder / name, folder / name)


def _require_same_corpus(out: Path, store: TokenStore) -> None:
    """Refuse a folder that holds another corpus. Without a manifest, its other files tell."""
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
    if _select_defining(manifest) != _select_defining(store.manifest):
        raise InputError(f"{out} holds a corpus prepared from other text or settings. {NEW_FOLDER}")


def _select_defining(manifest: Manifest) -> dict[str, object]:
    """Return what a manifest says of its corpus, less how that was fetched and is checked."""
    dropped = {why: n for why, n in manifest.get("dropped", {}).items() if why not in SHARD_COUNTS}
    unscored = manifest.get("unscored_bytes", 0)
    return {**manifest, "checksums": None, "dropped": dropped, "unscored_bytes": unscored}


def _measure_if_timed(request: Request, resources: "Resources") -> "Resources":
    """Return the resources, with this machine's measured speed if the budget is in seconds."""
    if request.settings.required_budget().unit != "seconds":
        return resources
    from shoestring.distributed.device import Hardware
    from shoestring.planning.pretrain import measured

    return measured(Hardware.choose(request.settings), request, resources)


def _describe(store: TokenStore) -> dict[str, Any]:
    """Return the report that `prepare` prints."""
    train = store.train
    valid = store.valid
    manifest = store.manifest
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
