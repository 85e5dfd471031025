"""ModernBERT with full attention in every layer, and crammed BERT, which has its layout."""

from typing import ClassVar

from shoestring.hub.formats.base import SIZES, Format, HFConfig, nest_names
from shoestring.settings.architecture import Architecture

_BLOCK = {
    "attention_norm": "attn_norm",
    "attention.qkv": "attn.Wqkv",
    "attention.out": "attn.Wo",
    "feed_forward_norm": "mlp_norm",
    "feed_forward.up": "mlp.Wi",
    "feed_forward.out": "mlp.Wo",
}
_FULL = "full_attention"
_SLIDING = "sliding_attention"
_USUAL_LOCAL_ATTENTION = 128  # tokens, on both sides together


class ModernBert(Format):
    prefix = "model."
    keys: ClassVar = SIZES | {
        "norm_eps": "norm_eps",
        "norm_bias": "norm_bias",
        "activation": "hidden_activation",
        "head_bias": "decoder_bias",
        "transform_bias": "classifier_bias",
    }
    required: ClassVar = {"attention_bias": False, "mlp_bias": False}
    dropouts = ("embedding_dropout", "mlp_dropout")
    read = ("rope_scaling", "global_rope_theta", "local_attention")
    harmless = (  # older spellings of what we read, and switches of speed
        "sliding_window",
        "local_rope_theta",
        "global_attn_every_n_layers",
        "deterministic_flash_attn",
        "sparse_prediction",
        "sparse_pred_ignore_index",
    )

    def weight_names(self, config: Architecture) -> dict[str, str]:
        return nest_names("stack.blocks.#", "~layers.#", _BLOCK) | {
            "embedding.tokens": "~embeddings.tok_embeddings",
            "embedding.norm": "~embeddings.norm",
            "stack.final_norm": "~final_norm",
            "transform.dense": "head.dense",
            "transform.norm": "head.norm",
            "head": "decoder",
            "head_bias": "decoder.bias",
            "classifier": "classifier",
        }

    def to_config(self, config: Architecture) -> HFConfig:
        rope = {"rope_type": "default", "rope_theta": config.rope_base}
        hf_config = super().to_config(config) | {
            "classifier_activation": config.activation,
            "classifier_pooling": "mean" if config.head.pooling == "mean" else "cls",
            "layer_types": [_FULL] * config.layers,
            "rope_parameters": {_FULL: rope, _SLIDING: rope},
        }
        if config.window:
            hf_config["layer_types"] = [_SLIDING] * config.layers
            hf_config["local_attention"] = 2 * config.window
        return hf_config

    def implied_keys(self, config: Architecture) -> HFConfig:
        return super().implied_keys(config) | {"head_dim": config.head_width}

    def to_switches(self, hf_config: HFConfig) -> HFConfig:
        attention, *others = set(hf_config.get("layer_types") or (_FULL, _SLIDING))
        if others or attention not in (_FULL, _SLIDING):
            raise ValueError("a mix of layers with full and local attention is not supported")
        if hf_config["classifier_activation"] != hf_config["hidden_activation"]:
            raise ValueError("a classifier_activation of its own is not supported")
        rope = hf_config["rope_parameters"][attention] | (hf_config.get("rope_scaling") or {})
        rope_type = rope.get("rope_type", rope.get("type", "default"))
        if rope_type != "default":
            raise ValueError(f"rope_type={rope_type} is not supported")
        window = None
        if attention == _SLIDING:
            window = hf_config.get("local_attention", _USUAL_LOCAL_ATTENTION) // 2
        return super().to_switches(hf_config) | {
            "rope_base": rope["rope_theta"],
            "window": window,
            "pooling": "mean" if hf_config["classifier_pooling"] == "mean" else "first",
        }


class CrammedBert(Format):
    """Crammed BERT, in a modelling file of our own."""

    prefix = "model."
    keys: ClassVar = SIZES | {"norm_eps": "norm_eps"}
    dropouts = ("dropout",)
    modelling_file = "modeling_crammed_bert"

    def weight_names(self, config: Architecture) -> dict[str, str]:
        block = {ours: ours.replace(".", "_") for ours in _BLOCK}
        return nest_names("stack.blocks.#", "~layers.#", block) | {
            "embedding.tokens": "~tokens",
            "embedding.positions.scale": "~position_scale",
            "embedding.norm": "~embedding_norm",
            "stack.final_norm": "~final_norm",
            "head": "head",
            "pooler": "pooler",
            "classifier": "classifier",
        }
