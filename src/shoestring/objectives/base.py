"""What the pretraining objectives share: the loss of the head at the positions with a target."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from shoestring.budget.flops import head_flops
from shoestring.budget.plans import sample_plans
from shoestring.data.token_store import Stream
from shoestring.events import UpdatePlan
from shoestring.models.embedding import assign_subwords
from shoestring.models.transformer import Transformer
from shoestring.objectives.causal_lm import CausalLM
from shoestring.objectives.loss import Candidates, SampledSoftmax
from shoestring.objectives.masked_lm import MaskedLM
from shoestring.objectives.span_corruption import (
    SpanCorruption,
    fitted_spans,
    held_out_spans,
    noise_rate,
    require_sentinels,
)
from shoestring.protocols import MicroBatches, Validation
from shoestring.settings.architecture import Family
from shoestring.settings.schema import Settings
from shoestring.tokenizer.special_tokens import Vocabulary
from shoestring.tokenizer.tokenizer import Tokenizer

NO_TARGET = -1


class Targets(NamedTuple):
    places: np.ndarray  # ids, or places among the candidates; NO_TARGET where there is none
    groups: list[Candidates]  # none for the whole head
    total: int
    flops: float  # of the head

    def candidates(self, rows: slice) -> list[Candidates]:
        """For the targets of these rows, which may begin or end within a group."""
        first, last = ((self.places[:row] != NO_TARGET).sum() for row in (rows.start, rows.stop))
        bounds = np.cumsum([0, *(group.targets for group in self.groups)]).clip(first, last)
        shares = zip(self.groups, np.diff(bounds).tolist(), strict=True)
        return [group._replace(targets=count) for group, count in shares if count]


class Objective(nn.Module):
    def __init__(
        self, model: Transformer, settings: Settings, vocab: Vocabulary, counts: np.ndarray
    ) -> None:
        super().__init__()
        self.model, self.settings, self.vocab = model, settings, vocab
        always = [vocab.end, *vocab.sentinels] if model.config.family == "seq2seq" else []
        if settings.softmax.sampled_until:
            negatives, self._group = settings.softmax.negatives, settings.softmax.group
            self._softmax = SampledSoftmax(counts, negatives, settings.seed, always)
        if model.config.spelling:
            assign_subwords(model, vocab.token_strings)

    def collate(self, examples: np.ndarray, plan: UpdatePlan) -> MicroBatches:
        raise NotImplementedError

    def validation(self, stream: Stream, tokenizer: Tokenizer) -> Validation:
        raise NotImplementedError

    def owners(self, batch: Any) -> Tensor:
        """The row of each target in a training batch."""
        rows, targets = batch.targets.shape
        return torch.arange(rows).repeat_interleave(targets)

    def targets(self, ids: np.ndarray, plan: UpdatePlan) -> Targets:
        """For the `ids` of a whole update."""
        has_target, softmax, config = ids != NO_TARGET, self.settings.softmax, self.model.config
        total = int(has_target.sum())
        if plan.progress >= softmax.sampled_until or not total:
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


TASKS: dict[Family, type[Objective]] = {
    "decoder": CausalLM,
    "encoder": MaskedLM,
    "seq2seq": SpanCorruption,
}


def require_tokens(settings: Settings, vocab: Vocabulary) -> None:
    """The special ones that the objective will need, before any folder is made."""
    if settings.model.family == "encoder":
        _ = vocab.mask
    if settings.model.family == "seq2seq":
        for length in {plan.length for plan in sample_plans(settings)}:
            rate, mean = noise_rate(settings, length), settings.objective.span
            require_sentinels(fitted_spans(length, rate, mean), vocab)
        if settings.eval.enabled:
            require_sentinels(held_out_spans(settings), vocab)
