"""The columns that a statement writes, and how their values become whole rows."""

from collections.abc import Container, Mapping, Sequence
from datetime import datetime
from enum import Enum
from typing import Any
from uuid import uuid4

import orjson

from proxy import pgtypes as pg
from proxy.catalog.capabilities import Capabilities
from proxy.catalog.schema import DYNAMIC_FIELD, Collection, Field, Storage
from proxy.catalog.scope import Scope, choose_partitions
from proxy.dml.column_checks import BadValue, Fitter
from proxy.errors import SqlError, State
from proxy.milvus.writes.rows import DEFAULT_PARTITION, Records, members, stored_fields
from sqlparse_ext.expressions import Column, Name
from sqlparse_ext.statements import Table


class Placeholder(Enum):
    DEFAULT = "DEFAULT"


DEFAULT = Placeholder.DEFAULT
Given = Mapping[Field, Sequence[Any]]  # values for some columns and dynamic keys, or DEFAULT


class Destination:
    """The table of a statement that writes."""

    def __init__(
        self, collection: Collection, table: Table, partitions: Sequence[str], can: Capabilities
    ) -> None:
        self.collection, self.table, self.can = collection, table, can
        self.scope = Scope(collection, table)
        self.fields = stored_fields(collection)
        if table.partitions and any(each.partition_key for each in self.fields):
            message = f'table "{collection.name}" has a partition key, which picks the partition'
            raise SqlError(State.FEATURE_NOT_SUPPORTED, message, position=table.position)
        self.partitions = choose_partitions(table, collection, partitions)
        self._fitters = {each.name: Fitter(collection, each, can) for each in self.fields}

    @property
    def has_milvus_keys(self) -> bool:
        """Whether a row gets its key only as it arrives in Milvus."""
        return self.collection.key.auto_id and not self.can.own_keys

    def columns(self, names: Sequence[Name], repeated: str = State.DUPLICATE_COLUMN) -> list[Field]:
        chosen: dict[str, Field] = {}
        for name in names:
            field = self.scope.field(Column((), name, name.position), is_target=True)
            if field.name in chosen:
                message = f'column "{field.name}" specified more than once'
                raise SqlError(repeated, message, position=name.position)
            chosen[field.name] = field
        return list(chosen.values())

    def check_writable(self, field: Field, position: int, *, overriding: bool = False) -> None:
        """Refuse a value other than DEFAULT, if the column makes its own."""
        if field.storage is Storage.UNKNOWN:
            message = f'the type of column "{field.name}" is not supported'
            raise SqlError(State.FEATURE_NOT_SUPPORTED, message, position=position)
        is_identity = field.sequence == "always"
        if field.is_generated or field.auto_id or (is_identity and not overriding):
            raise SqlError(
                State.GENERATED_ALWAYS,
                f'cannot put a non-DEFAULT value into column "{field.name}"',
                position=position,
                detail="It is GENERATED ALWAYS." if is_identity else "Its values are generated.",
                hint="INSERT takes OVERRIDING SYSTEM VALUE." if is_identity else "Leave it out.",
            )

    def check_replaceable(self, position: int) -> None:
        """Refuse an UPDATE of rows that cannot be written again whole, as Milvus needs."""
        unknown = [each for each in self.collection.fields if each.storage is Storage.UNKNOWN]
        if unknown or self.has_milvus_keys:
            raise SqlError(
                State.FEATURE_NOT_SUPPORTED,
                f'cannot update the rows of table "{self.collection.name}"',
                position=position,
                detail=f'Column "{unknown[0].name}" has a type that could not be written back.'
                if unknown
                else "It has auto_id, so Milvus would give them new keys.",
                hint="Delete them, and insert new ones.",
            )

    def to_read(self, replaced: Sequence[Field], needed: Container[str]) -> tuple[Field, ...]:
        """What to read of a row that is about to change: all but the vectors that go unused."""
        unused = [each for each in replaced if each.storage.is_vector and each.name not in needed]
        return tuple(each for each in self.fields if each not in unused)

    def home(self) -> str:
        """The partition of new rows."""
        if len(self.partitions) > 1:
            message = "new rows can go into only one partition"
            raise SqlError(State.SYNTAX_ERROR, message, position=self.table.partitions[1].position)
        return self.partitions[0] if self.partitions else DEFAULT_PARTITION

    def fit(self, given: Given, before: Records) -> Records:
        """The rows `before`, with these values checked and put in."""
        columns = {field.name: values for field, values in given.items() if not field.dynamic}
        keys = {field.name: values for field, values in given.items() if field.dynamic}
        if keys or DYNAMIC_FIELD in columns:
            objects = columns.get(DYNAMIC_FIELD) or before[DYNAMIC_FIELD]
            columns[DYNAMIC_FIELD] = [
                self._merged(text, keys, place) for place, text in enumerate(objects)
            ]
        ordered = [each for each in self._fitters.items() if each[0] in columns]
        return before.replacing({name: fit(columns[name]) for name, fit in ordered})

    def _merged(self, text: str | None, keys: Mapping[str, Sequence[Any]], place: int) -> str:
        if text is None or text.startswith("{"):
            found = {key: bytes(raw).decode() for key, raw in members(text or "{}").items()}
            found |= {key: values[place] for key, values in keys.items()}
            if found.keys().isdisjoint(each.name for each in self.collection.fields):
                pairs = (f"{orjson.dumps(k).decode()}: {v}" for k, v in found.items() if v)
                return pg.stored_jsonb("{" + ", ".join(pairs) + "}")
        message = f'"{DYNAMIC_FIELD}" must be a JSON object, with no key named like a column'
        raise BadValue(SqlError(State.INVALID_PARAMETER_VALUE, message), place, DYNAMIC_FIELD)


def default_values(field: Field, count: int, now: datetime) -> list[Any]:
    """The defaults of a column that has no sequence."""
    if field.default_call == "gen_random_uuid":
        return [str(uuid4()) for _ in range(count)]
    return [now if field.default_call == "now" else field.default] * count
