"""Values that are typed when a statement is planned, and known when its arguments are bound."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime, tzinfo
from typing import Any, TypeVar

from proxy.catalog.schema import Field
from proxy.errors import SqlError, State
from proxy.pgtypes import TEXT, UNKNOWN, PgType, Style, decode

Purpose = tuple[str | None, Field | None]  # the model that is named, and the column that has one


@dataclass(frozen=True, slots=True)
class Vectors:
    """The embeddings of one run of a statement, and the texts that wait for theirs."""

    known: dict[tuple[Purpose, str], bytes] = field(default_factory=dict)
    missing: dict[Purpose, list[str]] = field(default_factory=dict)


@dataclass(slots=True)
class Bindings:
    arguments: Sequence[Any]  # decoded to the resolved parameter types
    style: Style
    now: datetime
    vectors: Vectors | None = None
    searched: Field | None = None  # the generated column that the value is a query for


NO_BINDINGS = Bindings((), Style(), datetime.min.replace(tzinfo=UTC))


class ParameterTypes:
    """The types of a statement's parameters, as far as planning has settled them."""

    def __init__(self, declared: Sequence[PgType | None]) -> None:
        self._types = [None if each is UNKNOWN else each for each in declared]

    def known(self, number: int) -> PgType | None:
        """The type of `$number` so far. Asking makes it a parameter of the statement."""
        if number < 1:
            raise SqlError(State.UNDEFINED_PARAMETER, f"there is no parameter ${number}")
        self._types.extend([None] * (number - len(self._types)))
        return self._types[number - 1]

    def settle(self, number: int, wanted: PgType) -> PgType:
        settled = self._types[number - 1] = self.known(number) or wanted
        return settled

    def resolved(self) -> tuple[PgType, ...]:
        return tuple(each or TEXT for each in self._types)


@dataclass(frozen=True, slots=True)
class Value:
    type: PgType
    position: int
    is_constant: bool  # then any bindings will do, NO_BINDINGS too
    evaluate: Callable[[Bindings], Any]


def constant(value: Any, result: PgType, position: int) -> Value:
    return Value(result, position, True, lambda _: value)


def session(position: int) -> Value:
    """The bindings themselves, as the operand of whatever needs the time or its zone."""
    return Value(UNKNOWN, position, False, lambda bindings: bindings)


def derive(
    function: Callable[..., Any],
    operands: Sequence[Value],
    result: PgType,
    position: int,
    *,
    strict: bool = True,
) -> Value:
    """`function` of the operands: computed now if they are constant, and NULL on NULL if strict."""
    readers = [each.evaluate for each in operands]

    def evaluate(bindings: Bindings) -> Any:
        values = [read(bindings) for read in readers]
        if strict and None in values:
            return None
        try:
            return function(*values)
        except SqlError as error:
            raise error.at(position) from None

    if all(each.is_constant for each in operands):
        return constant(evaluate(NO_BINDINGS), result, position)
    return Value(result, position, False, evaluate)


Argument = tuple[bytes | None, bool]  # as it was sent, and whether that is binary

_T = TypeVar("_T")
Late = Callable[[Bindings], _T]


@dataclass(slots=True)
class Arguments:
    sent: Sequence[Argument]
    types: Sequence[PgType]
    style: Style
    now: datetime
    index_defaults: Mapping[str, int] = field(default_factory=dict)  # ef and nprobe, if SET
    vectors: Vectors | None = None

    def bindings(self, timezone: tzinfo | None = None) -> Bindings:
        """The decoded values. Times without an offset are in `timezone`, else the session's."""
        style = self.style if timezone is None else replace(self.style, timezone=timezone)
        values = []
        try:
            for (data, binary), kind in zip(self.sent, self.types, strict=True):
                values.append(None if data is None else decode(kind, data, binary, style))
        except SqlError as error:
            error.where = f"parameter ${len(values) + 1}"
            raise
        return Bindings(values, style, self.now, self.vectors)


def late(compute: Late[_T], inputs: Iterable[Value]) -> Late[_T]:
    """Compute once, now, what needs no arguments: mistakes show early, and runs stay cheap."""
    if all(each.is_constant for each in inputs):
        known = compute(NO_BINDINGS)
        return lambda _: known
    return compute


# One pair of brackets around all, a nested list of numbers, or one that is cut off.
_LIST = re.compile(r"\s*[\[{](([^\]}]*|[-+.,\deE\s\[\]{}]*)[\]}]\s*|[-+.,\deE\s\[]*)")


class NeedsVectors(SqlError):
    """The first evaluation has met a text to embed. Whoever can embed it catches this."""

    def __init__(self) -> None:
        super().__init__(
            State.FEATURE_NOT_SUPPORTED,
            "text cannot be embedded here",
            hint="Embed it in a search, a distance, or a value of INSERT or UPDATE.",
        )


def embed(text: str, model: str | None, bindings: Bindings) -> bytes | None:
    """None while the vector is missing."""
    if (vectors := bindings.vectors) is None:
        raise NeedsVectors
    purpose = model, bindings.searched
    if (vector := vectors.known.get((purpose, text))) is None:
        vectors.missing.setdefault(purpose, []).append(text)
    return vector


def means_a_vector(text: str) -> bool:
    """Also a malformed or cut-off one: that must fail, and not be searched for as words."""
    return _LIST.fullmatch(text) is not None
