"""Which choice an answer means: by its index, its letter, its text or its name in the file."""

import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from string import ascii_lowercase
from typing import NamedTuple

from shoestring.errors import InputError
from shoestring.readers.fields import plain
from shoestring.tables.cells import as_label
from shoestring.tables.choices import Choices

log = logging.getLogger(__name__)

INDEX_COLUMNS = ("answer_index", "answer_idx")
TEXT_COLUMNS = ("answer_text",)

_FROM_ZERO = "an index from 0"
_FROM_ONE = "an index from 1"
_LETTER = "a letter"
_TEXT = "the text of a choice"
_NAME = "the name of a choice"

Readings = dict[str, list[int | None]]  # by form, the choice that each row's answer would mean


class Conventions(NamedTuple):
    """What a file's layout says of its answers, for where they fit several forms."""

    first_index: int | None  # None if the layout does not say
    has_own_names: bool  # it lists a name for each choice, which is then what an answer gives


def resolve_answers(
    rows: Sequence[Choices], answers: Mapping[str, Sequence[str]], conventions: Conventions
) -> list[int]:
    """Return the index of each row's right choice. `answers` has the cells of each column.

    Several columns must agree, and may so settle each other's form.
    """
    readings = {column: _read_every_form(rows, cells, column) for column, cells in answers.items()}
    if len(readings) > 1 and len(agreed := _find_agreed(rows, readings)) == 1:
        return agreed[0]
    column = next(iter(answers))
    if plain(column) in (*INDEX_COLUMNS, "cop"):  # the last is MedMCQA's
        conventions = conventions._replace(first_index=0)
    likely = _keep_likely_forms(readings[column], conventions, rows[0].place.file)
    return _choose_meanings(rows, answers[column], likely)


def _find(wanted: str, names: Iterable[str]) -> int | None:
    return next((index for index, name in enumerate(names) if name == wanted), None)


def _find_by_index(row: Choices, answer: str, first: int) -> int | None:
    return _find(answer, (str(first + index) for index in range(len(row.texts))))


def _find_by_letter(row: Choices, answer: str) -> int | None:
    return _find(plain(answer).strip("()."), ascii_lowercase[: len(row.texts)])


def _find_by_text(row: Choices, answer: str) -> int | None:
    """Return the choice that is spelt like the answer or, failing that, in another letter case."""
    texts = [as_label(text) for text in row.texts]
    if answer in texts:
        return texts.index(answer)
    return _find(plain(answer), map(plain, texts))


def _find_by_name(row: Choices, answer: str) -> int | None:
    return _find(plain(answer), row.keys)


_FORMS: dict[str, Callable[[Choices, str], int | None]] = {
    _FROM_ZERO: partial(_find_by_index, first=0),
    _FROM_ONE: partial(_find_by_index, first=1),
    _LETTER: _find_by_letter,
    _TEXT: _find_by_text,
    _NAME: _find_by_name,
}


def _read_every_form(rows: Sequence[Choices], answers: Sequence[str], column: str) -> Readings:
    """Read a column's answers in each form that its name allows."""
    forms = list(_FORMS)
    if plain(column) in INDEX_COLUMNS:
        forms = [_FROM_ZERO, _FROM_ONE, _LETTER]
    elif plain(column) in TEXT_COLUMNS:
        forms = [_TEXT]
    return {form: list(map(_FORMS[form], rows, answers)) for form in forms}


def _keep_whole(readings: Readings) -> Readings:
    """Return the forms that fit every row."""
    return {form: found for form, found in readings.items() if None not in found}


def _keep_likely_forms(readings: Readings, conventions: Conventions, file: str) -> Readings:
    """Return the forms that fit the whole file or, if none does, all that a row may have.

    An index counts from 1 only if the layout says so, or nothing else fits.
    """
    whole = _keep_whole(readings)
    if conventions.has_own_names and _NAME in whole:
        return {_NAME: whole[_NAME]}
    from_one = whole.pop(_FROM_ONE, None)
    if from_one is None:
        return whole or {form: readings[form] for form in readings if form != _FROM_ONE}

    if conventions.first_index == 1:
        log.info(f"The answers in {file} are taken to count from 1, as in Social IQa.")
        return {_FROM_ONE: from_one}
    if not whole:
        log.warning(f"The answers in {file} fit only if they count from 1, so they do.")
        return {_FROM_ONE: from_one}
    if list(whole) == [_FROM_ZERO]:
        if conventions.first_index is None:
            return whole | {_FROM_ONE: from_one}  # which is then refused as unclear
        log.warning(
            f"No answer in {file} is 0, but they are taken to count from 0. If they count "
            "from 1, write letters instead."
        )
    return whole


def _choose_meanings(
    rows: Sequence[Choices], answers: Sequence[str], readings: Readings
) -> list[int]:
    """Return the one choice that each answer means in any of the forms, or refuse."""
    meanings = []  # of each row, a form by the index that it gives
    for number, row in enumerate(rows):
        by_form = {form: found[number] for form, found in readings.items()}
        meanings.append({index: form for form, index in by_form.items() if index is not None})
        if not meanings[-1]:  # said first, since it may be why no form fits the whole file
            raise InputError(
                f"{row.place}: the answer '{answers[number][:40]}' is none of the "
                f"{len(row.texts)} choices. Give an index from 0, a letter or the text of one."
            )
    for row, answer, forms in zip(rows, answers, meanings, strict=True):
        if len(forms) > 1:
            raise InputError(
                f"{row.place}: the answer '{answer[:40]}' could be {' or '.join(forms.values())}. "
                "Write the answers in another form, or call their column answer_index if they "
                "count from 0, or answer_text if they are texts."
            )
    return [next(iter(forms)) for forms in meanings]


def _find_agreed(rows: Sequence[Choices], readings: Mapping[str, Readings]) -> list[list[int]]:
    """Return each set of answers that every column gives in some form, or refuse if none."""
    indices_of: dict[tuple[str, ...], list[int]] = {}
    by_column = []
    for own in readings.values():
        meant = []  # as texts, since a row may have the same choice twice
        for found in _keep_whole(own).values():
            indices = [index for index in found if index is not None]
            texts = tuple(row.texts[index] for row, index in zip(rows, indices, strict=True))
            indices_of.setdefault(texts, indices)
            meant.append(texts)
        by_column.append(meant)
    agreed = [texts for texts in indices_of if all(texts in meant for meant in by_column)]
    if agreed:
        return [indices_of[texts] for texts in agreed]

    where = rows[0].place.file
    if all(by_column):
        by_row = zip(rows, *(meant[0] for meant in by_column), strict=True)
        where = next(str(row.place) for row, *texts in by_row if len(set(texts)) > 1)
    raise InputError(
        f"In {where} the columns {', '.join(readings)} do not give the same answer. Name the one "
        "that is meant: --set task.label_field=NAME."
    )
