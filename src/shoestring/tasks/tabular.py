"""Tasks whose rows hold a text, perhaps a second text, and one target."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from shoestring.readers.places import Place, Row
from shoestring.readers.sources import find_files
from shoestring.settings.architecture import Architecture
from shoestring.settings.schema import Settings
from shoestring.tables.cells import read_class
from shoestring.tables.examples import Example, Inputs, TaskData, group_of
from shoestring.tables.labels import require_known, settle_classes
from shoestring.tables.roles import COMMON_HEADERS, PAIR, TEXT
from shoestring.tables.rows import (
    Read,
    join_class_folders,
    make_model_reader,
    read_held_out,
    read_splits,
    reader,
)
from shoestring.tables.schema import ColumnMatch, Role, Schema, match_columns
from shoestring.tables.skipping import SkipRowError, build_examples
from shoestring.tables.splitting import held_apart
from shoestring.tasks.base import FinetuneTask, TaskSpec, task_of, task_spec
from shoestring.tokenizer.tokenizer import Tokenizer

Reshape = Callable[[list[Row], Settings], list[Row]]  # gives one row for each row


def _keep_shape(rows: list[Row], settings: Settings) -> list[Row]:
    return rows


def tabular_task(
    module: type[FinetuneTask],
    target: Role,
    metric: str,
    layout: str,
    reshape: Reshape = _keep_shape,
    **more: Any,
) -> TaskSpec:
    """Return the spec of a task that reads a text, perhaps a pair, and a `target` named "label".

    `layout` is an accepted row, for refusals to show. `more` are further fields of `TaskSpec`.
    """
    loader = TableLoader(Schema((TEXT, PAIR, target), layout, COMMON_HEADERS), reshape)
    more.setdefault("follows_data", True)
    return TaskSpec(
        module, metric, loader.load, loader.load_held_out, read_inputs=loader.read_inputs, **more
    )


@dataclass(frozen=True)
class TableLoader:
    """Reads a table with the roles "text", "pair" and "label" for each command."""

    schema: Schema
    reshape: Reshape = _keep_shape

    @property
    def _has_classes(self) -> bool:
        return any(role.kind is read_class for role in self.schema.roles)

    def load(self, settings: Settings, _: Tokenizer) -> TaskData:
        """Read the examples to fine-tune on, to score, and to predict for afterwards."""
        splits = read_splits(settings, reader(settings, self.schema.header_names(settings)))
        train, valid, test = (self._shape_split(rows, settings) for rows in splits)
        match = match_columns(train, self.schema, settings)
        match.report()
        train, valid = held_apart(train, valid, match.fields, settings, self._has_classes)
        taught = read_labelled(train, match)
        held = read_labelled(valid, match.carry_to(valid))
        data = TaskData(match.fields, list_examples(taught), {"dev": list_examples(held)})
        if test:
            data.tests["test"] = read_test(test, match.carry_to(test, with_targets=False))
        if self._has_classes:
            settle_classes(data, _find_label_places(held))
        return data

    def load_held_out(self, settings: Settings, _: Tokenizer, config: Architecture) -> TaskData:
        """Read the examples that `evaluate` scores a fine-tuned model on."""
        rows = read_held_out(settings, self._make_reader(settings, config))
        rows = self._shape_split(rows, settings)
        match = match_as_trained(rows, self.schema, settings, config)
        held = read_labelled(rows, match)
        if self._has_classes and config.head.labels:
            require_known(_find_label_places(held), config.head.labels)
        return TaskData(match.fields, [], {"dev": list_examples(held)})

    def read_inputs(
        self, settings: Settings, config: Architecture, given: list[Row] | None = None
    ) -> Inputs:
        """Read the rows to predict for, each with its own cells, and find the text of each."""
        rows = given or self._make_reader(settings, config)(
            find_files(settings.corpus), must_match=True
        )
        shaped = self.reshape(rows, settings)
        match = match_as_trained(shaped, self.schema.without_targets(), settings, config)
        return rows, match.fields, [read_texts(row, match) for row in shaped]

    def _make_reader(self, settings: Settings, config: Architecture) -> Read:
        bare_quotes = task_spec(task_of(config)).bare_quotes
        return make_model_reader(self.schema, settings, config, bare_quotes=bare_quotes)

    def _shape_split(self, rows: list[Row], settings: Settings) -> list[Row]:
        if self._has_classes:
            rows = join_class_folders(rows)
        return self.reshape(rows, settings)


# The `read_inputs` of any task that predicts from a text or a pair.
read_text_inputs = TableLoader(
    Schema((TEXT, PAIR), '{"text": "Fine."}', COMMON_HEADERS)
).read_inputs


def match_as_trained(
    rows: list[Row], schema: Schema, settings: Settings, config: Architecture
) -> ColumnMatch:
    """Find the columns that the model was trained on or, failing those, whichever look right."""
    match = match_columns(rows, schema, settings, schema.trained_columns(config))
    match.report()
    if (config.head.task or {}).get("pair") and not match.column("pair"):
        raise match.refusal("the model needs a second text. The columns are", PAIR)
    return match


def read_texts(row: Row, match: ColumnMatch) -> Example | None:
    """Return a row's text and pair as an example without a target, or None if it has no text."""
    text = match.read("text", row)
    if text is None:
        return None
    if match.column("pair") is None:
        return Example(text)
    return Example(text, match.read("pair", row) or "")


def read_test(rows: list[Row], match: ColumnMatch) -> list[Example]:
    """Return an example for every row, even one without text, since predictions are numbered."""
    return [read_texts(row, match) or Example("") for row in rows]


def read_labelled(rows: list[Row], match: ColumnMatch) -> list[tuple[Row, Example]]:
    """Return the rows that have a text and a label, each with its example, and count the others."""

    def build(row: Row) -> Example:
        example = read_texts(row, match)
        if example is not None and (target := match.read("label", row)) is not None:
            return example._replace(target=target, group=group_of(row))
        raise SkipRowError("without text or label")

    return build_examples(rows, build)


def list_examples(built: list[tuple[Row, Example]]) -> list[Example]:
    """Return the examples without their rows."""
    return [example for _, example in built]


def _find_label_places(built: list[tuple[Row, Example]]) -> dict[str, Place]:
    """Return the place where each label first stands."""
    places: dict[str, Place] = {}
    for row, example in built:
        places.setdefault(example.target, row.place)
    return places
