"""The EXPLAIN statement: prepares its query, and puts the report together."""

from collections.abc import Awaitable, Callable, Sequence
from time import perf_counter

from proxy.errors import SqlError, State
from proxy.explain.analysis import Inquiry, Step, analyse_branches
from proxy.explain.recording import Recorder
from proxy.explain.report import Node, Options, as_json, as_text, read_options
from proxy.expressions.bindings import Argument
from proxy.milvus.requests import Hybrid, Nearest
from proxy.pgtypes import JSON, TEXT
from proxy.relational.plan import Input, Plan
from proxy.relational.searches import with_parts
from proxy.relational.text import edited
from proxy.session.context import Context
from proxy.session.prepared import Columns, Formats, Prepared, Result, Rows
from proxy.wire.backend import ResultColumn
from sqlparse_ext.statements import Explain, Statement

_UNREAD = "not looked for: LIMIT 0 or a condition leaves no row to ask Milvus for"


async def prepare_explain(
    prepare: Callable[[Statement], Awaitable[Prepared]], command: Explain
) -> Prepared:
    options = read_options(command.options)
    return _Explaining(await prepare(command.query), options)


class _Explaining(Prepared):
    def __init__(self, query: Prepared, options: Options) -> None:
        self._query, self._options = query, options
        self._type = JSON if options.json else TEXT
        self.parameter_oids = query.parameter_oids
        self.columns: Columns = (ResultColumn("QUERY PLAN", self._type.oid),)

    async def run(
        self, context: Context, arguments: Sequence[Argument], formats: Formats
    ) -> Result:
        options, started = self._options, perf_counter()
        recorder = Recorder(context, await context.engine.capabilities(), options)
        await recorder.run(self._query, arguments)
        seconds = perf_counter() - started
        report = {
            "Plan": self._root(recorder),
            "Keys": await self._verdicts(context, recorder),
            "Execution Time": _milliseconds(seconds)
            if options.analyze and options.summary
            else None,
        }
        lines = [as_json(report)] if options.json else as_text(report)
        return Rows(context, self.columns, [self._type], [lines], tag="EXPLAIN")

    def _root(self, recorder: Recorder) -> Node:
        nodes = [self._node(each, recorder.plan) for each in recorder.steps]
        rows = recorder.rows if self._options.analyze else None
        if recorder.plan:
            sql = _companion_sql(recorder.plan, recorder.steps)
            return {"Node Type": "PostgreSQL", "Actual Rows": rows, "SQL": sql, "Plans": nodes}
        if nodes:
            return nodes[0]
        return {"Node Type": "Result", "Actual Rows": rows, "Note": "Milvus is not asked"}

    def _node(self, step: Step, plan: Plan | None) -> Node:
        node, cut = step.node, step.reading.cut
        if cut and (cut.start or cut.stop is not None):
            limit = {} if cut.stop is None else {"limit": cut.stop - cut.start}
            node["Then Cut in the Proxy"] = limit | {"offset": cut.start}
        if step.ahead:
            node["Note"] = "read ahead, since another request is made of its subquery's value"
        elif plan and step.reading.input:
            node["Input"] = _input_name(plan, step.reading.input)
            if not self._options.analyze:  # which shows the filter that came of it
                node["May Be Narrowed To"] = _links(plan, step.reading.input)
        if self._options.analyze:
            node["Actual Total Time"] = (
                _milliseconds(step.seconds) if self._options.timing else None
            )
            node["Actual Rows"] = len(step.kept)
            for branch, found in zip(node.get("Plans", ()), analyse_branches(step), strict=False):
                branch |= found
        return node

    async def _verdicts(self, context: Context, recorder: Recorder) -> list[Node]:
        """For each search or, if there is none, for each read."""
        if (option := self._options.key) is None:
            return []
        steps = [each for each in recorder.steps if not each.ahead]
        searches = [each for each in steps if isinstance(each.reading.request, Hybrid | Nearest)]
        verdicts = [
            {"Key": option.value, **await Inquiry(context, step, key).verdict()}
            for step in searches or steps
            if (key := recorder.key_in(step.reading.request.source.collection)) is not None
        ] or [
            {"Key": option.value, "Relation Name": table.name, "Verdict": _UNREAD, "Branches": []}
            for table in recorder.tables
            if recorder.key_in(table) is not None
        ]
        if not verdicts:
            raise SqlError(
                State.INVALID_PARAMETER_VALUE,
                f'the statement reads no table that could have the key "{option.value}"',
                position=option.position,
            )
        return verdicts


def _companion_sql(plan: Plan, steps: Sequence[Step]) -> str:
    read = [each.reading.input for each in steps if each.reading.input and not each.ahead]
    bound = {each.span: each for each in (*plan.inputs, *read)}
    inputs = [(span, f"{_input_name(plan, each)} AS {each.alias}") for span, each in bound.items()]
    calls = {span for each in plan.inputs for span, _ in with_parts(each)[1]}
    kept = [edit for edit in plan.edits if edit[0] not in calls]
    text = edited(plan.statement, [*inputs, *((span, "true") for span in plan.pushed), *kept])
    return " ".join(filter(None, (piece.strip() for piece, _, _ in text.pieces)))


def _links(plan: Plan, wanted: Input) -> list[str]:
    named = {each.span.start: _input_name(plan, each) for each in plan.inputs}
    return [
        f"{link.field.name} in {named[link.provider]}.{link.provided}"
        for link in wanted.links
        if link.provider in named
    ]


def _input_name(plan: Plan, wanted: Input) -> str:
    return f"input_{sum(each.span.start <= wanted.span.start for each in plan.inputs)}"


def _milliseconds(seconds: float) -> float:
    return round(seconds * 1000, 3)
