"""Reads INSERT, UPDATE, DELETE and COPY."""

from collections.abc import Callable, Iterator
from typing import Literal

from sqlparse_ext import dml
from sqlparse_ext import statements as st
from sqlparse_ext.dml import Assignment, Fragment
from sqlparse_ext.errors import NOT_SUPPORTED, SYNTAX_ERROR, ParseError
from sqlparse_ext.expressions import Expression, Name
from sqlparse_ext.parse_expressions import read_expression
from sqlparse_ext.parse_query import read_table
from sqlparse_ext.reader import Node, Reader, scalar_text, strings, unwrap
from sqlparse_ext.spans import argument_spans

_OVERRIDING: dict[str, Literal["system", "user"]] = {
    "OVERRIDING_SYSTEM_VALUE": "system",
    "OVERRIDING_USER_VALUE": "user",
}
_CLAUSES = ("from", "where", "returning")


def _find(reader: Reader, index: int, *keys: str) -> int:
    """The next of these tokens outside brackets, or else the end of the statement."""
    tokens = reader.tokens
    while tokens[index].key not in keys and tokens[index].start < reader.statement.end:
        index = tokens.after(index)
    return index


def _refusal(what: str, position: int, hint: str | None = None) -> ParseError:
    return ParseError(NOT_SUPPORTED, f"{what} is not supported", position, hint)


def _fragment(reader: Reader, node: Node, span: st.Span) -> Fragment:
    return Fragment(None if "SetToDefault" in node else read_expression(reader, node), span)


def _column(reader: Reader, target: Node) -> Name:
    name = reader.name(reader.index(target), target["name"])
    if "indirection" in target:
        raise _refusal("assigning to a part of a column", name.position, "Assign the whole column.")
    return name


def _assignments(reader: Reader, targets: list[Node]) -> Iterator[Assignment]:
    for target in (each["ResTarget"] for each in targets):
        column, equals = _column(reader, target), reader.index(target) + 1
        if "MultiAssignRef" in target["val"]:
            raise _refusal("SET (a, b) = ...", column.position, "Write SET a = ..., b = ...")
        last = reader.tokens[_find(reader, equals, ",", *_CLAUSES) - 1]
        span = st.Span(reader.tokens[equals].start + 1, last.end)  # `=-` is one token
        yield Assignment(column, _fragment(reader, target["val"], span))


def _where(reader: Reader, fields: Node, index: int) -> Fragment | None:
    if (node := fields.get("whereClause")) is None:
        return None
    first = _find(reader, index, "where") + 1
    if "CurrentOfExpr" in node:
        raise _refusal("WHERE CURRENT OF", reader.tokens[first].start, "Name the row by its key.")
    return Fragment(
        read_expression(reader, node), reader.span(first, _find(reader, first, "returning"))
    )


def _returning(reader: Reader, fields: Node) -> tuple[st.Target, ...]:
    clause = fields.get("returningClause", {})
    if "options" in clause:
        raise _refusal("RETURNING WITH", reader.statement.start)
    return tuple(reader.block.targets)


def _prelude(reader: Reader, fields: Node, table: st.Table) -> st.Span | None:
    if "withClause" not in fields:
        return None
    for query in (each["CommonTableExpr"] for each in fields["withClause"]["ctes"]):
        if "SelectStmt" not in query["ctequery"]:
            raise _refusal("a WITH query that changes data", reader.position(query))
    verb = reader.tokens.index_at(table.span.start) - 1
    verb -= reader.tokens[verb].key != "update"
    return reader.span(reader.first(), verb)


def _rows(reader: Reader, rows: list[Node], index: int) -> Iterator[tuple[Fragment, ...]]:
    """The items of each row. `index` is the token of the word VALUES."""
    for row in rows:
        items = zip(row["List"]["items"], argument_spans(reader, index + 1), strict=True)
        yield tuple([_fragment(reader, node, span) for node, span in items])
        index = reader.tokens.after(index + 1)


def _untyped(reader: Reader, select: Node) -> Iterator[tuple[int, Expression]]:
    for place, target in enumerate(select.get("targetList", ())):
        node = target["ResTarget"]["val"]
        kind, fields = unwrap(node)
        if kind == "ColumnRef" and "A_Star" in fields["fields"][-1]:
            return
        if kind == "ParamRef" or (kind == "A_Const" and fields.keys() & {"sval", "isnull"}):
            yield place, read_expression(reader, node)


def _conflict(reader: Reader, fields: Node) -> dml.OnConflict:
    position, infer = reader.position(fields), fields.get("infer", {})
    names = [each["IndexElem"].get("name") for each in infer.get("indexElems", ())]
    if fields["action"] == "ONCONFLICT_UPDATE" and not infer:
        message = "ON CONFLICT DO UPDATE requires inference specification or constraint name"
        raise ParseError(SYNTAX_ERROR, message, position, "For example, ON CONFLICT (column_name).")
    if None in names:
        raise _refusal("an expression after ON CONFLICT", position, "Name the primary key.")
    return dml.OnConflict(
        read_names(reader, reader.index(infer), names) if names else (),
        infer.get("conname"),
        tuple(_assignments(reader, fields.get("targetList", []))),
        _where(reader, fields, _find(reader, reader.index(fields), "do")),
        position,
    )


def read_names(reader: Reader, index: int, parsed: list[str]) -> tuple[Name, ...]:
    """The names in the brackets that open at `index`."""
    names = []
    for text in parsed:
        names.append(reader.name(index + 1, text))
        index = _find(reader, index + 1, ",", ")")
    return tuple(names)


def _insert(reader: Reader, fields: Node) -> st.Command:
    tokens, table = reader.tokens, read_table(reader, fields["relation"])
    overriding, clause = _OVERRIDING.get(fields["override"]), fields.get("onConflictClause")
    first = reader.after(table.span)
    first = (tokens.after(first) if "cols" in fields else first) + (3 if overriding else 0)
    select = fields.get("selectStmt", {}).get("SelectStmt")
    source: tuple[tuple[Fragment, ...], ...] | dml.Selection
    if select is None:
        source = ((),)
    elif tokens[first].key == "values" and select.keys() == {"valuesLists", "limitOption", "op"}:
        source = tuple(_rows(reader, select["valuesLists"], first))
    else:
        stop = reader.index(clause) if clause else _find(reader, first, "returning")
        source = dml.Selection(reader.span(first, stop), tuple(_untyped(reader, select)))
    return dml.Insert(
        table,
        _returning(reader, fields),
        _prelude(reader, fields, table),
        tuple(_column(reader, each["ResTarget"]) for each in fields.get("cols", ())),
        source,
        overriding,
        _conflict(reader, clause) if clause else None,
    )


def _modify(reader: Reader, fields: Node) -> st.Command:
    table, others = read_table(reader, fields["relation"]), None
    index = reader.after(table.span)
    if fields.keys() & {"fromClause", "usingClause"}:
        first = _find(reader, index, "from", "using") + 1
        others = reader.span(first, _find(reader, first, "where", "returning"))
    return dml.Modify(
        table,
        _returning(reader, fields),
        _prelude(reader, fields, table),
        tuple(_assignments(reader, fields.get("targetList", []))),
        others,
        _where(reader, fields, index),
    )


def _copy_option(reader: Reader, fields: Node) -> st.CopyOption:
    value: str | tuple[str, ...] | None = None
    match fields.get("arg"):
        case {"List": {"items": items}}:
            value = tuple(strings(items))
        case {"A_Star": _}:
            value = "*"
        case {"Boolean": truth}:
            value = "true" if truth else "false"
        case dict(node):
            value = scalar_text(node)
    return st.CopyOption(fields["defname"], value, reader.position(fields))


def read_copy(reader: Reader, fields: Node, query: st.Statement | None = None) -> st.Command:
    options = tuple(_copy_option(reader, each["DefElem"]) for each in fields.get("options", ()))
    if "is_from" in fields:
        return _copy_from(reader, fields, options)
    if "filename" in fields:
        return st.Unsupported("COPY to a file or a program of the server")
    if query:
        is_select = query.kind == "SelectStmt"
        refusal = st.Unsupported("COPY of a statement that changes data")
        return st.CopyTo(query, None, options) if is_select else refusal
    table = read_table(reader, fields["relation"])
    columns = reader.inside(reader.after(table.span)) if "attlist" in fields else None
    return st.CopyTo(table, columns, options)


def _copy_from(reader: Reader, fields: Node, options: tuple[st.CopyOption, ...]) -> st.Command:
    table = read_table(reader, fields["relation"])
    if "filename" in fields:
        hint = "Use psql's \\copy, or COPY FROM STDIN: they send a file of the client's."
        raise _refusal("COPY from a file or a program on the server", table.position, hint)
    if "whereClause" in fields:
        raise _refusal("COPY FROM with WHERE", table.position, "Filter the file first.")
    columns = read_names(reader, reader.after(table.span), strings(fields.get("attlist", [])))
    return dml.CopyFrom(table, columns, options)


READERS: dict[str, Callable[[Reader, Node], st.Command]] = {
    "CopyStmt": read_copy,
    "DeleteStmt": _modify,
    "InsertStmt": _insert,
    "UpdateStmt": _modify,
}
