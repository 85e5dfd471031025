"""Every network is one set of switches on the same layers. A design is a named set of them."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple, NotRequired, TypedDict

Family = Literal["decoder", "encoder", "seq2seq"]
Init = Literal["speedrun", "fan_in", "t5", "normal", "gpt2", "minigpt"]


class FamilySpec(NamedTuple):
    """What follows from a model's being a decoder, an encoder or an encoder-decoder."""

    causal: bool  # its first or only stack sees no later token
    generates: bool
    has_decoder: bool  # as a second stack
    objective: str  # the default
    recipe: str  # that continues a published model
    prompt: str  # an example
    temperature: float  # the default
    shortest_row: int  # that holds its special tokens and some text
    drop_gamma: float = 20


_GAP = "It was a [MASK] day."
FAMILIES: dict[Family, FamilySpec] = {
    "decoder": FamilySpec(True, True, False, "causal_lm", "gpt", "Once upon a time", 0.8, 2),
    "encoder": FamilySpec(False, False, False, "masked_lm", "encoder", _GAP, 0, 3, drop_gamma=100),
    "seq2seq": FamilySpec(False, True, True, "span_corruption", "seq2seq", _GAP, 0, 3),
}


class TaskCard(TypedDict, total=False):
    """What a fine-tuned model reads, for `predict`: its task, its length and its columns."""

    name: str
    length: int
    max_answer: int
    text: str
    pair: str | None
    label: str | None


class Conventions(TypedDict, total=False):
    """How a model is prompted and decoded. They pass on to the models trained from it."""

    chat_template: str
    generation: dict[str, Any]  # generation_config.json
    tokenizer: dict[str, Any]  # of a published model: its special tokens, and how it pads
    token_ids: dict[str, Any]  # as its config.json names them
    framing: list[list[str]]  # of a text and of a pair: see `special_tokens.template`
    second_segment: int  # the place in a pair's framing from which the segment id is 1
    characters: str | None  # all that its training text held, if that is known


class Stock(TypedDict):
    """Of a model that runs in the classes of transformers. Its other sizes only count FLOPs."""

    reason: str  # why not in our layers
    config: dict[str, Any]  # config.json, before any new head or dropout
    parameters: int
    idle_weights: int  # of the experts that a token does not visit
    has_own_code: bool


class Lora(TypedDict):
    rank: int
    alpha: float
    dropout: float
    targets: list[str]
    tokens: NotRequired[list[int]]  # whose rows of the table and the head learn too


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
    hashed_dropout: bool = False  # by a kernel, whose masks are not those that torch would draw
    decoder_layers: int = 0  # of an encoder-decoder
    start_id: int | None = None  # that a published model's decoder expects before any text

    embedding_width: int | None = None  # if there is a map from it to the width
    embedding_norm: Literal["learned", "folded"] | None = None  # an export folds it into the table
    spelling: bool = False  # an export folds it into the table and the head
    induction: bool = False  # its head shares the embedding, which an export folds in too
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
    window: int | None = None  # the farthest that a token attends, in an encoder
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
    task: TaskCard | None = None

    conventions: Conventions | None = None
    stock: Stock | None = None
    lora: Lora | None = None
    module: str | None = None  # the import path of a user's own decoder
    module_parameters: int = 0
    counted_flops: list[float] | None = None  # the factors of `flops.length_terms`

    @property
    def holds_logits(self) -> bool:
        """All at once, where our own loss works through them in chunks."""
        return bool(self.stock or self.module)

    @property
    def is_published(self) -> bool:
        """Whether it, or the model that it was trained from, was made by others."""
        return "tokenizer" in (self.conventions or {})

    @property
    def characters(self) -> str | None:
        return (self.conventions or {}).get("characters")

    def with_characters(self, characters: str | None) -> "Architecture":
        if characters == self.characters:
            return self
        conventions = (self.conventions or {}) | Conventions(characters=characters)
        return replace(self, conventions=conventions)

    @property
    def chat_template(self) -> str | None:
        return (self.conventions or {}).get("chat_template")

    @property
    def generation(self) -> dict[str, Any]:
        return (self.conventions or {}).get("generation", {})

    @property
    def needs_base(self) -> bool:
        """Whether its checkpoints are of no use without the model that it started from."""
        return bool(self.lora or (self.stock and self.stock["has_own_code"]))

    @property
    def family_spec(self) -> FamilySpec:
        return FAMILIES[self.family]

    @property
    def causal(self) -> bool:
        return self.family_spec.causal

    @property
    def tags_tokens(self) -> bool:
        """Whether its classifier reads each token, not the whole row."""
        return (self.task or {}).get("name") == "tag"

    @property
    def is_multilabel(self) -> bool:
        return (self.task or {}).get("name") == "multilabel"

    @property
    def is_embedder(self) -> bool:
        """An encoder with no head at all."""
        return not (self.token_head or self.labels or self.family_spec.generates)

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


@dataclass(frozen=True)
class Design:
    """A set of switches, and which further choices its stock class allows."""

    switches: Mapping[str, Any]
    feed_forward: tuple[int, int] = (2, 3)  # times the width: below 512, and from there on
    free_head_width: bool = False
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
    "gpt2": Design(_CLASSIC | {"activation": "gelu_new"}, _UNGATED),
    "stablelm": Design(
        _LAYER_NORM | {"norm_bias": False, "rope_share": 0.5, "tied": True},
        (3, 3),
        table_limit=2**31,
    ),
    "bert": Design(_BERT, _UNGATED, sentence_order=True),
    "roberta": Design(_ROBERTA, _UNGATED),
    "xlm-roberta": Design(_ROBERTA, _UNGATED),
    "albert": Design(
        _BERT | {"activation": "gelu_new", "shared_blocks": True},
        _UNGATED,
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
        (2, 2),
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
