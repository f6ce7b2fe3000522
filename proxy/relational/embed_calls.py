"""The companion has no models, so the proxy computes each embed() that needs no row."""

from collections.abc import Sequence
from contextlib import suppress

from proxy.catalog.schema import Field
from proxy.companion.quoting import literal
from proxy.errors import SqlError
from proxy.expressions import plan_value
from proxy.expressions.bindings import Argument, Arguments, ParameterTypes, Value
from proxy.pgtypes import VECTOR, Style
from proxy.relational.plan import Plan
from proxy.relational.text import Edit, covers
from proxy.search.embedding import with_lookups
from proxy.session.context import Context
from sqlparse_ext.outline import Outline
from sqlparse_ext.statements import Span


class EmbedCalls:
    def __init__(
        self, outline: Outline, plan: Plan, oids: Sequence[int], generated: Sequence[Field]
    ) -> None:
        self._values: dict[Span, Value] = {}
        parameters, gone = ParameterTypes(oids), [*plan.pushed, *plan.removed]
        for call, span in outline.embeddings:
            if not covers(gone, span.start):
                with suppress(SqlError), parameters.attempt():  # the companion's embed() refuses
                    self._values[span] = plan_value(call, parameters)
        self._types, self._generated = parameters.used(), generated

    async def edits(self, context: Context, arguments: Sequence[Argument]) -> list[Edit]:
        if not self._values:
            return []
        given = Arguments(arguments, self._types, context.settings.style, context.transaction.now)
        vectors = await with_lookups(
            context,
            given.bindings(),
            lambda bindings: [each.evaluate(bindings) for each in self._values.values()],
            self._generated,
        )
        return list(zip(self._values, map(_sql, vectors), strict=True))


def _sql(vector: bytes | None) -> str:
    """Still a call of that name, which may name a column or stand in FROM."""
    text = "NULL" if vector is None else literal(VECTOR.output(vector, Style()).decode())
    return f"pg_catalog.embed(NULL, NULL, pg_catalog.pgmilvus_as_vector({text}))"
