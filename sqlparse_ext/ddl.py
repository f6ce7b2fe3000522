"""Statements that define tables, indexes, views and databases, and VACUUM."""

from dataclasses import dataclass
from typing import Literal

from sqlparse_ext.expressions import Expression, Name, TypeName
from sqlparse_ext.statements import Command, Option, Statement, Table


@dataclass(frozen=True, slots=True)
class Refused(Command):
    """A definition with a clause that Milvus cannot keep."""

    clause: str  # "a CHECK constraint"
    position: int
    hint: str | None


@dataclass(frozen=True, slots=True)
class ColumnDefinition:
    name: Name
    type: TypeName
    nullable: bool | None = None  # None where neither NULL nor NOT NULL is written
    default: Expression | None = None
    identity: Literal["by default", "always"] | None = None
    generated: Expression | None = None


@dataclass(frozen=True, slots=True)
class CreateTable(Command):
    table: Table
    columns: tuple[ColumnDefinition, ...]
    keys: tuple[Name, ...]  # the column of each PRIMARY KEY clause
    unique: tuple[Name, ...]
    partition_key: Name | None
    options: tuple[Option, ...]
    if_not_exists: bool
    key_name: str = ""  # of the PRIMARY KEY constraint


@dataclass(frozen=True, slots=True)
class DropTable(Command):
    tables: tuple[Table, ...]
    if_exists: bool
    cascade: bool


@dataclass(frozen=True, slots=True)
class Truncate(Command):
    tables: tuple[Table, ...]
    restart_identity: bool


@dataclass(frozen=True, slots=True)
class RenameTable(Command):
    table: Table
    name: Name
    if_exists: bool


@dataclass(frozen=True, slots=True)
class AddColumn(Command):
    table: Table
    column: ColumnDefinition
    if_exists: bool  # the table
    if_not_exists: bool  # the column


@dataclass(frozen=True, slots=True)
class Comment(Command):
    table: Table
    column: Name | None
    text: str


@dataclass(frozen=True, slots=True)
class CreateIndex(Command):
    table: Table
    name: str | None
    method: str
    column: Name
    operator_class: str | None
    options: tuple[Option, ...]
    if_not_exists: bool
    concurrently: bool


@dataclass(frozen=True, slots=True)
class DropIndex(Command):
    indexes: tuple[Table, ...]  # an index is named as a table is
    if_exists: bool
    concurrently: bool


@dataclass(frozen=True, slots=True)
class Reindex(Command):
    name: Table | None  # None for a whole schema or database
    is_index: bool


@dataclass(frozen=True, slots=True)
class RestartSequence(Command):
    name: str
    value: int


@dataclass(frozen=True, slots=True)
class CreateExtension(Command):
    name: str


@dataclass(frozen=True, slots=True)
class CreateDatabase(Command):
    name: Name


@dataclass(frozen=True, slots=True)
class DropDatabase(Command):
    name: Name
    if_exists: bool
    force: bool


@dataclass(frozen=True, slots=True)
class CreateView(Command):
    table: Table
    columns: tuple[str, ...]
    query: Statement
    or_replace: bool


@dataclass(frozen=True, slots=True)
class DropView(Command):
    tables: tuple[Table, ...]
    if_exists: bool
    cascade: bool


@dataclass(frozen=True, slots=True)
class Vacuum(Command):
    verb: str  # VACUUM or ANALYZE
    tables: tuple[Table, ...]
