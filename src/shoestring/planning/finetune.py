"""Working out a fine-tuning run: its data, its head, and all of its settings."""

import logging
from dataclasses import replace

from shoestring.distributed.device import Hardware
from shoestring.errors import InputError
from shoestring.hub.lora import with_token_rows
from shoestring.hub.stock import class_for
from shoestring.hub.tokenizer import with_classifier_ids
from shoestring.models.base import Model
from shoestring.optim.build import optimizer_spec
from shoestring.planning.finetune_defaults import (
    choose_rates,
    suggest_for_published_model,
    suggest_for_small_encoder,
)
from shoestring.planning.folds import choose_folds
from shoestring.planning.memory import (
    count_fitting_rows,
    estimate_run_memory,
    peak_memory,
    require_memory,
)
from shoestring.planning.plan import Planned
from shoestring.planning.probe_first import (
    labels_single_texts,
    read_as_published,
    suggest_watching,
)
from shoestring.planning.published import (
    adapt_for_training,
    describe_training,
    inherit_model_sizes,
    open_starting_model,
    require_length_within,
    rows_per_pass,
    suggest_for_trained_model,
)
from shoestring.planning.uses import writes_answers
from shoestring.settings.architecture import Architecture
from shoestring.settings.head import TaskCard
from shoestring.settings.keys import Flat, updated
from shoestring.settings.request import Request
from shoestring.settings.schema import Settings
from shoestring.tables.examples import TaskData
from shoestring.tasks.base import fitting_eval_batch, task_of, task_spec
from shoestring.tasks.data_module import FinetuneDataModule
from shoestring.tokenizer.tokenizer import Tokenizer
from shoestring.utils.console import muting_log
from shoestring.utils.plugins import require
from shoestring.utils.units import counted

log = logging.getLogger(__name__)

_CPU_ACTIVATIONS = 1e9  # bytes. Larger passes are no faster
_WHOLE_DOCUMENT = 8192  # tokens
_LONGEST_UNBOUNDED = 2**16  # tokens, for a model whose positions set no limit
_SHORTEST_ROW = 3  # that the settings of every family allow
_LABELS_SHOWN = 12


def plan_finetuning(request: Request, hardware: Hardware) -> Planned[str]:
    """Read a task's data, and resolve all the settings of a run that fine-tunes on it."""
    name = request.settings.from_model
    if name is None:
        raise InputError("A task needs a model to start from. Use `shoestring finetune MODEL`.")
    spec = task_spec(request.settings.task.name)
    model, tokenizer = open_starting_model(request, hardware)
    request = fitted_to_task(request, model.config, name)
    start, tokenizer = spec.module.with_tokens(model.config, tokenizer, request.settings)
    data = spec.load(request.settings, tokenizer)
    request = _resolve_for_data(request, model, start, data, tokenizer)
    in_use = {"device": hardware.setting, "precision": hardware.precision}
    request = request.override(in_use, "hardware")

    config = _add_task_head(start, data, tokenizer, request)
    require_memory(request.settings, config, hardware)
    if hardware.is_accelerator:
        rows = fitting_eval_batch(config, request.settings, hardware)
        request = request.suggest({"eval.batch": rows}, "hardware")
    data_module = FinetuneDataModule(data, tokenizer, config, request.settings)
    if config.head.is_probed:
        request = request.suggest(suggest_watching(data_module.lengths), "sizing")
    folds = choose_folds(request, data, config, data_module.lengths, hardware)
    if folds != request.settings.task.folds:
        request = request.override({"task.folds": folds}, "sizing")
        with muting_log():
            data_module = FinetuneDataModule(data, tokenizer, config, request.settings)
    memory = None
    if config.origin.is_published or config.origin.stock:
        request, memory = _fit_passes_to_memory(request, config, data_module.longest, hardware)
    description = _describe_plan(request.settings, data, hardware, memory)
    description += f"\nExample   {data_module.preview()}"
    return Planned(request.settings, config, data_module, data.identity, description)


def fitted_to_task(request: Request, config: Architecture, name: str) -> Request:
    """Return the request with the model's sizes, and the task's usual batch and lengths.

    Refuse a model that cannot learn the task. `name` is the model's, for messages.
    """
    task = str(request.settings.task.name)
    spec = task_spec(task)
    require(f"The task {task}", *spec.packages)
    spec.module.require_model(config, name, task)
    require_length_within(_find_longest_row(config), request, name)
    inherited = inherit_model_sizes(config, request)
    usual = {"data.length": _choose_length(task, config), "batch.size": spec.batch_size}
    request = request.suggest(usual, "task")
    of_task = {key: value for key, value in spec.defaults.items() if key.startswith("task.")}
    request = request.suggest(_suggest_answer_length(request.settings, config) | of_task, "task")
    return request.override(inherited, "model")


def _find_longest_row(config: Architecture) -> int:
    if config.positions == "relative" or config.window:
        return _LONGEST_UNBOUNDED
    return config.length


def _choose_length(task: str, config: Architecture) -> int:
    """Return the length that the model was fine-tuned at before, or one that suits the task."""
    card = config.head.task or {}
    if "length" in card:
        return card["length"]
    if config.window:  # its attention is local, so a whole document is like its passages
        return max(config.length, _WHOLE_DOCUMENT)
    spec = task_spec(task)
    if spec.may_outgrow_context:
        return min(spec.length, _find_longest_row(config))
    return min(spec.length, config.length)


def _suggest_answer_length(settings: Settings, config: Architecture) -> Flat:
    """Return task.max_answer for a chat, or for a model that has learnt to write answers."""
    if task_spec(settings.task.name).answers_fill_row:
        return {"task.max_answer": max(settings.data.length, settings.task.max_answer)}
    card = config.head.task or {}
    if "max_answer" in card and not task_spec(card["name"]).answers_fill_row:
        return {"task.max_answer": card["max_answer"]}
    return {}


def _resolve_for_data(
    request: Request, model: Model, start: Architecture, data: TaskData, tokenizer: Tokenizer
) -> Request:
    """Add the lengths, the batch and the rates that suit the task's data and the model."""
    spec = task_spec(request.settings.task.name)
    limits = {}
    if spec.follows_data:
        limits = spec.module.limits(data, tokenizer, start, request.settings)
    request = request.suggest(spec.defaults, "task").suggest(limits, "data")
    request = request.suggest(suggest_for_small_encoder(model, data, request), "sizing")
    task = str(request.settings.task.name)
    if labels_single_texts(start, data, request.settings):
        is_new_head = not (start.head.labels and _can_keep_head(start, task, data))
        request = request.suggest({"task.probe": is_new_head}, "sizing")
    elif start.origin.stock and request.settings.task.probe:
        raise InputError(
            "Setting task.probe needs shoestring's own layers, or an encoder and single texts. "
            "Leave it out."
        )
    if start.origin.is_published:
        suggested = suggest_for_published_model(data, tokenizer, request.settings)
        request = request.suggest(suggested, "sizing")
    request = request.suggest(suggest_for_trained_model(start, request), "model")
    if labels_single_texts(start, data, request.settings) and request.settings.task.probe:
        # A head that was fitted to exact vectors can magnify dropout's noise a hundredfold.
        request = request.suggest({"model.dropout": 0.0}, "sizing")
    settings = request.settings
    constants = optimizer_spec(settings.optimizer).defaults()
    rates = choose_rates(model, data, settings).as_flat()
    return request.fill({**constants, **rates, "batch.micro": settings.batch.size}, "sizing")


def _add_task_head(
    start: Architecture, data: TaskData, tokenizer: Tokenizer, request: Request
) -> Architecture:
    """Return the starting model's architecture with the task's head, and a card of its inputs."""
    settings = request.settings
    task = str(settings.task.name)
    length = settings.data.length
    text, pair, label = data.fields
    card = TaskCard(name=task, length=length, text=text, pair=pair, label=label)
    if writes_answers(task):
        card["max_answer"] = settings.task.max_answer
    if labels_single_texts(start, data, settings):
        if not request.is_given("data.length"):
            card["chunks"] = True
        if settings.task.probe:
            card["probed"] = True
    config = adapt_for_training(start, settings)
    config = config.replace_head(task=card, label_kind="single", predicts_order=False)
    if config.window:
        config = replace(config, length=max(config.length, length))
    config = task_spec(task).module.with_head(config, data)
    if start.head.labels and config.head.labels:
        if _can_keep_head(start, task, data):
            log.info("The model keeps its head and its labels.")
            config = config.replace_head(labels=start.head.labels, pooler=start.head.pooler)
        else:
            labels = _list_some(start.head.labels)
            log.info(f"A new head replaces the model's own, for {labels}.")
    if config.head.is_probed:
        config = read_as_published(config, tokenizer, str(settings.from_model))
    if config.origin.stock:
        class_for(config, str(settings.from_model))  # refuses a model without such a head
    return with_token_rows(with_classifier_ids(config, tokenizer), tokenizer)


def _can_keep_head(start: Architecture, task: str, data: TaskData) -> bool:
    """Tell whether the model's head is of the task's kind, and has all of the data's labels."""
    is_same_kind = task_spec(task_of(start)).module.head == task_spec(task).module.head
    known = {label.casefold() for label in start.head.labels}
    return is_same_kind and all(label.casefold() in known for label in data.labels)


def _fit_passes_to_memory(
    request: Request, config: Architecture, longest: int, hardware: Hardware
) -> tuple[Request, float]:
    """Choose the rows of a published model's passes, and return the bytes that training takes.

    `longest` is the length of the longest example.
    """
    real_length = {"data.length": max(_SHORTEST_ROW, longest)}
    settings = updated(request.settings, real_length)
    if hardware.is_accelerator:
        room: float = hardware.free_memory()
    else:
        state = peak_memory(settings, config, 0, precision=hardware.precision, compiled=False)
        room = 1.2 * state + _CPU_ACTIVATIONS  # the factor offsets the margin that is kept free
    rows = count_fitting_rows(
        settings,
        config,
        room,
        precision=hardware.precision,
        compiled=False,
        processes=hardware.group.world_size,
    )
    passes = {"batch.micro": max(1, rows)} | rows_per_pass(config, settings, ["eval.batch"])
    request = request.suggest(passes, "hardware")
    return request, estimate_run_memory(updated(request.settings, real_length), config, hardware)


def _describe_plan(
    settings: Settings, data: TaskData, hardware: Hardware, memory: float | None
) -> str:
    task = f"Task      {settings.task.name}: {_describe_split(data, settings.task.folds)}"
    if data.labels:
        task += f"; labels {_list_some(data.labels)}"
    lines = [
        f"Budget    {settings.budget} on {hardware}",
        task,
        describe_training(settings, memory),
        f"Updates   {counted(settings.batch.size, 'row')} each, {settings.optimizer.name} at "
        f"{settings.optimizer.lr:g}, dropout {settings.model.dropout:g}",
    ]
    return "\n".join(lines)


def _describe_split(data: TaskData, folds: int) -> str:
    rows = len(data.labelled)
    if folds > 1:
        return f"{counted(rows, 'example')}, cross-validated in {folds} folds and then all learnt"
    return f"{counted(len(data.train), 'example')}, {rows - len(data.train):,} held out"


def _list_some(labels: tuple[str, ...]) -> str:
    return ", ".join(labels[:_LABELS_SHOWN])
