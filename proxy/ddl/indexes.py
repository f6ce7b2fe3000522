"""CREATE INDEX and DROP INDEX."""

from contextlib import suppress
from dataclasses import replace
from itertools import count

from msgspec import structs

from proxy.catalog.layout import UnknownMetadata
from proxy.catalog.schema import Collection, Field
from proxy.ddl import steps
from proxy.ddl.plan.indexes import default_index, index_name, plan_index
from proxy.ddl.plan.tables import table_column
from proxy.ddl.steps import Alter, duplicate_table, skip_or_raise, with_pending_ddl
from proxy.ddl.tables import require_table
from proxy.errors import SqlError, State, suggest
from proxy.session.context import Context, refuse_in_block
from proxy.session.tables import may_be_catalog, require_collection
from sqlparse_ext.ddl import CreateIndex, DropIndex, Reindex
from sqlparse_ext.statements import Table

_Indexes = dict[str, list[tuple[Collection, Field]]]  # the SDK may use one name in many tables


async def create(context: Context, command: CreateIndex) -> None:
    if command.concurrently:
        refuse_in_block(context, "CREATE INDEX CONCURRENTLY")
    table = await require_table(context, command.table)
    taken = {*await context.collection_names(), *await _indexes(context)}
    if command.name in taken:
        skip_or_raise(context, command.if_not_exists, duplicate_table(str(command.name)))
        return
    stem = f"{table.name}_{table_column(table, command.column).name}_idx"
    names = (f"{stem}{number or ''}" for number in count())
    name = command.name or next(each for each in names if each not in taken)

    def change(old: Collection) -> Collection:
        column = table_column(old, command.column)
        return old.having(replace(column, index=plan_index(command, name, column)))

    context.write_buffer.add(Alter(context, table, change))
    index = table_column(with_pending_ddl(context, table), command.column).index
    if index and index.stands_for:
        context.notice(
            f"this Milvus has no {index.stands_for.method} index for the column, "
            f'so "{name}" is built as {index.method}'
        )


async def drop(context: Context, command: DropIndex) -> None:
    if command.concurrently:
        refuse_in_block(context, "DROP INDEX CONCURRENTLY")
    indexes = await _indexes(context)
    for written in command.indexes:
        if written.name.text in indexes and steps.is_in_public(context, written):
            await _drop(context, written, indexes[written.name.text])
            continue
        message, hint = f'index "{written.name.text}" does not exist', None
        if not command.if_exists:
            hint = suggest(written.name.text, indexes)
        error = SqlError(State.UNDEFINED_OBJECT, message, position=written.position, hint=hint)
        skip_or_raise(context, command.if_exists, error)


async def reindex(context: Context, command: Reindex) -> None:
    name = command.name
    if name and not (may_be_catalog(context, name) or context.temporaries.hides(name)):
        if not command.is_index:
            await require_collection(context, name)
        elif not await _is_index(context, name.name.text):
            message = f'relation "{name.name.text}" does not exist'
            raise SqlError(State.UNDEFINED_TABLE, message, position=name.position)
    context.notice("nothing was rebuilt: Milvus keeps its indexes up to date by itself")


async def _is_index(context: Context, name: str) -> bool:
    for each in await context.collection_names():
        with suppress(UnknownMetadata):
            if (table := await context.collection(each)) and table.key_constraint == name:
                return True
    return name in await _indexes(context)


async def _drop(context: Context, written: Table, found: list[tuple[Collection, Field]]) -> None:
    (table, column), *more = found
    name = written.name.text
    if more:
        tables = ", ".join(each.name for each, _ in found)
        message = f'several tables have an index named "{name}": {tables}'
        raise SqlError(State.DUPLICATE_OBJECT, message, hint="Drop it through the SDK.")
    if column.index and column.index.automatic:
        raise SqlError(
            State.DEPENDENT_OBJECTS_STILL_EXIST,
            f"cannot drop index {name} because Milvus needs one on each vector column",
            hint="CREATE INDEX replaces it.",
        )

    def change(old: Collection) -> Collection:
        for field in old.fields:
            if field.name == column.name and index_name(old, field) == index_name(table, column):
                return old.having(replace(field, index=default_index(old.name, field)))
        raise SqlError(State.UNDEFINED_OBJECT, f'index "{name}" does not exist')

    own_name = structs.replace(written.name, text=table.name, quoted=True)
    current = await steps.find_current(context, structs.replace(written, name=own_name))
    context.write_buffer.add(Alter(context, current or table, change))


async def _indexes(context: Context) -> _Indexes:
    """All indexes by name. Their names belong to the schema, but Milvus lists them by table."""
    indexes: _Indexes = {}
    for name in await context.collection_names():
        with suppress(UnknownMetadata):
            table = await context.collection(name)
            if table and table.name == table.real_name:
                table = with_pending_ddl(context, table)
                for field in table.fields:
                    if found := index_name(table, field):
                        indexes.setdefault(found, []).append((table, field))
    return indexes
