"""Every network is one set of switches on the same layers. A design is a named set of them."""

from dataclasses import dataclass
from typing import Any, Literal

Family = Literal["decoder", "encoder", "seq2seq"]
Init = Literal["speedrun", "fan_in", "t5", "normal", "gpt2", "minigpt"]


@dataclass(frozen=True)
class Architecture:
    """The defaults describe Llama."""

    vocab_size: int
    length: int
    width: int
    layers: int
    heads: int
    head_width: int
    feed_forward: int
    design: str = "llama"
    family: Family = "decoder"
    dropout: float = 0.0
    decoder_layers: int = 0  # of an encoder-decoder
    start_id: int | None = None  # that a published decoder expects before any text

    embedding_width: int | None = None  # if there is a map from it to the width
    embedding_norm: Literal["learned", "folded"] | None = None  # an export folds it into the table
    spelling: bool = False  # an export folds it into the table and the head
    pair_rows: int = 0
    segments: int = 0
    positions: Literal["rotary", "learned", "sinusoid", "relative"] = "rotary"
    first_position: int = 0
    rope_base: float = 10_000.0
    rope_share: float = 1.0
    rope_stretch: dict[str, float] | None = None  # Llama 3's

    norm: Literal["rms", "layer"] = "rms"
    norm_bias: bool = False
    norm_eps: float = 1e-6
    post_norm: bool = False
    first_norm: bool = True  # before the first block's attention
    shared_blocks: bool = False
    key_heads: int | None = None  # if queries share keys and values
    qk_norm: bool = False
    qkv_bias: bool = False
    out_bias: bool = False
    drops_attention: bool = False
    activation: str = "silu"
    gated: bool = True
    feed_forward_bias: bool = False

    token_head: bool = True
    tied: bool = False
    head_transform: bool = False
    transform_bias: bool = False
    head_bias: bool = False
    scaled_head: bool = False  # by width^-½, as in the first T5
    pointer_width: int = 0
    pooling: Literal["first", "mean", "last"] = "last"
    pooler: bool = False
    order_head: bool = False
    labels: tuple[str, ...] = ()  # of a classifier; a single one stands for regression
    task: dict[str, Any] | None = None  # what a fine-tuned model reads, for `predict`

    @property
    def table_width(self) -> int:
        return self.embedding_width or self.width

    @property
    def attention_sizes(self) -> tuple[int, int, int]:
        """The channels of queries, keys and values."""
        keys = (self.key_heads or self.heads) * self.head_width
        return self.heads * self.head_width, keys, keys


_LAYER_NORM = {"norm": "layer", "norm_bias": True, "norm_eps": 1e-5}
_CLASSIC = {
    **_LAYER_NORM,
    **dict.fromkeys(["qkv_bias", "out_bias", "feed_forward_bias", "drops_attention", "tied"], True),
    "positions": "learned",
    "gated": False,
}
_ENCODER = {"family": "encoder", "embedding_norm": "learned", "activation": "gelu"}
_BERT = {
    **_CLASSIC,
    **_ENCODER,
    **dict.fromkeys(["post_norm", "head_transform", "transform_bias", "head_bias"], True),
    "norm_eps": 1e-12,
    "segments": 2,
    "pooling": "first",
}
_ROBERTA = _BERT | {"norm_eps": 1e-5, "segments": 1, "first_position": 2}

# Named after the model type of their export.
DESIGNS: dict[str, dict[str, Any]] = {
    "qwen3": {"qk_norm": True},
    "gpt-max": {"qk_norm": True, "pointer_width": 32},
    "qwen2": {"qkv_bias": True},
    "llama": {},
    "mistral": {},
    "gpt2": _CLASSIC | {"activation": "gelu_new"},
    "stablelm": _LAYER_NORM | {"norm_bias": False, "rope_share": 0.5, "tied": True},
    "bert": _BERT,
    "roberta": _ROBERTA,
    "xlm-roberta": _ROBERTA,
    "albert": _BERT | {"activation": "gelu_new", "shared_blocks": True},
    "modernbert": {
        **_LAYER_NORM,
        **_ENCODER,
        "norm_bias": False,
        "first_norm": False,
        "head_transform": True,
        "pooling": "mean",
    },
    "crammed-bert": {
        **_LAYER_NORM,
        **_ENCODER,
        "norm_eps": 1e-12,
        "positions": "sinusoid",
        "tied": True,
        "pooling": "first",
    },
    "t5": {"family": "seq2seq", "positions": "relative", "activation": "gelu_new"},
}
NARROW_TABLES = ("stablelm", "albert")
