"""Working out a fine-tuning run: the data, the head, and rates that suit the model's weights."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch

from shoestring.checkpoint.load_model import open_model
from shoestring.distributed.device import Hardware
from shoestring.errors import InputError
from shoestring.models.transformer import Transformer
from shoestring.planning.hyperparameters import is_relative
from shoestring.planning.memory import require_memory
from shoestring.planning.plan import Planned
from shoestring.planning.pretrain import decided_by
from shoestring.settings.architecture import Architecture
from shoestring.settings.keys import Flat, updated
from shoestring.settings.optimizers import USUAL, usual_for
from shoestring.settings.request import Request
from shoestring.settings.schema import Settings
from shoestring.tasks.data_module import FinetuneDataModule, identity_of, load_task
from shoestring.tasks.examples import TaskData
from shoestring.tasks.glue import GLUE
from shoestring.utils.plugins import require
from shoestring.utils.units import counted, rounded

_STEP = 1.25e-3  # of a weight's size, at BERT's width: its usual 5e-5
_WRITING = ("sni", "seq2seq")


def plan_finetuning(request: Request, hardware: Hardware) -> Planned:
    name = request.settings.from_model
    if name is None:
        raise InputError("A task needs a model to start from. Use `shoestring finetune MODEL`.")
    model, tokenizer = open_model(name)
    request = fitted_to_task(request, model.config, name)
    data = load_task(request.settings, tokenizer)
    choices = {"batch.micro": request.settings.batch.size} | _rates(model, data, request.settings)
    in_use = {"device": str(hardware.device), "precision": hardware.precision}
    settings = updated(request.filled(choices), in_use)
    config = _with_head(model.config, data, settings)
    require_memory(settings, config, hardware)
    held_out, labels = sum(map(len, data.valid.values())), ", ".join(data.labels[:12])
    description = (
        f"Budget    {settings.budget} on {hardware}\n"
        f"Task      {settings.task.name}: {counted(len(data.train), 'example')}, {held_out:,} held "
        f"out{labels and '; labels '}{labels}\n"
        f"Updates   {counted(settings.batch.size, 'row')} each, {settings.optimizer.name} at "
        f"{settings.optimizer.lr:g}, dropout {settings.model.dropout:g}"
    )
    data_module = FinetuneDataModule(data, tokenizer, config, settings)
    return Planned(settings, description, data_module, identity_of(data), config)


def fitted_to_task(request: Request, config: Architecture, name: str) -> Request:
    """With the model's sizes, and a length that suits both."""
    task = request.settings.task.name
    require(f"The task {task}", *(["rouge_score"] if task in _WRITING else ["sklearn", "scipy"]))
    if task in _WRITING and (config.family == "encoder" or not config.token_head):
        raise InputError(f"{name} cannot write text, as {task} needs. Name a seq2seq or gpt model.")
    usual = 1024 if task == "sni" else 128 if task in GLUE else 512
    longest = 2**16 if config.positions == "relative" else config.length
    if request.given.get("data.length", 0) > longest:
        raise InputError(f"Setting data.length: {name} takes {longest} tokens at most.")
    usual = min(usual, longest if task == "sni" else config.length)
    open_choices = {"data.length": (config.task or {}).get("length", usual)}
    open_choices |= {"batch.size": 8} if task in _WRITING else {}
    chosen = {key: value for key, value in open_choices.items() if key not in request.given}
    return request.fixing(chosen | decided_by(config, request))


def _with_head(source: Architecture, data: TaskData, settings: Settings) -> Architecture:
    card = {"name": settings.task.name, "length": settings.data.length, **data.fields._asdict()}
    changes: dict[str, Any] = {"dropout": settings.model.dropout, "task": card, "order_head": False}
    if data.kind != "seq2seq":
        is_modern = source.design == "modernbert"
        changes |= {
            "labels": data.labels or (str(data.fields.label),),
            "token_head": False,
            "head_transform": is_modern,
            "pooler": source.family != "decoder" and not is_modern,
        }
    return replace(source, **changes)


@torch.no_grad()
def _rates(model: Transformer, data: TaskData, asked: Settings) -> Flat:
    """Each update moves a weight by a like share of its size, and more so in a narrow model."""
    usual, width = usual_for(asked.optimizer.name), model.config.width
    share = _STEP * min(8, 768 / width) / (2 if asked.task.name == "sni" else 1)
    if is_relative(asked):
        return usual.as_settings() | {"optimizer.lr": rounded(share)}
    matrices = [w for block in model.blocks() for w in block.parameters() if w.ndim == 2]
    size = float(np.median([w.square().mean().sqrt() for w in matrices]))
    adam = share * max(size, 0.02)
    table = float(model.embedding.tokens.weight.square().mean().sqrt())
    head = adam if data.kind == "seq2seq" else 0.16 * share  # a fresh one has far to go
    if data.kind == "regress":
        numbers = np.array([example.target for example in data.train])
        spread = np.sqrt(np.mean(numbers**2)) if model.config.family == "decoder" else numbers.std()
        head *= float(spread) or 1.0
    is_muon = asked.optimizer.name == "muon"
    lr = adam * width**0.5 / 3 if is_muon else adam * usual.lr / USUAL["adamw"].lr
    rates = {"embedding": share * table, "head": head, "vector": adam}
    scales = {
        f"optimizer.{k}_scale": rounded(v / (lr if is_muon else adam)) for k, v in rates.items()
    }
    return usual.as_settings() | {"optimizer.lr": rounded(lr)} | scales
