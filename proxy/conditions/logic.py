"""A WHERE condition as a filter: SQL's three-valued logic, reduced to AND and OR over predicates.

Planning never declines a condition. A predicate that Milvus has no form for, or whose value it
cannot take when the statement runs, leaves all rows in doubt. The predicates around it still narrow
those down.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from msgspec import structs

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
    rows = logic.rows(expression, True)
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

    def rows(self, expression: Expression, truth: bool, or_null: bool = False) -> Value:
        """The filter for the rows where the expression has this truth, or is NULL if `or_null`."""
        position = expression.position
        if opposite := _opposite(expression):
            return self.rows(opposite, not truth, or_null)
        match expression:
            case Logical(word, operands):
                parts = [self.rows(each, truth, or_null) for each in operands]
                return _join((word == "and") == truth, parts, position)
            case Between():
                return self.rows(_between(expression), truth, or_null)
            case DistinctFrom():
                return self.rows(_distinctness(expression, truth), True)
            case Is(operand, bool(value)):
                return self.rows(operand, value == truth, or_null=not truth)
            case Is(operand, None) if _is_condition(operand):
                return self._null_test(operand, truth)
        try:
            with self._parameters.attempt():
                predicate = self._predicates.plan(expression)
                if isinstance(predicate, Logical):
                    return self.rows(predicate, truth, or_null)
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
        parts = [self.rows(condition, truth, null) for truth in (True, False)]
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


def _opposite(expression: Expression) -> Expression | None:
    """What the expression negates, if it is a NOT in any of its spellings."""
    match expression:
        case Not(operand):
            return operand
        case Between() | DistinctFrom() | InList() | Is() if expression.negated:
            return structs.replace(expression, negated=False)
        case Operation("!~~"):
            return structs.replace(expression, operator="~~")
        case Quantified("<>", "all", left, array):
            return Quantified("=", "any", left, array, expression.position)
    return None


def _distinctness(test: DistinctFrom, distinct: bool) -> Expression:
    """A condition that is TRUE where the two sides are distinct, or where they are not."""
    position = test.position

    def nulls(left: bool, right: bool) -> Expression:
        sides = Is(test.left, None, not left, position), Is(test.right, None, not right, position)
        return Logical("and", sides, position)

    equal = Operation("=", test.left, test.right, position)
    unequal = Not(equal, position), nulls(True, False), nulls(False, True)
    return Logical("or", unequal if distinct else (equal, nulls(True, True)), position)


def _between(between: Between) -> Expression:
    position = between.position

    def within(low: Expression, high: Expression) -> Expression:
        above = Operation(">=", between.operand, low, position)
        return Logical("and", (above, Operation("<=", between.operand, high, position)), position)

    test = within(between.low, between.high)
    if between.symmetric:
        return Logical("or", (test, within(between.high, between.low)), position)
    return test


def _is_condition(expression: Expression) -> bool:
    match expression:
        case Operation(operator):
            return operator in Predicates.OPERATORS
        case Call(name):
            return name in TEXT_MATCHES
    return isinstance(expression, Logical | Not | Between | InList | Quantified | Is | DistinctFrom)
