"""The design of a comparison: every variant's settings at every budget, fixed before any run."""

import hashlib
import math
from typing import NamedTuple

from shoestring.distributed.device import Hardware
from shoestring.errors import InputError
from shoestring.objectives.base import objective_spec
from shoestring.objectives.data_module import PretrainDataModule
from shoestring.planning.pretrain import Plan, plan_pretraining
from shoestring.planning.probe import flops_per_second
from shoestring.scoring.zero_shot import require_scorable
from shoestring.settings.architecture import Architecture
from shoestring.settings.keys import Flat, as_flat
from shoestring.settings.registry import TASKS
from shoestring.settings.request import Request
from shoestring.settings.schema import Settings
from shoestring.store.find_model import model_identity
from shoestring.store.load_model import hub_name
from shoestring.study.question import Question
from shoestring.study.records import Cell, Cells
from shoestring.tasks.base import task_spec
from shoestring.utils.plugins import require
from shoestring.utils.units import rounded

_TEXT = ("data.vocab_size", "data.length", "data.max_bytes", "from_model")
_RULES = ("data.rules", "data.discovery")
_SAME = (*_TEXT, "model.width", "model.layers", "batch.size")
_WITH_WIDTH = ("model.heads", "model.feed_forward")
# A recipe ties these to its optimizer, but each would have an effect of its own on the score.
_BESIDE_OPTIMIZER = ("optimizer.tables", "schedule.warmup", "schedule.cooldown")
# A run that chose its weights by half of the held-out text would be scored on the other half alone.
LAST_WEIGHTS = {"checkpoint.export_best": False}
# Not every variant could have these, and each would have an effect of its own on the score.
_ONE_MODEL = {"schedule.average": 0, "schedule.teachers": 0}
_OVERHEAD = 5.0  # seconds for each run's set-up, scoring and export
_RHO_FACTOR = 1.75  # of a run's time, with the proxy model that is trained off the clock
_FASTEST_VARIANT = 2.5  # times the baseline's tokens. All share one text, which none should repeat

Meaning = dict[str, object]  # all that a score depends on besides the model, by a name for users


class _PlannedVariant(NamedTuple):
    settings: Flat
    cell: Cell
    meaning: Meaning
    metric: str


def design_comparison(request: Request, question: Question, earlier: Cells) -> tuple[str, Cells]:
    """Return the metric of pretraining, which beside a task only picks rates, and the cells.

    The `earlier` cells stay as they are, and the new ones take their text and tokenizer.
    """
    cells: Cells = {}
    planned: dict[str, _PlannedVariant] = {}
    same_text: Flat = {}
    same_rules: Flat = {}
    if earlier:
        budget, earlier_cells = next(iter(earlier.items()))
        name, cell = next(iter(earlier_cells.items()))
        planned[f"{name} at {budget}"] = _plan_variant(question, cell["settings"], {}, {})
        same_text = {key: cell["settings"][key] for key in _TEXT}
        same_rules = {key: cell["settings"][key] for key in _RULES}
    for budget in reversed(question.budgets):  # the largest decides the text and tokenizer for all
        cells[budget] = dict(earlier.get(budget, {}))
        baseline: Flat = {}
        for name, own in question.variants.items():
            if name in cells[budget]:
                baseline = baseline or cells[budget][name]["settings"]
                continue
            inherited = same_rules | _inherit_sizes(baseline or same_text, own)
            given = request.given | own | {"budget": budget}
            try:
                variant = _plan_variant(question, given, inherited, baseline)
            except InputError as error:
                raise InputError(f"Variant {name}: {error}") from error
            baseline = baseline or variant.settings
            same_text = same_text or {key: variant.settings[key] for key in _TEXT}
            cells[budget][name] = variant.cell
            planned[f"{name} at {budget}"] = variant
    if not question.task:
        meanings = {label: variant.meaning for label, variant in planned.items()}
        _require_one_meaning(meanings, question.search > 0)
    metrics = {variant.metric for variant in planned.values()}
    if len(metrics) > 1:
        return "loss", cells
    return metrics.pop(), cells


def _plan_variant(
    question: Question, given: Flat, inherited: Flat, baseline: Flat
) -> _PlannedVariant:
    """Plan one variant at one budget. For the baseline itself, `baseline` is empty."""
    held = _hold_beside_optimizer(baseline, given)
    asked = LAST_WEIGHTS | _ONE_MODEL | inherited | held | given
    request = Request.gather({}, overrides=asked)
    hardware = Hardware.choose(request.settings)
    planned = plan_pretraining(request, hardware, text_for=_FASTEST_VARIANT)
    if question.task:
        _require_suited(planned.config, question.task)
    else:
        _require_unsteered(planned.settings)
    settings = as_flat(planned.settings)
    if held:
        settings |= _hold_table_rates(baseline, settings, given)
    any_machine = {key: "auto" for key in ("device", "precision") if key not in asked}
    cell = Cell(
        settings=settings | any_machine | _pin_start(settings),
        seconds=_forecast_seconds(planned.forecast, hardware),
    )
    assert isinstance(planned.data_module, PretrainDataModule)
    meaning = _describe_score(planned.settings, planned.data_module, question.search > 0)
    return _PlannedVariant(settings, cell, meaning, objective_spec(planned.settings).metric)


def _require_suited(config: Architecture, task: str) -> None:
    """Refuse a model that could not be fine-tuned or scored on the task."""
    if task in TASKS:
        require(f"The task {task}", *task_spec(task).packages)
        task_spec(task).module.require_model(config, "its model", task)
    else:
        require_scorable(config, "its model", task)


def _require_unsteered(settings: Settings) -> None:
    """Refuse the settings under which held-out text changes a run's weights."""
    steering = {
        "checkpoint.export_best": settings.checkpoint.export_best,
        "schedule.plateau": settings.schedule.plateau,
    }
    for key, is_set in steering.items():
        if is_set:
            raise InputError(
                f"Setting {key} lets held-out text steer a run, so the runs would not all be "
                "scored on the same text. Leave it out, or judge by a --task."
            )


def _inherit_sizes(baseline: Flat, own: Flat) -> Flat:
    """Return the baseline's sizes, less those that would not go with the variant's own settings."""
    if own.keys() & {"from_model", "model.size"} or not baseline or baseline["from_model"]:
        return {}
    if own.get("model.config"):
        return {key: baseline[key] for key in ("data.vocab_size", "data.max_bytes")}
    keys = list(_SAME)
    if not own.keys() & {"model.width", "recipe", "model.design"}:
        keys += _WITH_WIDTH
    if own.keys() & {"data.tokenizer", "corpus"}:
        keys.remove("data.vocab_size")
    return {key: baseline[key] for key in keys if key in baseline}


def _hold_beside_optimizer(baseline: Flat, asked: Flat) -> Flat:
    """Return the baseline's settings that a change of optimizer is not to change with it."""
    if not baseline:
        return {}
    own = as_flat(Request.gather({}, overrides=asked).settings)
    if own["optimizer.name"] == baseline["optimizer.name"]:
        return {}
    if any(own[key] != baseline[key] for key in ("recipe", "schedule.name", "model.size")):
        return {}
    return {key: baseline[key] for key in _BESIDE_OPTIMIZER}


def _hold_table_rates(baseline: Flat, own: Flat, given: Flat) -> Flat:
    """Return what keeps the tables' own Adam at the baseline's rates, whatever the blocks get."""
    has_own_adam = own["optimizer.tables"] == baseline["optimizer.tables"] == "rows"
    if not has_own_adam or not own["optimizer.lr"]:
        return {}
    held: Flat = {}
    for table in ("embedding", "head"):
        scale = f"optimizer.{table}_scale"
        decay = f"optimizer.{table}_decay"
        held[scale] = rounded(baseline[scale] * baseline["optimizer.lr"] / own["optimizer.lr"])
        held[decay] = baseline[decay]
    return {key: value for key, value in held.items() if key not in given}


def _pin_start(settings: Flat) -> Flat:
    """Name a Hub model by its present revision, so that all runs start from the same weights."""
    if hub_name(settings["from_model"]) is None:
        return {}
    pinned = model_identity(settings["from_model"])
    return {"from_model": pinned, "data.tokenizer": pinned}


def _describe_score(settings: Settings, data: PretrainDataModule, has_search: bool) -> Meaning:
    """Return all that a run's held-out score depends on, besides its model."""
    _require_held_out_text(settings, data, has_search)
    spec = objective_spec(settings)
    text = hashlib.sha256()
    for ids in data.store.valid.documents():
        text.update(data.tokenizer.decode(ids.tolist()).encode())
    is_per_byte = spec.metric == "bits_per_byte" and data.tokenizer.is_exact
    # A search takes every other window, so the tokenizer and the length decide what text is left.
    is_all = settings.eval.max_examples is None and settings.eval.part == "all" and not has_search
    meaning: Meaning = {
        "family of model": spec.family,
        "validation text": (text.hexdigest(), settings.eval.max_examples, settings.eval.part),
    }
    if not (is_per_byte and is_all):
        meaning["tokenizer"] = data.tokenizer.identity
    if "eval.rate" in spec.score_depends_on:
        meaning["mask rate in validation (eval.rate)"] = settings.eval.rate
    if "data.length" in spec.score_depends_on or not is_all:
        meaning["data.length"] = settings.data.length
    return meaning


def _require_held_out_text(settings: Settings, data: PretrainDataModule, has_search: bool) -> None:
    valid = data.store.valid
    if not valid.text_tokens() or not settings.eval.enabled:
        raise InputError(
            "A comparison needs held-out text. Name --valid, and leave eval.enabled on."
        )
    if not has_search:
        return
    windows = sum(math.ceil(len(ids) / settings.data.length) for ids in valid.documents())
    if windows < 2:
        raise InputError("--search needs more held-out text, since it takes half. Name --valid.")


def _require_one_meaning(meanings: dict[str, Meaning], has_search: bool) -> None:
    """Refuse runs whose held-out losses could not be compared."""
    remedy = "Fix it for all with --set or --valid."
    if has_search:
        remedy += " --search needs one tokenizer and length, to divide the text alike for all."
    (first, expected), *others = meanings.items()
    for name, meaning in others:
        for aspect in expected | meaning:
            if meaning.get(aspect) != expected.get(aspect):
                raise InputError(
                    f"The losses of {first} and {name} would not mean the same: their {aspect} "
                    f"differs. {remedy}"
                )


def _forecast_seconds(plan: Plan, hardware: Hardware) -> float:
    """Estimate how long one run takes, with what it does off the clock."""
    settings = plan.settings
    budget = settings.required_budget()
    if budget.unit == "seconds" and not settings.prices:
        training = budget.size
    else:
        training = plan.flops / flops_per_second(settings, hardware)
    if settings.selection.policy == "rho":
        training *= _RHO_FACTOR
    return _OVERHEAD + training
