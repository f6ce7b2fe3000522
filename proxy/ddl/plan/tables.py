"""CREATE TABLE, and the changes that a table can take."""

from dataclasses import replace

from proxy import pgtypes as pg
from proxy.catalog.capabilities import Capabilities
from proxy.catalog.schema import DYNAMIC_FIELD, Collection, Field, Storage
from proxy.ddl.plan.columns import (
    Fields,
    checked_name,
    default_analyzer,
    embedded,
    find_column,
    generate,
    plan_column,
)
from proxy.ddl.plan.indexes import default_index
from proxy.errors import SqlError, State, cannot_keep, invalid_definition
from proxy.expressions.bindings import Bindings
from proxy.expressions.coercion import INTEGERS, STRINGS
from proxy.expressions.options import BOOLEAN, STRING, read_options
from sqlparse_ext.ddl import ColumnDefinition, Comment, CreateTable
from sqlparse_ext.expressions import Call, Name

MAX_COLUMNS = 1600  # PostgreSQL's

_TABLE_OPTIONS = {"enable_dynamic_field": BOOLEAN, "enable_match": STRING}


def plan_table(
    command: CreateTable, database: str, can: Capabilities, bindings: Bindings
) -> Collection:
    name, position = checked_name(command.table.name, "table"), command.table.position
    if len(command.columns) > MAX_COLUMNS:
        message = f"tables can have at most {MAX_COLUMNS} columns"
        raise SqlError(State.PROGRAM_LIMIT_EXCEEDED, message, position=position)
    options = read_options(command.options, _TABLE_OPTIONS)
    fields: Fields = {}
    for column in command.columns:
        if column.name.text in fields:
            message = f'column "{column.name.text}" specified more than once'
            raise SqlError(State.DUPLICATE_COLUMN, message, position=column.name.position)
        fields[column.name.text] = plan_column(column, can, bindings)
    for column in command.columns:
        if isinstance(column.generated, Call) and column.generated.name == "embed":
            fields[column.name.text] = embedded(fields, column.name.text, column.generated)
        elif column.generated:
            generate(fields, column.name.text, column.generated, can)
    _set_keys(fields, command)
    for matched in options.get("enable_match", "").replace(",", " ").split():
        _enable_match(fields, Name(matched, False, position), can)
    finished = [_finished(name, each) for each in fields.values()]
    if options.get("enable_dynamic_field"):
        finished.append(Field(DYNAMIC_FIELD, 0, pg.JSONB, Storage.JSON))
    return Collection(database, name, name, "", _numbered(finished), key_name=command.key_name)


def add_column(
    table: Collection, column: ColumnDefinition, can: Capabilities, bindings: Bindings
) -> Collection:
    position = column.name.position
    if any(each.name == column.name.text for each in table.fields):
        message = f'column "{column.name.text}" of relation "{table.name}" already exists'
        raise SqlError(State.DUPLICATE_COLUMN, message, position=position)
    hint = "Create a table that has it, fill that with INSERT ... SELECT, and rename it."
    if not can.adds_fields:
        raise cannot_keep("this Milvus cannot add a column", position, hint)
    field = plan_column(column, can, bindings)
    if field.storage.is_vector or column.generated or not field.nullable:
        raise cannot_keep("Milvus can add only a nullable scalar column", position, hint)
    # The rows that are there get the default only if Milvus holds it.
    stored = field.default is not None
    if field.default_call or (stored and not field.storage.row.is_plain):
        raise cannot_keep("Milvus cannot give this default to existing rows", position, hint)
    fields = list(table.fields)
    fields.insert(len(fields) - table.has_dynamic_fields, replace(field, stored_default=stored))
    return replace(table, fields=_numbered(fields))


def comment(table: Collection, command: Comment) -> Collection:
    if command.column is None:
        return replace(table, comment=command.text)
    return table.having(replace(table_column(table, command.column), comment=command.text))


def table_column(table: Collection, name: Name) -> Field:
    return find_column({each.name: each for each in table.declared_fields}, name)


def _set_keys(fields: Fields, command: CreateTable) -> None:
    if not command.keys:
        hint = "Add a column such as id bigserial PRIMARY KEY."
        raise cannot_keep("Milvus needs a primary key in each table", command.table.position, hint)
    name, *more = command.keys
    if more:
        message = f'multiple primary keys for table "{command.table.name.text}" are not allowed'
        raise invalid_definition(message, more[0].position)
    key = replace(_as_key(fields, name, "primary key"), primary=True, nullable=False)
    fields[key.name] = key
    for unique in command.unique:
        if not find_column(fields, unique).primary:
            hint = "Make the column the primary key, or leave UNIQUE out."
            raise cannot_keep("only the primary key is unique in Milvus", unique.position, hint)
    if written := command.partition_key:
        field = _as_key(fields, written, "partition key")
        if field.primary or field.nullable:
            message = "a partition key must be NOT NULL, and cannot be the primary key"
            raise cannot_keep(message, written.position)
        fields[field.name] = replace(field, partition_key=True)


def _as_key(fields: Fields, name: Name, kind: str) -> Field:
    field = find_column(fields, name)
    if field.type in INTEGERS:
        return replace(field, storage=Storage.INT64)
    if field.storage is not Storage.VARCHAR:
        message = f"a {kind} of type {field.type.label} is not supported"
        raise cannot_keep(message, name.position, "Use an integer, text or uuid.")
    return field


def _enable_match(fields: Fields, name: Name, can: Capabilities) -> None:
    field = find_column(fields, name)
    if field.type not in STRINGS:
        raise invalid_definition(f'enable_match names "{field.name}", not text', name.position)
    fields[field.name] = replace(
        field, text_match=True, analyzer=field.analyzer or default_analyzer(can)
    )


def _finished(table: str, field: Field) -> Field:
    # Milvus would put a default in the place of an explicit NULL, so it gets none that could.
    may_hold = field.storage.row.is_plain and not (field.nullable or field.primary)
    stored = may_hold and field.default is not None
    return replace(field, stored_default=stored, index=default_index(table, field))


def _numbered(fields: list[Field]) -> tuple[Field, ...]:
    return tuple(replace(each, number=number) for number, each in enumerate(fields, 1))
