"""The companion's rows on their way to the client."""

import asyncio
from tempfile import SpooledTemporaryFile

from proxy.companion.backend import Backend, Batch, lost
from proxy.errors import SqlError, State
from proxy.relational.session_calls import Listener
from proxy.session.context import Context
from proxy.session.prepared import Columns, Formats, Result, Scrollable, spread
from sqlparse_ext.statements import Fetch

_IN_MEMORY = 1 << 20


class Reply(Result):
    """Read as the client asks for it, or into a file if the backend is needed for other work."""

    def __init__(
        self, context: Context, backend: Backend, columns: Columns | None, formats: Formats
    ) -> None:
        super().__init__("")
        self.columns = columns
        self._context, self._workspace = context, context.workspace
        self._backend, self._formats = backend, formats
        self._listener = backend.on_notice = Listener(context)
        self._rows: list[bytes] = []
        self._sent = 0
        self._file: SpooledTemporaryFile[bytes] | None = None
        self._error: SqlError | None = None

    async def start(self, first: Batch) -> None:
        self._workspace.arriving = self
        self._rows = _split(await self._take(first))

    async def fetch(self, limit: int, formats: Formats) -> list[bytes]:
        width = len(self.columns or ())
        if spread(formats, width) != spread(self._formats, width):
            raise SqlError(State.FEATURE_NOT_SUPPORTED, "this portal cannot change its formats")
        while self._sent == len(self._rows):
            if (data := await self._next()) is None:
                return []
            self._rows, self._sent = _split(data), 0
        rows = self._rows[self._sent : self._sent + limit if limit else None]
        self._sent += len(rows)
        return rows

    def tag(self, row_count: int) -> str:
        counts_rows = self.columns is not None and self._tag.startswith("SELECT")
        return f"SELECT {row_count}" if counts_rows else self._tag

    async def spool(self) -> None:
        """Read the rest now. An error waits for its turn, after the rows that came before it."""
        if not self._is_arriving():
            return
        self._file = file = SpooledTemporaryFile(_IN_MEMORY)  # noqa: SIM115
        megabytes = self._context.config.companion.temporary_mb
        self._error = SqlError(State.QUERY_CANCELED, "the portal's query was cancelled")
        try:
            while self._is_arriving():
                data = await self._receive()
                await asyncio.to_thread(file.write, len(data).to_bytes(4) + data)
                if file.tell() > megabytes << 20:
                    problem = f"the rows that wait to be fetched are over {megabytes} MB"
                    raise SqlError(State.DISK_FULL, problem)
            self._error = None
        except SqlError as error:
            self._error = error
        finally:
            file.seek(0)
            await self._stop()

    async def complete(self) -> None:
        """Run to the end now, as a statement with lasting effects has to."""
        await self.spool()
        if self._error:
            await self.close()
            raise self._error

    async def close(self) -> None:
        await self._stop()
        if self._file:
            self._file.close()

    def _is_arriving(self) -> bool:
        return self._workspace.arriving is self

    async def _stop(self) -> None:
        if self._is_arriving():
            await self._workspace.finish()

    async def _next(self) -> bytes | None:
        if self._is_arriving():
            return await self._receive()
        if self._file and (size := self._file.read(4)):
            return self._file.read(int.from_bytes(size))
        if self._error:
            raise self._error
        return None

    async def _receive(self) -> bytes:
        try:
            return await self._take(await self._backend.fetch())
        except BaseException:
            await self._stop()
            raise

    async def _take(self, batch: Batch) -> bytes:
        if batch.tag is not None:
            self._tag = batch.tag
            await self._stop()
            await self._listener.act()
        return batch.data


class Cursor(Scrollable):
    def __init__(
        self, context: Context, name: str, columns: Columns | None, tables: list[str]
    ) -> None:
        super().__init__("SELECT {}")
        self.columns = columns
        self._context, self._name, self._tables = context, name, tables

    async def step(self, command: Fetch, formats: Formats) -> Result:
        workspace = self._context.workspace
        verb = "MOVE" if command.move else "FETCH"
        count = "ALL" if command.count is None else command.count
        try:
            backend = await workspace.in_transaction()
            if self._name not in workspace.cursors:
                raise lost()
            reply = Reply(self._context, backend, None if command.move else self.columns, formats)
            sql = f"{verb} {command.direction} {count} FROM {self._name}"
            await reply.start(await backend.open(sql, binary_results=formats))
        except BaseException:
            await workspace.finish()
            raise
        await reply.complete()
        return reply

    async def fetch(self, limit: int, formats: Formats) -> list[bytes]:
        page = await self.step(Fetch(self._name, "forward", limit or 1000, move=False), formats)
        rows: list[bytes] = []
        while more := await page.fetch(0, formats):
            rows += more
        await page.close()
        return rows

    async def close(self) -> None:
        await self._context.workspace.close_cursor(self._name, self._tables)


def _split(data: bytes) -> list[bytes]:
    rows, start, size = [], 0, len(data)
    while start < size:
        end = start + 1 + int.from_bytes(data[start + 1 : start + 5])
        rows.append(data[start:end])
        start = end
    return rows
