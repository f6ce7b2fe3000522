"""The changes that a transaction holds back until it commits."""

import asyncio
from collections.abc import AsyncGenerator, Mapping
from contextlib import AsyncExitStack, aclosing

from proxy.catalog.schema import Collection
from proxy.errors import NotNative, SchemaChanged, SqlError, State
from proxy.milvus.requests import Batch, Count, Nearest, Read, Scan
from proxy.milvus.writes import sequences
from proxy.milvus.writes.rows import Records, stored_fields
from proxy.milvus.writes.writer import Writer
from proxy.session.commit import TableCommit, serialization_error
from proxy.session.state import SessionState
from proxy.session.table_view import TableView
from proxy.session.transaction import Participant
from proxy.session.write_log import Entry, WriteLog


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
