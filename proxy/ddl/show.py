"""SHOW CREATE TABLE and SHOW PARTITIONS."""

from collections.abc import Awaitable, Callable, Sequence

from proxy.catalog.schema import Collection
from proxy.ddl.plan.script import script
from proxy.ddl.steps import with_held_changes
from proxy.expressions.bindings import Argument
from proxy.pgtypes import TEXT
from proxy.session.context import Context, refuse_in_block
from proxy.session.prepared import Formats, Prepared, Result, Route, Rows
from proxy.session.tables import require_collection
from proxy.wire.backend import ResultColumn
from sqlparse_ext.milvus_commands import ShowCreateTable, ShowPartitions
from sqlparse_ext.statements import Statement, Table

_Lines = Callable[[Context, Collection], Awaitable[list[str]]]


class _Show(Prepared):
    def __init__(self, title: str, lines: _Lines, table: Table) -> None:
        self.columns = self._columns = (ResultColumn(title, TEXT.oid),)
        self._lines, self._table = lines, table

    async def run(
        self, context: Context, arguments: Sequence[Argument], formats: Formats
    ) -> Result:
        context.engine.forget(context.database, self._table.name.text)
        found = await require_collection(context, self._table)
        lines = await self._lines(context, with_held_changes(context, found))
        return Rows(context, self._columns, [TEXT], [lines], tag="SHOW")


def _route(title: str, lines: _Lines) -> Route:
    async def prepare(
        context: Context,
        statement: Statement,
        command: ShowCreateTable | ShowPartitions,
        oids: tuple[int, ...],
    ) -> Prepared:
        return _Show(title, lines, command.table)

    return prepare


async def _script(context: Context, table: Collection) -> list[str]:
    return [script(table)]


async def _partitions(context: Context, table: Collection) -> list[str]:
    if table.name in context.write_buffer.tables:
        refuse_in_block(context, "SHOW PARTITIONS for a table that is being defined")
    return sorted(await context.engine.partitions(table))


create_table = _route("create_table", _script)
partitions = _route("partition", _partitions)
