"""A task's set of labels: their order and spelling, and what looks wrong among them."""

import logging
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence

from shoestring.errors import InputError
from shoestring.readers.fields import plain
from shoestring.readers.places import Place
from shoestring.tables.examples import Example, TaskData
from shoestring.utils.units import listed

log = logging.getLogger(__name__)

_MOST_CLASSES = 10_000
_ALWAYS_ALLOWED_CLASSES = 20  # beyond them, there must be two rows to a class
_RARE_ROWS = 3
_NO_CLASS = ("?", "-", "none", "unlabeled", "unlabelled", "unsup", "unknown")
_AFTER_ALL_NUMBERS = 99  # digits


def in_order(labels: Iterable[str]) -> tuple[str, ...]:
    """Sort labels: whole numbers by their value, and then the rest by the alphabet."""

    def rank(label: str) -> tuple[int, str, str]:
        digits = len(label) if label.isdigit() else _AFTER_ALL_NUMBERS
        return digits, label.casefold(), label

    return tuple(sorted(labels, key=rank))


def label_numbers(labels: Sequence[str]) -> Callable[[str], int | None]:
    """Return a function that gives a label's place among `labels`, in any letter case.

    A number is never taken for a place: nothing says that a file counts in the model's order.
    The exception is LABEL_3, the name that transformers gives to a class known only as 3.
    """
    exact = {label: place for place, label in enumerate(labels)}
    loose = {str(place): place for label, place in exact.items() if label == f"LABEL_{place}"}
    loose |= {label.casefold(): place for label, place in exact.items()}
    return lambda label: exact.get(label, loose.get(label.casefold()))


def choose_spellings(labels: Iterable[str]) -> dict[str, str]:
    """Return the commonest spelling of each label, by its casefolded form, and name the merged."""
    spellings = defaultdict[str, Counter[str]](Counter)
    for label in labels:
        spellings[label.casefold()][label] += 1
    if merged := [" = ".join(counts) for counts in spellings.values() if len(counts) > 1]:
        log.warning(f"Taking these as one label: {'; '.join(merged[:5])}.")
    return {key: counts.most_common(1)[0][0] for key, counts in spellings.items()}


def require_known(places: Mapping[str, Place], labels: Sequence[str]) -> None:
    """Refuse a label that is not among a model's. `places` says where each first stands."""
    number_of = label_numbers(labels)
    for label, place in places.items():
        if number_of(label) is None:
            raise InputError(
                f"{place}: The model has no label '{label[:40]}'. It has {', '.join(labels[:20])}."
            )


def warn_of_untaught(places: Mapping[str, Place]) -> None:
    """Warn of labels that no training row has. `places` says where each first stands."""
    if places:
        label, place = next(iter(places.items()))
        log.warning(
            f"These labels are only in held-out rows: {', '.join(sorted(places)[:10])}. "
            f"The first is '{label[:40]}' at {place}."
        )


def settle_classes(data: TaskData, held_out_places: Mapping[str, Place]) -> None:
    """Give each class one spelling, set `data.labels`, and refuse a column that is no classes."""
    spelling = choose_spellings(example.target for example in data.labelled)

    def respell(examples: list[Example]) -> list[Example]:
        return [each._replace(target=spelling[each.target.casefold()]) for each in examples]

    data.train = respell(data.train)
    data.valid = {name: respell(part) for name, part in data.valid.items()}
    taught = {example.target for example in data.train}
    most = min(_MOST_CLASSES, max(_ALWAYS_ALLOWED_CLASSES, len(data.train) // 2))
    if len(taught) < 2 or len(spelling) > most:
        raise InputError(
            f"The column '{data.fields.label}' has {len(taught):,} different values in "
            f"{len(data.train):,} training rows. Name another with --set task.label_field=NAME, or "
            "use --task regress or seq2seq."
        )
    untaught = {
        label: place
        for label, place in held_out_places.items()
        if spelling[label.casefold()] not in taught
    }
    warn_of_untaught(untaught)
    data.labels = in_order(spelling.values())
    _warn_of_odd_classes(data)


def _warn_of_odd_classes(data: TaskData) -> None:
    counts = Counter(example.target for example in data.labelled)
    scored = {example.target for part in data.valid.values() for example in part}

    def describe(labels: Iterable[str]) -> str:
        return listed(f"'{label[:40]}' ({counts[label]:,})" for label in labels)

    if slips := _find_slips(counts, usual_rows=len(data.train) / len(data.labels)):
        log.warning(
            "Each of these is taken for a class, but may be a slip or a mark for no label, which "
            f"an empty cell would be: {describe(slips)}."
        )
    if joint := [label for label in counts if _joins_classes(label, counts)]:
        log.warning(
            f"Each of these is one class: {describe(joint)}. Did you mean --task multilabel?"
        )
    if unscored := [label for label in data.labels if label not in scored]:
        log.warning(
            f"No held-out row has these labels, so they are not scored: {describe(unscored)}."
        )


def _find_slips(counts: Counter[str], usual_rows: float) -> list[str]:
    """Return the classes that are very rare, or named like a mark for no label."""
    marks = set(_NO_CLASS)
    is_scale = set(counts) <= {"-1", "0", "1"} and counts["-1"] > usual_rows / 3
    if not is_scale:
        marks.add("-1")
    rare = min(_RARE_ROWS, usual_rows / 4)
    return [label for label, rows in counts.items() if rows <= rare or plain(label) in marks]


def _joins_classes(label: str, classes: Mapping[str, int]) -> bool:
    """Tell whether a label such as "sport, money" lists another class among its parts."""
    parts = {part.strip() for part in re.split("[,;|]", label)}
    return len(parts) > 1 and any(part in classes for part in parts)
