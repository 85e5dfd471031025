"""Using a fine-tuned model: labelling new rows, or scoring labelled ones."""

import logging
from collections.abc import Iterable

from shoestring.distributed.device import Hardware
from shoestring.errors import InputError
from shoestring.models.base import Model
from shoestring.planning.finetune import fitted_to_task
from shoestring.planning.published import rows_per_pass
from shoestring.readers.places import Row
from shoestring.settings.architecture import Architecture
from shoestring.settings.keys import updated
from shoestring.settings.request import Request
from shoestring.settings.schema import Settings
from shoestring.tables.examples import Cells, Example, Fields, TaskData, free_name
from shoestring.tasks.base import fitting_eval_batch, task_of, task_spec
from shoestring.tasks.data_module import FinetuneDataModule
from shoestring.tasks.tabular import read_text_inputs
from shoestring.tokenizer.tokenizer import Tokenizer
from shoestring.tokenizer.unknown import Spelling
from shoestring.utils.csv_output import column_names
from shoestring.utils.units import counted

log = logging.getLogger(__name__)

RowExamples = list[tuple[Row, Example | None]]  # None for a row without text


class Predictor:
    """A fine-tuned model with its task, on its device."""

    def __init__(self, model: Model, tokenizer: Tokenizer, name: str, request: Request) -> None:
        config = model.config
        if not (config.head.labels or config.head.task or config.origin.chat_template):
            other = "embed" if config.is_embedder else "generate"
            raise InputError(f"{name} has not been fine-tuned. Use `finetune` first, or `{other}`.")
        task = task_of(config)
        self._name = name
        self._read_inputs = task_spec(task).read_inputs or read_text_inputs
        self._settings = settings_for_task(request, config, name, task)
        self._hardware = Hardware.choose(self._settings)
        no_data = TaskData(Fields("", None, None), [], {})
        self._data_module = FinetuneDataModule(no_data, tokenizer, config, self._settings)
        self._module = self._data_module.scorer(model, self._settings).to(self._hardware.device)

    def predict(self, given: list[Row] | None) -> list[Cells]:
        """Return each row with its own cells, and a `prediction` that is None if it has no text.

        Unless rows are `given`, they are those of the files that the request names.
        """
        if given == []:
            return []
        settings = self._settings
        module = self._module
        rows, fields, examples = self._read_inputs(settings, module.model.config, given)
        inputs = list(zip(rows, examples, strict=True))
        _check_spelling(inputs, module.tokenizer, self._name, settings.data.length)
        _warn_of_missing_texts(inputs, fields)
        with_text = [example for example in examples if example]
        found = iter(self._data_module.predict(module, with_text, self._hardware))
        results = [next(found) if example else {"prediction": None} for example in examples]
        _warn_of_unfinished(zip(rows, results, strict=True), settings.task.max_answer)
        return _join_results([row.cells for row in rows], results)


def _check_spelling(inputs: RowExamples, tokenizer: Tokenizer, name: str, length: int) -> None:
    """Count the rows that the model's tokenizer cannot spell, or refuse if they are most."""
    if not tokenizer.unknown_ids:
        return
    spelling = Spelling(tokenizer)
    for row, example in inputs:
        if example:
            first, second = tokenizer.encode_enough([example.text, example.pair or ""], length)
            spelling.add(row.place, first[:length] + second[:length])
    spelling.settle(name)


def _warn_of_missing_texts(inputs: RowExamples, fields: Fields) -> None:
    if empty := [row.place for row, example in inputs if not example]:
        log.warning(
            f"No prediction for {counted(len(empty), 'row')} without text, the first at {empty[0]}."
        )
    singles = [row.place for row, example in inputs if example and not example.pair]
    if fields.pair and singles:
        log.warning(
            f"Predicting from the first text alone for {counted(len(singles), 'row')} without a "
            f"second, the first at {singles[0]}."
        )


def _warn_of_unfinished(results: Iterable[tuple[Row, Cells]], max_answer: int) -> None:
    if stopped := [row.place for row, result in results if result.get("unfinished")]:
        log.warning(
            f"Stopped {counted(len(stopped), 'answer')} at task.max_answer={max_answer}, the "
            f"first at {stopped[0]}. They are marked `unfinished`."
        )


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
    """Return the settings for using a model on a task: its lengths, and a batch that fits."""
    request = request.with_given({"task.name": task})
    settings = fitted_to_task(request, config, name).settings
    if request.is_given("eval.batch"):
        return settings
    rows = fitting_eval_batch(config, settings, Hardware.choose(settings))
    settings = updated(settings, {"eval.batch": rows})
    if config.origin.stock:
        return updated(settings, rows_per_pass(config, settings, ["eval.batch"]))
    return settings
