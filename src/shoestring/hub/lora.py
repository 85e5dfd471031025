"""LoRA through peft: adding adapters to a transformers class, writing them, and merging them."""

import warnings
from collections import Counter
from collections.abc import Collection
from pathlib import Path
from typing import Any

from torch import nn

from shoestring.errors import InputError
from shoestring.settings.architecture import Architecture
from shoestring.tokenizer.chat import GREETING, ChatFormat
from shoestring.tokenizer.tokenizer import Tokenizer
from shoestring.utils.files import read_json, write_json

FOLDER = "adapter"  # inside an export. At the top, transformers would apply it a second time
_TASK_TYPES = {"decoder": "CAUSAL_LM", "seq2seq": "SEQ_2_SEQ_LM"}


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
        ids, _ = ChatFormat(tokenizer, config).taught(GREETING)
        tokens = set(ids) & set(tokenizer.special_ids)
    lora = config.origin.lora.copy()
    lora["tokens"] = sorted(tokens)
    return config.replace_origin(lora=lora)


def adapted(network: Any, config: Architecture, fresh: Collection[str]) -> Any:
    """Add adapters. Only they, `fresh` weights, a classifier and some tokens' rows then learn."""
    import peft

    assert config.origin.lora
    layers = {name.rpartition(".")[0] for name in fresh}
    if config.head.labels:
        children = dict(network.named_children())
        heads = {name for name in children if [*children[name].parameters()]}
        heads -= {network.base_model_prefix}
        layers = heads | {name for name in layers if name.split(".")[0] not in heads}
    for target in config.origin.lora["targets"]:
        if not _find_layers(network, [target]):
            kinds = {name.rpartition(".")[2] for name, w in network.named_modules() if _is_map(w)}
            raise InputError(
                f"Setting lora.targets: the model has no layer '{target}'. It has "
                f"{', '.join(sorted(kinds))}."
            )
    if config.decoder_layers and _adapts_shared_table(network, config):
        raise InputError(
            "Setting lora.targets: this model's encoder, decoder and head share one table, so an "
            "adapter on it could not be merged. Name other layers."
        )
    options = peft.LoraConfig(
        r=config.origin.lora["rank"],
        lora_alpha=config.origin.lora["alpha"],
        lora_dropout=config.origin.lora["dropout"],
        target_modules=config.origin.lora["targets"] or "all-linear",
        modules_to_save=sorted(layers) or None,
        trainable_token_indices=_choose_token_rows(network, config) or None,
    )
    with warnings.catch_warnings(action="ignore"):
        wrapper = peft.get_peft_model(network, options)
    network.peft = [wrapper]  # in a list, or it would be a submodule of its own submodule
    return network


def merged(network: Any, config: Architecture, folder: Path, base: str | None) -> Any:
    """Write the adapters under `folder`, and then add them to the weights.

    `base` is the name on the Hub of the model that they belong to, if it has one.
    """
    [wrapper], folder = vars(network).pop("peft"), folder / FOLDER
    with warnings.catch_warnings(action="ignore"):
        wrapper.save_pretrained(folder, save_embedding_layers=False)
    (folder / "README.md").unlink(missing_ok=True)  # a form to fill in, with a local path
    options = read_json(folder / "adapter_config.json")
    (folder / "adapter_model.safetensors").chmod((folder / "adapter_config.json").stat().st_mode)
    options |= {
        "base_model_name_or_path": base,
        "target_modules": sorted(options["target_modules"]),
    }
    write_json(folder / "adapter_config.json", options | {"task_type": _task_type(config)})
    if _adapts_shared_table(network, config):
        _untie_weights(network)
    with warnings.catch_warnings(action="ignore"):
        return wrapper.merge_and_unload()


def _find_layers(network: Any, targets: Collection[str]) -> list[Any]:
    endings = tuple(f".{target}" for target in targets)
    return [layer for name, layer in network.named_modules() if f".{name}".endswith(endings)]


def _choose_token_rows(network: Any, config: Architecture) -> dict[str, list[int]]:
    """Map the table and the head to their rows that learn. peft keeps tied ones alike."""
    assert config.origin.lora
    if not (tokens := config.origin.lora.get("tokens")):
        return {}
    table, head = network.get_input_embeddings(), network.get_output_embeddings()
    targeted = _find_layers(network, config.origin.lora["targets"])
    if head in targeted:  # its adapter has a row for each token
        return {}
    layers = [table, head]
    if table in targeted:
        layers = [head]
    elif head.weight is table.weight:
        layers = [table]
    return {name: tokens for name, layer in network.named_modules() if layer in layers}


def _adapts_shared_table(network: Any, config: Architecture) -> bool:
    """Tell whether `lora.targets` names a layer whose weight another layer uses too."""
    assert config.origin.lora
    owners = Counter(
        id(weight) for layer in network.modules() for weight in layer.parameters(recurse=False)
    )
    targeted = _find_layers(network, config.origin.lora["targets"])
    return any(owners[id(weight)] > 1 for layer in targeted for weight in layer.parameters())


def _untie_weights(network: Any) -> None:
    """Give each layer its own weights, so that a merged adapter changes no other layer."""
    seen = set()
    for layer in network.modules():
        for name, weight in list(layer.named_parameters(recurse=False)):
            if weight in seen:
                setattr(layer, name, nn.Parameter(weight.detach().clone(), weight.requires_grad))
            seen.add(weight)
    network.config.tie_word_embeddings = False
    network.config.get_text_config().tie_word_embeddings = False


def _task_type(config: Architecture) -> str | None:
    if config.head.labels:
        return "TOKEN_CLS" if config.head.tags_tokens else "SEQ_CLS"
    return _TASK_TYPES.get(config.family) if config.head.predicts_tokens else "FEATURE_EXTRACTION"


def _is_map(layer: Any) -> bool:
    return type(layer).__name__ in ("Linear", "Conv1D")
