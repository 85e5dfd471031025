"""Finding a trained model: in a run, in a transformers folder, or on the Hub."""

import hashlib
import logging
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import torch

from shoestring.checkpoint.run_folder import RunFolder
from shoestring.checkpoint.store import Checkpoints
from shoestring.errors import InputError, ShoestringError
from shoestring.hub import contents
from shoestring.hub.copy import SENTENCE_FILES
from shoestring.hub.folder import load_model, read_config
from shoestring.hub.formats.base import Weights
from shoestring.hub.sentence import Pipeline, framing_of, read_pipeline
from shoestring.models.init import model_from_weights
from shoestring.models.transformer import Transformer
from shoestring.settings.architecture import Architecture
from shoestring.tokenizer import load as tokenizer_files
from shoestring.tokenizer.tokenizer import Tokenizer
from shoestring.utils.download import download
from shoestring.utils.files import file_sha256, fingerprint, read_json

log = logging.getLogger(__name__)

_POOLING_FILES = [name for name in SENTENCE_FILES if name.endswith(".json")]
_KINDS = "Name a run folder, a transformers folder or a model on the Hugging Face Hub."


def open_model(name: str, quiet: bool = False) -> tuple[Transformer, Tokenizer]:
    """`quiet` is for a second opening, when the user has been told what is left out."""
    found = find_local(name, quiet) or fetch(name)
    if isinstance(found, RunFolder):
        return latest_model(found, quiet)
    return load_model(found, name, quiet)


def open_language_model(name: str) -> tuple[Transformer, Tokenizer]:
    model, tokenizer = open_model(name)
    require_token_head(model.config, name)
    return model, tokenizer


def require_token_head(config: Architecture, name: str) -> None:
    if config.token_head:
        return
    remedy = "Name a pretrained model."
    if config.is_embedder:
        remedy = "It serves `shoestring embed` and `finetune`; to fill masks, train an `encoder`."
    raise InputError(f"{name} has no head that predicts tokens. {remedy}")


def open_sentence_encoder(name: str) -> tuple[Transformer, Tokenizer, Pipeline]:
    """Any model, with the steps that make a text's vector of its states."""
    found = find_local(name) or fetch(name, SENTENCE_FILES)
    if isinstance(found, RunFolder):
        return *latest_model(found), Pipeline()
    pipeline = read_pipeline(found, name)
    model, tokenizer = load_model(found, name, to_embed=True)
    if model.config.causal and (found / "tokenizer.json").is_file():
        pipeline = replace(pipeline, framing=framing_of(found / "tokenizer.json"))
    return model, tokenizer, pipeline


def model_identity(name: str) -> str:
    """Equal for the same weights, configuration and tokenizer, wherever they lie."""
    found = find_local(name, quiet=True)
    if found is None:
        return f"{name}@{_download(name, ['config.json']).name}"
    if isinstance(found, RunFolder):
        weights = {
            key: hashlib.sha256(w.flatten().view(torch.uint8).numpy().data).hexdigest()
            for key, w in _latest_weights(found)[1].items()
        }
        record = found.read_record()
        tokenizer = file_sha256(found.tokenizer), record.get("end_token")
        return fingerprint(weights, record["architecture"], tokenizer)
    files = [*contents.weight_files(found), *contents.matching(found, contents.SETTINGS)]
    return fingerprint(
        {
            file.relative_to(found).as_posix(): contents.without_paths(read_json(file))
            if file.name.endswith("config.json")
            else file_sha256(file)
            for file in files
        }
    )


def find_local(name: str, quiet: bool = False) -> Path | RunFolder | None:
    """A transformers folder, or a run whose newest model is in a checkpoint."""
    path = Path(name).expanduser()
    if (run := RunFolder(path)).is_run():
        return run.model if run.has_ended() and run.model.exists() else run
    if run.summary.is_file() and (tasks := run.read_summary().get("tasks")):
        typical = [str(path / task["median_run"]) for task in tasks.values()]
        if typical[1:]:
            raise InputError(f"{name} holds a model for each task. Name one, such as {typical[0]}.")
        if not quiet:
            log.info(f"Using the median run, {typical[0]}.")
        if found := find_local(typical[0], quiet):
            return found
        raise InputError(f"There is no model at {typical[0]}. {_KINDS}")
    return path if (path / "config.json").is_file() else None


def fetch(name: str, extras: Sequence[str] = ()) -> Path:
    """From the Hub. A model that we cannot use is refused before its large files come."""
    small = _download(name, ["config.json", "*.safetensors.index.json"])
    read_config(small, name)
    weights = [contents.WEIGHTS, contents.ORDER_WEIGHTS, *contents.weight_names(small)]
    try:
        return _download(name, [*weights, *contents.SETTINGS, *(extras or _POOLING_FILES)])
    except ShoestringError:
        if extras:
            raise
        with suppress(ShoestringError):
            return _download(name, [*weights, *contents.SETTINGS])
        # Offline, a cache from the first release holds enough to run the model, and no more.
        return _download(name, [*weights, *tokenizer_files.FILES])


def latest_model(run: RunFolder, quiet: bool = False) -> tuple[Transformer, Tokenizer]:
    step, weights = _latest_weights(run)
    if not quiet:
        log.info(f"Using the checkpoint of step {step:,}.")
    return model_from_weights(run.read_architecture(), weights), run.read_tokenizer()


def _download(name: str, patterns: list[str]) -> Path:
    folder = download(name, patterns, f"There is no model at {name}", _KINDS)
    if not (folder / "config.json").is_file():
        raise InputError(f"{name} on the Hub has no config.json. {_KINDS}")
    return folder


def _latest_weights(run: RunFolder) -> tuple[int, Weights]:
    """The run may be training meanwhile."""
    checkpoints = Checkpoints(run.checkpoints)
    found = checkpoints.load_first(checkpoints.steps()[::-1], set_aside=False)
    if found is None:
        raise InputError(f"The run in {run.path} has no model or checkpoint yet. Let it train.")
    step, state = found
    return step, {key.removeprefix("model."): w for key, w in state["updater"]["weights"].items()}
