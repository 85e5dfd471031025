"""The loss of the head at the positions with a target: exact, or from a sampled softmax."""

from collections.abc import Sequence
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
_NEVER_ABSENT = -1e3  # the log of the chance that an id which is always kept is left out
_TEACHER_WEIGHT = 0.85  # in a student's target; the rest is the true token


class Candidates(NamedTuple):
    """These are the head rows against which a sampled softmax scores one group of targets."""

    ids: Tensor  # the head rows to use
    bias: Tensor  # added to their logits
    targets: int  # how many, one after another, are scored against them


class SampledSoftmax:
    """This keeps each id that is a target of a group, and any other with chance r = negatives/V.

    An id of frequency q is so kept with chance π = 1 − (1 − q)ⁿ(1 − r), for n targets. Taking
    ln π off its logit makes the sum over the kept ids an estimate of the sum over all.
    """

    def __init__(self, counts: np.ndarray, negatives: int, seed: int, always: Sequence[int] = ()):
        """Take each id's count in the text. `always` are targets that the text does not hold."""
        frequencies = (counts + 1) / (counts + 1).sum()
        self._log_absent = np.log1p(-frequencies)
        self._always = np.array(always, dtype=np.int64)
        self._log_absent[self._always] = _NEVER_ABSENT
        self._chance = min(1.0, negatives / len(counts))
        self._seed = seed

    def draw(self, targets: np.ndarray, step: int, group: int = 0) -> tuple[Candidates, np.ndarray]:
        """Draw the candidates of one group of targets, and give each target's place among them."""
        random = np.random.default_rng([self._seed, step, group])
        size = len(self._log_absent)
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
    """Return the head's summed `loss`. In evaluation it is exact, and comes with the `accuracy`."""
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
        if module.sample_labels:
            targets = logits.softmax(dim=1).multinomial(1)[:, 0]
        loss = F.cross_entropy(logits, targets, reduction="sum")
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
    """Return the summed cross-entropy of each group of targets, without keeping all its logits."""
    hidden = model.head_input(outputs.states)
    heads, biases = _select_head_rows(model, groups)
    counts = [group.targets for group in groups] or [len(targets)]
    states = hidden.split(counts)
    places = list(targets.split(counts))
    if sample_labels:
        places = [drawn_targets(*each) for each in zip(states, heads, biases, strict=True)]
    copied, pointer_loss = _pointer_terms(outputs.copies, places, groups)
    losses = [
        summed_cross_entropy(*each, kernel=model.losses_and_errors)
        for each in zip(states, heads, places, biases, copied, strict=True)
    ]
    return torch.stack(losses).sum() + pointer_loss


def _select_head_rows(
    model: Transformer, groups: Sequence[Candidates]
) -> tuple[Sequence[Tensor], Sequence[Tensor | None]]:
    """Return the head's weight and bias for each group's candidates, or else the whole head's."""
    if not groups:
        return [model.head_weight], [model.head_bias]
    rows = model.head_rows(torch.cat([group.ids for group in groups]))
    weights = rows.split([len(group.ids) for group in groups])
    head_bias = model.head_bias
    if head_bias is None:
        return weights, [group.bias for group in groups]
    return weights, [group.bias + head_bias[group.ids] for group in groups]


def _pointer_terms(
    copies: PointerWeights | None, targets: Sequence[Tensor], groups: Sequence[Candidates]
) -> tuple[Sequence[Tensor | None], Tensor | float]:
    """Return what a pointer adds to the probability of each group's targets, and to the loss."""
    if copies is None:
        return [None] * len(targets), 0.0
    if groups:
        pairs = list(zip(groups, targets, strict=True))
        copied, log_totals = copies.sums(torch.cat([group.ids[places] for group, places in pairs]))
        # Among candidates, a target looks likelier by its bias. Copying must do so too.
        copied = copied * torch.cat([group.bias[places] for group, places in pairs]).exp()
    else:
        copied, log_totals = copies.sums(torch.cat(list(targets)))
    return copied.split([len(places) for places in targets]), log_totals.sum()
