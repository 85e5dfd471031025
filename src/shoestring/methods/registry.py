"""Methods by name."""

from collections.abc import Callable

import numpy as np

from shoestring.methods.depth import Dropping, Stacking
from shoestring.methods.selection import ReducibleLoss, SelectiveBackprop
from shoestring.protocols import DepthPolicy, Selector
from shoestring.settings.schema import Settings
from shoestring.utils import plugins

Proxy = Callable[[np.ndarray], np.ndarray]
DEPTH_POLICIES: dict[str, Callable[[Settings], DepthPolicy | None]] = {
    "fixed": lambda _: None,
    "stack": lambda s: Stacking(s.depth),
    "drop": lambda s: Dropping(
        s.depth.gamma or (100 if s.model.family == "encoder" else 20), s.seed
    ),
}
SELECTORS: dict[str, Callable[[Settings, Proxy], Selector | None]] = {
    "all": lambda *_: None,
    "backprop": lambda s, _: SelectiveBackprop(s.selection.beta, s.seed),
    "rho": lambda s, proxy: ReducibleLoss(s.selection.pool, proxy),
}


def depth_policy(settings: Settings) -> DepthPolicy | None:
    name = settings.depth.policy
    return plugins.instance(name, "depth.policy") if ":" in name else DEPTH_POLICIES[name](settings)


def selector(settings: Settings, proxy: Proxy) -> Selector | None:
    name = settings.selection.policy
    return (
        plugins.instance(name, "selection.policy")
        if ":" in name
        else SELECTORS[name](settings, proxy)
    )
