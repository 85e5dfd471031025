"""The designs, such as llama or bert. Each is a named set of switches on the same layers."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from shoestring.settings.architecture import FAMILIES, Family

_LAYER_NORM = {"norm": "layer", "norm_bias": True, "norm_eps": 1e-5}
_CLASSIC = {
    **_LAYER_NORM,
    "qkv_bias": True,
    "out_bias": True,
    "feed_forward_bias": True,
    "drops_attention": True,
    "tied": True,
    "positions": "learned",
    "gated": False,
}
_ENCODER = {"family": "encoder", "embedding_norm": "learned", "activation": "gelu"}
_BERT = {
    **_CLASSIC,
    **_ENCODER,
    "post_norm": True,
    "head_transform": True,
    "transform_bias": True,
    "head_bias": True,
    "norm_eps": 1e-12,
    "segments": 2,
    "pooling": "first",
}
_ROBERTA = _BERT | {"norm_eps": 1e-5, "segments": 1, "first_position": 2}


@dataclass(frozen=True)
class Design:
    """Switches for `Architecture.from_flat`, and the choices that its export class allows."""

    switches: Mapping[str, Any]
    feed_forward: tuple[int, int] = (2, 3)  # times the width: below 512, and from there on
    free_head_width: bool = False  # heads × head width need not equal the width
    table_limit: int | None = None  # the widest that a factorized embedding is made
    bigrams: bool = False
    sliding_window: bool = False
    sentence_order: bool = False
    transform_classifier: bool = False  # its classifier follows the head's transform, not a pooler
    tags_tokens: bool = True  # a ForTokenClassification class holds all its layers

    @property
    def family(self) -> Family:
        return self.switches.get("family", "decoder")

    def has(self, switch: str) -> bool:
        """Tell whether the design turns a switch on, such as "qk_norm"."""
        return bool(self.switches.get(switch))


_UNGATED = (4, 4)
_BARE_ENCODER = _LAYER_NORM | _ENCODER
# Named after the model type of their export.
DESIGNS = {
    "qwen3": Design({"qk_norm": True}, free_head_width=True),
    "gpt-max": Design(
        {"qk_norm": True, "pointer_width": 32},
        free_head_width=True,
        bigrams=True,
        tags_tokens=False,
    ),
    "qwen2": Design({"qkv_bias": True}),
    "llama": Design({}, free_head_width=True),
    "mistral": Design({}, free_head_width=True),
    "gpt2": Design(_CLASSIC | {"activation": "gelu_new"}, feed_forward=_UNGATED),
    "stablelm": Design(
        _LAYER_NORM | {"norm_bias": False, "rope_share": 0.5, "tied": True},
        feed_forward=(3, 3),
        table_limit=2**31,  # it is factorized at any width
    ),
    "bert": Design(_BERT, feed_forward=_UNGATED, sentence_order=True),
    "roberta": Design(_ROBERTA, feed_forward=_UNGATED),
    "xlm-roberta": Design(_ROBERTA, feed_forward=_UNGATED),
    "albert": Design(
        _BERT | {"activation": "gelu_new", "shared_blocks": True},
        feed_forward=_UNGATED,
        table_limit=128,
        sentence_order=True,
    ),
    "modernbert": Design(
        _BARE_ENCODER
        | {"norm_bias": False, "first_norm": False, "head_transform": True, "pooling": "mean"},
        transform_classifier=True,
        sliding_window=True,
    ),
    "crammed-bert": Design(
        _BARE_ENCODER
        | {"norm_eps": 1e-12, "positions": "sinusoid", "tied": True, "pooling": "first"},
        feed_forward=(2, 2),
        tags_tokens=False,
    ),
    "t5": Design(
        {"family": "seq2seq", "positions": "relative", "activation": "gelu_new"},
        free_head_width=True,
        tags_tokens=False,
    ),
}
# Of models in the classes of transformers. Plans are timed on our layers, at the same sizes.
STOCK_DESIGNS = {family: f"stock-{family}" for family in FAMILIES}
DESIGNS |= {
    name: Design({"family": family, "gated": False}, free_head_width=True)
    for family, name in STOCK_DESIGNS.items()
}
