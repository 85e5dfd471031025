"""T5, both the first version and v1.1."""

from typing import ClassVar

from shoestring.hub.formats.base import SIZES, Config, Format, Weights, within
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

    def names(self, shape: Architecture) -> dict[str, str]:
        prefix = "~" if shape.labels else ""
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
                "feed_forward.up": f"{last}.DenseReluDense.wi" + "_{0,1}" * shape.gated,
                "feed_forward.out": f"{last}.DenseReluDense.wo",
            }
            stack = within("blocks.#", "block.#.layer", block) | {
                "relative": "block.0.layer.0.SelfAttention.relative_attention_bias",
                "final_norm": "final_layer_norm",
            }
            names |= within(ours, prefix + theirs, stack)
        return names

    def to_config(self, shape: Architecture) -> Config:
        is_usual = shape.gated and shape.activation == "gelu_new"  # which they call plain "gelu"
        activation = "gelu" if is_usual else shape.activation
        return super().to_config(shape) | {
            "max_position_embeddings": shape.length,
            "feed_forward_proj": "gated-" * shape.gated + activation,
            "dense_act_fn": shape.activation,
            "scale_decoder_outputs": shape.scaled_head,
            "is_encoder_decoder": True,
        }

    def implied(self, shape: Architecture) -> Config:
        aliases = {SIZES[ours]: getattr(shape, ours) for ours in ("width", "layers", "heads")}
        return (
            super().implied(shape) | aliases | {"head_dim": shape.head_width, "is_decoder": False}
        )

    def to_switches(self, config: Config) -> Config:
        kind = config["feed_forward_proj"]
        activation = "gelu_new" if kind == "gated-gelu" else kind.removeprefix("gated-")
        return super().to_switches(config) | {
            "decoder_layers": config["num_decoder_layers"] or config["num_layers"],
            "gated": config.get("is_gated_act", kind.startswith("gated-")),
            "activation": config.get("dense_act_fn", activation),
            "scaled_head": config.get(
                "scale_decoder_outputs", config.get("tie_word_embeddings", True)
            ),
        }

    def exported(self, state: Weights, shape: Architecture) -> tuple[Weights, Architecture]:
        return _with_queries_scaled(state, shape, shape.head_width**-0.5), shape

    def imported(self, state: Weights, shape: Architecture) -> Weights:
        return _with_queries_scaled(state, shape, shape.head_width**0.5)


def _with_queries_scaled(state: Weights, shape: Architecture, factor: float) -> Weights:
    """We divide attention scores by √(head width). T5 keeps that factor in its queries."""
    for name in state:
        if name.endswith(("qkv.weight", "query.weight")):
            state[name] = state[name].clone()
            state[name][: shape.attention_sizes[0]] *= factor
    return state
