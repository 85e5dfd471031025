"""Scoring a fine-tuning run's baselines: off the clock, once its model is safely written."""

import logging
import math
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

from shoestring.checkpoint.load_model import open_model, starting_model
from shoestring.distributed.group import SINGLE_PROCESS
from shoestring.engine.evaluate import evaluate
from shoestring.engine.out_of_memory import within_memory
from shoestring.events import ScoresJSON
from shoestring.models.base import Model
from shoestring.models.init import inherited, init_model
from shoestring.models.train_module import TrainModule
from shoestring.runs.deadline import Deadline
from shoestring.runs.identity import require_same_inputs
from shoestring.runs.setup import RunContext
from shoestring.settings.architecture import Architecture
from shoestring.settings.schema import Settings
from shoestring.tasks.base import FinetuneTask, task_spec
from shoestring.tasks.baselines import SECONDS
from shoestring.tasks.data_module import FinetuneDataModule
from shoestring.tasks.examples import TaskData
from shoestring.utils.signals import Control, failing_after

log = logging.getLogger(__name__)

_MOST_SECONDS = 3 * SECONDS  # a baseline keeps its own time, so this is for a machine under load
_SPARE_SECONDS = 3.0  # before a deadline, since a library's call cannot be cut short

# Of the latest data alone, which all the runs of a comparison share.
_known: dict[tuple[str, object], ScoresJSON] = {}


def score_baselines(
    context: RunContext,
    module: TrainModule,
    examples: int,
    evaluation_seconds: float,
    deadline: Deadline | None,
    control: Control,
) -> dict[str, ScoresJSON]:
    """On the rows of the final evaluation, which scored that many. One that fails is left out."""
    data_module, spec = context.data_module, task_spec(context.settings.task.name)
    assert isinstance(data_module, FinetuneDataModule) and isinstance(module, FinetuneTask)

    def simple(baseline: Callable[[TaskData], ScoresJSON], _until: float) -> ScoresJSON:
        data = data_module.as_scored(module, examples)
        if (key := (data.identity, baseline)) not in _known:
            if any(identity != key[0] for identity, _ in _known):
                _known.clear()
            _known[key] = baseline(data)
        return _known[key]

    jobs: dict[str, Callable[[float], ScoresJSON | None]] = {
        name: partial(simple, baseline) for name, baseline in spec.baselines.items()
    }
    context = context._replace(settings=module.settings)  # with the eval.batch that fitted
    jobs.setdefault("before", partial(_before, context, data_module, examples))
    found: dict[str, ScoresJSON] = {}
    for name, job in jobs.items():
        left = deadline.seconds_left() - _SPARE_SECONDS if deadline else math.inf
        if left <= 0 or control.stop_requested:
            cause = "--deadline leaves no time" if left <= 0 else "The run was asked to stop"
            log.warning(f"{cause}, so {'further ' if found else ''}baselines are skipped.")
            break
        allowed = min(left, _MOST_SECONDS)
        if name == "before":  # which takes about as long as the model's own evaluation
            allowed = min(left, max(SECONDS, 2 * evaluation_seconds + SECONDS / 2))
        try:
            with _at_most(allowed):
                scores = job(time.monotonic() + allowed)
        except TimeoutError:
            limit = "--deadline leaves" if allowed == left else "it may take"
            log.warning(f"Skipping the baseline '{name}': {limit} only {allowed:.0f} s.")
        except Exception as error:  # whatever it is, the run has succeeded
            log.warning(f"Skipping the baseline '{name}': {str(error) or repr(error)}")
        else:
            if scores is not None:
                found[name] = _with_one_error(scores, spec.metric)
    return found


def _at_most(seconds: float) -> AbstractContextManager[None]:
    """A process has one alarm, so one that the calling program has set is left alone."""
    is_taken = hasattr(signal, "getitimer") and signal.getitimer(signal.ITIMER_REAL)[0] > 0
    return nullcontext() if is_taken else failing_after(seconds, TimeoutError())


def _before(
    context: RunContext, data_module: FinetuneDataModule, examples: int, until: float
) -> ScoresJSON | None:
    """The starting model, read again since a resumed run never held it. None if it lacks a head."""
    folder, settings, _, hardware = context
    require_same_inputs(folder, settings, ["from_model"])
    with hardware.fork_rng():
        model = _untuned(replace(folder.read_architecture(), lora=None), settings)
    if model is None:
        return None
    module = data_module.scorer(model, settings)
    alone = replace(hardware, group=SINGLE_PROCESS)

    def in_time() -> Iterator[tuple[Any, int]]:
        for batch in data_module.batches_as_scored(module, examples):
            if time.monotonic() > until:  # where there is no alarm signal
                raise TimeoutError
            yield batch

    def score() -> ScoresJSON:
        return evaluate(module.to(alone.device), in_time(), alone).as_json()

    return within_memory("the baseline 'before'", score, alone, module)


def _untuned(config: Architecture, settings: Settings) -> Model | None:
    if config.stock:
        stock = starting_model(config, settings)
        return None if config.labels and stock.fresh else stock
    start, model = open_model(str(settings.from_model), quiet=True)[0], init_model(config)
    lacks_a_head = model.load_state_dict(inherited(config, start), strict=False).missing_keys
    return None if lacks_a_head else model


def _with_one_error(scores: ScoresJSON, metric: str) -> ScoresJSON:
    """A baseline may serve tasks with different metrics, so it gives the error of each figure."""
    kept = {key: value for key, value in scores.items() if key != "standard_errors"}
    if metric in scores.get("standard_errors", {}):
        kept["standard_error"] = scores["standard_errors"][metric]
    if sources := scores.get("sources"):
        kept["sources"] = {name: _with_one_error(each, metric) for name, each in sources.items()}
    return kept
