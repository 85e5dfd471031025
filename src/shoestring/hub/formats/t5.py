"""T5, both the first version and v1.1."""

from typing import ClassVar

from shoestring.hub.formats.base import SIZES, Format, HFConfig, Weights, within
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

    def names(self, config: Architecture) -> dict[str, str]:
        prefix = "~" if config.head.labels else ""
        up = "wi_{0,1}" if config.gated else "wi"
        names = {
            "embedding.tokens": f"{prefix}shared",
            "head": "lm_head",
            "pooler": "classification_head.dense",
            "classifier": "classification_head.out_proj",
        }
        for ours, theirs, last in (("stack", "encoder", 1), ("decoder", "decoder", 2)):
            block = {
                "attention_norm": "0.layer_norm",
                "attention.qkv": "0.SelfAttention.{q,k,v}",
                "attention.out": "0.SelfAttention.o",
                "cross_norm": "1.layer_norm",
                "cross.query": "1.EncDecAttention.q",
                "cross.key_value": "1.EncDecAttention.{k,v}",
                "cross.out": "1.EncDecAttention.o",
                "feed_forward_norm": f"{last}.layer_norm",
                "feed_forward.up": f"{last}.DenseReluDense.{up}",
                "feed_forward.out": f"{last}.DenseReluDense.wo",
            }
            stack = within("blocks.#", "block.#.layer", block) | {
                "relative": "block.0.layer.0.SelfAttention.relative_attention_bias",
                "final_norm": "final_layer_norm",
            }
            names |= within(ours, prefix + theirs, stack)
        return names

    def to_config(self, config: Architecture) -> HFConfig:
        is_usual = config.gated and config.activation == "gelu_new"  # which they call plain "gelu"
        activation = "gelu" if is_usual else config.activation
        return super().to_config(config) | {
            "max_position_embeddings": config.length,
            "feed_forward_proj": f"gated-{activation}" if config.gated else activation,
            "dense_act_fn": config.activation,
            "scale_decoder_outputs": config.scaled_head,
            "is_encoder_decoder": True,
        }

    def implied(self, config: Architecture) -> HFConfig:
        aliases = {SIZES[ours]: getattr(config, ours) for ours in ("width", "layers", "heads")}
        return (
            super().implied(config) | aliases | {"head_dim": config.head_width, "is_decoder": False}
        )

    def to_switches(self, hf_config: HFConfig) -> HFConfig:
        kind = hf_config["feed_forward_proj"]
        activation = "gelu_new" if kind == "gated-gelu" else kind.removeprefix("gated-")
        return super().to_switches(hf_config) | {
            "decoder_layers": hf_config["num_decoder_layers"] or hf_config["num_layers"],
            "gated": hf_config.get("is_gated_act", kind.startswith("gated-")),
            "activation": hf_config.get("dense_act_fn", activation),
            "scaled_head": hf_config.get(
                "scale_decoder_outputs", hf_config.get("tie_word_embeddings", True)
            ),
        }

    def exported(self, state: Weights, config: Architecture) -> tuple[Weights, Architecture]:
        return _with_queries_scaled(state, config, config.head_width**-0.5), config

    def imported(self, state: Weights, config: Architecture) -> Weights:
        return _with_queries_scaled(state, config, config.head_width**0.5)


def _with_queries_scaled(state: Weights, config: Architecture, factor: float) -> Weights:
    """We divide attention scores by √(head width). T5 keeps that factor in its queries."""
    for name in state:
        if name.endswith(("qkv.weight", "query.weight")):
            state[name] = state[name].clone()
            state[name][: config.attention_sizes[0]] *= factor
    return state
