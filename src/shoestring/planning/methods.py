"""What depth policies and selectors do to the cost of a run."""

from statistics import fmean

from shoestring.budget.flops import stack_flops
from shoestring.budget.plans import sample_plans
from shoestring.methods.registry import build_depth_policy
from shoestring.planning.sizing import mean_flops_per_token
from shoestring.settings.schema import Settings
from shoestring.settings.usage import recording


def cost_of_methods(settings: Settings) -> tuple[float, float]:
    """For each token that is trained on: the FLOPs over a plain run's, and the tokens read."""
    with recording(None):  # weighing a setting is not using it
        selection, flops = settings.selection, 1.0
        if settings.depth.policy in ("stack", "drop") and (policy := build_depth_policy(settings)):
            config, plans = settings.architecture(), sample_plans(settings)
            skipped = fmean(
                stack_flops(config, config.layers, plan.length)
                - stack_flops(config, len(policy(config.layers, plan)), plan.length)
                for plan in plans
            )
            flops = max(0.1, 1 - skipped / mean_flops_per_token(settings))
        scored = {"rho": selection.pool, "backprop": 1 + selection.beta}.get(selection.policy, 0)
        scored = 0 if selection.free else scored
        return flops + scored / 3, 1 + scored
