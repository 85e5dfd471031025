"""Working out a fine-tuning run: the data, the head, and rates that suit the model's weights."""

from dataclasses import replace

import numpy as np
import torch

from shoestring.checkpoint.load_model import open_model
from shoestring.distributed.device import Hardware
from shoestring.errors import InputError
from shoestring.models.transformer import Transformer
from shoestring.optim.base import ADAMW_LR
from shoestring.optim.build import optimizer_spec
from shoestring.optim.muon import MUON
from shoestring.planning.memory import require_memory
from shoestring.planning.plan import Planned
from shoestring.planning.pretrain import decided_by
from shoestring.settings.architecture import DESIGNS, Architecture, TaskCard
from shoestring.settings.keys import Flat, updated
from shoestring.settings.request import Request
from shoestring.settings.schema import Settings
from shoestring.tasks.base import fitting_eval_batch, task_spec
from shoestring.tasks.classification import SequenceTask
from shoestring.tasks.data_module import FinetuneDataModule
from shoestring.tasks.examples import TaskData
from shoestring.utils.plugins import require
from shoestring.utils.units import clamp, counted, power_of_two, rounded

_STEP = 1.25e-3  # of a weight's size, at BERT's width: its usual 5e-5
_SMALL_WIDTH, _FEW_EXAMPLES, _WHOLE_DOCUMENT = 256, 2000, 8192


def plan_finetuning(request: Request, hardware: Hardware) -> Planned[str]:
    name, spec = request.settings.from_model, task_spec(request.settings.task.name)
    if name is None:
        raise InputError("A task needs a model to start from. Use `shoestring finetune MODEL`.")
    model, tokenizer = open_model(name)
    request = fitted_to_task(request, model.config, name)
    data = spec.load(request.settings, tokenizer)
    request = request.fixing(_for_a_small_encoder(model, data, request))
    choices = {"batch.micro": request.settings.batch.size} | _rates(model, data, request.settings)
    in_use = {"device": hardware.setting, "precision": hardware.precision}
    settings = updated(request.filled(choices), in_use)
    text, pair, label = data.fields
    task, length = str(settings.task.name), settings.data.length
    card = TaskCard(name=task, length=length, text=text, pair=pair, label=label)
    config = replace(model.config, dropout=settings.model.dropout, task=card, order_head=False)
    config = replace(config, length=max(config.length, length)) if config.window else config
    config = spec.module.with_head(config, data)
    require_memory(settings, config, hardware)
    if hardware.is_accelerator and "eval.batch" not in request.given:
        settings = updated(settings, {"eval.batch": fitting_eval_batch(config, settings, hardware)})
    held_out, labels = sum(map(len, data.valid.values())), ", ".join(data.labels[:12])
    description = (
        f"Budget    {settings.budget} on {hardware}\n"
        f"Task      {settings.task.name}: {counted(len(data.train), 'example')}, {held_out:,} held "
        f"out{labels and '; labels '}{labels}\n"
        f"Updates   {counted(settings.batch.size, 'row')} each, {settings.optimizer.name} at "
        f"{settings.optimizer.lr:g}, dropout {settings.model.dropout:g}"
    )
    data_module = FinetuneDataModule(data, tokenizer, config, settings)
    return Planned(settings, config, data_module, data.identity, description)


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
        "data.length": (config.task or {}).get("length", usual),
        "batch.size": spec.batch_size,
    }
    chosen = {key: value for key, value in defaults.items() if key not in request.given}
    return request.fixing(chosen | decided_by(config, request))


def _for_a_small_encoder(model: Transformer, data: TaskData, request: Request) -> Flat:
    """One that minutes of pretraining made has far more to learn than BERT, and overfits sooner.

    docs/finetuning.md gives the measurements. Whatever the user gave stays.
    """
    config, module = model.config, task_spec(request.settings.task.name).module
    is_small = DESIGNS[config.design].transform_classifier and config.width <= _SMALL_WIDTH
    if not is_small or module.head_lr(config, data) is None:
        return {}
    has_pairs, has_few = data.fields.pair is not None, len(data.train) <= _FEW_EXAMPLES
    probes = has_few and not has_pairs and not config.labels and issubclass(module, SequenceTask)
    chosen: Flat = {"task.probe": probes, "task.mask_rate": 0.1}
    # A norm follows the table, so its size is arbitrary: pretraining leaves it from 0.05 to 15.
    size, decay = _size(model.embedding.tokens.weight), {}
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


def _rates(model: Transformer, data: TaskData, asked: Settings) -> Flat:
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
        "embedding": share * _size(model.embedding.tokens.weight),
        "head": adam if head is None else head * share,
        "vector": adam,
    }
    lr = adam * width**0.5 / 3 if optimizer.spectral else adam * optimizer.lr / ADAMW_LR
    unit = lr if optimizer.spectral else adam
    scales = {f"optimizer.{role}_scale": rounded(rate / unit) for role, rate in rates.items()}
    return optimizer.defaults() | {"optimizer.lr": rounded(lr)} | scales
