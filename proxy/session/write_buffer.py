"""A transaction's changes, which wait here for COMMIT, and the tables as it sees them."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncGenerator, Callable, Mapping, Sequence
from contextlib import AsyncExitStack, aclosing
from dataclasses import dataclass, field, replace
from typing import Any

from proxy.catalog.schema import Collection, Field
from proxy.conditions.filters import AllOf, Compare, Filter, OneOf
from proxy.conditions.matching import matches
from proxy.errors import NotNative, SchemaChanged, SqlError, State
from proxy.milvus.requests import Batch, Count, Nearest, Read, Scan
from proxy.milvus.writes import sequences
from proxy.milvus.writes.rows import DEFAULT_PARTITION, Records, joined, stored_fields
from proxy.milvus.writes.writer import Writer
from proxy.session.state import SessionState
from proxy.session.transaction import Participant
from proxy.session.write_log import Entry, Kind, TableCommit, Version, WriteLog, serialization_error

Batches = AsyncGenerator[Batch, None]
_ENTRIES_PER_TURN = 64


@dataclass(eq=False, slots=True)
class TableView:
    is_empty: bool = False  # created or truncated in this transaction: Milvus's rows do not count
    is_altered: bool = False  # in a way that reads and writes cannot follow until COMMIT
    has_unnamed_rows: bool = False  # Milvus will give them their keys
    is_read: bool = False  # perhaps by a cursor that outlives the transaction
    drawn: dict[str, int] | None = None  # by column, if its sequences start over at COMMIT
    log: WriteLog | None = None
    statement_start: int | None = None  # the length of the log before the write that is running
    writer: Writer | None = field(default=None, repr=False)
    lookups: int = 0  # made to tell duplicate keys at once
    unchecked: list[Any] = field(default_factory=list)  # keys that wait for such a lookup

    @property
    def visible(self) -> int:
        """How many entries of the log a read sees. A statement does not see its own changes."""
        return len(self.log or ()) if self.statement_start is None else self.statement_start

    def versions(self, keys: Sequence[Any]) -> dict[Any, Version]:
        return self.log.latest(keys, len(self.log)) if self.log else {}

    async def fetch(self, writer: Writer, keys: Sequence[Any], fields: Sequence[Field]) -> Records:
        """The rows that have these keys, in any order."""
        versions = self.versions(keys)
        parts = _held_rows(self.log, versions) if self.log else []
        if not self.is_empty:
            parts.append(await writer.fetch([k for k in keys if k not in versions], fields))
        return joined(parts, [each.name for each in fields])

    async def locate(self, writer: Writer, keys: Sequence[Any]) -> list[str]:
        """The partition of each of these rows."""
        versions = self.versions(keys)
        stored = [key for key in keys if key not in versions]
        found = await writer.locate(stored) if stored else {}
        if log := self.log:
            entries = {n: log.entry(n) for n in {each.entry for each in versions.values()}}
            found |= {key: entries[n].partitions[place] for key, (n, place, _) in versions.items()}
        return [found.get(key, DEFAULT_PARTITION) for key in keys]

    def read(self, request: Scan | Count, stored: Callable[[Read], Batches]) -> Batches:
        """Rows as they are now, whatever is written while they are read."""
        if isinstance(request, Count):
            source = replace(request.source, outputs=())
            return _count(self.read(Scan(source, request.filter, None, 0), stored))
        self.is_read = True
        rows = self._scan(request, stored, self.log, self.visible)
        return _window(rows, request.offset, request.limit)

    async def _scan(
        self, scan: Scan, stored: Callable[[Read], Batches], log: WriteLog | None, length: int
    ) -> Batches:
        source, key = scan.source, scan.source.collection.key
        if not self.is_empty:
            outputs = tuple(dict.fromkeys([*source.outputs, key]))
            whole = Scan(replace(source, outputs=outputs), scan.filter, None, 0)
            async with aclosing(stored(whole)) as batches:
                async for batch in batches:
                    keys = batch.columns[outputs.index(key)]
                    held = log.latest(keys, length) if log else {}
                    kept = [place for place, each in enumerate(keys) if each not in held]
                    columns = batch.columns[: len(source.outputs)]
                    yield Batch(len(kept), [[each[i] for i in kept] for each in columns])
        if log:
            async for rows in _candidates(log, length, scan):
                names = list(rows.columns)
                found = (dict(zip(names, row, strict=True)) for row in rows.rows(names))
                rows = rows.take([i for i, row in enumerate(found) if matches(scan.filter, row)])
                yield Batch(rows.size, [rows.of(each) for each in source.outputs])


def _held_rows(
    log: WriteLog, versions: dict[Any, Version], partitions: Sequence[str] = ()
) -> list[Records]:
    by_entry = defaultdict(list)
    for entry, place, kind in versions.values():
        if kind is not Kind.DELETE:
            by_entry[entry].append(place)
    parts = []
    for number, places in sorted(by_entry.items()):
        if partitions:
            homes = log.entry(number).partitions
            places = [place for place in places if homes[place] in partitions]
        parts.append(log.rows(number).take(sorted(places)))
    return parts


async def _candidates(log: WriteLog, length: int, scan: Scan) -> AsyncGenerator[Records, None]:
    """The held rows that may match. By key they are found without a pass over all the others."""
    partitions = scan.source.partitions
    if keys := _named_keys(scan.filter):
        for rows in _held_rows(log, log.latest(keys, length), partitions):
            yield rows
        return
    for number in range(length):
        keys = log.entry(number).keys
        current = {k: v for k, v in log.latest(keys, length).items() if v.entry == number}
        for rows in _held_rows(log, current, partitions):
            yield rows
        if len(keys) > 1 or number % _ENTRIES_PER_TURN == 0:
            await asyncio.sleep(0)


def _named_keys(where: Filter) -> Sequence[Any]:
    match where:
        case OneOf(Field(primary=True), values, False):
            return values
        case Compare(Field(primary=True), "=", value):
            return [value]
        case AllOf(parts):
            return next(filter(None, map(_named_keys, parts)), ())
    return ()


async def _window(batches: Batches, skip: int, left: int | None) -> Batches:
    async with aclosing(batches):
        while left != 0 and (batch := await anext(batches, None)):
            wanted = slice(skip, None if left is None else skip + left)
            skip = max(0, skip - batch.size)
            if size := len(range(batch.size)[wanted]):
                left = None if left is None else left - size
                yield Batch(size, [column[wanted] for column in batch.columns])


async def _count(batches: Batches) -> Batches:
    yield Batch(1, [[sum([batch.size async for batch in batches])]])


class Step:
    """One held change: a definition, or rows to write. Tables go by their real names.

    `check` and `apply` run under the locks of its tables, and must not take those again.
    """

    mark = 0
    leaves: Mapping[str, Collection | None] = {}  # tables as it leaves them; None if dropped
    defines: Mapping[str, Collection | None] = {}  # those of them that reads must be planned for
    touches: frozenset[str] = frozenset()  # tables that read otherwise once it is applied
    locks: frozenset[str] = frozenset()  # others that it needs to itself
    empties: frozenset[str] = frozenset()  # touched tables that it creates or truncates
    restarts: frozenset[str] = frozenset()  # touched tables whose sequences start over
    keeps_rows = False  # it changes no row and no column, so reads and writes can go on past it

    async def check(self) -> None:
        """Raise if it can no longer be applied. All steps are checked before any is applied."""

    async def apply(self) -> None:
        raise NotImplementedError

    def discard(self) -> None:
        """Free what it holds, applied or not."""


class _Writes(Step):
    """A run of entries in a write log. Its last run commits them all."""

    keeps_rows = True

    def __init__(self, state: SessionState, held: TableView, log: WriteLog, writer: Writer) -> None:
        self.touches = frozenset({writer.table.name})
        self._state, self.held, self.log, self.writer = state, held, log, writer
        self.start = self.stop = len(log)
        self.commit: TableCommit | None = None

    async def check(self) -> None:
        state, writer, table = self._state, self.writer, self.writer.table
        if self.stop == len(self.log) > self.start:
            self.commit = TableCommit(self.log, writer)
        if self.held.is_empty:
            return
        is_slow = state.transaction.in_block or any(each.embedding for each in table.fields)
        if is_slow or not self.log.only_inserts:  # it may be old by now
            state.engine.forget(table.database, table.name)
        current = await state.engine.collection(table.database, table.name)
        if not current or (current.identity, _shape(current)) != (table.identity, _shape(table)):
            raise serialization_error(table, "the definition")
        if self.commit:
            await self.commit.check()

    async def apply(self) -> None:
        if self.commit:
            await self._state.transaction.finish(self.commit.apply())

    async def undo(self, *, ends: bool) -> None:
        if ends and not self.held.is_read:  # else the files close with their last reader
            asyncio.get_running_loop().run_in_executor(None, self.log.close)  # they may be vast
        while not ends and len(self.log) > self.start:
            self.log.drop_last()
            await asyncio.sleep(0)


class _Unsettled(SqlError):
    """A statement needs in Milvus what a block still holds."""


def _shape(table: Collection) -> list[object]:
    fields = stored_fields(table)
    return [(each.name, each.type, each.modifier, each.nullable, each.embedding) for each in fields]


class WriteBuffer(Participant):
    def __init__(self, state: SessionState) -> None:
        self._state = state
        self.steps: list[Step] = []
        self.tables: dict[str, Collection | None] = {}  # what the steps define
        self._held: dict[str, TableView] = {}
        self._earlier: dict[Step, dict[str, TableView | None]] = {}  # what a definition displaced
        self._drawn: dict[tuple[Step, str], dict[str, int]] = {}
        self._runs: dict[WriteLog, _Writes] = {}  # the open run of each write log
        self.sources: dict[str, int] = {}  # the tables that writes have read, and their commits
        self.target: str | None = None  # the table that the running statement writes to
        self.half_written = False  # the running statement holds some of its rows

    def hold(self, step: Step) -> None:
        transaction = self._state.transaction
        transaction.enlist(self)
        step.mark = transaction.mark
        self.steps.append(step)
        self.tables.update(step.defines)
        if not isinstance(step, _Writes):
            self._runs.clear()
            self._earlier[step] = {name: self._held.get(name) for name in step.touches}
            self._held |= {name: self._after(step, name) for name in step.touches}

    async def open(self, table: Collection) -> tuple[TableView, Writer]:
        """A table, for a statement that is about to write to it."""
        state, name = self._state, table.real_name
        if name in self._held and self._held[name].is_altered:
            await self._settle(table, "write to")
            raise SchemaChanged(table.name)
        state.transaction.enlist(self)
        held = self._held.setdefault(name, TableView())
        if held.log and held.writer and _shape(held.writer.table) != _shape(table):
            raise serialization_error(table, "the definition")
        if held.writer is None or held.writer.table.fields != table.fields:
            capabilities = await state.engine.capabilities()
            held.writer = Writer(state.engine, capabilities, state.config.milvus, table)
        return held, held.writer

    def write(self, held: TableView, writer: Writer, entry: Entry, rows: Records | None) -> None:
        limits = self._state.config.limits
        if held.log is None:
            held.log = WriteLog(limits)
        run = self._runs.get(held.log)
        if run is None or run.mark != self._state.transaction.mark:
            run = self._runs[held.log] = _Writes(self._state, held, held.log, writer)
            self.hold(run)
        self.half_written = True
        held.log.add(entry, rows)
        run.stop = len(held.log)
        if sum(each.log.size for each in self._held.values() if each.log) > limits.held_bytes:
            raise SqlError(
                State.PROGRAM_LIMIT_EXCEEDED,
                f"a transaction may hold up to {limits.held_bytes} bytes of changes",
                hint="Commit in smaller parts, or raise limits.held_bytes.",
            )

    def drawn(self, table: str) -> dict[str, int] | None:
        """The last values of a table's sequences, if these start over at COMMIT."""
        return self._held[table].drawn if table in self._held else None

    def read(self, request: Read) -> AsyncGenerator[Batch, None]:
        name = request.source.collection.real_name
        if self.target not in (None, name):
            self.sources.setdefault(name, self._state.commits(name))
        held = self._held.get(name)
        if held is None or not (held.visible or held.is_empty or held.is_altered):
            return self._state.engine.read(request)
        if isinstance(request, Scan | Count) and not (held.is_altered or held.has_unnamed_rows):
            return held.read(request, self._state.engine.read)
        return self._read_in_milvus(request, held)

    def can_search(self, table: Collection) -> bool:
        """False if a search would miss changes that cannot be sent to Milvus before COMMIT."""
        view = self._held.get(table.real_name)
        is_changed = view and (view.visible or (view.is_altered and not view.is_empty))
        return not (is_changed and (self._state.transaction.in_block or self.half_written))

    async def commit(self) -> None:
        coordinator, database = self._state.services.coordinator, self._state.database
        async with AsyncExitStack() as turns:  # taken in order, so that none can deadlock
            for name in sorted({name for step in self.steps for name in step.touches | step.locks}):
                await turns.enter_async_context(self._state.lock_table(name))
                turns.callback(coordinator.committed, database, name)
            await self._check_and_apply()
        await self.roll_back(0)

    async def _check_and_apply(self) -> None:
        state = self._state
        for step in self.steps:
            await step.check()
        try:
            for step in self.steps:
                await step.apply()
                for name in step.restarts:
                    await self._restart(name, self._drawn[step, name])
        except SqlError as error:
            raise self._partial(error) from None
        except asyncio.CancelledError:
            if not self._applied():
                raise
            state.transaction.put_off_cancellation()
            raise self._partial(SqlError(State.QUERY_CANCELED, "canceling COMMIT")) from None

    async def roll_back(self, mark: int) -> None:
        self._runs.clear()
        redefined = False
        while self.steps and self.steps[-1].mark >= mark:
            step = self.steps[-1]
            if isinstance(step, _Writes):
                await step.undo(ends=not mark)
            self.steps.pop()
            step.discard()
            redefined |= bool(step.defines)
            for name, held in self._earlier.pop(step, {}).items():
                self._held[name] = held or TableView()
        if redefined:
            self.tables = {name: t for step in self.steps for name, t in step.defines.items()}
        if not mark:
            self._held.clear()
            self._drawn.clear()
            self.sources.clear()

    def _after(self, step: Step, name: str) -> TableView:
        before = self._held.get(name) or TableView()
        if name in step.restarts:
            return TableView(is_empty=True, drawn=self._drawn.setdefault((step, name), {}))
        if step.keeps_rows:
            return before
        untouched = before.is_empty and not before.log and step.defines.get(name)
        if name in step.empties or untouched:
            return TableView(is_empty=True, drawn=before.drawn)
        return TableView(is_altered=True, drawn=before.drawn)

    async def _read_in_milvus(self, request: Read, held: TableView) -> AsyncGenerator[Batch, None]:
        if held.is_empty and not held.visible:
            return
        try:
            await self._settle(request.source.collection, "read" if held.is_altered else "search")
        except _Unsettled as error:
            if isinstance(request, Nearest):  # an exact scan sees the held rows
                raise NotNative(error.message, hint=error.hint) from None
            raise
        async with aclosing(self._state.engine.read(request)) as batches:
            async for batch in batches:
                yield batch

    async def _settle(self, table: Collection, verb: str) -> None:
        """Apply what is held, for a statement that needs it in Milvus. A block allows no such."""
        transaction = self._state.transaction
        if transaction.in_block or self.half_written:
            raise _Unsettled(
                State.FEATURE_NOT_SUPPORTED,
                f'cannot {verb} "{table.name}" in the transaction that has changed it',
                detail="Milvus has no transactions, so changes are held back until COMMIT.",
                hint="Commit first.",
            )
        is_defined = table.name in self.tables
        try:
            await self.commit()
        finally:
            transaction.resume_cancellation()
        if is_defined or self.target:  # a running write has lost its log to that commit
            raise SchemaChanged(table.name)  # the statement starts anew, on the table as it now is

    async def _restart(self, name: str, drawn: dict[str, int]) -> None:
        engine, database = self._state.engine, self._state.database
        engine.forget(database, name)
        table = await engine.collection(database, name)
        if table and any(each.sequence or each.auto_id for each in table.fields):
            await sequences.restart(engine, table, drawn)

    def _partial(self, error: SqlError) -> SqlError:
        if any(isinstance(step, _Writes) for step in self.steps):
            error.message += f" (rows applied before this, which stay: {self._applied()})"
        return error

    def _applied(self) -> int:
        writers = {step.writer for step in self.steps if isinstance(step, _Writes)}
        return sum(each.applied for each in writers)
