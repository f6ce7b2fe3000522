"""Binds a plan, and fetches what its values lack: embeddings, and the companion's answers."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeVar

import orjson

from proxy.catalog.schema import Field
from proxy.companion.quoting import literal
from proxy.embedding.model import together
from proxy.errors import SqlError
from proxy.expressions.bindings import (
    Arguments,
    Bindings,
    Late,
    Lookups,
    NeedsLookups,
    Purpose,
    Value,
)
from proxy.search.distance import Distance
from proxy.search.select import BoundSelect, SelectPlan
from proxy.session.context import Context
from proxy.session.mirrors import ask
from proxy.threads import run_in_thread_if_large

_Given = TypeVar("_Given", Arguments, Bindings)
_Result = TypeVar("_Result")


async def with_lookups(
    context: Context,
    given: _Given,
    evaluate: Callable[[_Given], _Result],
    beside: Sequence[Field] = (),
    size: int = 0,
) -> _Result:
    """`evaluate(given)`. If that needs lookups, all are made at once, and it is run again.

    `beside` are generated columns that the vectors may be compared with.
    """
    try:
        fresh = given if given.lookups is None else replace(given, lookups=None)
        return await run_in_thread_if_large(size, evaluate, fresh)
    except NeedsLookups:
        lookups = Lookups()
    given = replace(given, lookups=lookups)
    while True:
        try:
            result = evaluate(given)
            if not lookups.missing:
                return result
        except SqlError:
            if not lookups.missing:  # else it may be about a value that is not there yet
                raise
        await _look_up(context, lookups, beside)


async def bind_selects(
    context: Context,
    plans: Sequence[SelectPlan],
    arguments: Arguments,
    length: int = 0,
    later: Sequence[Sequence[Late[object]]] = (),
) -> list[BoundSelect]:
    """The way to bind a plan, on any route. `length` is that of the statement's text.

    `later` has, for each plan, what else will be evaluated with its bindings.
    """
    size = length + sum([len(data) for data, _ in arguments.sent if data])

    def bind(given: Arguments) -> list[BoundSelect]:
        bound = [_bind(each, given) for each in plans]
        for own, values in zip(bound, later, strict=False):
            for evaluate in values:
                evaluate(own.bindings)
        return bound

    return await with_lookups(context, arguments, bind, size=size)


def _bind(plan: SelectPlan, arguments: Arguments) -> BoundSelect:
    bound = plan.bind(arguments)
    for output in plan.outputs:  # these are evaluated as rows arrive, when nothing can wait
        if isinstance(source := output.source, Distance):
            source.operand(bound.bindings)
        elif isinstance(source, Value):
            source.evaluate(bound.bindings)
    return bound


async def _look_up(context: Context, lookups: Lookups, beside: Sequence[Field]) -> None:
    async def embed(purpose: Purpose, texts: list[str]) -> None:
        (name, column), models = purpose, context.services.models
        model = await (models.for_column(column, name) if column else models.get(name))
        for field in beside:
            await models.check_beside(field, name)
        for text, vector in zip(texts, await model.embed(texts), strict=True):
            lookups.known[purpose, text] = vector

    missing = lookups.missing.items()
    for function, texts in missing:
        if isinstance(function, str):
            answers = await _apply(context, function, list(dict.fromkeys(texts)))
            lookups.known.update(((function, text), answers.get(text)) for text in texts)
    await together(embed(each, texts) for each, texts in missing if not isinstance(each, str))
    lookups.missing.clear()


async def _apply(context: Context, function: str, texts: list[str]) -> dict[str, str | None]:
    """The companion's answer for each text. There is none for a text that it refuses."""
    if context.services.companion.unavailable:
        return {}
    listed = literal(orjson.dumps(texts).decode())
    answers = await ask(context, f"pg_catalog.pgmilvus_apply({literal(function)}, {listed})")
    return dict(zip(texts, orjson.loads(answers or ""), strict=True))
