"""The loss of the head at the positions with a target: exact, or from a sampled softmax."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from shoestring.models.base import TokenStates
from shoestring.models.loss import drawn_targets, summed_cross_entropy
from shoestring.models.pointer import PointerWeights
from shoestring.models.train_module import TrainModule
from shoestring.models.transformer import Transformer
from shoestring.protocols import Term

_MULTIPLE = 32  # of head rows: matrix kernels are built per shape, so keep the shapes few
_NEVER = -1e4  # the bias of a row that only pads
_TEACHER_WEIGHT = 0.85  # in a student's target; the rest is the true token


class Candidates(NamedTuple):
    ids: Tensor  # the head rows to use
    bias: Tensor  # added to their logits
    targets: int  # how many, one after another, are scored against them


class SampledSoftmax:
    """Keeps each id that is a target of a group, and any other with chance r = negatives/V.

    An id of frequency q is so kept with chance π = 1 − (1 − q)ⁿ(1 − r), for n targets. Taking
    ln π off its logit makes the sum over the kept ids an estimate of the sum over all.
    """

    def __init__(self, counts: np.ndarray, negatives: int, seed: int, always: Sequence[int] = ()):
        """`always` are targets that the text does not hold, so that `counts` miss them."""
        frequencies = (counts + 1) / (counts + 1).sum()
        self._log_absent = np.log1p(-frequencies)
        self._always = np.array(always, dtype=np.int64)
        self._log_absent[self._always] = -1e3
        self._chance = min(1.0, negatives / len(counts))
        self._seed = seed

    def draw(self, targets: np.ndarray, step: int, group: int = 0) -> tuple[Candidates, np.ndarray]:
        """The candidates of one group of targets, and each one's place among them."""
        random, size = np.random.default_rng([self._seed, step, group]), len(self._log_absent)
        others = random.choice(size, random.binomial(size, self._chance), replace=False)
        ids, places = np.unique(np.r_[targets, self._always, others], return_inverse=True)
        missed = np.exp(len(targets) * self._log_absent[ids]) * (1 - self._chance)
        padding = (0, -len(ids) % _MULTIPLE)
        bias = torch.from_numpy(np.pad(-np.log1p(-missed), padding, constant_values=_NEVER)).float()
        candidates = Candidates(torch.from_numpy(np.pad(ids, padding)), bias, len(targets))
        return candidates, places[: len(targets)]


def token_terms(
    module: TrainModule, outputs: TokenStates, targets: Tensor, groups: Sequence[Candidates] = ()
) -> dict[str, Term]:
    """In evaluation they are exact, and include the accuracy."""
    model = module.model
    if not model.training:
        losses, hits = model.token_scorer()(outputs, targets)
        return {
            "loss": Term(losses.sum(), len(hits), losses),
            "accuracy": Term(hits.sum(), len(hits)),
        }
    if isinstance(model, Transformer):
        loss = _fused_loss(model, outputs, targets, groups, module.sample_labels)
    else:
        logits = outputs.states.float()
        drawn = logits.softmax(dim=1).multinomial(1)[:, 0] if module.sample_labels else targets
        loss = F.cross_entropy(logits, drawn, reduction="sum")
    if outputs.penalty is not None:  # trained on, but left out of the figure
        loss = loss + len(targets) * (outputs.penalty - outputs.penalty.detach())
    return {"loss": Term(loss, len(targets))}


def distillation_loss(logits: Tensor, teacher_logits: Tensor, targets: Tensor) -> Tensor:
    """Return the summed cross-entropy to a·(the teacher's softmax) + (1 − a)·(the true token)."""
    wanted = teacher_logits.flatten(0, 1).float().softmax(dim=1).mul_(_TEACHER_WEIGHT)
    wanted.scatter_(1, targets[:, None], 1 - _TEACHER_WEIGHT, reduce="add")
    return F.cross_entropy(logits.flatten(0, 1).float(), wanted, reduction="sum")


def _fused_loss(
    model: Transformer,
    outputs: TokenStates,
    targets: Tensor,
    groups: Sequence[Candidates],
    sample_labels: bool,
) -> Tensor:
    hidden, counts = model.head_input(outputs.states), [group.targets for group in groups]
    if groups:
        rows = model.head_rows(torch.cat([group.ids for group in groups]))
        heads, own = rows.split([len(group.ids) for group in groups]), model.head_bias
        biases: list[Tensor | None] = [
            g.bias if own is None else g.bias + own[g.ids] for g in groups
        ]
    else:
        heads, biases, counts = (model.head_weight,), [model.head_bias], [len(targets)]
    states, places = hidden.split(counts), targets.split(counts)
    if sample_labels:
        places = (*map(drawn_targets, states, heads, biases),)
    copied, loss = _copied(outputs.copies, places, groups)
    each = partial(summed_cross_entropy, kernel=model.losses_and_errors)
    return torch.stack([*map(each, states, heads, places, biases, copied)]).sum() + loss


def _copied(
    copies: PointerWeights | None, targets: Sequence[Tensor], groups: Sequence[Candidates]
) -> tuple[Sequence[Tensor | None], Tensor | float]:
    """What a pointer adds to the probability of each group's targets, and to the loss."""
    if copies is None:
        return [None] * len(targets), 0.0
    pairs = [*zip(groups, targets, strict=False)]
    copied, log_totals = copies.sums(torch.cat([g.ids[own] for g, own in pairs] or [*targets]))
    if groups:  # among candidates, a target looks likelier by its bias. Copying must do so too
        copied = copied * torch.cat([group.bias[own] for group, own in pairs]).exp()
    return copied.split([*map(len, targets)]), log_totals.sum()
