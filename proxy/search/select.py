"""The plan of a SELECT that Milvus can answer whole. Any other raises NotNative."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from proxy.catalog.schema import Collection, Field
from proxy.catalog.scope import Scope, choose_partitions
from proxy.conditions import Condition, plan_condition
from proxy.errors import SqlError, State
from proxy.expressions.bindings import Arguments, Bindings, ParameterTypes
from proxy.milvus.requests import Batch, Hybrid, Nearest, Read, Source, reading
from proxy.pgtypes import PgType
from proxy.search.distance import Distance
from proxy.search.outputs import BranchPart, Output, Special, is_count, plan_outputs
from proxy.search.reads import (
    NearestPlan,
    RowsPlan,
    ScanPlan,
    distance_key,
    plan_hybrid,
    plan_nearest,
    plan_window,
)
from sqlparse_ext.statements import Select


@dataclass(frozen=True, slots=True)
class SelectPlan:
    source: Source
    rows: RowsPlan
    outputs: tuple[Output, ...]
    parameter_types: Mapping[int, PgType]

    @property
    def is_search(self) -> bool:
        return not isinstance(self.rows, ScanPlan)

    @property
    def conditions(self) -> list[Condition]:
        return _conditions(self.rows)

    def bind(self, arguments: Arguments) -> "BoundSelect":
        bindings = arguments.bindings()
        request, cut = self.rows.bind(self.source, arguments, bindings)
        for output in self.outputs:
            if request and isinstance(distance := output.source, Distance):
                request = _measuring(request, distance, bindings)
            elif isinstance(output.source, BranchPart) and isinstance(request, Hybrid):
                request = _explaining(request, output.source)
        return BoundSelect(request, cut, self.outputs, bindings)


@dataclass(frozen=True, slots=True)
class BoundSelect:
    request: Read | None  # None if no row can come back
    cut: slice | None  # of the one batch that a grouped search or a count gives
    outputs: tuple[Output, ...]
    bindings: Bindings

    def project(self, request: Read, batch: Batch) -> list[Sequence[Any]]:
        names = [each.name for each in request.source.outputs]
        stored = dict(zip(names, batch.columns, strict=False))
        columns = [self._column(each, request, batch, stored) for each in self.outputs]
        return [each[self.cut] for each in columns] if self.cut else columns

    def _column(
        self, output: Output, request: Read, batch: Batch, stored: dict[str, Sequence[Any]]
    ) -> Sequence[Any]:
        match source := output.source:
            case Field():
                return stored[source.name]
            case Special():
                return batch.scores if source is Special.SCORE else batch.columns[0]
            case Distance(field=field, metric=metric):
                if _is_sorted_by(request, source, self.bindings):
                    return metric.distances(batch.scores)
                return source.measure(stored[field.name], self.bindings)
            case BranchPart(function=function, index=index):
                assert batch.explanation
                return [function.value(row[index]) for row in batch.explanation.rows]
            case _:
                return [source.evaluate(self.bindings)] * batch.size


def plan_select(
    select: Select,
    collection: Collection,
    partitions: Sequence[str],
    oids: Sequence[int],
) -> SelectPlan:
    """`partitions` are the collection's; they are needed only if the statement names any."""
    scope, parameters = Scope(collection, select.table), ParameterTypes(oids)
    chosen = choose_partitions(select.table, collection, partitions) if select.table else ()
    rows = plan_rows(select, collection, scope, parameters)
    for condition in _conditions(rows):
        if condition.obstacle:  # the companion has to type its parameters, and report its mistakes
            raise condition.obstacle
    outputs = plan_outputs(select, scope, parameters)
    _check_aggregate(select, rows, outputs)
    fields = {each.source.name: each.source for each in outputs if isinstance(each.source, Field)}
    source = Source(collection, chosen, tuple(fields.values()))
    return SelectPlan(source, rows, outputs, parameters.resolved())


def plan_rows(
    select: Select, collection: Collection, scope: Scope, parameters: ParameterTypes
) -> RowsPlan:
    if select.hybrid:
        return plan_hybrid(select, select.hybrid, collection, scope, parameters)
    if key := distance_key(select):
        return plan_nearest(select, key, scope, parameters)
    if select.options:
        raise SqlError(
            State.SYNTAX_ERROR,
            "WITH (...) gives the options of a search, and this is none",
            position=select.options[0].name.position,
            hint="Add ORDER BY column operator query.",
        )
    counts = any(is_count(each.expression) for each in select.targets)
    condition = plan_condition(select.where, scope, parameters, select.where_span)
    return ScanPlan(condition, plan_window(select, parameters), counts)


def _conditions(rows: RowsPlan) -> list[Condition]:
    if isinstance(rows, ScanPlan):
        return [rows.condition]
    if isinstance(rows, NearestPlan):
        return list(rows.branch.conditions)
    return [rows.branches[0][0].conditions[0], *(each.conditions[1] for each, _ in rows.branches)]


def _check_aggregate(select: Select, rows: RowsPlan, outputs: Sequence[Output]) -> None:
    sources = [each.source for each in outputs]
    per_row = any(isinstance(each, Field | Distance) for each in sources)
    if Special.COUNT in sources and (per_row or not isinstance(rows, ScanPlan)):
        raise SqlError(
            State.GROUPING_ERROR,
            "count(*) cannot stand beside columns or a search",
            position=next(t.expression.position for t in select.targets if is_count(t.expression)),
            hint="Use GROUP BY, or count the rows of a subquery.",
        )


def _is_sorted_by(request: Read, distance: Distance, bindings: Bindings) -> bool:
    """Whether the scores give this distance. Drivers bind one vector as two parameters."""
    if not isinstance(request, Nearest):
        return False
    branch = request.branch
    same = branch.field is distance.field and branch.metric is distance.metric
    return same and branch.query == distance.operand(bindings)


def _measuring(request: Read, distance: Distance, bindings: Bindings) -> Read:
    """The request, reading also the vectors that `distance` needs."""
    if _is_sorted_by(request, distance, bindings):
        return request
    return replace(request, source=reading(request.source, distance.field))


def _explaining(request: Hybrid, part: BranchPart) -> Hybrid:
    if part.function.needs_shares and not request.reranker.has_shares:
        raise SqlError(
            State.FEATURE_NOT_SUPPORTED,
            "a model's score is not made of shares of the branches",
            position=part.position,
            hint="Use branch_rank and branch_score.",
        )
    return replace(request, explained=True)
