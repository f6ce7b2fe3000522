"""pglast's expressions as typed nodes. What has no typed form reads as Opaque."""

import re
from collections.abc import Callable

from sqlparse_ext import expressions as ex
from sqlparse_ext import parse_query
from sqlparse_ext.errors import LIMIT_EXCEEDED, SYNTAX_ERROR, ParseError, too_deep
from sqlparse_ext.expressions import ConstantKind, Expression
from sqlparse_ext.lexer import NUMBER
from sqlparse_ext.limits import MAX_DEPTH, MAX_RADIX_DIGITS
from sqlparse_ext.reader import Reader, strings, unwrap
from sqlparse_ext.source import Node

_SIGNED_NUMBER = re.compile(f"-?{NUMBER}")
_RADIX_PREFIXES = ("0x", "0o", "0b")
_BIT_STRING = re.compile("b[01]*|x[0-9a-fA-F]*")
_BARE_KINDS = {"list": ConstantKind.LIST, "map": ConstantKind.MAP}
_OWN_SCHEMAS: tuple[list[str], ...] = ([], ["pg_catalog"], ["public"])
_TRUTH_VALUES = {"TRUE": True, "FALSE": False, "UNKNOWN": None, "NULL": None}
_CALL_CLAUSES = {
    "over": "a window function",
    "agg_distinct": "an aggregate with DISTINCT",
    "agg_filter": "an aggregate with FILTER",
    "agg_order": "an aggregate with ORDER BY",
    "func_variadic": "VARIADIC",
}
_DESCRIPTIONS = {
    "AEXPR_NULLIF": "NULLIF",
    "AEXPR_SIMILAR": "SIMILAR TO",
    "CaseExpr": "CASE",
    "CollateClause": "COLLATE",
    "GroupingFunc": "GROUPING",
    "MinMaxExpr": "GREATEST or LEAST",
    "NamedArgExpr": "a named argument",
    "RowExpr": "a row constructor",
    "SetToDefault": "DEFAULT",
}


def read_expression(reader: Reader, node: Node) -> Expression:
    kind, fields = unwrap(node)
    position = reader.position(fields)
    if reader.depth >= MAX_DEPTH:
        raise too_deep(position)
    if kind not in _READERS:
        return _opaque(kind, position)
    reader.depth += 1
    expression = _READERS[kind](reader, fields, position)
    reader.depth -= 1
    return expression


def read_expressions(reader: Reader, nodes: list[Node]) -> tuple[Expression, ...]:
    return tuple([read_expression(reader, node) for node in nodes])


def read_optional(reader: Reader, node: Node | None) -> Expression | None:
    return None if node is None else read_expression(reader, node)


def read_type(reader: Reader, fields: Node) -> ex.TypeName | None:
    """None for a type that TypeName cannot carry."""
    name = _unqualified(fields["names"])
    modifiers = [node.get("A_Const", {}).get("ival") for node in fields.get("typmods", ())]
    # The modifier of `interval '1' day` is a mask of fields, which changes what the string means.
    if name is None or None in modifiers or "setof" in fields or (name == "interval" and modifiers):
        return None
    values = tuple(modifier.get("ival", 0) for modifier in modifiers)
    return ex.TypeName(name, values, "arrayBounds" in fields, reader.position(fields))


def _opaque(kind: str, position: int) -> ex.Opaque:
    return ex.Opaque(_DESCRIPTIONS.get(kind, "this expression"), position)


def _unqualified(nodes: list[Node]) -> str | None:
    *schema, name = strings(nodes)
    return name if schema in _OWN_SCHEMAS else None


def _constant(reader: Reader, fields: Node, position: int) -> Expression:
    if "ival" in fields:
        return ex.Constant(ConstantKind.INTEGER, str(fields["ival"].get("ival", 0)), position)
    if "fval" in fields:
        return _long_number(fields["fval"]["fval"].replace("_", ""), position)
    if "sval" in fields:
        kind, text = ConstantKind.STRING, fields["sval"]["sval"]
        if text.startswith(("[", "{")):
            kind = _BARE_KINDS.get(reader.tokens[reader.index(fields)].kind, kind)
        return ex.Constant(kind, text, position)
    if "boolval" in fields:
        return ex.Constant(ConstantKind.BOOLEAN, "true" if fields["boolval"] else "false", position)
    if "bsval" in fields:
        return _bits(fields["bsval"]["bsval"], position)
    return ex.Constant(ConstantKind.NULL, "", position)


def _long_number(text: str, position: int) -> ex.Constant:
    if text.lstrip("-")[:2].lower() in _RADIX_PREFIXES:
        if len(text) > MAX_RADIX_DIGITS:
            message = f"a non-decimal integer can have at most {MAX_RADIX_DIGITS} digits"
            raise ParseError(LIMIT_EXCEEDED, message, position)
        text = str(int(text, 0))
    return _number(text, position)


def _number(text: str, position: int) -> ex.Constant:
    is_integer = "." not in text and text.lstrip("-").isdigit()
    return ex.Constant(ConstantKind.INTEGER if is_integer else ConstantKind.DECIMAL, text, position)


def _bits(text: str, position: int) -> ex.Constant:
    if not _BIT_STRING.fullmatch(text):
        raise ParseError(SYNTAX_ERROR, "invalid digit in a bit string", position)
    digits = text[1:]
    if text[0] == "x" and digits:
        digits = format(int(digits, 16), f"0{4 * len(digits)}b")
    return ex.Constant(ConstantKind.BITS, digits, position)


def _parameter(reader: Reader, fields: Node, position: int) -> Expression:
    return ex.Parameter(fields["number"], position)


def _column(reader: Reader, fields: Node, position: int) -> Expression:
    parts = fields["fields"]
    is_star = "A_Star" in parts[-1]
    names, _ = reader.dotted_name(reader.index(fields), strings(parts[:-1] if is_star else parts))
    return ex.Star(names, position) if is_star else ex.Column(names[:-1], names[-1], position)


def _cast(reader: Reader, fields: Node, position: int) -> Expression:
    position = reader.position(fields, reader.position(fields["typeName"]))
    if (target := read_type(reader, fields["typeName"])) is None:
        return ex.Opaque("a cast to this type", position)
    return ex.Cast(read_expression(reader, fields["arg"]), target, position)


def _operation(reader: Reader, fields: Node, position: int) -> Expression:
    kind, operator = fields["kind"], _unqualified(fields["name"])
    if operator is None or kind in _DESCRIPTIONS:
        return _opaque(kind, position)
    left = read_optional(reader, fields.get("lexpr"))
    if left is not None and "List" in fields["rexpr"]:
        items = read_expressions(reader, fields["rexpr"]["List"]["items"])
        if kind == "AEXPR_IN":
            return ex.InList(left, items, operator == "<>", position)
        return ex.Between(left, items[0], items[1], "NOT" in kind, "SYM" in kind, position)
    right = read_expression(reader, fields["rexpr"])
    if left is not None and kind in ("AEXPR_OP_ANY", "AEXPR_OP_ALL"):
        return ex.Quantified(operator, "any" if "ANY" in kind else "all", left, right, position)
    if left is not None and kind in ("AEXPR_DISTINCT", "AEXPR_NOT_DISTINCT"):
        return ex.DistinctFrom(left, right, "NOT" in kind, position)
    return ex.Operation(operator, left, right, position)


def _logical(reader: Reader, fields: Node, position: int) -> Expression:
    operands = read_expressions(reader, fields["args"])
    if fields["boolop"] == "NOT_EXPR":
        return ex.Not(operands[0], position)
    return ex.Logical("and" if fields["boolop"] == "AND_EXPR" else "or", operands, position)


def _is(reader: Reader, fields: Node, position: int) -> Expression:
    words = (fields.get("nulltesttype") or fields["booltesttype"]).split("_")
    operand = read_expression(reader, fields["arg"])
    return ex.Is(operand, _TRUTH_VALUES[words[-1]], "NOT" in words, position)


def _array(reader: Reader, fields: Node, position: int) -> Expression:
    if "elements" in fields:
        return ex.Array(read_expressions(reader, fields["elements"]), position)
    token = reader.tokens[reader.index(fields) + 1]
    if token.kind != "numbers":
        return ex.Array((), position)
    numbers = _SIGNED_NUMBER.finditer(reader.sql, token.start, token.end)
    return ex.Array(tuple([_number(found[0], found.start()) for found in numbers]), position)


def _subscripts(reader: Reader, fields: Node, position: int) -> Expression:
    steps = [step.get("A_Indices") for step in fields["indirection"]]
    reader.depth += len(steps) - 1
    result = read_expression(reader, fields["arg"])
    if all(step and "is_slice" not in step for step in steps):
        for step in steps:
            result = ex.Subscript(result, read_expression(reader, step["uidx"]), result.position)
    else:
        result = ex.Opaque("a slice or a field selection", result.position)
    reader.depth -= len(steps) - 1
    return result


def _call(reader: Reader, fields: Node, position: int) -> Expression:
    for clause, description in _CALL_CLAUSES.items():
        if clause in fields:
            return ex.Opaque(description, position)
    if (name := _unqualified(fields["funcname"])) is None:
        return ex.Opaque("a function of another schema", position)
    if "agg_star" in fields:
        _, opener = reader.dotted_name(reader.index(fields), strings(fields["funcname"]))
        return ex.Call(name, (ex.Star((), reader.tokens[opener + 1].start),), position)
    return ex.Call(name, read_expressions(reader, fields.get("args", [])), position)


def _coalesce(reader: Reader, fields: Node, position: int) -> Expression:
    return ex.Call("coalesce", read_expressions(reader, fields["args"]), position)


def _value_function(reader: Reader, fields: Node, position: int) -> Expression:
    name = fields["op"].removeprefix("SVFOP_")
    if name.endswith("_N"):
        return ex.Opaque(f"{name.removesuffix('_N')} with a precision", position)
    return ex.Call(name.lower(), (), position)


def _subquery(reader: Reader, fields: Node, position: int) -> Expression:
    if fields["subLinkType"] != "EXPR_SUBLINK":
        return ex.Opaque("a subquery", position)
    reader.depth += 1  # its SELECT is a level too
    query = parse_query.read_query(reader, fields["subselect"]["SelectStmt"])
    reader.depth -= 1
    return ex.Subquery(query, position)


_READERS: dict[str, Callable[[Reader, Node, int], Expression]] = {
    "A_ArrayExpr": _array,
    "A_Const": _constant,
    "A_Expr": _operation,
    "A_Indirection": _subscripts,
    "BoolExpr": _logical,
    "BooleanTest": _is,
    "CoalesceExpr": _coalesce,
    "ColumnRef": _column,
    "FuncCall": _call,
    "NullTest": _is,
    "ParamRef": _parameter,
    "SQLValueFunction": _value_function,
    "SubLink": _subquery,
    "TypeCast": _cast,
}
