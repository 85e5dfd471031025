"""What a model inherits from where it came from: a published model, or a user's own module."""

from dataclasses import dataclass
from typing import Any, NotRequired, TypedDict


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
    """A model that runs in the classes of transformers. Its sizes then only count FLOPs."""

    reason: str  # why not in our layers
    config: dict[str, Any]  # config.json, before any new head or dropout
    parameters: int
    idle_weights: int  # of the experts that a token does not visit
    has_own_code: bool
    is_narrow: NotRequired[bool]  # its blocks are frozen, and keep their published 16 bits


class Lora(TypedDict):
    """The low-rank adapters that are trained in place of a published model's own weights."""

    rank: int
    alpha: float
    dropout: float
    targets: list[str]
    tokens: NotRequired[list[int]]  # whose rows of the table and the head learn too


@dataclass(frozen=True)
class Origin:
    """Whose code runs a model, and how it is prompted. The defaults are a new model of our own."""

    start_id: int | None = None  # that a published model's decoder expects before any text
    conventions: Conventions | None = None
    stock: Stock | None = None
    lora: Lora | None = None
    module: str | None = None  # the import path of a user's own decoder
    module_parameters: int = 0
    counted_flops: list[float] | None = None  # the factors of `flops.length_terms`

    @property
    def holds_logits(self) -> bool:
        """Tell whether the model makes all logits at once. Our own loss makes them in chunks."""
        return bool(self.stock or self.module)

    @property
    def needs_base(self) -> bool:
        """Tell whether its checkpoints are of no use without the model that it started from."""
        return bool(self.lora or (self.stock and self.stock["has_own_code"]))

    @property
    def is_narrow(self) -> bool:
        """Tell whether the frozen matrices of its blocks are kept in 16 bits."""
        return bool(self.stock and self.stock.get("is_narrow"))

    @property
    def is_published(self) -> bool:
        """Tell whether the model, or the one that it was trained from, was made by others."""
        return "tokenizer" in (self.conventions or {})

    @property
    def characters(self) -> str | None:
        """Return all characters that its training text held, or None if they are not known."""
        return (self.conventions or {}).get("characters")

    @property
    def chat_template(self) -> str | None:
        return (self.conventions or {}).get("chat_template")

    @property
    def generation(self) -> dict[str, Any]:
        """Return the model's own decoding settings, as in generation_config.json."""
        return (self.conventions or {}).get("generation", {})
