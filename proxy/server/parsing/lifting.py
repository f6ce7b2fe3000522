"""Simple queries whose values are lifted out, so that one parse and one plan serve them all."""

import re
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from proxy.cache import Cache
from proxy.config import Limits
from proxy.errors import SqlError
from proxy.expressions.bindings import Argument
from proxy.pgtypes import INT4, INT8, NUMERIC, UNKNOWN, VECTOR
from sqlparse_ext.shapes import Cut, Shape, cut, liftable
from sqlparse_ext.statements import Query, Select, Statement

Statements = tuple[Statement, ...]

_LONGEST = 256 * 1024
_SELECT = re.compile(r"\s*+select\b", re.IGNORECASE)
_OIDS = {each.name: each.oid for each in (UNKNOWN, INT4, INT8, NUMERIC, VECTOR)}


@dataclass(slots=True)
class Lifted:
    sql: str  # as the client sent it
    template: Statement
    select: Select
    oids: tuple[int, ...]
    arguments: list[Argument]

    @property
    def text(self) -> str:
        return self.sql.strip("; \t\r\n")


class Lifter:
    def __init__(self, parse: Callable[[str], Awaitable[Statements]], limits: Limits) -> None:
        self._parse = parse
        self._limits = limits
        self._places: Cache[Shape, tuple[int, ...]] = Cache(limits.cached_statements)

    async def lift(self, sql: str) -> Lifted | None:
        """None unless it is one SELECT from a table, with values in its conditions or searches."""
        if len(sql) > min(_LONGEST, self._limits.statement_bytes) or not _SELECT.match(sql):
            return None
        if (text := cut(sql)) is None:
            return None
        if (places := self._places.get(shape := text.shape)) is None:
            places = await self._learn(sql, text, shape)
        if not places:
            return None
        template, values = text.lift(places)
        try:
            statements = await self._parse(template)
        except SqlError:
            return None
        if (select := _only_select(statements)) is None:
            return None
        oids = tuple([_OIDS[kind] for _, kind in values])
        arguments: list[Argument] = [(value.encode(), False) for value, _ in values]
        return Lifted(sql, statements[0], select, oids, arguments)

    async def _learn(self, sql: str, text: Cut, shape: Shape) -> tuple[int, ...]:
        if sum(map(len, shape)) > self._limits.cached_statement_bytes:
            return ()
        statements = await self._parse(sql)
        select = _only_select(statements)
        places = liftable(text, select) if select and not statements[0].parameter_count else ()
        self._places.put(shape, places)
        return places


def _only_select(statements: Statements) -> Select | None:
    if len(statements) == 1 and isinstance(query := statements[0].command, Query):
        return query.select if query.select and query.select.table else None
    return None
