"""A collection's rows in memory: immutable segments, and snapshots of which rows are live.

Each write adds a segment and marks the rows that it replaces as dead, in a copy of their segment's
mask. A segment is merged with the smaller ones once they outweigh it, so a row is copied only a few
times and a collection has few segments. A key is live in at most one of them.
"""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any, NamedTuple, TypeVar

import numpy as np
import pyarrow as pa

from proxy.engine.schema import PARTITION, Schema
from proxy.engine.terms import Postings

T = TypeVar("T")

MAX_ROWS, MAX_BYTES = 1 << 16, 96 << 20  # of a segment; its postings number rows in 16 bits
ROW_BITS = 16  # a row's address is its segment's place in the snapshot, and then these bits
_TINY_ROWS = 32  # merging these costs less than searching them apart
_BULK_ROWS = 1000  # these merge four at a time, which halves the copying in a load
_DERIVED_KEPT = 64
NO_ROWS = np.zeros(0, np.int64)


def addresses_of(rows: Iterable[np.ndarray]) -> np.ndarray:
    """The addresses of rows that are given for each segment of a snapshot in turn."""
    found = [each + (number << ROW_BITS) for number, each in enumerate(rows) if len(each)]
    return np.concatenate([NO_ROWS, *found])


def matrix_of(column: pa.Array) -> np.ndarray:
    """A column of dense vectors, without a copy. A NULL row holds anything."""
    width, values = column.type.list_size, column.values
    start = 4 * (values.offset + column.offset * width)
    data = values.buffers()[1] or b""
    return np.frombuffer(data, "<f4", len(column) * width, start).reshape(-1, width)


def keys_of(column: pa.Array) -> np.ndarray:
    keys: np.ndarray = column.to_numpy(zero_copy_only=False)
    return keys


class Segment:
    """Rows in the order of their keys, with whatever reads have derived from them."""

    def __init__(self, rows: pa.RecordBatch, keys: np.ndarray) -> None:
        self.rows, self.keys = rows, keys
        ends: list[Any] = keys[[0, -1]].tolist() if len(keys) else [None, None]
        self.first, self.last = ends
        self.row_bytes = rows.nbytes / max(1, len(keys))
        self._derived: dict[Hashable, Any] = {}
        self._postings: dict[str, Postings] = {}

    def derived(self, name: Hashable, make: Callable[[], T]) -> T:
        value: T | None = self._derived.get(name)
        if value is None:
            if len(self._derived) >= _DERIVED_KEPT:
                self._derived = {}
            value = self._derived[name] = make()
        return value

    def postings(self, schema: Schema, name: str) -> Postings:
        """The inverted index of a sparse field, or of the terms of a text field."""
        name = next((output for output, text in schema.bm25.items() if text == name), name)
        if name not in self._postings:
            column = self.rows[name]
            if not schema.fields[name].is_vector:
                column = schema.vocabulary(name).vectors(column)
            self._postings[name] = Postings(column)
        return self._postings[name]

    def may_have(self, keys: np.ndarray) -> bool:
        return bool(len(keys) and self.first <= keys[-1] and keys[0] <= self.last)

    def find(self, keys: np.ndarray) -> np.ndarray:
        """The rows that have these keys, which are sorted."""
        if not self.may_have(keys):
            return NO_ROWS
        rows = np.minimum(self.keys.searchsorted(keys), len(self.keys) - 1)
        found: np.ndarray = rows[self.keys[rows] == keys]
        return found


class Part(NamedTuple):
    """A segment as one snapshot sees it."""

    segment: Segment
    live: np.ndarray
    size: int  # its live rows

    @property
    def weight(self) -> float:
        """How full it is, where 1 is the most that a merge may make."""
        return self.size * max(1 / MAX_ROWS, self.segment.row_bytes / MAX_BYTES)

    def live_rows(self) -> pa.RecordBatch:
        rows = self.segment.rows
        return rows if self.size == len(rows) else rows.filter(self.live)

    def within(self, partitions: Sequence[str]) -> np.ndarray:
        """The mask of the live rows in these partitions, or in all if none is named."""
        if not partitions:
            return self.live
        rows = self.segment.rows
        codes = self.segment.derived(PARTITION, lambda: rows[PARTITION].dictionary_encode())
        named = np.array([name in partitions for name in codes.dictionary.tolist()])
        mask: np.ndarray = self.live & named[codes.indices.to_numpy()]
        return mask


@dataclass(frozen=True, slots=True)
class Snapshot:
    schema: Schema
    parts: tuple[Part, ...] = ()
    seq: int = 0  # the number of the latest write that it has

    @property
    def size(self) -> int:
        return sum(part.size for part in self.parts)

    def find(self, keys: np.ndarray) -> np.ndarray:
        """The addresses of the live rows that have these keys, which are sorted."""
        found = ((part.segment.find(keys), part.live) for part in self.parts)
        return addresses_of(rows[live[rows]] if len(rows) else rows for rows, live in found)

    def keys_at(self, addresses: np.ndarray) -> np.ndarray:
        keys = np.empty(len(addresses), self.parts[0].segment.keys.dtype if self.parts else "i8")
        for number, places, rows in _by_segment(addresses):
            keys[places] = self.parts[number].segment.keys[rows]
        return keys

    def take(self, addresses: np.ndarray, names: Sequence[str]) -> pa.RecordBatch:
        """These columns of these rows, in that order."""
        groups = list(_by_segment(addresses))
        taken = [self.parts[n].segment.rows.select(names).take(rows) for n, _, rows in groups]
        if len(taken) < 2:
            return taken[0] if taken else self.schema.no_rows.select(names)
        order = np.concatenate([places for _, places, _ in groups]).argsort()
        return pa.concat_batches(taken).take(order)

    def values_at(self, addresses: np.ndarray, column: Callable[[Segment], pa.Array]) -> list[Any]:
        values: list[Any] = [None] * len(addresses)
        for number, places, rows in _by_segment(addresses):
            found = column(self.parts[number].segment).take(rows).tolist()
            for place, value in zip(places.tolist(), found, strict=True):
                values[place] = value
        return values

    def without(self, addresses: np.ndarray) -> "Snapshot":
        parts = list(self.parts)
        for number, _, rows in _by_segment(addresses):
            live = parts[number].live.copy()
            live[rows] = False
            part = parts[number] = Part(parts[number].segment, live, int(np.count_nonzero(live)))
            if 0 < part.size < len(live) // 2:
                parts[number] = self._merged([part])
        return replace(self, parts=tuple(part for part in parts if part.size))

    def having(self, rows: pa.RecordBatch) -> "Snapshot":
        """A snapshot in which these rows replace any of their keys. The last of a key counts."""
        snapshot = self
        for start in range(0, len(rows), MAX_ROWS):
            piece = rows.slice(start, MAX_ROWS)
            part = self._part(piece, keys_of(piece[self.schema.key.name]))
            snapshot = snapshot.without(snapshot.find(part.segment.keys))
            snapshot = replace(snapshot, parts=self._tidied([*snapshot.parts, part]))
        return snapshot

    def _tidied(self, parts: list[Part]) -> tuple[Part, ...]:
        parts.sort(key=lambda part: part.size)
        count = smaller = 0
        for place, weight in enumerate(accumulate(part.weight for part in parts)):
            size = parts[place].size
            needed = 0 if size <= _TINY_ROWS else size if size < _BULK_ROWS else 2.5 * size
            if place and weight <= 1 and smaller >= needed:
                count = place + 1
            smaller += size
        if count:
            parts[:count] = [self._merged(parts[:count])]
        return tuple(sorted(parts, key=lambda part: part.segment.first))

    def _merged(self, parts: list[Part]) -> Part:
        parts = sorted(parts, key=lambda part: part.segment.first)
        keys = np.concatenate([part.segment.keys[part.live] for part in parts])
        return self._part(pa.concat_batches([part.live_rows() for part in parts]), keys)

    def _part(self, rows: pa.RecordBatch, keys: np.ndarray) -> Part:
        if not (keys[1:] > keys[:-1]).all():
            order = keys.argsort(kind="stable")
            order = order[np.r_[keys[order[1:]] != keys[order[:-1]], True]]
            rows, keys = rows.take(order), keys[order]
        part = Part(Segment(rows, keys), np.ones(len(keys), bool), len(keys))
        if part.weight > 0.3:  # it will hardly be merged again, so no search need wait for this
            for name in self.schema.bm25:
                part.segment.postings(self.schema, name)
        return part


def _by_segment(addresses: np.ndarray) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
    """Each segment's number, the places of its addresses, and their rows."""
    numbers = addresses >> ROW_BITS
    for number in np.bincount(numbers).nonzero()[0].tolist():
        places = (numbers == number).nonzero()[0]
        yield number, places, addresses[places] & (MAX_ROWS - 1)
