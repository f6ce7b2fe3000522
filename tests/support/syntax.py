"""Short ways to parse, and a compact notation for typed expressions."""

import pytest
from msgspec import Struct

from sqlparse_ext import ParseError, parse
from sqlparse_ext import expressions as ex
from sqlparse_ext.statements import Target

_PLACES = ("position", "span", "where_span", "end")


def command(sql):
    (statement,) = parse(sql)
    return statement.command


def refusal(sql):
    with pytest.raises(ParseError) as caught:
        parse(sql)
    return caught.value


def sketch(node):
    """A node without its positions: `Operation(=, a, integer:1)`."""
    match node:
        case ex.Name():
            return f'"{node.text}"' if node.quoted else node.text
        case ex.Constant():
            return f"{node.kind.name.lower()}:{node.text}"
        case ex.Parameter():
            return f"${node.number}"
        case ex.Column():
            return ".".join(map(sketch, (*node.qualifiers, node.name)))
        case tuple():
            return f"[{', '.join(map(sketch, node))}]"
    if not isinstance(node, Struct):
        return str(node)
    names = [name for name in node.__struct_fields__ if name not in _PLACES]
    if isinstance(node, Target):
        names.remove("name")
    return f"{type(node).__name__}({', '.join(sketch(getattr(node, name)) for name in names)})"
