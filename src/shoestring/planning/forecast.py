"""The plan of a pretraining run: its settings, and a forecast of what it will get through."""

import math
from dataclasses import dataclass
from typing import Any, Literal

from shoestring.budget.plans import count_updates
from shoestring.objectives.base import objective_spec, text_tokens
from shoestring.planning.cost import (
    Resources,
    estimate_method_cost,
    mean_flops_per_token,
    passes_per_update,
    tokens_bought,
)
from shoestring.planning.notices import AMPLE_TOKENS
from shoestring.planning.published import describe_training
from shoestring.planning.short_text import USEFUL_EPOCHS
from shoestring.settings.architecture import Architecture
from shoestring.settings.request import Request, ValueOrigin
from shoestring.settings.schema import Settings
from shoestring.settings.validators import is_import_path
from shoestring.store.load_model import parameters_of
from shoestring.utils.units import counted, format_count, format_duration

_LIMITS = {
    "time": "time: a larger budget would buy a better model",
    "text": "text: more of it would buy more than a larger budget",
}
_INDENT = " " * 10  # of the text after each line's label


@dataclass(frozen=True)
class Plan:
    """The settings of a run, who decided each, and a forecast of what the run will get through."""

    settings: Settings
    origins: dict[str, ValueOrigin]  # by each setting's key, such as {"model.width": "sizing"}
    hardware: str
    parameters: int
    vocab_size: int  # the setting is an upper limit
    corpus_tokens: int
    tokens: int
    steps: int
    epochs: float
    flops: float
    memory_bytes: int | None = None  # on each device: from a trained model, or in an estimate
    seconds: float | None = None  # only in an estimate for other hardware
    assumptions: tuple[str, ...] | None = None
    limit: Literal["time", "text"] = "time"  # more of which would help the most

    def as_json(self) -> dict[str, Any]:
        """Return the fields that are known, as `plan --json` prints them."""
        known = {name: value for name, value in vars(self).items() if value is not None}
        return known | {"settings": self.settings.model_dump(mode="json")}

    def __str__(self) -> str:
        settings = self.settings
        lines = [self._describe_budget(), self._describe_model()]
        if settings.from_model:
            memory = self.memory_bytes if self.seconds is None else None  # an estimate has its own
            lines.append(describe_training(settings, memory))
        lines.append(
            f"Updates   {counted(settings.batch.size, 'row')} each, {settings.optimizer.name} at "
            f"{settings.optimizer.lr:g}, weight decay {settings.optimizer.weight_decay:g}, "
            f"dropout {settings.model.dropout:g}"
        )
        if settings.schedule.teachers:
            teachers = counted(settings.schedule.teachers, "teacher")
            lines.append(f"Stages    {teachers}, then a student distilled from them")
        lines += [self._describe_forecast(), f"Limit     {_LIMITS[self.limit]}"]
        return "\n".join(lines + self._describe_estimate())

    def _describe_budget(self) -> str:
        line = f"Budget    {self.settings.budget} on {self.hardware}"
        if self.settings.compile == "true":
            line += ", compiled"
        return line

    def _describe_model(self) -> str:
        model = self.settings.model
        name = model.module or model.config or self.settings.recipe
        return (
            f"Model     {name}, {format_count(self.parameters)} parameters: width {model.width}, "
            f"layers {model.layers}, vocabulary {self.vocab_size}, "
            f"length {self.settings.data.length}"
        )

    def _describe_forecast(self) -> str:
        line = f"Forecast  {counted(self.steps, 'update')}, {format_count(self.tokens)} tokens: "
        if self.corpus_tokens == AMPLE_TOKENS:
            line += "a single pass"
        else:
            line += f"{self.epochs:,.2f} epochs of {format_count(self.corpus_tokens)} tokens"
        policies = (self.settings.depth.policy, self.settings.selection.policy)
        if any(is_import_path(policy) for policy in policies):
            line += ", not allowing for your own policy"
        return line

    def _describe_estimate(self) -> list[str]:
        """Return the further lines of an estimate for other hardware, or none."""
        if self.seconds is None or self.memory_bytes is None:
            return []
        rows = min(self.settings.batch.micro, self.settings.batch.size)
        return [
            f"Estimate  {format_duration(self.seconds)} of training, and "
            f"{self.memory_bytes / 1e9:,.1f} GB on each device at {counted(rows, 'row')} a pass. "
            "Nothing was timed",
            "Assuming  " + f"\n{_INDENT}".join(self.assumptions or ()),
        ]


def forecast_run(sized: Request, config: Architecture, resources: Resources, hardware: str) -> Plan:
    """Return the plan for a request whose settings are complete. `hardware` is for display."""
    settings = sized.settings
    unit = settings.required_budget().unit
    cost = estimate_method_cost(settings)
    affordable = tokens_bought(settings, resources)
    if unit in ("seconds", "flops"):
        affordable /= cost.flops
    elif unit != "steps":
        affordable /= cost.tokens_read
    # Only a budget of tokens is charged for the tokens of an optimizer's extra passes.
    passes = passes_per_update(settings) if unit == "tokens" else 1
    steps, trained = count_updates(settings, affordable / passes, settings.max_steps or math.inf)
    tokens = trained * passes * cost.tokens_read
    epochs = tokens * text_tokens(settings) / settings.data.length / resources.corpus_tokens
    repeats = epochs * resources.repetition_factor * objective_spec(settings).sizing.target_share
    return Plan(
        settings=settings,
        origins=sized.origins,
        hardware=hardware,
        parameters=parameters_of(config),
        vocab_size=config.vocab_size,
        corpus_tokens=round(resources.corpus_tokens),
        tokens=round(tokens),
        steps=steps,
        epochs=epochs,
        flops=trained * passes * cost.flops * mean_flops_per_token(settings),
        limit="text" if repeats > USEFUL_EPOCHS else "time",
    )
