"""Names in a subquery that PostgreSQL would miss in its tables, and find in an outer query."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from proxy.catalog.scope import SCORES
from proxy.errors import SqlError, State
from proxy.relational.names import Names, Origin
from proxy.relational.spelling import find_among
from proxy.relational.text import covers
from sqlparse_ext.expressions import Column, Star
from sqlparse_ext.outline import Block, Item
from sqlparse_ext.statements import Span


class _Doubt(NamedTuple):
    """A name that is no column of `level` as it is spelt, but that `level` could answer to."""

    column: Column
    level: Sequence[Item]
    inner: Sequence[Item]  # those of `level` and of the levels inside it
    outer: Sequence[Item]


def find_ahead(names: Names) -> dict[int, Origin]:
    """The names that are certain to mean a field of another case, or a dynamic key."""
    found = {}
    for column, level, inner, outer in _doubts(names):
        owners = [each for each in level if _has_alike(names, each, column)]
        if not all(names.headings[each].is_certain for each in inner):
            continue
        if owners and all(each in names.stored and not each.column_aliases for each in owners):
            found[column.position] = find_among(names, owners, column)
        elif any(_answers_to(names, each, column) for each in outer):
            raise _ambiguous(column)
    for block in names.outline.blocks:  # `t.count` would call a function on the row
        for each in block.references:
            if isinstance(each, Column) and (item := _owner_of_key(names, block, each)):
                found[each.position] = find_among(names, [item], each)
    return {position: origin for position, origin in found.items() if origin}


def check_captures(names: Names, unseen: Sequence[Span]) -> None:
    """PostgreSQL has found every name, but for the `unseen`. Refuse what it may have mistaken."""
    for column, _, _, outer in _doubts(names):
        if column.position in names.lenient or covers(unseen, column.position):
            continue
        if names.outline.changed or any(
            _answers_to(names, each, column) or not names.headings[each].is_certain
            for each in outer
        ):
            raise _ambiguous(column)


def _doubts(names: Names) -> Iterator[_Doubt]:
    for block in (each for each in names.outline.blocks if each.sees_outside):
        levels = list(block.scopes())
        for column in _bare_names(block):
            name, inner = column.name.text, list[Item]()
            for depth, level in enumerate(levels[:-1], 1):
                inner += level
                if any(name in names.headings[e].known or name == e.alias for e in level):
                    break
                if any(_has_alike(names, e, column) or _takes(names, e, name) for e in level):
                    yield _Doubt(column, level, inner, [e for each in levels[depth:] for e in each])
                    break


def _bare_names(block: Block) -> Iterator[Column]:
    """Not those that sort or group by an alias of the select list."""
    aliases = {each.alias for each in block.targets}
    keys = {each.position for each in (*block.group, *(key.expression for key in block.order))}
    for each in block.references:
        if isinstance(each, Star) or each.qualifiers or each.position < 0:
            continue
        if not (each.position in keys and each.name.text in aliases):
            yield each


def _has_alike(names: Names, item: Item, column: Column) -> bool:
    return not column.name.quoted and column.name.text in names.headings[item].folded


def _answers_to(names: Names, item: Item, column: Column) -> bool:
    name = column.name.text
    is_known = name == item.alias or name in names.headings[item].known
    return is_known or _has_alike(names, item, column)


def _takes(names: Names, item: Item, name: str) -> bool:
    """As a dynamic key."""
    if item not in names.stored or name in SCORES:
        return False
    collection = names.stored[item].collection
    return collection.has_dynamic_fields and all(
        each.name.lower() != name.lower() for each in collection.fields
    )


def _owner_of_key(names: Names, block: Block, column: Column) -> Item | None:
    item = block.qualifier(column)
    if item is None or item.column_aliases or _answers_to(names, item, column):
        return None
    return item if _takes(names, item, column.name.text) else None


def _ambiguous(column: Column) -> SqlError:
    return SqlError(
        State.AMBIGUOUS_COLUMN,
        f'column reference "{column.name.text}" is ambiguous',
        position=column.position,
        detail="It could be a column of an outer query, "
        "or in the subquery a dynamic key or a column in another case.",
        hint="Put the name of its table before it.",
    )
