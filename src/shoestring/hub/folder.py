"""Writing and reading a transformers folder: configuration, weights and tokenizer."""

import logging
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

from shoestring.errors import InputError, ShoestringError
from shoestring.hub import user
from shoestring.hub.card import CARD, make_model_card
from shoestring.hub.contents import ORDER_WEIGHTS, WEIGHTS, weight_files, without_paths
from shoestring.hub.conventions import GENERATION_FILE, add_conventions, list_unused_parts
from shoestring.hub.convert import from_hf, parse_architecture, to_hf
from shoestring.hub.formats.base import HFConfig, Weights
from shoestring.hub.formats.registry import FORMATS
from shoestring.hub.lora import save_and_merge_adapters
from shoestring.hub.sentence import is_sentence_encoder, write_pipeline
from shoestring.hub.stock import describe, load_stock, write_stock
from shoestring.hub.tokenizer import write_tokenizer
from shoestring.models.base import Model
from shoestring.models.stock import StockModel
from shoestring.models.transformer import Transformer
from shoestring.models.user import UserModel
from shoestring.settings.architecture import Architecture
from shoestring.settings.sampling import describe_sampling
from shoestring.settings.schema import Settings
from shoestring.tokenizer.load import open_tokenizer
from shoestring.tokenizer.special_tokens import Vocabulary, around_text, end_ids
from shoestring.tokenizer.tokenizer import Tokenizer
from shoestring.utils.files import atomic_directory, read_json, write_json, write_text
from shoestring.utils.plugins import require

log = logging.getLogger(__name__)

_STANDALONE = Path(__file__).parent / "standalone"
_METADATA = {"format": "pt"}  # which transformers looks for in a file of weights
_MOST_TENSORS_NAMED = 6


def save_model(
    folder: Path, model: Model, tokenizer: Tokenizer, history: str = "", base: str | None = None
) -> None:
    """Replace `folder` with a model's files, whole or not at all. See `write_model`."""
    with writing(folder) as fresh:
        write_model(fresh, model, tokenizer, history, base)


def write_model(
    folder: Path, model: Model, tokenizer: Tokenizer, history: str = "", base: str | None = None
) -> None:
    """Write a model's files into an empty folder. `history` is its card's section on training.

    Adapters are merged into `model` itself. `base` is then the Hub's name for what they adapt.
    """
    config = model.config
    token_ids = write_tokenizer(folder, tokenizer, config)
    hf_config = _write_network(folder, model, base)
    write_json(folder / "config.json", hf_config | token_ids)
    if is_sentence_encoder(config):
        write_pipeline(folder, config)
    if config.family_spec.generates and config.head.predicts_tokens:
        generation = config.origin.generation
        has_published_settings = config.origin.is_published and generation
        if not has_published_settings:
            suppressed = {"suppress_tokens": suppressed_ids(model, tokenizer)}
            generation = token_ids | suppressed | generation | describe_sampling(config)
        write_json(folder / GENERATION_FILE, generation)
    write_text(folder / CARD, make_model_card(model, tokenizer, history))


def _write_network(folder: Path, model: Model, base: str | None) -> HFConfig:
    """Write the weights, with any adapters or modelling file, and return the configuration."""
    if isinstance(model, StockModel):
        network = model.network
        if model.config.origin.lora:
            network = save_and_merge_adapters(network, model.config, folder, base)
        write_stock(folder, network)
        return without_paths(read_json(folder / "config.json"))
    if isinstance(model, UserModel):
        hf_config, weights = user.to_config_and_weights(model)
        write_weights(folder / WEIGHTS, weights, _METADATA)
        return hf_config
    assert isinstance(model, Transformer)
    hf_config, weights, order_weights = to_hf(model)
    if name := FORMATS[model.config.design].modelling_file:
        shutil.copyfile(_STANDALONE / f"{name}.py", folder / f"{name}.py")
    write_weights(folder / WEIGHTS, weights, _METADATA)
    if order_weights:
        write_weights(folder / ORDER_WEIGHTS, order_weights, _METADATA)
    return hf_config


def suppressed_ids(model: Model, tokenizer: Tokenizer) -> list[int]:
    """Return the ids that generation must not draw: reserved ones, and the table's padding."""
    config = model.config
    vocab = Vocabulary.of(tokenizer)
    allowed: set[int] = set()
    if config.family_spec.generates:
        allowed.update(end_ids(vocab, config))
    if config.decoder_layers:
        for index in tokenizer.special_ids:
            if str(tokenizer.backend.id_to_token(index)).startswith(("<extra_id_", "<unk>")):
                allowed.add(index)
        before_text, _ = around_text(vocab, config)
        allowed.update(before_text)
    reserved = sorted(set(tokenizer.special_ids) - allowed)
    return [*reserved, *range(tokenizer.size, config.vocab_size)]


@contextmanager
def writing(folder: Path) -> Iterator[Path]:
    """Yield an empty folder that takes the place of `folder` once a model is whole in it."""
    try:
        with atomic_directory(folder) as fresh:
            yield fresh
    except (OSError, SafetensorError) as error:
        raise ShoestringError(
            f"Cannot write the model to {folder}: {error}. Mend that, and repeat the command."
        ) from error


def write_weights(path: Path, weights: Weights, metadata: dict[str, str]) -> None:
    """Write a safetensors file with the usual permissions. The library ignores the umask."""
    path.touch()
    mode = path.stat().st_mode
    save_file(weights, path, metadata=metadata)
    path.chmod(mode)


def read_config(folder: Path, name: str) -> HFConfig:
    """Return a model's config.json. Refuse one that has no model type or is quantized."""
    hf_config = read_json(folder / "config.json")
    if not isinstance(hf_config.get("model_type"), str):
        raise InputError(f"The config.json of {name} has no model_type. Name a run or a model.")
    if hf_config.get("quantization_config"):
        raise InputError(f"{name} is quantized. Name a model with plain weights.")
    return hf_config


def read_architecture(folder: Path, name: str, asked: Settings | None = None) -> Architecture:
    """Describe a model from its config.json, and decide whether our layers or transformers run it.

    Its head is not final yet, since only the weights tell which layers that has.
    """
    hf_config = read_config(folder, name)
    asked = asked or Settings()
    trust = asked.model.trust_remote_code
    is_training = asked.from_model is not None
    if hf_config["model_type"] == user.MODEL_TYPE:
        config = user.read_user_architecture(hf_config, name)
        user.require_trusted(config, name, asked)
        return config
    if "T5EncoderModel" in str(hf_config.get("architectures")):
        raise InputError(f"{name} is a T5EncoderModel, which has no decoder. Choose another model.")
    if is_training and asked.lora.rank:
        require("LoRA", "transformers", "peft")
        config = describe(folder, name, "LoRA needs them", trust, hf_config)
        assert config.origin.stock
        published = hf_config.get("dtype") or hf_config.get("torch_dtype")
        # FSDP shards the weights of a block together, and so needs them of one type.
        if published in ("bfloat16", "float16") and asked.parallel.strategy != "fsdp":
            config.origin.stock["is_narrow"] = True
        return config
    if asked.model.implementation == "transformers":
        return describe(folder, name, "model.implementation says so", trust, hf_config)
    try:
        config = parse_architecture(hf_config)
        if is_training:
            FORMATS[config.design].require_same_dropout(hf_config)
    except ValueError as error:
        return describe(folder, name, str(error), trust, hf_config)
    except (KeyError, TypeError, ZeroDivisionError) as error:
        raise _damage_error(folder, error) from error
    return config


def load_model(
    folder: Path,
    name: str = "",
    quiet: bool = False,
    to_embed: bool = False,
    asked: Settings | None = None,
) -> tuple[Model, Tokenizer]:
    """Load a folder's model and tokenizer and, unless `quiet`, say what of them is left out.

    `name` is the user's for the model. A caller that loads it `to_embed` runs its
    sentence-transformers modules itself, and needs no chat templates.
    """
    name = name or str(folder)
    config = read_architecture(folder, name, asked)
    if config.origin.module:
        return user.load_user_model(folder, config), open_tokenizer(str(folder))
    if config.origin.stock:
        model, dropped = _load_in_transformers(folder, name, config)
    else:
        model, dropped = _load_in_our_layers(folder, name)
    model.config = add_conventions(model.config, folder)
    tokenizer = open_tokenizer(str(folder))
    if tokenizer.size > model.config.vocab_size:
        raise InputError(
            f"{folder} has a tokenizer of {tokenizer.size} entries for a model of "
            f"{model.config.vocab_size}. Put the model's own tokenizer back."
        )
    if not quiet:
        _warn_of_ignored(folder, name, model.config, dropped)
        if not to_embed:
            _warn_of_unused_parts(folder, name)
    return model, tokenizer


def _load_in_our_layers(folder: Path, name: str) -> tuple[Model, list[str]]:
    """Return the model as a `Transformer`, and the names of the tensors that it leaves out."""
    files = [file for file in weight_files(folder) if file.suffix == ".safetensors"]
    try:
        tensors = {key: tensor for file in files for key, tensor in load_file(file).items()}
        return from_hf(read_json(folder / "config.json"), tensors)
    except ValueError as error:
        raise InputError(f"Cannot load {name}: {error}. Choose another model.") from error
    except (KeyError, TypeError, RuntimeError, SafetensorError) as error:
        raise _damage_error(folder, error) from error


def _load_in_transformers(folder: Path, name: str, config: Architecture) -> tuple[Model, list[str]]:
    """Return the model as a `StockModel`, and the names of the tensors that it leaves out."""
    with torch.random.fork_rng(devices=[]):
        model, dropped = load_stock(folder, name, config)
        if model.fresh and config.head.labels:
            raise _damage_error(folder, KeyError(min(model.fresh)))
        if model.fresh:  # only the tensors tell that it has no head that predicts tokens
            del model
            return load_stock(folder, name, config.replace_head(predicts_tokens=False))
    return model, dropped


def _damage_error(folder: Path, error: Exception) -> InputError:
    """Return the error for a folder whose configuration or weights are damaged."""
    problem = str(error)
    if isinstance(error, KeyError):
        problem += " is missing"
    return InputError(
        f"Cannot load {folder}: {problem}. Export the model again. If it is a run's own, "
        "delete it and repeat the train command."
    )


def _warn_of_ignored(folder: Path, name: str, config: Architecture, dropped: list[str]) -> None:
    """Name the tensors and the keys of config.json that the loaded model does not use."""
    if dropped:
        listed = ", ".join(dropped[:_MOST_TENSORS_NAMED])
        if len(dropped) > _MOST_TENSORS_NAMED:
            listed += f" and {len(dropped) - _MOST_TENSORS_NAMED} more"
        log.warning(f"These tensors of {name} are left out: {listed}.")
    if config.origin.stock:
        log.info(f"{name} runs in the classes of transformers: {config.origin.stock['reason']}.")
        return
    hf_config = read_json(folder / "config.json")
    if unknown := FORMATS[config.design].list_unknown_keys(hf_config, config):
        log.warning(f"These keys in the config.json of {name} are ignored: {', '.join(unknown)}.")


def _warn_of_unused_parts(folder: Path, name: str) -> None:
    if unused := list_unused_parts(folder):
        log.warning(
            f"{name} is used without these, and a model trained from it will lack them: "
            f"{'; '.join(unused)}."
        )
