"""Rows on their way into a table."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec

from proxy.catalog.schema import DYNAMIC_FIELD, Collection, Field, Storage
from proxy.milvus.requests import Batch

DEFAULT_PARTITION = "_default"

members = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode  # of a JSON object, each as text


def stored_fields(table: Collection) -> tuple[Field, ...]:
    """The fields that a write gives. Milvus computes the others, or leaves them NULL."""
    return tuple(
        each for each in table.fields if not each.function and each.storage is not Storage.UNKNOWN
    )


@dataclass(frozen=True, slots=True)
class Records:
    """Rows, a column at a time, as the values of `pgtypes`."""

    size: int
    columns: Mapping[str, Sequence[Any]]

    @classmethod
    def from_batch(cls, names: Iterable[str], batch: Batch) -> "Records":
        return cls(batch.size, dict(zip(names, map(list, batch.columns), strict=True)))

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, name: str) -> Sequence[Any]:
        return self.columns[name]

    def of(self, field: Field) -> Sequence[Any]:
        """A column's values, or those of a dynamic key."""
        if not field.dynamic:
            return self.columns[field.name]
        found = (members(text).get(field.name) for text in self.columns[DYNAMIC_FIELD])
        return [None if each is None else bytes(each).decode() for each in found]

    def take(self, places: Sequence[int]) -> "Records":
        """The rows at these places, in this order."""
        if len(places) == self.size and list(places) == list(range(self.size)):
            return self
        columns = self.columns.items()
        return Records(len(places), {name: [each[i] for i in places] for name, each in columns})

    def replacing(self, columns: Mapping[str, Sequence[Any]]) -> "Records":
        return Records(self.size, {**self.columns, **columns})

    def rows(self, names: Sequence[str]) -> Iterable[tuple[Any, ...]]:
        if not names:
            return [()] * self.size
        return zip(*(self.columns[name] for name in names), strict=True)


def joined(parts: Sequence[Records], names: Iterable[str]) -> Records:
    columns: dict[str, list[Any]] = {name: [] for name in names}
    for part in parts:
        for name, values in columns.items():
            values += part[name]
    return Records(sum(map(len, parts)), columns)
