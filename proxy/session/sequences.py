"""Moves the sequence of a serial or identity column: setval, and ALTER SEQUENCE ... RESTART."""

from contextlib import suppress

from proxy.catalog.layout import UnknownMetadata
from proxy.catalog.schema import Collection, Field
from proxy.errors import SqlError, State
from proxy.milvus.writes import sequences
from proxy.session.context import Context, refuse_in_block
from sqlparse_ext.ddl import RestartSequence


async def restart(context: Context, command: RestartSequence) -> None:
    refuse_in_block(context, "ALTER SEQUENCE")  # unlike setval, it would have to roll back
    await set_value(context, command.name, command.value, False)


async def set_value(context: Context, name: str, value: int, is_used: bool) -> None:
    context.require_writable("setval()")
    table, field = await _find(context, name)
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
    async with context.lock_sequences(table.name):
        try:
            await sequences.move(context.engine, table, field.name, last)
        finally:
            context.services.coordinator.definitions_changed()  # other workers give up their ranges


async def _find(context: Context, name: str) -> tuple[Collection, Field]:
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
