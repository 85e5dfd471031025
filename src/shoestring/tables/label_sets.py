"""The data of multi-label classification: texts or pairs, each with any number of labels."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from shoestring.errors import InputError
from shoestring.readers.places import Place, Row
from shoestring.settings.architecture import Architecture
from shoestring.settings.schema import Settings
from shoestring.tables import first_rules
from shoestring.tables.examples import Example, TaskData, group_of
from shoestring.tables.flags import holds_flags
from shoestring.tables.label_cells import LabelSet, read_label_cell, read_label_sets
from shoestring.tables.label_columns import LABEL_NAMES, find_by_first_rules, find_label_columns
from shoestring.tables.labels import choose_spellings, in_order, require_known, warn_of_untaught
from shoestring.tables.roles import COMMON_HEADERS, PAIR, TEXT
from shoestring.tables.rows import make_model_reader, read_held_out, read_splits, reader
from shoestring.tables.schema import ColumnMatch, Role, Schema, match_columns
from shoestring.tables.skipping import SkipRowError, build_examples
from shoestring.tables.splitting import held_apart
from shoestring.tokenizer.tokenizer import Tokenizer
from shoestring.utils.units import listed

log = logging.getLogger(__name__)

_MOST_LABELS = 10_000


def _read_cell_by_first_rules(cell: Any, place: Place) -> Any:
    """Return a cell's items if `data.rules=1` takes it for a list, or else the cell as it is."""
    items = first_rules.as_list(cell)
    if items is None:
        return cell
    return items


LABELS = Role(
    "labels",
    read_label_cell,
    LABEL_NAMES,
    "task.label_field",
    is_target=True,
    is_many=True,
    find=find_label_columns,
)
SCHEMA = Schema(
    (TEXT, PAIR, LABELS),
    '{"text": "A fine film.", "labels": ["good", "comedy"]}, or a column of 0 and 1 for each label',
    COMMON_HEADERS,
)
_FIRST_LABELS = replace(LABELS, kind=_read_cell_by_first_rules, find=find_by_first_rules)
_FIRST_RULES_SCHEMA = replace(SCHEMA, roles=(TEXT, PAIR, _FIRST_LABELS))


def load_label_sets(settings: Settings, _: Tokenizer) -> TaskData:
    """Read the training, held-out and test rows of a multi-label run."""
    train, valid, test = read_splits(settings, reader(settings, SCHEMA.header_names(settings)))
    if settings.data.rules == 1:
        match = match_columns(train, _FIRST_RULES_SCHEMA, settings)
        kept_names = match.chosen["labels"]  # so `cats.sport` stays the name of a label
    else:
        match = match_columns(train, SCHEMA, settings)
        kept_names = []
    match.report()
    _check_held_out_columns(match, valid)
    match = match.carry_to([*train, *valid])
    train, valid = held_apart(train, valid, match.fields, settings)
    sets = _unify_spellings(read_label_sets(match, [*train, *valid], kept_names))
    taught, taught_at = _make_examples(match, train, sets[: len(train)])
    held, held_at = _make_examples(match, valid, sets[len(train) :])
    _check_training_labels(match, taught, len(taught_at))
    warn_of_untaught({label: place for label, place in held_at.items() if label not in taught_at})
    data = TaskData(match.fields, taught, {"dev": held}, labels=in_order(taught_at | held_at))
    if test:
        texts = match.carry_to(test, with_targets=False)
        data.tests["test"] = [_read_texts(texts, row) for row in test]
    return data


def load_held_out(settings: Settings, _: Tokenizer, config: Architecture) -> TaskData:
    """Read the labelled rows on which `evaluate` scores a model."""
    labels = config.head.labels
    trained = SCHEMA.trained_columns(config)
    rows = read_held_out(settings, make_model_reader(SCHEMA, settings, config))
    match = match_columns(rows, SCHEMA, settings, trained)
    if trained.get("pair") and not match.column("pair"):
        raise match.refusal("the model needs a second text. The columns are", PAIR)
    match.report()
    examples, places = _make_examples(match, rows, read_label_sets(match, rows, labels))
    require_known(places, labels)
    return TaskData(match.fields, [], {"dev": examples})


def _check_held_out_columns(match: ColumnMatch, valid: Sequence[Row]) -> None:
    """Refuse held-out rows without the texts or any label column, and name labels that are new.

    They need not have every label column, since a row may have only the keys that apply to it.
    """
    if not valid:
        return
    table = match.carry_to(valid, with_targets=False).table
    columns = match.chosen["labels"]
    if not table.find(columns):
        match.carry_to(valid)  # which refuses them
    new = [name for name in table.names if not match.table.find([name])]
    new_flags = [name for name in new if holds_flags(table.cells(name))]
    if new_flags and len(columns) > 1:
        log.warning(f"Not scored, since only the held-out rows have them: {listed(new_flags)}.")


def _check_training_labels(match: ColumnMatch, examples: Sequence[Example], labels: int) -> None:
    """Refuse too few or too many distinct labels, and warn if no row has several."""
    if not 1 < labels <= _MOST_LABELS:
        raise InputError(
            f"{match.table.file} has {labels:,} different labels in '{match.fields.label}'. "
            "Name other columns with --set task.label_field=NAME,NAME, or use --task classify."
        )
    if all(len(example.target) < 2 for example in examples):
        log.warning(
            "No training row has more than one label. Separate labels by , or ; or |, or use "
            "--task classify."
        )


def _unify_spellings(sets: Sequence[LabelSet]) -> list[LabelSet]:
    """Respell labels that differ only in letter case, each in its most common way."""
    usual = choose_spellings(label for labels in sets for label in labels or ())
    unified: list[LabelSet] = []
    for labels in sets:
        if labels is not None:
            labels = list(dict.fromkeys(usual[label.casefold()] for label in labels))
        unified.append(labels)
    return unified


def _read_texts(match: ColumnMatch, row: Row) -> Example:
    """Return a row's text and any second text, as an example without labels."""
    pair = None
    if match.column("pair"):
        pair = match.read("pair", row) or ""
    return Example(match.read("text", row) or "", pair)


def _make_examples(
    match: ColumnMatch, rows: Sequence[Row], sets: Sequence[LabelSet]
) -> tuple[list[Example], dict[str, Place]]:
    """Return an example for each row that has a text and a set, and where each label first is."""
    sets_in_order = iter(sets)

    def build(row: Row) -> Example:
        labels = next(sets_in_order)
        example = _read_texts(match, row)
        if not example.text or labels is None:
            raise SkipRowError("without text or label")
        return example._replace(target=labels, group=group_of(row))

    built = build_examples(rows, build)
    places: dict[str, Place] = {}
    for row, example in built:
        for label in example.target:
            places.setdefault(label, row.place)
    examples = [example for _, example in built]
    unlabelled = sum(1 for example in examples if not example.target)
    if unlabelled:
        log.info(f"Rows to which no label applies: {unlabelled:,} of {len(examples):,}.")
    return examples, places
