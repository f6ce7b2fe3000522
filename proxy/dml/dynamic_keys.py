"""Dynamic keys that a write reads: their casts, and the check that some row has them.

In a table with dynamic fields any name is a key, and a missing key is NULL. So a mistyped column
in `DELETE ... WHERE titel IS NULL` would match every row. Only the rows can tell a key from a
typing error, so they are asked each time that the statement runs, before it writes anything.
"""

from collections.abc import Callable, Sequence
from contextlib import aclosing
from decimal import ROUND_HALF_UP, Decimal
from functools import partial

import msgspec

from proxy.catalog.schema import DYNAMIC_FIELD, Collection, identifier
from proxy.catalog.scope import dynamic_key
from proxy.companion.quoting import literal
from proxy.conditions.filters import ALWAYS, IsNull, Path
from proxy.errors import NotNative, SchemaChanged, SqlError, State, is_declined, suggest
from proxy.expressions.bindings import Argument
from proxy.milvus.requests import Scan, Source
from proxy.milvus.writes.rows import Records, members
from proxy.relational.binding import Bound, bind
from proxy.relational.text import covers
from proxy.session.context import Context
from proxy.session.prepared import Formats, Prepared, Result
from proxy.session.tables import has_changed
from sqlparse_ext.dml import Insert, Selection
from sqlparse_ext.expressions import Column
from sqlparse_ext.statements import Statement

_WRITES = ("InsertStmt", "UpdateStmt", "DeleteStmt", "MergeStmt")

_Keys = dict[Collection, dict[str, int | None]]  # of each table, with where they are first read


def key_as_text(statement: Statement, key: Column) -> Callable[[str | None], str | None] | None:
    """How a cast reads a key's JSON, as in relational/spelling.py. None if it stays jsonb."""
    for usage in (each for block in statement.blocks for each in block.usages):
        if key in usage.operands and usage.type not in ("json", "jsonb"):
            if usage.kind != "cast":
                raise NotNative("a comparison gives the key its type", position=key.position)
            return partial(_text, rounds=usage.type in ("int2", "int4", "int8"))
    return None


def _text(json: str | None, *, rounds: bool) -> str | None:
    if json is None or json[0] in 'n"':
        return json and msgspec.json.decode(json, type=str | None)
    if rounds and json[-1].isdigit():
        return f"{Decimal(json).to_integral_value(ROUND_HALF_UP):f}"
    return json


async def requiring_keys(context: Context, statement: Statement, plan: Prepared) -> Prepared:
    """The plan of any statement, with this check before it if it is a write that reads keys."""
    if statement.kind not in _WRITES:
        return plan
    has_search = any(each.name == "milvus_search" for each in statement.calls)
    if not (has_search or any(block.references for block in statement.blocks)):
        return plan
    bound, keys = await bind(context, statement), _Keys()
    returning = [each.span for each in bound.statement.blocks[0].targets]
    for _, column, binding in bound.binder.bindings():
        # RETURNING changes no row, and a view's keys are not this statement's to get wrong.
        if binding.kind != "key" or not bound.origin.is_copy(column.position):
            continue
        if not (covers(returning, column.position) or _is_inserted(bound, column)):
            named = keys.setdefault(bound.stored[binding.owners[0]].collection, {})
            named.setdefault(binding.name, bound.origin.origin(column.position))
    return _Requiring(plan, keys) if keys else plan


def _is_inserted(bound: Bound, column: Column) -> bool:
    """Whether it is in ON CONFLICT, and the statement's own rows may bring the key."""
    insert, binding = bound.statement.command, bound.binder[column]
    [target, *_] = bound.statement.blocks[0].items
    if not (isinstance(insert, Insert) and binding and target in binding.owners):
        return False
    if names := {each.text for each in insert.columns}:
        return bool(names & {binding.name, DYNAMIC_FIELD})
    width = len(bound.stored[target].collection.fields)
    return isinstance(insert.source, Selection) or len(insert.source[0]) == width


class _Requiring(Prepared):
    def __init__(self, plan: Prepared, keys: _Keys) -> None:
        self.parameter_oids, self.columns = plan.parameter_oids, plan.columns
        self._plan, self._keys = plan, keys

    async def run(
        self, context: Context, arguments: Sequence[Argument], formats: Formats
    ) -> Result:
        for table, keys in self._keys.items():
            if await context.collection(table.name) != table:
                raise SchemaChanged(table.name)
            for key, position in keys.items():
                if await _is_unknown(context, table, key):
                    if await has_changed(context, table):  # it may be a column by now
                        raise SchemaChanged(table.name)
                    raise _no_such_key(table, key, position)
        return await self._plan.run(context, arguments, formats)


async def _is_unknown(context: Context, table: Collection, key: str) -> bool:
    """Whether the table has rows, and none of them the key. Without rows nothing can go wrong."""
    source, has_rows = Source(table, (), (table.fields[-1],)), False
    # A filter finds most keys at once. It misses JSON's null, and on some servers [] and {}.
    present = IsNull(Path(dynamic_key(key), ()), negated=True)
    for scan in (Scan(source, present, 1, 0), Scan(source, ALWAYS, None, 0)):
        try:
            async with aclosing(context.read(scan)) as batches:
                async for batch in batches:
                    objects = Records.from_batch([DYNAMIC_FIELD], batch)[DYNAMIC_FIELD]
                    if any(key in members(each) for each in objects):
                        return False
                    has_rows |= bool(objects)
        except SqlError as error:
            if scan.filter is ALWAYS or not is_declined(error):
                raise
    return has_rows


def _no_such_key(table: Collection, key: str, position: int | None) -> SqlError:
    path = f"{identifier(DYNAMIC_FIELD)} ->> {literal(key)}"
    return SqlError(
        State.UNDEFINED_COLUMN,
        f'column "{key}" does not exist',
        position=position,
        detail=f'No row of "{table.name}" has a dynamic key of that name.',
        hint=suggest(key, (each.name for each in table.fields))
        or f"To read a key that no row has yet, write {path}.",
    )
