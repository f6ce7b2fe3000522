"""A view's dates and times are read when it is made, in its maker's time zone."""

import re
from collections.abc import Iterator, Sequence

import orjson

from proxy.companion.quoting import literal
from proxy.errors import SqlError, State
from proxy.expressions.trees import parts
from proxy.relational.preparing import prepare_text
from proxy.relational.text import Edit, Text, edited
from proxy.session.context import Context
from proxy.session.mirrors import ask
from sqlparse_ext.expressions import Constant
from sqlparse_ext.statements import Option, Statement, StringLiteral

MAX_TRIALS = 64

_LIKE_A_TIME = re.compile(r"\d{4}|\d[/:]\d|\d\W+\w+\W+\d|now|today|tomorrow|yesterday", re.I)
_SCALARS = {  # by the OIDs of the type and of its array
    (1082, 1182): "date",
    (1083, 1183): "time",
    (1114, 1115): "timestamp",
    (1184, 1185): "timestamptz",
    (1266, 1270): "timetz",
    (3910, 3911): "tstzrange",
    (4534, 6153): "tstzmultirange",
}
_TYPES = {oid: name + "[]" * n for oids, name in _SCALARS.items() for n, oid in enumerate(oids)}


async def fix_times(context: Context, statement: Statement) -> list[Edit]:
    """Each literal that is a time, written so that every session reads it alike."""
    zoned = set(_with_own_zone(statement))
    literals = [
        each
        for each in statement.literals.values()
        if _LIKE_A_TIME.search(each.text) and each.span.start not in zoned
    ]
    types = {each: each.type for each in literals}
    types |= await _infer(context, statement, [each for each in literals if not each.type])
    times = {each: kind for each, kind in types.items() if kind in _TYPES.values()}
    if not times:
        return []
    casts = [f"{literal(e.text)}::pg_catalog.{kind}::pg_catalog.text" for e, kind in times.items()]
    listed = await ask(context, f"pg_catalog.to_json(ARRAY[{', '.join(casts)}])")
    fixed = orjson.loads(listed or "")
    return [(each.span, literal(text)) for each, text in zip(times, fixed, strict=True)]


async def _infer(
    context: Context, statement: Statement, literals: list[StringLiteral]
) -> dict[StringLiteral, str | None]:
    """A parameter in a literal's place gets the type that the literal would."""
    if not literals:
        return {}
    try:
        found = await _types(context, statement, [[each] for each in literals])
    except SqlError as error:
        if not _is_about_the_query(error):
            raise
        if len(literals) > MAX_TRIALS:
            raise SqlError(
                State.STATEMENT_TOO_COMPLEX,
                "cannot tell which strings of this view are times",
                hint="Cast those that look like one, to timestamptz or to text.",
            ) from None
        found = [await _type_alone(context, statement, each, literals) for each in literals]
    return dict(zip(literals, found, strict=True))


async def _type_alone(
    context: Context, statement: Statement, wanted: StringLiteral, literals: list[StringLiteral]
) -> str | None:
    """GROUP BY and DISTINCT need one parameter for equal literals. Some places take none."""
    for places in ([wanted], [each for each in literals if each.text == wanted.text]):
        try:
            return (await _types(context, statement, [places]))[0]
        except SqlError as error:
            if not _is_about_the_query(error):
                raise
    return None


async def _types(
    context: Context, statement: Statement, places: Sequence[list[StringLiteral]]
) -> list[str | None]:
    edits = [(each.span, f"${n}") for n, group in enumerate(places, 1) for each in group]
    text = Text([(edited(statement, edits).sql, None, False)])
    query = await prepare_text(context, text, [0] * len(places))
    return [_TYPES.get(oid) for oid in query.oids]


def _is_about_the_query(error: SqlError) -> bool:
    return error.sqlstate.startswith(("42", "22", "0A"))


def _with_own_zone(statement: Statement) -> Iterator[int]:
    """The positions of the constants that a search's `timezone` option applies to."""
    for select in filter(None, (block.select for block in statement.blocks)):
        for search in select.hybrid.branches if select.hybrid else (select,):
            if any(map(_names_a_zone, search.options)):
                yield from (each.position for each in parts((search.where, select.where), Constant))


def _names_a_zone(option: Option) -> bool:
    is_blank = isinstance(option.value, Constant) and not option.value.text
    return option.name.text == "timezone" and not is_blank
