"""Where a statement's texts become vectors: when it is bound, and when it writes a row."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from proxy import pgtypes as pg
from proxy.effort import aside
from proxy.embedding import together
from proxy.errors import SqlError, State
from proxy.model.schema import Field
from proxy.model.writes import Records
from proxy.plan.arguments import Arguments
from proxy.plan.binding import Bindings, Purpose, Value, Vectors
from proxy.plan.changes.fitting import BadValue, each_value
from proxy.plan.embeddings import NeedsVectors, part_texts, source_texts
from proxy.plan.search.distance import Distance
from proxy.plan.select import BoundSelect, SelectPlan
from proxy.session.context import Context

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
        return await aside(size, evaluate, given)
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


async def generated_values(
    context: Context, field: Field, rows: Records, before: Records | None
) -> list[Any]:
    """A generated column of the rows. Those whose text is as `before` keep their vector."""
    assert field.embedding
    texts = source_texts(field.embedding, rows)
    if None in texts and not field.nullable:
        raise _no_text(field, rows, texts.index(None))
    known: dict[str | None, Any] = {None: None}
    if before and field.name in before.columns:
        pairs = zip(source_texts(field.embedding, before), before[field.name], strict=True)
        known |= {text: vector for text, vector in pairs if text is not None and vector}
    if fresh := [text for text in texts if text is not None and text not in known]:
        model, style = await context.services.models.for_column(field), pg.Style()
        columns = [each.text for each in field.embedding.source if each.is_column]
        each_value(model.check, texts, columns[0] if len(columns) == 1 else field.name)
        for text, vector in zip(fresh, await model.embed(fresh), strict=True):
            known[text] = pg.cast(vector, pg.VECTOR, field.type, style)
    return [known[text] for text in texts]


def _no_text(field: Field, rows: Records, place: int) -> BadValue:
    assert field.embedding
    name = next(e.text for e in field.embedding.source if part_texts(e, rows)[place] is None)
    error = SqlError(
        State.NOT_NULL_VIOLATION,
        f'null value in column "{name}" leaves column "{field.name}" without a text to embed',
        hint=f"Give it a value, or define the column with coalesce({name}, '') in its text.",
    )
    return BadValue(error, place, name)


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
