"""BERT, RoBERTa and ALBERT."""

from typing import ClassVar

from shoestring.hub.formats.base import SIZES, Format, HFConfig, Weights, nest_names
from shoestring.hub.pooling import add_pooling_layers, remove_pooling_layers
from shoestring.settings.architecture import Architecture

_EMBEDDING = {
    "tokens": "word_embeddings",
    "positions": "position_embeddings",
    "segments": "token_type_embeddings",
    "norm": "LayerNorm",
}
_BLOCK = {
    "attention.qkv": "attention.self.{query,key,value}",
    "attention.out": "attention.output.dense",
    "attention_norm": "attention.output.LayerNorm",
    "feed_forward.up": "intermediate.dense",
    "feed_forward.out": "output.dense",
    "feed_forward_norm": "output.LayerNorm",
}
_SHARED_BLOCK = {
    "attention.qkv": "attention.{query,key,value}",
    "attention.out": "attention.dense",
    "attention_norm": "attention.LayerNorm",
    "feed_forward.up": "ffn",
    "feed_forward.out": "ffn_output",
    "feed_forward_norm": "full_layer_layer_norm",
}


class Bert(Format):
    prefix = "bert."
    keys: ClassVar = SIZES | {
        "segments": "type_vocab_size",
        "norm_eps": "layer_norm_eps",
        "activation": "hidden_act",
    }
    required: ClassVar[HFConfig] = {"position_embedding_type": "absolute", "is_decoder": False}
    defaults: ClassVar = {"layer_norm_eps": 1e-12, "type_vocab_size": 2, "pad_token_id": 1}
    dropouts = ("hidden_dropout_prob", "attention_probs_dropout_prob")
    harmless = (  # left from TensorFlow, or read only to check another size
        "directionality",
        "pooler_fc_size",
        "pooler_num_attention_heads",
        "pooler_num_fc_layers",
        "pooler_size_per_head",
        "pooler_type",
        "embedding_size",
    )

    def weight_names(self, config: Architecture) -> dict[str, str]:
        return {
            **nest_names("embedding", "~embeddings", _EMBEDDING),
            **nest_names("stack.blocks.#", "~encoder.layer.#", _BLOCK),
            "transform.dense": "cls.predictions.transform.dense",
            "transform.norm": "cls.predictions.transform.LayerNorm",
            "head": "cls.predictions.decoder",
            "head_bias": "cls.predictions.bias",
            "pooler": "~pooler.dense",
            "order": "cls.seq_relationship",
            "classifier": "classifier",
        }

    def export_weights(self, state: Weights, config: Architecture) -> tuple[Weights, Architecture]:
        return add_pooling_layers(state, config)

    def import_weights(self, state: Weights, config: Architecture) -> tuple[Weights, Architecture]:
        return remove_pooling_layers(state, config)


class Roberta(Bert):
    """RoBERTa, whose positions start after the padding id."""

    prefix = "roberta."

    def weight_names(self, config: Architecture) -> dict[str, str]:
        return super().weight_names(config) | {
            "transform.dense": "lm_head.dense",
            "transform.norm": "lm_head.layer_norm",
            "head": "lm_head.decoder",
            "head_bias": "lm_head.bias",
            "pooler": "classifier.dense",
            "classifier": "classifier" if config.head.tags_tokens else "classifier.out_proj",
        }

    def to_config(self, config: Architecture) -> HFConfig:
        positions = config.first_position + config.length
        return super().to_config(config) | {"max_position_embeddings": positions}

    def to_switches(self, hf_config: HFConfig) -> HFConfig:
        first = hf_config["pad_token_id"] + 1
        length = hf_config["max_position_embeddings"] - first
        return super().to_switches(hf_config) | {"first_position": first, "length": length}


class Albert(Bert):
    """ALBERT, whose layers all share one block."""

    prefix = "albert."
    keys: ClassVar = Bert.keys | {"embedding_width": "embedding_size"}
    required: ClassVar = Bert.required | {"num_hidden_groups": 1, "inner_group_num": 1}

    def weight_names(self, config: Architecture) -> dict[str, str]:
        block = "~encoder.albert_layer_groups.0.albert_layers.0"
        return super().weight_names(config) | {
            **nest_names("stack.blocks.#", block, _SHARED_BLOCK),
            "embedding.widen": "~encoder.embedding_hidden_mapping_in",
            "transform.dense": "predictions.dense",
            "transform.norm": "predictions.LayerNorm",
            "head": "predictions.decoder",
            "head_bias": "predictions.bias",
            "pooler": "~pooler",
            "order": "sop_classifier.classifier",
        }
