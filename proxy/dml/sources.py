"""Where the rows of an INSERT come from: VALUES, or a query."""

import asyncio
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from dataclasses import dataclass
from functools import partial
from typing import Any

from proxy.catalog.schema import Field
from proxy.dml.column_checks import Conversion, assignment, input_type
from proxy.dml.computing import KeyedQuery, Planner, convert, one_value
from proxy.dml.statement import Run
from proxy.dml.targets import DEFAULT, Given
from proxy.errors import SqlError, State
from proxy.expressions import plan_value
from proxy.expressions.bindings import Bindings, Value, constant
from proxy.search.embedding import with_embeddings
from proxy.session.commit import CALL_ROWS
from sqlparse_ext.dml import Insert, Item, Selection

_Batches = AsyncGenerator[tuple[Given, int], None]  # rows, and how many they are
_ITEMS_PER_QUERY = 1600  # a select list holds 1664
_ITEMS_PER_TURN = 500


@dataclass(slots=True)
class _Cell:
    value: Value | int  # or its place among the items that the companion evaluates
    conversion: Conversion | None = None


@dataclass(frozen=True, slots=True)
class Listed:
    fields: Sequence[Field]
    cells: Sequence[Sequence[_Cell]]
    queries: Sequence[KeyedQuery]

    async def rows(self, run: Run) -> _Batches:
        foreign: list[Any] = []
        for query in self.queries:
            (row,) = (await query.gather(run)).values()
            foreign += row[1:]

        def evaluate(cell: _Cell, bindings: Bindings) -> Any:
            given = cell.value
            value = foreign[given] if isinstance(given, int) else given.evaluate(bindings)
            if cell.conversion is None or value is None:
                return value
            return cell.conversion(value, bindings.style)

        def batch(start: int, bindings: Bindings) -> list[list[Any]]:
            cells = self.cells[start : start + CALL_ROWS]
            return [[evaluate(cell, bindings) for cell in row] for row in cells]

        for start in range(0, len(self.cells), CALL_ROWS):
            rows = await with_embeddings(run.context, run.bindings, partial(batch, start))
            columns = map(list, zip(*rows, strict=True))
            yield dict(zip(self.fields, columns, strict=True)), len(rows)


@dataclass(frozen=True, slots=True)
class Selected:
    fields: Sequence[Field]
    query: KeyedQuery
    untyped: dict[int, Value]
    conversions: Sequence[Conversion | None]

    async def rows(self, run: Run) -> _Batches:
        async with aclosing(self.query.batches(run)) as batches:
            async for batch in batches:
                size, columns = len(batch[0]), list(batch)
                for place, value in self.untyped.items():
                    columns[place] = [value.evaluate(run.bindings)] * size
                parts = zip(self.fields, self.conversions, columns, strict=True)
                yield {field: convert(run, field, how, each) for field, how, each in parts}, size


async def plan_source(planner: Planner, insert: Insert) -> Listed | Selected:
    destination = planner.destination
    fields = destination.columns(insert.columns) or destination.collection.fields
    if isinstance(insert.source, Selection):
        return await _plan_selection(planner, insert, insert.source, fields)
    return await _plan_values(planner, insert, insert.source, fields)


def _matched(insert: Insert, fields: Sequence[Field], count: int, position: int) -> Sequence[Field]:
    if count > len(fields):
        message = "INSERT has more expressions than target columns"
        raise SqlError(State.SYNTAX_ERROR, message, position=position)
    if count < len(insert.columns):
        message = "INSERT has more target columns than expressions"
        raise SqlError(State.SYNTAX_ERROR, message, position=insert.columns[count].position)
    return fields[:count]


async def _plan_values(
    planner: Planner, insert: Insert, rows: Sequence[Sequence[Item]], fields: Sequence[Field]
) -> Listed:
    width = len(rows[0])
    fields = _matched(insert, fields, width, rows[0][-1].span.start if width else 0)
    foreign: list[tuple[_Cell, Field, Item]] = []

    def plan(field: Field, item: Item) -> _Cell:
        position = item.span.start
        if item.expression is None:
            return _Cell(constant(DEFAULT, field.type, position))
        planner.destination.check_writable(field, position, overriding=bool(insert.overriding))
        if formula := planner.formula(item.expression, input_type(field), "nothing"):
            return _Cell(formula.value, assignment(formula.value.type, field, position))
        foreign.append((_Cell(len(foreign)), field, item))
        return foreign[-1][0]

    cells = []
    for number, row in enumerate(rows, 1):
        if len(row) != width:
            message = "VALUES lists must all be the same length"
            raise SqlError(State.SYNTAX_ERROR, message, position=row[0].span.start)
        cells.append(list(map(plan, fields, row)))
        if number % (_ITEMS_PER_TURN // (width + 1) + 1) == 0:
            await asyncio.sleep(0)
    queries = []
    for start in range(0, len(foreign), _ITEMS_PER_QUERY):
        part = foreign[start : start + _ITEMS_PER_QUERY]
        listed = [piece for *_, item in part for piece in one_value(item.span)]
        queries.append(await planner.query("SELECT 1", *listed))
        for (cell, field, item), kind in zip(part, queries[-1].types[1:], strict=True):
            cell.conversion = assignment(kind, field, item.span.start)
    return Listed(fields, cells, queries)


async def _plan_selection(
    planner: Planner, insert: Insert, selection: Selection, fields: Sequence[Field]
) -> Selected:
    position = selection.span.start
    untyped = {
        place: plan_value(expression, planner.parameters, input_type(fields[place]))
        for place, expression in selection.untyped
        if place < len(fields)
    }
    if insert.prelude:  # the query may have a WITH of its own
        query = await planner.query("SELECT * FROM (", selection.span, ") AS source")
    else:
        query = await planner.query(selection.span)
    fields = _matched(insert, fields, len(query.types), position)
    if not fields:
        message = "the query of an INSERT must have columns"
        raise SqlError(State.FEATURE_NOT_SUPPORTED, message, position=position)
    conversions = []
    for place, (field, kind) in enumerate(zip(fields, query.types, strict=True)):
        planner.destination.check_writable(field, position, overriding=bool(insert.overriding))
        source = untyped[place].type if place in untyped else kind
        conversions.append(assignment(source, field, position))
    return Selected(fields, query, untyped, conversions)
