"""Llama and the decoders that are spelt like it."""

from dataclasses import replace
from typing import ClassVar

import torch

from shoestring.hub.formats.base import SIZES, Config, Format, Weights, rope_of, within
from shoestring.models.positions import rotary_channels
from shoestring.settings.architecture import Architecture

_BLOCK = {
    "attention_norm": "input_layernorm",
    "attention.qkv": "self_attn.{q,k,v}_proj",
    "attention.query_norm": "self_attn.q_norm",
    "attention.key_norm": "self_attn.k_norm",
    "attention.out": "self_attn.o_proj",
    "feed_forward_norm": "post_attention_layernorm",
    "feed_forward.up": "mlp.{gate,up}_proj",
    "feed_forward.out": "mlp.down_proj",
}
_STRETCH = ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings")


class Llama(Format):
    prefix = "model."
    keys: ClassVar = SIZES | {"norm_eps": "rms_norm_eps", "activation": "hidden_act"}
    required: ClassVar = {"use_sliding_window": False}
    read = ("rope_theta", "rope_scaling", "partial_rotary_factor", _STRETCH[-1])
    harmless = ("pretraining_tp", "max_window_layers", "is_llama_config", "rope_interleaved")

    def names(self, shape: Architecture) -> dict[str, str]:
        return within("stack.blocks.#", "~layers.#", _BLOCK) | {
            "embedding.tokens": "~embed_tokens",
            "stack.final_norm": "~norm",
            "head": "lm_head",
            "classifier": "score",
        }

    def to_config(self, shape: Architecture) -> Config:
        rope: Config = {"rope_type": "default", "rope_theta": shape.rope_base}
        if shape.rope_stretch:
            rope |= {"rope_type": "llama3", **shape.rope_stretch}
        return super().to_config(shape) | {
            "head_dim": shape.head_width,
            "num_key_value_heads": shape.key_heads or shape.heads,
            "attention_bias": shape.out_bias,
            "mlp_bias": shape.feed_forward_bias,
            "sliding_window": None,
            "rope_parameters": rope,
        }

    def implied(self, shape: Architecture) -> Config:
        return super().implied(shape) | {"layer_types": ["full_attention"] * shape.layers}

    def to_switches(self, config: Config) -> Config:
        switches, rope = super().to_switches(config), rope_of(config)
        if rope["rope_type"] not in ("default", "llama3"):
            key = "rope_scaling" if config.get("rope_scaling") else "rope_parameters"
            raise ValueError(f"rope_type={rope['rope_type']} in {key} is not supported")
        if rope["rope_type"] == "llama3":
            if rope.get("partial_rotary_factor", 1) != 1 and self.design != "stablelm":
                raise ValueError("partial_rotary_factor is not supported with rope_type=llama3")
            switches["rope_stretch"] = {key: rope[key] for key in _STRETCH}
        if self.design == "mistral" and (window := config.get("sliding_window", 4096)):
            switches["length"] = min(switches["length"], window)  # within it, all are in view
        if self.design in ("llama", "qwen3") and config.get("attention_bias"):
            switches |= {"qkv_bias": True, "out_bias": True}
        return switches | {
            "head_width": config.get("head_dim") or switches["head_width"],
            "key_heads": config.get("num_key_value_heads"),
            "feed_forward_bias": bool(config.get("mlp_bias")),
            "rope_base": rope["rope_theta"],
        }


class GptMax(Llama):
    keys: ClassVar = Llama.keys | {"pair_rows": "pair_rows", "pointer_width": "pointer_width"}
    modelling_file = "modeling_gpt_max"

    def names(self, shape: Architecture) -> dict[str, str]:
        return super().names(shape) | {
            "embedding.pairs": "~embed_pairs",
            "pointer.query": "pointer_query",
            "pointer.keys": "pointer_keys",
        }


class StableLm(Llama):
    """It holds MiniGPT, once the narrow table is multiplied out."""

    keys: ClassVar = SIZES | {
        "norm_eps": "layer_norm_eps",
        "activation": "hidden_act",
        "qkv_bias": "use_qkv_bias",
    }
    required: ClassVar = {"qk_layernorm": False, "use_parallel_residual": False}
    defaults: ClassVar = {"use_qkv_bias": False}

    def to_config(self, shape: Architecture) -> Config:
        config = super().to_config(shape)
        # Half a channel more, since their class rounds the count down.
        share = min(1.0, (rotary_channels(shape) + 0.5) / shape.head_width)
        exact = int(shape.head_width * shape.rope_share) == rotary_channels(shape)
        config["rope_parameters"]["partial_rotary_factor"] = shape.rope_share if exact else share
        return config

    def to_switches(self, config: Config) -> Config:
        share = rope_of(config).get("partial_rotary_factor", 0.25)
        return super().to_switches(config) | {"rope_share": share, "norm_bias": True}

    def exported(self, state: Weights, shape: Architecture) -> tuple[Weights, Architecture]:
        for name in [name for name in state if name.endswith("norm.weight")]:
            state.setdefault(name.replace(".weight", ".bias"), torch.zeros_like(state[name]))
        if shape.embedding_width:
            table = state["embedding.tokens.weight"]
            state["embedding.tokens.weight"] = table @ state.pop("embedding.widen.weight").T
            if shape.token_head:
                state["head.weight"] = table @ state.pop("transform.dense.weight")
            shape = replace(shape, embedding_width=None, tied=False)
        return state, replace(shape, norm_bias=True)
