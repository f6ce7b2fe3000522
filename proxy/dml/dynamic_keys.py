"""Dynamic keys that a write reads: their casts, and the check that some row has them.

In a table with dynamic fields any name is a key, and a missing key is NULL. So a mistyped column
in `DELETE ... WHERE titel IS NULL` would match every row. Only the rows can tell a key from a
typing error, so they are asked each time that the statement runs, before it writes anything.
In ON CONFLICT, the rows that the INSERT proposes count too.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import aclosing
from decimal import Decimal
from functools import partial

import msgspec

from proxy.catalog.schema import DYNAMIC_FIELD, Collection, Field, identifier
from proxy.catalog.scope import dynamic_key
from proxy.companion.quoting import literal
from proxy.conditions.filters import ALWAYS, IsNull, Path
from proxy.dml.destination import Conversion
from proxy.errors import NotNative, SchemaChanged, SqlError, State, is_declined, suggest
from proxy.expressions.bindings import Argument
from proxy.expressions.coercion import STRINGS
from proxy.milvus.requests import Records, Scan, Source, members
from proxy.pgtypes.numbers import round_numeric
from proxy.relational.binding import Bound, bind
from proxy.relational.names import Names
from proxy.relational.text import covers
from proxy.session.context import Context
from proxy.session.prepared import Formats, Prepared, Result
from proxy.session.tables import has_changed
from sqlparse_ext.dml import Insert
from sqlparse_ext.expressions import Column, Constant
from sqlparse_ext.statements import Span, Statement

_WRITES = ("InsertStmt", "UpdateStmt", "DeleteStmt", "MergeStmt")

_Places = dict[str, int | None]  # keys, with where each is first read
_Keys = dict[Collection, _Places]


def key_as_text(statement: Statement, key: Column) -> Callable[[str | None], str | None] | None:
    """How a cast reads a key's JSON, as in relational/spelling.py. None if it stays jsonb."""
    for usage in (each for block in statement.blocks for each in block.usages):
        if key in usage.operands and usage.type not in ("json", "jsonb"):
            if usage.kind != "cast":
                raise NotNative("a comparison gives the key its type", position=key.position)
            return partial(_text, rounds=usage.type in ("int2", "int4", "int8"))
    return None


def key_to_string(field: Field) -> Conversion | None:
    """How a key is assigned to a column of strings: as a cast reads it. None for other columns."""
    return (lambda json, _: _text(json, rounds=False)) if field.type in STRINGS else None


def _text(json: str | None, *, rounds: bool) -> str | None:
    if json is None or json[0] in 'n"':
        return json and msgspec.json.decode(json, type=str | None)
    if rounds and json[-1].isdigit():
        return f"{round_numeric(Decimal(json), 0):f}"
    return json


async def requiring_keys(context: Context, statement: Statement, plan: Prepared) -> Prepared:
    """The plan of any statement, with this check before it if it is a write that reads keys."""
    if statement.kind not in _WRITES:
        return plan
    if len([*statement.items()]) < 2 and not any(each.references for each in statement.blocks):
        return plan
    bound = await bind(context, statement)
    keys = _keys_read(bound, in_conflict=False)
    # The views come first, as one that has been replaced may read other keys.
    return _Requiring(plan, {each: _Places() for each in bound.views} | keys) if keys else plan


async def conflict_keys(context: Context, statement: Statement) -> _Places:
    """The keys of an INSERT's own table that its ON CONFLICT reads."""
    return next(iter(_keys_read(await bind(context, statement), in_conflict=True).values()), {})


def _keys_read(bound: Bound, *, in_conflict: bool) -> _Keys:
    root, command, keys = bound.statement.blocks[0], bound.statement.command, _Keys()
    idle = [*(each.span for each in root.targets), *_only_listed(bound)]  # RETURNING changes no row
    given = {each.text for each in command.columns} if isinstance(command, Insert) else None
    for _, column, binding in bound.binder.bindings():
        position = column.position
        if binding.kind != "key" or covers(idle, position):
            continue
        is_own = given is not None and root.items[0] in binding.owners
        is_given = is_own and binding.name in (given or ())
        if is_own == in_conflict and not is_given:
            named = keys.setdefault(bound.stored[binding.owners[0]].collection, {})
            named.setdefault(binding.name, bound.origin.origin(position))
    return keys


def _only_listed(bound: Bound) -> Iterator[Span]:
    """The columns of views that the statement does not use."""
    names = Names(bound.statement, bound.binder, bound.stored, (), {})
    for block, readers in names.readers.items():
        needs = [names.needs(each) for each in readers]
        if None in needs or block.by_position or block.merges_rows:
            continue
        keys = [each.expression for each in block.order]
        used = {each.name.text for each in keys if isinstance(each, Column)}
        used |= {name for each in needs for name in each or ()}
        numbers = {each.text for each in keys if isinstance(each, Constant)}
        for number, target in enumerate(block.targets, 1):
            is_used = target.name in used or str(number) in numbers
            if not (is_used or bound.origin.is_copy(target.span.start)):
                yield target.span


class ConflictCheck:
    """One run's check that each key in ON CONFLICT is in the table or in a proposed row."""

    def __init__(self, context: Context, table: Collection, keys: _Places) -> None:
        self._context, self._table, self._missing = context, table, keys
        self._has_rows = False

    async def see(self, rows: Records) -> None:
        """Take note of proposed rows, before they are written."""
        if self._missing:
            given = {key for each in rows[DYNAMIC_FIELD] for key in members(each)}
            self._missing = {key: at for key, at in self._missing.items() if key not in given}
            if not self._has_rows:
                self._missing = await _unknown(self._context, self._table, self._missing)
        self._has_rows = True

    def finish(self) -> None:
        if self._has_rows:
            _refuse(self._table, self._missing)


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
            _refuse(table, await _unknown(context, table, keys))
        return await self._plan.run(context, arguments, formats)


async def _unknown(context: Context, table: Collection, keys: _Places) -> _Places:
    unknown = {key: at for key, at in keys.items() if await _is_unknown(context, table, key)}
    if unknown and await has_changed(context, table):  # they may be columns by now
        raise SchemaChanged(table.name)
    return unknown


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


def _refuse(table: Collection, unknown: _Places) -> None:
    if not unknown:
        return
    key, position = next(iter(unknown.items()))
    path = f"{identifier(DYNAMIC_FIELD)} ->> {literal(key)}"
    raise SqlError(
        State.UNDEFINED_COLUMN,
        f'column "{key}" does not exist',
        position=position,
        detail=f'No row of "{table.name}" has a dynamic key of that name.',
        hint=suggest(key, (each.name for each in table.fields))
        or f"To read a key that no row has yet, write {path}.",
    )
