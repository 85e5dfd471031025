"""How transformers stores a design: what the formats of all designs share."""

import re
from collections.abc import Mapping
from typing import Any, ClassVar

from torch import Tensor

from shoestring.models.layers import ACTIVATIONS
from shoestring.settings.architecture import Architecture
from shoestring.settings.designs import DESIGNS

HFConfig = dict[str, Any]
Weights = dict[str, Tensor]
SIZES = {
    "vocab_size": "vocab_size",
    "length": "max_position_embeddings",
    "width": "hidden_size",
    "layers": "num_hidden_layers",
    "heads": "num_attention_heads",
    "feed_forward": "intermediate_size",
}
# They describe a file, or steer starting values, dropout, speed or the form of the outputs.
_HARMLESS = re.compile(
    r"_.*|.*(dropout|_token_id|_version|dtype|name_or_path).*|(initializer|output|return_dict).*"
    r"|use_(cache|bfloat16)|gradient_checkpointing|chunk_size_feed_forward|torchscript"
    r"|finetuning_task|task_specific_params|tokenizer_class|transformers\.js_config"
    r"|is_encoder_decoder|add_cross_attention"  # layers that are never called, and said if dropped
)
_READ_FOR_ALL = (
    "architectures",
    "model_type",
    "tie_word_embeddings",
    "transformers_weights",
    "id2label",
    "label2id",
    "num_labels",
    "problem_type",
    "shoestring_task",
    "token_classification_bias",
)
_LANGUAGE_HEADS = {
    "decoder": "ForCausalLM",
    "encoder": "ForMaskedLM",
    "seq2seq": "ForConditionalGeneration",
}
_TASK_HEAD_DROPOUT = re.compile("classif|summary|^(cls|qa|pooler)_")
_USUAL_ROPE_BASE = 10_000.0


class Format:
    """The translation between one of our designs and its transformers class.

    Reading raises KeyError or ValueError for a variant that our layers cannot hold.
    """

    prefix: str  # of the weights below the heads
    keys: ClassVar[dict[str, str]]  # our switches, and their keys for the same values
    required: ClassVar[HFConfig] = {}  # their switches that we lack
    defaults: ClassVar[HFConfig] = {}  # of keys that old files leave out
    dropouts: tuple[str, ...] = ()
    read: tuple[str, ...] = ()  # the other keys that `to_switches` follows
    harmless: tuple[str, ...] = ()  # keys of its own that change no result of ours
    modelling_file: str | None = None  # in standalone/, if no class of transformers fits

    def __init__(self, design: str, stem: str) -> None:
        """`stem` is how the names of the design's classes begin, such as "Qwen3"."""
        self.design = design
        self.stem = stem

    def weight_names(self, config: Architecture) -> dict[str, str]:
        """Map the names of our layers to theirs.

        In a name, # is a block's number, ~ is the prefix, and {a,b} lists a fused weight's parts.
        """
        raise NotImplementedError

    def class_name(self, config: Architecture) -> str:
        """Return the name of the transformers class that has this model's head."""
        if config.head.tags_tokens:
            return f"{self.stem}ForTokenClassification"
        if config.head.labels:
            return f"{self.stem}ForSequenceClassification"
        if config.head.predicts_tokens:
            return self.stem + _LANGUAGE_HEADS[config.family]
        return f"{self.stem}Model"

    def to_config(self, config: Architecture) -> HFConfig:
        """Return the keys of config.json that describe the network."""
        switches = config.to_flat()
        hf_config = {
            "architectures": [self.class_name(config)],
            "model_type": self.design,
            **{theirs: switches[ours] for ours, theirs in self.keys.items()},
            **dict.fromkeys(self.dropouts, config.dropout),
            **self.required,
            "tie_word_embeddings": config.tied,
            "dtype": "float32",
            "torch_dtype": "float32",  # where readers before transformers 5 look
        }
        if self.modelling_file:
            hf_config["auto_map"] = self._make_auto_map(config)
        return hf_config

    def _make_auto_map(self, config: Architecture) -> dict[str, str]:
        """Map each Auto class of transformers to its class in our modelling file."""
        stem = f"{self.modelling_file}.{self.stem}"
        auto_map = {"AutoConfig": f"{stem}Config", "AutoModel": f"{stem}Model"}
        for head in (_LANGUAGE_HEADS[config.family], "ForSequenceClassification"):
            auto_map[f"AutoModel{head}"] = stem + head
        return auto_map

    def to_switches(self, hf_config: HFConfig) -> HFConfig:
        """Return the fields for `Architecture.from_flat` that a config.json decides."""
        switches = dict(DESIGNS[self.design].switches)
        switches |= {ours: hf_config[theirs] for ours, theirs in self.keys.items()}
        head_width = switches["width"] // switches["heads"]
        return {"design": self.design, "head_width": head_width} | switches

    def implied_keys(self, config: Architecture) -> HFConfig:
        """Return optional keys that transformers obeys, each with the only value that we can."""
        is_causal = None if config.decoder_layers else config.causal
        return {"is_causal": is_causal, "pruned_heads": {}, "per_layer_config": {}}

    def require_supported(self, hf_config: HFConfig, config: Architecture) -> None:
        """Raise ValueError if a config.json asks for something that our layers lack."""
        for key, value in (self.required | self.implied_keys(config)).items():
            if hf_config.get(key) not in (None, value):
                raise ValueError(f"{key}={hf_config[key]} is not supported, only {key}={value}")
        if config.activation not in ACTIVATIONS:
            raise ValueError(f"the activation {config.activation} is not supported")

    def require_same_dropout(self, hf_config: HFConfig) -> None:
        """Raise ValueError unless the model has one dropout rate, and only where our layers do."""
        rates = read_dropouts(hf_config)
        in_our_places = {rate for key, rate in rates.items() if key in self.dropouts}
        elsewhere = [rate for key, rate in rates.items() if key not in self.dropouts]
        if len(in_our_places) > 1 or any(elsewhere):
            listed = ", ".join(f"{key}={rate}" for key, rate in rates.items())
            raise ValueError(f"its dropout ({listed}) is not supported")

    def list_unknown_keys(self, hf_config: HFConfig, config: Architecture) -> list[str]:
        """Return the keys of a config.json that we neither read nor know to be harmless."""
        known = {*_READ_FOR_ALL, *self.keys.values(), *self.read, *self.harmless, *self.dropouts}
        known |= {*self.to_config(config), *self.implied_keys(config), *self.defaults}
        return [key for key in hf_config if key not in known and not _HARMLESS.fullmatch(key)]

    def export_weights(self, state: Weights, config: Architecture) -> tuple[Weights, Architecture]:
        """Return our weights as their class computes with them, and the architecture of those."""
        return state, config

    def import_weights(self, state: Weights, config: Architecture) -> tuple[Weights, Architecture]:
        """Return their weights, which have our names already, as our layers compute with them."""
        return state, config

    def translate_name(self, ours: str, names: Mapping[str, str]) -> list[str]:
        """Return their names for a weight of ours: several, if it stacks their tensors."""
        general = re.sub(r"\d+", "#", ours)
        layer, _, leaf = general.rpartition(".")
        theirs = names.get(general) or f"{names[layer]}.{leaf}"
        theirs = theirs.replace("~", self.prefix)
        if block_number := re.search(r"\d+", ours):
            theirs = theirs.replace("#", block_number[0])
        if "{" not in theirs:
            return [theirs]
        before, parts, after = re.split("[{}]", theirs)
        return [before + part + after for part in parts.split(",")]


def is_dropout(key: str, value: object) -> bool:
    """Tell whether a field of config.json is a dropout rate."""
    return bool(re.search("dropout|pdrop", key)) and type(value) in (int, float)


def read_dropouts(hf_config: HFConfig) -> dict[str, float]:
    """Return the dropout rates of a config.json, except those of a task's head."""
    return {
        key: float(value)
        for key, value in hf_config.items()
        if is_dropout(key, value) and not _TASK_HEAD_DROPOUT.search(key)
    }


def nest_names(ours: str, theirs: str, names: Mapping[str, str]) -> dict[str, str]:
    """Put a map of layers' names inside a parent layer, which has our name and theirs."""
    return {f"{ours}.{our_name}": f"{theirs}.{name}" for our_name, name in names.items()}


def read_rope(hf_config: HFConfig) -> HFConfig:
    """Return the settings of rotary positions from a config.json of any age.

    The keys moved in transformers 5. Where old and new disagree, this chooses as it does.
    """

    def at_top_level(*keys: str) -> HFConfig:
        return {key: hf_config[key] for key in keys if hf_config.get(key) is not None}

    nested = hf_config.get("rope_scaling") or hf_config.get("rope_parameters") or {}
    rope = {"rope_theta": _USUAL_ROPE_BASE, "rope_type": nested.get("type", "default")}
    rope |= at_top_level("rope_theta", "partial_rotary_factor")
    return rope | nested | at_top_level("original_max_position_embeddings")


def older_rope_keys(hf_config: HFConfig) -> HFConfig:
    """Return what `rope_parameters` says, under the keys that transformers 4 reads."""
    stated = hf_config.get("rope_parameters")
    if not stated:
        return {}
    if "full_attention" in stated:
        return _older_keys_by_layer_type(stated, hf_config.get("layer_types") or [])
    rope = read_rope(hf_config)
    top_level_keys = ["rope_theta", "partial_rotary_factor"]
    older: HFConfig = {key: rope.pop(key) for key in top_level_keys if key in rope}
    if rope["rope_type"] != "default":
        older["rope_scaling"] = hf_config.get("rope_scaling") or rope
    return older


def _older_keys_by_layer_type(rope_by_type: HFConfig, layer_types: list[str]) -> HFConfig:
    """Return transformers 4's keys for a model whose full and local attention each have a base."""
    type_of_key = {"global_rope_theta": "full_attention", "local_rope_theta": "sliding_attention"}
    older = {}
    for key, layer_type in type_of_key.items():
        if base := (rope_by_type.get(layer_type) or {}).get("rope_theta"):
            older[key] = base
    if set(layer_types) == {"full_attention"}:
        older["global_attn_every_n_layers"] = 1
    return older
