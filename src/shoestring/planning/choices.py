"""The records that planning's rules return: one for each group of settings chosen together."""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from shoestring.settings.architecture import Init
from shoestring.settings.keys import Flat
from shoestring.utils.units import rounded


@dataclass(frozen=True)
class Choices:
    """Values for settings of one section, under their own names. None leaves a setting open."""

    section: ClassVar[str]

    def as_flat(self) -> Flat:
        """Return the values by their dotted keys, as a `Request` takes them."""
        values = vars(self).items()
        return {f"{self.section}.{name}": value for name, value in values if value is not None}


@dataclass(frozen=True)
class ModelChoices(Choices):
    """The sizes of a model, and the kind of its first weights."""

    section = "model"

    width: int
    layers: int
    heads: int
    feed_forward: int
    embedding_width: int | None
    pair_rows: int
    init: Init


@dataclass(frozen=True)
class DataChoices(Choices):
    """The size of the vocabulary, and the tokens in a row."""

    section = "data"

    vocab_size: int
    length: int


@dataclass(frozen=True)
class BatchChoices(Choices):
    """The rows of an update and of a pass, and how both rows and batch start out."""

    section = "batch"

    size: int
    micro: int
    short_length: int
    ramp_step: int


@dataclass(frozen=True)
class SoftmaxChoices(Choices):
    """How long the softmax is sampled, and with how many targets and negatives."""

    section = "softmax"

    sampled_until: float
    group: int | None
    negatives: int


@dataclass(frozen=True)
class ScheduleChoices(Choices):
    """The phases of a schedule. The counts are only for one that counts updates."""

    section = "schedule"

    warmup: float
    cooldown: float | None = None
    steps: int | None = None
    warmup_steps: int | None = None
    decay_steps: int | None = None
    decay_every: int | None = None


class RoleRates(NamedTuple):
    """The learning rates of the weights that are not block matrices."""

    embedding: float
    head: float
    vector: float


@dataclass(frozen=True)
class RateChoices(Choices):
    """The rate of the block matrices, and the other roles' rates as multiples of it."""

    section = "optimizer"

    lr: float
    embedding_scale: float = 1.0
    head_scale: float = 1.0
    vector_scale: float = 1.0

    @classmethod
    def from_roles(cls, lr: float, roles: RoleRates, unit: float) -> "RateChoices":
        """Round `lr`, and give each role its rate over `unit`: the matrices' rate in like terms."""
        return cls(
            lr=rounded(lr),
            embedding_scale=rounded(roles.embedding / unit),
            head_scale=rounded(roles.head / unit),
            vector_scale=rounded(roles.vector / unit),
        )


@dataclass(frozen=True)
class DecayChoices(Choices):
    """The weight decay of the block matrices, of the head and of the embedding."""

    section = "optimizer"

    weight_decay: float | None = None
    head_decay: float | None = None
    embedding_decay: float | None = None
