"""What one transaction has written to one table, and how COMMIT checks and sends it.

Both move to private temporary files as they grow, so memory does not follow the number of rows.
"""

import asyncio
import errno
import pickle
import sqlite3
import weakref
from array import array
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from enum import IntEnum
from itertools import groupby
from operator import itemgetter
from tempfile import SpooledTemporaryFile
from typing import IO, Any, NamedTuple

import orjson

from proxy.catalog.schema import Collection
from proxy.config import Limits
from proxy.errors import SqlError, State
from proxy.milvus.requests import Records, joined
from proxy.milvus.writes.writer import Writer

_INDEX = """
    PRAGMA journal_mode = OFF;
    PRAGMA cache_size = -16384;
    CREATE TABLE versions (key, entry, place, kind, PRIMARY KEY (key, entry)) WITHOUT ROWID;
    BEGIN;
"""
_INDEX_BYTES_PER_KEY = 24
_CALL_BYTES = 8 << 20
CALL_ROWS = 4096


class Kind(IntEnum):
    INSERT = 0
    UPDATE = 1
    DELETE = 2


@dataclass(frozen=True, slots=True)
class Entry:
    """One INSERT, UPDATE or DELETE of distinct keys. The rows' values are stored beside it."""

    kind: Kind
    keys: Sequence[Any]
    partitions: Sequence[str] = ()
    watched: tuple[str, ...] = ()  # the columns that were read before the change
    digests: Sequence[int] = ()  # of those columns, to tell if another has changed the row since
    lines: Sequence[int] = ()  # of a COPY
    conditional: bool = False  # an insert that would not have been made had the key been there


class Version(NamedTuple):
    entry: int
    place: int
    kind: Kind


class WriteLog:
    def __init__(self, limits: Limits) -> None:
        self._log = SpooledTemporaryFile(limits.held_bytes_in_memory)  # noqa: SIM115
        self._index = sqlite3.connect("", isolation_level=None, check_same_thread=False)
        self._index.executescript(_INDEX)
        self._offsets = array("q", [0])  # of each entry and of its rows, then the end
        self._keys = 0
        self.only_inserts = True  # then no key comes twice
        self.close = weakref.finalize(self, _close, self._log, self._index)

    def __len__(self) -> int:
        return len(self._offsets) // 2

    @property
    def size(self) -> int:
        return self._offsets[-1] + _INDEX_BYTES_PER_KEY * self._keys

    def add(self, entry: Entry, rows: Records | None) -> None:
        with _storing():
            self._log.seek(self._offsets[-1])
            ends = []
            for part in entry, rows:
                pickle.dump(part, self._log, pickle.HIGHEST_PROTOCOL)
                ends.append(self._log.tell())
            self._log.flush()
            self._offsets.extend(ends)
            self._keys += len(entry.keys)
            self.only_inserts &= entry.kind is Kind.INSERT
            self._index.execute(
                "INSERT INTO versions SELECT value, ?, key, ? FROM json_each(?)",
                (len(self) - 1, entry.kind.value, _listed(entry.keys)),
            )

    def drop_last(self) -> None:
        last = len(self) - 1
        keys = self.entry(last).keys
        with _storing():
            delete = (
                "DELETE FROM versions WHERE key IN (SELECT value FROM json_each(?)) AND entry = ?"
            )
            self._index.execute(delete, (_listed(keys), last))
        self._keys -= len(keys)
        del self._offsets[-2:]

    def entry(self, number: int) -> Entry:
        entry: Entry = self._load(2 * number)
        return entry

    def rows(self, number: int) -> Records:
        rows: Records = self._load(2 * number + 1)
        return rows

    def weight(self, number: int) -> int:
        """About how many bytes an entry's rows take."""
        return self._offsets[2 * number + 2] - self._offsets[2 * number + 1]

    def latest(self, keys: Sequence[Any], length: int) -> dict[Any, Version]:
        """The last change to each of these keys among the first `length` entries."""
        return self._versions("max", keys, length) if length else {}

    def earliest(self, keys: Sequence[Any]) -> dict[Any, Version]:
        return self._versions("min", keys, len(self))

    def _versions(self, pick: str, keys: Sequence[Any], length: int) -> dict[Any, Version]:
        with _storing():
            found = self._index.execute(
                f"SELECT asked.key, {pick}(entry), place, kind FROM json_each(?) AS asked "
                "CROSS JOIN versions WHERE versions.key = value AND entry < ? GROUP BY asked.key",
                (_listed(keys), length),
            )
            return {keys[at]: Version(entry, place, Kind(kind)) for at, entry, place, kind in found}

    def _load(self, part: int) -> Any:
        with _storing():
            self._log.seek(self._offsets[part])
            return pickle.loads(self._log.read(self._offsets[part + 1] - self._offsets[part]))


def _listed(keys: Sequence[Any]) -> str:
    """Keys as a JSON array. Text is escaped once more, as SQLite would cut it off at a NUL."""
    is_text = keys and isinstance(keys[0], str)
    return orjson.dumps(list(map(repr, keys) if is_text else keys)).decode()


def _close(log: IO[bytes], index: sqlite3.Connection) -> None:
    index.close()
    with suppress(OSError):  # what a full disk left in its buffer
        log.close()


@contextmanager
def _storing() -> Iterator[None]:
    try:
        yield
    except (OSError, sqlite3.DatabaseError) as error:
        if isinstance(error, OSError):
            full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        else:
            full = error.sqlite_errorcode == sqlite3.SQLITE_FULL
        raise SqlError(
            State.DISK_FULL if full else State.IO_ERROR,
            f"could not hold this transaction's rows in a temporary file: {error}",
            hint="Commit in smaller parts, or give the proxy a TMPDIR with more room.",
        ) from None


def digests(columns: Iterable[Sequence[Any]]) -> list[int]:
    """A number for each row, by which to tell later whether it has changed."""
    return [hash(repr(row)) for row in zip(*columns, strict=True)]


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
    """Checks and sends one log. Only each row's last state is sent, so order does not matter."""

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
                await self._expect(watched, rows)

    async def apply(self) -> None:
        # Deletions go last, so that a failure on the way loses no row whose key has changed.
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
            if keys := [group[n].keys[place] for n, place, is_stored in final if is_stored]:
                await self._writer.delete(keys)

    async def _expect(self, watched: tuple[str, ...], rows: dict[Any, tuple[Entry, int]]) -> None:
        """Check rows of which these columns were read. Those without any were inserted."""
        table = self._writer.table
        fields = [each for each in table.fields if each.name in watched] or [table.key]
        # Only the first call waits for the newest writes, as that takes a tick.
        found = await self._writer.fetch(list(rows), fields, newest=not self._caught_up)
        self._caught_up |= bool(rows)
        keys = found[table.key.name]
        if watched:
            current = dict(zip(keys, digests(found[name] for name in watched), strict=True))
            for key, (entry, place) in rows.items():
                if current.get(key) != entry.digests[place]:
                    raise serialization_error(table, f"row {key}")
        elif keys:
            entry, place = rows[keys[0]]
            if entry.conditional:
                raise serialization_error(table, f"row {keys[0]}")
            raise duplicate_key(table, keys[0], entry.lines[place] if entry.lines else None)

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

    def _final(self, group: dict[int, Entry], *, deleted: bool) -> Iterator[tuple[int, int, bool]]:
        """Where each row's last change is, and whether Milvus has a row under its key."""
        log, keys = self._log, _keys(group) if self._rewritten else []
        first, last = log.earliest(keys), log.latest(keys, len(log))
        for number, entry in group.items():
            if deleted != (entry.kind is Kind.DELETE):
                continue
            for place, key in enumerate(entry.keys):
                if not last or last[key].entry == number:
                    kind = first[key].kind if first else entry.kind
                    yield number, place, kind is not Kind.INSERT

    def _rows(self, group: dict[int, Entry]) -> dict[tuple[bool, str], list[Records]]:
        """The rows to send, by whether Milvus has them and by partition."""
        calls = defaultdict(list)
        for number, final in groupby(self._final(group, deleted=False), itemgetter(0)):
            rows, homes = self._log.rows(number), group[number].partitions
            places = defaultdict(list)
            for _, place, is_stored in final:
                places[is_stored, homes[place]].append(place)
            for call, chosen in places.items():
                calls[call].append(rows.take(chosen))
        return calls


def _keys(group: dict[int, Entry]) -> list[Any]:
    return [key for entry in group.values() for key in entry.keys]
