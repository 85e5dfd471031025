"""Finding the files of a model: in a run, in a folder, on the Hub, or by merging an adapter."""

import hashlib
import logging
import tempfile
from collections.abc import Sequence
from functools import cache
from pathlib import Path

import torch

from shoestring.data.cache import verify
from shoestring.errors import InputError
from shoestring.hub import adapter, contents
from shoestring.hub.contents import SENTENCE_FILES
from shoestring.hub.folder import read_config, writing
from shoestring.hub.formats.base import Weights
from shoestring.store.checkpoints import Checkpoints
from shoestring.store.run_folder import RunFolder
from shoestring.utils.download import at_revision, download
from shoestring.utils.files import read_json
from shoestring.utils.hashing import file_sha256, fingerprint

log = logging.getLogger(__name__)

_POOLING_FILES = [name for name in SENTENCE_FILES if name.endswith(".json")]
_CONFIGS = ["config.json", adapter.CONFIG]
_KINDS = "Name a run folder, a transformers folder or a model on the Hugging Face Hub."


def find_model(
    name: str, quiet: bool = False, extras: Sequence[str] = (), code: Sequence[str] = ()
) -> Path | RunFolder:
    """Return a whole and intact model, which is downloaded or merged if need be.

    `extras` and `code` are patterns of further files to download from the Hub.
    """
    found = find_local(name, quiet) or _fetch(name, extras, code)
    if isinstance(found, RunFolder):
        return found
    if adapter.is_adapter(found):
        if not quiet:
            base = find_adapted(found, name)
            log.info(f"{name} is a LoRA adapter. Using it merged into {base}.")
        scratch = _merge_adapter(found.resolve(), name, model_identity(name))
        return Path(scratch.name, "merged")
    _require_intact(found)
    return found


def find_configuration(name: str, extras: Sequence[str] = ()) -> Path | RunFolder:
    """Return where a model or an adapter is described, without downloading its weights."""
    return find_local(name, quiet=True) or _download(name, [*_CONFIGS, *extras])


def find_local(name: str, quiet: bool = False) -> Path | RunFolder | None:
    """Return the folder of a model or adapter, a run whose model is in a checkpoint, or None."""
    path = Path(name).expanduser()
    run = RunFolder(path)
    if run.is_run():
        if run.has_ended() and run.model.exists():
            return run.model
        return run
    if run.summary.is_file() and run.read_summary().get("tasks"):
        return _find_median_run(run, name, quiet)
    if adapter.is_adapter(path):
        export = adapter.find_merged_export(path)
        if export and not quiet:
            log.info(f"{name} is a LoRA adapter. Using {export}, into which it is merged.")
        return export or path
    if (path / "config.json").is_file():
        return path
    return None


def _find_median_run(suite: RunFolder, name: str, quiet: bool) -> Path | RunFolder:
    """Return the model of the seed with the median score, in a suite of one task."""
    tasks = suite.read_summary()["tasks"].values()
    first, *others = (str(suite.path / task["median_run"]) for task in tasks)
    if others:
        raise InputError(f"{name} holds a model for each task. Name one, such as {first}.")
    if not quiet:
        log.info(f"Using the median run, {first}.")
    found = find_local(first, quiet)
    if found is None:
        raise InputError(f"There is no model at {first}. {_KINDS}")
    return found


def find_adapted(folder: Path, name: str) -> str:
    """Return the name of an adapter's base, once it is known to be a whole model."""
    base = adapter.name_base(folder, name)
    try:
        found = find_configuration(base)
        if isinstance(found, RunFolder) or adapter.is_adapter(found):
            raise InputError("That is another adapter, or a run that has not ended.")
    except InputError as error:
        raise InputError(
            f"{name} is an adapter for {base}, as base_model_name_or_path in its "
            f"{adapter.CONFIG} says. {error}"
        ) from error
    return base


def name_tokenizer(name: str) -> str:
    """Return where a model's tokenizer is, which for an adapter may be with its base."""
    found = find_configuration(name, ["tokenizer.json"])
    if isinstance(found, RunFolder):
        return name
    if (found / "tokenizer.json").is_file():
        return str(found)
    if adapter.is_adapter(found):
        return name_tokenizer(find_adapted(found, name))
    return name


def model_identity(name: str) -> str:
    """Return a fingerprint of a model's weights, configuration and tokenizer, wherever they lie."""
    found = find_local(name, quiet=True)
    if found is None:
        return at_revision(name, _download(name, _CONFIGS).name)
    if isinstance(found, RunFolder):
        return _fingerprint_run(found)
    if adapter.is_adapter(found):
        hashes = {file.name: _hash_file(file) for file in adapter.list_files(found, name)}
        return fingerprint(hashes, model_identity(find_adapted(found, name)))
    parts: dict[str, object] = {}
    for file in [*contents.weight_files(found), *contents.matching(found, contents.SETTINGS)]:
        key = file.relative_to(found).as_posix()
        if file.name.endswith("config.json"):
            parts[key] = contents.without_paths(read_json(file))
        else:
            parts[key] = _hash_file(file)
    return fingerprint(parts)


def _fingerprint_run(run: RunFolder) -> str:
    """Return a fingerprint of the model in a run's latest checkpoint."""
    _, weights = read_latest_weights(run)
    hashes = {
        name: hashlib.sha256(weight.flatten().view(torch.uint8).numpy().data).hexdigest()
        for name, weight in weights.items()
    }
    record = run.read_record()
    tokenizer = (file_sha256(run.tokenizer), record["end_token"])
    return fingerprint(hashes, record["architecture"], tokenizer)


def _hash_file(path: Path) -> str:
    """Return a file's SHA-256. A process reads the file again only if it has been touched."""
    stat = path.stat()
    stamp = (stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
    return _hash_once(path.resolve(), stamp)


@cache
def _hash_once(path: Path, _stamp: tuple[int, ...]) -> str:
    return file_sha256(path)


def read_latest_weights(run: RunFolder) -> tuple[int, Weights]:
    """Return the step and the model's weights of a run's latest checkpoint, even as it trains."""
    found = Checkpoints(run.checkpoints).read_latest()
    if found is None:
        raise InputError(f"The run in {run.path} has no model or checkpoint yet. Let it train.")
    step, state = found
    if run.summary.is_file() and step < run.read_summary().get("weights_step", 0):
        raise InputError(
            f"{run.model} is gone, and the checkpoint that is left is from before the run's end. "
            f"Restore it, or train the rest again: shoestring train --out {run.path}."
        )
    return step, {key.removeprefix("model."): w for key, w in state["updater"]["weights"].items()}


def _require_intact(folder: Path) -> None:
    """Refuse a run's export if its weights are not those that the run's summary names."""
    run = RunFolder(folder.resolve().parent)
    if folder.resolve() != run.model or not (run.is_run() and run.summary.is_file()):
        return
    recorded = run.read_summary()["weights_sha256"]
    weights = contents.weight_files(folder)[0]

    def check() -> None:
        if recorded and _hash_file(weights) != recorded:
            raise InputError(
                f"{weights} is damaged or changed: it does not match the hash in the run's "
                f"summary. Restore it, or delete {folder} and repeat the command that trained it. "
                "To use weights that you changed on purpose, move that folder out of the run."
            )

    verify([weights, run.summary], check)


@cache
def _merge_adapter(folder: Path, name: str, _identity: str) -> tempfile.TemporaryDirectory[str]:
    """Merge once for each content, into a folder that is removed when the process ends."""
    base = find_model(find_adapted(folder, name), quiet=True, extras=SENTENCE_FILES)
    assert isinstance(base, Path)
    scratch = tempfile.TemporaryDirectory(prefix="shoestring-")
    with writing(Path(scratch.name, "merged")) as fresh:
        adapter.write_merged(fresh, folder, base, name)
    return scratch


def _fetch(name: str, extras: Sequence[str], code: Sequence[str]) -> Path:
    """Download a model or an adapter from the Hub."""
    small = _download(name, [*_CONFIGS, "*.safetensors.index.json"])
    if adapter.is_adapter(small):
        return _download(name, [adapter.WEIGHTS, *contents.SETTINGS])
    read_config(small, name)
    weights = [contents.WEIGHTS, contents.ORDER_WEIGHTS, *contents.weight_names(small), *code]
    return _download(name, [*weights, *contents.SETTINGS, *(extras or _POOLING_FILES)])


def _download(name: str, patterns: list[str]) -> Path:
    """Download the files of a Hub model that match the patterns, and return their folder."""
    folder = download(name, patterns, f"There is no model at {name}", _KINDS)
    if not contents.matching(folder, _CONFIGS):
        raise InputError(f"{name} on the Hub has no config.json. {_KINDS}")
    return folder
