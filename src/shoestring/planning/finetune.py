"""Working out a fine-tuning run: the data, the head, and rates that suit the model's weights."""

import logging
from dataclasses import replace
from statistics import fmean

import numpy as np
import torch

from shoestring.distributed.device import Hardware
from shoestring.errors import InputError
from shoestring.hub.lora import with_token_rows
from shoestring.hub.stock import class_for
from shoestring.hub.tokenizer import with_classifier_ids
from shoestring.models.base import Model
from shoestring.optim.base import ADAMW_LR
from shoestring.optim.build import optimizer_spec
from shoestring.optim.muon import MUON
from shoestring.planning.folds import choose_folds
from shoestring.planning.memory import micro_batch_for, peak_memory, require_memory, run_memory
from shoestring.planning.plan import Planned
from shoestring.planning.pretrain import decided_by
from shoestring.planning.published import (
    as_trained,
    describe_start,
    kept_by,
    open_start,
    rows_per_pass,
)
from shoestring.settings.architecture import Architecture
from shoestring.settings.designs import DESIGNS
from shoestring.settings.head import TaskCard
from shoestring.settings.keys import Flat, updated
from shoestring.settings.request import Request
from shoestring.settings.schema import Settings
from shoestring.settings.usage import recording
from shoestring.tables.examples import TaskData
from shoestring.tasks.base import fitting_eval_batch, task_of, task_spec
from shoestring.tasks.classification import SequenceTask
from shoestring.tasks.data_module import FinetuneDataModule
from shoestring.tokenizer.tokenizer import Tokenizer
from shoestring.utils.console import muting_log
from shoestring.utils.plugins import require
from shoestring.utils.units import clamp, counted, power_of_two, rounded

log = logging.getLogger(__name__)

_CPU_ACTIVATIONS = 1e9  # bytes. Larger passes are no faster
_LEAST_TOKENS = 256  # in an update
_STEP = 1.25e-3  # of a weight's size, at BERT's width: its usual 5e-5
_SMALL_WIDTH, _FEW_EXAMPLES, _WHOLE_DOCUMENT = 256, 2000, 8192


def plan_finetuning(request: Request, hardware: Hardware) -> Planned[str]:
    name, spec = request.settings.from_model, task_spec(request.settings.task.name)
    if name is None:
        raise InputError("A task needs a model to start from. Use `shoestring finetune MODEL`.")
    model, tokenizer = open_start(request, hardware)
    request = fitted_to_task(request, model.config, name)
    config, tokenizer = spec.module.with_tokens(model.config, tokenizer, request.settings)
    data = spec.load(request.settings, tokenizer)
    limits = (
        spec.module.limits(data, tokenizer, config, request.settings) if spec.follows_data else {}
    )
    usual = {k: v for k, v in {**spec.defaults, **limits}.items() if k not in request.given}
    request = request.fixing(usual | _for_a_small_encoder(model, data, request))
    request = request.fixing(_for_a_published_model(config, data, tokenizer, request))
    choices = {"batch.micro": request.settings.batch.size} | _rates(model, data, request.settings)
    in_use = {"device": hardware.setting, "precision": hardware.precision}
    settings = updated(request.filled(choices), in_use)
    config = _architecture(config, data, tokenizer, settings)
    require_memory(settings, config, hardware)
    if hardware.is_accelerator and "eval.batch" not in request.given:
        settings = updated(settings, {"eval.batch": fitting_eval_batch(config, settings, hardware)})
    data_module = FinetuneDataModule(data, tokenizer, config, settings)
    folds = choose_folds(request, settings, data, config, data_module.lengths, hardware)
    if folds != settings.task.folds:
        settings = updated(settings, {"task.folds": folds})
        with muting_log():
            data_module = FinetuneDataModule(data, tokenizer, config, settings)
    passes, memory = _passes(settings, config, data_module.longest, request, hardware)
    settings = updated(settings, passes)
    labels = ", ".join(data.labels[:12])
    description = (
        f"Budget    {settings.budget} on {hardware}\n"
        f"Task      {settings.task.name}: {_describe_split(data, folds)}"
        f"{labels and '; labels '}{labels}\n{describe_start(settings, memory)}\n"
        f"Updates   {counted(settings.batch.size, 'row')} each, {settings.optimizer.name} at "
        f"{settings.optimizer.lr:g}, dropout {settings.model.dropout:g}"
    )
    return Planned(settings, config, data_module, data.identity, description)


def _describe_split(data: TaskData, folds: int) -> str:
    rows = len(data.labelled)
    if folds > 1:
        return f"{counted(rows, 'example')}, cross-validated in {folds} folds and then all learnt"
    return f"{counted(len(data.train), 'example')}, {rows - len(data.train):,} held out"


def _architecture(
    start: Architecture, data: TaskData, tokenizer: Tokenizer, settings: Settings
) -> Architecture:
    (text, pair, label), task, length = data.fields, str(settings.task.name), settings.data.length
    card = TaskCard(name=task, length=length, text=text, pair=pair, label=label)
    if task_spec(task).module.head == "text":
        card["max_answer"] = settings.task.max_answer
    config = as_trained(start, settings)
    config = config.replace_head(task=card, label_kind="single", predicts_order=False)
    config = replace(config, length=max(config.length, length)) if config.window else config
    config = task_spec(task).module.with_head(config, data)
    if start.head.labels and config.head.labels:
        is_alike = task_spec(task_of(start)).module.head == task_spec(task).module.head
        known = {label.casefold() for label in start.head.labels}
        if is_alike and known >= {label.casefold() for label in data.labels}:
            log.info("The model keeps its head and its labels.")
            config = config.replace_head(labels=start.head.labels)
        else:
            log.info(
                f"A new head replaces the model's own, for {', '.join(start.head.labels[:12])}."
            )
    if config.origin.stock:
        class_for(config, str(settings.from_model))
    return with_token_rows(with_classifier_ids(config, tokenizer), tokenizer)


def _passes(
    settings: Settings, config: Architecture, longest: int, request: Request, hardware: Hardware
) -> tuple[Flat, float | None]:
    """How many rows of a published model fit in a pass, and the bytes that training then takes."""
    if not (config.origin.is_published or config.origin.stock):
        return {}, None
    with recording(None):
        sized = updated(settings, {"data.length": max(3, longest)})
        bare = peak_memory(sized, config, 0, precision=hardware.precision, compiled=False)
        rows = micro_batch_for(
            sized,
            config,
            hardware.free_memory() if hardware.is_accelerator else 1.2 * bare + _CPU_ACTIVATIONS,
            precision=hardware.precision,
            compiled=False,
            processes=hardware.group.world_size,
        )
        passes = {"batch.micro": max(1, rows)} | rows_per_pass(config, sized, ["eval.batch"])
        passes = {key: value for key, value in passes.items() if key not in request.given}
        return passes, run_memory(updated(sized, passes), config, hardware)


def fitted_to_task(request: Request, config: Architecture, name: str) -> Request:
    """With the model's sizes, and a length that suits both."""
    spec = task_spec(task := str(request.settings.task.name))
    require(f"The task {task}", *spec.packages)
    spec.module.require_model(config, name, task)
    longest = 2**16 if config.positions == "relative" or config.window else config.length
    if request.given.get("data.length", 0) > longest:
        raise InputError(f"Setting data.length: {name} takes {longest} tokens at most.")
    usual = min(spec.length, longest if spec.may_outgrow_context else config.length)
    if config.window:  # its attention is local, so a whole document is like its passages
        usual = max(config.length, _WHOLE_DOCUMENT)
    defaults = {
        "data.length": (config.head.task or {}).get("length", usual),
        "batch.size": spec.batch_size,
    }
    card = config.head.task or {}
    if task == "chat":  # no answer that it learns is longer than a row
        length = request.given.get("data.length", defaults["data.length"])
        defaults["task.max_answer"] = max(length, request.settings.task.max_answer)
    elif "max_answer" in card and card["name"] != "chat":
        defaults["task.max_answer"] = card["max_answer"]
    defaults |= {key: value for key, value in spec.defaults.items() if key.startswith("task.")}
    chosen = {key: value for key, value in defaults.items() if key not in request.given}
    return request.fixing(chosen | decided_by(config, request))


def _for_a_published_model(
    config: Architecture, data: TaskData, tokenizer: Tokenizer, request: Request
) -> Flat:
    """With many short examples, the optimizer's step would cost as much as a small batch."""
    chosen: Flat = {}
    if config.origin.is_published:
        some = data.train[:: len(data.train) // 256 + 1]
        texts = [f"{example.text} {example.pair or ''}" for example in some]
        rows = tokenizer.encode_enough(texts, request.settings.data.length)
        size, chosen["optimizer.clip"] = request.settings.batch.size, 1.0
        writes = task_spec(request.settings.task.name).module.head == "text"
        is_small = size * fmean(map(len, rows)) < _LEAST_TOKENS and not writes
        if is_small and len(data.train) > _FEW_EXAMPLES:
            chosen["batch.size"] = 2 * size
    return {k: v for k, v in chosen.items() if k not in request.given} | kept_by(config, request)


def _for_a_small_encoder(model: Model, data: TaskData, request: Request) -> Flat:
    """One that minutes of pretraining made has far more to learn than BERT, and overfits sooner.

    docs/finetuning.md gives the measurements. Whatever the user gave stays.
    """
    config, module = model.config, task_spec(request.settings.task.name).module
    is_small = DESIGNS[config.design].transform_classifier and config.width <= _SMALL_WIDTH
    if not is_small or module.head_lr(config, data) is None:
        return {}
    has_pairs, has_few = data.fields.pair is not None, len(data.train) <= _FEW_EXAMPLES
    probes = (
        has_few and not has_pairs and not config.head.labels and issubclass(module, SequenceTask)
    )
    chosen: Flat = {"task.probe": probes, "task.mask_rate": 0.1}
    # A norm follows the table, so its size is arbitrary: pretraining leaves it from 0.05 to 15.
    size, decay = _size(model.table), {}
    if has_pairs:  # matching tokens takes many quick updates to learn
        matrix, table, head = 0.04, 0.03 * size, 0.004
        chosen = {"task.overlap": 3.0, "model.dropout": 0.0}
        decay = {"weight_decay": 0.25, "embedding_decay": 0.0, "head_decay": 0.0}
    elif probes and config.is_embedder:  # faster rates only lose what the probe found
        matrix, table, head = 0.00005, 0.002 * size, 0.00005
        chosen |= {"task.mask_rate": 0.0, "model.dropout": 0.0}
    else:  # few labels would move only the words that they hold, away from their likes
        matrix, table, head = 0.004, 0.03 * (min(1, size) if has_few else size), 0.002
        chosen["batch.size"] = power_of_two(clamp(16, len(data.train) / 128, 64))
        chosen |= {"model.dropout": 0.25} if has_few else {}
    if "optimizer.name" not in request.given:
        rates = {"embedding": table, "head": head, "vector": head}
        own: Flat = {f"{role}_scale": rounded(lr / matrix) for role, lr in rates.items()}
        own |= {"name": "muon", "lr": matrix, "tables": "rows", **decay}
        chosen |= MUON.defaults() | {f"optimizer.{key}": value for key, value in own.items()}
    return {key: value for key, value in chosen.items() if key not in request.given}


def _size(weight: torch.Tensor) -> float:
    return float(weight.detach().square().mean().sqrt())


def _rates(model: Model, data: TaskData, asked: Settings) -> Flat:
    """Each update moves a weight by a like share of its size, and more so in a narrow model."""
    task, optimizer = task_spec(asked.task.name), optimizer_spec(asked.optimizer)
    width = model.config.width
    share = _STEP * min(8, 768 / width) * task.lr_factor
    if optimizer.relative(asked.optimizer):
        return optimizer.defaults() | {"optimizer.lr": rounded(share)}
    matrices = [w for block in model.blocks() for w in block.parameters() if w.ndim == 2]
    adam = share * max(float(np.median([_size(each) for each in matrices])), 0.02)
    head = task.module.head_lr(model.config, data)
    rates = {
        "embedding": share * _size(model.table),
        "head": adam if head is None else head * share,
        "vector": adam,
    }
    lr = adam * width**0.5 / 3 if optimizer.spectral else adam * optimizer.lr / ADAMW_LR
    unit = lr if optimizer.spectral else adam
    scales = {f"optimizer.{role}_scale": rounded(rate / unit) for role, rate in rates.items()}
    return optimizer.defaults() | {"optimizer.lr": rounded(lr)} | scales
