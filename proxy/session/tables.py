"""Which collection or sequence a name means, and setval() for a serial column's sequence."""

from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache

from proxy.catalog.layout import UnknownMetadata
from proxy.catalog.schema import Collection, Field
from proxy.catalog.scope import SCHEMA, match_name
from proxy.catalog.views import is_view
from proxy.errors import NotNative, SqlError, State, suggest
from proxy.milvus.writes import sequences
from proxy.session.context import Context, refuse_in_block
from sqlparse_ext.ddl import RestartSequence
from sqlparse_ext.statements import Table


class IsView(NotNative):
    """A view where a table is needed. A query then goes to the relational route."""

    def __init__(self, name: str, position: int) -> None:
        hint = "A view can be read, replaced by CREATE OR REPLACE VIEW, and removed by DROP VIEW."
        super().__init__(f'"{name}" is not a table', position=position, hint=hint)
        self.sqlstate = State.WRONG_OBJECT_TYPE


def not_a_view(found: Collection) -> SqlError:
    return SqlError(State.WRONG_OBJECT_TYPE, f'"{found.name}" is not a view')


def as_table(found: Collection, written: Table) -> Collection:
    if is_view(found):
        raise IsView(found.name, written.position)
    return found


def is_in_schema(context: Context, table: Table) -> bool:
    """Whether a name's qualifiers, if any, are those of this database's collections."""
    path = (SCHEMA, context.database)
    return all(match_name(q, [p]) for q, p in zip(table.qualifiers[::-1], path, strict=False))


async def find_collection(context: Context, table: Table) -> Collection | None:
    """A table, an alias, or the collection that holds a view."""
    if not is_in_schema(context, table):
        return None
    name = table.name
    collection = await context.collection(name.text)
    if collection is None and not name.quoted:
        spelling = match_name(name, await context.collection_names())
        collection = await context.collection(spelling) if spelling else None
    if collection:
        context.consulted[collection.name] = collection
    return collection


async def require_collection(context: Context, table: Table) -> Collection:
    if is_on_path(context, table) and (collection := await find_collection(context, table)):
        return as_table(collection, table)
    path = ".".join(each.text for each in (*table.qualifiers, table.name))
    if path.startswith(("pg_", "information_schema.")):
        raise NotNative("the catalog cannot be read", position=table.position)
    raise SqlError(
        State.UNDEFINED_TABLE,
        f'relation "{path}" does not exist',
        position=table.position,
        hint=suggest(table.name.text, await context.collection_names())
        if is_on_path(context, table)
        else f'Collections are in the schema "{SCHEMA}", which is not in search_path.',
    )


def may_be_catalog(context: Context, table: Table) -> bool:
    """Whether PostgreSQL's own schemas are searched for this name first."""
    if table.qualifiers:
        return table.qualifiers[-1].text.startswith(("pg_", "information_schema"))
    path = _schemas(context.settings["search_path"])
    return SCHEMA not in path or "information_schema" in path or table.name.text.startswith("pg_")


def is_on_path(context: Context, table: Table) -> bool:
    """Whether a name is qualified, or search_path has the schema of the collections."""
    return bool(table.qualifiers) or SCHEMA in _schemas(context.settings["search_path"])


async def is_temporary(context: Context, table: Table) -> bool:
    return await means_temporary(context, *(each.text for each in (*table.qualifiers, table.name)))


async def means_temporary(context: Context, *name: str) -> bool:
    """Whether a name is a temporary table's. That wins, unless pg_temp comes after public."""
    if not context.temporaries.holds(*name):
        return False
    path = _schemas(context.settings["search_path"])
    is_behind = SCHEMA in path and "pg_temp" in path[path.index(SCHEMA) :]
    return not (is_behind and len(name) == 1 and await context.collection(name[0]))


@lru_cache(maxsize=64)
def _schemas(search_path: str) -> tuple[str, ...]:
    names = map(str.strip, search_path.split(","))
    return tuple(each[1:-1] if each.startswith('"') else each.lower() for each in names)


async def has_changed(context: Context, collection: Collection) -> bool:
    """Whether Milvus now has another schema for the table than this cached one."""
    context.engine.forget(collection.database, collection.name)
    return await context.collection(collection.name) != collection


async def require_partitioned(context: Context, table: Table) -> tuple[Collection, Sequence[str]]:
    """A table and, if the statement names any of its partitions, all that it has."""
    collection = await require_collection(context, table)
    return collection, await context.engine.partitions(collection) if table.partitions else ()


async def restart_sequence(context: Context, command: RestartSequence) -> None:
    refuse_in_block(context, "ALTER SEQUENCE")  # unlike setval, it would have to roll back
    await setval(context, command.name, command.value, False)


async def setval(context: Context, name: str, value: int, is_used: bool) -> None:
    context.require_writable("setval()")
    table, field = await _find_sequence(context, name)
    limit = 1 << (8 * field.type.size - 1)
    if not 0 < value < limit:
        message = f'value {value} is out of bounds for sequence "{name}" (1..{limit - 1})'
        raise SqlError(State.NUMERIC_VALUE_OUT_OF_RANGE, message)
    last = value if is_used else value - 1
    if (drawn := context.write_buffer.drawn(table.name)) is not None:
        drawn[field.name] = last
        return
    if table.name in context.write_buffer.tables:  # Milvus may know it by another name
        refuse_in_block(context, "setval() after ALTER TABLE")
    async with context.locks.between_commits(table.name), context.lock_sequences(table.name):
        try:
            await sequences.restart(context.engine, table, {field.name: last})
        finally:
            context.services.coordinator.definitions_changed()  # other workers give up their ranges


async def _find_sequence(context: Context, name: str) -> tuple[Collection, Field]:
    found = []
    for each in await context.collection_names():
        with suppress(UnknownMetadata):
            if name.startswith(f"{each}_") and (table := await context.collection(each)):
                fields = [f for f in table.fields if name == f"{each}_{f.name}_seq"]
                if each == table.real_name:  # an alias has no sequences of its own
                    found += [(table, field) for field in fields if field.sequence]
    if not found:
        hint = "The sequence of a serial or identity column is named <table>_<column>_seq."
        raise SqlError(State.UNDEFINED_TABLE, f'relation "{name}" does not exist', hint=hint)
    if len(found) > 1:
        raise SqlError(State.DUPLICATE_OBJECT, f'several tables have a sequence named "{name}"')
    return found[0]
