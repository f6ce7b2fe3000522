"""Parsing of text that the proxy has cut out or put together."""

from collections.abc import Iterator
from contextlib import contextmanager

import sqlparse_ext
from proxy.errors import SqlError, State
from proxy.threads import run_in_thread_if_large
from sqlparse_ext.outline import Outline
from sqlparse_ext.read_outline import read_outline
from sqlparse_ext.statements import Query, Statement


def parse_query(sql: str) -> Statement:
    with _parsing():
        statements = sqlparse_ext.parse(sql)
    if len(statements) != 1 or not isinstance(statements[0].command, Query):
        raise SqlError(State.SYNTAX_ERROR, "this must be one SELECT", position=0)
    return statements[0]


async def outline_of(sql: str) -> Outline:
    with _parsing():
        return await run_in_thread_if_large(len(sql), read_outline, sql)


@contextmanager
def _parsing() -> Iterator[None]:
    try:
        yield
    except sqlparse_ext.ParseError as error:
        raise SqlError(
            error.sqlstate, error.message, position=error.position, hint=error.hint
        ) from None
