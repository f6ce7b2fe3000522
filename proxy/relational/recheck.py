"""The companion's verdict on the rows that a condition leaves in doubt.

It is asked `SELECT key FROM table WHERE condition`, in the user's own words. That is a relational
statement like any other, so the condition may hold whatever PostgreSQL takes. Only its table is
read differently: through `search.recheck`, which lets just the rows in doubt through.
"""

from collections.abc import Awaitable, Callable, Iterator, Sequence
from typing import Any

from proxy.catalog.schema import Collection, Field, identifier
from proxy.companion.backend import read_rows
from proxy.companion.relations import column_names
from proxy.conditions.filters import TEXT_MATCHES
from proxy.expressions.bindings import Argument
from proxy.relational.names import Names
from proxy.relational.running import Relational
from proxy.relational.text import Piece, Text, covers, edited, numbering
from proxy.search.reading import WATCHER
from proxy.search.recheck import Reader
from proxy.session.context import Context
from sqlparse_ext.statements import Block, Span, Statement, Table

Prepare = Callable[[Context, Text, Sequence[int]], Awaitable[Relational]]


class CompanionRechecker:
    """The conditions on one table of a statement. Each is prepared when it is first needed."""

    def __init__(
        self,
        prepare: Prepare,
        statement: Statement,
        table: Table,
        collection: Collection,
        oids: Sequence[int],
    ) -> None:
        self.oids = oids
        self._prepare, self._statement = prepare, statement
        self._table, self._collection = table, collection
        self._queries: dict[Span, Relational] = {}

    def source(self, condition: Span) -> str:
        return self._statement.source(condition)

    async def query(self, context: Context, condition: Span) -> Relational:
        query = self._queries.get(condition)
        if query is None or context.write_buffer.tables or not await query.is_current(context):
            query = await self._prepare(context, self._text(condition), self.oids)
            self._queries[condition] = query
        return query

    async def passing(
        self, context: Context, arguments: Sequence[Argument], condition: Span, read: Reader
    ) -> list[Any]:
        token, keys = WATCHER.set(None), list[Any]()  # EXPLAIN reports it as one step
        try:
            query = await self.query(context, condition)
            result = await query.run(context, arguments, (True,), reader=read)
        finally:
            WATCHER.reset(token)
        try:
            while rows := await result.fetch(0, (True,)):
                receive = self._collection.key.type.receive
                keys += [receive(key or b"") for [key] in read_rows(b"".join(rows))]
        finally:
            await result.close()
        return keys

    def _text(self, condition: Span) -> Text:
        statement, table = self._statement, self._table
        parts: list[Span | str] = []
        queries = _with_queries(statement, condition)
        for place, (span, _) in enumerate(queries):
            opening = "WITH RECURSIVE" if any(each.recursive for _, each in queries) else "WITH"
            parts += ["," if place else opening, span]
        key = _column(self._collection, self._collection.key)
        select = f"SELECT {identifier((table.alias or table.name).text)}.{key} FROM"
        return Text(_pieces(statement, [*parts, select, table.span, "WHERE", condition]))


def _with_queries(statement: Statement, condition: Span) -> list[tuple[Span, Block]]:
    """The WITH queries outside a condition that it reads, also through one another."""
    found: dict[Span, Block] = {}
    readers = [(each.position, each.query) for each in statement.items() if each.shared]
    texts = [condition]
    for text in texts:  # which grows
        for position, query in readers:
            is_read = query and query.span and covers([text], position)
            if is_read and query and query.span and not covers(texts, query.span.start):
                found[query.span] = query
                texts.append(query.span)
    return sorted(found.items(), key=lambda each: each[0])


def without_text_matches(names: Names, unseen: Sequence[Span]) -> Text | None:
    """The statement with a subquery for each text_match that PostgreSQL would meet, if it has any.

    The subquery has nothing else in its WHERE, and so Milvus answers it.
    """
    statement, parts = names.statement, list[Span | str]()
    calls = [e for e in statement.calls if e.name in TEXT_MATCHES and e.arguments[1:]]
    columns = {c.position: (c, b) for _, c, b in names.binder.bindings()} if calls else {}
    at = statement.position
    for name, span, (subject, *rest), _ in sorted(calls, key=lambda each: each.span):
        if span.start < at or covers(unseen, span.start) or subject.start not in columns:
            continue
        column, binding = columns[subject.start]
        if (origin := names.origin(column, binding.owners)) is None or origin.field.dynamic:
            continue
        table = names.stored[origin.item].collection
        field, key = _column(table, origin.field), _column(table, table.key)
        # A subquery or view may not hand on the key, but equal texts match alike.
        digest = "pg_catalog.sha256(pg_catalog.textsend("
        row: list[Span | str] = [digest, subject, f")) IN (SELECT {digest}{field}))"]
        if origin.item in binding.owners:
            row = [f"{identifier(origin.item.alias)}.{key} IN (SELECT {key}"]
        parts += [Span(at, span.start), "CASE WHEN ROW(", subject]
        for argument, kind in zip(rest, ("text", "int4"), strict=False):
            parts += [", (", argument, f")::pg_catalog.{kind}"]
        parts += [") IS NOT NULL THEN", *row, f"FROM public.{identifier(table.name)}"]
        parts += [f"WHERE {name}({field},", Span(rest[0].start, span.end), ") END"]
        at = span.end
    return Text(_pieces(statement, [*parts, Span(at, statement.span.end)])) if parts else None


def _pieces(statement: Statement, parts: Sequence[Span | str]) -> Iterator[Piece]:
    numbered = numbering(statement)
    for part in parts:
        if isinstance(part, str):
            yield f" {part} ", None, False
        else:
            yield from edited(statement, numbered, part).pieces


def _column(table: Collection, field: Field) -> str:
    return identifier(column_names(table)[table.fields.index(field)])
