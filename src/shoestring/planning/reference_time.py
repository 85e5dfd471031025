"""A run in reference time: sized from its prices alone, and refused if one is missing."""

from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean

from shoestring.budget.clock import Bill
from shoestring.budget.plans import sample_plans
from shoestring.budget.prices import Prices
from shoestring.events import UpdatePlan
from shoestring.methods.depth import Stacking
from shoestring.planning.cost import (
    SAMPLED_PLANS,
    Resources,
    mean_flops_per_token,
    passes_per_update,
)
from shoestring.planning.sizing import apply_rules
from shoestring.settings.request import Request
from shoestring.settings.schema import Settings

PLANS_FOR_EVERY_PHASE = 1000  # so many samples meet each shape that a run goes through
_ANY_TOKENS = 1e6  # the prices decide the model and the batch, so the run's length hardly matters


def resolve_for_prices(request: Request) -> Request:
    """Return the request with the model and batch that the prices are for, unless given."""
    prices = Prices.read(str(request.settings.prices))
    suggested = dict(prices.settings)
    if not request.find_conflict({"recipe": prices.defaults.get("recipe")}):
        suggested |= prices.defaults
    return request.rebase(suggested, {}, "prices")


def add_reference_speed(request: Request, resources: Resources) -> Resources:
    """Return the resources with the FLOPs per second that the prices imply."""
    settings = apply_rules(request, resources, _ANY_TOKENS).settings
    prices = read_complete_prices(settings)
    seconds_per_token = fmean(
        prices.seconds(Bill(plan, settings.model.layers), settings)
        / (plan.rows * settings.data.length)
        for plan in sample_plans(settings, SAMPLED_PLANS)
    )
    return replace(resources, flops_per_second=mean_flops_per_token(settings) / seconds_per_token)


def read_complete_prices(settings: Settings) -> Prices:
    """Read the run's prices, and refuse them if they lack one that the run may come to need."""
    prices = Prices.read(str(settings.prices))
    prices.require_same_model(settings)
    has_extra_pass = passes_per_update(settings) > 1
    for plan in sample_plans(settings, PLANS_FOR_EVERY_PHASE):
        scored = _list_scoring_passes(settings, plan)
        depths = _list_possible_depths(settings, plan)
        for depth in depths:
            prices.seconds(Bill(plan, depth, 0, 0, has_extra_pass, scored, max(depths)), settings)
    return prices


def _list_scoring_passes(settings: Settings, plan: UpdatePlan) -> list[int]:
    """Return the rows of each forward pass that a selector is charged for, in one update."""
    selection = settings.selection
    if selection.policy == "all" or selection.free:
        return []
    if selection.policy == "rho":
        return [round(plan.rows * selection.pool)]
    return [plan.rows]


def _list_possible_depths(settings: Settings, plan: UpdatePlan) -> Sequence[int]:
    """Return each number of blocks that may run in this update."""
    layers = settings.model.layers
    if settings.depth.policy == "fixed":
        return [layers]
    if settings.depth.policy == "stack":
        return [len(Stacking(settings.depth)(layers, plan))]
    return range(1, layers + 1)
