"""Scoring a fine-tuned model on labelled rows that it has not learnt, beside its baselines."""

import logging
from dataclasses import replace
from pathlib import Path

from shoestring.distributed.device import Hardware
from shoestring.engine.evaluate import evaluate
from shoestring.errors import InputError
from shoestring.events import ScoresJSON
from shoestring.inference.predict import settings_for_task
from shoestring.models.base import Model
from shoestring.scoring.baselines import keep_error_of
from shoestring.settings.request import Request
from shoestring.settings.usage import recording
from shoestring.store.run_folder import RunFolder
from shoestring.tables.columns import label_numbers
from shoestring.tables.examples import Example, TaskData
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
    if spec.module.head not in ("vector", task_spec(task_of(config)).module.head):
        raise InputError(f"{name} has no head for the task {task}. Use `finetune` to give it one.")
    data = spec.load_held_out(settings, tokenizer, config)
    learnt = _read_training_data(name, task)
    unseen = _drop_learnt(data, learnt) if learnt else data
    copies = len(data.labelled) - len(unseen.labelled)
    is_training_data = copies > len(unseen.labelled)
    if is_training_data:
        log.warning(
            f"The model was trained on {copies:,} of these {len(data.labelled):,} rows, so this is "
            "its fit to its training data. Name other rows for a score of how it does on new text."
        )
    elif copies:
        log.warning(f"Not scored, since the model was trained on them: {counted(copies, 'row')}.")
        data = unseen
    hardware = Hardware.choose(settings)
    data_module = FinetuneDataModule(data, tokenizer, config, settings)
    module = data_module.module(model, settings).to(hardware.device)
    batches = data_module.validation(module)
    assert batches is not None
    scores = evaluate(module, batches(settings.eval.max_examples), hardware).as_json()
    if is_training_data:
        return scores | {"trained_on": copies}
    if learnt is None:
        return scores
    scored = data_module.as_scored(module, scores["examples"])
    return scores | _score_baselines(spec, learnt, scored, config.head.labels)


def _read_training_data(name: str, task: str) -> TaskData | None:
    """Read again what the model's run learnt for this task, or say why that cannot be done."""
    path = Path(name).expanduser()
    run = next((each for each in map(RunFolder, (path, path.parent)) if each.has_begun()), None)
    with recording(None):
        if run is None or run.read_settings().task.name != task:
            log.info(f"No baselines are scored: they learn from the rows of a {task} run.")
            return None
        settings = run.read_settings()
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


def _drop_learnt(data: TaskData, learnt: TaskData) -> TaskData:
    """Leave out the rows with a text that was trained on."""
    known = {*map(_text_key, learnt.train)}
    valid = {
        name: [example for example in part if _text_key(example) not in known]
        for name, part in data.valid.items()
    }
    return replace(data, valid={name: part for name, part in valid.items() if part})


def _text_key(example: Example) -> tuple[str, ...]:
    return tuple(" ".join((text or "").casefold().split()) for text in example[:2])


def _score_baselines(
    spec: TaskSpec, learnt: TaskData, scored: TaskData, labels: tuple[str, ...]
) -> ScoresJSON:
    number_of = label_numbers(labels)

    def spell_as_model(example: Example) -> Example:
        if isinstance(example.target, str) and (number := number_of(example.target)) is not None:
            return example._replace(target=labels[number])
        return example

    data = replace(
        learnt,
        train=[*map(spell_as_model, learnt.train)],
        valid={name: [*map(spell_as_model, part)] for name, part in scored.valid.items()},
        labels=labels or learnt.labels,
    )
    baselines, missing = {}, []
    for name, baseline in spec.baselines.items():
        try:
            baselines[name] = keep_error_of(spec.metric, baseline(data))
        except Exception as error:  # whatever it is, the model's own score stands
            log.warning(f"Skipping the baseline '{name}': {str(error) or repr(error)}")
            missing.append(name)
    return {"metric": spec.metric, "baselines": baselines, "baselines_missing": missing}
