"""Scoring a fine-tuning run's baselines: off the clock, once its model is safely written."""

import logging
import signal
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import cache, partial
from typing import Any, NamedTuple

from safetensors.torch import load_file

from shoestring.distributed.group import SINGLE_PROCESS
from shoestring.engine.evaluate import evaluate
from shoestring.engine.out_of_memory import within_memory
from shoestring.events import ScoresJSON
from shoestring.models.base import Model
from shoestring.models.init import inherited, init_model
from shoestring.runs.deadline import Deadline
from shoestring.runs.identity import require_same_inputs
from shoestring.runs.probe import score_head
from shoestring.runs.setup import RunContext, open_untrained
from shoestring.scoring.baseline_jobs import BaselineScores, run_baseline_jobs
from shoestring.scoring.baselines import SECONDS
from shoestring.store.load_model import open_model, pin_base, starting_model
from shoestring.tables.examples import Encoded, TaskData
from shoestring.tasks.base import FinetuneTask, task_spec
from shoestring.tasks.classification import SequenceTask
from shoestring.tasks.data_module import FinetuneDataModule
from shoestring.tasks.frozen import FrozenEncoder, LinearHead, sample_rows
from shoestring.utils.signals import Control, failing_after
from shoestring.utils.units import counted

log = logging.getLogger(__name__)

_MOST_SECONDS = 3 * SECONDS  # a baseline keeps its own time, so this is for a machine under load
_SPARE_SECONDS = 3.0  # before a deadline, since a library's call cannot be cut short

KnownBaselines = dict[
    tuple[str, object], ScoresJSON | None
]  # by the data's identity and the baseline


class Scored(NamedTuple):
    """Held-out rows that the model was scored on: those of a run, or of one fold."""

    data_module: FinetuneDataModule
    examples: int  # which a deadline may have made fewer than all
    frozen: ScoresJSON | None = None  # that baseline's scores on them, if the run has found those


def score_baselines(
    context: RunContext,
    module: FinetuneTask,
    parts: Sequence[Scored],
    evaluation_seconds: float,
    deadline: Deadline | None,
    control: Control,
    known: KnownBaselines,
) -> BaselineScores:
    """Score each baseline on the same rows as the model, until a stop is requested."""
    spec = task_spec(context.settings.task.name)
    context = context._replace(settings=module.settings)  # with the eval.batch that fitted
    scorers: dict[str, Callable[[Scored, float], ScoresJSON | None]] = {
        name: partial(_score_simple, baseline, module, known)
        for name, baseline in spec.baselines.items()
    }
    open_untuned = cache(partial(_open_untuned, context))  # once, for all the folds
    if isinstance(module, SequenceTask) and not module.model.config.family_spec.generates:
        scorers["frozen"] = partial(_score_frozen, context, cache(partial(_open_frozen, context)))
    scorers.setdefault("before", partial(_score_untuned, context, open_untuned))
    jobs = {}
    for name, score in scorers.items():
        allowed = _MOST_SECONDS
        if name in ("before", "frozen"):  # each about as long as the model's own evaluation
            allowed = max(SECONDS, 2 * evaluation_seconds + SECONDS / 2)
        jobs[name] = [
            partial(_run_in_time, partial(score, part), allowed, deadline) for part in parts
        ]
    return run_baseline_jobs(jobs, spec.metric, lambda: control.stop_requested)


def _run_in_time(
    job: Callable[[float], ScoresJSON | None], allowed: float, deadline: Deadline | None
) -> ScoresJSON | None:
    """Give a job the moment by which it must end, and raise TimeoutError if it does not."""
    limit = "it may take"
    if deadline:
        left = deadline.seconds_left() - _SPARE_SECONDS
        if left <= 0:
            raise TimeoutError("--deadline leaves no time.")
        if left < allowed:
            limit = "--deadline leaves"
            allowed = left
    try:
        with _time_limit(allowed):
            return job(time.monotonic() + allowed)
    except TimeoutError:
        raise TimeoutError(f"{limit} only {allowed:.0f} s.") from None


def _time_limit(seconds: float) -> AbstractContextManager[None]:
    """Return a context that raises TimeoutError after so long, if the process's alarm is free."""
    if hasattr(signal, "getitimer") and signal.getitimer(signal.ITIMER_REAL)[0] > 0:
        return nullcontext()  # the calling program has set it
    return failing_after(seconds, TimeoutError())


def _score_simple(
    baseline: Callable[[TaskData], ScoresJSON | None],
    module: FinetuneTask,
    known: KnownBaselines,
    part: Scored,
    _until: float,
) -> ScoresJSON | None:
    """Score a baseline that needs no model, unless its scores on these rows are known."""
    data = part.data_module.as_scored(module, part.examples)
    key = (data.identity, baseline)
    if key not in known:
        known[key] = baseline(data)
    return known[key]


def _score_frozen(
    context: RunContext, open_frozen: Callable[[], FrozenEncoder], part: Scored, until: float
) -> ScoresJSON:
    """Score a linear model on the starting model's vectors: the run's own probe, or a new one."""
    if part.frozen:
        return part.frozen
    encoder = open_frozen()
    layer = encoder.module.model.output_layer
    head = LinearHead(layer.weight.detach().cpu(), layer.bias.detach().cpu())
    if not context.folder.head.exists():
        examples = part.data_module.training_rows
        rows = _embed_until(encoder, sample_rows(examples), time.monotonic() + SECONDS / 4)
        if rows is not None:
            log.info(f"For lack of time, the baseline 'frozen' learns only {counted(rows, 'row')}.")
        head = encoder.fit_head(examples)
    held_out = part.data_module.rows_as_scored(encoder.module, part.examples)
    if _embed_until(encoder, [each for rows in held_out.values() for each in rows], until):
        raise TimeoutError  # where there is no alarm signal
    return score_head(encoder, head, held_out, context)


def _embed_until(encoder: FrozenEncoder, examples: list[Encoded], until: float) -> int | None:
    """Embed the examples. If the time ends first, stop and return how many have a vector."""
    for _ in encoder.embed(examples):
        if time.monotonic() > until and (rows := encoder.count_embedded(examples)) < len(examples):
            return rows
    return None


def _open_frozen(context: RunContext) -> FrozenEncoder:
    """Load the model that the run started from, with the head of its probe if it had one."""
    model = open_untrained(context)
    if context.folder.head.exists():
        model.load_state_dict(load_file(context.folder.head), strict=False)
    assert isinstance(context.data_module, FinetuneDataModule)
    module = context.data_module.scorer(model, context.settings)
    assert isinstance(module, SequenceTask)
    return FrozenEncoder(module, replace(context.hardware, precision="fp32"))


def _score_untuned(
    context: RunContext, open_untuned: Callable[[], Model | None], part: Scored, until: float
) -> ScoresJSON | None:
    """Score the model that the run started from, or return None if it lacks the task's head."""
    model = open_untuned()
    if model is None:
        return None
    module = part.data_module.scorer(model, context.settings)
    alone = replace(context.hardware, group=SINGLE_PROCESS)

    def in_time() -> Iterator[tuple[Any, int]]:
        for batch in part.data_module.batches_as_scored(module, part.examples):
            if time.monotonic() > until:  # where there is no alarm signal
                raise TimeoutError
            yield batch

    def score() -> ScoresJSON:
        return evaluate(module.to(alone.device), in_time(), alone).as_json()

    return within_memory("the baseline 'before'", score, alone, module)


def _open_untuned(context: RunContext) -> Model | None:
    """Load the model that the run started from, or return None if it lacks the task's head."""
    folder, settings, _, hardware = context
    require_same_inputs(folder, settings, ["from_model"])
    config = folder.read_architecture().replace_origin(lora=None)
    with hardware.fork_rng():
        if config.origin.stock:
            stock = starting_model(config, settings, folder)
            if config.head.labels and stock.fresh:
                return None
            return stock
        start, _ = open_model(pin_base(folder, str(settings.from_model)), quiet=True)
        if config.head.labels and not start.config.head.labels:
            return None
        model = init_model(config)
        if model.load_state_dict(inherited(config, start), strict=False).missing_keys:
            return None
        return model
