"""What a token costs under given settings, and so how many tokens and updates a budget buys."""

import math
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

from shoestring.budget.flops import head_flops, row_flops, stack_flops
from shoestring.budget.plans import count_updates, sample_plans, samples_softmax
from shoestring.budget.stages import STUDENT_FLOPS, stage_at
from shoestring.events import UpdatePlan
from shoestring.methods.registry import build_depth_policy
from shoestring.objectives.base import objective_spec, text_tokens
from shoestring.optim.build import optimizer_spec
from shoestring.settings.architecture import Architecture
from shoestring.settings.schema import Settings

SAMPLED_PLANS = 20  # points of a run, over which a cost is averaged
_FORWARD_PASSES_PER_UPDATE = 3  # a backward pass costs two
_LEAST_FLOPS_SHARE = 0.1  # that skipping blocks leaves


@dataclass(frozen=True)
class Resources:
    """What a run has to work with, besides its budget."""

    corpus_tokens: float
    accelerators: int = 0
    flops_per_second: float = math.nan  # measured for wall budgets alone
    repetition_factor: float = 1.0  # a weighted mixture repeats some of its text sooner
    device_bytes: float = math.inf  # free on each accelerator
    precision: str = "bf16"  # on it
    novelty: float = 0.0  # the chance that a word of new text is not in the corpus


class MethodCost(NamedTuple):
    """What a trained token costs under a depth policy and a selector. A plain run's are 1 and 1."""

    flops: float
    tokens_read: float


def tokens_bought(settings: Settings, resources: Resources) -> float:
    """Return the tokens that the budget pays for, without a depth policy or a selector."""
    budget = settings.required_budget()
    if budget.unit == "seconds":
        return budget.size * resources.flops_per_second / mean_flops_per_token(settings)
    if budget.unit == "flops":
        return budget.size / mean_flops_per_token(settings)
    if budget.unit == "steps":
        return budget.size * _mean_tokens_per_update(settings)
    if budget.unit == "epochs":
        per_epoch = resources.corpus_tokens * settings.data.length / text_tokens(settings)
        return budget.size * per_epoch
    return budget.size


def estimate_updates(settings: Settings, tokens: float) -> float:
    """Return the number of updates in which a run reads that many tokens."""
    batch_grows = settings.batch.ramp_until or settings.batch.accumulation
    if batch_grows and settings.required_budget().unit != "steps":
        updates, _ = count_updates(settings, tokens)
        return updates
    return tokens / _mean_tokens_per_update(settings)


def _mean_tokens_per_update(settings: Settings) -> float:
    """Return the mean where the budget is in steps, or the batch keeps its size."""
    return settings.data.length * fmean(plan.rows for plan in sample_plans(settings, SAMPLED_PLANS))


def mean_flops_per_token(settings: Settings) -> float:
    """Return a token's mean cost over a whole run, whose rows and head change with progress."""
    config = settings.architecture()
    plans = sample_plans(settings, SAMPLED_PLANS)
    return sum(_count_flops_per_token(settings, config, plan) for plan in plans) / len(plans)


def _count_flops_per_token(settings: Settings, config: Architecture, plan: UpdatePlan) -> float:
    objective = objective_spec(settings)
    if objective.flops_per_token:
        return objective.flops_per_token(settings, config) * passes_per_update(settings)
    targets = objective.targets_per_row(settings, plan.length)
    scored_ids = float(config.vocab_size)
    if samples_softmax(settings, plan.progress):
        in_update = targets * plan.rows * settings.data.length / plan.length
        scored_ids = _estimate_sampled_ids(settings, in_update, scored_ids)
    flops = row_flops(config, plan.length, round(targets))
    flops += targets * head_flops(config, scored_ids)
    if stage_at(settings.schedule, plan.progress).is_student:
        flops *= STUDENT_FLOPS
    return flops / plan.length * passes_per_update(settings)


def _estimate_sampled_ids(settings: Settings, targets: float, vocab_size: float) -> float:
    """Return how many ids a sampled softmax scores, in an update with that many targets."""
    in_group = targets / math.ceil(targets / (settings.softmax.group or targets))
    distinct = 1 / (1 / (3 * in_group**0.75) + 1 / vocab_size)  # Heaps' law, as measured on prose
    return min(vocab_size, distinct + settings.softmax.negatives * (1 - distinct / vocab_size))


def passes_per_update(settings: Settings) -> float:
    """Return the mean number of passes over an update's rows, with the optimizer's extra ones."""
    return 1 + optimizer_spec(settings.optimizer).extra_passes(settings.optimizer)


def estimate_method_cost(settings: Settings) -> MethodCost:
    """Return what the built-in depth policies and selectors do to the cost of a trained token."""
    selection = settings.selection
    scored = 0.0  # tokens that get a forward pass alone, for each that is trained on
    if selection.policy == "rho" and not selection.free:
        scored = selection.pool
    elif selection.policy == "backprop" and not selection.free:
        scored = 1 + selection.beta
    flops = _estimate_depth_cost(settings) + scored / _FORWARD_PASSES_PER_UPDATE
    return MethodCost(flops, tokens_read=1 + scored)


def _estimate_depth_cost(settings: Settings) -> float:
    """Return the share of a plain run's FLOPs that is left once blocks are skipped."""
    if settings.depth.policy not in ("stack", "drop"):
        return 1.0
    choose_blocks = build_depth_policy(settings)
    assert choose_blocks is not None
    config = settings.architecture()
    skipped = fmean(
        stack_flops(config, config.layers, plan.length)
        - stack_flops(config, len(choose_blocks(config.layers, plan)), plan.length)
        for plan in sample_plans(settings)
    )
    return max(_LEAST_FLOPS_SHARE, 1 - skipped / mean_flops_per_token(settings))
