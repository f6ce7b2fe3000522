"""The values of a small temporary table's column, to look a collection's rows up by."""

from typing import Any

from proxy.catalog.schema import identifier
from proxy.companion import Backend
from proxy.companion.quoting import literal
from proxy.pgtypes import Style, by_oid
from proxy.relational.plan import Link
from proxy.relational.pushdown import are_comparable

_TYPE = """SELECT atttypid FROM pg_catalog.pg_attribute
WHERE attrelid = pg_catalog.to_regclass({}) AND attname = {} AND attnum > 0"""


async def temporary_keys(backend: Backend, link: Link, most: int) -> list[Any] | None:
    """None if the table has more rows, or no such column of a type that Milvus compares alike."""
    table = f"pg_temp.{identifier(link.temporary)}"
    found = await backend.rows(_TYPE.format(literal(table), literal(link.provided)))
    kind = by_oid(int(found[0][0] or 0)) if found else None
    if kind is None or not are_comparable(kind, link.field.type):
        return None
    rows = await backend.rows(f"SELECT {identifier(link.provided)} FROM {table} LIMIT {most + 1}")
    if len(rows) > most:
        return None
    return [kind.input(text, Style()) for [text] in rows if text is not None]
