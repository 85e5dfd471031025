"""Using a fine-tuned model: labelling new rows, or scoring labelled ones."""

import logging

from shoestring.distributed.device import Hardware
from shoestring.errors import InputError
from shoestring.models.base import Model
from shoestring.planning.finetune import fitted_to_task
from shoestring.planning.published import rows_per_pass
from shoestring.settings.architecture import Architecture
from shoestring.settings.keys import updated
from shoestring.settings.request import Request
from shoestring.settings.schema import Settings
from shoestring.tables.examples import Cells, Example, Row, TaskData, free_name
from shoestring.tasks.base import fitting_eval_batch, task_of, task_spec
from shoestring.tasks.data_module import FinetuneDataModule
from shoestring.tasks.tabular import read_table_inputs
from shoestring.tokenizer.tokenizer import Tokenizer
from shoestring.tokenizer.unknown import Spelling
from shoestring.utils.files import column_names
from shoestring.utils.units import counted

log = logging.getLogger(__name__)


def predict_rows(model: Model, tokenizer: Tokenizer, name: str, request: Request) -> list[Cells]:
    """Each row with its own cells, and a `prediction` that is None if it has no text."""
    config = model.config
    if not (config.head.labels or config.head.task or config.origin.chat_template):
        other = "embed" if config.is_embedder else "generate"
        raise InputError(f"{name} has not been fine-tuned. Use `finetune` first, or `{other}`.")
    settings = settings_for_task(request, config, name, task_of(config))
    read_inputs = task_spec(task_of(config)).read_inputs or read_table_inputs
    rows, fields, examples = read_inputs(settings, config)
    _check_spelling(rows, examples, tokenizer, name, settings.data.length)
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
    results = [next(found) if example else {"prediction": None} for example in examples]
    answered = zip(rows, results, strict=True)
    if stopped := [place for (place, _), result in answered if result.get("unfinished")]:
        log.warning(
            f"Stopped {counted(len(stopped), 'answer')} at task.max_answer="
            f"{settings.task.max_answer}, the first at {stopped[0]}. They are marked `unfinished`."
        )
    return _join_results([cells for _, cells in rows], results)


def _check_spelling(
    rows: list[Row], examples: list[Example | None], tokenizer: Tokenizer, name: str, length: int
) -> None:
    if not tokenizer.unknown_ids:
        return
    spelling = Spelling(tokenizer)
    for (place, _), example in zip(rows, examples, strict=True):
        if example:
            first, second = tokenizer.encode_enough([example.text, example.pair or ""], length)
            spelling.add(place, first[:length] + second[:length])
    spelling.settle(name)


def _join_results(rows: list[Cells], results: list[Cells]) -> list[Cells]:
    """Put each result after its row's own cells, none of which is overwritten."""
    ours = {"prediction", "confidence", *column_names(results)}
    theirs = column_names(rows)
    taken = {*ours, *theirs}
    renamed = {name: free_name(name, taken) for name in theirs if name in ours}
    return [
        {renamed.get(name, name): cell for name, cell in row.items()} | result
        for row, result in zip(rows, results, strict=True)
    ]


def settings_for_task(request: Request, config: Architecture, name: str, task: str) -> Settings:
    request = Request.gather({}, overrides=request.given | {"task.name": task})
    settings = fitted_to_task(request, config, name).settings
    if "eval.batch" in request.given:
        return settings
    rows = fitting_eval_batch(config, settings, Hardware.choose(settings))
    settings = settings if rows == settings.eval.batch else updated(settings, {"eval.batch": rows})
    return (
        updated(settings, rows_per_pass(config, settings, ["eval.batch"]))
        if config.origin.stock
        else settings
    )
