"""A WHERE condition as a filter: SQL's three-valued logic, reduced to AND and OR over predicates.

Planning never declines a condition. A predicate that Milvus has no form for, or whose value it
cannot take when the statement runs, leaves all rows in doubt. The predicates around it still narrow
those down.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from proxy.catalog.scope import Scope
from proxy.conditions.filters import (
    ALWAYS,
    NEVER,
    TEXT_MATCHES,
    Doubt,
    Filter,
    Recheck,
    all_of,
    any_of,
    doubts,
)
from proxy.conditions.predicates import Predicate, Predicates
from proxy.errors import NATIVE_GAPS, NotNative, SqlError, is_declined
from proxy.expressions.bindings import (
    NO_BINDINGS,
    Bindings,
    NeedsLookups,
    ParameterTypes,
    Value,
    constant,
    derive,
)
from proxy.expressions.coercion import INTEGERS, STRINGS
from proxy.pgtypes import BOOL, NUMERIC, UNKNOWN, UUID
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
from sqlparse_ext.statements import Span

MAX_NULL_TESTS = 4  # each IS NULL around a condition plans it twice

# Milvus takes every value of these types. Not so 'infinity', or a double beside a bigint.
_ALWAYS_SENT = (*INTEGERS, *STRINGS, NUMERIC, BOOL, UUID, UNKNOWN)


@dataclass(frozen=True, slots=True)
class Condition:
    bind: Callable[[Bindings], Filter]
    is_exact: bool = True  # no row is ever in doubt
    obstacle: SqlError | None = None  # why every run needs the companion, if it does
    text: Span | None = None


def plan_condition(
    expression: Expression | None,
    scope: Scope,
    parameters: ParameterTypes,
    text: Span | None = None,
) -> Condition:
    """Given its `text`, a condition that has doubts binds to a `Recheck`."""
    if expression is None:
        return Condition(lambda _: ALWAYS)
    logic = _Logic(Predicates(scope, parameters), parameters)
    rows = logic.rows(expression, True, False, "WHERE")
    if text and not logic.is_exact:

        def marked(bound: Filter) -> Filter:
            return Recheck(bound, text) if next(doubts(bound), None) else bound

        rows = derive(marked, [rows], BOOL, expression.position, strict=False)
    return Condition(rows.evaluate, logic.is_exact, logic.obstacle, text)


class _Logic:
    def __init__(self, predicates: Predicates, parameters: ParameterTypes) -> None:
        self.is_exact = True
        self.obstacle: SqlError | None = None
        self._predicates, self._parameters = predicates, parameters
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
            with self._parameters.attempt():
                predicate = self._predicates.plan(expression, clause)
                rows = _select(predicate, truth, or_null, position)
        except SqlError as error:
            # PostgreSQL knows more operators and casts than the proxy, but no text_match.
            is_ours = isinstance(expression, Call) and expression.name in TEXT_MATCHES
            if is_ours or not (is_declined(error) or error.sqlstate in NATIVE_GAPS):
                raise error.at(position) from None
            return self._unknown(error.at(position), position)
        if rows.is_constant:
            self.is_exact &= not next(doubts(rows.evaluate(NO_BINDINGS)), None)
            return rows
        late = [each.type for each in predicate.operands if not each.is_constant]
        if predicate.may_doubt or any((each.element or each) not in _ALWAYS_SENT for each in late):
            self.is_exact = False
            return replace(rows, evaluate=partial(_or_doubt, rows.evaluate))
        return rows

    def _unknown(self, cause: SqlError, position: int) -> Value:
        self.is_exact, self.obstacle = False, self.obstacle or cause
        return constant(Doubt(NEVER, ALWAYS, cause=cause), BOOL, position)

    def _null_test(self, condition: Expression, null: bool) -> Value:
        if self._null_tests == MAX_NULL_TESTS:
            problem = f"IS NULL is nested around conditions more than {MAX_NULL_TESTS} levels deep"
            position = condition.position
            return self._unknown(NotNative(problem, position=position), position)
        self._null_tests += 1
        parts = [self.rows(condition, truth, null, "IS NULL") for truth in (True, False)]
        self._null_tests -= 1
        return _join(null, parts, condition.position)


def _join(every: bool, parts: Sequence[Value], position: int) -> Value:
    return derive(all_of if every else any_of, parts, BOOL, position, strict=False)


def _select(predicate: Predicate, truth: bool, or_null: bool, position: int) -> Value:
    rows = predicate.rows

    def with_null(*values: object) -> Filter:
        return any_of(rows(truth, *values), rows(None, *values))

    function = with_null if or_null else partial(rows, truth)
    return derive(function, predicate.operands, BOOL, position, strict=False)


def _or_doubt(evaluate: Callable[[Bindings], Filter], bindings: Bindings) -> Filter:
    try:
        return evaluate(bindings)
    except SqlError as error:
        if not is_declined(error) or (isinstance(error, NeedsLookups) and not bindings.lookups):
            raise
        return Doubt(NEVER, ALWAYS, cause=error)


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
