"""Finding, building, loading and saving the transformers class of a model that is not ours."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from pathlib import Path
from typing import Any

import torch
from torch import nn

from shoestring.errors import InputError, ShoestringError, is_out_of_memory
from shoestring.hub.contents import weight_files
from shoestring.hub.convert import labels_in, task_card, task_config
from shoestring.hub.formats.base import HFConfig, Weights, dropouts_in, is_dropout
from shoestring.hub.lora import adapted
from shoestring.models.base import blocks_of
from shoestring.models.stock import StockModel, classifier_of, quietly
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
_USUAL_LENGTH = 2048  # of a model whose positions have no limit
_EXPERTS = ("num_local_experts", "num_experts", "n_routed_experts")


def describe(folder: Path, name: str, reason: str, trust: bool, stored: HFConfig) -> Architecture:
    """From config.json alone, and without memory for any weights."""
    require(f"{name} runs in the classes of transformers, since {reason}. That", "transformers")
    has_own_code = _needs_own_code(stored)
    if has_own_code and not trust:
        raise untrusted(name)
    with _explaining(name):
        hf_config = _hf_config(stored, folder if has_own_code else None)
        family = _family(hf_config, name)
        with torch.device("meta"):
            network = _auto(_LANGUAGE_MODELS[family]).from_config(
                deepcopy(hf_config), trust_remote_code=has_own_code
            )
    sizes, idle_weights = _sizes(network, family)
    parameters = sum(weight.numel() for weight in network.parameters())
    is_classifier = re.search("For(Sequence|Token)Classification", str(stored.get("architectures")))
    task, label_kind = read_task_card(task_card(stored))
    labels = labels_in(stored, hf_config.num_labels) if is_classifier else ()
    start_id = getattr(hf_config, "decoder_start_token_id", None) if family == "seq2seq" else None
    stock = Stock(
        reason=reason,
        config=stored,
        parameters=parameters,
        idle_weights=idle_weights,
        has_own_code=has_own_code,
    )
    return Architecture(
        **sizes,
        design=STOCK_DESIGNS[family],
        family=family,
        dropout=max(dropouts_in(hf_config.get_text_config().to_dict()).values(), default=0.0),
        head=Head(
            predicts_tokens=not is_classifier, labels=labels, label_kind=label_kind, task=task
        ),
        origin=Origin(start_id=start_id, stock=stock),
    )


def untrusted(name: str) -> InputError:
    return InputError(
        f"{name} needs the Python code that comes with it. If you trust that code, add "
        "--set model.trust_remote_code=true."
    )


def load_stock(folder: Path, name: str, config: Architecture) -> tuple[StockModel, list[str]]:
    """With the heads, dropout and adapters of `config`. Also the tensors that have no place."""
    assert config.origin.stock
    has_own_code = config.origin.stock["has_own_code"]
    weight_files(folder)
    if (folder / "adapter_config.json").is_file():
        raise InputError(f"{name} holds both a model and an adapter. Merge them, or remove one.")
    with _explaining(name):
        network, report = class_for(config, name).from_pretrained(
            folder,
            config=_configured(config, folder if has_own_code else None),
            dtype=torch.float32,
            use_safetensors=True,
            trust_remote_code=has_own_code,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
        )
    fresh = {*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])}
    body = {id(weight) for weight in network.base_model.parameters()}
    weights = dict(network.named_parameters())
    if lacking := sorted(k for k in fresh if id(weights.get(k)) in body and "pooler" not in k):
        raise InputError(
            f"Cannot load {name}: {lacking[0]} is missing or misshapen. Restore its weights."
        )
    if config.head.labels and not _has_same_labels(config):
        head = classifier_of(network)
        nn.init.normal_(head.weight, std=0.02)
        fresh |= {key for key, weight in weights.items() if weight is head.weight}
    network = _with_generation(network, config)
    if config.origin.lora:
        with _explaining(name):
            network = adapted(network, config, fresh)
    return StockModel(network, config, fresh).eval(), sorted(report["unexpected_keys"])


def random_stock(config: Architecture) -> StockModel:
    with _explaining("the model"):
        network = class_for(config, "The model").from_config(_configured(config), dtype="float32")
    return StockModel(_with_generation(network, config), config)


def stock_from_weights(config: Architecture, weights: Weights) -> StockModel:
    from transformers.initialization import no_init_weights

    with no_init_weights():
        network = random_stock(config).network
    network.tie_weights()
    model = StockModel(network, config)
    model.load_state_dict(weights)
    return model.eval()


def write_stock(folder: Path, network: Any) -> None:
    """The configuration and the weights, by the names that the class's own files have."""
    from transformers import GenerationConfig

    network.generation_config = GenerationConfig()  # it refuses to save some that it loads
    with quietly():
        network.save_pretrained(folder, max_shard_size=2**62)
    (folder / "generation_config.json").unlink(missing_ok=True)
    for file in folder.glob("*.safetensors"):  # which ignores the umask
        file.chmod((folder / "config.json").stat().st_mode)


def class_for(config: Architecture, name: str) -> Any:
    """The one of transformers' Auto classes that has the heads of `config`."""
    assert config.origin.stock
    auto = _LANGUAGE_MODELS[config.family] if config.head.predicts_tokens else "AutoModel"
    if config.head.labels:
        auto = f"AutoModelFor{'Token' if config.head.tags_tokens else 'Sequence'}Classification"
    stored = config.origin.stock["config"]
    if not config.origin.stock["has_own_code"] and not _holds(auto, _hf_config(stored)):
        raise InputError(
            f"{name} is a {stored['model_type']} model, and transformers has no {auto} for those. "
            "Choose another model or task."
        )
    return _auto(auto)


def _auto(name: str) -> Any:
    import transformers

    return getattr(transformers, name)


def _holds(auto: str, hf_config: Any) -> bool:
    is_own = auto in (getattr(hf_config, "auto_map", None) or {})
    return is_own or type(hf_config) in _auto(auto)._model_mapping


def _needs_own_code(stored: HFConfig) -> bool:
    return "auto_map" in stored and stored.get("model_type") not in _auto("CONFIG_MAPPING")


def _hf_config(stored: HFConfig, code: Path | None = None) -> Any:
    if code:
        return _auto("AutoConfig").from_pretrained(code, trust_remote_code=True)
    if (kind := stored.get("model_type")) not in _auto("CONFIG_MAPPING"):
        raise ValueError(f"it knows no model type '{kind}', which a newer release may")
    # The second names kernels to download and run.
    return _auto("CONFIG_MAPPING")[kind].from_dict(
        {k: deepcopy(v) for k, v in stored.items() if not re.search("auto_map|_implementation", k)}
    )


def _family(hf_config: Any, name: str) -> Family:
    held = [family for family, auto in _LANGUAGE_MODELS.items() if _holds(auto, hf_config)]
    is_causal = any(getattr(hf_config, key, False) for key in ("is_decoder", "causal"))
    for family in ("seq2seq",) if hf_config.is_encoder_decoder else ("encoder", "decoder"):
        if family in held and not (family == "encoder" and is_causal and "decoder" in held):
            return family
    raise InputError(
        f"{name} holds a '{hf_config.model_type}' model, which transformers does not have as a "
        "causal, masked or sequence-to-sequence language model. Choose another."
    )


def _sizes(network: Any, family: Family) -> tuple[dict[str, Any], int]:
    """Those of a plain transformer with the same FLOPs, and the weights of idle experts."""
    text, table = network.config.get_text_config(), network.get_input_embeddings().weight
    width = getattr(text, "hidden_size", None) or table.shape[1]
    heads = getattr(text, "num_attention_heads", 1)
    heads = heads if isinstance(heads, int) and width % (2 * heads) == 0 else 1
    second = len([*blocks_of(network.get_decoder())]) if family == "seq2seq" else 0
    layers = getattr(text, "num_hidden_layers", None) or 1
    weights = {id(w): w for block in blocks_of(network) for w in block.parameters()}.values()
    experts = next(filter(None, (getattr(text, key, None) for key in _EXPERTS)), 1)
    idle_share = 1 - (getattr(text, "num_experts_per_tok", None) or experts) / experts
    idle = round(idle_share * sum(w.numel() for w in weights if w.ndim == 3 and len(w) == experts))
    attention = 4 * width**2 * (layers + 2 * second)
    rest = sum(weight.numel() for weight in weights) - idle - attention
    return {
        "vocab_size": len(table),
        "length": _length(network),
        "width": width,
        "layers": layers,
        "decoder_layers": second,
        "heads": heads,
        "head_width": width // heads,
        "feed_forward": max(1, round(rest / (2 * width * (layers + second)))),
        "gated": False,
        "tied": getattr(network.get_output_embeddings(), "weight", table) is table,
        "segments": getattr(text, "type_vocab_size", 0),
    }, idle


def _length(network: Any) -> int:
    text = network.config.get_text_config()
    stated = getattr(text, "max_position_embeddings", None) or getattr(text, "max_seq_len", -1)
    for name, table in network.named_modules():  # RoBERTa's positions start after the pad id
        if name.endswith("position_embeddings") and getattr(table, "padding_idx", None) is not None:
            return min(stated, table.num_embeddings - table.padding_idx - 1)
    return stated if stated > 0 else _USUAL_LENGTH


def _configured(config: Architecture, code: Path | None = None) -> Any:
    assert config.origin.stock
    hf_config = _hf_config(config.origin.stock["config"], code)
    text = hf_config.get_text_config()
    fields = text.to_dict()
    if config.dropout != max(dropouts_in(fields).values(), default=0.0):
        if not (keys := [key for key, value in fields.items() if is_dropout(key, value)]):
            raise InputError("Setting model.dropout: this model has no dropout. Leave it out.")
        text.update(dict.fromkeys(keys, config.dropout))
    hf_config.update(task_config(config) | (config.origin.conventions or {}).get("token_ids", {}))
    return hf_config


def _has_same_labels(config: Architecture) -> bool:
    """As the model came with."""
    assert config.origin.stock
    stored, kind = config.origin.stock["config"], "Token" if config.head.tags_tokens else "Sequence"
    count = len(stored.get("id2label", "01"))
    has_head = f"For{kind}Classification" in str(stored.get("architectures"))
    return has_head and labels_in(stored, count) == config.head.labels


def _with_generation(network: Any, config: Architecture) -> Any:
    if config.origin.generation and network.can_generate():
        with _explaining("its generation settings"):
            network.generation_config = _auto("GenerationConfig").from_dict(
                config.origin.generation
            )
    return network


@contextmanager
def _explaining(name: str) -> Iterator[None]:
    try:
        with quietly():
            yield
    except Exception as error:  # hundreds of classes, and each fails in its own way
        if isinstance(error, ShoestringError) or is_out_of_memory(error):
            raise
        reason = " ".join((str(error) or repr(error)).split())[:300].rstrip(".")
        raise InputError(f"transformers cannot load {name}: {reason}.") from error
