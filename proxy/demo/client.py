"""Just enough of a client for the demo to show a query where psql is not installed."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager

from proxy.errors import StartupError
from proxy.wire import BodyReader
from proxy.wire.backend import message, string

Table = list[list[str]]  # the header, then the rows

_STARTUP = message(b"", b"\0\3\0\0user\0demo\0database\0default\0\0")
_COLUMN_DETAILS = 18


@asynccontextmanager
async def connect(host: str, port: int) -> AsyncIterator[Callable[[str], Awaitable[Table]]]:
    reader, writer = await asyncio.open_connection(host, port)

    async def query(sql: str) -> Table:
        writer.write(message(b"Q", string(sql)))
        return await _answer(reader)

    try:
        writer.write(_STARTUP)
        await _answer(reader)
        yield query
    finally:
        writer.close()


def format_table(table: Table) -> str:
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    header, *rows = (" " + " | ".join(map(str.ljust, row, widths)).rstrip() for row in table)
    return "\n".join([header, "+".join("-" * (width + 2) for width in widths), *rows])


async def _answer(reader: asyncio.StreamReader) -> Table:
    table: Table = []
    while True:
        head = await reader.readexactly(5)
        body = BodyReader("backend", await reader.readexactly(int.from_bytes(head[1:]) - 4))
        match head[:1]:
            case b"T":
                columns = [(body.string(), body.take(_COLUMN_DETAILS)) for _ in range(body.int16())]
                table = [[name for name, _ in columns]]
            case b"D":
                table.append([(body.value() or b"").decode() for _ in range(body.int16())])
            case b"E":
                fields = {field[0]: field[1:] for field in iter(body.string, "")}
                raise StartupError(f"the demo failed: {fields['M']}")
            case b"Z":
                return table
