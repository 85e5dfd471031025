"""Llama and the decoders that share its layout."""

from dataclasses import replace
from typing import ClassVar

import torch

from shoestring.hub.formats.base import SIZES, Format, HFConfig, Weights, nest_names, read_rope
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
# What transformers takes if config.json does not say.
_MISTRAL_WINDOW = 4096
_STABLELM_ROPE_SHARE = 0.25


class Llama(Format):
    """Llama, and also Mistral, Qwen2 and Qwen3."""

    prefix = "model."
    keys: ClassVar = SIZES | {"norm_eps": "rms_norm_eps", "activation": "hidden_act"}
    required: ClassVar = {"use_sliding_window": False}
    read = (
        "rope_theta",
        "rope_scaling",
        "partial_rotary_factor",
        "original_max_position_embeddings",
    )
    harmless = ("pretraining_tp", "max_window_layers", "is_llama_config", "rope_interleaved")

    def weight_names(self, config: Architecture) -> dict[str, str]:
        return nest_names("stack.blocks.#", "~layers.#", _BLOCK) | {
            "embedding.tokens": "~embed_tokens",
            "stack.final_norm": "~norm",
            "head": "lm_head",
            "classifier": "score",
        }

    def to_config(self, config: Architecture) -> HFConfig:
        rope: HFConfig = {"rope_type": "default", "rope_theta": config.rope_base}
        if config.rope_stretch:
            rope |= {"rope_type": "llama3", **config.rope_stretch}
        return super().to_config(config) | {
            "head_dim": config.head_width,
            "num_key_value_heads": config.key_heads or config.heads,
            "attention_bias": config.out_bias,
            "mlp_bias": config.feed_forward_bias,
            "sliding_window": None,
            "rope_parameters": rope,
        }

    def implied_keys(self, config: Architecture) -> HFConfig:
        return super().implied_keys(config) | {"layer_types": ["full_attention"] * config.layers}

    def to_switches(self, hf_config: HFConfig) -> HFConfig:
        switches = super().to_switches(hf_config)
        rope = read_rope(hf_config)
        if rope["rope_type"] not in ("default", "llama3"):
            key = "rope_scaling" if hf_config.get("rope_scaling") else "rope_parameters"
            raise ValueError(f"rope_type={rope['rope_type']} in {key} is not supported")
        if rope["rope_type"] == "llama3":
            if rope.get("partial_rotary_factor", 1) != 1 and self.design != "stablelm":
                raise ValueError("partial_rotary_factor is not supported with rope_type=llama3")
            switches["rope_stretch"] = {key: rope[key] for key in _STRETCH}
        window = hf_config.get("sliding_window", _MISTRAL_WINDOW)
        if self.design == "mistral" and window and window < switches["length"]:
            raise ValueError(f"sliding_window={window} within a longer context is not supported")
        if self.design in ("llama", "qwen3") and hf_config.get("attention_bias"):
            switches |= {"qkv_bias": True, "out_bias": True}
        return switches | {
            "head_width": hf_config.get("head_dim") or switches["head_width"],
            "key_heads": hf_config.get("num_key_value_heads"),
            "feed_forward_bias": bool(hf_config.get("mlp_bias")),
            "rope_base": rope["rope_theta"],
        }


class GptMax(Llama):
    """Qwen3 with a table of token pairs and a pointer, in a modelling file of our own."""

    keys: ClassVar = Llama.keys | {"pair_rows": "pair_rows", "pointer_width": "pointer_width"}
    modelling_file = "modeling_gpt_max"

    def weight_names(self, config: Architecture) -> dict[str, str]:
        return super().weight_names(config) | {
            "embedding.pairs": "~embed_pairs",
            "pointer.query": "pointer_query",
            "pointer.keys": "pointer_keys",
        }


class StableLm(Llama):
    """StableLM, which holds MiniGPT once its narrow table is multiplied out."""

    keys: ClassVar = SIZES | {
        "norm_eps": "layer_norm_eps",
        "activation": "hidden_act",
        "qkv_bias": "use_qkv_bias",
    }
    required: ClassVar = {"qk_layernorm": False, "use_parallel_residual": False}
    defaults: ClassVar = {"use_qkv_bias": False}

    def to_config(self, config: Architecture) -> HFConfig:
        hf_config = super().to_config(config)
        share = config.rope_share
        if int(config.head_width * share) != rotary_channels(config):
            # Half a channel more, since their class rounds the count down.
            share = min(1.0, (rotary_channels(config) + 0.5) / config.head_width)
        hf_config["rope_parameters"]["partial_rotary_factor"] = share
        return hf_config

    def to_switches(self, hf_config: HFConfig) -> HFConfig:
        share = read_rope(hf_config).get("partial_rotary_factor", _STABLELM_ROPE_SHARE)
        return super().to_switches(hf_config) | {"rope_share": share, "norm_bias": True}

    def export_weights(self, state: Weights, config: Architecture) -> tuple[Weights, Architecture]:
        """Give each norm a bias of zeros, and multiply a narrow table out to the full width."""
        norm_weights = [name for name in state if name.endswith("norm.weight")]
        for name in norm_weights:
            state.setdefault(name.replace(".weight", ".bias"), torch.zeros_like(state[name]))
        if config.embedding_width:
            table = state["embedding.tokens.weight"]
            state["embedding.tokens.weight"] = table @ state.pop("embedding.widen.weight").T
            if config.head.predicts_tokens:
                state["head.weight"] = table @ state.pop("transform.dense.weight")
            config = replace(config, embedding_width=None, tied=False)
        return state, replace(config, norm_bias=True)
