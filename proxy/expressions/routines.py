"""The operators and functions that the proxy computes itself, and how one is chosen.

They are those that searches and simple writes commonly have, and that can be computed exactly.
An operator's other signatures are listed without a function. An untyped operand thus gets the type
that PostgreSQL would give it, and the expression goes to the companion.
"""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import timedelta
from decimal import Decimal
from functools import partial
from typing import Any

from proxy import pgtypes as pg
from proxy.errors import NotNative, SqlError, State
from proxy.expressions.arithmetic import (
    in_range,
    multiply_interval,
    negate,
    negate_interval,
    number_operator,
    shift,
)
from proxy.expressions.bindings import Value, change_case, derive, embed, session
from proxy.expressions.coercion import NUMBERS, convert, operand_type, wider
from proxy.pgtypes import (
    DATE,
    FLOAT8,
    INT4,
    INTERVAL,
    NUMERIC,
    TEXT,
    TIMESTAMP,
    TIMESTAMPTZ,
    PgType,
)
from proxy.pgtypes.datetimes import microseconds


@dataclass(frozen=True, slots=True)
class Routine:
    takes: tuple[PgType, ...]
    gives: PgType
    function: Callable[..., Any] | None = None
    needs_session: bool = False  # then the bindings are its last argument

    def apply(self, operands: Sequence[Value], position: int) -> Value:
        if self.function is None:
            types = " and ".join(each.label for each in self.takes)
            raise NotNative(f"Milvus cannot evaluate this operator on {types}")
        converted = [convert(*each) for each in zip(operands, self.takes, strict=True)]
        if self.needs_session:
            converted.append(session(position))
        return derive(in_range(self.function), converted, self.gives, position)


def _zoned(takes: tuple[PgType, ...], function: Callable[..., Any]) -> Routine:
    return Routine(
        takes, TIMESTAMPTZ, lambda *given: function(*given[:-1], given[-1].style.timezone), True
    )


def _clock(gives: PgType, function: Callable[[Any], Any]) -> list[Routine]:
    return [Routine((), gives, lambda at: function(at.now.astimezone(at.style.timezone)), True)]


def _commuted(*routines: Routine) -> list[Routine]:
    def swapped(function: Callable[..., Any]) -> Callable[..., Any]:
        return lambda left, right, *rest: function(right, left, *rest)

    return [*routines] + [
        Routine(each.takes[::-1], each.gives, swapped(each.function), each.needs_session)
        for each in routines
        if each.function
    ]


def _shift_back(moment: Any, by: Any, zone: Any = None) -> Any:
    return shift(moment, negate_interval(by), zone)


_NOW = [Routine((), TIMESTAMPTZ, lambda bindings: bindings.now, True)]
EPOCH = Routine((TIMESTAMPTZ,), NUMERIC, lambda moment: Decimal(microseconds(moment)).scaleb(-6))

# The first that fits is taken, so narrower types come first.
OPERATORS: dict[str, list[Routine]] = {
    "+": [
        *(Routine((each,), each, lambda number: number) for each in NUMBERS),
        *_commuted(
            Routine((DATE, INT4), DATE, lambda day, days: day + timedelta(days)),
            Routine((TIMESTAMP, INTERVAL), TIMESTAMP, shift),
            _zoned((TIMESTAMPTZ, INTERVAL), shift),
        ),
        Routine((INTERVAL, INTERVAL), INTERVAL),
    ],
    "-": [
        *(Routine((each,), each, partial(negate, of=each)) for each in NUMBERS),
        Routine((INTERVAL,), INTERVAL, negate_interval),
        Routine((DATE, DATE), INT4),
        Routine((DATE, INT4), DATE, lambda day, days: day - timedelta(days)),
        Routine((TIMESTAMP, TIMESTAMP), INTERVAL),
        Routine((TIMESTAMPTZ, TIMESTAMPTZ), INTERVAL),
        Routine((TIMESTAMP, INTERVAL), TIMESTAMP, _shift_back),
        _zoned((TIMESTAMPTZ, INTERVAL), _shift_back),
        Routine((INTERVAL, INTERVAL), INTERVAL),
    ],
    "*": _commuted(Routine((INTERVAL, FLOAT8), INTERVAL, multiply_interval)),
    "/": [Routine((NUMERIC, NUMERIC), NUMERIC), Routine((INTERVAL, FLOAT8), INTERVAL)],
    "%": [Routine((NUMERIC, NUMERIC), NUMERIC)],
    "||": [Routine((TEXT, TEXT), TEXT, operator.add)],
}

FUNCTIONS: dict[str, list[Routine]] = {
    "now": _NOW,
    "current_timestamp": _NOW,
    "transaction_timestamp": _NOW,
    "current_date": _clock(DATE, lambda now: now.date()),
    "localtimestamp": _clock(TIMESTAMP, lambda now: now.replace(tzinfo=None)),
    "lower": [Routine((TEXT,), TEXT, partial(change_case, "lower"), True)],
    "upper": [Routine((TEXT,), TEXT, partial(change_case, "upper"), True)],
    "embed": [
        Routine((TEXT,), pg.VECTOR, lambda text, bindings: embed(text, None, bindings), True),
        Routine((TEXT, TEXT), pg.VECTOR, embed, True),
    ],
}


def choose(routines: Sequence[Routine], given: Sequence[PgType | None]) -> Routine | None:
    """The routine for these types, among which None stands for an untyped literal or parameter."""
    fitting = [
        each
        for each in routines
        if len(each.takes) == len(given)
        and all(
            have is None or wider(have, want) is want
            for have, want in zip(given, each.takes, strict=True)
        )
    ]
    return max(fitting, key=lambda each: sum(map(operator.is_, given, each.takes)), default=None)


def choose_operator(name: str, given: Sequence[PgType | None]) -> Routine | None:
    if len(given) == 2 and (left := given[0] or given[1]) and (right := given[1] or given[0]):
        common = operand_type(left, right)
        if common and common in NUMBERS and (function := number_operator(name, common)):
            return Routine((common, common), common, function)
        # PostgreSQL first tries an untyped operand as the other one's type.
        if alike := choose(OPERATORS[name], (left, right)):
            return alike
        if name == "+" and None in given and DATE in given:  # days, an interval, or a time of day
            signature = " + ".join(each.label if each else "unknown" for each in given)
            raise SqlError(
                State.AMBIGUOUS_FUNCTION,
                f"operator is not unique: {signature}",
                hint="Add a cast, such as ::integer or ::interval.",
            )
    return choose(OPERATORS[name], given)
