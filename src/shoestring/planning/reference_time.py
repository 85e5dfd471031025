"""A run in reference time: sized from its prices alone, and refused if one is missing."""

from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean

from shoestring.budget.clock import Bill
from shoestring.budget.plans import sample_plans
from shoestring.budget.prices import Prices
from shoestring.events import UpdatePlan
from shoestring.methods.depth import Stacking
from shoestring.planning.sizing import (
    Resources,
    mean_flops_per_token,
    passes_per_update,
    settings_for,
)
from shoestring.settings.request import Request
from shoestring.settings.schema import Settings


def for_prices(request: Request) -> Request:
    """With the model and batch that the prices are for, wherever the user fixed nothing."""
    prices = Prices.read(str(request.settings.prices))
    defaults = prices.defaults
    if request.given.get("recipe", defaults.get("recipe")) != defaults.get("recipe"):
        defaults = {}
    return replace(
        Request.gather({}, overrides=prices.settings | defaults | request.given),
        given=request.given,
    )


def at_reference_speed(request: Request, resources: Resources) -> Resources:
    settings = settings_for(1e6, request, resources)
    prices, layers = checked_prices(settings), settings.model.layers
    seconds_per_token = fmean(
        prices.seconds(Bill(plan, layers), settings) / (plan.rows * settings.data.length)
        for plan in sample_plans(settings, 20)
    )
    return replace(resources, flops_per_second=mean_flops_per_token(settings) / seconds_per_token)


def checked_prices(settings: Settings) -> Prices:
    """With a price for whatever the run may come to need."""
    prices, layers = Prices.read(str(settings.prices)), settings.model.layers

    def depths(plan: UpdatePlan) -> Sequence[int]:
        if settings.depth.policy == "stack":
            return [len(Stacking(settings.depth)(layers, plan))]
        return [layers] if settings.depth.policy == "fixed" else range(1, layers + 1)

    prices.require_same_model(settings)
    selection, has_extra_pass = settings.selection, passes_per_update(settings) > 1
    for plan in sample_plans(settings, 1000):
        drawn = round(plan.rows * (selection.pool if selection.policy == "rho" else 1))
        scored = [drawn] if selection.policy != "all" and not selection.free else []
        for depth in (possible := depths(plan)):
            prices.seconds(Bill(plan, depth, 0, 0, has_extra_pass, scored, max(possible)), settings)
    return prices
