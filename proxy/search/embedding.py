"""Binds a plan, and turns the texts that it meets into vectors."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeVar

from proxy.catalog.schema import Field
from proxy.embedding import together
from proxy.errors import SqlError
from proxy.expressions.bindings import Arguments, Bindings, NeedsVectors, Purpose, Value, Vectors
from proxy.search.distance import Distance
from proxy.search.select import BoundSelect, SelectPlan
from proxy.session.context import Context
from proxy.threads import run_in_thread_if_large

_Given = TypeVar("_Given", Arguments, Bindings)
_Result = TypeVar("_Result")


async def with_embeddings(
    context: Context,
    given: _Given,
    evaluate: Callable[[_Given], _Result],
    beside: Sequence[Field] = (),
    size: int = 0,
) -> _Result:
    """`evaluate(given)`. If that meets texts, all are embedded at once, and it is run again.

    `beside` are generated columns that the vectors may be compared with.
    """
    try:
        return await run_in_thread_if_large(size, evaluate, given)
    except NeedsVectors:
        vectors = Vectors()
    given = replace(given, vectors=vectors)
    while True:
        try:
            result = evaluate(given)
            if not vectors.missing:
                return result
        except SqlError:
            if not vectors.missing:  # else it may be about a vector that is not there yet
                raise
        await together(_supply(context, vectors, each, beside) for each in vectors.missing)
        vectors.missing.clear()


async def bind_selects(
    context: Context, plans: Sequence[SelectPlan], arguments: Arguments, length: int = 0
) -> list[BoundSelect]:
    """The way to bind a plan, on any route. `length` is that of the statement's text."""
    size = length + sum([len(data) for data, _ in arguments.sent if data])
    return await with_embeddings(
        context, arguments, lambda given: [_bind(each, given) for each in plans], size=size
    )


def _bind(plan: SelectPlan, arguments: Arguments) -> BoundSelect:
    bound = plan.bind(arguments)
    for output in plan.outputs:  # these are evaluated as rows arrive, when nothing can wait
        if isinstance(source := output.source, Distance):
            source.operand(bound.bindings)
        elif isinstance(source, Value):
            source.evaluate(bound.bindings)
    return bound


async def _supply(
    context: Context, vectors: Vectors, purpose: Purpose, beside: Sequence[Field]
) -> None:
    (name, column), models, texts = purpose, context.services.models, vectors.missing[purpose]
    model = await (models.for_column(column, name) if column else models.get(name))
    for field in beside:
        await models.check_beside(field, name)
    for text, vector in zip(texts, await model.embed(texts), strict=True):
        vectors.known[purpose, text] = vector
