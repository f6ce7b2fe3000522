"""Expressions, typed.

Every `position` counts characters of the user's whole query string, from 0, and is where
PostgreSQL would put its caret: the operator of an operation, else the first token.
"""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum, auto
from typing import Literal


@dataclass(frozen=True, slots=True)
class Name:
    """An identifier: folded to lower case unless it was quoted, and never truncated."""

    text: str
    quoted: bool
    position: int


@dataclass(frozen=True, slots=True)
class TypeName:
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


@dataclass(frozen=True, slots=True)
class Constant:
    kind: ConstantKind
    text: str
    position: int


@dataclass(frozen=True, slots=True)
class Parameter:
    number: int  # from 1
    position: int


@dataclass(frozen=True, slots=True)
class Column:
    qualifiers: tuple[Name, ...]
    name: Name
    position: int


@dataclass(frozen=True, slots=True)
class Star:
    qualifiers: tuple[Name, ...]
    position: int


@dataclass(frozen=True, slots=True)
class Cast:
    operand: Expression
    type: TypeName
    position: int


@dataclass(frozen=True, slots=True)
class Operation:
    """An operator under PostgreSQL's own name: `<>` for `!=`, `~~` for LIKE, `!~~` for NOT LIKE."""

    operator: str
    left: Expression | None  # None for a prefix operator
    right: Expression
    position: int


@dataclass(frozen=True, slots=True)
class Logical:
    operator: Literal["and", "or"]
    operands: tuple[Expression, ...]
    position: int


@dataclass(frozen=True, slots=True)
class Not:
    operand: Expression
    position: int


@dataclass(frozen=True, slots=True)
class Between:
    operand: Expression
    low: Expression
    high: Expression
    negated: bool
    symmetric: bool
    position: int


@dataclass(frozen=True, slots=True)
class InList:
    operand: Expression
    items: tuple[Expression, ...]
    negated: bool
    position: int


@dataclass(frozen=True, slots=True)
class Quantified:
    """`left operator ANY (array)`, or ALL."""

    operator: str
    quantifier: Literal["any", "all"]
    left: Expression
    array: Expression
    position: int


@dataclass(frozen=True, slots=True)
class Is:
    """`IS [NOT] NULL`, TRUE or FALSE. UNKNOWN reads as NULL."""

    operand: Expression
    value: bool | None
    negated: bool
    position: int


@dataclass(frozen=True, slots=True)
class DistinctFrom:
    left: Expression
    right: Expression
    negated: bool  # IS NOT DISTINCT FROM
    position: int


@dataclass(frozen=True, slots=True)
class Array:
    items: tuple[Expression, ...]
    position: int


@dataclass(frozen=True, slots=True)
class Subscript:
    operand: Expression
    index: Expression
    position: int


@dataclass(frozen=True, slots=True)
class Call:
    """A plain call. `count(*)` has one Star; CURRENT_DATE and its kin have no arguments."""

    name: str  # lower case, without pg_catalog
    arguments: tuple[Expression, ...]
    position: int


@dataclass(frozen=True, slots=True)
class Subquery:
    """A subquery, from its opening bracket to `end`. Its query is a block of its own."""

    position: int
    end: int
    is_list: bool = False  # after IN, ANY or ALL; else it is scalar


@dataclass(frozen=True, slots=True)
class Opaque:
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
