"""Expressions over the columns of a row, where the proxy can compute them itself."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

from proxy.catalog.schema import Field
from proxy.dml.targets import Destination
from proxy.errors import NATIVE_GAPS, NotNative, SqlError, State
from proxy.expressions import plan_value
from proxy.expressions.bindings import Bindings, ParameterTypes, Value
from proxy.milvus.writes.rows import Records
from proxy.pgtypes import TEXT, UNKNOWN, PgType, by_oid
from sqlparse_ext.expressions import Array, Call, Cast, Column, Expression, Operation, Parameter

Sight = Literal["nothing", "row", "excluded"]  # which rows' columns an expression may name


class Operand(NamedTuple):
    field: Field
    excluded: bool  # of the row that ON CONFLICT kept out

    def values(self, rows: Records, excluded: Records) -> Sequence[Any]:
        return (excluded if self.excluded else rows).of(self.field)


@dataclass(frozen=True, slots=True)
class Formula:
    """A value in which each column stands as one more parameter."""

    value: Value
    operands: tuple[Operand, ...]
    is_column: bool

    def evaluate(self, bindings: Bindings, rows: Records, excluded: Records) -> Sequence[Any]:
        columns = [each.values(rows, excluded) for each in self.operands]
        if self.is_column:
            return columns[0]
        if not columns:
            return [self.value.evaluate(bindings)] * rows.size
        arguments, count, results = list(bindings.arguments), len(bindings.arguments), []
        bindings = replace(bindings, arguments=arguments)
        for row in zip(*columns, strict=True):
            arguments[count:] = row
            results.append(self.value.evaluate(bindings))
        return results


class Parameters(ParameterTypes):
    """A statement's parameters, of which some may be for the companion alone."""

    def __init__(self, oids: Sequence[int]) -> None:
        super().__init__([by_oid(oid) for oid in oids])
        self._declared = [0 if oid == UNKNOWN.oid else oid for oid in oids]
        self._guessed: list[int] = []

    def known(self, number: int) -> PgType | None:
        oid = self._declared[number - 1] if 0 < number <= len(self._declared) else 0
        if oid and by_oid(oid) is None:
            raise NotNative(f"a parameter of type OID {oid} cannot be sent to Milvus")
        return super().known(number)

    def settle(self, number: int, wanted: PgType) -> PgType:
        if self.known(number) is None:
            self._guessed.append(number)
        return super().settle(number, wanted)

    @property
    def types(self) -> list[PgType | None]:
        return self._types[: len(self._declared)]

    @property
    def oids(self) -> tuple[int, ...]:
        """0 where the type is still open."""
        pairs = zip(self.types, self._declared, strict=True)
        return tuple(kind.oid if kind else oid for kind, oid in pairs)

    @property
    def settled(self) -> tuple[int, ...]:
        return tuple(oid or TEXT.oid for oid in self.oids)

    def declare(self, number: int, oid: int) -> None:
        if not (self._types[number - 1] or self._declared[number - 1]):
            self._declared[number - 1], self._types[number - 1] = oid, by_oid(oid)

    def add_column(self, kind: PgType) -> int:
        self._types.append(kind)
        return len(self._types)

    def drop_columns(self) -> None:
        del self._types[len(self._declared) :]

    @contextmanager
    def attempt(self) -> Iterator[None]:
        """Forget what was settled, if the proxy gives up on an expression."""
        self._guessed.clear()
        try:
            yield
        except SqlError as error:
            for number in self._guessed:
                self._types[number - 1] = None
            if error.sqlstate in NATIVE_GAPS:
                raise NotNative(error.message) from None
            raise


def plan_formula(
    expression: Expression,
    destination: Destination,
    parameters: Parameters,
    wanted: PgType | None = None,
    sees: Sight = "row",
) -> Formula:
    operands: list[Operand] = []

    def stand_in(node: Expression) -> Expression:
        match node:
            case Column() if sees != "nothing":
                operands.append(_operand(node, destination, sees == "excluded"))
                return Parameter(parameters.add_column(operands[-1].field.type), node.position)
            case Cast(operand):
                return replace(node, operand=stand_in(operand))
            case Operation(_, left, right):
                return replace(node, left=left and stand_in(left), right=stand_in(right))
            case Call(_, arguments):
                return replace(node, arguments=tuple(map(stand_in, arguments)))
            case Array(items):
                return replace(node, items=tuple(map(stand_in, items)))
        return node

    try:
        value = plan_value(stand_in(expression), parameters, wanted)
    finally:
        parameters.drop_columns()
    return Formula(value, tuple(operands), isinstance(expression, Column))


def _operand(column: Column, destination: Destination, in_conflict: bool) -> Operand:
    excluded = in_conflict and [each.text for each in column.qualifiers] == ["excluded"]
    field = destination.scope.field(replace(column, qualifiers=()) if excluded else column)
    if in_conflict and not column.qualifiers:
        message = f'column reference "{column.name.text}" is ambiguous'
        raise SqlError(State.AMBIGUOUS_COLUMN, message, position=column.position)
    if not (field.dynamic or field in destination.fields):
        raise unknowable(field, column.position)
    return Operand(field, excluded)


def unknowable(field: Field, position: int) -> SqlError:
    return SqlError(
        State.FEATURE_NOT_SUPPORTED,
        f'column "{field.name}" cannot be read by a statement that writes',
        position=position,
        detail="Milvus gives it its value only at COMMIT.",
        hint="For a key that RETURNING can give, make the table with a bigserial column."
        if field.primary
        else None,
    )
