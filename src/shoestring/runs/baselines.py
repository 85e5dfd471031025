"""Scoring a fine-tuning run's baselines: off the clock, once its model is safely written."""

import logging
import math
import signal
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from shoestring.distributed.group import SINGLE_PROCESS
from shoestring.engine.evaluate import evaluate
from shoestring.engine.out_of_memory import within_memory
from shoestring.events import ScoresJSON
from shoestring.models.base import Model
from shoestring.models.init import inherited, init_model
from shoestring.runs.deadline import Deadline
from shoestring.runs.identity import require_same_inputs
from shoestring.runs.setup import RunContext
from shoestring.scoring.baselines import SECONDS, keep_error_of
from shoestring.scoring.metrics import average_folds
from shoestring.store.load_model import open_model, pin_base, starting_model
from shoestring.tables.examples import TaskData
from shoestring.tasks.base import FinetuneTask, task_spec
from shoestring.tasks.data_module import FinetuneDataModule
from shoestring.utils.signals import Control, failing_after

log = logging.getLogger(__name__)

_MOST_SECONDS = 3 * SECONDS  # a baseline keeps its own time, so this is for a machine under load
_SPARE_SECONDS = 3.0  # before a deadline, since a library's call cannot be cut short

# By the data's identity, since the runs of a comparison or of several seeds share their rows.
_known: dict[tuple[str, object], ScoresJSON] = {}


class Scored(NamedTuple):
    """Held-out rows that the model was scored on: those of a run, or of one fold."""

    data_module: FinetuneDataModule
    examples: int  # which a deadline may have made fewer than all


class Baselines(NamedTuple):
    scores: dict[str, ScoresJSON]
    missing: list[str]  # the names of those that failed, or that there was no time for


def score_baselines(
    context: RunContext,
    module: FinetuneTask,
    parts: Sequence[Scored],
    evaluation_seconds: float,
    deadline: Deadline | None,
    control: Control,
) -> Baselines:
    """Score each baseline on the same rows as the model, until a stop is requested."""
    spec = task_spec(context.settings.task.name)
    context = context._replace(settings=module.settings)  # with the eval.batch that fitted
    jobs: dict[str, Callable[[Scored, float], ScoresJSON | None]] = {
        name: partial(_score_simple, baseline, module) for name, baseline in spec.baselines.items()
    }
    jobs.setdefault("before", partial(_score_untuned, context))
    found = Baselines({}, [])
    for name, job in jobs.items():
        allowed = _MOST_SECONDS
        if name == "before":  # which takes about as long as the model's own evaluation
            allowed = max(SECONDS, 2 * evaluation_seconds + SECONDS / 2)
        scores = []
        try:
            for part in parts:
                if control.stop_requested:
                    return found
                scores.append(_run_in_time(partial(job, part), allowed, deadline))
        except Exception as error:  # whatever it is, the run has succeeded
            log.warning(f"Skipping the baseline '{name}': {str(error) or repr(error)}")
            found.missing.append(name)
            continue
        if complete := [keep_error_of(spec.metric, each) for each in scores if each]:
            found.scores[name] = average_folds(complete)
    return found


def _run_in_time(
    job: Callable[[float], ScoresJSON | None], allowed: float, deadline: Deadline | None
) -> ScoresJSON | None:
    """Give a job the moment by which it must end, and raise TimeoutError if it does not."""
    left = deadline.seconds_left() - _SPARE_SECONDS if deadline else math.inf
    if left <= 0:
        raise TimeoutError("--deadline leaves no time.")
    limit = "--deadline leaves" if left < allowed else "it may take"
    allowed = min(allowed, left)
    try:
        with _at_most(allowed):
            return job(time.monotonic() + allowed)
    except TimeoutError:
        raise TimeoutError(f"{limit} only {allowed:.0f} s.") from None


def _at_most(seconds: float) -> AbstractContextManager[None]:
    """A process has one alarm, so one that the calling program has set is left alone."""
    is_taken = hasattr(signal, "getitimer") and signal.getitimer(signal.ITIMER_REAL)[0] > 0
    return nullcontext() if is_taken else failing_after(seconds, TimeoutError())


def _score_simple(
    baseline: Callable[[TaskData], ScoresJSON], module: FinetuneTask, part: Scored, _until: float
) -> ScoresJSON:
    data = part.data_module.as_scored(module, part.examples)
    key = (data.identity, baseline)
    if key not in _known:
        _known[key] = baseline(data)
    return _known[key]


def _score_untuned(context: RunContext, part: Scored, until: float) -> ScoresJSON | None:
    """Score the model that the run started from, or return None if it lacks the task's head."""
    folder, settings, _, hardware = context
    require_same_inputs(folder, settings, ["from_model"])
    with hardware.fork_rng():
        model = _open_untuned(context)
    if model is None:
        return None
    module = part.data_module.scorer(model, settings)
    alone = replace(hardware, group=SINGLE_PROCESS)

    def in_time() -> Iterator[tuple[Any, int]]:
        for batch in part.data_module.batches_as_scored(module, part.examples):
            if time.monotonic() > until:  # where there is no alarm signal
                raise TimeoutError
            yield batch

    def score() -> ScoresJSON:
        return evaluate(module.to(alone.device), in_time(), alone).as_json()

    return within_memory("the baseline 'before'", score, alone, module)


def _open_untuned(context: RunContext) -> Model | None:
    """Read the starting model again, since a resumed run never held it."""
    folder, settings = context.folder, context.settings
    config = folder.read_architecture().replace_origin(lora=None)
    if config.origin.stock:
        stock = starting_model(config, settings, folder)
        return None if config.head.labels and stock.fresh else stock
    start = open_model(pin_base(folder, str(settings.from_model)), quiet=True)[0]
    if config.head.labels and not start.config.head.labels:
        return None
    model = init_model(config)
    lacks_a_head = model.load_state_dict(inherited(config, start), strict=False).missing_keys
    return None if lacks_a_head else model
