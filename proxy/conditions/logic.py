"""SQL's three-valued logic, reduced to AND and OR over predicates."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from proxy.catalog.scope import Scope
from proxy.conditions.filters import ALWAYS, TEXT_MATCHES, Filter, all_of, any_of
from proxy.conditions.predicates import Predicate, Predicates
from proxy.errors import NotNative, SqlError, State
from proxy.expressions.bindings import Bindings, ParameterTypes, Value, derive
from proxy.pgtypes import BOOL
from sqlparse_ext.expressions import (
    Between,
    Call,
    DistinctFrom,
    Expression,
    InList,
    Is,
    Logical,
    Not,
    Operation,
    Quantified,
)

MAX_NULL_TESTS = 4  # each IS NULL around a condition plans it twice


@dataclass(frozen=True, slots=True)
class Condition:
    bind: Callable[[Bindings], Filter]


def plan_condition(
    expression: Expression | None, scope: Scope, parameters: ParameterTypes
) -> Condition:
    if expression is None:
        return Condition(lambda _: ALWAYS)
    logic = _Logic(Predicates(scope, parameters))
    return Condition(logic.rows(expression, True, False, "WHERE").evaluate)


class _Logic:
    def __init__(self, predicates: Predicates) -> None:
        self._predicates = predicates
        self._null_tests = 0

    def rows(self, expression: Expression, truth: bool, or_null: bool, clause: str) -> Value:
        """The filter for the rows where the expression has this truth, or is NULL if `or_null`."""
        position = expression.position
        match expression:
            case Not(operand):
                return self.rows(operand, not truth, or_null, "NOT")
            case Logical(word, operands):
                parts = [self.rows(each, truth, or_null, word.upper()) for each in operands]
                return _join((word == "and") == truth, parts, position)
            case Between():
                return self.rows(_spelt_out(expression), truth, or_null, clause)
            case Is(operand, bool(value), negated):
                clause = f"IS {'NOT ' * negated}{str(value).upper()}"
                if truth != negated:
                    return self.rows(operand, value, False, clause)
                return self.rows(operand, not value, True, clause)
            case Is(operand, None, negated) if _is_condition(operand):
                return self._null_test(operand, truth != negated)
        try:
            predicate = self._predicates.plan(expression, clause)
        except SqlError as error:
            raise error.at(position) from None
        return _select(predicate, truth, or_null, position)

    def _null_test(self, condition: Expression, null: bool) -> Value:
        self._null_tests += 1
        if self._null_tests > MAX_NULL_TESTS:
            raise SqlError(
                State.STATEMENT_TOO_COMPLEX,
                f"IS NULL is nested around conditions more than {MAX_NULL_TESTS} levels deep",
                position=condition.position,
            )
        parts = [self.rows(condition, truth, null, "IS NULL") for truth in (True, False)]
        self._null_tests -= 1
        return _join(null, parts, condition.position)


def _join(every: bool, parts: Sequence[Value], position: int) -> Value:
    return derive(all_of if every else any_of, parts, BOOL, position, strict=False)


def _select(predicate: Predicate, truth: bool, or_null: bool, position: int) -> Value:
    if truth not in predicate.answers or (or_null and None not in predicate.answers):
        raise NotNative(
            "Milvus can test a jsonb value only for being equal",
            position=position,
            hint="Use ->> instead of ->, with a cast for numbers: (meta->>'year')::int > 2015.",
        )
    rows = predicate.rows

    def with_null(*values: object) -> Filter:
        return any_of(rows(truth, *values), rows(None, *values))

    function = with_null if or_null else partial(rows, truth)
    return derive(function, predicate.operands, BOOL, position, strict=False)


def _spelt_out(between: Between) -> Expression:
    position = between.position

    def within(low: Expression, high: Expression) -> Expression:
        above = Operation(">=", between.operand, low, position)
        return Logical("and", (above, Operation("<=", between.operand, high, position)), position)

    test = within(between.low, between.high)
    if between.symmetric:
        test = Logical("or", (test, within(between.high, between.low)), position)
    return Not(test, position) if between.negated else test


def _is_condition(expression: Expression) -> bool:
    match expression:
        case Operation(operator):
            return operator in Predicates.OPERATORS
        case Call(name):
            return name in TEXT_MATCHES
    return isinstance(expression, Logical | Not | Between | InList | Quantified | Is | DistinctFrom)
