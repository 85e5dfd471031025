"""Opening a trained model by its name, or as a run has it."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import torch

from shoestring.devices import host_memory
from shoestring.errors import InputError
from shoestring.hub import adapter
from shoestring.hub.contents import SENTENCE_FILES
from shoestring.hub.folder import load_model, read_architecture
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
from shoestring.store.find_model import (
    find_adapted,
    find_configuration,
    find_model,
    model_identity,
    read_latest_weights,
)
from shoestring.store.run_folder import RunFolder
from shoestring.tokenizer.tokenizer import Tokenizer
from shoestring.utils.download import without_revision
from shoestring.utils.files import NEW_FOLDER

log = logging.getLogger(__name__)

_FLOAT32_BYTES = 4


def open_model(
    name: str, quiet: bool = False, asked: Settings | None = None
) -> tuple[Model, Tokenizer]:
    """Load a model and its tokenizer, from a run, a folder or the Hub.

    `quiet` is for a second opening, when the user has already been told what is left out.
    """
    found = _find_loadable(name, quiet, asked)
    if isinstance(found, RunFolder):
        return latest_model(found, quiet, asked)
    return load_model(found, name, quiet, asked=asked)


def open_language_model(name: str, asked: Settings) -> tuple[Model, Tokenizer]:
    """Load a model and its tokenizer, and refuse a model that cannot predict tokens."""
    model, tokenizer = open_model(name, asked=asked)
    require_token_head(model.config, name)
    return model, tokenizer


def outline(name: str, asked: Settings | None) -> Architecture:
    """Return a model's architecture, without downloading or reading its weights."""
    found = find_configuration(name, _list_trusted_code(asked))
    if isinstance(found, Path) and adapter.is_adapter(found):
        return outline(find_adapted(found, name), asked)
    if isinstance(found, Path):
        return read_architecture(found, name, asked)
    config = found.read_architecture()
    if asked and asked.from_model and (config.origin.stock or asked.lora.rank):
        raise InputError(
            f"The run in {name} has not ended. To start from it as it is, first write it out: "
            f"shoestring export {name} FOLDER."
        )
    return config


def parameters_of(config: Architecture) -> int:
    """Return the number of parameters of a model with this architecture, without building it."""
    if config.origin.stock:
        return config.origin.stock["parameters"]
    return config.origin.module_parameters or parameter_count(meta_model(config))


def _find_loadable(
    name: str, quiet: bool, asked: Settings | None, extras: Sequence[str] = ()
) -> Path | RunFolder:
    """Find a model, but refuse one that we cannot use before its large files are fetched."""
    size = _FLOAT32_BYTES * parameters_of(outline(name, asked))
    if size > host_memory():
        raise InputError(
            f"{name} takes {size / 1e9:,.1f} GB in float32, and this machine allows "
            f"{host_memory() / 1e9:,.1f} GB. Choose a smaller model."
        )
    return find_model(name, quiet, extras, _list_trusted_code(asked))


def _list_trusted_code(asked: Settings | None) -> list[str]:
    """Return the patterns of a model's own code, if the user trusts it."""
    if asked and asked.model.trust_remote_code:
        return ["*.py"]
    return []


def new_model(config: Architecture, init: Init = "normal") -> Model:
    """Build a model with random weights."""
    if config.origin.module:
        return UserModel(config)
    if config.origin.stock:
        return random_stock(config)
    return init_model(config, init)


def starting_model(
    config: Architecture, settings: Settings, run: RunFolder | None = None
) -> StockModel:
    """Load the transformers model that a run starts from, with its new heads and adapters."""
    name = str(settings.from_model)
    if run:
        name = pin_base(run, name)
    assert config.origin.stock
    if config.origin.stock["has_own_code"] and not settings.model.trust_remote_code:
        raise untrusted(name)
    found = find_model(name, quiet=True, code=_list_trusted_code(settings))
    if isinstance(found, RunFolder):
        raise InputError(f"The model in {name}, which this run started from, is gone. Restore it.")
    return load_stock(found, name, config)[0]


def trained_model(
    config: Architecture, weights: Weights, settings: Settings, run: RunFolder | None = None
) -> Model:
    """Build a model from the weights that a run with these settings has trained."""
    model: Model
    if config.origin.module:
        with torch.random.fork_rng(devices=[]):
            model = UserModel(config)
    elif config.origin.needs_base:
        with torch.random.fork_rng(devices=[]):
            model = starting_model(config, settings, run)
    elif config.origin.stock:
        return stock_from_weights(config, weights)
    else:
        return model_from_weights(config, weights)
    model.load_state_dict(weights)
    return model.eval()


def hub_name(name: str | None) -> str | None:
    """Return a model's name on the Hub, or None for a local one, whose path is private."""
    if name is None or Path(name).is_absolute() or Path(name).exists():
        return None
    return without_revision(name)


def require_token_head(config: Architecture, name: str) -> None:
    """Refuse a model that has no head to predict tokens with."""
    if config.head.predicts_tokens:
        return
    remedy = "Name a pretrained model."
    if config.is_embedder:
        remedy = "It serves `shoestring embed` and `finetune`; to fill masks, train an `encoder`."
    raise InputError(f"{name} has no head that predicts tokens. {remedy}")


class Opened(NamedTuple):
    """A model and its tokenizer, with the steps that turn its states into one vector."""

    model: Model
    tokenizer: Tokenizer
    pipeline: Pipeline | InputError  # or why we cannot take them, which stops no other use

    def require_pipeline(self) -> Pipeline:
        """Return the steps, or refuse to make vectors without them."""
        if isinstance(self.pipeline, InputError):
            raise self.pipeline
        return self.pipeline


def open_with_pipeline(name: str, asked: Settings) -> Opened:
    """Load any model, for any use."""
    found = _find_loadable(name, False, asked, SENTENCE_FILES)
    if isinstance(found, RunFolder):
        return Opened(*latest_model(found, asked=asked), Pipeline())
    model, tokenizer = load_model(found, name, to_embed=True, asked=asked)
    try:
        pipeline = read_pipeline(found, name)
    except InputError as error:
        return Opened(model, tokenizer, error)
    if model.config.causal and (found / "tokenizer.json").is_file():
        pipeline = replace(pipeline, framing=framing_of(found / "tokenizer.json"))
    return Opened(model, tokenizer, pipeline)


def latest_model(
    run: RunFolder, quiet: bool = False, asked: Settings | None = None
) -> tuple[Model, Tokenizer]:
    """Load the model in a run's latest checkpoint, and the run's tokenizer."""
    step, weights = read_latest_weights(run)
    if not quiet:
        log.info(f"Using the checkpoint of step {step:,}.")
    # Whoever wrote the folder does not get to decide that its code may run.
    trust = {"model.trust_remote_code": bool(asked and asked.model.trust_remote_code)}
    settings = updated(run.read_settings(), trust)
    config = run.read_architecture()
    if config.origin.module:
        require_trusted(config, str(run.path), asked)
    if config.origin.needs_base:
        require_same_base(run, str(settings.from_model))
    return trained_model(config, weights, settings, run), run.read_tokenizer()


def pin_base(run: RunFolder, name: str) -> str:
    """Return the name of the run's starting model: on the Hub, at the revision that it recorded."""
    recorded = run.read_record()["inputs"].get("from_model", "")
    if recorded.startswith(f"{name}@"):
        return recorded
    return name


def require_same_base(run: RunFolder, name: str) -> None:
    """Refuse a starting model that has changed since the run began."""
    if model_identity(pin_base(run, name)) != run.read_record()["inputs"]["from_model"]:
        raise InputError(
            f"The checkpoints in {run.path} belong to {name}, which has changed since the run "
            f"began. Restore it. {NEW_FOLDER}"
        )
