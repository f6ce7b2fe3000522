"""COPY ... TO STDOUT: the rows of any query, as text, as CSV or in binary."""

import re
from collections.abc import Iterable, Sequence

from proxy.catalog.schema import identifier
from proxy.companion.backend import read_rows
from proxy.companion.quoting import literal
from proxy.errors import SqlError, State
from proxy.expressions.bindings import Argument
from proxy.pgtypes import BOOL, Style
from proxy.relational.expansion import parse_text
from proxy.relational.text import UNCHANGED, Text
from proxy.session.context import Context
from proxy.session.prepared import Formats, Prepared, Result
from proxy.session.settings import PARAMETERS
from proxy.session.tables import find_collection, is_on_path, is_temporary
from proxy.wire import backend
from sqlparse_ext.statements import CopyTo, Statement, Table

_SIGNATURE, _TRAILER = b"PGCOPY\n\xff\r\n\0" + bytes(8), b"\xff\xff"
_ESCAPES = dict(zip(b"\b\f\n\r\t\v", b"bfnrtv", strict=True))
_COLUMNS = """SELECT attname, attgenerated FROM pg_catalog.pg_attribute
WHERE attrelid = pg_catalog.to_regclass({}) AND attnum > 0 AND NOT attisdropped ORDER BY attnum"""
# Each format's options, with their defaults.
_TEXT = {"delimiter": "\t", "null": "\\N", "header": "false", "encoding": "utf8"}
_FORMATS = {
    "binary": {"header": "false", "encoding": "utf8"},
    "text": _TEXT,
    "csv": _TEXT | {"delimiter": ",", "null": "", "quote": '"', "escape": "", "force_quote": ""},
}


async def copied_query(
    context: Context, statement: Statement, command: CopyTo
) -> tuple[Statement, Text]:
    """The query whose rows are copied, and the origin of its text.

    A whole table goes without its generated columns, which COPY FROM could not take back.
    """
    if isinstance(table := command.source, Statement):
        return table, UNCHANGED
    listed = statement.source(command.columns) if command.columns else "*"
    if not command.columns and any((columns := await _columns(context, table)).values()):
        listed = ", ".join(identifier(name) for name, is_made in columns.items() if not is_made)
    text = Text([(f"SELECT {listed} FROM {statement.source(table.span)}", None, False)])
    return await parse_text(text), text


async def _columns(context: Context, table: Table) -> dict[str, bool]:
    """A table's readable columns, and whether each is generated."""
    if await is_temporary(context, table):
        name = literal(f"pg_temp.{identifier(table.name.text)}")
        try:
            rows = await (await context.workspace.backend()).rows(_COLUMNS.format(name))
        finally:
            await context.workspace.finish()
        return {str(column): bool(generation) for column, generation in rows}
    found = await find_collection(context, table) if is_on_path(context, table) else None
    return {each.name: each.is_generated for each in found.fields if each.readable} if found else {}


class Copying(Prepared):
    def __init__(self, query: Prepared, text: Text, command: CopyTo) -> None:
        self._query, self._text = query, text
        self._layout = _Layout(command, [each.name for each in query.columns or ()])

    async def run(
        self, context: Context, arguments: Sequence[Argument], formats: Formats
    ) -> Result:
        layout, client, count = self._layout, context.client, 0
        formats = (layout.is_binary,)
        with self._text.map_error_positions():
            result = await self._query.run(context, (), formats)
            try:
                client.send(backend.copy_out_response(layout.is_binary, len(layout.names)))
                # Clients take each message for a row, and the signature for a part of the first.
                lead = _SIGNATURE * layout.is_binary
                if layout.has_header:
                    client.send(backend.copy_data(layout.header()))
                while rows := await result.fetch(0, formats):
                    count += len(rows)
                    lines = layout.lines(rows)
                    lines[0], lead = lead + lines[0], b""
                    client.send(b"".join(map(backend.copy_data, lines)))
                    await client.flush()
            finally:
                await result.close()
        if layout.is_binary:
            client.send(backend.copy_data(lead + _TRAILER))
        client.send(backend.COPY_DONE)
        return Result(f"COPY {count}")


class _Layout:
    def __init__(self, command: CopyTo, names: Sequence[str]) -> None:
        self.names = names
        form, options, forced = _read_options(command)
        self.is_binary, self._is_csv = form == "binary", form == "csv"
        self.has_header = BOOL.input(options["header"], Style())
        PARAMETERS["client_encoding"].parse(options["encoding"])
        self._null = options.get("null", "").encode()
        self._delimiter = _one_byte("delimiter", options.get("delimiter", ","))
        self._quote = _one_byte("quote", options.get("quote", '"'))
        self._escape = _one_byte("escape", options.get("escape") or self._quote.decode())
        self._forced = [forced == "*" or name in forced for name in names]
        if missing := [name for name in forced if forced != "*" and name not in names]:
            raise SqlError(State.UNDEFINED_COLUMN, f'column "{missing[0]}" does not exist')
        if problem := self._clash():
            raise SqlError(State.INVALID_PARAMETER_VALUE, problem)
        special = self._quote + b"\r\n" if self._is_csv else b"\\" + bytes(_ESCAPES)
        self._special = re.compile(b"[%s]" % re.escape(special + self._delimiter))
        self._quoted = re.compile(b"[%s]" % re.escape(self._quote + self._escape))

    def header(self) -> bytes:
        return self._line([name.encode() for name in self.names], [False] * len(self.names))

    def lines(self, rows: Iterable[bytes]) -> list[bytes]:
        if self.is_binary:
            return [row[5:] for row in rows]  # a DataRow's body is a row of COPY
        return [self._line(row, self._forced) for row in read_rows(b"".join(rows))]

    def _line(self, row: Sequence[bytes | None], forced: Sequence[bool]) -> bytes:
        return self._delimiter.join(map(self._cell, row, forced)) + b"\n"

    def _cell(self, value: bytes | None, forced: bool) -> bytes:
        if value is None:
            return self._null
        if not self._is_csv:
            return self._special.sub(lambda c: b"\\%c" % _ESCAPES.get(c[0][0], c[0][0]), value)
        ends_data = value == b"\\." and len(self.names) == 1
        if forced or ends_data or value == self._null or self._special.search(value):
            escaped = self._quoted.sub(lambda found: self._escape + found[0], value)
            return self._quote + escaped + self._quote
        return value

    def _clash(self) -> str | None:
        delimiter, null = self._delimiter, self._null
        if self.is_binary and self.has_header:
            return "cannot specify HEADER in BINARY mode"
        if re.search(b"[\r\n]", delimiter + null):
            return "COPY delimiter and null cannot hold a line break"
        if not self._is_csv and re.match(rb"[\\.a-z\d]", delimiter):
            return "COPY delimiter cannot be this character"
        if self._is_csv and delimiter == self._quote:
            return "COPY delimiter and quote must be different"
        if delimiter in null:
            return "COPY delimiter must not appear in the NULL specification"
        if self._is_csv and self._quote in null:
            return "CSV quote must not appear in the NULL specification"
        return None


def _read_options(command: CopyTo) -> tuple[str, dict[str, str], str | tuple[str, ...]]:
    given = {each.name: "true" if each.value is None else each.value for each in command.options}
    if len(given) < len(command.options):
        raise SqlError(State.SYNTAX_ERROR, "conflicting or redundant options")
    form = str(given.get("format", "text"))
    if form not in _FORMATS:
        raise SqlError(State.INVALID_PARAMETER_VALUE, f'COPY format "{form}" not recognized')
    for option in command.options:
        if (name := option.name) != "format" and name not in _FORMATS[form]:
            state = State.FEATURE_NOT_SUPPORTED if name in _FORMATS["csv"] else State.SYNTAX_ERROR
            problem = f'COPY TO has no option "{name}" in the {form} format'
            raise SqlError(state, problem, position=option.position)
    forced = given.pop("force_quote", ())
    return form, _FORMATS[form] | {name: str(value) for name, value in given.items()}, forced


def _one_byte(name: str, text: str) -> bytes:
    if len(text.encode()) != 1:
        problem = f"COPY {name} must be a single one-byte character"
        raise SqlError(State.FEATURE_NOT_SUPPORTED, problem)
    return text.encode()
