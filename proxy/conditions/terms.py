"""The side of a predicate that reads the row: a column, or a path in JSON, perhaps cast."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from proxy import pgtypes as pg
from proxy.catalog.metrics import METRICS
from proxy.catalog.schema import Field, Storage
from proxy.catalog.scope import SCORES, Scope
from proxy.conditions.comparisons import COMPARISONS, Comparison, Days
from proxy.conditions.filters import Path
from proxy.conditions.json_comparisons import (
    JsonBooleans,
    JsonNumbers,
    JsonNumerals,
    JsonTexts,
    JsonValues,
)
from proxy.errors import NotNative
from proxy.expressions import plan_value, resolve_type
from proxy.expressions.bindings import ParameterTypes, Value, constant, derive, session
from proxy.expressions.coercion import INTEGERS, NUMBERS, STRINGS, no_operator, wider
from proxy.pgtypes import PgType
from sqlparse_ext.expressions import Call, Cast, Column, Expression, Operation

_JSON_COMPARISONS: dict[PgType, Comparison] = {
    **dict.fromkeys(STRINGS, JsonTexts()),
    **dict.fromkeys((*INTEGERS, pg.NUMERIC, pg.FLOAT8), JsonNumbers()),
    pg.BOOL: JsonBooleans(),
    pg.JSONB: JsonValues(),
}


@dataclass(frozen=True, slots=True)
class Term:
    field: Field
    type: PgType
    subject: Value  # what its domain compares; NULL if one of a path's keys is
    is_path: bool = False
    is_untyped: bool = False  # a bare dynamic key, which takes the type of what it meets
    is_parsed: bool = False  # cast from the text of a JSON value

    @property
    def is_day(self) -> bool:
        return self.type is pg.DATE and not self.is_path

    @property
    def comparison(self) -> Comparison:
        if self.is_day:
            return Days()
        if self.is_parsed and self.type in NUMBERS:
            return JsonNumerals(fractions=self.type not in INTEGERS)
        comparison = (
            _JSON_COMPARISONS.get(self.type)
            if self.is_path
            else COMPARISONS.get(self.field.storage)
        )
        if comparison is None:
            raise NotNative(f'Milvus cannot compare "{self.field.name}" as {self.type.label}')
        return comparison

    def meeting(self, other: PgType | None) -> "Term":
        if not self.is_untyped:
            return self
        # Decimals, so that the key's 1.5 is not measured by the other side's integer type.
        taken = pg.NUMERIC if other in INTEGERS else pg.FLOAT8 if other is pg.FLOAT4 else other
        return replace(self, type=taken or pg.TEXT, is_untyped=False)


def plan_term(expression: Expression, scope: Scope, parameters: ParameterTypes) -> Term | None:
    """The term, or None if the expression is none: then it had better be a value."""
    match expression:
        case Column(name=name) if name.text in SCORES and scope.find(expression) is None:
            raise _not_scalar(name.text, expression.position)
        case Column():
            field = scope.field(expression)
            subject = Path(field, ()) if field.dynamic else field
            value = constant(subject, field.type, expression.position)
            return Term(field, field.type, value, field.dynamic, field.dynamic)
        case Operation(operator) if operator in METRICS:
            raise _not_scalar(f"the search operator {operator}", expression.position)
        case Operation("->" | "->>", left) if left and (base := plan_term(left, scope, parameters)):
            return _step(base, expression, plan_value(expression.right, parameters))
        case Cast(operand) if base := plan_term(operand, scope, parameters):
            return _cast(base, expression)
        case Operation(operator, left, right) if operator not in ("->", "->>"):
            _check_inside((left, right), scope, parameters)
        case Call(_, arguments):
            _check_inside(arguments, scope, parameters)
    return None


def _check_inside(
    operands: Iterable[Expression | None], scope: Scope, parameters: ParameterTypes
) -> None:
    """A misspelt column or a distance is a better error than the expression around it."""
    for operand in filter(None, operands):
        plan_term(operand, scope, parameters)


def _not_scalar(what: str, position: int) -> NotNative:
    return NotNative(
        f"a condition cannot use {what}: Milvus filters before it searches",
        position=position,
        hint="To bound a distance, use the search options radius and range_filter. "
        "To require words, use text_match(column, 'words').",
    )


def _step(base: Term, step: Operation, key: Value) -> Term:
    if base.type is not pg.JSONB or key.type not in (*STRINGS, pg.INT2, pg.INT4):
        raise no_operator(base.type, step.operator, key.type).at(step.position)
    if base.field.storage is not Storage.JSON:
        raise NotNative(f'Milvus cannot filter on "{base.field.name}"', position=step.position)
    result = pg.JSONB if step.operator == "->" else pg.TEXT
    path = derive(_descend, [base.subject, key], result, step.position)
    return Term(base.field, result, path, is_path=True)


def _descend(base: Field | Path, key: str | int) -> Path:
    if isinstance(key, int) and key < 0:
        raise NotNative("Milvus cannot count the elements of a JSON array from its end")
    return Path(base.field, (*base.keys, key)) if isinstance(base, Path) else Path(base, (key,))


def _cast(base: Term, cast: Cast) -> Term:
    target, modifier = resolve_type(cast.type)
    if base.type is pg.TIMESTAMPTZ and target is pg.DATE:
        operands = [base.subject, session(cast.position)]
        zoned = derive(
            lambda field, at: (field, at.style.timezone), operands, target, cast.position
        )
        return Term(base.field, target, zoned)
    if modifier != -1 or not (_keeps_values(base.type, target) or _reads_json(base, target)):
        raise NotNative(
            f'Milvus cannot cast "{base.field.name}" from {base.type.label} to {target.label}',
            position=cast.position,
            hint="Cast the other side instead. In JSON, read with ->> and cast to numeric, "
            "an integer type, float8 or boolean.",
        )
    is_parsed = base.is_parsed or base.is_untyped or (base.is_path and base.type in STRINGS)
    return replace(base, type=target, is_untyped=False, is_parsed=is_parsed)


def _keeps_values(source: PgType, target: PgType) -> bool:
    if source.element and target.element:
        source, target = source.element, target.element
    if source is target or (source in STRINGS and target in STRINGS):
        return True
    return wider(source, target) is target and target in (*INTEGERS, pg.NUMERIC, pg.FLOAT8)


def _reads_json(base: Term, target: PgType) -> bool:
    if not base.is_path or target not in _JSON_COMPARISONS or target is pg.JSONB:
        return False
    if base.type is pg.JSONB and not base.is_untyped:
        return target in (pg.NUMERIC, pg.FLOAT8, pg.BOOL)  # integers would round, text quote
    return base.is_untyped or base.type in STRINGS
