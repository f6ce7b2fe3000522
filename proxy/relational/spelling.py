"""Column names that PostgreSQL would not find: dynamic keys, other case, a schema in front."""

from collections.abc import Iterator, Sequence

from proxy.catalog.schema import DYNAMIC_FIELD, identifier
from proxy.catalog.scope import SCHEMA, SCORES, Scope
from proxy.errors import SqlError, State
from proxy.relational.dynamic_keys import key_forms
from proxy.relational.names import Names, Origin
from proxy.relational.text import Edit, name_end
from proxy.search.outputs import require_readable
from sqlparse_ext.expressions import Column, Star
from sqlparse_ext.outline import Block, Item
from sqlparse_ext.statements import Span


def find_leniently(names: Names, position: int) -> dict[int, Origin]:
    """What the native route would take the unknown column at a position for."""
    for block, column in _references(names):
        # `respell` takes a schema away, and the error then points at the table's name.
        places = (column.position, *(each.position for each in column.qualifiers))
        if position in places and isinstance(column, Column):
            for level in block.scopes():
                if origin := find_among(names, level, column):
                    return {column.position: origin}
    return {}


def respell(names: Names) -> Iterator[Edit]:
    unaliased = {item.alias for item in names.stored if item.table and not item.table.alias}
    forms = key_forms(names)
    for block, reference in _references(names):
        qualifiers = [each.text for each in reference.qualifiers]
        if isinstance(reference, Column) and (origin := names.lenient.get(reference.position)):
            span = Span(reference.position, name_end(reference.name))
            yield span, _spelt(names, origin, forms.get(reference.position, "{0}"))
            for target in block.targets:
                if origin.field.dynamic and target.expression == reference and not target.alias:
                    yield (
                        Span(target.span.end, target.span.end),
                        f"AS {identifier(origin.field.name)}",
                    )
        elif qualifiers[-2:-1] == [SCHEMA] and qualifiers[-1] in unaliased:
            yield Span(reference.position, reference.qualifiers[-1].position), ""


def _references(names: Names) -> Iterator[tuple[Block, Column | Star]]:
    return ((block, each) for block in names.outline.blocks for each in block.references)


def find_among(names: Names, level: Sequence[Item], column: Column) -> Origin | None:
    items = [
        item
        for item in level
        if item in names.stored and all(q.text == item.alias for q in column.qualifiers[-1:])
    ]
    bare = Column((), column.name, column.position)
    scopes = {item: Scope(names.stored[item].collection, None) for item in items}
    owners: list[Item] = [item for item in items if scopes[item].find(bare)]
    if not owners and column.name.text not in SCORES:
        owners = [item for item in items if names.stored[item].collection.has_dynamic_fields]
    if len(owners) > 1:
        raise SqlError(
            State.AMBIGUOUS_COLUMN,
            f'column reference "{column.name.text}" is ambiguous',
            position=column.position,
        )
    if not owners:
        return None
    return Origin(owners[0], require_readable(scopes[owners[0]].field(bare), column.position))


def _spelt(names: Names, origin: Origin, form: str) -> str:
    table, field = identifier(origin.item.alias), origin.field
    if field.dynamic:
        key = field.name.replace("'", "''")
        return form.format(f"({table}.{identifier(DYNAMIC_FIELD)} -> '{key}')")
    return f"{table}.{identifier(names.stored[origin.item].name_of(field))}"
