"""Scoring a fine-tuned model on labelled rows that it has not learnt, beside its baselines."""

import logging
from dataclasses import replace
from functools import partial
from pathlib import Path

from shoestring.distributed.device import Hardware
from shoestring.engine.evaluate import evaluate
from shoestring.errors import InputError
from shoestring.events import ScoresJSON
from shoestring.inference.predict import settings_for_task
from shoestring.models.base import Model
from shoestring.scoring.baseline_jobs import run_baseline_jobs
from shoestring.settings.request import Request
from shoestring.store.run_folder import RunFolder
from shoestring.tables.examples import Example, TaskData
from shoestring.tables.labels import label_numbers
from shoestring.tables.splitting import drop_learnt
from shoestring.tasks.base import TaskSpec, task_of, task_spec
from shoestring.tasks.data_module import FinetuneDataModule
from shoestring.tokenizer.tokenizer import Tokenizer
from shoestring.utils.console import muting_log
from shoestring.utils.units import counted

log = logging.getLogger(__name__)


def score_task(model: Model, tokenizer: Tokenizer, name: str, request: Request) -> ScoresJSON:
    """Return the model's scores and, if it is a run's, those of its `baselines`."""
    config = model.config
    task = request.settings.task.name or task_of(config)
    spec = task_spec(task)
    if spec.subtasks:
        raise InputError("A model has a head for one task of GLUE. Name that one.")
    settings = settings_for_task(request, config, name, task)
    if spec.module.needs_head and spec.module.head != task_spec(task_of(config)).module.head:
        raise InputError(f"{name} has no head for the task {task}. Use `finetune` to give it one.")
    data = spec.load_held_out(settings, tokenizer, config)
    learnt = _read_training_data(name, task)
    trained_on = 0
    if learnt is not None:
        data, trained_on = _choose_rows_to_score(data, learnt)

    hardware = Hardware.choose(settings)
    data_module = FinetuneDataModule(data, tokenizer, config, settings)
    module = data_module.scorer(model, settings).to(hardware.device)
    batches = data_module.validation(module)
    assert batches is not None
    scores = evaluate(module, batches(settings.eval.max_examples), hardware).as_json()
    if trained_on:
        return scores | {"trained_on": trained_on}
    if learnt is None:
        return scores
    scored = data_module.as_scored(module, scores["examples"])
    return scores | _score_baselines(spec, learnt, scored, config.head.labels)


def _choose_rows_to_score(data: TaskData, learnt: TaskData) -> tuple[TaskData, int]:
    """Return the rows to score, and how many of them the model was trained on.

    Learnt rows are left out, unless they are the majority: then the user wants to see the fit.
    """
    unseen = drop_learnt(data, learnt.train)
    copies = len(data.labelled) - len(unseen.labelled)
    if copies > len(unseen.labelled):
        log.warning(
            f"The model was trained on {copies:,} of these {len(data.labelled):,} rows, so this is "
            "its fit to its training data. Name other rows for a score of how it does on new text."
        )
        return data, copies
    if copies:
        log.warning(f"Not scored, since the model was trained on them: {counted(copies, 'row')}.")
    return unseen, 0


def _find_run(name: str) -> RunFolder | None:
    """Return the run that a model's name points to, or whose exported model it is."""
    path = Path(name).expanduser()
    for folder in (path, path.parent):
        run = RunFolder(folder)
        if run.has_begun():
            return run
    return None


def _read_training_data(name: str, task: str) -> TaskData | None:
    """Read again what the model's run learnt for this task, or say why that cannot be done."""
    run = _find_run(name)
    settings = run.read_settings() if run else None
    if run is None or settings is None or settings.task.name != task:
        log.info(f"No baselines are scored: they learn from the rows of a {task} run.")
        return None
    try:
        with muting_log():  # the run has said all that there is to say of its rows
            data = task_spec(task).load(settings, run.read_tokenizer())
    except InputError:
        data = None
    if data is None or data.identity != run.read_record()["corpus"]:
        log.warning(
            f"The training data in {settings.corpus[0]} has gone or changed, so no baselines "
            "are scored, and rows that the model has learnt cannot be left out."
        )
        return None
    return data.as_learnt(settings.task.folds)


def _score_baselines(
    spec: TaskSpec, learnt: TaskData, scored: TaskData, labels: tuple[str, ...]
) -> ScoresJSON:
    """Fit each baseline to the run's training rows, and score it on the same rows as the model."""
    number_of = label_numbers(labels)

    def spell_as_model(example: Example) -> Example:
        if isinstance(example.target, str) and (number := number_of(example.target)) is not None:
            return example._replace(target=labels[number])
        return example

    data = replace(
        learnt,
        train=list(map(spell_as_model, learnt.train)),
        valid={name: list(map(spell_as_model, part)) for name, part in scored.valid.items()},
        labels=labels or learnt.labels,
    )
    jobs = {name: [partial(baseline, data)] for name, baseline in spec.baselines.items()}
    found = run_baseline_jobs(jobs, spec.metric)
    return {"metric": spec.metric, "baselines": found.scores, "baselines_missing": found.missing}
