"""Statements that change rows. Positions are as in `expressions`."""

from dataclasses import dataclass
from typing import Literal

from sqlparse_ext.expressions import Expression, Name
from sqlparse_ext.statements import Command, CopyOption, Span, Table, Target


@dataclass(frozen=True, slots=True)
class Fragment:
    """An expression, with its text for whoever cannot use the typed form."""

    expression: Expression | None  # None for DEFAULT
    span: Span


@dataclass(frozen=True, slots=True)
class Assignment:
    column: Name
    value: Fragment


@dataclass(frozen=True, slots=True)
class Change(Command):
    table: Table
    returning: tuple[Target, ...]
    prelude: Span | None  # the WITH queries before it


@dataclass(frozen=True, slots=True)
class Selection:
    """The query of an INSERT."""

    span: Span
    # Quoted literals, NULLs and parameters in its select list, by place: their column types them.
    untyped: tuple[tuple[int, Expression], ...]


@dataclass(frozen=True, slots=True)
class OnConflict:
    columns: tuple[Name, ...]
    constraint: str | None
    assignments: tuple[Assignment, ...]  # none for DO NOTHING
    where: Fragment | None
    position: int


@dataclass(frozen=True, slots=True)
class Insert(Change):
    columns: tuple[Name, ...]
    source: tuple[tuple[Fragment, ...], ...] | Selection  # DEFAULT VALUES is one row of no items
    overriding: Literal["system", "user"] | None
    conflict: OnConflict | None


@dataclass(frozen=True, slots=True)
class Modify(Change):
    """UPDATE, or with no assignments DELETE."""

    assignments: tuple[Assignment, ...]
    others: Span | None  # the tables after FROM or USING
    where: Fragment | None


@dataclass(frozen=True, slots=True)
class CopyFrom(Command):
    table: Table
    columns: tuple[Name, ...]
    options: tuple[CopyOption, ...]
