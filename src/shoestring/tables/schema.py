"""A task's schema, and the choice of a column for each of its roles."""

import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from operator import attrgetter
from typing import Any

from shoestring.errors import InputError
from shoestring.readers.fields import LIKELY, plain
from shoestring.readers.places import Row
from shoestring.settings.architecture import Architecture
from shoestring.settings.schema import Settings
from shoestring.tables import first_rules
from shoestring.tables.cells import Kind
from shoestring.tables.examples import Fields
from shoestring.tables.table import Table

log = logging.getLogger(__name__)

# The settings that name the text, the pair and the label, in the order of `Fields`.
FIELD_SETTINGS = ("data.text_field", "task.pair_field", "task.label_field")
_LONGEST_LISTING = 300  # characters


def find_usual(match: "ColumnMatch", role: "Role") -> list[str]:
    """Return the free column with the earliest of the role's usual names, in a list, or []."""
    return match.find_free(role.usual)[:1]


@dataclass(frozen=True)
class Role:
    """One thing that a task needs from each row, such as its text or its label."""

    name: str  # as in "Taking the label from 'stars'"
    kind: Kind  # reads one cell: see `cells`
    usual: tuple[str, ...] = ()  # names of its column, in lower case, the likeliest first
    setting: str | None = None  # by which the user names its column
    is_target: bool = False  # so rows to predict for need not have it
    is_optional: bool = False  # then the setting may also be "none"
    is_many: bool = False  # it may have several columns, which the setting lists as NAME,NAME
    # Returns the columns that may hold it, when neither the user nor the model has named one.
    find: Callable[["ColumnMatch", "Role"], Sequence[str]] = find_usual

    def named_in(self, settings: Settings) -> str | None:
        """Return the column name that the user gave for this role, if any."""
        if self.setting is None:
            return None
        return attrgetter(self.setting)(settings)


@dataclass(frozen=True)
class Schema:
    """What a task reads from a table."""

    roles: tuple[Role, ...]
    layout: str  # an accepted layout, for a refusal to show: '{"text": "Fine.", "label": "good"}'
    other_headers: tuple[str, ...] = ()  # further names that mark a first row as a header

    def without_targets(self) -> "Schema":
        """Return the schema of rows to predict for."""
        return replace(self, roles=tuple(role for role in self.roles if not role.is_target))

    def header_names(self, settings: Settings, more: Iterable[str | None] = ()) -> tuple[str, ...]:
        """Return the names by which a reader knows a header: the usual ones, and the user's."""
        names = [*self.other_headers, *more, settings.task.group_field]
        for role in self.roles:
            named = role.named_in(settings) or ""
            names += [*role.usual, named]
            if role.is_many:
                names += named.split(",")
        return tuple(plain(name) for name in names if name)

    def trained_columns(self, config: Architecture) -> dict[str, str | None]:
        """Return each role's column in the model's training, or None if it had none.

        A column that had only a number is left out, since it says nothing of another file.
        """
        card: Mapping[str, Any] = config.head.task or {}
        if not card.get("text"):
            return {}
        trained = dict(zip(FIELD_SETTINGS, map(card.get, Fields._fields), strict=True))
        return {
            role.name: trained[role.setting]
            for role in self.roles
            if role.setting in trained and not str(trained[role.setting]).isdigit()
        }


def make_table(rows: Sequence[Row], settings: Settings) -> Table:
    """Return the table of some rows, as the run's `data.rules` sees it."""
    if settings.data.rules == 1:
        return first_rules.SampledTable(rows)
    return Table(rows)


def match_columns(
    rows: Sequence[Row],
    schema: Schema,
    settings: Settings,
    trained: Mapping[str, str | None] | None = None,
) -> "ColumnMatch":
    """Choose a column for each role, or refuse.

    The user's settings come first, then the `trained` columns by role, and then each role's own
    `find`, the targets before the others.
    """
    match = ColumnMatch(make_table(rows, settings), schema, settings)
    for role in schema.roles:
        _take_named(match, role)
    for role in schema.roles:
        if trained and role.name in trained and role.name not in match.chosen:
            _take_trained(match, role, trained[role.name])
    for role in sorted(schema.roles, key=lambda role: not role.is_target):
        if role.name not in match.chosen:
            _take_found(match, role)
    return match


class ColumnMatch:
    """The columns that a table has for the roles of a schema. `match_columns` makes one."""

    def __init__(self, table: Table, schema: Schema, settings: Settings) -> None:
        self.table = table
        self.schema = schema
        self.settings = settings
        self.roles = {role.name: role for role in schema.roles}
        self.chosen: dict[str, list[str]] = {}  # by role, and empty for one that the table lacks
        self.found: list[str] = []  # the roles whose columns neither the user nor the model named
        self._kinds = {role.name: role.kind for role in schema.roles}
        if settings.data.rules == 1:
            self._kinds = {
                name: first_rules.KINDS.get(kind, kind) for name, kind in self._kinds.items()
            }

    def column(self, role: str) -> str | None:
        """Return the column of a role, or None if it has none."""
        return next(iter(self.chosen.get(role, ())), None)

    @property
    def free(self) -> list[str]:
        """The columns that hold neither a role nor the groups."""
        taken = [column for columns in self.chosen.values() for column in columns]
        taken += self.table.find_all([self.settings.task.group_field])
        return [column for column in self.table.names if column not in taken]

    def find_free(self, names: Iterable[str | None]) -> list[str]:
        """Return the free columns that have one of these names, in the order of the names."""
        free = self.free
        return [column for column in self.table.find_all(names) if column in free]

    @property
    def fields(self) -> Fields:
        """The columns of the text, the pair and the label, as a model's card records them."""
        by_setting = {
            role.setting: ",".join(self.chosen[role.name]) or None for role in self.schema.roles
        }
        text, pair, label = map(by_setting.get, FIELD_SETTINGS)
        return Fields(text or "", pair, label)

    def read(self, role: str, row: Row) -> Any:
        """Return a role's value in a row, or None if the cell is empty or there is no column."""
        column = self.column(role)
        if column is None:
            return None
        return self._kinds[role](self.table.cell(row, column), row.place)

    def read_each(self, role: str, row: Row) -> dict[str, Any]:
        """Return the value in each of a role's columns, by column."""
        kind = self._kinds[role]
        return {name: kind(self.table.cell(row, name), row.place) for name in self.chosen[role]}

    def carry_to(self, rows: Sequence[Row], with_targets: bool = True) -> "ColumnMatch":
        """Find the same columns in other rows, such as another split, or refuse."""
        schema = self.schema
        if not with_targets:
            schema = schema.without_targets()
        table = self.table
        if rows:
            table = make_table(rows, self.settings)
        other = ColumnMatch(table, schema, self.settings)
        for role in schema.roles:
            other.chosen[role.name] = [
                self._carry_column(column, role, other) for column in self.chosen[role.name]
            ]
        return other

    def _carry_column(self, column: str, role: Role, other: "ColumnMatch") -> str:
        """Return a column's name in other rows. All may lack an optional one that some here do."""
        is_absent = other.table.find_named(column) is None
        if is_absent and role.is_optional and self.table.is_sparse(column):
            return column
        return other.require(column, role)

    def require(self, name: str, role: Role) -> str:
        """Return the column with a name that was given for a role, or refuse."""
        if column := self.table.find_named(name):
            return column
        raise self.refusal(f"there is no column '{name}'. It has", role)

    def refusal(self, problem: str, role: Role, columns: Sequence[str] = ()) -> InputError:
        """Return an error that lists the columns, the role's setting and an accepted layout."""
        listed = self.table.describe(columns or self.table.names)
        message = f"In {self.table.file} {problem}: {listed}."
        if role.setting and role.is_many:
            message += f" Name one or several: --set {role.setting}=NAME,NAME."
        elif role.setting:
            message += f" Name one: --set {role.setting}=NAME."
        return InputError(f"{message} An accepted layout: {self.schema.layout}")

    def report(self, also_used: Iterable[str] = ()) -> None:
        """Say which columns are taken, which of those are guesses, and which are left."""
        if len(self.table.names) == 1:
            return
        taken = [
            f"the {role.name} from {_quote(self.chosen[role.name])}"
            for role in self.schema.roles
            if self.chosen[role.name]
        ]
        account = f"Taking {', '.join(taken)}."
        used = set(also_used)
        if unused := [column for column in self.free if column not in used]:
            account += f" Not used: {', '.join(unused)[:_LONGEST_LISTING]}."
        if guesses := [f"the {role.name} (see {role.setting})" for role in self._list_guessed()]:
            account += f" Guessed from the cells: {', '.join(guesses)}."
        log.info(account)

    def _list_guessed(self) -> list[Role]:
        """Return the roles with a column that nobody named, and that has no usual name."""
        return [
            role
            for role in self.schema.roles
            if role.setting and role.name in self.found
            if any(plain(name) not in (*role.usual, *LIKELY) for name in self.chosen[role.name])
        ]


def _quote(columns: Iterable[str]) -> str:
    return ", ".join(f"'{column}'" for column in columns)[:_LONGEST_LISTING]


def _take_named(match: ColumnMatch, role: Role) -> None:
    """Give a role the columns that the user named, if any."""
    named = role.named_in(match.settings)
    if not named:
        return
    if named == "none" and role.is_optional:
        match.chosen[role.name] = []
        return
    columns = [match.require(name, role) for name in _split_names(match, role, named)]
    for other, taken in match.chosen.items():
        if shared := [column for column in columns if column in taken]:
            second = "target" if role.is_target else role.name
            raise InputError(
                f"In {match.table.file}, '{shared[0]}' cannot be both {other} and {second}. "
                "Give each a column."
            )
    match.chosen[role.name] = columns


def _take_trained(match: ColumnMatch, role: Role, trained: str | None) -> None:
    """Give a role the columns that it had in training, if the table has them all."""
    if trained is None:
        if role.is_optional:
            match.chosen[role.name] = []
        return
    names = _split_names(match, role, trained)
    columns = match.find_free(names)
    if len(columns) == len(names):
        match.chosen[role.name] = columns


def _take_found(match: ColumnMatch, role: Role) -> None:
    """Give a role the columns that its `find` returns, or refuse if that leaves doubt."""
    columns = list(role.find(match, role))
    is_ambiguous = len(columns) > 1 and not role.is_many
    is_missing = not columns and not role.is_optional
    if is_ambiguous or is_missing:
        raise match.refusal(f"it is unclear which column holds the {role.name}", role, columns)
    match.chosen[role.name] = columns
    match.found.append(role.name)


def _split_names(match: ColumnMatch, role: Role, names: str) -> list[str]:
    if role.is_many and not match.table.find([names]):
        return names.split(",")
    return [names]
