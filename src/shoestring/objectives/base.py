"""What the pretraining objectives share, and what each says of itself."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from shoestring.budget.flops import head_flops
from shoestring.budget.plans import samples_softmax
from shoestring.data.token_store import Stream
from shoestring.errors import InputError
from shoestring.events import UpdatePlan
from shoestring.models.base import Model
from shoestring.models.embedding import assign_subwords
from shoestring.models.train_module import TrainModule
from shoestring.objectives.loss import Candidates, SampledSoftmax
from shoestring.protocols import Validation
from shoestring.settings.architecture import Architecture, Family
from shoestring.settings.registry import OBJECTIVES, load_spec
from shoestring.settings.schema import Settings
from shoestring.tokenizer.special_tokens import Vocabulary
from shoestring.tokenizer.tokenizer import Tokenizer
from shoestring.utils.plugins import load

NO_TARGET = -1


class Targets(NamedTuple):
    places: np.ndarray  # ids, or places among the candidates; NO_TARGET where there is none
    groups: list[Candidates]  # none for the whole head
    total: int
    flops: float  # of the head

    def candidates(self, rows: slice) -> list[Candidates]:
        """For the targets of these rows, which may begin or end within a group."""
        if not self.groups:
            return []
        first, last = ((self.places[:row] != NO_TARGET).sum() for row in (rows.start, rows.stop))
        bounds = np.cumsum([0, *(group.targets for group in self.groups)]).clip(first, last)
        shares = zip(self.groups, np.diff(bounds).tolist(), strict=True)
        return [group._replace(targets=count) for group, count in shares if count]


class Objective(TrainModule):
    """A subclass has `collate`, `forward` and `validation`."""

    shapes_repeat = True

    def __init__(
        self, model: Model, settings: Settings, vocab: Vocabulary, counts: np.ndarray
    ) -> None:
        super().__init__(model)
        self.settings, self.vocab = settings, vocab
        if model.config.head.predicts_tokens and settings.softmax.sampled_until:
            negatives, self._group = settings.softmax.negatives, settings.softmax.group
            self._softmax = SampledSoftmax(counts, negatives, settings.seed, self.added_targets())
        if model.config.spelling:
            assign_subwords(model, vocab.token_strings)

    def collates_by_row(self, plan: UpdatePlan) -> bool:
        """A sampled softmax draws its candidates for the whole update."""
        return not samples_softmax(self.settings, plan.progress)

    def added_targets(self) -> Sequence[int]:
        """Ids that are targets although the text does not hold them."""
        return ()

    def validation(self, stream: Stream, tokenizer: Tokenizer) -> Validation:
        raise NotImplementedError

    def owners(self, batch: Any) -> Tensor:
        """The row of each target in a training batch."""
        rows, targets = batch.targets.shape
        return torch.arange(rows).repeat_interleave(targets)

    def targets(self, ids: np.ndarray, plan: UpdatePlan) -> Targets:
        """For the `ids` of a whole update."""
        has_target, config = ids != NO_TARGET, self.model.config
        total = int(has_target.sum())
        if not (total and samples_softmax(self.settings, plan.progress)):
            return Targets(ids, [], total, total * head_flops(config, config.vocab_size))
        parts = np.array_split(ids[has_target], math.ceil(total / (self._group or total)))
        drawn = [self._softmax.draw(part, plan.step, n) for n, part in enumerate(parts)]
        groups, places = [group for group, _ in drawn], ids.copy()
        places[has_target] = np.concatenate([some for _, some in drawn])
        flops = sum(group.targets * head_flops(config, len(group.ids)) for group in groups)
        return Targets(places, groups, total, flops)

    def micro_batches(self, rows: int, plan: UpdatePlan) -> list[slice]:
        """Of that many rows, counted after folding."""
        size = plan.micro * (self.settings.data.length // plan.length)
        return [slice(start, start + size) for start in range(0, rows, size)]


class Sizing(NamedTuple):
    """How an objective's needs differ from those of predicting the next token."""

    tokens_per_parameter: float = 1  # a factor
    least_layers: int = 1
    least_width: int = 0
    length: int = 256
    longest: int = 2048
    shortest: int = 64
    target_share: float = 1  # of the tokens, about. The rest may be read again without harm


@dataclass(frozen=True)
class ObjectiveSpec:
    """All that the rest of shoestring knows of an objective. Functions take a row's length."""

    module: Callable[..., Objective]
    family: Family
    sizing: Sizing = field(default_factory=Sizing)
    text_tokens: Callable[[Settings, int], int] = lambda _, length: length  # that a row is made of
    targets_per_row: Callable[[Settings, int], float] = lambda _, length: length
    require_tokens: Callable[[Settings, Vocabulary], object] = lambda *_: None  # special ones
    flops_per_token: Callable[[Settings, Architecture], float] | None = None  # if not the usual
    token_head: bool = True  # whether it trains one
    is_random: bool = False  # each example then comes with a key: see `randomness`
    metric: str = "loss"  # that `compare` judges by
    score_depends_on: tuple[str, ...] = ()  # settings that compared runs have to share


def objective_spec(settings: Settings) -> ObjectiveSpec:
    model = settings.model
    name = settings.objective.name or model.family_spec.objective
    spec = load_spec(OBJECTIVES[name]) if name in OBJECTIVES else _imported(name)
    if spec.family != model.family:
        raise InputError(
            f"Setting objective.name={name} is for the {spec.family} family, and this model is of "
            f"the {model.family} family. Choose another recipe or objective."
        )
    return spec


def _imported(path: str) -> ObjectiveSpec:
    """A subclass has the facts of the nearest built-in objective that it derives from."""
    made, specs = load(path, "objective.name"), [*map(load_spec, OBJECTIVES.values())]
    for kind in getattr(made.func, "__mro__", ()):
        for spec in (spec for spec in specs if spec.module is kind):
            return replace(spec, module=made)
    names = ", ".join(spec.module.__name__ for spec in specs)
    raise InputError(f"Setting objective.name: {path} must be a subclass of one of {names}.")


def with_heads_of(spec: ObjectiveSpec, config: Architecture) -> Architecture:
    """Without those that the objective would leave untrained."""
    headless = config.replace_head(
        predicts_tokens=False, has_transform=False, pooler=False, predicts_order=False
    )
    return config if spec.token_head else headless


def text_tokens(settings: Settings, length: int | None = None) -> int:
    """Those that a row of this length, or of full length, is made from."""
    return objective_spec(settings).text_tokens(settings, length or settings.data.length)


def noise_rate(settings: Settings, length: int) -> float:
    """The share of tokens to corrupt, in a row of this length."""
    objective = settings.objective
    return (length < settings.data.length and objective.short_rate) or objective.rate
