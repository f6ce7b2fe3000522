"""Which field or partition a name in a statement means."""

from collections.abc import Iterable, Sequence

from proxy.catalog.schema import Collection, Field, Storage
from proxy.errors import SqlError, State, suggest
from proxy.pgtypes import JSONB
from sqlparse_ext.expressions import Column, Name
from sqlparse_ext.statements import Table

SCHEMA = "public"
SCORES = ("score", "_score")


def match_name(name: Name, candidates: Iterable[str]) -> str | None:
    """The candidate spelt as `name` or, if that is unquoted, the only one that differs in case."""
    names = list(candidates)
    if name.text in names:
        return name.text
    alike = [] if name.quoted else [each for each in names if each.lower() == name.text]
    return alike[0] if len(alike) == 1 else None


def score_name(collection: Collection) -> str:
    """What * calls the score of a hybrid search."""
    return "_score" if any(each.name.lower() == "score" for each in collection.fields) else "score"


class Scope:
    """The columns of a statement's one table, if it has one."""

    def __init__(self, collection: Collection | None, table: Table | None) -> None:
        self.collection = collection
        self.table = table
        self._fields = {each.name: each for each in collection.fields} if collection else {}

    def find(self, column: Column) -> Field | None:
        """The declared field of that name."""
        self.check_qualifiers(column.qualifiers)
        name = match_name(column.name, self._fields)
        return None if name is None else self._fields[name]

    def field(self, column: Column) -> Field:
        """The declared field of that name, or else the dynamic key."""
        if found := self.find(column):
            return found
        name = column.name
        alike = [f'"{each}"' for each in self._fields if each.lower() == name.text]
        if alike and not name.quoted:
            raise SqlError(
                State.AMBIGUOUS_COLUMN,
                f'column reference "{name.text}" is ambiguous',
                position=column.position,
                hint=f"Write {' or '.join(alike)}.",
            )
        if self.collection and self.collection.has_dynamic_fields:
            return Field(name.text, 0, JSONB, Storage.JSON, nullable=True, dynamic=True)
        path = ".".join(each.text for each in (*column.qualifiers, name))
        shown = path if column.qualifiers else f'"{path}"'
        raise SqlError(
            State.UNDEFINED_COLUMN,
            f"column {shown} does not exist",
            position=column.position,
            hint=suggest(name.text, self._fields),
        )

    def check_qualifiers(self, qualifiers: Sequence[Name]) -> None:
        """Refuse a `[[database.]schema.]table.` that is not this table."""
        if not qualifiers:
            return
        alias = self.table.alias if self.table else None
        names_table = self._names_table(qualifiers)
        if [each.text for each in qualifiers] == [alias.text] if alias else names_table:
            return
        problem, hint = "missing", None
        if alias and names_table:
            problem = "invalid reference to"
            hint = f'Perhaps you meant to reference the table alias "{alias.text}".'
        raise SqlError(
            State.UNDEFINED_TABLE,
            f'{problem} FROM-clause entry for table "{qualifiers[-1].text}"',
            position=qualifiers[0].position,
            hint=hint,
        )

    def _names_table(self, qualifiers: Sequence[Name]) -> bool:
        if self.collection is None:
            return False
        path = (self.collection.name, SCHEMA, self.collection.database)
        return len(qualifiers) <= len(path) and all(
            match_name(given, [real]) for given, real in zip(qualifiers[::-1], path, strict=False)
        )


def choose_partitions(
    table: Table, collection: Collection, partitions: Sequence[str]
) -> tuple[str, ...]:
    return tuple(dict.fromkeys(_partition(e, collection, partitions) for e in table.partitions))


def _partition(name: Name, collection: Collection, partitions: Sequence[str]) -> str:
    if found := match_name(name, partitions):
        return found
    raise SqlError(
        State.UNDEFINED_TABLE,
        f'partition "{name.text}" of table "{collection.name}" does not exist',
        position=name.position,
        hint=suggest(name.text, partitions),
    )
