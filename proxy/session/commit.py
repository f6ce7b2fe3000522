"""Commits one table's write log: checks it against the table as it is now, then sends it."""

import asyncio
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from proxy.catalog.schema import Collection, Field
from proxy.errors import SqlError, State
from proxy.milvus.writes.rows import Records, joined
from proxy.milvus.writes.writer import Writer
from proxy.session.write_log import Entry, Kind, WriteLog

_CALL_BYTES = 8 << 20
CALL_ROWS = 4096


def digests(rows: Records, names: Sequence[str]) -> list[int]:
    return [hash(repr(row)) for row in rows.rows(names)]


def duplicate_key(table: Collection, key: Any, line: int | None) -> SqlError:
    return SqlError(
        State.UNIQUE_VIOLATION,
        f'duplicate key value violates unique constraint "{table.key_constraint}"',
        detail=f"Key ({table.key.name})=({key}) already exists.",
        where=f"COPY {table.real_name}, line {line}" if line else None,
    )


def serialization_error(table: Collection, what: str) -> SqlError:
    return SqlError(
        State.SERIALIZATION_FAILURE,
        "could not serialize access due to concurrent update",
        detail=f'Another transaction has changed {what} of table "{table.real_name}".',
        hint="Nothing was written. Run the transaction again.",
    )


class TableCommit:
    """Only the last state of each row is sent, so the order of the entries does not matter."""

    def __init__(self, log: WriteLog, writer: Writer) -> None:
        self._log = log
        self._writer = writer
        self._rewritten = not log.only_inserts
        self._caught_up = False

    async def check(self) -> None:
        """Raise unless each row is as the transaction first found it: absent, or unchanged."""
        for group in self._groups():
            expected: dict[tuple[str, ...], dict[Any, tuple[Entry, int]]] = defaultdict(dict)
            first = self._log.earliest(_keys(group)) if self._rewritten else {}
            for number, entry in group.items():
                expected[entry.watched] |= {
                    key: (entry, place)
                    for place, key in enumerate(entry.keys)
                    if not first or first[key].entry == number
                }
            for watched, rows in expected.items():
                await (self._expect_same(watched, rows) if watched else self._expect_absent(rows))

    async def apply(self) -> None:
        """Deletions go last, so that a failure on the way loses no row whose key has changed."""
        has_deletions = False
        for group in self._groups():
            has_deletions |= any(entry.kind is Kind.DELETE for entry in group.values())
            for (is_stored, partition), parts in self._rows(group).items():
                send = self._writer.overwrite if is_stored else self._writer.insert
                rows = parts[0] if len(parts) == 1 else joined(parts, parts[0].columns)
                await send(rows, partition)
            await asyncio.sleep(0)
        for group in self._groups() if has_deletions else ():
            final = self._final(group, deleted=True)
            if keys := [entry.keys[place] for _, entry, place, stored in final if stored]:
                await self._writer.delete(keys)

    async def _fetch(self, keys: Sequence[Any], fields: Sequence[Field]) -> Records:
        """A server takes a tick of its clock to catch up with all writes, so it is asked once."""
        found = await self._writer.fetch(keys, fields, newest=not self._caught_up)
        self._caught_up |= bool(keys)
        return found

    async def _expect_absent(self, rows: dict[Any, tuple[Entry, int]]) -> None:
        table = self._writer.table
        found = await self._fetch(list(rows), [table.key])
        for key in found[table.key.name]:
            entry, place = rows[key]
            if entry.conditional:
                raise serialization_error(table, f"row {key}")
            raise duplicate_key(table, key, entry.lines[place] if entry.lines else None)

    async def _expect_same(
        self, watched: tuple[str, ...], rows: dict[Any, tuple[Entry, int]]
    ) -> None:
        table = self._writer.table
        fields = [each for each in table.fields if each.name in watched]
        found = await self._fetch(list(rows), fields)
        current = dict(zip(found[table.key.name], digests(found, watched), strict=True))
        for key, (entry, place) in rows.items():
            if current.get(key) != entry.digests[place]:
                raise serialization_error(table, f"row {key}")

    def _groups(self) -> Iterator[dict[int, Entry]]:
        """Runs of entries, by number, that make about one call."""
        group: dict[int, Entry] = {}
        rows = weight = 0
        for number in range(len(self._log)):
            entry = self._log.entry(number)
            rows, weight = rows + len(entry.keys), weight + self._log.weight(number)
            if group and (rows > CALL_ROWS or weight > _CALL_BYTES):
                yield group
                group, rows, weight = {}, len(entry.keys), self._log.weight(number)
            group[number] = entry
        if group:
            yield group

    def _final(
        self, group: dict[int, Entry], *, deleted: bool
    ) -> Iterator[tuple[int, Entry, int, bool]]:
        """Where each row's last change is, and whether Milvus has a row under its key."""
        log, keys = self._log, _keys(group) if self._rewritten else []
        first, last = log.earliest(keys), log.latest(keys, len(log))
        for number, entry in group.items():
            if deleted != (entry.kind is Kind.DELETE):
                continue
            for place, key in enumerate(entry.keys):
                if not last or last[key].entry == number:
                    kind = first[key].kind if first else entry.kind
                    yield number, entry, place, kind is not Kind.INSERT

    def _rows(self, group: dict[int, Entry]) -> dict[tuple[bool, str], list[Records]]:
        places: dict[int, dict[tuple[bool, str], list[int]]] = defaultdict(
            lambda: defaultdict(list)
        )
        for number, entry, place, is_stored in self._final(group, deleted=False):
            places[number][is_stored, entry.partitions[place]].append(place)
        calls = defaultdict(list)
        for number, by_call in places.items():
            rows = self._log.rows(number)
            for call, chosen in by_call.items():
                calls[call].append(rows.take(chosen))
        return calls


def _keys(group: dict[int, Entry]) -> list[Any]:
    return [key for entry in group.values() for key in entry.keys]
