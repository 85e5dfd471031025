"""GPT-2."""

from typing import ClassVar

from shoestring.hub.formats.base import SIZES, Format, HFConfig, Weights, nest_names
from shoestring.settings.architecture import Architecture

_BLOCK = {
    "attention_norm": "ln_1",
    "attention.qkv": "attn.c_attn",
    "attention.out": "attn.c_proj",
    "feed_forward_norm": "ln_2",
    "feed_forward.up": "mlp.c_fc",
    "feed_forward.out": "mlp.c_proj",
}


class Gpt2(Format):
    prefix = "transformer."
    keys: ClassVar = {
        "vocab_size": "vocab_size",
        "length": "n_positions",
        "width": "n_embd",
        "layers": "n_layer",
        "heads": "n_head",
        "feed_forward": "n_inner",
        "norm_eps": "layer_norm_epsilon",
        "activation": "activation_function",
    }
    required: ClassVar = {"scale_attn_weights": True, "scale_attn_by_inverse_layer_idx": False}
    defaults: ClassVar = {"n_inner": None, "activation_function": "gelu_new"}
    dropouts = ("embd_pdrop", "resid_pdrop", "attn_pdrop")
    harmless = (
        "n_ctx",
        "reorder_and_upcast_attn",
        "summary_type",
        "summary_use_proj",
        "summary_activation",
        "summary_proj_to_labels",
    )

    def weight_names(self, config: Architecture) -> dict[str, str]:
        return nest_names("stack.blocks.#", "~h.#", _BLOCK) | {
            "embedding.tokens": "~wte",
            "embedding.positions": "~wpe",
            "stack.final_norm": "~ln_f",
            "head": "lm_head",
            "classifier": "classifier" if config.head.tags_tokens else "score",
        }

    def class_name(self, config: Architecture) -> str:
        if config.head.labels:
            return super().class_name(config)
        return "GPT2LMHeadModel"

    def to_config(self, config: Architecture) -> HFConfig:
        return super().to_config(config) | {"max_position_embeddings": config.length}

    def implied_keys(self, config: Architecture) -> HFConfig:
        sizes = ("length", "width", "layers", "heads")
        aliases = {SIZES[ours]: getattr(config, ours) for ours in sizes}
        return super().implied_keys(config) | aliases

    def to_switches(self, hf_config: HFConfig) -> HFConfig:
        hidden = hf_config["n_inner"] or 4 * hf_config["n_embd"]
        return super().to_switches(hf_config) | {"feed_forward": hidden}

    def export_weights(self, state: Weights, config: Architecture) -> tuple[Weights, Architecture]:
        return _transpose_block_matrices(state), config

    def import_weights(self, state: Weights, config: Architecture) -> tuple[Weights, Architecture]:
        return _transpose_block_matrices(state), config


def _transpose_block_matrices(state: Weights) -> Weights:
    """Transpose the matrices in the blocks, which GPT-2 stores as inputs × outputs."""
    transposed = dict(state)
    for name, weight in state.items():
        if ".blocks." in name and weight.ndim == 2:
            transposed[name] = weight.T
    return transposed
