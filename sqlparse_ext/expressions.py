"""Expressions, typed.

Every `position` counts characters of the user's whole query string, from 0, and is where
PostgreSQL would put its caret: the operator of an operation, else the first token.
"""

from __future__ import annotations

from enum import Enum, auto
from typing import Literal

from msgspec import Struct


class Name(Struct, frozen=True):
    """An identifier: folded to lower case unless it was quoted, and never truncated."""

    text: str
    quoted: bool
    position: int


class TypeName(Struct, frozen=True):
    name: str  # as in pg_type, without the schema: int4, float8, varchar, vector
    modifiers: tuple[int, ...]
    is_array: bool
    position: int


class ConstantKind(Enum):
    NULL = auto()
    BOOLEAN = auto()  # "true" or "false"
    INTEGER = auto()  # decimal digits with their sign, of any size
    DECIMAL = auto()
    STRING = auto()  # with quotes and escapes resolved
    BITS = auto()  # B'101' and X'f', as ones and zeros
    LIST = auto()  # a bare [1, 2], as written
    MAP = auto()  # a bare {3: 0.5}, as written


class Constant(Struct, frozen=True):
    kind: ConstantKind
    text: str
    position: int


class Parameter(Struct, frozen=True):
    number: int  # from 1
    position: int


class Column(Struct, frozen=True):
    qualifiers: tuple[Name, ...]
    name: Name
    position: int


class Star(Struct, frozen=True):
    qualifiers: tuple[Name, ...]
    position: int


class Cast(Struct, frozen=True):
    operand: Expression
    type: TypeName
    position: int


class Operation(Struct, frozen=True):
    """An operator under PostgreSQL's own name: `<>` for `!=`, `~~` for LIKE, `!~~` for NOT LIKE."""

    operator: str
    left: Expression | None  # None for a prefix operator
    right: Expression
    position: int


class Logical(Struct, frozen=True):
    operator: Literal["and", "or"]
    operands: tuple[Expression, ...]
    position: int


class Not(Struct, frozen=True):
    operand: Expression
    position: int


class Between(Struct, frozen=True):
    operand: Expression
    low: Expression
    high: Expression
    negated: bool
    symmetric: bool
    position: int


class InList(Struct, frozen=True):
    operand: Expression
    items: tuple[Expression, ...]
    negated: bool
    position: int


class Quantified(Struct, frozen=True):
    """`left operator ANY (array)`, or ALL."""

    operator: str
    quantifier: Literal["any", "all"]
    left: Expression
    array: Expression
    position: int


class Is(Struct, frozen=True):
    """`IS [NOT] NULL`, TRUE or FALSE. UNKNOWN reads as NULL."""

    operand: Expression
    value: bool | None
    negated: bool
    position: int


class DistinctFrom(Struct, frozen=True):
    left: Expression
    right: Expression
    negated: bool  # IS NOT DISTINCT FROM
    position: int


class Array(Struct, frozen=True):
    items: tuple[Expression, ...]
    position: int


class Subscript(Struct, frozen=True):
    operand: Expression
    index: Expression
    position: int


class Call(Struct, frozen=True):
    """A plain call. `count(*)` has one Star; CURRENT_DATE and its kin have no arguments."""

    name: str  # lower case, without pg_catalog
    arguments: tuple[Expression, ...]
    position: int


class Subquery(Struct, frozen=True):
    """A subquery, from its opening bracket to `end`. Its query is a block of its own."""

    position: int
    end: int
    is_list: bool = False  # after IN, ANY or ALL; else it is scalar


class Opaque(Struct, frozen=True):
    """Any other expression. Only a real PostgreSQL can evaluate it."""

    description: str  # for messages: "CASE", "a window function"
    position: int


Expression = (
    Constant
    | Parameter
    | Column
    | Star
    | Cast
    | Operation
    | Logical
    | Not
    | Between
    | InList
    | Quantified
    | Is
    | DistinctFrom
    | Array
    | Subscript
    | Call
    | Subquery
    | Opaque
)
