"""A transformers folder: configuration, weights and tokenizer."""

import logging
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

from shoestring.errors import InputError, ShoestringError
from shoestring.hub.card import CARD, model_card
from shoestring.hub.contents import ORDER_WEIGHTS, weight_files, without_paths
from shoestring.hub.contents import WEIGHTS as WEIGHTS
from shoestring.hub.conventions import GENERATION_FILE, left_behind, with_conventions
from shoestring.hub.convert import architecture_of, from_hf, to_hf
from shoestring.hub.formats.base import HFConfig, Weights
from shoestring.hub.formats.registry import FORMATS
from shoestring.hub.lora import merged
from shoestring.hub.sentence import is_sentence_encoder, write_pipeline
from shoestring.hub.stock import describe, load_stock, write_stock
from shoestring.hub.tokenizer import write_tokenizer
from shoestring.hub.user import MODEL_TYPE as MODULE_TYPE
from shoestring.hub.user import load_user, read_user_architecture, require_trusted, to_files
from shoestring.models.base import Model
from shoestring.models.stock import StockModel
from shoestring.models.transformer import Transformer
from shoestring.models.user import UserModel
from shoestring.settings.architecture import Architecture
from shoestring.settings.schema import Settings
from shoestring.tokenizer.load import open_tokenizer
from shoestring.tokenizer.special_tokens import Vocabulary, around_text, end_ids
from shoestring.tokenizer.tokenizer import Tokenizer
from shoestring.utils.files import atomic_directory, read_json, write_json, write_text
from shoestring.utils.plugins import require

log = logging.getLogger(__name__)

_STANDALONE = Path(__file__).parent / "standalone"


def save_model(
    folder: Path, model: Model, tokenizer: Tokenizer, history: str = "", base: str | None = None
) -> None:
    """`history` is the part of the model card that tells of its training.

    Adapters are merged into `model` itself. `base` is then the Hub's name for what they adapt.
    """
    config = model.config
    with writing(folder) as fresh:
        token_ids = write_tokenizer(fresh, tokenizer, config)
        if isinstance(model, StockModel):
            write_stock(
                fresh,
                merged(model.network, config, fresh, base) if config.origin.lora else model.network,
            )
            hf_config = without_paths(read_json(fresh / "config.json"))
        elif isinstance(model, UserModel):
            hf_config, weights = to_files(model)
            write_weights(fresh / WEIGHTS, weights, {"format": "pt"})
        else:
            assert isinstance(model, Transformer)
            hf_config = _write_own(fresh, model)
        write_json(fresh / "config.json", hf_config | token_ids)
        if is_sentence_encoder(config):
            write_pipeline(fresh, config)
        if config.family_spec.generates and config.head.predicts_tokens:
            ours = token_ids | {"suppress_tokens": suppressed_ids(model, tokenizer)}
            is_theirs = config.origin.is_published and config.origin.generation
            write_json(
                fresh / GENERATION_FILE, ({} if is_theirs else ours) | config.origin.generation
            )
        write_text(fresh / CARD, model_card(model, tokenizer, history))


def _write_own(folder: Path, model: Transformer) -> HFConfig:
    hf_config, weights, extra = to_hf(model)
    if name := FORMATS[model.config.design].modelling_file:
        shutil.copyfile(_STANDALONE / f"{name}.py", folder / f"{name}.py")
    write_weights(folder / WEIGHTS, weights, {"format": "pt"})
    if extra:
        write_weights(folder / ORDER_WEIGHTS, extra, {"format": "pt"})
    return hf_config


def read_architecture(folder: Path, name: str, asked: Settings | None = None) -> Architecture:
    """From config.json alone, so not yet with the right heads. It decides whose layers run it."""
    hf_config, asked = read_config(folder, name), asked or Settings()
    trust, is_training = asked.model.trust_remote_code, asked.from_model is not None
    if hf_config["model_type"] == MODULE_TYPE:
        require_trusted(config := read_user_architecture(hf_config, name), name, asked)
        return config
    if "T5EncoderModel" in str(hf_config.get("architectures")):
        raise InputError(f"{name} is a T5EncoderModel, which has no decoder. Choose another model.")
    if is_training and asked.lora.rank:
        require("LoRA", "transformers", "peft")
        return describe(folder, name, "LoRA needs them", trust, hf_config)
    if asked.model.implementation == "transformers":
        return describe(folder, name, "model.implementation says so", trust, hf_config)
    try:
        config = architecture_of(hf_config)
        if is_training:
            FORMATS[config.design].require_same_dropout(hf_config)
    except ValueError as error:
        return describe(folder, name, str(error), trust, hf_config)
    except (KeyError, TypeError, ZeroDivisionError) as error:
        raise _damaged(folder, error) from error
    return config


def load_model(
    folder: Path,
    name: str = "",
    quiet: bool = False,
    to_embed: bool = False,
    asked: Settings | None = None,
) -> tuple[Model, Tokenizer]:
    """Unless `quiet`, it says what the model loses here. `name` is the user's for it.

    A caller that loads it `to_embed` runs its sentence-transformers modules, and generates nothing.
    """
    name = name or str(folder)
    config = read_architecture(folder, name, asked)
    if config.origin.module:
        return load_user(folder, config), open_tokenizer(str(folder))
    model, dropped = (
        _load_stock(folder, name, config) if config.origin.stock else _load_own(folder, name)
    )
    model.config = with_conventions(model.config, folder)
    tokenizer = open_tokenizer(str(folder))
    if tokenizer.size > model.config.vocab_size:
        raise InputError(
            f"{folder} has a tokenizer of {tokenizer.size} entries for a model of "
            f"{model.config.vocab_size}. Put the model's own tokenizer back."
        )
    if not quiet:
        _warn_of_ignored(folder, name, model, dropped)
    if not quiet and not to_embed and (unused := [*left_behind(folder)]):
        log.warning(
            f"{name} is used without these, and a model trained from it will lack them: "
            f"{'; '.join(unused)}."
        )
    return model, tokenizer


def _load_own(folder: Path, name: str) -> tuple[Model, list[str]]:
    files = [file for file in weight_files(folder) if file.suffix == ".safetensors"]
    try:
        tensors = {key: tensor for file in files for key, tensor in load_file(file).items()}
        return from_hf(read_json(folder / "config.json"), tensors)
    except ValueError as error:
        raise InputError(f"Cannot load {name}: {error}. Choose another model.") from error
    except (KeyError, TypeError, RuntimeError, SafetensorError) as error:
        raise _damaged(folder, error) from error


def _load_stock(folder: Path, name: str, config: Architecture) -> tuple[Model, list[str]]:
    """Only the tensors tell whether it has a head that predicts tokens."""
    with torch.random.fork_rng(devices=[]):
        model, dropped = load_stock(folder, name, config)
        if model.fresh and config.head.labels:
            raise _damaged(folder, KeyError(min(model.fresh)))
        if model.fresh:
            del model
            return load_stock(folder, name, config.replace_head(predicts_tokens=False))
    return model, dropped


def _damaged(folder: Path, error: Exception) -> InputError:
    problem = f"{error} is missing" if isinstance(error, KeyError) else error
    return InputError(
        f"Cannot load {folder}: {problem}. Export the model again. If it is a run's own, "
        "delete it and repeat the train command."
    )


def _warn_of_ignored(folder: Path, name: str, model: Model, dropped: list[str]) -> None:
    config, hf_config = model.config, read_json(folder / "config.json")
    if dropped:
        more = f" and {len(dropped) - 6} more" if len(dropped) > 6 else ""
        log.warning(f"These tensors of {name} are left out: {', '.join(dropped[:6])}{more}.")
    if config.origin.stock:
        log.info(f"{name} runs in the classes of transformers: {config.origin.stock['reason']}.")
    elif unknown := FORMATS[config.design].unknown_keys(hf_config, config):
        log.warning(f"These keys in the config.json of {name} are ignored: {', '.join(unknown)}.")


def read_config(folder: Path, name: str) -> HFConfig:
    hf_config = read_json(folder / "config.json")
    if not isinstance(hf_config.get("model_type"), str):
        raise InputError(f"The config.json of {name} has no model_type. Name a run or a model.")
    if hf_config.get("quantization_config"):
        raise InputError(f"{name} is quantized. Name a model with plain weights.")
    return hf_config


def suppressed_ids(model: Model, tokenizer: Tokenizer) -> list[int]:
    """Reserved ids, and rows that only pad the table: generation must not draw them."""
    config, name_of, vocab = model.config, tokenizer.backend.id_to_token, Vocabulary.of(tokenizer)
    allowed = end_ids(vocab, config) if config.family_spec.generates else []
    if config.decoder_layers:
        gaps = ("<extra_id_", "<unk>")
        allowed += [i for i in tokenizer.special_ids if str(name_of(i)).startswith(gaps)]
        allowed += around_text(vocab, config)[0]
    reserved = sorted({*tokenizer.special_ids} - {*allowed})
    return [*reserved, *range(tokenizer.size, config.vocab_size)]


@contextmanager
def writing(folder: Path) -> Iterator[Path]:
    """`atomic_directory`, for an export of any format."""
    try:
        with atomic_directory(folder) as fresh:
            yield fresh
    except (OSError, SafetensorError) as error:
        raise ShoestringError(
            f"Cannot write the model to {folder}: {error}. Mend that, and repeat the command."
        ) from error


def write_weights(path: Path, weights: Weights, metadata: dict[str, str]) -> None:
    path.touch()
    mode = path.stat().st_mode  # safetensors ignores the umask
    save_file(weights, path, metadata=metadata)
    path.chmod(mode)
