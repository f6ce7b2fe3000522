"""Collections as the relations that mirror them, and the SQL from one version to the next. Pure."""

import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from proxy.catalog.schema import Collection, Field, identifier
from proxy.catalog.views import View, is_view, view_of
from proxy.companion.quoting import claim, literal
from proxy.pgtypes.base import Style

TypeNames = Mapping[tuple[int, int], str]  # by OID and modifier

_SYSTEM_COLUMNS = ("tableoid", "ctid", "xmin", "xmax", "cmin", "cmax")
_IDENTITIES: dict[str | None, str] = {"always": "a", "by default": "d"}
_OIDS = range(1 << 30, 1 << 31)  # far above PostgreSQL's own, and positive as a Java int


@dataclass(frozen=True, slots=True)
class MirrorColumn:
    name: str  # quoted, like every name below
    type: str
    nullable: bool
    default: str
    comment: str
    generated: str = ""
    identity: str = ""  # as in pg_attribute


@dataclass(frozen=True, slots=True)
class Index:
    name: str
    column: str
    method: str = ""  # none for the primary key
    operator_class: str = ""
    options: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class Relation:
    name: str
    columns: tuple[MirrorColumn, ...]
    comment: str
    indexes: tuple[Index, ...] = ()
    query: str | None = None  # of a view
    text: str = ""  # what a user's view is shown as

    @property
    def kind(self) -> str:
        return "VIEW" if self.query else "TABLE"

    @property
    def path(self) -> str:
        return f"public.{self.name}"


def usual_oid(name: str) -> int:
    """The OID of a collection's mirror in every companion, unless another has drawn the same."""
    return _OIDS[zlib.crc32(name.encode()) % len(_OIDS)]


def column_names(collection: Collection) -> list[str]:
    """Each field's name in the mirror: cut to 63 bytes, and numbered if it clashes (`xmin_1`)."""
    taken = set(_SYSTEM_COLUMNS)
    return [claim(field.name, taken) for field in collection.fields]


def design(collections: Sequence[Collection], types: TypeNames) -> dict[str, Relation]:
    """The relations of one database, by the name of their collection."""
    ordered = sorted(collections, key=lambda each: each.name)
    taken: set[str] = set()
    names = {each.name: identifier(claim(each.name, taken)) for each in ordered}
    relations = {}
    for each in ordered:
        if is_view(each):
            relations[each.name] = _view(names[each.name], view_of(each), types)
            continue
        fields = dict(zip(map(identifier, column_names(each)), each.fields, strict=True))
        columns = tuple(_column(name, field, each, types) for name, field in fields.items())
        if each.name != each.real_name and each.real_name in names:
            query = f"SELECT {', '.join(fields)} FROM public.{names[each.real_name]}"
            relations[each.name] = Relation(names[each.name], columns, each.comment, query=query)
        else:
            indexes = tuple(_indexes(each.name, each.key_name, fields, taken))
            relations[each.name] = Relation(names[each.name], columns, each.comment, indexes)
    return relations


def can_become(old: Relation, new: Relation) -> bool:
    """Whether a change can be made in place: to indexes and comments, or by adding columns."""
    was, now = ([replace(c, comment="") for c in each.columns] for each in (old, new))
    return (old.name, old.kind) == (new.name, new.kind) and now[: len(was)] == was


def drop(relation: Relation) -> str:
    return f"DROP {relation.kind} IF EXISTS {relation.path} CASCADE"


def draft(new: Relation) -> str:
    """Make a relation where users do not look. `publish` has to follow, after a commit."""
    body = "AS SELECT" if new.query else f"({', '.join(map(_definition, new.columns))})"
    path = f"information_schema.{_draft_name(new)}"
    return f"DROP {new.kind} IF EXISTS {path}; CREATE {new.kind} {path} {body}"


def publish(new: Relation, oid: int, *, is_preview: bool = False) -> Iterator[str]:
    name = _draft_name(new)
    yield f"CALL pgmilvus_renumber('information_schema.{name}', {oid:d}, {is_preview})"
    yield f"ALTER {new.kind} information_schema.{name} SET SCHEMA public"
    yield f"ALTER {new.kind} public.{name} RENAME TO {new.name}"


def change(old: Relation | None, new: Relation) -> Iterator[str]:
    if new.query:
        yield f"CREATE OR REPLACE VIEW {new.path} AS {new.query}"
        yield f'COMMENT ON RULE "_RETURN" ON {new.path} IS {literal(new.text)}'
    else:
        yield from _change_table(old, new)
    yield f"GRANT SELECT{'' if new.text else ', INSERT, UPDATE, DELETE'} ON {new.path} TO PUBLIC"
    yield f"COMMENT ON {new.kind} {new.path} IS {literal(new.comment)}"
    for column in new.columns:
        if old or column.comment:
            yield f"COMMENT ON COLUMN {new.path}.{column.name} IS {literal(column.comment)}"


def mark_empty(table: Relation, rows: int) -> str:
    """Set the row estimate, and mark the table as holding no data.

    The mark is meant for materialized views, but every scan checks it, and EXPLAIN does not.
    """
    return (
        f"UPDATE pg_class SET relispopulated = false, reltuples = {rows:d}"
        f" WHERE oid = {literal(table.path)}::regclass"
        f" AND (relispopulated OR reltuples <> ({rows:d})::real)"
    )


def _draft_name(relation: Relation) -> str:
    return f'"draft of a {relation.kind}"'  # no collection can have such a name


def _view(name: str, view: View, types: TypeNames) -> Relation:
    columns = tuple(
        MirrorColumn(identifier(each.name), types[each.type_oid, each.modifier], True, "", "")
        for each in view.columns
    )
    nulls = ", ".join(f"NULL::{each.type} AS {each.name}" for each in columns)
    query = f"SELECT {nulls} WHERE pgmilvus_refuse_view()"
    return Relation(name, columns, "", query=query, text=view.text)


def _column(name: str, field: Field, table: Collection, types: TypeNames) -> MirrorColumn:
    return MirrorColumn(
        name,
        types[field.type.oid, field.modifier],
        (field.nullable_in_sql or not field.readable) and not field.primary,
        _default(field, table),
        field.comment,
        _generated(field, table),
        _IDENTITIES.get(field.sequence, ""),
    )


def _generated(field: Field, table: Collection) -> str:
    def column(name: str) -> str:
        return identifier(column_names(table)[[each.name for each in table.fields].index(name)])

    if made := field.embedding:
        parts = (each.sql(column, literal) for each in made.source)
        return f"embed({' || '.join(parts)}, {literal(made.model)})"
    if field.function and field.function.kind == "BM25" and field.type.name == "jsonb":
        return f"bm25({column(field.function.source)})"
    return ""


def _default(field: Field, table: Collection) -> str:
    if field.auto_id:
        return "auto_id()"
    if field.sequence == "serial":  # drivers know a serial column by this call
        return f"nextval({literal(f'{table.real_name}_{field.name}_seq')}::text)"
    if field.default_call in ("now", "gen_random_uuid"):
        return f"{field.default_call}()"
    if field.default is None:
        return ""
    return literal(field.type.output(field.default, Style()).decode())


def _indexes(table: str, key: str, fields: Mapping[str, Field], taken: set[str]) -> Iterator[Index]:
    for column, field in fields.items():
        if field.primary:
            yield Index(identifier(claim(key or f"{table}_pkey", taken)), column)
        if index := field.index:
            # Milvus names an index after its field, and needs it unique only in its collection.
            name = f"{table}_{field.name}_idx" if index.name in ("", field.name) else index.name
            name = f"{table}_{name}" if name in taken else name
            family = "sparsevec" if field.type.name == "jsonb" else field.type.name
            yield Index(
                identifier(claim(name, taken)),
                column,
                index.method.lower() or "autoindex",
                f"{family}_{index.metric.lower()}_ops" if index.metric else "",
                tuple(f"{key}={value}" for key, value in index.options.items()),
            )


def _change_table(old: Relation | None, new: Relation) -> Iterator[str]:
    alter = f"ALTER TABLE {new.path}"
    if old is None:
        yield f"CALL pgmilvus_refuse_writes({literal(new.path)})"
    else:
        for index in old.indexes:
            if index not in new.indexes:
                key = f"{alter} DROP CONSTRAINT {index.name}"
                yield f"DROP INDEX public.{index.name}" if index.method else key
        yield from (f"{alter} ADD {_definition(c)}" for c in new.columns[len(old.columns) :])
    for number, column in enumerate(new.columns, 1):
        if column.identity:  # with no sequence: the counter is in Milvus
            yield (
                f"UPDATE pg_attribute SET attidentity = '{column.identity}'"
                f" WHERE attrelid = {literal(new.path)}::regclass AND attnum = {number}"
            )
    for index in new.indexes:
        if old is None or index not in old.indexes:
            yield from _create_index(new.path, index)


def _definition(column: MirrorColumn) -> str:
    default = column.default and f"DEFAULT {column.default}"
    if column.generated:
        default = f"GENERATED ALWAYS AS ({column.generated}) STORED"
    return f"{column.name} {column.type} {default} {'' if column.nullable else 'NOT NULL'}"


def _create_index(table: str, index: Index) -> Iterator[str]:
    if not index.method:
        yield f"ALTER TABLE {table} ADD CONSTRAINT {index.name} PRIMARY KEY ({index.column})"
        return
    yield f"CALL pgmilvus_index_method({literal(index.method)}, {literal(index.operator_class)})"
    key = f"{index.column} {index.operator_class and identifier(index.operator_class)}"
    yield f"CREATE INDEX {index.name} ON {table} USING {identifier(index.method)} ({key})"
    if index.options:
        yield (
            f"UPDATE pg_class SET reloptions = ARRAY[{', '.join(map(literal, index.options))}]"
            f" WHERE oid = {literal(f'public.{index.name}')}::regclass"
        )
