"""Fine-tuning's batch, rates and regularization. docs/fine-tuning.md gives the measurements."""

from statistics import fmean

import numpy as np
import torch

from shoestring.models.base import Model
from shoestring.optim.base import ADAMW_LR
from shoestring.optim.build import optimizer_spec
from shoestring.optim.muon import MUON
from shoestring.planning.choices import DecayChoices, RateChoices, RoleRates
from shoestring.planning.hyperparameters import BERT_WIDTH
from shoestring.planning.uses import writes_answers
from shoestring.settings.designs import DESIGNS
from shoestring.settings.keys import Flat
from shoestring.settings.request import Request
from shoestring.settings.schema import Settings
from shoestring.tables.examples import TaskData
from shoestring.tasks.base import task_spec
from shoestring.tokenizer.tokenizer import Tokenizer
from shoestring.utils.units import clamp, power_of_two, rounded

_LEAST_TOKENS = 256  # in an update
_MEASURED_EXAMPLES = 256  # whose mean length stands for all
_STEP = 1.25e-3  # of a weight's size, at BERT's width: its usual 5e-5
_LEAST_WEIGHT_SIZE = 0.02
_SMALL_WIDTH = 256
_FEW_EXAMPLES = 2000
# Of the usual rate, for a published encoder. Faster ones lose what its linear head has found.
_PROBED_FEW = 0.35
_PROBED_MANY = 0.7
_PAIR_DECAYS = DecayChoices(weight_decay=0.25, head_decay=0.0, embedding_decay=0.0)


def suggest_for_published_model(data: TaskData, tokenizer: Tokenizer, settings: Settings) -> Flat:
    """Return the usual clipping and, for many short examples, twice the batch.

    With those, the optimizer's step would cost as much as a small batch's passes.
    """
    suggested: Flat = {"optimizer.clip": 1.0}
    if len(data.train) <= _FEW_EXAMPLES or writes_answers(settings.task.name):
        return suggested
    sample = data.train[:: len(data.train) // _MEASURED_EXAMPLES + 1]
    texts = [f"{example.text} {example.pair or ''}" for example in sample]
    mean_length = fmean(len(ids) for ids in tokenizer.encode_enough(texts, settings.data.length))
    if settings.batch.size * mean_length < _LEAST_TOKENS:
        suggested["batch.size"] = 2 * settings.batch.size
    return suggested


def suggest_for_small_encoder(model: Model, data: TaskData, request: Request) -> Flat:
    """Return the settings for an encoder that minutes of pretraining made, or none for another.

    Such a model has far more to learn than BERT, and overfits sooner.
    """
    config = model.config
    module = task_spec(request.settings.task.name).module
    is_small = DESIGNS[config.design].transform_classifier and config.width <= _SMALL_WIDTH
    if not is_small or module.head_lr(config, data) is None:
        return {}
    has_pairs = data.fields.pair is not None
    has_few = len(data.train) <= _FEW_EXAMPLES
    starts_as_probe = has_few and not config.head.labels and module.can_probe
    # A norm follows the table, so its size is arbitrary: pretraining leaves it from 0.05 to 15.
    table_size = _measure_rms(model.table)
    suggested: Flat
    if has_pairs:  # matching tokens takes many quick updates to learn
        suggested = {"task.overlap": 3.0, "model.dropout": 0.0}
        optimizer = _configure_muon(0.04, 0.03 * table_size, 0.004) | _PAIR_DECAYS.as_flat()
    elif starts_as_probe and config.is_embedder:  # faster rates only lose what the probe found
        suggested = {"task.probe": True, "task.mask_rate": 0.0, "model.dropout": 0.0}
        optimizer = _configure_muon(0.00005, 0.002 * table_size, 0.00005)
    else:
        batch_size = power_of_two(clamp(16, len(data.train) / 128, 64))
        suggested = {"task.probe": starts_as_probe, "task.mask_rate": 0.1, "batch.size": batch_size}
        if has_few:  # few labels would move only the words that they hold, away from their likes
            suggested["model.dropout"] = 0.25
            table_size = min(1, table_size)
        optimizer = _configure_muon(0.004, 0.03 * table_size, 0.002)
    if request.is_given("optimizer.name"):
        return suggested
    return suggested | optimizer


def _configure_muon(matrix_lr: float, embedding_lr: float, head_lr: float) -> Flat:
    """Return the settings for Muon at these rates. Norms and biases take the head's."""
    roles = RoleRates(embedding=embedding_lr, head=head_lr, vector=head_lr)
    rates = RateChoices.from_roles(matrix_lr, roles, unit=matrix_lr)
    kind = {"optimizer.name": "muon", "optimizer.tables": "rows"}
    return {**kind, **MUON.defaults(), **rates.as_flat()}


def choose_rates(model: Model, data: TaskData, settings: Settings) -> RateChoices:
    """Choose rates that move each weight by a like share of its size: more in a narrow model."""
    task = task_spec(settings.task.name)
    optimizer = optimizer_spec(settings.optimizer)
    width = model.config.width
    share = _STEP * min(8, BERT_WIDTH / width) * task.lr_factor
    if settings.task.probe and model.config.origin.is_published:
        share *= _PROBED_FEW if len(data.train) <= _FEW_EXAMPLES else _PROBED_MANY
    if optimizer.relative(settings.optimizer):
        return RateChoices(rounded(share))
    adam_lr = share * max(_measure_median_matrix(model), _LEAST_WEIGHT_SIZE)
    roles = RoleRates(embedding=share * _measure_rms(model.table), head=adam_lr, vector=adam_lr)
    head_factor = task.module.head_lr(model.config, data)
    if head_factor is not None:
        roles = roles._replace(head=head_factor * share)
    if optimizer.spectral:
        lr = adam_lr * width**0.5 / 3
        return RateChoices.from_roles(lr, roles, unit=lr)
    return RateChoices.from_roles(adam_lr * optimizer.lr / ADAMW_LR, roles, unit=adam_lr)


def _measure_median_matrix(model: Model) -> float:
    """Return the median, over the matrices of all blocks, of their root mean square."""
    weights = [weight for block in model.blocks() for weight in block.parameters()]
    return float(np.median([_measure_rms(weight) for weight in weights if weight.ndim == 2]))


def _measure_rms(weight: torch.Tensor) -> float:
    return float(weight.detach().square().mean().sqrt())
