"""A query string to its statements."""

import re
from bisect import bisect_left
from collections.abc import Callable
from itertools import islice, takewhile
from typing import Any

from sqlparse_ext import parse_ddl, parse_dml, parse_session
from sqlparse_ext.errors import INVALID_CURSOR_DEFINITION, SYNTAX_ERROR, ParseError
from sqlparse_ext.parse_explain import read_explain
from sqlparse_ext.parse_expressions import read_type
from sqlparse_ext.parse_query import read_nested, read_query
from sqlparse_ext.reader import Reader, unwrap
from sqlparse_ext.source import Node
from sqlparse_ext.statements import (
    Command,
    CreateTemporary,
    Declare,
    Prepare,
    Span,
    Statement,
    Unsupported,
)

_CURSOR_BINARY, _CURSOR_SCROLL, _CURSOR_NO_SCROLL, _CURSOR_HOLD = 0x01, 0x02, 0x04, 0x20
_CREATED = {
    "CreateSeqStmt": ("sequence",),
    "CreateStmt": ("relation",),
    "CreateTableAsStmt": ("into", "rel"),
    "SelectStmt": ("intoClause", "rel"),
}
_PLACES = {
    "hybrid": "HYBRID must be the whole ORDER BY of a SELECT",
    "partition": "PARTITION must follow the name or alias of a table, once",
    "with": "WITH (...) must end a SELECT or a HYBRID branch",
}
# What may stand between CREATE, ALTER or DROP and the last word for the kind of object.
_MODIFIERS = re.compile(r"or|replace|unique|temp|temporary|unlogged|global|local|recursive")
_FIRST_WORDS = re.compile(r"materialized|foreign|data|event|text|search|access|default")


def parse(sql: str) -> tuple[Statement, ...]:
    """The statements of a query string; none if it is empty. Raises only ParseError."""
    reader = Reader(sql)
    statements = tuple(
        _statement(reader, raw["stmt"], _statement_span(reader, raw))
        for raw in reader.source.statements
    )
    if reader.unread:
        token = reader.tokens[min(reader.unread)]
        raise ParseError(SYNTAX_ERROR, _PLACES[token.key], token.start)
    return statements


def _statement_span(reader: Reader, raw: Node) -> Span:
    tokens, location = reader.tokens, raw.get("stmt_location", 0)
    first, stop = tokens.index_at(reader.source.position(location)), len(tokens.items) - 1
    if "stmt_len" in raw:
        stop = tokens.index_at(reader.source.position(location + raw["stmt_len"]))
    return reader.span(first, stop)


def _statement(reader: Reader, node: Node, span: Span) -> Statement:
    kind, fields = unwrap(node)
    reader.statement, reader.searches = span, []
    read = _temporary if _creates_temporary(kind, fields) else _READERS.get(kind, _unsupported)
    command = read(reader, fields)
    if reader.unread:
        read_nested(reader, node)
    return Statement(
        command,
        reader.text(span),
        span.start,
        0 if kind == "PrepareStmt" else _parameter_count(reader, span),  # EXECUTE binds those
        tuple(sorted(reader.searches, key=lambda select: select.position)),
    )


def _creates_temporary(kind: str, fields: Node) -> bool:
    made: Any = fields
    for key in _CREATED.get(kind, ()):
        made = made.get(key, {})
    return bool(made.get("relpersistence") == "t" or made.get("schemaname") == "pg_temp")


def _temporary(reader: Reader, fields: Node) -> Command:
    return CreateTemporary()


def _parameter_count(reader: Reader, span: Span) -> int:
    parameters = reader.extensions.parameters
    first, stop = bisect_left(parameters, (span.start,)), bisect_left(parameters, (span.end,))
    return max((number for _, number in parameters[first:stop]), default=0)


def _inner_statement(reader: Reader, node: Node, keyword: str) -> Statement:
    """The statement after the AS of PREPARE, or the FOR of DECLARE."""
    tokens, index = reader.tokens, reader.first()
    while tokens[index].key != keyword:
        index = tokens.after(index)
    return _statement(reader, node, Span(tokens[index + 1].start, reader.statement.end))


def _prepare(reader: Reader, fields: Node) -> Command:
    types = [read_type(reader, node["TypeName"]) for node in fields.get("argtypes", ())]
    if None in types:
        return Unsupported("PREPARE with a parameter of this type")
    statement = _inner_statement(reader, fields["query"], "as")
    return Prepare(fields["name"], tuple(filter(None, types)), statement)


def _declare(reader: Reader, fields: Node) -> Command:
    options = fields["options"]
    if options & _CURSOR_SCROLL and options & _CURSOR_NO_SCROLL:
        message = "cannot specify both SCROLL and NO SCROLL"
        raise ParseError(INVALID_CURSOR_DEFINITION, message, reader.statement.start)
    return Declare(
        fields["portalname"],
        _inner_statement(reader, fields["query"], "for"),
        hold=bool(options & _CURSOR_HOLD),
        binary=bool(options & _CURSOR_BINARY),
        scroll=bool(options & _CURSOR_SCROLL),
    )


def _unsupported(reader: Reader, fields: Node) -> Command:
    """Names a statement by its first words."""
    tokens, first = reader.tokens, reader.first()
    verb = tokens.text(first).upper()
    if verb == "WITH":
        return Unsupported("WITH before a statement that changes data")
    if verb not in ("CREATE", "ALTER", "DROP"):
        return Unsupported(verb)
    keys = (token.key for token in tokens.items[first + 1 : first + 8])
    words = [key for key in keys if not _MODIFIERS.fullmatch(key)]
    length = len(list(takewhile(_FIRST_WORDS.fullmatch, words))) + 1
    return Unsupported(" ".join([verb, *islice(words, length)]).upper())


_READERS: dict[str, Callable[[Reader, Node], Command]] = {
    **parse_dml.READERS,
    **parse_ddl.READERS,
    "ClosePortalStmt": parse_session.read_close,
    "DeallocateStmt": parse_session.read_deallocate,
    "DeclareCursorStmt": _declare,
    "DiscardStmt": parse_session.read_discard,
    "ExecuteStmt": parse_session.read_execute,
    "ExplainStmt": read_explain,
    "FetchStmt": parse_session.read_fetch,
    "PrepareStmt": _prepare,
    "SelectStmt": read_query,
    "TransactionStmt": parse_session.read_transaction,
    "UnlistenStmt": parse_session.read_unlisten,
    "VariableSetStmt": parse_session.read_set,
    "VariableShowStmt": parse_session.read_show,
}
