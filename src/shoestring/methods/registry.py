"""Methods by name."""

from collections.abc import Callable

from shoestring.methods.depth import LayerDropping, Stacking
from shoestring.methods.selection import RhoLoss, SelectiveBackprop
from shoestring.protocols import DepthPolicy, Selector
from shoestring.settings.schema import Settings
from shoestring.utils import plugins

DEPTH_POLICIES: dict[str, Callable[[Settings], DepthPolicy | None]] = {
    "fixed": lambda _: None,
    "stack": lambda s: Stacking(s.depth),
    "drop": lambda s: LayerDropping(s.depth.gamma or s.model.family_spec.drop_gamma, s.seed),
}
SELECTORS: dict[str, Callable[[Settings], Selector | None]] = {
    "all": lambda _: None,
    "backprop": lambda s: SelectiveBackprop(s.selection.beta, s.seed),
    "rho": lambda s: RhoLoss(s.selection.pool),
}


def build_depth_policy(settings: Settings) -> DepthPolicy | None:
    """Return the policy that `depth.policy` names, or None if all blocks always run."""
    name = settings.depth.policy
    if ":" in name:
        return plugins.instance(name, "depth.policy")
    return DEPTH_POLICIES[name](settings)


def build_selector(settings: Settings) -> Selector | None:
    """Return the selector that `selection.policy` names, or None if all rows are trained on."""
    name = settings.selection.policy
    if ":" in name:
        return plugins.instance(name, "selection.policy")
    return SELECTORS[name](settings)
