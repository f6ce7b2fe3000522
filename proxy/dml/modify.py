"""UPDATE and DELETE. Milvus changes rows only whole and by key, so both read them first."""

from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing

from proxy.conditions import Condition, plan_condition
from proxy.dml.computing import Assignments, Found, KeyedQuery, Piece, Planner, Returning, by_key
from proxy.dml.targets import Destination
from proxy.dml.writing import Run, Writing, plan_against, writing_to
from proxy.expressions.bindings import Argument, ParameterTypes
from proxy.milvus.requests import Scan, Source
from proxy.milvus.writes.rows import Records
from proxy.relational import CompanionRechecker
from proxy.search.embedding import with_lookups
from proxy.search.reading import Reading, read
from proxy.session.context import Context
from proxy.session.locks import ROW_LOCKS
from proxy.session.prepared import Formats, Prepared, Result
from proxy.session.write_log import serialization_error
from proxy.threads import run_in_thread_if_large
from sqlparse_ext.dml import Modify
from sqlparse_ext.statements import Statement


async def prepare_modify(
    context: Context, statement: Statement, modify: Modify, oids: tuple[int, ...]
) -> Prepared:
    async def plan(destination: Destination) -> Prepared:
        planner = Planner(context, statement, modify, destination, ParameterTypes(oids))
        rows: Condition | KeyedQuery | None = None
        if not modify.others:
            rows = await run_in_thread_if_large(len(statement.text), _condition, planner, modify)
        assignments = Assignments(
            planner, modify.assignments, "nothing" if modify.others else "row"
        )
        if not isinstance(rows, Condition) or rows.obstacle or assignments.computed.foreign:
            rest: list[Piece] = [
                modify.table.span,
                *((",", modify.others) if modify.others else ()),
                *(("WHERE", modify.where.span) if modify.where else ()),
            ]
            rows = await planner.keyed_query(assignments.computed.foreign, *rest)
        assignments.settle(rows if isinstance(rows, KeyedQuery) else None)
        return _Modify(planner, rows, assignments, await Returning(planner).plan())

    return await plan_against(context, modify.table, plan)


def _condition(planner: Planner, modify: Modify) -> Condition:
    where, text = (modify.where.expression, modify.where.span) if modify.where else (None, None)
    return plan_condition(where, planner.destination.scope, planner.parameters, text)


class _Modify(Prepared):
    def __init__(
        self,
        planner: Planner,
        rows: Condition | KeyedQuery,
        assignments: Assignments,
        returning: Returning,
    ) -> None:
        self.parameter_oids, self.columns = planner.parameters.described(), returning.columns
        self._destination, self._types = planner.destination, planner.parameter_types()
        self._rows, self._assignments, self._returning = rows, assignments, returning
        destination = planner.destination
        self._rechecker = CompanionRechecker(
            planner.statement, planner.command.table, destination.collection, self.parameter_oids
        )
        if assignments.fields:
            self._fields = destination.to_read(assignments.fields, assignments.computed.reads)
        else:
            self._fields = destination.to_read(destination.fields, returning.reads)

    async def run(
        self, context: Context, arguments: Sequence[Argument], formats: Formats
    ) -> Result:
        run, assignments = await Run.start(context, arguments, self._types), self._assignments
        verb = "UPDATE" if assignments.fields else "DELETE"
        async with (
            writing_to(context, self._destination, verb) as writing,
            aclosing(self._locked_matches(run, writing)) as batches,
        ):
            async for rows, found in batches:
                if assignments.fields:
                    old, given = rows, await assignments.evaluate(run, rows, rows, found)
                    rows = await writing.changed_rows(given, old)
                    await writing.update(old, rows)
                else:
                    await writing.delete(rows)
                self._returning.keep(run, rows)
            return await self._returning.result(run, formats, f"{verb} {writing.count}")

    async def _locked_matches(
        self, run: Run, writing: Writing
    ) -> AsyncGenerator[tuple[Records, Found], None]:
        """Only a read tells which rows to lock. It starts over if another has committed since."""
        while True:
            commits, first, keys = await writing.commits(), [], list[object]()
            async with aclosing(self._matches(run, writing)) as batches:
                while len(keys) <= ROW_LOCKS and (batch := await anext(batches, None)):
                    first.append(batch)
                    keys += batch[0][writing.key.name]
                if await writing.lock(keys, commits):
                    for batch in first:
                        yield batch
                    async for batch in batches:
                        yield batch
                    break
        # COMMIT compares rows with what was fetched, which is later than the companion's reading.
        context, table = run.context, self._destination.collection
        is_unguarded = (
            isinstance(self._rows, KeyedQuery) and table.real_name in context.locks.unguarded
        )
        if is_unguarded and commits != context.commits(table.real_name):
            raise serialization_error(table, "rows")

    async def _matches(
        self, run: Run, writing: Writing
    ) -> AsyncGenerator[tuple[Records, Found], None]:
        destination, fields = self._destination, self._fields
        if isinstance(self._rows, Condition):
            source = Source(destination.collection, destination.partitions, fields)
            scan = Scan(
                source, await with_lookups(run.context, run.bindings, self._rows.bind), None, 0
            )
            reading = Reading(scan, rechecker=self._rechecker, arguments=run.sent)
            names = [each.name for each in fields]
            async with aclosing(read(run.context, reading)) as batches:
                async for batch in batches:
                    yield Records.from_batch(names, batch), {}
            return
        early: set[object] = set()  # those that are read before any is written
        async with aclosing(self._rows.batches(run)) as answers:
            async for answer in answers:
                found = by_key(answer)  # a join may give a row many times; it changes once
                done = writing.already_written(list(found)) | early
                if rows := await writing.fetch([key for key in found if key not in done], fields):
                    if len(early) <= ROW_LOCKS:
                        early.update(rows[writing.key.name])
                    yield rows, found
