"""Reading a LoRA adapter in the format of peft, by merging it into a copy of its base."""

import shutil
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

from shoestring.errors import InputError, is_out_of_memory
from shoestring.hub import contents
from shoestring.hub.card import is_our_export
from shoestring.hub.convert import read_labels
from shoestring.hub.folder import read_config
from shoestring.hub.formats.base import Weights
from shoestring.hub.lora import untie_weights
from shoestring.hub.stock import describe, load_stock, summarise_error, write_stock
from shoestring.settings.architecture import Architecture
from shoestring.settings.head import read_task_card
from shoestring.tokenizer.load import open_tokenizer
from shoestring.utils.download import at_revision
from shoestring.utils.files import read_json, write_json
from shoestring.utils.plugins import require

CONFIG = "adapter_config.json"
WEIGHTS = "adapter_model.safetensors"
_CLASSIFIER_TASKS = {"SEQ_CLS": "classify", "TOKEN_CLS": "tag"}  # by peft's task type
_CLASSIFIER_WEIGHTS = ("classifier.weight", "score.weight", "out_proj.weight")


def is_adapter(folder: Path) -> bool:
    return (folder / CONFIG).is_file()


def find_merged_export(folder: Path) -> Path | None:
    """Return the export of ours that holds this adapter, and whose weights include it."""
    folder = folder.resolve()
    if folder.name != contents.ADAPTER_FOLDER or not is_our_export(folder.parent):
        return None
    base = read_json(folder / CONFIG).get("base_model_name_or_path")
    if base and Path(base).exists():  # we never write a path, so another program trained this one
        return None
    return folder.parent


def name_base(folder: Path, name: str) -> str:
    """Return the folder, or the name on the Hub, of the model that the adapter belongs to."""
    if contents.matching(folder, [contents.WEIGHTS, contents.INDEX]):
        raise InputError(
            f"{name} holds a model's weights and an adapter, which they may or may not include. "
            "Move the files named adapter_* to a folder of their own, and name one of the two."
        )
    options = read_json(folder / CONFIG)
    if options.get("peft_type") != "LORA":
        raise InputError(
            f"{name} is an adapter of the type {options.get('peft_type')}, and only LoRA is read. "
            "Merge it into its model with peft, and name the result."
        )
    base = options.get("base_model_name_or_path")
    if not base or not isinstance(base, str):
        raise InputError(
            f"{name} is an adapter that does not say which model it adapts. Write that model's "
            f"folder or Hub name as base_model_name_or_path in its {CONFIG}."
        )
    for place in (Path(base).expanduser(), folder.resolve().parent / base):
        if place.is_dir():
            return str(place)
    return at_revision(base, options.get("revision"))


def list_files(folder: Path, name: str) -> list[Path]:
    """Return the files that make up the adapter, with any tokenizer of its own."""
    if not (folder / WEIGHTS).is_file():
        raise InputError(f"{name} has no {WEIGHTS}. Save the adapter in that format.")
    return contents.matching(folder, [WEIGHTS, *contents.SETTINGS])


def write_merged(out: Path, folder: Path, base: Path, name: str) -> None:
    """Write a transformers folder whose weights are those of `base` plus the adapter."""
    require(f"{name} is an adapter. Reading one", "transformers", "peft")
    patterns = [*contents.SETTINGS, *contents.SENTENCE_FILES, "[0-9]_*/*.json"]
    inherited = contents.matching(base, patterns)
    sources = {file.relative_to(base): file for file in inherited}
    sources |= {file.relative_to(folder): file for file in list_files(folder, name)}
    try:
        network = _load_merged(folder, base, name)
    except Exception as error:  # peft and safetensors fail in many ways
        if isinstance(error, InputError) or is_out_of_memory(error):
            raise
        raise InputError(
            f"Cannot put the adapter {name} on the model in {base}: {summarise_error(error)}. "
            "Check that it was trained on that model."
        ) from error
    write_stock(out, network)
    write_json(out / "config.json", contents.without_paths(read_json(out / "config.json")))
    for place, file in sources.items():
        if str(place) not in ("config.json", CONFIG, WEIGHTS):
            (out / place).parent.mkdir(exist_ok=True)
            shutil.copyfile(file, out / place)


def _load_merged(folder: Path, base: Path, name: str) -> Any:
    """Return the base model's network, with the adapter in `folder` added to its weights."""
    import peft

    options = peft.LoraConfig.from_pretrained(str(folder))
    options.megatron_config = None  # with it, peft would import a module that the file names
    options.base_model_name_or_path = None  # or peft would warn that it has another name here
    tensors = load_file(folder / WEIGHTS)
    stored = read_config(base, str(base))
    config = describe(base, str(base), "an adapter needs them", trust=False, stored=stored)
    config = _add_trained_head(config, options.task_type, tensors)
    with torch.random.fork_rng(devices=[]):
        model, _ = load_stock(base, str(base), config)
        network = model.network
        _make_room_for_tokens(network, folder)
        stack_tables = _find_stack_tables(network)
        if config.decoder_layers and _splits_stack_tables(stack_tables, tensors):
            raise InputError(
                f"{name} adapts the table that its model's encoder and decoder share, so it cannot "
                "be merged. Run it with peft, or train an adapter on other layers."
            )
        if _adapts_tied_table(network, tensors):  # it then changes only one of the two layers
            untie_weights(network)
        wrapper = peft.get_peft_model(network, options)
    report = peft.set_peft_model_state_dict(wrapper, tensors)
    lacking = [key for key in report.missing_keys if ".lora_" in key]
    if strays := [*report.unexpected_keys, *lacking]:
        raise ValueError(f"only one of them has {strays[0]}")
    network = wrapper.merge_and_unload()
    for layer in stack_tables.values():  # an adapter that brings the table stores it only once
        layer.weight.detach().copy_(network.get_input_embeddings().weight.detach())
    return network


def _add_trained_head(
    config: Architecture, task_type: str | None, tensors: Weights
) -> Architecture:
    """Give the base the head that the adapter was trained with."""
    if task_type == "FEATURE_EXTRACTION":
        return config.replace_head(predicts_tokens=False, labels=(), task=None, label_kind="single")
    if task_type == "QUESTION_ANS":
        raise ValueError("its head, for question answering, is not supported")
    if task_type not in _CLASSIFIER_TASKS:
        return config
    classifiers = [tensor for key, tensor in tensors.items() if key.endswith(_CLASSIFIER_WEIGHTS)]
    if not classifiers:
        raise ValueError("it holds no classifier")
    label_count = len(classifiers[0])
    if len(config.head.labels) == label_count:
        return config
    task, label_kind = read_task_card({"name": _CLASSIFIER_TASKS[task_type]})
    return config.replace_head(
        predicts_tokens=False, labels=read_labels({}, label_count), task=task, label_kind=label_kind
    )


def _make_room_for_tokens(network: Any, folder: Path) -> None:
    """Enlarge the tables for an adapter that was trained with added tokens, and brings its own."""
    if not (folder / "tokenizer.json").is_file():
        return
    size = open_tokenizer(str(folder)).size
    if size > len(network.get_input_embeddings().weight):
        network.resize_token_embeddings(size, mean_resizing=False)


def _adapts_tied_table(network: Any, tensors: Weights) -> bool:
    """Tell whether the embedding and the head share a table, and the adapter is on either."""
    table = network.get_input_embeddings()
    head = network.get_output_embeddings()
    if head is None or head.weight is not table.weight:
        return False
    names = [name for name, layer in network.named_modules() if layer in (table, head)]
    own_keys = [key for key in tensors if "trainable_tokens" not in key]  # peft shares these
    return any(f".{name}." in key for name in names for key in own_keys)


def _find_stack_tables(network: Any) -> dict[str, Any]:
    """Return by name the layers through which an encoder and a decoder read their shared table."""
    table = network.get_input_embeddings()
    return {
        name: layer
        for name, layer in network.named_modules()
        if isinstance(layer, torch.nn.Embedding)
        and layer is not table
        and layer.weight is table.weight
    }


def _splits_stack_tables(stack_tables: dict[str, Any], tensors: Weights) -> bool:
    """Tell whether the adapter makes the shared table differ between the layers that read it."""
    for key in tensors:
        if "trainable_tokens" in key:  # peft shares these
            continue
        if ".shared.lora_" in key or any(f".{name}." in key for name in stack_tables):
            return True
    return False
