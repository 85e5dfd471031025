"""What all formats share."""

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
    *("architectures", "model_type", "tie_word_embeddings", "transformers_weights"),
    *("id2label", "label2id", "num_labels", "problem_type", "shoestring_task"),
    "token_classification_bias",
)
_HEADS = {"decoder": "ForCausalLM", "encoder": "ForMaskedLM", "seq2seq": "ForConditionalGeneration"}


class Format:
    """Reading raises KeyError or ValueError for a variant that our layers cannot hold."""

    prefix: str  # of the weights below the heads
    keys: ClassVar[dict[str, str]]  # our switches, and their keys for the same values
    required: ClassVar[HFConfig] = {}  # their switches that we lack
    defaults: ClassVar[HFConfig] = {}  # of keys that old files leave out
    dropouts: tuple[str, ...] = ()
    read: tuple[str, ...] = ()  # the other keys that `to_switches` follows
    harmless: tuple[str, ...] = ()  # keys of its own that change no result of ours
    modelling_file: str | None = None  # in standalone/, if no class of transformers fits

    def __init__(self, design: str, stem: str) -> None:
        self.design, self.stem = design, stem

    def names(self, config: Architecture) -> dict[str, str]:
        """Our modules and theirs. # is a layer's number, ~ the prefix, {a,b} a fused weight."""
        raise NotImplementedError

    def class_name(self, config: Architecture) -> str:
        if config.head.tags_tokens:
            return f"{self.stem}ForTokenClassification"
        if not (config.head.labels or config.head.predicts_tokens):
            return f"{self.stem}Model"
        return self.stem + (
            "ForSequenceClassification" if config.head.labels else _HEADS[config.family]
        )

    def to_config(self, config: Architecture) -> HFConfig:
        flat = config.to_flat()
        return {
            "architectures": [self.class_name(config)],
            "model_type": self.design,
            **{theirs: flat[ours] for ours, theirs in self.keys.items()},
            **dict.fromkeys(self.dropouts, config.dropout),
            **self.required,
            "tie_word_embeddings": config.tied,
            "dtype": "float32",
            "torch_dtype": "float32",  # where readers before transformers 5 look
            **({"auto_map": self._own_classes(config)} if self.modelling_file else {}),
        }

    def _own_classes(self, config: Architecture) -> dict[str, str]:
        heads = (_HEADS[config.family], "ForSequenceClassification")
        classes = {"Config": "Config", "Model": "Model"} | {f"Model{head}": head for head in heads}
        return {
            f"Auto{auto}": f"{self.modelling_file}.{self.stem}{c}" for auto, c in classes.items()
        }

    def to_switches(self, hf_config: HFConfig) -> HFConfig:
        """Those of `Architecture` that the configuration decides."""
        switches = dict(DESIGNS[self.design].switches) | {
            ours: hf_config[key] for ours, key in self.keys.items()
        }
        head_width = switches["width"] // switches["heads"]
        return {"design": self.design, "head_width": head_width} | switches

    def implied(self, config: Architecture) -> HFConfig:
        """Keys that transformers obeys if they are there, and the only values that we can hold."""
        is_causal = None if config.decoder_layers else config.causal
        return {"is_causal": is_causal, "pruned_heads": {}, "per_layer_config": {}}

    def require_supported(self, hf_config: HFConfig, config: Architecture) -> None:
        for key, value in (self.required | self.implied(config)).items():
            if hf_config.get(key) not in (None, value):
                raise ValueError(f"{key}={hf_config[key]} is not supported, only {key}={value}")
        if config.activation not in ACTIVATIONS:
            raise ValueError(f"the activation {config.activation} is not supported")

    def require_same_dropout(self, hf_config: HFConfig) -> None:
        """Our layers have one rate, and only in these places."""
        rates = dropouts_in(hf_config)
        ours = {rate for key, rate in rates.items() if key in self.dropouts}
        if len(ours) > 1 or any(rate for key, rate in rates.items() if key not in self.dropouts):
            listed = ", ".join(f"{key}={rate}" for key, rate in rates.items())
            raise ValueError(f"its dropout ({listed}) is not supported")

    def unknown_keys(self, hf_config: HFConfig, config: Architecture) -> list[str]:
        """A test holds the known ones against all that transformers reads."""
        known = {*_READ_FOR_ALL, *self.keys.values(), *self.read, *self.harmless, *self.dropouts}
        known |= {*self.to_config(config), *self.implied(config), *self.defaults}
        return [key for key in hf_config if key not in known and not _HARMLESS.fullmatch(key)]

    def exported(self, state: Weights, config: Architecture) -> tuple[Weights, Architecture]:
        """Our weights, by our names, as their class computes with them."""
        return state, config

    def imported(self, state: Weights, config: Architecture) -> Weights:
        """The reverse."""
        return state

    def their_names(self, ours: str, names: Mapping[str, str]) -> list[str]:
        """The tensors that one of ours holds, one above another."""
        layer, general = re.search(r"\d+|$", ours), re.sub(r"\d+", "#", ours)
        module, _, leaf = general.rpartition(".")
        name = names.get(general) or f"{names[module]}.{leaf}"
        name = name.replace("#", layer[0] if layer else "").replace("~", self.prefix)
        before, parts, after = re.split("[{}]", name) if "{" in name else (name, "", "")
        return [before + part + after for part in parts.split(",")]


def is_dropout(key: str, value: object) -> bool:
    return bool(re.search("dropout|pdrop", key)) and type(value) in (int, float)


def dropouts_in(hf_config: HFConfig) -> dict[str, float]:
    """The rates below any task's head."""
    return {
        key: float(value)
        for key, value in hf_config.items()
        if is_dropout(key, value) and not re.search("classif|summary|^(cls|qa|pooler)_", key)
    }


def within(ours: str, theirs: str, names: Mapping[str, str]) -> dict[str, str]:
    return {f"{ours}.{one}": f"{theirs}.{other}" for one, other in names.items()}


def rope_of(hf_config: HFConfig) -> HFConfig:
    """The keys moved in transformers 5. Where old and new disagree, this chooses as it does."""

    def outer(*keys: str) -> HFConfig:
        return {key: hf_config[key] for key in keys if hf_config.get(key) is not None}

    inner = hf_config.get("rope_scaling") or hf_config.get("rope_parameters") or {}
    usual = {"rope_theta": 10_000.0, "rope_type": inner.get("type", "default")}
    usual |= outer("rope_theta", "partial_rotary_factor")
    return usual | inner | outer("original_max_position_embeddings")


def older_keys(hf_config: HFConfig) -> HFConfig:
    """What `rope_parameters` says, where readers before transformers 5 look."""
    if not (stated := hf_config.get("rope_parameters")):
        return {}
    if "full_attention" in stated:
        kinds = hf_config.get("layer_types") or []
        places = {"global_rope_theta": "full_attention", "local_rope_theta": "sliding_attention"}
        thetas = {key: (stated.get(kind) or {}).get("rope_theta") for key, kind in places.items()}
        period = {"global_attn_every_n_layers": 1} if {*kinds} == {"full_attention"} else {}
        return {key: theta for key, theta in thetas.items() if theta} | period
    rope = rope_of(hf_config)
    older = {key: rope.pop(key) for key in ("rope_theta", "partial_rotary_factor") if key in rope}
    is_stretched = rope["rope_type"] != "default"
    return older | ({"rope_scaling": hf_config.get("rope_scaling") or rope} if is_stretched else {})
