"""LoRA through peft: adding adapters to a transformers class, writing them, and merging them."""

import warnings
from collections.abc import Collection
from pathlib import Path
from typing import Any

from shoestring.errors import InputError
from shoestring.settings.architecture import Architecture
from shoestring.utils.files import read_json, write_json

FOLDER = "adapter"  # inside an export. At the top, transformers would apply it a second time
_TASK_TYPES = {"decoder": "CAUSAL_LM", "seq2seq": "SEQ_2_SEQ_LM"}


def adapted(network: Any, config: Architecture, fresh: Collection[str]) -> Any:
    """The same network, in which only adapters, `fresh` weights and a classifier learn."""
    import peft

    assert config.lora
    layers = {name.rpartition(".")[0] for name in fresh}
    if config.labels:
        children = dict(network.named_children())
        heads = {name for name in children if [*children[name].parameters()]}
        heads -= {network.base_model_prefix}
        layers = heads | {name for name in layers if name.split(".")[0] not in heads}
    names = [name for name, _ in network.named_modules()]
    for target in config.lora["targets"]:
        if not any(f".{name}".endswith(f".{target}") for name in names):
            kinds = {name.rpartition(".")[2] for name, w in network.named_modules() if _is_map(w)}
            raise InputError(
                f"Setting lora.targets: the model has no layer '{target}'. It has "
                f"{', '.join(sorted(kinds))}."
            )
    options = peft.LoraConfig(
        r=config.lora["rank"],
        lora_alpha=config.lora["alpha"],
        lora_dropout=config.lora["dropout"],
        target_modules=config.lora["targets"] or "all-linear",
        modules_to_save=sorted(layers) or None,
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
    return wrapper.merge_and_unload()


def _task_type(config: Architecture) -> str | None:
    if config.labels:
        return "TOKEN_CLS" if config.tags_tokens else "SEQ_CLS"
    return _TASK_TYPES.get(config.family) if config.token_head else "FEATURE_EXTRACTION"


def _is_map(layer: Any) -> bool:
    return type(layer).__name__ in ("Linear", "Conv1D")
