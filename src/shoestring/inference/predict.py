"""Using a fine-tuned model: labelling new rows, or scoring labelled ones."""

import logging

from shoestring.distributed.device import Hardware
from shoestring.engine.evaluate import evaluate
from shoestring.errors import InputError
from shoestring.events import Scores
from shoestring.models.base import Model
from shoestring.planning.finetune import fitted_to_task
from shoestring.planning.published import rows_per_pass
from shoestring.settings.architecture import Architecture
from shoestring.settings.keys import updated
from shoestring.settings.request import Request
from shoestring.settings.schema import Settings
from shoestring.tasks.base import fitting_eval_batch, task_of, task_spec
from shoestring.tasks.columns import to_examples
from shoestring.tasks.data_module import FinetuneDataModule
from shoestring.tasks.examples import Cells, TaskData
from shoestring.tasks.tabular import read_as_trained
from shoestring.tokenizer.tokenizer import Tokenizer
from shoestring.utils.units import counted

log = logging.getLogger(__name__)


def predict_rows(model: Model, tokenizer: Tokenizer, name: str, request: Request) -> list[Cells]:
    """Each row with its own cells, and a `prediction` that is None if it has no text."""
    config = model.config
    if not (config.labels or config.task or config.chat_template):
        other = "embed" if config.is_embedder else "generate"
        raise InputError(f"{name} has not been fine-tuned. Use `finetune` first, or `{other}`.")
    settings = _settings(request, config, name, task_of(config))
    if read_inputs := task_spec(task_of(config)).read_inputs:
        rows, fields, examples = read_inputs(settings, config)
    else:
        rows, fields = read_as_trained(settings, config, None)
        examples = to_examples(rows, fields, None)
    if empty := [place for (place, _), found in zip(rows, examples, strict=True) if not found]:
        log.warning(
            f"No prediction for {counted(len(empty), 'row')} without text, the first at {empty[0]}."
        )
    pairs = zip(rows, examples, strict=True)
    if fields.pair and (halves := [row[0] for row, found in pairs if found and not found.pair]):
        log.warning(
            f"Predicting from the first text alone for {counted(len(halves), 'row')} without a "
            f"second, the first at {halves[0]}."
        )
    hardware = Hardware.choose(settings)
    data_module = FinetuneDataModule(TaskData(fields, [], {}), tokenizer, config, settings)
    module = data_module.module(model, settings).to(hardware.device)
    found = iter(data_module.predict(module, [*filter(None, examples)], hardware))
    return [
        {f"old_{name}" if name in ("prediction", "confidence") else name: row[name] for name in row}
        | (next(found) if example else {"prediction": None})
        for (_, row), example in zip(rows, examples, strict=True)
    ]


def score_task(model: Model, tokenizer: Tokenizer, name: str, request: Request) -> Scores:
    config = model.config
    spec = task_spec(task := request.settings.task.name or task_of(config))
    if spec.subtasks:
        raise InputError("A model has a head for one task of GLUE. Name that one.")
    settings = _settings(request, config, name, task)
    if spec.module.head not in ("vector", task_spec(task_of(config)).module.head):
        raise InputError(f"{name} has no head for the task {task}. Use `finetune` to give it one.")
    data, hardware = spec.load_held_out(settings, tokenizer, config), Hardware.choose(settings)
    data_module = FinetuneDataModule(data, tokenizer, config, settings)
    module = data_module.module(model, settings).to(hardware.device)
    return evaluate(module, data_module.validation(module)(settings.eval.max_examples), hardware)


def _settings(request: Request, config: Architecture, name: str, task: str) -> Settings:
    request = Request.gather({}, overrides=request.given | {"task.name": task})
    settings = fitted_to_task(request, config, name).settings
    if "eval.batch" in request.given:
        return settings
    rows = fitting_eval_batch(config, settings, Hardware.choose(settings))
    settings = settings if rows == settings.eval.batch else updated(settings, {"eval.batch": rows})
    return (
        updated(settings, rows_per_pass(config, settings, ["eval.batch"]))
        if config.stock
        else settings
    )
