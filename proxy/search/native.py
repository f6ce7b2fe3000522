"""The native route: a SELECT that is one request to Milvus, or none."""

from collections.abc import AsyncGenerator, Callable, Mapping, Sequence
from contextlib import aclosing
from dataclasses import replace

from proxy.catalog.schema import Collection, Field
from proxy.catalog.scope import Scope
from proxy.errors import NotNative, SchemaChanged, SqlError, State
from proxy.expressions.bindings import Argument, Arguments, ParameterTypes, Value
from proxy.pgtypes import PgType
from proxy.search.embedding import bind_selects, with_lookups
from proxy.search.outputs import Output, plan_outputs
from proxy.search.reading import Reading, read
from proxy.search.recheck import Rechecker
from proxy.search.select import BoundSelect, SelectPlan, plan_select
from proxy.session.context import Context
from proxy.session.mirrors import Mirrors
from proxy.session.prepared import Columns, Formats, Prepared, Result, Rows, Values
from proxy.session.tables import has_changed, require_partitioned
from proxy.threads import run_in_thread_if_large
from proxy.wire.backend import ResultColumn
from sqlparse_ext.statements import Select, Table


class _Planned(Prepared):
    def __init__(
        self, outputs: Sequence[Output], parameter_types: Mapping[int, PgType], table_oid: int = 0
    ) -> None:
        self.parameter_oids = tuple(each.oid for each in parameter_types.values())
        self.columns: Columns = tuple(_describe(each, table_oid) for each in outputs)
        self._parameter_types = parameter_types
        self._types = [each.type for each in outputs]

    def _arguments(self, context: Context, sent: Sequence[Argument]) -> Arguments:
        settings, now = context.settings, context.transaction.now
        return Arguments(sent, self._parameter_types, settings.style, now, settings.index_defaults)


class Constants(_Planned):
    """A SELECT of one row, from no table."""

    def __init__(self, select: Select, oids: Sequence[int]) -> None:
        position, parameters = select.position, ParameterTypes(oids)
        if select.hybrid or select.options:
            raise SqlError(State.SYNTAX_ERROR, "a search needs a FROM", position=position)
        if select.where or select.order or select.limit or select.offset:
            raise NotNative("a SELECT without FROM takes no other clause", position=position)
        outputs = plan_outputs(select, Scope(None, None), parameters)
        super().__init__(outputs, parameters.resolved())
        self._values = [each.source for each in outputs if isinstance(each.source, Value)]

    def _row(self, arguments: Arguments) -> Values:
        bindings = arguments.bindings()
        return [[each.evaluate(bindings)] for each in self._values]

    async def is_current(self, context: Context) -> bool:
        return True

    async def run(
        self, context: Context, arguments: Sequence[Argument], formats: Formats
    ) -> Result:
        row = await with_lookups(context, self._arguments(context, arguments), self._row)
        return Rows(context, self.columns, self._types, row)


class NativeRead(_Planned):
    def __init__(
        self, plan: SelectPlan, table: Table, table_oid: int, length: int, rechecker: Rechecker
    ) -> None:
        super().__init__(plan.outputs, plan.parameter_types, table_oid)
        self.plan, self.table_oid = plan, table_oid
        self._table, self._length = table, length
        self._rechecker = None if all(each.is_exact for each in plan.conditions) else rechecker

    async def is_current(self, context: Context) -> bool:
        oid = Mirrors(context).table_oid(self.plan.source.collection)
        return oid == self.table_oid and await self._has_same_table(context)

    async def _has_same_table(self, context: Context) -> bool:
        planned, temporaries = self.plan.source.collection, context.temporaries
        if temporaries.names and temporaries.hides(self._table):
            return False
        return await context.collection(planned.name) is planned

    async def run(
        self, context: Context, arguments: Sequence[Argument], formats: Formats
    ) -> Result:
        planned = self.plan.source.collection
        if not await self._has_same_table(context):
            raise SchemaChanged(planned.name)
        given = self._arguments(context, arguments)
        try:
            [bound] = await bind_selects(context, [self.plan], given, self._length)
        except SqlError:
            if await has_changed(context, planned):
                raise SchemaChanged(planned.name) from None
            raise
        batches = self._rows(context, bound, arguments)
        # Wait for the first rows here, while a change of schema can still be made good.
        return Rows(context, self.columns, self._types, await anext(batches, None), batches)

    async def _rows(
        self, context: Context, bound: BoundSelect, arguments: Sequence[Argument]
    ) -> AsyncGenerator[Values, None]:
        if request := bound.request:
            reading = Reading(request, bound.cut, None, self._rechecker, arguments)
            async with aclosing(read(context, reading)) as batches:
                async for batch in batches:
                    context.nuls.report(
                        request.source.collection, request.source.outputs, batch.columns
                    )
                    yield bound.project(request, batch)


async def prepare_select(
    context: Context,
    select: Select,
    oids: tuple[int, ...],
    rechecker_of: Callable[[Table, Collection, Sequence[int]], Rechecker],
) -> Prepared:
    """`rechecker_of` takes the table, and the types that planning has given the parameters."""
    if select.table is None:
        return Constants(select, oids)
    collection, partitions = await require_partitioned(context, select.table)
    length = select.span.end - select.span.start
    plan = await run_in_thread_if_large(length, plan_select, select, collection, partitions, oids)
    mirrors = Mirrors(context)
    mirrors.offer(collection)
    rechecker = rechecker_of(
        select.table, collection, [each.oid for each in plan.parameter_types.values()]
    )
    return NativeRead(plan, select.table, mirrors.table_oid(collection), length, rechecker)


def _describe(output: Output, table_oid: int) -> ResultColumn:
    column, field = ResultColumn(output.name, output.type.oid, output.type.size), output.source
    if isinstance(field, Value):
        return replace(column, modifier=field.modifier)
    if not isinstance(field, Field) or field.dynamic:
        return column
    number = field.number if table_oid else 0
    return replace(column, modifier=field.modifier, table_oid=table_oid, number=number)
