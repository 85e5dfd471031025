"""GPT-2."""

from typing import ClassVar

from shoestring.hub.formats.base import SIZES, Format, HFConfig, Weights, within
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
        *("n_ctx", "reorder_and_upcast_attn", "summary_type", "summary_use_proj"),
        *("summary_activation", "summary_proj_to_labels"),
    )

    def names(self, config: Architecture) -> dict[str, str]:
        return within("stack.blocks.#", "~h.#", _BLOCK) | {
            "embedding.tokens": "~wte",
            "embedding.positions": "~wpe",
            "stack.final_norm": "~ln_f",
            "head": "lm_head",
            "classifier": "classifier" if config.head.tags_tokens else "score",
        }

    def class_name(self, config: Architecture) -> str:
        return super().class_name(config) if config.head.labels else "GPT2LMHeadModel"

    def to_config(self, config: Architecture) -> HFConfig:
        return super().to_config(config) | {"max_position_embeddings": config.length}

    def implied(self, config: Architecture) -> HFConfig:
        aliases = ("length", "width", "layers", "heads")
        return super().implied(config) | {SIZES[ours]: getattr(config, ours) for ours in aliases}

    def to_switches(self, hf_config: HFConfig) -> HFConfig:
        hidden = hf_config["n_inner"] or 4 * hf_config["n_embd"]
        return super().to_switches(hf_config) | {"feed_forward": hidden}

    def exported(self, state: Weights, config: Architecture) -> tuple[Weights, Architecture]:
        return self.imported(state, config), config

    def imported(self, state: Weights, config: Architecture) -> Weights:
        """It stores its matrices as inputs × outputs."""
        return {name: w.T if ".blocks." in name and w.ndim == 2 else w for name, w in state.items()}
