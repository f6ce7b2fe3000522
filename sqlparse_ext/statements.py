"""Statements, typed. Positions are as in `expressions`."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from sqlparse_ext.expressions import Expression, Name, TypeName


class Span(NamedTuple):
    """A node's text is `sql[start:end]`."""

    start: int
    end: int


_NOWHERE = Span(0, 0)


@dataclass(frozen=True, slots=True)
class Command:
    """What a statement asks for. Each kind of statement is a subclass."""


@dataclass(frozen=True, slots=True)
class Statement:
    command: Command
    text: str  # as the user wrote it, without the semicolon
    position: int
    parameter_count: int  # the highest $n, or the number of ? marks
    searches: tuple[Select, ...] = ()  # each SELECT with HYBRID or options, at any depth


@dataclass(frozen=True, slots=True)
class Unsupported(Command):
    """Valid PostgreSQL that has no typed form here."""

    description: str  # "CREATE FUNCTION"


# Queries


@dataclass(frozen=True, slots=True)
class Table:
    qualifiers: tuple[Name, ...]  # [database,] schema
    name: Name
    alias: Name | None
    partitions: tuple[Name, ...]
    position: int
    span: Span = _NOWHERE  # with its alias and partitions


@dataclass(frozen=True, slots=True)
class Target:
    expression: Expression
    alias: str | None
    span: Span = _NOWHERE  # with its alias


@dataclass(frozen=True, slots=True)
class SortKey:
    expression: Expression
    descending: bool
    nulls_first: bool | None


@dataclass(frozen=True, slots=True)
class Option:
    name: Name
    value: Expression  # a bare word reads as a string


@dataclass(frozen=True, slots=True)
class Branch:
    distance: Expression  # field operator query
    where: Expression | None
    limit: Expression | None
    options: tuple[Option, ...]
    position: int
    where_span: Span | None = None


@dataclass(frozen=True, slots=True)
class Hybrid:
    branches: tuple[Branch, ...]
    position: int


@dataclass(frozen=True, slots=True)
class Select:
    """A SELECT over at most one table, with no clause but these."""

    targets: tuple[Target, ...]
    table: Table | None
    where: Expression | None
    order: tuple[SortKey, ...]
    hybrid: Hybrid | None
    limit: Expression | None  # LIMIT ALL reads as LIMIT NULL
    offset: Expression | None
    options: tuple[Option, ...]
    position: int
    span: Span = _NOWHERE
    where_span: Span | None = None


@dataclass(frozen=True, slots=True)
class Query(Command):
    """Any SELECT, VALUES or TABLE."""

    select: Select | None  # None if it has a join, GROUP BY, a CTE, ...


@dataclass(frozen=True, slots=True)
class CreateTemporary(Command):
    """Makes a temporary table or sequence."""


@dataclass(frozen=True, slots=True)
class CopyOption:
    name: str
    value: str | tuple[str, ...] | None  # a tuple of columns, or "*" for all
    position: int


@dataclass(frozen=True, slots=True)
class CopyTo(Command):
    query: str  # a SELECT
    position: int | None  # of the query, if the user wrote it
    options: tuple[CopyOption, ...]


# The session


@dataclass(frozen=True, slots=True)
class Set(Command):
    """SET and RESET. SET TIME ZONE, SET TRANSACTION and the like read as their settings."""

    assignments: tuple[tuple[str, tuple[str, ...] | None], ...]  # no values: back to the default
    local: bool
    tag: Literal["SET", "RESET"]


@dataclass(frozen=True, slots=True)
class ResetAll(Command):
    pass


@dataclass(frozen=True, slots=True)
class Show(Command):
    name: str  # "all" for SHOW ALL


@dataclass(frozen=True, slots=True)
class Begin(Command):
    settings: tuple[tuple[str, str], ...]  # ("transaction_read_only", "on")
    tag: Literal["BEGIN", "START TRANSACTION"]


@dataclass(frozen=True, slots=True)
class End(Command):
    commit: bool
    chain: bool


@dataclass(frozen=True, slots=True)
class Savepoint(Command):
    action: Literal["define", "release", "rollback"]
    name: str


@dataclass(frozen=True, slots=True)
class Discard(Command):
    target: Literal["ALL", "PLANS", "SEQUENCES", "TEMP"]


@dataclass(frozen=True, slots=True)
class Unlisten(Command):
    pass


@dataclass(frozen=True, slots=True)
class Prepare(Command):
    name: str
    types: tuple[TypeName, ...]
    statement: Statement


@dataclass(frozen=True, slots=True)
class Execute(Command):
    name: str
    arguments: tuple[Expression, ...]
    spans: tuple[Span, ...] = field(default=(), compare=False)  # of the arguments


@dataclass(frozen=True, slots=True)
class Deallocate(Command):
    name: str | None  # None for ALL


@dataclass(frozen=True, slots=True)
class Declare(Command):
    name: str
    statement: Statement
    hold: bool
    binary: bool
    scroll: bool


@dataclass(frozen=True, slots=True)
class Fetch(Command):
    name: str
    direction: Literal["forward", "backward", "absolute", "relative"]
    count: int | None  # None for ALL
    move: bool


@dataclass(frozen=True, slots=True)
class Close(Command):
    name: str | None  # None for ALL
