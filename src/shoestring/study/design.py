"""The design of a comparison: every variant's settings at every budget, fixed before any run."""

import hashlib
import math
from operator import attrgetter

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
from shoestring.study.records import Cell, Cells
from shoestring.tasks.base import task_spec
from shoestring.utils.plugins import require
from shoestring.utils.units import rounded

_TEXT = ("data.vocab_size", "data.length", "data.max_bytes", "from_model")
_SAME = (*_TEXT, "model.width", "model.layers", "batch.size")
_WITH_WIDTH = ("model.heads", "model.feed_forward")
# A recipe ties these to its optimizer, but each would have an effect of its own on the score.
_BESIDE_OPTIMIZER = ("optimizer.tables", "schedule.warmup", "schedule.cooldown")
# A run that chose its weights by half of the held-out text would be scored on the other half alone.
LAST_WEIGHTS = {"checkpoint.export_best": False}
# Not every variant could have these, and each would have an effect of its own on the score.
_ONE_MODEL = {"schedule.average": 0, "schedule.teachers": 0}
_OVERHEAD = 5.0  # seconds for each run's set-up, scoring and export
_FASTEST_VARIANT = 2.5  # times the baseline's tokens. All share one text, which none should repeat


def design(
    request: Request,
    variants: dict[str, Flat],
    budgets: list[str],
    task: str | None,
    has_search: bool,
) -> tuple[str, Cells]:
    """The metric of pretraining, which only picks rates if there is a `task`; and the cells."""
    cells: Cells = {}
    metrics: set[str] = set()
    meanings: dict[str, dict[str, object]] = {}
    same_text: Flat = {}
    for budget in budgets[::-1]:  # the largest decides the text and the tokenizer for all
        cells[budget], baseline = {}, Flat()
        for name, own in variants.items():
            inherited = _inherited(baseline or same_text, own)
            given = request.given | own | {"budget": budget}
            try:
                held = _hold_beside_optimizer(baseline, given)
                asked = LAST_WEIGHTS | _ONE_MODEL | inherited | held | given
                one = Request.gather({}, overrides=asked)
                hardware = Hardware.choose(one.settings)
                planned = plan_pretraining(one, hardware, text_for=_FASTEST_VARIANT)
                if task:
                    _require_suited(planned.config, task)
                else:
                    _require_unsteered(planned.settings)
            except InputError as error:
                raise InputError(f"Variant {name}: {error}") from error
            assert isinstance(planned.data_module, PretrainDataModule)
            plan, settings = planned.forecast, as_flat(planned.settings)
            if held:
                settings |= _hold_table_rates(baseline, settings, given)
            baseline = baseline or settings
            same_text = same_text or {key: settings[key] for key in _TEXT}
            machine = {key: "auto" for key in ("device", "precision") if key not in asked}
            cells[budget][name] = Cell(
                settings=settings | machine | _pin_start(settings), seconds=_seconds(plan, hardware)
            )
            meanings[f"{name} at {budget}"] = _meaning(plan, planned.data_module, has_search)
            metrics.add(objective_spec(plan.settings).metric)
    if not task:
        _require_one_meaning(meanings, has_search)
    return metrics.pop() if len(metrics) == 1 else "loss", cells


def _require_suited(config: Architecture, task: str) -> None:
    if task in TASKS:
        require(f"The task {task}", *task_spec(task).packages)
        task_spec(task).module.require_model(config, "its model", task)
    else:
        require_scorable(config, "its model", task)


def _require_unsteered(settings: Settings) -> None:
    for key in ("checkpoint.export_best", "schedule.plateau"):
        if attrgetter(key)(settings):
            raise InputError(
                f"Setting {key} lets held-out text steer a run, so the runs would not all be "
                "scored on the same text. Leave it out, or judge by a --task."
            )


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
        scale, decay = f"optimizer.{table}_scale", f"optimizer.{table}_decay"
        held[scale] = rounded(baseline[scale] * baseline["optimizer.lr"] / own["optimizer.lr"])
        held[decay] = baseline[decay]
    return {key: value for key, value in held.items() if key not in given}


def _pin_start(settings: Flat) -> Flat:
    """Name a Hub model by its present revision, so that all runs start from the same weights."""
    if hub_name(settings["from_model"]) is None:
        return {}
    pinned = model_identity(settings["from_model"])
    return {"from_model": pinned, "data.tokenizer": pinned}


def _meaning(plan: Plan, data_module: PretrainDataModule, has_search: bool) -> dict[str, object]:
    """All that a score depends on, besides the model."""
    settings, tokenizer, valid = plan.settings, data_module.tokenizer, data_module.store.valid
    if not valid.text_tokens() or not settings.eval.enabled:
        raise InputError(
            "A comparison needs held-out text. Name --valid, and leave eval.enabled on."
        )
    if has_search and _count_windows(data_module, settings.data.length) < 2:
        raise InputError("--search needs more held-out text, since it takes half. Name --valid.")
    spec, text = objective_spec(settings), hashlib.sha256()
    for ids in valid.documents():
        text.update(tokenizer.decode(ids.tolist()).encode())
    is_per_byte = spec.metric == "bits_per_byte" and tokenizer.is_exact
    # A search takes every other window, so the tokenizer and the length decide what text is left.
    is_all = settings.eval.max_examples is None and settings.eval.part == "all" and not has_search
    return {
        "family of model": spec.family,
        "validation text": (text.hexdigest(), settings.eval.max_examples, settings.eval.part),
        "tokenizer": None if is_per_byte and is_all else tokenizer.identity,
        "mask rate in validation (eval.rate)": "eval.rate" in spec.score_depends_on
        and settings.eval.rate,
        "data.length": ("data.length" in spec.score_depends_on or not is_all)
        and settings.data.length,
    }


def _count_windows(data_module: PretrainDataModule, length: int) -> int:
    return sum(math.ceil(len(ids) / length) for ids in data_module.store.valid.documents())


def _require_one_meaning(meanings: dict[str, dict[str, object]], has_search: bool) -> None:
    remedy = "Fix it for all with --set or --valid."
    if has_search:
        remedy += " --search needs one tokenizer and length, to divide the text alike for all."
    (first, expected), *others = meanings.items()
    for name, meaning in others:
        if other := [key for key in expected if meaning[key] != expected[key]]:
            raise InputError(
                f"The losses of {first} and {name} would not mean the same: their {other[0]} "
                f"differs. {remedy}"
            )


def _seconds(plan: Plan, hardware: Hardware) -> float:
    budget = plan.settings.required_budget()
    is_wall = budget.unit == "seconds" and not plan.settings.prices
    training = budget.size if is_wall else plan.flops / flops_per_second(plan.settings, hardware)
    return _OVERHEAD + training * (1.75 if plan.settings.selection.policy == "rho" else 1)
