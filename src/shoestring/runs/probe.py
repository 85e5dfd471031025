"""The first stage of fine-tuning a published encoder: embed the rows once, and fit linear heads.

It is on the clock. Each fit that follows starts from its head, and so from the frozen baseline.
"""

import logging
import math
import time
from dataclasses import asdict, dataclass, replace
from functools import partial

from shoestring.distributed.group import SINGLE_PROCESS
from shoestring.distributed.out_of_memory import reporting_shortage
from shoestring.engine.evaluate import evaluate
from shoestring.events import ScoresJSON, Usage
from shoestring.hub.folder import write_weights
from shoestring.planning.folds import count_tuned_folds, resize
from shoestring.protocols import FromSource
from shoestring.runs.setup import RunContext, open_untrained
from shoestring.settings.keys import updated
from shoestring.settings.schema import Settings
from shoestring.store.run_folder import VERSION, RunFolder
from shoestring.tables.examples import Encoded
from shoestring.tasks.classification import SequenceTask
from shoestring.tasks.data_module import FinetuneDataModule
from shoestring.tasks.frozen import FrozenEncoder, GivenLogits, LinearHead, sample_rows
from shoestring.tasks.probe import head_weights, straighten_head
from shoestring.utils.files import read_json, remove, sync, write_json
from shoestring.utils.signals import Control
from shoestring.utils.units import counted, format_duration

log = logging.getLogger(__name__)

_MOST_SHARE = 0.8  # of the budget, for embedding
_USUAL_SHARE = 0.3  # once there are enough rows for a good head
_ENOUGH_ROWS = 2000
_ENOUGH_PER_LABEL = 50
_LEAST_LEFT = 0.01  # of the budget
_LEAST_UPDATES = 10  # that are worth making
_TRAINING_OVER_EMBEDDING = {"seconds": 4, "flops": 3, "tokens": 1}  # the cost of a row
# One update that changes nothing, after which the run ends like any other.
_NO_TUNING = {"max_steps": 1, "optimizer.lr": 0, "batch.size": 1, "eval.every": None}


@dataclass(frozen=True)
class Probe:
    """What the stage cost and found. The run folder stores it, beside the heads."""

    usage: Usage
    rows: int  # that were embedded
    fold_scores: list[ScoresJSON]
    tuned_folds: int  # in which the budget allows tuning to be tried
    can_tune: bool

    def remaining(self, settings: Settings) -> Settings:
        """Return the settings with the budget that the stage has left."""
        budget = settings.required_budget()
        spent = getattr(self.usage, budget.unit)
        if not spent:
            return settings
        left = max(budget.size - spent, _LEAST_LEFT * budget.size)
        return settings.model_copy(update={"budget": resize(budget, left)})


def without_tuning(settings: Settings) -> Settings:
    """Return the settings of a last fit that only exports the probe."""
    return updated(settings, _NO_TUNING)


def fit_probe(context: RunContext, control: Control, most_seconds: float) -> Probe | None:
    """Fit and store the heads, unless an earlier start has. Return None if a stop comes first."""
    group = context.hardware.group
    alone = context._replace(hardware=replace(context.hardware, group=SINGLE_PROCESS))
    if not group.on_main(context.folder.probe.exists):
        group.on_main(reporting_shortage()(partial(_fit_and_store, alone, control, most_seconds)))
    return group.on_main(partial(_read_probe, context.folder))


def _read_probe(folder: RunFolder) -> Probe | None:
    if not folder.probe.exists():
        return None
    stored = read_json(folder.probe, VERSION)
    del stored["version"]
    return Probe(Usage(**stored.pop("usage")), **stored)


def _fit_and_store(context: RunContext, control: Control, most_seconds: float) -> None:
    """Embed what the budget allows, and write a head for each fold and for the last fit."""
    folder, settings, data_module, hardware = context
    assert isinstance(data_module, FinetuneDataModule)
    remove(folder.checkpoints)  # a stop during this stage leaves one of step 0, without a head
    module = data_module.scorer(open_untrained(context), settings)
    assert isinstance(module, SequenceTask)
    straighten_head(module.model)
    encoder = FrozenEncoder(module, hardware)
    examples = data_module.training_rows
    log.info("Embedding the rows with the frozen model, for a linear head.")
    start = time.perf_counter()
    rows, embedding = _embed_within_budget(encoder, examples, settings, control, most_seconds)
    if control.stop_requested:
        return
    folds = data_module.folds() if settings.task.folds > 1 else []
    fold_heads = [encoder.fit_head(fold.training_rows) for fold in folds]
    last_head = encoder.fit_head(examples)
    usage = replace(embedding, seconds=time.perf_counter() - start)
    _report(rows, len(examples), usage)

    _write_head(folder, module, last_head)
    scores = []
    for number, (fold, head) in enumerate(zip(folds, fold_heads, strict=True), 1):
        _write_head(folder.for_fold(number), module, head)
        scores.append(score_head(encoder, head, fold.rows_as_scored(module), context))
    epochs = _count_epochs_left(settings, usage, embedding, rows / len(examples))
    tuned_folds = count_tuned_folds(settings, epochs, embedding.flops)
    can_tune = epochs * len(examples) >= _LEAST_UPDATES * settings.batch.size
    if folds:
        can_tune = tuned_folds > 0
    probe = Probe(usage, rows, scores, tuned_folds, can_tune)
    write_json(folder.probe, {"version": VERSION} | asdict(probe))


def _embed_within_budget(
    encoder: FrozenEncoder,
    examples: list[Encoded],
    settings: Settings,
    control: Control,
    most_seconds: float,
) -> tuple[int, Usage]:
    """Embed all the examples, or as many as pay. Return their number, and what they cost."""
    budget = settings.required_budget()
    labels = encoder.module.model.config.head.labels
    enough = max(_ENOUGH_ROWS, _ENOUGH_PER_LABEL * len(labels))
    start = time.perf_counter()
    rows = 0
    usage = Usage()
    for batch_rows, cost in encoder.embed(sample_rows(examples)):
        rows += batch_rows
        usage = replace(usage + cost, seconds=time.perf_counter() - start)
        share = _USUAL_SHARE if rows >= enough else _MOST_SHARE
        is_spent = getattr(usage, budget.unit) >= share * budget.size
        if is_spent or usage.seconds >= most_seconds or control.stop_requested:
            break
    return rows, usage


def _report(rows: int, all_rows: int, usage: Usage) -> None:
    learnt = counted(rows, "row")
    if rows < all_rows:
        learnt += f" of {all_rows:,}, which is all that the budget allows"
    log.info(f"The linear head took {format_duration(usage.seconds)}, and learnt {learnt}.")


def _count_epochs_left(settings: Settings, spent: Usage, embedding: Usage, share: float) -> float:
    """Estimate the epochs of tuning that the budget still buys, from embedding a share of one."""
    budget = settings.required_budget()
    if budget.unit not in _TRAINING_OVER_EMBEDDING:
        return math.inf
    epoch = _TRAINING_OVER_EMBEDDING[budget.unit] * getattr(embedding, budget.unit) / share
    return (budget.size - getattr(spent, budget.unit)) / epoch


def _write_head(folder: RunFolder, module: SequenceTask, head: LinearHead) -> None:
    folder.head.parent.mkdir(parents=True, exist_ok=True)
    write_weights(folder.head, head_weights(module.model, head.weight, head.bias), {})
    sync(folder.head)


def score_head(
    encoder: FrozenEncoder,
    head: LinearHead,
    held_out: dict[str, list[Encoded]],
    context: RunContext,
) -> ScoresJSON:
    """Score a linear head on the held-out rows of each source, as the task scores a model."""
    batches: list[tuple[object, int]] = []
    for source, examples in held_out.items():
        batch = encoder.logits(head, examples)
        if len(held_out) > 1:
            batches.append((FromSource(source, batch), len(examples)))
        else:
            batches.append((batch, len(examples)))
    alone = replace(context.hardware, group=SINGLE_PROCESS)
    return evaluate(GivenLogits(encoder.module), batches, alone).as_json()
