"""The design of a comparison: every variant's settings at every budget, fixed before any run."""

import hashlib

from shoestring.distributed.device import Hardware
from shoestring.errors import InputError
from shoestring.inference.zero_shot import require_scorable
from shoestring.objectives.base import objective_spec
from shoestring.objectives.data_module import PretrainDataModule
from shoestring.planning.pretrain import Plan, plan_pretraining
from shoestring.planning.probe import flops_per_second
from shoestring.settings.architecture import Architecture
from shoestring.settings.keys import Flat, as_flat
from shoestring.settings.registry import TASKS
from shoestring.settings.request import Request
from shoestring.study.records import Cell, Cells
from shoestring.tasks.base import task_spec
from shoestring.utils.plugins import require

_TEXT = ("data.vocab_size", "data.length", "data.max_bytes", "from_model")
_SAME = (*_TEXT, "model.width", "model.layers", "batch.size")
_WITH_WIDTH = ("model.heads", "model.feed_forward")
_OVERHEAD = 5.0  # seconds for each run's set-up, scoring and export
_FASTEST_VARIANT = 2.5  # times the baseline's tokens. All share one text, which none should repeat


def design(
    request: Request, variants: dict[str, Flat], budgets: list[str], task: str | None
) -> tuple[str, Cells]:
    """The metric of pretraining, which only picks rates if there is a `task`; and the cells."""
    cells: Cells = {}
    metrics: set[str] = set()
    meanings: dict[str, dict[str, object]] = {}
    same_text: Flat = {}
    for budget in budgets[::-1]:  # the largest decides the text and the tokenizer for all
        cells[budget], baseline = {}, Flat()
        for name, own in variants.items():
            asked = (
                _inherited(baseline or same_text, own) | request.given | own | {"budget": budget}
            )
            try:
                one = Request.gather({}, overrides=asked)
                hardware = Hardware.choose(one.settings)
                planned = plan_pretraining(one, hardware, text_for=_FASTEST_VARIANT)
                if task:
                    _require_suited(planned.config, task)
            except InputError as error:
                raise InputError(f"Variant {name}: {error}") from error
            assert isinstance(planned.data_module, PretrainDataModule)
            plan, settings = planned.forecast, as_flat(planned.settings)
            baseline = baseline or settings
            same_text = same_text or {key: settings[key] for key in _TEXT}
            machine = {key: "auto" for key in ("device", "precision") if key not in asked}
            cells[budget][name] = Cell(
                settings=settings | machine, seconds=_seconds(plan, hardware)
            )
            meanings[f"{name} at {budget}"] = _meaning(plan, planned.data_module)
            metrics.add(objective_spec(plan.settings).metric)
    if not task:
        _require_one_meaning(meanings)
    return metrics.pop() if len(metrics) == 1 else "loss", cells


def _require_suited(config: Architecture, task: str) -> None:
    if task in TASKS:
        require(f"The task {task}", *task_spec(task).packages)
        task_spec(task).module.require_model(config, "its model", task)
    else:
        require_scorable(config, "its model", task)


def _inherited(baseline: Flat, own: Flat) -> Flat:
    """The baseline's sizes, less those that would not go with the variant's own."""
    if own.keys() & {"from_model", "model.size"} or not baseline or baseline["from_model"]:
        return {}
    if own.get("model.config"):
        return {key: baseline[key] for key in ("data.vocab_size", "data.max_bytes")}
    keys = [*_SAME]
    if not own.keys() & {"model.width", "recipe", "model.design"}:
        keys += _WITH_WIDTH
    if own.keys() & {"data.tokenizer", "corpus"}:
        keys.remove("data.vocab_size")
    return {key: baseline[key] for key in keys if key in baseline}


def _meaning(plan: Plan, data_module: PretrainDataModule) -> dict[str, object]:
    """All that a score depends on, besides the model."""
    settings, tokenizer, valid = plan.settings, data_module.tokenizer, data_module.store.valid
    if not valid.text_tokens() or not settings.eval.enabled:
        raise InputError(
            "A comparison needs held-out text. Name --valid, and leave eval.enabled on."
        )
    spec, text = objective_spec(settings), hashlib.sha256()
    for ids in valid.documents():
        text.update(tokenizer.decode(ids.tolist()).encode())
    is_per_byte = spec.metric == "bits_per_byte" and tokenizer.is_exact
    is_all = settings.eval.max_examples is None and settings.eval.part == "all"
    return {
        "family of model": spec.family,
        "validation text": (text.hexdigest(), settings.eval.max_examples, settings.eval.part),
        "tokenizer": None if is_per_byte and is_all else tokenizer.identity,
        "mask rate in validation (eval.rate)": "eval.rate" in spec.score_depends_on
        and settings.eval.rate,
        "data.length": ("data.length" in spec.score_depends_on or not is_all)
        and settings.data.length,
    }


def _require_one_meaning(meanings: dict[str, dict[str, object]]) -> None:
    (first, expected), *others = meanings.items()
    for name, meaning in others:
        if other := [key for key in expected if meaning[key] != expected[key]]:
            raise InputError(
                f"The losses of {first} and {name} would not mean the same: their {other[0]} "
                "differs. Fix it for all with --set or --valid."
            )


def _seconds(plan: Plan, hardware: Hardware) -> float:
    budget = plan.settings.required_budget()
    is_wall = budget.unit == "seconds" and not plan.settings.prices
    training = budget.size if is_wall else plan.flops / flops_per_second(plan.settings, hardware)
    return _OVERHEAD + training * (1.75 if plan.settings.selection.policy == "rho" else 1)
