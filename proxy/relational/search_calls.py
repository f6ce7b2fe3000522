"""`milvus_search($$ statement $$, argument, ...)` is its statement, as a subquery."""

import re

from proxy.errors import SqlError, State
from proxy.relational.parsing import outline_of, parse_query
from proxy.relational.text import Piece, Text, edited, numbering
from sqlparse_ext.outline import Function, Outline
from sqlparse_ext.statements import Span

_NAME = "milvus_search"
_STRING = re.compile(r"(\$\w*\$)(?:(?!\1).)*\1|'(?:[^']|'')*'", re.DOTALL)
_MAX_GROWTH = 64  # an argument is repeated for each use


async def expand_search_calls(outline: Outline) -> Text | None:
    """The statement with its outermost calls written out. None if it has none."""
    pieces: list[Piece] = []
    at, numbered = 0, numbering(outline)
    for call in sorted(outline.calls, key=lambda each: each.span):
        if call.name == _NAME and call.span.start >= at:
            pieces += edited(outline.text, numbered, Span(at, call.span.start)).pieces
            closer = ")" if call.has_alias else f") AS {_NAME}"
            pieces += [("(", call.span.start, False), *await _query(outline, call)]
            pieces.append((f"\n{closer}", call.span.start, False))
            at = call.span.end
    if not pieces:
        return None
    return Text([*pieces, *edited(outline.text, numbered, Span(at, len(outline.text))).pieces])


async def _query(outline: Outline, call: Function) -> list[Piece]:
    body, numbered = _body(outline, call), numbering(outline)
    with body.map_error_positions():
        statement = parse_query(body.sql)
        query = Text([(statement.text, statement.position, True)]).within(body)
    arguments = [edited(outline.text, numbered, span) for span in call.arguments[1:]]
    if statement.parameter_count != len(arguments):
        raise SqlError(
            State.SYNTAX_ERROR,
            f"the statement of {_NAME} takes {statement.parameter_count} arguments,"
            f" not {len(arguments)}",
            position=call.span.start,
        )
    uses = (await outline_of(query.sql)).parameters
    if sum(len(arguments[number - 1].sql) for _, number in uses) > _MAX_GROWTH * len(outline.text):
        raise SqlError(State.STATEMENT_TOO_COMPLEX, f"{_NAME} repeats its arguments too often")
    pieces: list[Piece] = []
    at = 0
    for span, number in uses:
        pieces += edited(query.sql, [], Span(at, span.start)).within(query).pieces
        pieces += [(" (", None, False), *arguments[number - 1].pieces, (") ", None, False)]
        at = span.end
    return pieces + edited(query.sql, [], Span(at, len(query.sql))).within(query).pieces


def _body(outline: Outline, call: Function) -> Text:
    start, end = call.arguments[0] if call.arguments else call.span
    if (string := _STRING.fullmatch(outline.text, start, end)) is None:
        raise SqlError(
            State.SYNTAX_ERROR,
            f"{_NAME} takes a statement as its first argument",
            position=start,
            hint="Write it out, between $$ and $$.",
        )
    edge = len(string[1] or "'")
    inside = Span(start + edge, end - edge)
    pieces: list[Piece] = []
    at = inside.start
    for doubled in () if string[1] else re.compile("''").finditer(outline.text, *inside):
        pieces.append((outline.text[at : doubled.start() + 1], at, True))
        at = doubled.end()
    return Text([*pieces, (outline.text[at : inside.end], at, True)])
