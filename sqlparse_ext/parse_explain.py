"""Reads EXPLAIN."""

from sqlparse_ext.explain import Explain, ExplainOption
from sqlparse_ext.reader import Reader, scalar_text, walk
from sqlparse_ext.source import Node
from sqlparse_ext.statements import Command, Unsupported

_CHANGES = {"InsertStmt", "UpdateStmt", "DeleteStmt", "MergeStmt", "intoClause"}


def read_explain(reader: Reader, fields: Node) -> Command:
    query = fields["query"]
    if "SelectStmt" not in query or any(_CHANGES & node.keys() for node in walk(query)):
        return Unsupported("EXPLAIN of anything but a SELECT that only reads")
    options = tuple(_option(reader, node["DefElem"]) for node in fields.get("options", ()))
    tokens = reader.tokens
    first = reader.first() + 1
    first = tokens.after(first) if options and tokens[first].key == "(" else first + len(options)
    start = tokens[first].start
    return Explain(reader.sql[start : reader.statement.end], start, options)


def _option(reader: Reader, fields: Node) -> ExplainOption:
    value = scalar_text(fields["arg"]) if "arg" in fields else None
    return ExplainOption(fields["defname"], value, reader.position(fields))
