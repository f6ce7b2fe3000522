"""SELECT, with its HYBRID, PARTITION and WITH clauses."""

from sqlparse_ext import parse_expressions as expressions
from sqlparse_ext.errors import NOT_SUPPORTED, SYNTAX_ERROR, ParseError
from sqlparse_ext.expressions import Constant, ConstantKind, Expression, Name
from sqlparse_ext.extensions import OptionTokens
from sqlparse_ext.reader import Reader, walk
from sqlparse_ext.source import Node
from sqlparse_ext.spans import condition_span, select_span, target_span
from sqlparse_ext.statements import Branch, Hybrid, Option, Query, Select, SortKey, Table, Target

# Any other field makes a SELECT more than `Select` can carry.
_CARRIED = frozenset(
    {
        *("targetList", "fromClause", "whereClause", "sortClause", "lockingClause"),
        *("limitCount", "limitOffset", "limitOption", "op"),
    }
)
_CLAUSE_NAMES = {
    "distinctClause": "DISTINCT",
    "groupClause": "GROUP BY",
    "havingClause": "HAVING",
    "intoClause": "INTO",
    "larg": "UNION, INTERSECT or EXCEPT",
    "valuesLists": "VALUES",
    "windowClause": "WINDOW",
    "withClause": "a WITH query",
}
_NULLS_FIRST = {"SORTBY_NULLS_FIRST": True, "SORTBY_NULLS_LAST": False}
_WRAP_HINT = "Put the search in a subquery: SELECT ... FROM (SELECT ... ORDER BY ...) AS hits."


def read_query(reader: Reader, fields: Node) -> Query:
    hybrid_call = _hybrid_call(reader, fields)
    search = reader.index(hybrid_call) if hybrid_call else _options_token(reader, fields)
    obstacle, span = _obstacle(reader, fields), None
    if obstacle or (span := select_span(reader, fields)) is None:
        if search is None:
            return Query(None)
        what = "HYBRID" if hybrid_call else "WITH (...)"
        message = f"{what} cannot be combined with {obstacle or 'an empty SELECT'}"
        raise ParseError(NOT_SUPPORTED, message, reader.tokens[search].start, _WRAP_HINT)
    tables, keys = fields.get("fromClause"), [] if hybrid_call else fields.get("sortClause", [])
    select = Select(
        targets=tuple(read_target(reader, t["ResTarget"]) for t in fields.get("targetList", ())),
        table=read_table(reader, tables[0]["RangeVar"]) if tables else None,
        where=expressions.read_optional(reader, fields.get("whereClause")),
        order=tuple(_sort_key(reader, key["SortBy"]) for key in keys),
        hybrid=_hybrid(reader, hybrid_call) if hybrid_call else None,
        limit=expressions.read_optional(reader, fields.get("limitCount")),
        offset=expressions.read_optional(reader, fields.get("limitOffset")),
        options=_options(reader, fields),
        position=span.start,
        span=span,
        where_span=condition_span(reader, fields.get("whereClause")),
    )
    if search is not None:
        reader.searches.append(select)
    return Query(select)


def read_nested(reader: Reader, tree: Node) -> None:
    """Reads the searches and partitions that stand in the untyped parts of a statement."""
    for fields in walk(tree):
        if "relname" in fields and "location" in fields:
            if reader.index(fields) not in reader.extensions.options:
                read_table(reader, fields)
        elif "limitOption" in fields:  # a SELECT; the arms of a UNION come without their type
            call = _hybrid_call(reader, fields)
            if (reader.index(call) if call else _options_token(reader, fields)) in reader.unread:
                read_query(reader, fields)


def read_target(reader: Reader, fields: Node) -> Target:
    expression = expressions.read_expression(reader, fields["val"])
    return Target(expression, fields.get("name"), target_span(reader, fields))


def read_table(reader: Reader, fields: Node) -> Table:
    tokens, first = reader.tokens, reader.index(fields)
    parts = [fields[part] for part in ("catalogname", "schemaname", "relname") if part in fields]
    names, stop = reader.dotted_name(first, parts)
    if tokens[first - 1].key == "only":
        first -= 1
    elif (tokens[first - 2].key, tokens[first - 1].key) == ("only", "("):
        first, stop = first - 2, stop + 1
    stop += tokens[stop].key == "*"
    partitions, stop = _partitions(reader, stop)
    alias = None
    if "alias" in fields:
        stop += tokens[stop].key == "as"
        (alias,), stop = reader.dotted_name(stop, [fields["alias"]["aliasname"]])
        if "colnames" in fields["alias"]:
            stop = tokens.after(stop)
        if not partitions:
            partitions, stop = _partitions(reader, stop)
    span = reader.span(first, stop)
    return Table(names[:-1], names[-1], alias, partitions, names[0].position, span)


def _partitions(reader: Reader, index: int) -> tuple[tuple[Name, ...], int]:
    if (names := reader.extensions.partitions.get(index)) is None:
        return (), index
    reader.unread.discard(index)
    return tuple(reader.name(name) for name in names), reader.tokens.after(index + 1)


def _obstacle(reader: Reader, fields: Node) -> str | None:
    """The first clause that `Select` cannot carry."""
    if extra := fields.keys() - _CARRIED:
        return next((name for key, name in _CLAUSE_NAMES.items() if key in extra), "this clause")
    tables = fields.get("fromClause", [])
    if len(tables) > 1 or any("JoinExpr" in table for table in tables):
        return "a join"
    if tables and "RangeVar" not in tables[0]:
        return "a FROM item that is not a table"
    if tables and "colnames" in tables[0]["RangeVar"].get("alias", ()):
        return "column aliases in FROM"
    if fields["limitOption"] == "LIMIT_OPTION_WITH_TIES":
        return "WITH TIES"
    if any("useOp" in key["SortBy"] for key in fields.get("sortClause", ())):
        return "ORDER BY ... USING"
    if len(fields.get("lockingClause", ())) > (_options_token(reader, fields) is not None):
        return "FOR UPDATE or FOR SHARE"
    return None


def _sort_key(reader: Reader, fields: Node) -> SortKey:
    return SortKey(
        expressions.read_expression(reader, fields["node"]),
        descending=fields["sortby_dir"] == "SORTBY_DESC",
        nulls_first=_NULLS_FIRST.get(fields["sortby_nulls"]),
    )


def _hybrid_call(reader: Reader, fields: Node) -> Node | None:
    """The stand-in for a SELECT's HYBRID clause, which must be all of its ORDER BY."""
    tokens, keys = reader.tokens, fields.get("sortClause", ())
    for key in keys:
        call: Node | None = key["SortBy"]["node"].get("FuncCall")
        if call is None or (index := reader.index(call)) not in reader.extensions.hybrids:
            continue
        following = tokens[tokens.after(index + 1)]
        if len(keys) > 1:
            message = "HYBRID must be the only sort key"
            position = (following if following.key == "," else tokens[index]).start
            raise ParseError(NOT_SUPPORTED, message, position, _WRAP_HINT)
        if following.key in ("asc", "desc", "nulls", "using", "over", "filter", "within"):
            message = f"{following.key.upper()} is not allowed after HYBRID"
            hint = "HYBRID ranks its best match first."
            raise ParseError(SYNTAX_ERROR, message, following.start, hint)
        return call
    return None


def _hybrid(reader: Reader, call: Node) -> Hybrid:
    reader.unread.discard(reader.index(call))
    branches = tuple([_branch(reader, argument["SubLink"]) for argument in call["args"]])
    return Hybrid(branches, reader.position(call))


def _branch(reader: Reader, link: Node) -> Branch:
    fields = link["subselect"]["SelectStmt"]
    position = reader.tokens[reader.index(link) + 1].start
    if fields["limitOption"] == "LIMIT_OPTION_WITH_TIES":
        raise ParseError(SYNTAX_ERROR, "WITH TIES is not allowed in a HYBRID branch", position)
    return Branch(
        distance=expressions.read_expression(reader, fields["whereClause"]),
        where=expressions.read_optional(reader, fields.get("havingClause")),
        limit=expressions.read_optional(reader, fields.get("limitCount")),
        options=_options(reader, fields),
        position=position,
        where_span=condition_span(reader, fields.get("havingClause")),
    )


def _options_token(reader: Reader, fields: Node) -> int | None:
    """The WITH that one of a SELECT's locking clauses stands in for."""
    found = [
        index
        for clause in fields.get("lockingClause", ())
        for table in clause["LockingClause"].get("lockedRels", ())
        if (index := reader.index(table["RangeVar"])) in reader.extensions.options
    ]
    if len(found) > 1:
        raise reader.tokens.unexpected(found[1], "Put all options in one WITH (...).")
    return found[0] if found else None


def _options(reader: Reader, fields: Node) -> tuple[Option, ...]:
    if (index := _options_token(reader, fields)) is None:
        return ()
    reader.unread.discard(index)
    options = reader.extensions.options[index]
    return tuple([Option(reader.name(o.name), _option_value(reader, o)) for o in options])


def _option_value(reader: Reader, option: OptionTokens) -> Expression:
    if option.is_word:
        word = reader.name(option.name + 2)
        return Constant(ConstantKind.STRING, word.text, word.position)
    return expressions.read_expression(reader, reader.source.option_values[option.name])
