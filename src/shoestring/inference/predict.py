"""Using a model on a task without training it: labelling new rows, or scoring labelled ones."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from shoestring.data.reading.fields import plain
from shoestring.data.reading.sources import find_files
from shoestring.distributed.device import Hardware
from shoestring.engine.evaluate import evaluate
from shoestring.errors import InputError
from shoestring.events import Scores
from shoestring.models.transformer import Transformer
from shoestring.planning.finetune import fitted_to_task
from shoestring.settings.architecture import Architecture
from shoestring.settings.request import Request
from shoestring.settings.schema import Settings
from shoestring.tasks.columns import Columns, find_fields, header_names, to_examples
from shoestring.tasks.data_module import FinetuneDataModule, load_task, predict
from shoestring.tasks.examples import Fields, Kind, Row, TaskData
from shoestring.tasks.glue import GLUE
from shoestring.tasks.tabular import labelled, read_rows
from shoestring.tokenizer.tokenizer import Tokenizer


def predict_rows(
    model: Transformer, tokenizer: Tokenizer, name: str, request: Request
) -> list[dict[str, Any]]:
    """Each row with its own cells, and a `prediction` that is None if it has no text."""
    config = model.config
    if not config.labels and not config.task:
        raise InputError(f"{name} has not been fine-tuned. Use `finetune` first, or `generate`.")
    settings = _settings(request, config, name, _kind(config))
    rows, fields = _read(settings, config, None)
    examples = to_examples(rows, fields, None)
    data_module = FinetuneDataModule(
        TaskData(_kind(config), fields, [], {}), tokenizer, config, settings
    )
    hardware, task = Hardware.choose(settings), data_module.task(model, settings)
    found = iter(
        predict(task.to(hardware.device), data_module.encode([*filter(None, examples)]), hardware)
    )
    return [
        {f"old_{name}" if name in ("prediction", "confidence") else name: row[name] for name in row}
        | (next(found) if example else {"prediction": None})
        for (_, row), example in zip(rows, examples, strict=True)
    ]


def score_task(model: Transformer, tokenizer: Tokenizer, name: str, request: Request) -> Scores:
    config = model.config
    task: Any = request.settings.task.name or (config.task or {}).get("name") or _kind(config)
    if task == "glue":
        raise InputError("A model has a head for one task of GLUE. Name that one.")
    settings = _settings(request, config, name, task)
    if task == "sni" or task in GLUE:
        data = load_task(_as_held_out(settings), tokenizer, with_training=False)
    else:
        rows, fields = _read(settings, config, task)
        data = TaskData(task, fields, [], {"dev": labelled(rows, fields, task)})
    if data.kind != _kind(config):
        raise InputError(f"{name} has no head for the task {task}. Use `finetune` to give it one.")
    if data.kind == "classify":
        _respell_labels(data, config.labels)
    data_module, hardware = (
        FinetuneDataModule(data, tokenizer, config, settings),
        Hardware.choose(settings),
    )
    module = data_module.task(model, settings).to(hardware.device)
    return evaluate(
        module, module, data_module.validation(module)(settings.eval.max_examples), hardware
    )


def _kind(config: Architecture) -> Kind:
    return "classify" if config.labels[1:] else "regress" if config.labels else "seq2seq"


def _settings(request: Request, config: Architecture, name: str, task: str) -> Settings:
    request = Request.gather({}, overrides=request.given | {"task.name": task})
    return fitted_to_task(request, config, name).settings


def _as_held_out(settings: Settings) -> Settings:
    """A single file is the one to score, whatever its name."""
    is_file = Path(settings.corpus[0]).is_file()
    return settings.model_copy(update={"valid": settings.corpus}) if is_file else settings


def _read(settings: Settings, config: Architecture, kind: Kind | None) -> tuple[list[Row], Fields]:
    """The columns that the model was trained on or, failing those, whichever look right."""
    card = config.task or {}
    usual = Fields(*(card.get(role) for role in Fields._fields))  # type: ignore[arg-type]
    headers = (*header_names(settings), "#1 string", *(plain(name) for name in usual if name))
    rows = read_rows(find_files(settings.corpus), settings.data, headers, card.get("name") in GLUE)
    columns, task = Columns(rows), settings.task
    text, pair, label = (
        columns.first_of([name] if name and not name.isdigit() else []) for name in usual
    )
    data = settings.data.model_copy(update={"text_field": settings.data.text_field or text})
    named = {"pair_field": task.pair_field or pair, "label_field": task.label_field or label}
    named["pair_field"] = named["pair_field"] or ("none" if card and not usual.pair else None)
    known = settings.model_copy(update={"data": data, "task": task.model_copy(update=named)})
    fields = find_fields(rows, known, kind)
    if usual.pair and not fields.pair:
        problem = "the model needs a second text. The columns are"
        raise columns.unclear(problem, columns.values, "task.pair_field")
    return rows, fields


def _respell_labels(data: TaskData, labels: Sequence[str]) -> None:
    """As the model has them. A number stands for the label in that place."""
    known = {str(n): label for n, label in enumerate(labels)} | {x.casefold(): x for x in labels}
    for part in data.valid.values():
        if strange := {
            example.target for example in part if example.target.casefold() not in known
        }:
            raise InputError(
                f"The model has no label '{min(strange)[:40]}'. It has {', '.join(labels[:20])}."
            )
        part[:] = [example._replace(target=known[example.target.casefold()]) for example in part]
