"""LoRA through peft: adding adapters to a transformers class, writing them, and merging them."""

import warnings
from collections import Counter
from collections.abc import Collection
from pathlib import Path
from typing import Any

from torch import nn

from shoestring.errors import InputError
from shoestring.hub.contents import ADAPTER_FOLDER
from shoestring.hub.narrow import widen
from shoestring.settings.architecture import Architecture
from shoestring.settings.origin import Lora
from shoestring.tokenizer.chat import ChatFormat
from shoestring.tokenizer.tokenizer import Tokenizer
from shoestring.utils.files import read_json, write_json

_LANGUAGE_TASK_TYPES = {"decoder": "CAUSAL_LM", "seq2seq": "SEQ_2_SEQ_LM"}
_LINEAR_CLASSES = ("Linear", "NarrowLinear", "Conv1D")  # GPT-2 has the last


def with_token_rows(config: Architecture, tokenizer: Tokenizer) -> Architecture:
    """Let a decoder that is taught answers learn the rows of the tokens that frame them.

    Pretraining may have left such a row like those of all the unused tokens. Adapters can then
    never single it out, and the model cannot stop.
    """
    card = config.head.task or {}
    if not (config.origin.lora and config.causal and "max_answer" in card):
        return config
    tokens = {tokenizer.end_id}
    if card["name"] == "chat":
        ids = ChatFormat(tokenizer, config).encode_greeting()
        tokens = set(ids) & set(tokenizer.special_ids)
    lora = config.origin.lora.copy()
    lora["tokens"] = sorted(tokens)
    return config.replace_origin(lora=lora)


def add_adapters(network: Any, config: Architecture, fresh: Collection[str]) -> None:
    """Add adapters. Only they, `fresh` weights, a classifier and some tokens' rows then learn."""
    import peft

    lora = config.origin.lora
    assert lora
    _require_targets(network, lora["targets"])
    if config.decoder_layers and _adapts_shared_weight(network, lora["targets"]):
        raise InputError(
            "Setting lora.targets: this model's encoder, decoder and head share one table, so an "
            "adapter on it could not be merged. Name other layers."
        )
    options = peft.LoraConfig(
        r=lora["rank"],
        lora_alpha=lora["alpha"],
        lora_dropout=lora["dropout"],
        target_modules=lora["targets"] or "all-linear",
        modules_to_save=_list_fully_trained_layers(network, config, fresh) or None,
        trainable_token_indices=_choose_token_rows(network, lora) or None,
    )
    with warnings.catch_warnings(action="ignore"):
        wrapper = peft.get_peft_model(network, options)
    network.peft = [wrapper]  # in a list, or it would be a submodule of its own submodule


def save_and_merge_adapters(
    network: Any, config: Architecture, folder: Path, base: str | None
) -> Any:
    """Write the adapters under `folder`, and return the network with them added to its weights.

    `base` is the name on the Hub of the model that they belong to, if it has one.
    """
    assert config.origin.lora
    [wrapper] = vars(network).pop("peft")
    _save_adapters(wrapper, folder / ADAPTER_FOLDER, base, _name_task_type(config))
    widen(network)  # in 16 bits, much of a small change would be rounded away
    if _adapts_shared_weight(network, config.origin.lora["targets"]):
        untie_weights(network)
    with warnings.catch_warnings(action="ignore"):
        return wrapper.merge_and_unload()


def untie_weights(network: Any) -> None:
    """Give each layer its own weights, so that a merged adapter changes no other layer."""
    seen = set()
    for layer in network.modules():
        for name, weight in list(layer.named_parameters(recurse=False)):
            if weight in seen:
                setattr(layer, name, nn.Parameter(weight.detach().clone(), weight.requires_grad))
            seen.add(weight)
    network.config.tie_word_embeddings = False
    network.config.get_text_config().tie_word_embeddings = False


def _save_adapters(wrapper: Any, folder: Path, base: str | None, task_type: str | None) -> None:
    """Write the adapters as peft does, but with no local path and the same bytes each time."""
    with warnings.catch_warnings(action="ignore"):
        wrapper.save_pretrained(folder, save_embedding_layers=False)
    (folder / "README.md").unlink(missing_ok=True)  # a form to fill in, with a local path
    config_file = folder / "adapter_config.json"
    (folder / "adapter_model.safetensors").chmod(config_file.stat().st_mode)  # by the umask
    options = read_json(config_file)
    options["base_model_name_or_path"] = base
    options["target_modules"] = sorted(options["target_modules"])
    options["task_type"] = task_type
    write_json(config_file, options)


def _name_task_type(config: Architecture) -> str | None:
    """Return peft's name for the model's kind of head. It has none for masked language models."""
    if config.head.labels and config.head.tags_tokens:
        return "TOKEN_CLS"
    if config.head.labels:
        return "SEQ_CLS"
    if config.head.predicts_tokens:
        return _LANGUAGE_TASK_TYPES.get(config.family)
    return "FEATURE_EXTRACTION"


def _find_layers(network: Any, targets: Collection[str]) -> list[Any]:
    """Return the layers whose names end in one of the targets, as peft matches them."""
    endings = tuple(f".{target}" for target in targets)
    return [layer for name, layer in network.named_modules() if f".{name}".endswith(endings)]


def _require_targets(network: Any, targets: Collection[str]) -> None:
    """Refuse a target that names no layer, and list the linear layers that there are."""
    for target in targets:
        if not _find_layers(network, [target]):
            linear_names = {
                name.rpartition(".")[2]
                for name, layer in network.named_modules()
                if type(layer).__name__ in _LINEAR_CLASSES
            }
            raise InputError(
                f"Setting lora.targets: the model has no layer '{target}'. It has "
                f"{', '.join(sorted(linear_names))}."
            )


def _list_fully_trained_layers(
    network: Any, config: Architecture, fresh: Collection[str]
) -> list[str]:
    """Return the layers that learn without an adapter: a classifier, and any with fresh weights."""
    layers = {name.rpartition(".")[0] for name in fresh}
    if not config.head.labels:
        return sorted(layers)
    heads = {name for name, child in network.named_children() if list(child.parameters())}
    heads.discard(network.base_model_prefix)
    outside_heads = {name for name in layers if name.split(".")[0] not in heads}
    return sorted(heads | outside_heads)


def _choose_token_rows(network: Any, lora: Lora) -> dict[str, list[int]]:
    """Map the table and the head to their rows that learn. peft keeps tied ones alike."""
    tokens = lora.get("tokens")
    if not tokens:
        return {}
    table = network.get_input_embeddings()
    head = network.get_output_embeddings()
    targeted = _find_layers(network, lora["targets"])
    if head in targeted:  # its adapter has a row for each token
        return {}
    layers = [table, head]
    if table in targeted:
        layers = [head]
    elif head.weight is table.weight:
        layers = [table]
    return {name: tokens for name, layer in network.named_modules() if layer in layers}


def _adapts_shared_weight(network: Any, targets: Collection[str]) -> bool:
    """Tell whether a target names a layer whose weight another layer uses too."""
    owners = Counter(
        id(weight) for layer in network.modules() for weight in layer.parameters(recurse=False)
    )
    targeted = _find_layers(network, targets)
    return any(owners[id(weight)] > 1 for layer in targeted for weight in layer.parameters())
