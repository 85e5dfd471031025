"""Finding a trained model: in a run, in a transformers folder, or on the Hub."""

import hashlib
import logging
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path

import torch

from shoestring.checkpoint.run_folder import RunFolder
from shoestring.checkpoint.store import Checkpoints
from shoestring.devices import host_memory
from shoestring.errors import InputError
from shoestring.hub import adapter, contents
from shoestring.hub.copy import SENTENCE_FILES
from shoestring.hub.folder import load_model, read_architecture, read_config, writing
from shoestring.hub.formats.base import Weights
from shoestring.hub.sentence import Pipeline, framing_of, read_pipeline
from shoestring.hub.stock import load_stock, random_stock, stock_from_weights, untrusted
from shoestring.hub.user import require_trusted
from shoestring.models.base import Model
from shoestring.models.embedding import parameter_count
from shoestring.models.init import init_model, meta_model, model_from_weights
from shoestring.models.stock import StockModel
from shoestring.models.user import UserModel
from shoestring.settings.architecture import Architecture, Init
from shoestring.settings.keys import updated
from shoestring.settings.schema import Settings
from shoestring.tokenizer.tokenizer import Tokenizer
from shoestring.utils.download import at_revision, download, without_revision
from shoestring.utils.files import NEW_FOLDER, file_sha256, fingerprint, read_json

log = logging.getLogger(__name__)

_POOLING_FILES = [name for name in SENTENCE_FILES if name.endswith(".json")]
_CONFIGS = ["config.json", adapter.CONFIG]
_KINDS = "Name a run folder, a transformers folder or a model on the Hugging Face Hub."


def open_model(
    name: str, quiet: bool = False, asked: Settings | None = None
) -> tuple[Model, Tokenizer]:
    """`quiet` is for a second opening, when the user has been told what is left out."""
    found = _find_loadable(name, quiet, asked)
    if isinstance(found, RunFolder):
        return latest_model(found, quiet, asked)
    return load_model(found, name, quiet, asked=asked)


def open_language_model(name: str, asked: Settings) -> tuple[Model, Tokenizer]:
    model, tokenizer = open_model(name, asked=asked)
    require_token_head(model.config, name)
    return model, tokenizer


def outline(name: str, asked: Settings | None) -> Architecture:
    """A model's sizes, without downloading or reading its weights."""
    found = find_local(name, quiet=True) or _download(name, [*_CONFIGS, *_code(asked)])
    if isinstance(found, Path) and adapter.is_adapter(found):
        return outline(_find_adapted(found, name), asked)
    if isinstance(found, Path):
        return read_architecture(found, name, asked)
    config, is_training = found.read_architecture(), asked and asked.from_model
    if asked and is_training and (config.stock or asked.lora.rank):
        raise InputError(
            f"The run in {name} has not ended. To start from it as it is, first write it out: "
            f"shoestring export {name} FOLDER."
        )
    return config


def name_tokenizer(name: str) -> str:
    """Return where a model's tokenizer is, which for an adapter may be with its base."""
    found = find_local(name, quiet=True) or _download(name, [*_CONFIGS, "tokenizer.json"])
    if isinstance(found, RunFolder):
        return name
    if (found / "tokenizer.json").is_file():
        return str(found)
    if adapter.is_adapter(found):
        return name_tokenizer(_find_adapted(found, name))
    return name


def parameters_of(config: Architecture) -> int:
    if config.stock:
        return config.stock["parameters"]
    return config.module_parameters or parameter_count(meta_model(config))


def _find_loadable(
    name: str, quiet: bool, asked: Settings | None, extras: Sequence[str] = ()
) -> Path | RunFolder:
    """A model that we cannot use is refused before its large files are downloaded or read."""
    if (size := 4 * parameters_of(outline(name, asked))) > host_memory():
        raise InputError(
            f"{name} takes {size / 1e9:,.1f} GB in float32, and this machine allows "
            f"{host_memory() / 1e9:,.1f} GB. Choose a smaller model."
        )
    return find_model(name, quiet, extras, _code(asked))


def find_model(
    name: str, quiet: bool = False, extras: Sequence[str] = (), code: Sequence[str] = ()
) -> Path | RunFolder:
    """Return a whole and intact model, which is downloaded or merged if need be."""
    found = find_local(name, quiet) or _fetch(name, extras, code)
    if isinstance(found, RunFolder):
        return found
    if adapter.is_adapter(found):
        if not quiet:
            base = _find_adapted(found, name)
            log.info(f"{name} is a LoRA adapter. Using it merged into {base}.")
        return Path(_merge_adapter(found.resolve(), name, model_identity(name)).name, "merged")
    _require_intact(found)
    return found


def _require_intact(folder: Path) -> None:
    """Refuse a run's export if its weights are not those that the run's summary names."""
    run = RunFolder(folder.resolve().parent)
    if folder.resolve() != run.model or not (run.is_run() and run.summary.is_file()):
        return
    recorded = run.read_summary()["weights_sha256"]
    weights = contents.weight_files(folder)[0]
    if recorded and file_sha256(weights) != recorded:
        raise InputError(
            f"{weights} is damaged or changed: it does not match the hash in the run's summary. "
            f"Restore it, or delete {folder} and repeat the command that trained it. To use "
            "weights that you changed on purpose, move that folder out of the run."
        )


def _find_adapted(folder: Path, name: str) -> str:
    """Return the name of an adapter's base, once it is known to be a whole model."""
    base = adapter.name_base(folder, name)
    try:
        found = find_local(base, quiet=True) or _download(base, _CONFIGS)
        if isinstance(found, RunFolder) or adapter.is_adapter(found):
            raise InputError("That is another adapter, or a run that has not ended.")
    except InputError as error:
        raise InputError(
            f"{name} is an adapter for {base}, as base_model_name_or_path in its "
            f"{adapter.CONFIG} says. {error}"
        ) from error
    return base


@cache
def _merge_adapter(folder: Path, name: str, _identity: str) -> tempfile.TemporaryDirectory[str]:
    """Merge once for each content, into a folder that is removed when the process ends."""
    base = find_model(_find_adapted(folder, name), quiet=True, extras=SENTENCE_FILES)
    assert isinstance(base, Path)
    scratch = tempfile.TemporaryDirectory(prefix="shoestring-")
    with writing(Path(scratch.name, "merged")) as fresh:
        adapter.write_merged(fresh, folder, base, name)
    return scratch


def _code(asked: Settings | None) -> list[str]:
    return ["*.py"] if asked and asked.model.trust_remote_code else []


def new_model(config: Architecture, init: Init = "normal") -> Model:
    if config.module:
        return UserModel(config)
    return random_stock(config) if config.stock else init_model(config, init)


def starting_model(
    config: Architecture, settings: Settings, run: RunFolder | None = None
) -> StockModel:
    """What a run in the classes of transformers starts from, with its new heads and adapters."""
    name = str(settings.from_model)
    if run:
        name = pin_base(run, name)
    assert config.stock
    if config.stock["has_own_code"] and not settings.model.trust_remote_code:
        raise untrusted(name)
    found = find_model(name, quiet=True, code=_code(settings))
    if isinstance(found, RunFolder):
        raise InputError(f"The model in {name}, which this run started from, is gone. Restore it.")
    return load_stock(found, name, config)[0]


def trained_model(
    config: Architecture, weights: Weights, settings: Settings, run: RunFolder | None = None
) -> Model:
    """From the weights of a run with these settings."""
    if not (config.needs_base or config.module):
        return (stock_from_weights if config.stock else model_from_weights)(config, weights)
    with torch.random.fork_rng(devices=[]):
        model = UserModel(config) if config.module else starting_model(config, settings, run)
    model.load_state_dict(weights)
    return model.eval()


def hub_name(name: str | None) -> str | None:
    """None for a local model, whose path is nobody else's business."""
    if name is None or Path(name).is_absolute() or Path(name).exists():
        return None
    return without_revision(name)


def require_token_head(config: Architecture, name: str) -> None:
    if config.token_head:
        return
    remedy = "Name a pretrained model."
    if config.is_embedder:
        remedy = "It serves `shoestring embed` and `finetune`; to fill masks, train an `encoder`."
    raise InputError(f"{name} has no head that predicts tokens. {remedy}")


def open_sentence_encoder(name: str, asked: Settings) -> tuple[Model, Tokenizer, Pipeline]:
    """Any model, with the steps that make a text's vector of its states."""
    found = _find_loadable(name, False, asked, SENTENCE_FILES)
    if isinstance(found, RunFolder):
        return *latest_model(found, asked=asked), Pipeline()
    pipeline = read_pipeline(found, name)
    model, tokenizer = load_model(found, name, to_embed=True, asked=asked)
    if model.config.causal and (found / "tokenizer.json").is_file():
        pipeline = replace(pipeline, framing=framing_of(found / "tokenizer.json"))
    return model, tokenizer, pipeline


def model_identity(name: str) -> str:
    """Equal for the same weights, configuration and tokenizer, wherever they lie."""
    found = find_local(name, quiet=True)
    if found is None:
        return at_revision(name, _download(name, _CONFIGS).name)
    if isinstance(found, RunFolder):
        weights = {
            key: hashlib.sha256(w.flatten().view(torch.uint8).numpy().data).hexdigest()
            for key, w in _latest_weights(found)[1].items()
        }
        record = found.read_record()
        tokenizer = file_sha256(found.tokenizer), record.get("end_token")
        return fingerprint(weights, record["architecture"], tokenizer)
    if adapter.is_adapter(found):
        hashes = {file.name: file_sha256(file) for file in adapter.list_files(found, name)}
        return fingerprint(hashes, model_identity(_find_adapted(found, name)))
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
    """A transformers folder, an adapter, or a run whose newest model is in a checkpoint."""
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
    if adapter.is_adapter(path):
        export = adapter.find_merged_export(path)
        if export and not quiet:
            log.info(f"{name} is a LoRA adapter. Using {export}, into which it is merged.")
        return export or path
    return path if (path / "config.json").is_file() else None


def _fetch(name: str, extras: Sequence[str], code: Sequence[str]) -> Path:
    """Download a model or an adapter from the Hub."""
    small = _download(name, [*_CONFIGS, "*.safetensors.index.json"])
    if adapter.is_adapter(small):
        return _download(name, [adapter.WEIGHTS, *contents.SETTINGS])
    read_config(small, name)
    weights = [contents.WEIGHTS, contents.ORDER_WEIGHTS, *contents.weight_names(small), *code]
    return _download(name, [*weights, *contents.SETTINGS, *(extras or _POOLING_FILES)])


def latest_model(
    run: RunFolder, quiet: bool = False, asked: Settings | None = None
) -> tuple[Model, Tokenizer]:
    step, weights = _latest_weights(run)
    if not quiet:
        log.info(f"Using the checkpoint of step {step:,}.")
    # Whoever wrote the folder does not get to decide that its code may run.
    trust = {"model.trust_remote_code": bool(_code(asked))}
    config, settings = run.read_architecture(), updated(run.read_settings(), trust)
    if config.module:
        require_trusted(config, str(run.path), asked)
    if config.needs_base:
        require_same_base(run, str(settings.from_model))
    return trained_model(config, weights, settings, run), run.read_tokenizer()


def pin_base(run: RunFolder, name: str) -> str:
    """Return the name of the run's starting model: on the Hub, at the revision that it recorded."""
    recorded = run.read_record().get("inputs", {}).get("from_model", "")
    if recorded.startswith(f"{name}@"):
        return recorded
    return name


def require_same_base(run: RunFolder, name: str) -> None:
    if model_identity(pin_base(run, name)) != run.read_record()["inputs"]["from_model"]:
        raise InputError(
            f"The checkpoints in {run.path} belong to {name}, which has changed since the run "
            f"began. Restore it. {NEW_FOLDER}"
        )


def _download(name: str, patterns: list[str]) -> Path:
    folder = download(name, patterns, f"There is no model at {name}", _KINDS)
    if not contents.matching(folder, _CONFIGS):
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
