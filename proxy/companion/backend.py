"""What can be asked of a backend. Every request costs one round trip."""

import asyncio
from collections.abc import AsyncIterable, Mapping, Sequence
from pathlib import Path
from typing import Self

from proxy.companion import link
from proxy.companion.link import Batch, Link, lost
from proxy.pgtypes import HALFVEC, SPARSEVEC, VECTOR, PgType, Style, array_of
from proxy.wire import BodyReader
from proxy.wire.backend import COPY_DONE, ResultColumn, copy_data

_SAVE = link.query("SAVEPOINT pgmilvus_describe")
_RESTORE = link.query("ROLLBACK TO pgmilvus_describe; RELEASE pgmilvus_describe")
_ROLLBACK = link.query("ROLLBACK")
_DISCARD = link.query("DISCARD ALL")
_COPY_HEADER = copy_data(b"PGCOPY\n\xff\r\n\0" + bytes(8))
# The companion sends vectors in pgvector's binary form, but can receive them only as text.
_SCALARS = {each.oid: each for each in (VECTOR, HALFVEC, SPARSEVEC)}
_TYPES = _SCALARS | {each.oid: each for each in map(array_of, _SCALARS.values())}


class Backend(Link):
    """One request at a time: read a reply to its end, or `cancel` it, before the next."""

    @classmethod
    async def connect(cls, socket: Path, parameters: Mapping[str, str]) -> Self:
        backend = cls(*await asyncio.open_unix_connection(str(socket)))
        try:
            backend._send(link.startup(parameters))
            await backend._read_batch()
        except BaseException:
            backend.close()
            raise
        return backend

    async def describe(
        self, sql: str, parameter_oids: Sequence[int] = ()
    ) -> tuple[tuple[int, ...], tuple[ResultColumn, ...] | None]:
        """A statement's parameter types, and its columns if it returns rows.

        It leaves no trace in a transaction: no failed state, and no lock to hold up a mirror.
        """
        request = link.parse(sql, parameter_oids) + link.DESCRIBE_STATEMENT + link.SYNC
        if self.status == b"T":
            self._send(_SAVE + request + _RESTORE, cycles=3)
        else:
            self._send(request)
        reply = await self._receive()
        return reply.parameter_oids, reply.columns

    async def open(
        self,
        sql: str,
        parameter_oids: Sequence[int] = (),
        arguments: Sequence[bytes | None] = (),
        *,
        binary_arguments: Sequence[bool] = (),
        binary_results: Sequence[bool] = (),
    ) -> Batch:
        """Run a statement, and give the first batch. Binary arguments need their types given."""
        if any(binary_arguments):
            arguments, binary_arguments = _convert_arguments(
                parameter_oids, arguments, binary_arguments
            )
        bind = link.bind(arguments, binary_arguments, binary_results)
        self._send(link.parse(sql, parameter_oids) + bind + link.EXECUTE + link.SYNC)
        return await self._receive()

    async def fetch(self) -> Batch:
        """The next batch of the reply in flight."""
        return await self._receive()

    async def execute(self, sql: str) -> str:
        """Run statements, drop their rows, and give the last command tag."""
        self._send(link.query(sql))
        return await self.finish()

    async def rows(self, sql: str) -> list[list[str | None]]:
        """A whole result as text. Only for small queries of the proxy's own."""
        self._send(link.query(sql))
        batches = [await self._receive()]
        while self._owed:
            batches.append(await self._receive())
        rows = link.read_rows(b"".join(each.data for each in batches))
        return [[None if value is None else value.decode() for value in row] for row in rows]

    async def copy_in(self, target: str, oids: Sequence[int], chunks: AsyncIterable[bytes]) -> str:
        """Fill `target`, a table with optional columns, from rows in COPY's binary form.

        `oids` are the columns' types. Each chunk holds whole rows, without header or trailer.
        If the chunks raise, no row is kept.
        """
        request = link.query(f"COPY {target} FROM STDIN (FORMAT binary)")
        self._send(request + _COPY_HEADER, copying=True)
        return await self.end_copy(_convert_rows(oids, chunk) async for chunk in chunks)

    async def begin_copy(self, sql: str) -> bytes:
        """Start a COPY FROM STDIN, and give its CopyInResponse. `end_copy` has to follow."""
        self._send(link.query(sql), copying=True)
        self._invitation = b""
        try:
            await self._receive()
            return self._invitation
        finally:
            self._invitation = None

    async def end_copy(self, chunks: AsyncIterable[bytes]) -> str:
        try:
            async for chunk in chunks:
                await self._write(copy_data(chunk))
            await self._write(COPY_DONE)
        except BaseException:
            if self.is_open and not self._writer.is_closing():
                self._writer.write(link.COPY_FAIL)
            await self.cancel()
            raise
        return await self.finish()

    async def finish(self) -> str:
        """Let the request in flight run to its end, dropping its rows."""
        while True:
            batch = await self._receive()
            if not self._owed:
                return batch.tag or ""

    def reset(self) -> None:
        """Start to forget the session, without waiting. `finish` confirms it."""
        self.on_notice = None
        if self._owed or not self.is_open or self._writer.is_closing():
            self.close()
        elif self.status == b"I":
            self._send(_DISCARD)
        else:
            self._send(_ROLLBACK + _DISCARD, cycles=2)

    async def _write(self, data: bytes) -> None:
        if self._writer.is_closing():
            raise self._closed_by or lost()
        try:
            self._writer.write(data)
            await self._writer.drain()
        except OSError:
            self.close()
            raise self._closed_by or lost() from None


def _convert_arguments(
    oids: Sequence[int], arguments: Sequence[bytes | None], binary: Sequence[bool]
) -> tuple[list[bytes | None], list[bool]]:
    """The same arguments and formats, with vectors and their arrays as text."""
    values = list(arguments)
    formats = list(binary) * (len(values) if len(binary) == 1 else 1)
    for place, (oid, value, is_binary) in enumerate(zip(oids, values, formats, strict=False)):
        if is_binary and oid in _TYPES:
            values[place], formats[place] = _as_text(_TYPES[oid], value), False
    return values, formats


def _convert_rows(oids: Sequence[int], chunk: bytes) -> bytes:
    """The same rows of binary COPY, with vectors as canonical text."""
    if _SCALARS.keys().isdisjoint(oids):
        return chunk
    reader, rows, left = BodyReader("CopyData", chunk), [], len(chunk)
    while left:
        values = [reader.value() for _ in range(reader.uint16())]
        left -= 2 + sum(4 + len(value or b"") for value in values)
        pairs = zip(oids, values, strict=True)
        rows.append([_as_text(_SCALARS[oid], v) if oid in _SCALARS else v for oid, v in pairs])
    return b"".join(map(link.row, rows))


def _as_text(kind: PgType, value: bytes | None) -> bytes | None:
    return None if value is None else kind.output(kind.receive(value), Style())
