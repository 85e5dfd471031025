"""The export of a model from `model.module`: its weights, and the import path of its class."""

from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import load_file

from shoestring.errors import InputError
from shoestring.hub.contents import WEIGHTS
from shoestring.hub.formats.base import HFConfig, Weights
from shoestring.models.user import UserModel
from shoestring.settings.architecture import Architecture
from shoestring.settings.schema import Settings

MODEL_TYPE = "shoestring-module"
_VERSION = 1


def to_config_and_weights(model: UserModel) -> tuple[HFConfig, Weights]:
    """Return the content of config.json, and the weights by the module's own names."""
    hf_config = {
        "model_type": MODEL_TYPE,
        "version": _VERSION,
        "architecture": model.config.to_flat(),
    }
    state = model.network.state_dict()
    return hf_config, {name: weight.contiguous().clone() for name, weight in state.items()}


def require_trusted(config: Architecture, name: str, asked: Settings | None) -> None:
    """Refuse to import a model's class unless the user has named that class or trusts the model.

    Whoever wrote a folder does not get to decide which code is imported.
    """
    asked = asked or Settings()
    if asked.from_model:
        raise InputError(
            f"{name} is from model.module, and cannot be trained further. Use --extend."
        )
    if not (asked.model.module == config.origin.module or asked.model.trust_remote_code):
        raise InputError(
            f"{name} needs the class {config.origin.module}. To let it be imported, add "
            "--set model.trust_remote_code=true."
        )


def read_user_architecture(hf_config: HFConfig, name: str) -> Architecture:
    """Return the architecture that `to_config_and_weights` stored."""
    if hf_config.get("version") != _VERSION:
        raise InputError(
            f"{name} has format version {hf_config.get('version')}. Upgrade shoestring."
        )
    return Architecture.from_flat(hf_config["architecture"] | {"labels": ()})


def load_user_model(folder: Path, config: Architecture) -> UserModel:
    """Import and build the user's class, and give it the folder's weights."""
    model = UserModel(config)
    try:
        model.network.load_state_dict(load_file(folder / WEIGHTS))
    except (OSError, RuntimeError, SafetensorError) as error:
        raise InputError(
            f"{config.origin.module} does not fit the weights in {folder}: {error}"
        ) from error
    return model.eval()
