"""Dynamic loss scaling, which keeps small gradients from vanishing in fp16."""

from shoestring.settings.schema import OptimizerSettings


class LossScaler:
    """Holds the factor of the loss. Unscaling is left to the clip, which multiplies anyway."""

    def __init__(self, settings: OptimizerSettings | None) -> None:
        """Start at `optimizer.loss_scale`. Without `settings`, the scale stays at 1."""
        self._settings = settings
        self._good_updates = 0
        self.scale = settings.loss_scale if settings else 1.0

    def update(self, overflowed: bool) -> None:
        """Halve the scale after an overflow, and double it after enough updates without one."""
        if self._settings is None:
            return
        if overflowed:
            self.scale = max(1.0, self.scale / 2)
            self._good_updates = 0
            return
        self._good_updates += 1
        if self._good_updates == self._settings.loss_scale_every:
            self.scale *= 2
            self._good_updates = 0

    def state_dict(self) -> dict[str, float]:
        """Return the state under the keys of torch's GradScaler."""
        if self._settings is None:
            return {}
        return {"scale": self.scale, "_growth_tracker": self._good_updates}

    def load_state_dict(self, state: dict[str, float]) -> None:
        if state and self._settings is not None:
            self.scale = state["scale"]
            self._good_updates = int(state["_growth_tracker"])
