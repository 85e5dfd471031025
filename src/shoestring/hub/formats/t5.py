"""T5, both the first version and v1.1."""

from typing import ClassVar

from shoestring.hub.formats.base import SIZES, Format, HFConfig, Weights, nest_names
from shoestring.models.positions import BUCKETS, FARTHEST
from shoestring.settings.architecture import Architecture


class T5(Format):
    prefix = "transformer."  # of a classifier alone
    keys: ClassVar = {
        "vocab_size": "vocab_size",
        "length": "n_positions",
        "width": "d_model",
        "layers": "num_layers",
        "decoder_layers": "num_decoder_layers",
        "heads": "num_heads",
        "head_width": "d_kv",
        "feed_forward": "d_ff",
        "norm_eps": "layer_norm_epsilon",
    }
    required: ClassVar = {
        "relative_attention_num_buckets": BUCKETS,
        "relative_attention_max_distance": FARTHEST,
    }
    defaults: ClassVar = {
        "n_positions": 512,
        "num_decoder_layers": None,
        "feed_forward_proj": "relu",
    }
    dropouts = ("dropout_rate",)
    read = ("is_gated_act",)

    def weight_names(self, config: Architecture) -> dict[str, str]:
        prefix = "~" if config.head.labels else ""
        names = {
            "embedding.tokens": f"{prefix}shared",
            "head": "lm_head",
            "pooler": "classification_head.dense",
            "classifier": "classification_head.out_proj",
        }
        # A decoder's block has cross-attention as its layer 1.
        encoder = _name_stack(config, feed_forward_layer=1)
        decoder = _name_stack(config, feed_forward_layer=2)
        names |= nest_names("stack", f"{prefix}encoder", encoder)
        names |= nest_names("decoder", f"{prefix}decoder", decoder)
        return names

    def to_config(self, config: Architecture) -> HFConfig:
        feed_forward = config.activation
        if config.gated and config.activation == "gelu_new":
            feed_forward = "gated-gelu"
        elif config.gated:
            feed_forward = f"gated-{config.activation}"
        return super().to_config(config) | {
            "max_position_embeddings": config.length,
            "feed_forward_proj": feed_forward,
            "dense_act_fn": config.activation,
            "scale_decoder_outputs": config.scaled_head,
            "is_encoder_decoder": True,
        }

    def implied_keys(self, config: Architecture) -> HFConfig:
        aliases = {SIZES[ours]: getattr(config, ours) for ours in ("width", "layers", "heads")}
        aliases["head_dim"] = config.head_width
        return super().implied_keys(config) | aliases | {"is_decoder": False}

    def to_switches(self, hf_config: HFConfig) -> HFConfig:
        feed_forward = hf_config["feed_forward_proj"]
        activation = feed_forward.removeprefix("gated-")
        if feed_forward == "gated-gelu":
            activation = "gelu_new"
        is_tied = hf_config.get("tie_word_embeddings", True)
        return super().to_switches(hf_config) | {
            "decoder_layers": hf_config["num_decoder_layers"] or hf_config["num_layers"],
            "gated": hf_config.get("is_gated_act", feed_forward.startswith("gated-")),
            "activation": hf_config.get("dense_act_fn", activation),
            "scaled_head": hf_config.get("scale_decoder_outputs", is_tied),
        }

    def export_weights(self, state: Weights, config: Architecture) -> tuple[Weights, Architecture]:
        return _scale_queries(state, config, config.head_width**-0.5), config

    def import_weights(self, state: Weights, config: Architecture) -> tuple[Weights, Architecture]:
        return _scale_queries(state, config, config.head_width**0.5), config


def _name_stack(config: Architecture, feed_forward_layer: int) -> dict[str, str]:
    """Map the names of our layers in one stack to those of T5, which numbers a block's layers."""
    up = "wi_{0,1}" if config.gated else "wi"
    block = {
        "attention_norm": "0.layer_norm",
        "attention.qkv": "0.SelfAttention.{q,k,v}",
        "attention.out": "0.SelfAttention.o",
        "cross_norm": "1.layer_norm",
        "cross.query": "1.EncDecAttention.q",
        "cross.key_value": "1.EncDecAttention.{k,v}",
        "cross.out": "1.EncDecAttention.o",
        "feed_forward_norm": f"{feed_forward_layer}.layer_norm",
        "feed_forward.up": f"{feed_forward_layer}.DenseReluDense.{up}",
        "feed_forward.out": f"{feed_forward_layer}.DenseReluDense.wo",
    }
    return nest_names("blocks.#", "block.#.layer", block) | {
        "relative": "block.0.layer.0.SelfAttention.relative_attention_bias",
        "final_norm": "final_layer_norm",
    }


def _scale_queries(state: Weights, config: Architecture, factor: float) -> Weights:
    """Multiply the weights of all queries by a factor.

    We divide attention scores by √(head width), and T5 keeps that factor in its queries.
    """
    query_rows = config.attention_sizes[0]
    for name in state:
        if name.endswith(("qkv.weight", "query.weight")):
            state[name] = state[name].clone()
            state[name][:query_rows] *= factor
    return state
