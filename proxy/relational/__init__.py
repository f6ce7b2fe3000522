"""The relational route: Milvus gives the inputs of a statement, and the companion evaluates it.

`binding` writes out views and finds what the names mean. `planner` makes an input of each table and
search, and `preparing` has PostgreSQL describe the statement over those. `running` puts in what
only the proxy knows (`session_calls`), has `inputs` hand over the rows, and answers with one of the
`replies`. Conditions reach Milvus through `pushdown` and `values`; `recheck` judges the rows that
Milvus cannot decide, for the other routes too.

`prepare` takes a query that Milvus cannot answer whole, and `prepare_temporary` a statement about
temporary tables. Other routes have SQL evaluated through `prepare_subquery`:

    query = await prepare_subquery(
        context, statement, oids,
        ["SELECT ", target.span, " FROM excluded WHERE ", condition_span],
        relations={"excluded": [InputColumn("id", INT8), InputColumn("title", VARCHAR, 68)]},
    )
    query.parameter_oids   # one for each of the statement's; 0 for those that it does not mention
    query.columns, query.types
    async with aclosing(query.batches(context, arguments, {"excluded": batches})) as result:
        async for columns in result: ...

A part is a `Span` of the user's statement, or text of our own. Spans may hold anything that a
SELECT may (searches, `?`, bare vectors, dynamic keys), and errors point into them. `relations` are
tables for this query alone, and hide collections of their name. Their rows, and the result's, are
batches of `pgtypes` values, a column at a time. A column of a type that `pgtypes` lacks comes as
text. `batches` raises SchemaChanged, before any row, if the query has to be prepared anew.
"""

from proxy.relational.plan import InputColumn
from proxy.relational.preparing import (
    InternalQuery,
    prepare,
    prepare_subquery,
    prepare_temporary,
    rechecker_of,
)
from proxy.relational.running import Relational

__all__ = [
    "InputColumn",
    "InternalQuery",
    "Relational",
    "prepare",
    "prepare_subquery",
    "prepare_temporary",
    "rechecker_of",
]
