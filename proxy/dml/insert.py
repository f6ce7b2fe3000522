"""INSERT, with its ON CONFLICT."""

from collections.abc import Sequence
from contextlib import aclosing
from typing import Any

from proxy.dml.computing import EXCLUDED, ROWS, Assignments, KeyedQuery, Piece, Planner, Returning
from proxy.dml.formulas import Parameters, unknowable
from proxy.dml.sources import Listed, Selected, plan_source
from proxy.dml.statement import Run, plan_against, writing_to
from proxy.dml.targets import Destination
from proxy.dml.writing import Writing
from proxy.errors import SqlError, State
from proxy.expressions.bindings import Argument
from proxy.milvus.writes.rows import Records, joined
from proxy.session.context import Context
from proxy.session.prepared import Formats, Prepared, Result
from sqlparse_ext.dml import Insert, OnConflict
from sqlparse_ext.statements import Statement

_IDENTITIES = ("always", "by default")


async def prepare_insert(
    context: Context, statement: Statement, insert: Insert, oids: tuple[int, ...]
) -> Prepared:
    async def plan(destination: Destination) -> Prepared:
        planner = Planner(context, statement, insert, destination, Parameters(oids))
        destination.home()
        source = await plan_source(planner, insert)
        conflict = await _plan_conflict(planner, insert.conflict) if insert.conflict else None
        returning, key = await Returning(planner).plan(), destination.collection.key
        if destination.has_milvus_keys and key.name in returning.reads:
            raise unknowable(key, insert.returning[0].span.start)
        return _Insert(planner, insert, source, conflict, returning)

    return await plan_against(context, insert.table, plan)


class _Insert(Prepared):
    def __init__(
        self,
        planner: Planner,
        insert: Insert,
        source: Listed | Selected,
        conflict: "_DoNothing | _DoUpdate | None",
        returning: Returning,
    ) -> None:
        self.parameter_oids, self.columns = planner.parameters.settled, returning.columns
        self._destination, self._types = planner.destination, planner.parameters.types
        self._source, self._conflict, self._returning = source, conflict, returning
        self._ignored = {
            field
            for field in source.fields
            if field.is_generated or (insert.overriding == "user" and field.sequence in _IDENTITIES)
        }

    async def run(
        self, context: Context, arguments: Sequence[Argument], formats: Formats
    ) -> Result:
        run, conflict = Run(context, arguments, self._types), self._conflict
        async with (
            writing_to(context, self._destination, "INSERT") as writing,
            aclosing(self._source.rows(run)) as batches,
        ):
            async for given, size in batches:
                wanted = {
                    field: each for field, each in given.items() if field not in self._ignored
                }
                rows = await writing.new_rows(wanted, size)
                if conflict:
                    rows = await conflict.write(run, writing, rows)
                else:
                    rows = await writing.generate(rows)
                    await writing.insert(rows)
                self._returning.keep(run, rows)
            return await self._returning.result(run, f"INSERT 0 {writing.count}")


class _DoNothing:
    async def write(self, run: Run, writing: Writing, rows: Records) -> Records:
        """The rows that were written."""
        name, is_current, fresh = writing.key.name, False, []
        while not is_current:
            commits = await writing.commits()
            taken = set((await writing.fetch(rows[name], [writing.key]))[name])
            is_current = await writing.lock([k for k in rows[name] if k not in taken], commits)
        for place, key in enumerate(rows[name]):
            if key not in taken:
                taken.add(key)
                fresh.append(place)
        rows = await writing.generate(rows.take(fresh))
        await writing.insert(rows, conditional=True)
        return rows


class _DoUpdate:
    def __init__(
        self, planner: Planner, assignments: Assignments, query: KeyedQuery | None
    ) -> None:
        self._assignments, self._query = assignments, query
        self._fields = planner.destination.fields
        self._may_read_embeddings = bool(query) or assignments.computed.reads_embeddings
        if query is None:
            self._fields = planner.destination.to_read(
                assignments.fields, assignments.computed.reads
            )

    async def write(self, run: Run, writing: Writing, rows: Records) -> Records:
        name = writing.key.name
        places = {key: place for place, key in enumerate(rows[name])}
        if len(places) < rows.size or writing.already_written(list(places)):
            raise SqlError(
                State.CARDINALITY_VIOLATION,
                "ON CONFLICT DO UPDATE command cannot affect row a second time",
                hint="Ensure that no rows proposed for insertion have the same key.",
            )
        if self._may_read_embeddings:
            rows = await writing.generate(rows)
        await writing.lock(list(places))
        old = await writing.fetch(list(places), self._fields)
        taken = set(old[name])
        fresh = rows.take([place for key, place in places.items() if key not in taken])
        fresh = await writing.generate(fresh, fresh)
        await writing.insert(fresh, conditional=True)
        found: dict[Any, Any] = {}
        if self._query and old:
            found = await self._query.gather(run, **{ROWS: [old], EXCLUDED: [rows]})
            old = old.take([place for place, key in enumerate(old[name]) if key in found])
        if not old:
            return fresh
        excluded = rows.take([places[key] for key in old[name]])
        given = await self._assignments.evaluate(run, old, excluded, found)
        new = await writing.changed_rows(given, old)
        await writing.update(old, new)
        order = [places[key] for key in (*fresh[name], *old[name])]
        written = joined([fresh, new], fresh.columns)
        return written.take(sorted(range(written.size), key=order.__getitem__))


async def _plan_conflict(planner: Planner, conflict: OnConflict) -> _DoNothing | _DoUpdate:
    table = planner.destination.collection
    if conflict.constraint not in (None, table.key_constraint):
        message = f'constraint "{conflict.constraint}" for table "{table.name}" does not exist'
        raise SqlError(State.UNDEFINED_OBJECT, message, position=conflict.position)
    if planner.destination.columns(conflict.columns) not in ([], [table.key]):
        raise SqlError(
            State.INVALID_COLUMN_REFERENCE,
            "there is no unique or exclusion constraint matching the ON CONFLICT specification",
            position=conflict.position,
            hint=f'Only the primary key, "{table.key.name}", is unique.',
        )
    if not conflict.assignments:
        return _DoNothing()
    assignments, query = Assignments(planner, conflict.assignments, "excluded"), None
    if assignments.computed.foreign or conflict.where:
        alias, key = planner.alias, planner.key
        rest: list[Piece] = [
            f"{ROWS} AS {alias} JOIN {EXCLUDED} AS excluded ON {alias}.{key} = excluded.{key}",
            *(("WHERE", conflict.where.span) if conflict.where else ()),
        ]
        foreign = assignments.computed.foreign
        query = await planner.keyed_query(foreign, *rest, relations=[ROWS, EXCLUDED])
    assignments.settle(query)
    return _DoUpdate(planner, assignments, query)
