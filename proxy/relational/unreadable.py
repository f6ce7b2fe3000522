"""BM25 columns, which the catalog lists but Milvus does not hand out.

Tools write `*` out from the catalog, and need a result of that shape. So a select list that names
all the other columns of a table gets NULL for such a one. Anywhere else it is refused.
"""

from collections.abc import Iterator

from proxy.catalog.schema import identifier
from proxy.relational.names import Names
from proxy.relational.text import Edit, covers, name_end, type_name
from sqlparse_ext.expressions import Column
from sqlparse_ext.outline import Item
from sqlparse_ext.statements import Span


def blanks(names: Names) -> Iterator[Edit]:
    for item, stored in names.stored.items():
        # Not a field of an unknown type: NULL would stand in for the user's own data.
        unreadable = [f for f in stored.collection.fields if f.function and not f.readable]
        if not unreadable or not stored.fields.keys() <= _named(names, item):
            continue
        types = {each.name: type_name(each.type) for each in unreadable}
        for target in item.block.targets:
            column = target.expression
            if isinstance(column, Column) and column.name.text in types and _is_of(column, item):
                name = column.name.text
                alias = "" if target.alias else f" AS {identifier(name)}"
                yield Span(column.position, name_end(column.name)), f"NULL::{types[name]}{alias}"


def _named(names: Names, item: Item) -> set[str]:
    """Also inside expressions, as some tools cast or shorten what they read."""
    listed = [each.span for each in item.block.targets]
    return {
        each.name.text
        for _, each in names.references(item)
        if isinstance(each, Column) and covers(listed, each.position)
    }


def _is_of(column: Column, item: Item) -> bool:
    if column.qualifiers:
        return column.qualifiers[-1].text == item.alias
    return len(item.block.items) == 1
