"""What each optimizer needs when only its name is given."""

from typing import NamedTuple


class OptimizerDefaults(NamedTuple):
    lr: float  # for a model of about BERT's size
    beta1: float = 0.9
    beta2: float = 0.999
    epsilon: float = 1e-8
    relative: bool = False  # its steps are a share of each weight's own size

    def as_settings(self) -> dict[str, float]:
        return {f"optimizer.{key}": getattr(self, key) for key in self._fields[:4]}


USUAL = {
    "adamw": OptimizerDefaults(1e-3),
    "adamwscale": OptimizerDefaults(2e-2, epsilon=1e-6, relative=True),
    "adafactor": OptimizerDefaults(1e-2, relative=True),
    "lamb": OptimizerDefaults(1e-2, epsilon=1e-6, relative=True),
    "lion": OptimizerDefaults(1e-4, beta2=0.99),
    "sophia": OptimizerDefaults(5e-4, beta1=0.965, beta2=0.99),
    "muon": OptimizerDefaults(2e-2, beta1=0.8, beta2=0.99, epsilon=1e-10),
}


def usual_for(name: str) -> OptimizerDefaults:
    """A user's own is taken to be like AdamW."""
    return USUAL.get(name, USUAL["adamw"])
