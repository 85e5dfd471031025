"""A model's description. Every network is one set of switches on the same layers."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields, replace
from typing import Any, Literal, NamedTuple

from shoestring.settings.head import Head, read_task_card, write_task_card
from shoestring.settings.origin import Conventions, Origin

Family = Literal["decoder", "encoder", "seq2seq"]
Init = Literal["speedrun", "fan_in", "local", "t5", "normal", "gpt2", "minigpt"]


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
    drop_gamma: float = 20  # the default γ of progressive layer dropping: how soon it sets in


_GAP = "It was a [MASK] day."
FAMILIES: dict[Family, FamilySpec] = {
    "decoder": FamilySpec(
        causal=True,
        generates=True,
        has_decoder=False,
        objective="causal_lm",
        recipe="gpt",
        prompt="Once upon a time",
        temperature=0.8,
        shortest_row=2,
    ),
    "encoder": FamilySpec(
        causal=False,
        generates=False,
        has_decoder=False,
        objective="masked_lm",
        recipe="encoder",
        prompt=_GAP,
        temperature=0,
        shortest_row=3,
        drop_gamma=100,
    ),
    "seq2seq": FamilySpec(
        causal=False,
        generates=True,
        has_decoder=True,
        objective="span_corruption",
        recipe="seq2seq",
        prompt=_GAP,
        temperature=0,
        shortest_row=3,
    ),
}
# The head's fields that go by another name in the flat form.
_FLAT_NAMES = {
    "predicts_tokens": "token_head",
    "has_transform": "head_transform",
    "predicts_order": "order_head",
}


@dataclass(frozen=True)
class Architecture:
    """A network's shape, with its head and its origin. The defaults describe Llama."""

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

    # The embedding and the positions.
    embedding_width: int | None = None  # if there is a map from it to the width
    embedding_norm: Literal["learned", "folded"] | None = None  # an export folds it into the table
    spelling: bool = False  # an export folds it into the table and the head
    induction: bool = False  # its head shares the embedding, which an export folds in too
    pair_rows: int = 0  # of a table for each token together with the one before it
    segments: int = 0
    positions: Literal["rotary", "learned", "sinusoid", "relative"] = "rotary"
    first_position: int = 0
    rope_base: float = 10_000.0
    rope_share: float = 1.0  # of a head's channels, which turn with the position
    rope_stretch: dict[str, float] | None = None  # Llama 3's

    # The blocks.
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
    drops_attention: bool = False  # dropout acts on the attention weights too
    activation: str = "silu"
    gated: bool = True
    feed_forward_bias: bool = False

    # The layer that turns vectors into logits over the vocabulary, if the head has one.
    tied: bool = False
    head_bias: bool = False
    scaled_head: bool = False  # by width^-½, as in the first T5
    pointer_width: int = 0  # of the layer that copies earlier tokens, if there is one

    head: Head = field(default_factory=Head)
    origin: Origin = field(default_factory=Origin)

    @classmethod
    def from_flat(cls, flat: Mapping[str, Any]) -> "Architecture":
        """Build one from a single mapping of all fields, as it is stored or a design gives it."""
        own_names = {flat_name: name for name, flat_name in _FLAT_NAMES.items()}
        values = {own_names.get(key, key): value for key, value in flat.items()}
        values["labels"] = tuple(values.get("labels", ()))
        values["task"], values["label_kind"] = read_task_card(values.get("task"))
        head = Head(**_pop_fields(values, Head))
        origin = Origin(**_pop_fields(values, Origin))
        return cls(**values, head=head, origin=origin)

    def to_flat(self) -> dict[str, Any]:
        """Return all fields in a single mapping, as run folders and exports store them."""
        network = asdict(self)
        head = network.pop("head")
        origin = network.pop("origin")
        del head["label_kind"]
        head["task"] = write_task_card(self.head)
        return network | {_FLAT_NAMES.get(key, key): value for key, value in head.items()} | origin

    def replace_head(self, **changes: Any) -> "Architecture":
        """Return a copy in which these fields of the head are changed."""
        return replace(self, head=replace(self.head, **changes))

    def replace_origin(self, **changes: Any) -> "Architecture":
        """Return a copy in which these fields of the origin are changed."""
        return replace(self, origin=replace(self.origin, **changes))

    def with_characters(self, characters: str | None) -> "Architecture":
        """Return a copy that records the characters of its training text. None means unknown."""
        if characters == self.origin.characters:
            return self
        conventions = (self.origin.conventions or {}) | Conventions(characters=characters)
        return self.replace_origin(conventions=conventions)

    @property
    def family_spec(self) -> FamilySpec:
        return FAMILIES[self.family]

    @property
    def causal(self) -> bool:
        """Tell whether the first or only stack sees no later token."""
        return self.family_spec.causal

    @property
    def is_embedder(self) -> bool:
        """Tell whether the model is an encoder that predicts neither tokens nor labels."""
        return not (self.head.predicts_tokens or self.head.labels or self.family_spec.generates)

    @property
    def table_width(self) -> int:
        """Return the width of the table of token embeddings."""
        return self.embedding_width or self.width

    @property
    def attention_sizes(self) -> tuple[int, int, int]:
        """Return the numbers of channels of the queries, the keys and the values."""
        keys = (self.key_heads or self.heads) * self.head_width
        return self.heads * self.head_width, keys, keys


def _pop_fields(values: dict[str, Any], record: type) -> dict[str, Any]:
    """Remove the fields of a dataclass from a mapping, and return them."""
    return {each.name: values.pop(each.name) for each in fields(record) if each.name in values}
