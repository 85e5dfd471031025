"""The base class of the pretraining objectives, and the spec that registers one."""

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
    """These are the targets of one update, with the head rows that they are scored against."""

    places: np.ndarray  # ids, or places among the candidates; NO_TARGET where there is none
    groups: list[Candidates]  # none for the whole head
    total: int
    flops: float  # of the head

    def candidates(self, rows: slice) -> list[Candidates]:
        """Return the groups for these rows, each counting only the targets that lie in them."""
        if not self.groups:
            return []
        first = (self.places[: rows.start] != NO_TARGET).sum()
        last = (self.places[: rows.stop] != NO_TARGET).sum()
        bounds = np.cumsum([0, *(group.targets for group in self.groups)]).clip(first, last)
        shares = zip(self.groups, np.diff(bounds).tolist(), strict=True)
        return [group._replace(targets=count) for group, count in shares if count]


class Objective(TrainModule):
    """An objective is a model with a loss. A subclass has `collate`, `forward` and `validation`."""

    shapes_repeat = True

    def __init__(
        self, model: Model, settings: Settings, vocab: Vocabulary, counts: np.ndarray
    ) -> None:
        super().__init__(model)
        self.settings = settings
        self.vocab = vocab
        softmax = settings.softmax
        if model.config.head.predicts_tokens and softmax.sampled_until:
            self._group_size = softmax.group
            self._softmax = SampledSoftmax(
                counts, softmax.negatives, settings.seed, self.added_targets()
            )
        if model.config.spelling:
            assign_subwords(model, vocab.token_strings)

    def collates_by_row(self, plan: UpdatePlan) -> bool:
        """Tell whether rows collate alone: a sampled softmax draws for the whole update."""
        return not samples_softmax(self.settings, plan.progress)

    def added_targets(self) -> Sequence[int]:
        """Return the ids that are targets although the text does not hold them."""
        return ()

    def validation(self, stream: Stream, tokenizer: Tokenizer) -> Validation:
        """Return the function that yields batches of this held-out text."""
        raise NotImplementedError

    def owners(self, batch: Any) -> Tensor:
        """Return the row of each target in a training batch."""
        rows, targets = batch.targets.shape
        return torch.arange(rows).repeat_interleave(targets)

    def targets(self, ids: np.ndarray, plan: UpdatePlan) -> Targets:
        """Return a whole update's target ids, with candidates drawn if the softmax is sampled."""
        config = self.model.config
        has_target = ids != NO_TARGET
        total = int(has_target.sum())
        if not total or not samples_softmax(self.settings, plan.progress):
            return Targets(ids, [], total, total * head_flops(config, config.vocab_size))
        group_count = math.ceil(total / (self._group_size or total))
        parts = np.array_split(ids[has_target], group_count)
        drawn = [self._softmax.draw(part, plan.step, number) for number, part in enumerate(parts)]
        groups = [group for group, _ in drawn]
        places = ids.copy()
        places[has_target] = np.concatenate([group_places for _, group_places in drawn])
        flops = sum(group.targets * head_flops(config, len(group.ids)) for group in groups)
        return Targets(places, groups, total, flops)

    def micro_batches(self, rows: int, plan: UpdatePlan) -> list[slice]:
        """Return the slice of each micro-batch among that many rows, counted after folding."""
        size = plan.micro * (self.settings.data.length // plan.length)
        return [slice(start, start + size) for start in range(0, rows, size)]


class Sizing(NamedTuple):
    """This says how an objective's needs differ from those of predicting the next token."""

    tokens_per_parameter: float = 1  # a factor
    least_layers: int = 1
    least_width: int = 0
    length: int = 256
    longest: int = 2048
    shortest: int = 64
    target_share: float = 1  # of the tokens, about. The rest may be read again without harm


@dataclass(frozen=True)
class ObjectiveSpec:
    """A spec describes an objective to the rest of shoestring. Functions take a row's length."""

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
    """Return the spec of the run's objective, and refuse one for another family of models."""
    model = settings.model
    name = settings.objective.name or model.family_spec.objective
    spec = _load_objective(name)
    if spec.family != model.family:
        raise InputError(
            f"Setting objective.name={name} is for the {spec.family} family, and this model is of "
            f"the {model.family} family. Choose another recipe or objective."
        )
    return spec


def _load_objective(name: str) -> ObjectiveSpec:
    """Return the spec of a registered objective, or of the class at an import path.

    Such a class takes the spec of the nearest built-in objective that it derives from.
    """
    if name in OBJECTIVES:
        return load_spec(OBJECTIVES[name])
    imported = load(name, "objective.name")
    built_in = [load_spec(entry) for entry in OBJECTIVES.values()]
    for ancestor in getattr(imported.func, "__mro__", ()):
        for spec in built_in:
            if spec.module is ancestor:
                return replace(spec, module=imported)
    names = ", ".join(spec.module.__name__ for spec in built_in)
    raise InputError(f"Setting objective.name: {name} must be a subclass of one of {names}.")


def with_heads_of(spec: ObjectiveSpec, config: Architecture) -> Architecture:
    """Return the architecture without the heads that the objective would leave untrained."""
    if spec.token_head:
        return config
    return config.replace_head(
        predicts_tokens=False, has_transform=False, pooler=False, predicts_order=False
    )


def text_tokens(settings: Settings, length: int | None = None) -> int:
    """Return how many tokens of text go into a row of this length, or of `data.length`."""
    return objective_spec(settings).text_tokens(settings, length or settings.data.length)


def noise_rate(settings: Settings, length: int) -> float:
    """Return the share of tokens to corrupt in a row of this length."""
    objective = settings.objective
    if length < settings.data.length and objective.short_rate:
        return objective.short_rate
    return objective.rate
