"""A transformers folder: configuration, weights and tokenizer."""

import logging
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

from shoestring.errors import InputError, ShoestringError
from shoestring.hub.card import CARD, model_card
from shoestring.hub.contents import CHAT_TEMPLATES, ORDER_WEIGHTS, matching, weight_files
from shoestring.hub.contents import WEIGHTS as WEIGHTS
from shoestring.hub.convert import from_hf, to_hf
from shoestring.hub.formats.base import HFConfig, Weights
from shoestring.hub.formats.registry import FORMATS
from shoestring.hub.sentence import has_own_pipeline, is_sentence_encoder, write_pipeline
from shoestring.hub.tokenizer import write_tokenizer
from shoestring.models.transformer import Transformer
from shoestring.tokenizer.load import open_tokenizer
from shoestring.tokenizer.tokenizer import Tokenizer, read_backend
from shoestring.utils.files import atomic_directory, read_json, write_json, write_text

log = logging.getLogger(__name__)

_STANDALONE = Path(__file__).parent / "standalone"
_NOT_SAMPLING = ("_token_id", "_version", "_from_model_config", "use_cache", "suppress_tokens")


def save_model(folder: Path, model: Transformer, tokenizer: Tokenizer, history: str = "") -> None:
    """`history` is the part of the model card that tells of its training."""
    hf_config, weights, extra = to_hf(model)
    with writing(folder) as fresh:
        token_ids = write_tokenizer(fresh, tokenizer, model.config)
        if model.config.decoder_layers:
            token_ids["decoder_start_token_id"] = token_ids["pad_token_id"]
        if is_sentence_encoder(model.config):
            write_pipeline(fresh, model.config)
        write_json(fresh / "config.json", hf_config | token_ids)
        if model.config.family_spec.generates and model.config.token_head:
            banned = {"suppress_tokens": suppressed_ids(model, tokenizer)}
            write_json(fresh / "generation_config.json", token_ids | banned)
        if name := FORMATS[model.config.design].modelling_file:
            shutil.copyfile(_STANDALONE / f"{name}.py", fresh / f"{name}.py")
        write_text(fresh / CARD, model_card(model.config, tokenizer, history))
        write_weights(fresh / WEIGHTS, weights, {"format": "pt"})
        if extra:
            write_weights(fresh / ORDER_WEIGHTS, extra, {"format": "pt"})


def load_model(
    folder: Path, name: str = "", quiet: bool = False, to_embed: bool = False
) -> tuple[Transformer, Tokenizer]:
    """Unless `quiet`, it says what the model loses in our layers. `name` is the user's for it.

    A caller that loads it `to_embed` runs its sentence-transformers modules, and generates nothing.
    """
    name = name or str(folder)
    hf_config = read_config(folder, name)
    if "T5EncoderModel" in str(hf_config.get("architectures")):
        raise InputError(f"{name} is a T5EncoderModel, which has no decoder. Choose another model.")
    files = [file for file in weight_files(folder) if file.suffix == ".safetensors"]
    try:
        tensors = {key: tensor for file in files for key, tensor in load_file(file).items()}
        model, dropped = from_hf(hf_config, tensors)
    except ValueError as error:
        raise InputError(f"Cannot load {name}: {error}. Choose another model.") from error
    except (KeyError, TypeError, RuntimeError, SafetensorError) as error:
        problem = f"{error} is missing" if isinstance(error, KeyError) else error
        raise InputError(
            f"Cannot load {folder}: {problem}. Export the model again. If it is a run's own, "
            "delete it and repeat the train command."
        ) from error
    tokenizer = open_tokenizer(str(folder))
    if tokenizer.size > model.config.vocab_size:
        raise InputError(
            f"{folder} has a tokenizer of {tokenizer.size} entries for a model of "
            f"{model.config.vocab_size}. Put the model's own tokenizer back."
        )
    if model.config.causal and (folder / "tokenizer.json").exists():
        added = read_backend(folder / "tokenizer.json").encode("").ids
        model.config = replace(model.config, start_id=added[0] if added else None)
    if not quiet:
        _warn_of_ignored(folder, name, model, dropped)
    if not quiet and not to_embed and (unused := [*losses(folder, model.config.family)]):
        log.warning(
            f"{name} is used without these, and a model trained from it will lack them: "
            f"{'; '.join(unused)}."
        )
    return model, tokenizer


def _warn_of_ignored(folder: Path, name: str, model: Transformer, dropped: list[str]) -> None:
    hf_config = read_json(folder / "config.json")
    if dropped:
        more = f" and {len(dropped) - 6} more" if len(dropped) > 6 else ""
        log.warning(f"These tensors of {name} are left out: {', '.join(dropped[:6])}{more}.")
    if unknown := FORMATS[model.config.design].unknown_keys(hf_config, model.config):
        log.warning(f"These keys in the config.json of {name} are ignored: {', '.join(unknown)}.")


def losses(folder: Path, family: str) -> Iterator[str]:
    """What other programs do with a model, beyond running its layers."""
    tokens, generation = (
        read_json(path) if path.is_file() else {}
        for path in (folder / "tokenizer_config.json", folder / "generation_config.json")
    )
    has_template = tokens.get("chat_template") or matching(folder, CHAT_TEMPLATES)
    if has_template:
        yield "its chat template"
    if family == "decoder" and has_template and not tokens.get("split_special_tokens"):
        yield "special tokens typed in text, which are read as plain characters"
    chosen = [
        key
        for key, value in generation.items()
        if value
        and (not key.endswith(_NOT_SAMPLING) or (key == "eos_token_id" and _several(value)))
    ]
    if chosen:
        yield f"its generation settings ({', '.join(chosen)})"
    if (folder / "adapter_config.json").is_file():
        yield "its adapter"
    if has_own_pipeline(folder):
        yield "its sentence-transformers modules"


def _several(ids: object) -> bool:
    return isinstance(ids, list) and len(ids) > 1


def read_config(folder: Path, name: str) -> HFConfig:
    hf_config = read_json(folder / "config.json")
    if str(hf_config.get("model_type")) not in FORMATS:
        raise InputError(
            f"{name} holds a '{hf_config.get('model_type')}' model. Name a run, or a model of one "
            f"of these types: {', '.join(FORMATS)}."
        )
    if hf_config.get("quantization_config"):
        raise InputError(f"{name} is quantized. Name a model with plain weights.")
    return hf_config


def suppressed_ids(model: Transformer, tokenizer: Tokenizer) -> list[int]:
    """Reserved ids, and rows that only pad the table: generation must not draw them."""
    config, name_of = model.config, tokenizer.backend.id_to_token
    reserved = [
        index
        for index in tokenizer.special_ids
        if index != tokenizer.end_id or not config.family_spec.generates
        if not config.decoder_layers or not str(name_of(index)).startswith(("<extra_id_", "<unk>"))
    ]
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
