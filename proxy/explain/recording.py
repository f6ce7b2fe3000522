"""Runs a prepared read as far as EXPLAIN needs, and notes what it asks of Milvus."""

from collections.abc import AsyncGenerator, Mapping, Sequence
from contextlib import aclosing, suppress
from dataclasses import replace
from time import perf_counter
from typing import Any

from proxy.catalog.capabilities import Capabilities
from proxy.catalog.schema import Collection
from proxy.conditions.filters import Recheck
from proxy.errors import SqlError, State
from proxy.explain.analysis import Step
from proxy.explain.report import Node, Options, outline
from proxy.expressions.bindings import Argument
from proxy.milvus.requests import Batch, Count, Hybrid, Read, reading
from proxy.pgtypes import decode
from proxy.relational.plan import Input, Plan
from proxy.relational.running import Relational
from proxy.search.native import NativeRead
from proxy.search.reading import WATCHER, Reading
from proxy.search.recheck import Outcome, conditions_in
from proxy.session.context import Context
from proxy.session.prepared import Prepared, Result
from sqlparse_ext.statements import Span

_EFFECTS = ("pg_", "set_config", "nextval", "setval")


class _StopError(Exception):
    """Stops a statement before its first read."""


class Recorder:
    """Runs a prepared read as far as EXPLAIN needs, and notes what it asks of Milvus."""

    def __init__(self, context: Context, capabilities: Capabilities, options: Options) -> None:
        self.steps: list[Step] = []
        self.plan: Plan | None = None  # on the relational route
        self.tables: Sequence[Collection] = ()
        self.rows = 0
        self._context, self._capabilities = context, capabilities
        self._analyze, self._key = options.analyze, options.key
        self._ahead = False

    async def run(self, prepared: Prepared, arguments: Sequence[Argument]) -> None:
        token = WATCHER.set(self)
        try:
            with suppress(_StopError):
                await self._drain(await prepared.run(self._context, arguments, ()))
        finally:
            WATCHER.reset(token)

    async def _drain(self, result: Result) -> None:
        try:
            while rows := await result.fetch(0, ()):
                self.rows += len(rows)
        finally:
            await result.close()

    def follow(self, prepared: Prepared) -> None:
        self.steps, self.plan, self._ahead = [], None, False
        if isinstance(prepared, Relational):
            if not self._analyze:
                _check_values(prepared)
            self.plan, self._ahead, self.tables = prepared.plan, True, prepared.plan.collections
        elif isinstance(prepared, NativeRead):
            self.tables = [prepared.plan.source.collection]
        elif not self._analyze:
            raise _StopError  # it reads nothing, and may be a call with an effect

    def expect(self, inputs: Sequence[Input], readings: Sequence[Reading]) -> None:
        if self.plan and inputs is self.plan.inputs:
            self._ahead = False
            if not self._analyze:
                self.steps += map(self._step, sorted(readings, key=_written_at))
                raise _StopError

    def _step(self, wanted: Reading) -> Step:
        node = outline(wanted.request, self._capabilities, self._context.config.milvus.window)
        _note_rechecks(node, wanted, None)
        return Step(wanted, node, self._ahead)

    async def read(self, wanted: Reading) -> AsyncGenerator[Batch, None]:
        self.steps.append(step := self._step(wanted))
        if not (self._analyze or step.ahead):
            return
        request, key, table = wanted.request, None, wanted.request.source.collection
        if isinstance(request, Hybrid):
            request = replace(request, explained=True)
        if not isinstance(request, Count) and (key := self.key_in(table)) is not None:
            request = replace(request, source=reading(request.source, table.key))
        started = perf_counter()
        rechecked = wanted._replace(request=request).rechecked(self._context)
        batches = rechecked.batches() if rechecked else self._context.read(request)
        async with aclosing(batches):
            async for batch in batches:
                step.seconds += perf_counter() - started
                _note(step, request, batch, key)
                yield batch
                started = perf_counter()
        step.seconds += perf_counter() - started
        if rechecked:
            _note_rechecks(step.node, wanted, rechecked.outcomes)
            plain = replace(rechecked.plain, source=wanted.request.source)
            step.reading = wanted._replace(request=plain)

    def key_in(self, table: Collection) -> Any:
        """The KEY as a key of this table. None if it does not fit the type."""
        if self._key is None or self._key.value is None:
            return None
        kind, style = table.key.type, self._context.settings.style
        try:
            return decode(kind, self._key.value.encode(), False, style)
        except SqlError:
            return None


def _written_at(wanted: Reading) -> int:
    return wanted.input.span.start if wanted.input else 0


def _note_rechecks(node: Node, wanted: Reading, outcomes: Mapping[Span, Outcome] | None) -> None:
    """The text of each condition that leaves rows in doubt and, once it has run, how many."""
    for own, filters in zip(node.get("Plans", [node]), conditions_in(wanted.request), strict=True):
        texts = [each.text for each in filters if isinstance(each, Recheck)]
        if wanted.rechecker and "Rows in Doubt" in own:
            own["Recheck"] = "\n".join(map(wanted.rechecker.source, texts))
            if outcomes:
                own["Rows Rechecked"] = sum(outcomes[each].rows for each in texts)
                by_companion = any(outcomes[each].by_companion for each in texts)
                own["Rechecked By"] = "PostgreSQL" if by_companion else "the proxy"


def _note(step: Step, request: Read, batch: Batch, key: Any) -> None:
    if key is not None:
        source = request.source
        keys = list(batch.columns[source.outputs.index(source.collection.key)])
        if key in keys:
            step.place = step.rows + keys.index(key)
    if batch.explanation:
        step.candidates = batch.explanation.candidates
        step.parts += batch.explanation.rows
    step.rows += batch.size


def _check_values(prepared: Relational) -> None:
    """Subqueries that a request is made of are evaluated even without ANALYZE, if harmless."""
    for query in filter(None, map(prepared.values.get, prepared.plan.milvus_parameters)):
        acts = any(each.name.startswith(_EFFECTS) for each in query.statement.calls)
        if acts or any(each.read and each.read.is_search for each in query.plan.inputs):
            raise SqlError(
                State.FEATURE_NOT_SUPPORTED,
                "the plan depends on a subquery that searches, or may have an effect",
                hint="EXPLAIN ANALYZE runs it.",
            )
        _check_values(query)
