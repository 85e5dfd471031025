"""Finding, building, loading and saving the transformers class of a model that is not ours."""

import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from copy import deepcopy
from pathlib import Path
from typing import Any

import torch
from torch import nn

from shoestring.errors import InputError, ShoestringError, is_out_of_memory
from shoestring.hub.contents import weight_files
from shoestring.hub.convert import describe_head, find_task_card, read_labels
from shoestring.hub.formats.base import HFConfig, Weights, is_dropout, read_dropouts
from shoestring.hub.lora import add_adapters
from shoestring.hub.narrow import widen_all_but_blocks
from shoestring.hub.stock_sizes import count_idle_weights, estimate_sizes
from shoestring.models.stock import StockModel, find_classifier, silence_transformers
from shoestring.settings.architecture import Architecture, Family
from shoestring.settings.designs import STOCK_DESIGNS
from shoestring.settings.head import Head, read_task_card
from shoestring.settings.origin import Origin, Stock
from shoestring.utils.plugins import require

_LANGUAGE_MODELS: dict[Family, str] = {
    "seq2seq": "AutoModelForSeq2SeqLM",
    "encoder": "AutoModelForMaskedLM",
    "decoder": "AutoModelForCausalLM",
}
_NEW_HEAD_STD = 0.02
_USUAL_LABEL_COUNT = 2  # in transformers, if config.json names no labels
_UNLIMITED_SHARD = 2**62  # bytes
_LONGEST_REASON = 300  # characters


def describe(folder: Path, name: str, reason: str, trust: bool, stored: HFConfig) -> Architecture:
    """Return the architecture of a model that transformers will run, from its config.json alone.

    `reason` says why our layers do not run it. With `trust`, the folder's own code may be imported.
    """
    require(f"{name} runs in the classes of transformers, since {reason}. That", "transformers")
    has_own_code = "auto_map" in stored and stored.get("model_type") not in _config_classes()
    if has_own_code and not trust:
        raise untrusted(name)
    with _explaining_failure(name):
        hf_config = _load_config(folder, stored, has_own_code)
        family = _find_family(hf_config, name)
        with torch.device("meta"):
            network = _from_transformers(_LANGUAGE_MODELS[family]).from_config(
                deepcopy(hf_config), trust_remote_code=has_own_code
            )
    stock = Stock(
        reason=reason,
        config=stored,
        parameters=sum(weight.numel() for weight in network.parameters()),
        idle_weights=count_idle_weights(network),
        has_own_code=has_own_code,
    )
    start_id = None
    if family == "seq2seq":
        start_id = getattr(hf_config, "decoder_start_token_id", None)
    return Architecture(
        **estimate_sizes(network, family),
        design=STOCK_DESIGNS[family],
        family=family,
        dropout=_find_highest_dropout(hf_config),
        head=_read_head(stored, hf_config.num_labels),
        origin=Origin(start_id=start_id, stock=stock),
    )


def _read_head(stored: HFConfig, label_count: int) -> Head:
    """Return the head of the class that a config.json names: a classifier or a language model's."""
    task, label_kind = read_task_card(find_task_card(stored))
    if re.search("For(Sequence|Token)Classification", str(stored.get("architectures"))):
        labels = read_labels(stored, label_count)
        return Head(predicts_tokens=False, labels=labels, label_kind=label_kind, task=task)
    return Head(task=task)


def untrusted(name: str) -> InputError:
    """Return the error for a model whose own code the user has not allowed to run."""
    return InputError(
        f"{name} needs the Python code that comes with it. If you trust that code, add "
        "--set model.trust_remote_code=true."
    )


def load_stock(folder: Path, name: str, config: Architecture) -> tuple[StockModel, list[str]]:
    """Load a folder's weights into its class, with the head, dropout and adapters of `config`.

    Return the model, and the names of the stored tensors that it has no place for.
    """
    assert config.origin.stock
    has_own_code = config.origin.stock["has_own_code"]
    weight_files(folder)  # which refuses weights that are missing or pickled
    if (folder / "adapter_config.json").is_file():
        raise InputError(f"{name} holds both a model and an adapter. Merge them, or remove one.")
    with _explaining_failure(name):
        auto_class = class_for(config, name)
        hf_config = _load_config(folder, config.origin.stock["config"], has_own_code)
        _apply_changes(hf_config, config)
        network, report = auto_class.from_pretrained(
            folder,
            config=hf_config,
            dtype="auto" if config.origin.is_narrow else torch.float32,
            use_safetensors=True,
            trust_remote_code=has_own_code,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
        )
    if config.origin.is_narrow:
        widen_all_but_blocks(network)
    fresh = set(report["missing_keys"]) | {key for key, *_ in report["mismatched_keys"]}
    _require_whole_body(network, fresh, name)
    if config.head.labels and not _has_stored_labels(config):
        classifier = find_classifier(network)
        nn.init.normal_(classifier.weight, std=_NEW_HEAD_STD)
        fresh |= {key for key, weight in network.named_parameters() if weight is classifier.weight}
    if config.head.is_probed:
        _pass_vectors_through(network, fresh)
    _set_generation_config(network, config)
    if config.origin.lora:
        with _explaining_failure(name):
            add_adapters(network, config, fresh)
    return StockModel(network, config, fresh).eval(), sorted(report["unexpected_keys"])


def _pass_vectors_through(network: Any, fresh: Collection[str]) -> None:
    """Make each new square layer before the classifier an identity, so that it loses nothing."""
    classifier = find_classifier(network)
    for name, layer in network.named_modules():
        is_square = isinstance(layer, nn.Linear) and layer.in_features == layer.out_features
        if is_square and layer is not classifier and f"{name}.weight" in fresh:
            nn.init.eye_(layer.weight)


def _require_whole_body(network: Any, fresh: Collection[str], name: str) -> None:
    """Refuse a model if a weight below its head is among those that were not loaded."""
    body = {id(weight) for weight in network.base_model.parameters()}
    weights = dict(network.named_parameters())
    for key in sorted(fresh):
        if id(weights.get(key)) in body and "pooler" not in key:
            raise InputError(
                f"Cannot load {name}: {key} is missing or misshapen. Restore its weights."
            )


def random_stock(config: Architecture) -> StockModel:
    """Build a model in its transformers class, with that class's random starting weights."""
    assert config.origin.stock
    with _explaining_failure("the model"):
        auto_class = class_for(config, "The model")
        hf_config = _build_stock_config(config.origin.stock["config"])
        _apply_changes(hf_config, config)
        network = auto_class.from_config(hf_config, dtype="float32")
    _set_generation_config(network, config)
    return StockModel(network, config)


def stock_from_weights(config: Architecture, weights: Weights) -> StockModel:
    """Build a model in its transformers class, with the weights of a checkpoint."""
    from transformers.initialization import no_init_weights

    with no_init_weights():
        network = random_stock(config).network
    network.tie_weights()
    model = StockModel(network, config)
    model.load_state_dict(weights)
    return model.eval()


def write_stock(folder: Path, network: Any) -> None:
    """Write a network's config.json and its weights, in one file, as its own class names them."""
    from transformers import GenerationConfig

    network.generation_config = GenerationConfig()  # it refuses to save some that it loads
    with silence_transformers():
        network.save_pretrained(folder, max_shard_size=_UNLIMITED_SHARD)
    (folder / "generation_config.json").unlink(missing_ok=True)
    for file in folder.glob("*.safetensors"):  # which ignores the umask
        file.chmod((folder / "config.json").stat().st_mode)


def class_for(config: Architecture, name: str) -> Any:
    """Return the Auto class for the head of `config`. Refuse if transformers has no such model."""
    assert config.origin.stock
    if config.head.labels:
        auto_name = f"AutoModel{_name_classifier(config.head)}"
    elif config.head.predicts_tokens:
        auto_name = _LANGUAGE_MODELS[config.family]
    else:
        auto_name = "AutoModel"
    stored = config.origin.stock["config"]
    has_own_code = config.origin.stock["has_own_code"]
    if not has_own_code and not _can_build(auto_name, _build_stock_config(stored)):
        raise InputError(
            f"{name} is a {stored['model_type']} model, and transformers has no {auto_name} for "
            "those. Choose another model or task."
        )
    return _from_transformers(auto_name)


def _name_classifier(head: Head) -> str:
    """Return the ending of the names of transformers' classes that have this classifier."""
    if head.tags_tokens:
        return "ForTokenClassification"
    return "ForSequenceClassification"


def _from_transformers(name: str) -> Any:
    """Return a member of transformers, which is slow to import and may not be installed."""
    import transformers

    return getattr(transformers, name)


def _config_classes() -> Any:
    """Return the configuration class of each model type that transformers knows."""
    return _from_transformers("CONFIG_MAPPING")


def _can_build(auto_name: str, hf_config: Any) -> bool:
    """Tell whether an Auto class has a model for a configuration, of its own or in its code."""
    if auto_name in (getattr(hf_config, "auto_map", None) or {}):
        return True
    return type(hf_config) in _from_transformers(auto_name)._model_mapping


def _load_config(folder: Path, stored: HFConfig, has_own_code: bool) -> Any:
    """Return a model's configuration object, by running the folder's code if it has its own."""
    if has_own_code:
        return _from_transformers("AutoConfig").from_pretrained(folder, trust_remote_code=True)
    return _build_stock_config(stored)


def _build_stock_config(stored: HFConfig) -> Any:
    """Return the configuration object for a config.json, without running any code that it names."""
    model_type = stored.get("model_type")
    if model_type not in _config_classes():
        raise ValueError(f"it knows no model type '{model_type}', which a newer release may")
    # A key such as attn_implementation can name kernels to download and run.
    fields = {
        key: deepcopy(value)
        for key, value in stored.items()
        if not re.search("auto_map|_implementation", key)
    }
    return _config_classes()[model_type].from_dict(fields)


def _find_family(hf_config: Any, name: str) -> Family:
    """Return the kind of language model that transformers has for a configuration."""
    offered = [family for family, auto in _LANGUAGE_MODELS.items() if _can_build(auto, hf_config)]
    is_causal = any(getattr(hf_config, key, False) for key in ("is_decoder", "causal"))
    preferred: tuple[Family, ...]
    if hf_config.is_encoder_decoder:
        preferred = ("seq2seq",)
    elif is_causal:
        preferred = ("decoder", "encoder")
    else:
        preferred = ("encoder", "decoder")
    for family in preferred:
        if family in offered:
            return family
    raise InputError(
        f"{name} holds a '{hf_config.model_type}' model, which transformers does not have as a "
        "causal, masked or sequence-to-sequence language model. Choose another."
    )


def _find_highest_dropout(hf_config: Any) -> float:
    rates = read_dropouts(hf_config.get_text_config().to_dict())
    return max(rates.values(), default=0.0)


def _apply_changes(hf_config: Any, config: Architecture) -> None:
    """Give a configuration object the dropout, labels, task and special ids of `config`."""
    if config.dropout != _find_highest_dropout(hf_config):
        text_config = hf_config.get_text_config()
        keys = [key for key, value in text_config.to_dict().items() if is_dropout(key, value)]
        if not keys:
            raise InputError("Setting model.dropout: this model has no dropout. Leave it out.")
        text_config.update(dict.fromkeys(keys, config.dropout))
    token_ids = (config.origin.conventions or {}).get("token_ids", {})
    hf_config.update(describe_head(config.head) | token_ids)


def _has_stored_labels(config: Architecture) -> bool:
    """Tell whether the model came with this kind of classifier, for these very labels."""
    assert config.origin.stock
    stored = config.origin.stock["config"]
    if _name_classifier(config.head) not in str(stored.get("architectures")):
        return False
    count = _USUAL_LABEL_COUNT
    if "id2label" in stored:
        count = len(stored["id2label"])
    return read_labels(stored, count) == config.head.labels


def _set_generation_config(network: Any, config: Architecture) -> None:
    generation = config.origin.generation
    if generation and network.can_generate():
        with _explaining_failure("its generation settings"):
            network.generation_config = _from_transformers("GenerationConfig").from_dict(generation)


def summarise_error(error: Exception) -> str:
    """Return another library's error message on one line, cut short and without a full stop."""
    words = (str(error) or repr(error)).split()
    return " ".join(words)[:_LONGEST_REASON].rstrip(".")


@contextmanager
def _explaining_failure(name: str) -> Iterator[None]:
    """Keep transformers quiet, and turn its errors into an InputError that names the model."""
    try:
        with silence_transformers():
            yield
    except Exception as error:  # hundreds of classes, and each fails in its own way
        if isinstance(error, ShoestringError) or is_out_of_memory(error):
            raise
        raise InputError(f"transformers cannot load {name}: {summarise_error(error)}.") from error
