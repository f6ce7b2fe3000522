"""Prepares a relational statement: binds it, plans it, and has PostgreSQL describe it."""

from collections.abc import AsyncGenerator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import zip_longest

from proxy.catalog.schema import Collection, Field
from proxy.companion.backend import read_rows
from proxy.errors import SqlError, State
from proxy.expressions.bindings import Argument
from proxy.pgtypes import TEXT, by_oid
from proxy.relational.binding import Bound, Relations, bind, show_uncommitted, too_many_queries
from proxy.relational.expansion import parse_text
from proxy.relational.inputs import Supply
from proxy.relational.names import Names
from proxy.relational.plan import Plan
from proxy.relational.planner import plan_statement
from proxy.relational.recheck import CompanionRechecker, without_text_matches
from proxy.relational.running import CopyIntoTemporary, Relational, unsearchable
from proxy.relational.searches import check_sort_keys, is_search
from proxy.relational.session_calls import EmbedCalls, check_calls, find_clock_literals
from proxy.relational.spelling import Spelling
from proxy.relational.text import Edit, Piece, Text, covers, edited, numbering
from proxy.relational.values import values_ahead
from proxy.session.context import Context
from proxy.session.mirrors import Mirrors
from proxy.session.prepared import Columns, Prepared, Values
from proxy.session.tables import means_temporary
from proxy.threads import run_in_thread_if_large
from proxy.wire.backend import ResultColumn
from sqlparse_ext.statements import Span, Statement, Table

_SET_FUNCTIONS = """SELECT proname, pg_catalog.bool_or(prokind = 'a')::pg_catalog.text
FROM pg_catalog.pg_proc WHERE prokind <> 'f' OR proretset GROUP BY 1"""
_VOLATILE_FUNCTIONS = "SELECT proname FROM pg_catalog.pg_proc WHERE provolatile = 'v'"
_ON_TEMPORARIES = {
    *("SelectStmt", "InsertStmt", "UpdateStmt", "DeleteStmt", "MergeStmt", "CopyStmt"),
    *("CreateStmt", "CreateTableAsStmt", "CreateSeqStmt", "IndexStmt", "AlterTableStmt"),
    *("RenameStmt", "DropStmt", "TruncateStmt", "VacuumStmt"),
}


class InternalQuery:
    """A SELECT that another route has put together, and reads as values."""

    def __init__(self, query: Relational) -> None:
        self.parameter_oids = query.oids
        self.columns: Columns = query.columns or ()
        self.types = tuple(by_oid(each.type_oid) or TEXT for each in self.columns)
        self._query = query
        self._binary = tuple(by_oid(each.type_oid) is not None for each in self.columns)

    async def batches(
        self,
        context: Context,
        arguments: Sequence[Argument],
        rows: Supply | None = None,
        encoded: Mapping[int, bool] = {},
    ) -> AsyncGenerator[Values, None]:
        """The result, in batches that are never empty. `rows` are those of the relations.

        The columns at the places in `encoded` stay bytes: binary where it has True, else text.
        """
        formats = tuple(encoded.get(place, each) for place, each in enumerate(self._binary))
        readers = [bytes if n in encoded else kind.receive for n, kind in enumerate(self.types)]
        result = await self._query.run(context, arguments, formats, rows)
        try:
            while fetched := await result.fetch(0, formats):
                columns = zip(*read_rows(b"".join(fetched)), strict=True)
                yield [
                    [None if cell is None else read(cell) for cell in column]
                    for read, column in zip(readers, columns, strict=True)
                ]
        finally:
            await result.close()


async def prepare(context: Context, statement: Statement, oids: Sequence[int]) -> Relational:
    prepared = await _Preparation(context, await bind(context, statement)).prepare(oids)
    if prepared.bound.views and prepared.columns:
        origins = await _origins_in_views(context, statement, prepared)
        pairs = zip_longest(prepared.columns, origins, fillvalue=ResultColumn("", 0))
        prepared.columns = tuple(
            replace(column, table_oid=origin.table_oid, number=origin.number)
            for column, origin in pairs
        )
    return prepared


async def _origins_in_views(context: Context, written: Statement, prepared: Relational) -> Columns:
    """Its columns with its views not written out, as PostgreSQL names the view as their table.

    There are none if only the proxy can read the statement, or a view is not yet committed.
    """
    mirrors, views = Mirrors(context), prepared.bound.views
    await mirrors.include(views)
    if all(map(mirrors.mirrored_oid, views)):
        try:
            with suppress(SqlError):
                backend, text = (
                    await context.workspace.backend(),
                    edited(written, numbering(written)),
                )
                _, columns = await backend.describe(text.sql, prepared.parameter_oids)
                if columns and len(columns) == len(prepared.columns or ()):
                    return columns
        finally:
            await context.workspace.finish()
    return ()


async def prepare_text(
    context: Context, text: Text, oids: Sequence[int], relations: Relations | None = None
) -> Relational:
    bound = await bind(context, await parse_text(text), text, relations)
    return await _Preparation(context, bound).prepare(oids)


async def prepare_subquery(
    context: Context,
    statement: Statement,
    oids: Sequence[int],
    parts: Sequence[Span | str],
    relations: Relations | None = None,
) -> InternalQuery:
    # Each ? is numbered by its place in the statement, not in the new text.
    numbered, pieces = numbering(statement), list[Piece]()
    for part in parts:
        if isinstance(part, str):
            pieces.append((part, None, False))
        else:
            pieces += edited(statement, numbered, part).pieces
    return InternalQuery(await prepare_text(context, Text(pieces), oids, relations))


async def prepare_temporary(
    context: Context, statement: Statement, oids: tuple[int, ...]
) -> Prepared | None:
    """None unless the statement makes or changes temporary relations."""
    if statement.kind not in _ON_TEMPORARIES or not any(
        [await means_temporary(context, *path) for path in statement.changed]
    ):
        return None
    if statement.kind == "CreateTableAsStmt" and not statement.blocks[1:]:
        raise SqlError(
            State.FEATURE_NOT_SUPPORTED,
            "CREATE TABLE AS EXECUTE is not supported",
            hint="Write the prepared statement's query in its place.",
        )
    if statement.kind == "CopyStmt":
        return CopyIntoTemporary(statement, statement.changed[0][-1])
    return await prepare(context, statement, oids)


def rechecker_of(
    statement: Statement, table: Table, collection: Collection, oids: Sequence[int]
) -> CompanionRechecker:
    return CompanionRechecker(prepare_text, statement, table, collection, oids)


@dataclass(frozen=True)
class _Preparation:
    context: Context
    bound: Bound
    around: Sequence[Field] = ()  # the embedded columns of a statement that it is part of
    is_rewritten: bool = False  # by `without_text_matches`

    async def prepare(self, oids: Sequence[int]) -> Relational:
        statement, mirrors = self.bound.statement, Mirrors(self.context)
        with self.bound.origin.map_error_positions():
            check_calls(statement)
            check_sort_keys(statement)
            self._check_changed()
        await mirrors.include(each.collection for each in self.bound.stored.values())
        if self.bound.needs_mirrors:
            await mirrors.refresh()
        await self._learn_functions()
        try:
            return await self._prepare(list(oids))
        except RecursionError:
            raise too_many_queries() from None

    def _check_changed(self) -> None:
        for path in self.bound.statement.changed:
            if not self.context.temporaries.holds(*path):
                raise SqlError(
                    State.FEATURE_NOT_SUPPORTED,
                    f'"{path[-1]}" is not temporary, and cannot be changed in this statement',
                    hint="Give it a statement of its own.",
                )

    async def _learn_functions(self) -> None:
        account, workspace = self.context.account, self.context.workspace
        if self.bound.stored and not account.set_functions:
            try:
                backend = await workspace.backend()
                rows, volatile = (
                    await backend.rows(_SET_FUNCTIONS),
                    await backend.rows(_VOLATILE_FUNCTIONS),
                )
            finally:
                await workspace.finish()
            account.volatile_functions = frozenset(str(name) for [name] in volatile)
            account.set_functions = {str(name): aggregates == "true" for name, aggregates in rows}

    async def _prepare(self, oids: list[int]) -> Relational:
        context, bound = self.context, self.bound
        values = await self._prepare_values(oids)
        numbers = {part: number for number, part in enumerate(values, len(oids) + 1)}
        value_oids = [(each.columns or ())[0].type_oid for each in values.values()]
        with bound.origin.map_error_positions():
            plan = await self._plan(oids, value_oids, numbers)
            text = None if self.is_rewritten else without_text_matches(self._names(), plan.removed)
        if text:
            return await self._prepare_again(text.within(bound.origin), oids)
        with bound.origin.map_error_positions():
            recheckers, typed = await self._prepare_rechecks(plan, oids)
            resolved, columns = await self._describe(plan, typed)
            if resolved != tuple(oids):  # conditions are to take parameters as PostgreSQL does
                plan = await self._plan(resolved, value_oids, numbers)
        for each in recheckers.values():
            each.oids = resolved
        return Relational(
            plan=plan,
            bound=bound,
            oids=resolved,
            columns=columns,
            values={numbers[part]: query for part, query in values.items()},
            embed_calls=EmbedCalls(bound.statement, plan, resolved, self._embedded_columns()),
            clock_literals=await find_clock_literals(
                bound.statement, partial(self._describe, plan, resolved)
            ),
            temporaries=context.temporaries.version,
            search_path=context.settings["search_path"],
            table_oids=tuple(map(Mirrors(context).mirrored_oid, plan.collections)),
            recheckers=recheckers,
            unsearchable=unsearchable(context, bound),
        )

    async def _prepare_again(self, text: Text, oids: Sequence[int]) -> Relational:
        relations = {i.table.name.text: each for i, each in self.bound.supplied.items() if i.table}
        bound = await bind(self.context, await parse_text(text), text, relations)
        bound.views = self.bound.views
        return await replace(self, bound=bound, is_rewritten=True).prepare(oids)

    async def _prepare_rechecks(
        self, plan: Plan, oids: Sequence[int]
    ) -> tuple[dict[int, CompanionRechecker], Sequence[int]]:
        """A rechecker for each search, and the parameter types that their conditions settle."""
        tables = {item.table.span.start: item.table for item in self.bound.stored if item.table}
        recheckers = {}
        for start, read in ((each.span.start, each.read) for each in plan.inputs):
            if read and read.is_search:
                rechecker = rechecker_of(
                    plan.statement, tables[start], read.source.collection, oids
                )
                recheckers[start] = rechecker
                for each in read.conditions:
                    if each.obstacle and each.text:  # its mistakes have to show now
                        query = await rechecker.query(self.context, each.text)
                        oids = rechecker.oids = query.oids
        return recheckers, oids

    def _names(self) -> Names:
        bound, functions = self.bound, self.context.account.set_functions
        return Names(bound.statement, bound.binder, bound.stored, bound.temporary, functions)

    def _embedded_columns(self) -> list[Field]:
        fields = (field for each in self.bound.stored.values() for field in each.fields.values())
        return [*self.around, *(each for each in fields if each.embedding)]

    async def _prepare_values(self, oids: list[int]) -> dict[int, Relational]:
        """The parts that are evaluated ahead, by their identity. They settle types in `oids`."""
        statement, values = self.bound.statement, {}
        searches = set(filter(is_search, statement.blocks))
        volatile = self.context.account.volatile_functions
        for part in values_ahead(self._names(), searches, oids, volatile):
            alone = edited(statement, numbering(statement), part.span).within(self.bound.origin)
            text = Text([(part.opening, None, False), *alone.pieces])
            with suppress(SqlError):  # PostgreSQL will say what is wrong with it
                bound = await bind(self.context, await parse_text(text), text)
                inner = _Preparation(self.context, bound, around=self._embedded_columns())
                values[id(part.expression)] = prepared = await inner.prepare(oids)
                oids[:] = prepared.oids
        return values

    async def _plan(
        self, oids: Sequence[int], value_oids: Sequence[int], numbers: Mapping[int, int]
    ) -> Plan:
        names = self._names()
        plan = await run_in_thread_if_large(
            len(names.statement.text),
            plan_statement,
            names,
            self.bound.supplied,
            [*oids, *value_oids],
            numbers,
            unsearchable(self.context, self.bound),
        )
        spelling = Spelling(names, plan.removed, len(oids))
        if spelling.open_keys:
            try:
                found, _ = await self._describe(plan, oids, spelling.probe(), spelling.open_keys)
                spelling.settle(found[len(oids) :])
            except SqlError as error:  # the statement itself will show what is wrong with it
                if not error.sqlstate.startswith(("42", "22")):
                    raise
        return replace(plan, edits=(*plan.edits, *spelling.edits()))

    async def _describe(
        self, plan: Plan, oids: Sequence[int], more: Sequence[Edit] = (), added: int = 0
    ) -> tuple[tuple[int, ...], Columns | None]:
        """The types of its parameters, and its columns. `more` edits may add parameters."""
        mirrors, workspace = Mirrors(self.context), self.context.workspace
        inputs = [
            each.described(bool(each.read and mirrors.mirrored_oid(each.read.source.collection)))
            for each in plan.inputs
        ]
        text = edited(plan.statement, [*inputs, *plan.edits, *more])
        parameters = plan.statement.parameters
        kept = {n for span, n in parameters if not covers(plan.removed, span.start)}
        only_milvus = {n for span, n in parameters if covers(plan.removed, span.start)}
        known = {n: kind.oid for n, kind in plan.milvus_parameters.items() if n in only_milvus}
        wanted = [oid or known.get(number, 0) for number, oid in enumerate(oids, 1)]
        declared = [oid or (0 if n in kept else TEXT.oid) for n, oid in enumerate(wanted, 1)]
        try:
            await show_uncommitted(self.context, self.bound)
            with text.map_error_positions():
                backend = await workspace.backend()
                found, columns = await backend.describe(text.sql, declared + [0] * added)
        finally:
            await workspace.finish()
        resolved = (found[n - 1] if n in kept else oid for n, oid in enumerate(wanted, 1))
        return (*resolved, *found[len(oids) :][:added]), columns
