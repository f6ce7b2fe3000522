"""A prepared relational statement, and COPY into a temporary table."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from proxy.catalog.schema import identifier
from proxy.companion.backend import Backend, Batch, read_rows
from proxy.errors import SchemaChanged, SqlError, State
from proxy.expressions.bindings import Argument, Arguments
from proxy.pgtypes import HALFVEC, SPARSEVEC, TEXT, VECTOR
from proxy.relational.binding import Bound, refuse_uncommitted, show_uncommitted
from proxy.relational.inputs import Inputs, Supply
from proxy.relational.plan import Plan
from proxy.relational.replies import Cursor, Reply
from proxy.relational.searches import is_search
from proxy.relational.session_calls import EmbedCalls, pinned_argument, session_edits
from proxy.relational.text import Text, covers, edited
from proxy.relational.values import VALUE_ERRORS
from proxy.search.recheck import Reader, Rechecker
from proxy.session.context import Context
from proxy.session.mirrors import Mirrors
from proxy.session.prepared import Columns, Formats, Prepared, Result
from proxy.session.workspace import Workspace
from sqlparse_ext.statements import Declare, Statement, StringLiteral

# Statements that take no parameters, and whose expressions are stored for later.
_DEFINITIONS = ("AlterTableStmt", "CreateStmt", "IndexStmt")
_ROW_CHANGES = ("SelectStmt", "InsertStmt", "UpdateStmt", "DeleteStmt", "MergeStmt")
_NULL: Argument = (None, False)


@dataclass(eq=False, kw_only=True)
class Relational(Prepared):
    plan: Plan
    bound: Bound
    oids: tuple[int, ...]  # 0 for a parameter that the text does not mention
    columns: Columns | None
    values: Mapping[int, "Relational"]  # the parts that are evaluated ahead, by their parameter
    embed_calls: EmbedCalls
    clock_literals: Sequence[StringLiteral]  # 'now' and its kin, where they are times
    temporaries: object  # their version
    search_path: str
    table_oids: tuple[int, ...]
    recheckers: Mapping[int, Rechecker]  # by the position of a search's table
    unsearchable: frozenset[str]

    def __post_init__(self) -> None:
        self.statement, self.origin = self.bound.statement, self.bound.origin
        self.parameter_oids = tuple(oid or TEXT.oid for oid in self.oids)
        replaced = [*self.plan.pushed, *self.plan.removed]
        # PostgreSQL also gets those that only a recheck uses, so that a bad value always fails.
        self._evaluated = {
            number
            for span, number in self.statement.parameters
            if number not in self.plan.milvus_parameters or not covers(replaced, span.start)
        }

    async def is_current(self, context: Context) -> bool:
        if context.temporaries.version is not self.temporaries:
            return False
        if unsearchable(context, self.bound) != self.unsearchable:
            return False
        mirrors = Mirrors(context)
        for planned, oid in zip(self.plan.collections, self.table_oids, strict=True):
            if await context.collection(planned.name) != planned:
                return False
            if mirrors.mirrored_oid(planned) != oid:
                return False
        for view in self.bound.views:
            if await context.collection(view.name) != view:
                return False
        return context.settings["search_path"] == self.search_path

    async def run(
        self,
        context: Context,
        arguments: Sequence[Argument],
        formats: Formats,
        supply: Supply | None = None,
        reader: Reader | None = None,
    ) -> Result:
        """`supply` has the rows of its relations. `reader` reads its first table for it."""
        workspace, lasts = context.workspace, bool(self.statement.changed)
        if lasts:
            self._check_not_read_only(context)
            refuse_uncommitted(context, self.bound)
        keeping = partial(workspace.in_transaction, changing=True)
        staging = keeping if lasts else partial(workspace.for_query, staging=True)
        try:
            inputs, text = await self._feed(context, arguments, staging, supply or {}, reader)
            is_preview = not lasts and await show_uncommitted(context, self.bound)
            backend = await (keeping() if lasts else workspace.for_query())
            if lasts:
                for table in inputs.tables:
                    workspace.discard_later(f"DROP TABLE IF EXISTS {table}")
            reply = Reply(context, backend, self.columns, formats)
            with self.origin.map_error_positions(), text.map_error_positions():
                await reply.start(await _open(backend, text.sql, inputs, formats))
            if lasts:
                await reply.complete()
                await self._note_changes(workspace)
            elif is_preview:
                await reply.spool()
        except BaseException:
            await _abandon(workspace)
            raise
        return reply

    async def open_cursor(
        self, context: Context, arguments: Sequence[Argument], command: Declare
    ) -> Result:
        workspace = context.workspace
        refuse_uncommitted(context, self.bound)
        if any(each.name == "setval" for each in self.statement.calls):  # none would act on it
            raise SqlError(State.FEATURE_NOT_SUPPORTED, "a cursor cannot call setval()")
        name = workspace.new_name("cursor")
        kind = f"{'SCROLL ' * command.scroll}CURSOR{' WITH HOLD' * command.hold}"
        try:
            inputs, text = await self._feed(context, arguments, workspace.in_transaction, {})
            declare = Text([(f"DECLARE {name} {kind} FOR ", None, False), (text.sql, 0, True)])
            with (
                self.origin.map_error_positions(),
                text.map_error_positions(),
                declare.map_error_positions(),
            ):
                await _open(await workspace.in_transaction(), declare.sql, inputs, ())
            workspace.cursors[name] = context.transaction.mark, command.hold
        finally:
            await _abandon(workspace)
        return Cursor(context, name, self.columns, inputs.tables)

    async def _feed(
        self,
        context: Context,
        arguments: Sequence[Argument],
        staging: Callable[[], Awaitable[Backend]],
        supply: Supply,
        reader: Reader | None = None,
    ) -> tuple[Inputs, Text]:
        plan, mirrors = self.plan, Mirrors(context)
        if self.bound.needs_mirrors:
            await mirrors.refresh()
        await mirrors.include([])
        if not await self.is_current(context):
            raise SchemaChanged(
                ", ".join(each.name for each in (*self.bound.views, *plan.collections))
            )
        own = [
            (oid, pinned_argument(context, oid, argument) if number in self._evaluated else _NULL)
            for number, (oid, argument) in enumerate(
                zip(self.parameter_oids, arguments, strict=True), 1
            )
        ]
        first = self.statement.blocks[0].items[0].table if reader else None
        readers = {first.span.start: reader} if first and reader else {}
        inputs = Inputs(context, staging, own, self.recheckers, arguments, readers)
        with self.origin.map_error_positions():
            embedded = await self.embed_calls.edits(context, arguments)
        for_milvus = await self._for_milvus(context, arguments)
        with self.origin.map_error_positions():
            await inputs.feed(plan.inputs, for_milvus, supply)
        edits = [*inputs.edits, *embedded, *((span, "true") for span in plan.pushed), *plan.edits]
        if self.statement.kind not in _DEFINITIONS:
            edits += await session_edits(context, self.statement, self.clock_literals)
        return inputs, edited(plan.statement, edits)

    async def _for_milvus(self, context: Context, arguments: Sequence[Argument]) -> Arguments:
        """The arguments that the inputs need. Others may be of types that only PostgreSQL reads."""
        needed, given = self.plan.milvus_parameters, dict(enumerate(arguments, 1))
        failures = {}
        for number, subquery in self.values.items():
            if number in needed:
                try:
                    given[number] = await subquery._value(context, arguments), True
                except SqlError as error:
                    if not error.sqlstate.startswith(VALUE_ERRORS):
                        raise
                    given[number], failures[number] = _NULL, error
        return Arguments(
            [given.get(number, _NULL) for number in range(1, max(given, default=0) + 1)],
            needed,
            context.settings.style,
            context.transaction.now,
            context.settings.index_defaults,
            failures=failures,
        )

    async def _value(self, context: Context, arguments: Sequence[Argument]) -> bytes | None:
        result = await self.run(context, arguments, (True,))
        try:
            [[value]] = read_rows(b"".join(await result.fetch(0, (True,))))
        finally:
            await result.close()
        return value

    def _check_not_read_only(self, context: Context) -> None:
        if self._defines() and context.settings["transaction_read_only"] == "on":
            raise SqlError(
                State.READ_ONLY_SQL_TRANSACTION,
                "cannot define temporary tables in a read-only transaction",
            )

    def _defines(self) -> bool:
        selects_into = self.statement.kind == "SelectStmt" and self.columns is None
        return selects_into or self.statement.kind not in _ROW_CHANGES

    async def _note_changes(self, workspace: Workspace) -> None:
        if self._defines():
            await workspace.list_temporaries()


def unsearchable(context: Context, bound: Bound) -> frozenset[str]:
    """The searched tables of which the transaction has rows that Milvus lacks."""
    buffer = context.write_buffer
    tables = (each.collection for item, each in bound.stored.items() if is_search(item.block))
    return (
        frozenset(each.name for each in tables if not buffer.can_search(each))
        if buffer.pending
        else frozenset()
    )


def is_alike(one: Prepared, other: Prepared) -> bool:
    """Whether a client that was told of one statement's columns can read the other's."""
    types = [[column.type_oid for column in each.columns or ()] for each in (one, other)]
    return types[0] == types[1]


async def _open(backend: Backend, sql: str, inputs: Inputs, formats: Formats) -> Batch:
    sent = [argument for _, argument in inputs.parameters]
    return await backend.open(
        sql,
        [oid for oid, _ in inputs.parameters],
        [data for data, _ in sent],
        binary_arguments=[binary for _, binary in sent],
        binary_results=formats,
    )


async def _abandon(workspace: Workspace) -> None:
    """If a reply is arriving it is another portal's, and this statement has not begun."""
    if not workspace.arriving:
        await workspace.finish()


_VECTORS = (VECTOR.oid, HALFVEC.oid, SPARSEVEC.oid)
_FORMAT = 5  # its place in a CopyInResponse


class CopyIntoTemporary(Prepared):
    """COPY FROM STDIN into a temporary table. The companion reads the client's data itself."""

    def __init__(self, statement: Statement, table: str) -> None:
        self._table = table
        self._text = Text([(statement.text, statement.position, True)])

    async def run(
        self, context: Context, arguments: Sequence[Argument], formats: Formats
    ) -> Result:
        workspace, client = context.workspace, context.client
        vectors: list[str] = []
        try:
            backend = await workspace.in_transaction(changing=True)
            _, columns = await backend.describe(f"TABLE pg_temp.{identifier(self._table)}")
            with self._text.map_error_positions():
                client.send(response := await backend.begin_copy(self._text.sql))
                if response[_FORMAT]:
                    vectors = [each.name for each in columns or () if each.type_oid in _VECTORS]
                await client.flush()
                return Result(await backend.end_copy(client.copy_in()))
        except SqlError as error:
            if any((error.where or "").endswith(f", column {name}") for name in vectors):
                message = "a temporary table takes no vectors in binary COPY"
                raise SqlError(
                    State.FEATURE_NOT_SUPPORTED, message, hint="Use the text format."
                ) from None
            raise
        finally:
            await workspace.finish()
