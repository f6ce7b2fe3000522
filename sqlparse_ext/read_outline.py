"""Reads the outline of a statement."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

from sqlparse_ext import spans
from sqlparse_ext.errors import TOO_COMPLEX, ParseError
from sqlparse_ext.expressions import Column, Expression, Name, Opaque, Operation, Star
from sqlparse_ext.outline import (
    Arguments,
    Block,
    Conjunct,
    Function,
    Item,
    Literal,
    Outline,
    Window,
)
from sqlparse_ext.parse_expressions import read_expression
from sqlparse_ext.parse_query import read_query, read_table
from sqlparse_ext.read_comparisons import read_comparison
from sqlparse_ext.reader import Reader, strings, unwrap
from sqlparse_ext.source import Node
from sqlparse_ext.statements import SortKey, Span, Target

_T = TypeVar("_T")
_Queries = Mapping[str, Block]  # the WITH queries in sight

_DISTANCES = ("<->", "<=>", "<#>", "<~>", "<%>", "~=")
_MAX_ROWS = 4096
_OWN_SCHEMAS = {"pg_catalog", "public"}
_FROM_CLAUSES = ("fromClause", "usingClause")
_CHANGES = ("InsertStmt", "UpdateStmt", "DeleteStmt", "MergeStmt")
_MERGING = ("distinctClause", "groupClause", "havingClause", "larg", "valuesLists")
_STAND_INS = {"list": "$${}$$", "map": "$${}$$", "bracket": "ARRAY["}
# Whether the left and the right side of a join keep rows that have no partner.
_KEEPS = {
    "JOIN_INNER": (False, False),
    "JOIN_LEFT": (True, False),
    "JOIN_RIGHT": (False, True),
    "JOIN_FULL": (True, True),
}


def read_outline(text: str) -> Outline:
    """The outline of one statement. Raises only ParseError."""
    reader = Reader(text)
    reader.statement = Span(0, len(text))
    kind, fields = unwrap(reader.source.statements[0]["stmt"])
    return _Outliner(reader, Outline(text, kind)).read(fields)


class _Outliner:
    def __init__(self, reader: Reader, outline: Outline) -> None:
        self._reader, self._tokens, self._outline = reader, reader.tokens, outline
        self._unread: list[tuple[Block, Node, _Queries]] = []
        self._blocks: dict[int, Block] = {}  # by the identity of their node

    def read(self, fields: Node) -> Outline:
        self._note_stand_ins()
        self._block(fields, None, {}).by_position = True
        while self._unread:
            self._read_block(*self._unread.pop())
        return self._outline

    def _note_stand_ins(self) -> None:
        tokens, outline = self._tokens, self._outline
        for position, number in self._reader.extensions.parameters:
            span = Span(position, tokens[tokens.index_at(position)].end)
            outline.parameters.append((span, number))
        for index in self._reader.extensions.edits:
            if form := _STAND_INS.get(tokens[index].kind):
                span = self._reader.span(index, index + 1)
                outline.stand_ins.append((span, form.format(tokens.text(index))))

    def _block(
        self, fields: Node, parent: Block | None, queries: _Queries, *, sees_parent: bool = False
    ) -> Block:
        if id(fields) not in self._blocks:
            sees = bool(parent and (parent.sees_outside or sees_parent))
            self._blocks[id(fields)] = block = Block(parent, sees, sees_parent)
            self._outline.blocks.append(block)
            self._unread.append((block, fields, queries))
        return self._blocks[id(fields)]

    def _read_block(self, block: Block, fields: Node, queries: _Queries) -> None:
        queries = self._with(block, fields.get("withClause", {}), queries)
        filterable: list[Item] = []
        sources = [each for clause in _FROM_CLAUSES for each in fields.get(clause, ())]
        for node in sources + [fields[key] for key in ("sourceRelation",) if key in fields]:
            filterable += self._from(block, node, queries)
        if "limitOption" in fields:
            self._read_select(block, fields, queries)
            self._conjuncts(block, fields.get("whereClause"), block.items, filterable, queries)
        else:
            self._note_changed(fields)
            block.by_position = block.merges_rows = True
        if "intoClause" in fields:
            self._note_changed({"relation": fields["intoClause"]["rel"]})
        done = (*_FROM_CLAUSES, "sourceRelation", "withClause", "lockingClause", "larg", "rarg")
        self._scan(block, [value for key, value in fields.items() if key not in done], queries)

    def _note_changed(self, fields: Node) -> None:
        named = [fields.get(key) for key in ("relation", "sequence")]
        named += [fields.get("into", {}).get("rel")]
        named += [each["RangeVar"] for each in fields.get("relations", ())]
        named += [each["VacuumRelation"]["relation"] for each in fields.get("rels", ())]
        for each in filter(None, named):
            schema = "pg_temp" if each["relpersistence"] == "t" else each.get("schemaname")
            self._outline.changed.append(tuple(filter(None, (schema, each["relname"]))))
        if fields.get("removeType") in ("OBJECT_TABLE", "OBJECT_INDEX", "OBJECT_SEQUENCE"):
            self._outline.changed += [tuple(strings(o["List"]["items"])) for o in fields["objects"]]

    def _with(self, block: Block, clause: Node, queries: _Queries) -> _Queries:
        together = dict(queries)  # under RECURSIVE, each sees all
        for node in clause.get("ctes", ()):
            fields = node["CommonTableExpr"]
            in_sight = together if clause.get("recursive") else dict(together)
            query = self._block(unwrap(fields["ctequery"])[1], block, in_sight)
            query.by_position = "recursive" in clause
            query.column_aliases = tuple(strings(fields.get("aliascolnames", [])))
            together[fields["ctename"]] = query
        return together

    def _read_select(self, block: Block, fields: Node, queries: _Queries) -> None:
        reader = self._reader
        for arm in (fields[side] for side in ("larg", "rarg") if side in fields):
            self._block(arm, block, queries).by_position = True
        if fields.keys() & {"targetList", "fromClause"}:  # else it stands in for a branch
            block.select = self._guarded(lambda: read_query(reader, fields).select, None)
        if block.select:
            first = self._tokens.index_at(block.select.span.start)
            while self._tokens[first + block.brackets].key == "(":
                block.brackets += 1
        for target in (node["ResTarget"] for node in fields.get("targetList", ())):
            span = spans.target_span(reader, target)
            block.targets.append(Target(self._expression(target["val"]), target.get("name"), span))
        if len(rows := fields.get("valuesLists", ())) <= _MAX_ROWS:
            block.rows = [list(map(self._expression, row["List"]["items"])) for row in rows]
        if not (block.select and block.select.hybrid):
            block.order = self._sort_keys(fields.get("sortClause", ()))
        block.limit, block.offset = (
            self._expression(fields[key]) if key in fields else None
            for key in ("limitCount", "limitOffset")
        )
        group = fields.get("groupClause", [])
        if group and not any("GroupingSet" in each for each in group):
            block.group = tuple(map(self._expression, group))
            block.group_position = spans.group_start(reader, group)
        block.merges_rows = any(key in fields for key in _MERGING) or (
            fields["limitOption"] == "LIMIT_OPTION_WITH_TIES"
        )
        if len(fields.get("lockingClause", ())) > bool(block.select and block.select.options):
            for item in block.items:
                item.obstacle = "FOR UPDATE or FOR SHARE"

    def _from(self, block: Block, node: Node, queries: _Queries) -> list[Item]:
        """Add a FROM entry's items. Gives those whose columns no outer join fills with NULL."""
        kind, fields = unwrap(node)
        if kind == "JoinExpr":
            return self._join(block, fields, queries)
        if kind == "RangeTableSample":
            [item] = self._from(block, fields["relation"], queries)
            item.obstacle = "TABLESAMPLE"
            self._scan(block, fields["args"], queries)
            return []
        alias = fields.get("alias", {})
        item = Item(block, alias.get("aliasname", ""))
        item.column_aliases = tuple(strings(alias.get("colnames", [])))
        block.items.append(item)
        if kind == "RangeVar":
            self._table(item, fields, queries)
        elif kind == "RangeSubselect":
            query = unwrap(fields["subquery"])[1]
            item.query = self._block(query, block, queries, sees_parent="lateral" in fields)
        else:
            calls = len(self._outline.calls)
            self._scan(block, fields, queries)
            if not alias and len(self._outline.calls) > calls:
                self._outline.calls[calls] = self._outline.calls[calls]._replace(has_alias=False)
        return [item]

    def _table(self, item: Item, fields: Node, queries: _Queries) -> None:
        table = read_table(self._reader, fields)
        item.alias, item.position = (table.alias or table.name).text, table.position
        if not table.qualifiers and fields["relname"] in queries:
            item.query, item.shared = queries[fields["relname"]], True
            item.column_aliases += item.query.column_aliases[len(item.column_aliases) :]
        else:
            item.table = table
        before = self._tokens.index_at(table.span.start) - 1
        if self._tokens[before].key == "table":
            self._outline.stand_ins.append((self._reader.span(before, before + 1), "SELECT * FROM"))

    def _join(self, block: Block, fields: Node, queries: _Queries) -> list[Item]:
        first = len(block.items)
        left = self._from(block, fields["larg"], queries)
        middle = len(block.items)
        right = self._from(block, fields["rarg"], queries)
        visible, (keeps_left, keeps_right) = block.items[first:], _KEEPS[fields["jointype"]]
        filters = left * (not keeps_left) + right * (not keeps_right)
        self._conjuncts(block, fields.get("quals"), visible, filters, queries, in_where=False)
        self._scan(block, fields.get("quals"), queries)
        using = strings(fields.get("usingClause", []))
        for item in block.items[first:middle] * keeps_right + block.items[middle:] * keeps_left:
            item.merged.update(using)
            item.merges_all |= "isNatural" in fields
        for name in using:
            block.references.append(Column((), Name(name, True, -1), -1))
            if len(visible) == 2:
                a, b = (
                    Column((Name(i.alias, True, -1),), Name(name, True, -1), -1) for i in visible
                )
                equal = Operation("=", a, b, -1)
                block.conjuncts.append(Conjunct(equal, None, (*visible,), (*filters,), False))
        if "isNatural" in fields or "alias" in fields:
            block.references += [Star((Name(each.alias, True, -1),), -1) for each in visible]
        if "alias" in fields:  # it hides the names of its items
            for item in visible:
                item.hidden = True
            block.items[first:] = [*visible, Item(block, fields["alias"]["aliasname"])]
            block.by_position = block.merges_rows = True
            return []
        return left * (not keeps_right) + right * (not keeps_left)

    def _conjuncts(
        self,
        block: Block,
        condition: Node | None,
        visible: Sequence[Item],
        filters: Sequence[Item],
        queries: _Queries,
        *,
        in_where: bool = True,
    ) -> None:
        if condition is None or not any(item.table or item.query for item in visible):
            return
        nodes = list(_anded(condition))
        for node, span in zip(nodes, spans.conjunct_spans(self._reader, nodes), strict=True):
            members = exists = None
            if link := node.get("SubLink"):
                query = self._block(unwrap(link["subselect"])[1], block, queries, sees_parent=True)
                kind, operator = link["subLinkType"], strings(link.get("operName", []))
                if kind == "ANY_SUBLINK" and operator in ([], ["="]):
                    members = self._expression(link["testexpr"]), query
                exists = query if kind == "EXISTS_SUBLINK" else None
            expression = self._expression(node)
            block.conjuncts.append(
                Conjunct(expression, span, (*visible,), (*filters,), in_where, members, exists)
            )

    def _scan(self, block: Block, tree: Any, queries: _Queries) -> None:
        """Note the names and calls in expressions, and start a block for each subquery."""
        pending, calls = [tree], list[Arguments]()
        while pending:
            value = pending.pop()
            if isinstance(value, list):
                pending += reversed(value)
            elif isinstance(value, Arguments):  # they have all been seen
                calls.pop().stop = len(block.references)
            elif isinstance(value, dict):
                kind, fields = unwrap(value) if len(value) == 1 else ("", value)
                if kind == "SelectStmt" or kind in _CHANGES:
                    self._block(fields, block, queries, sees_parent=True).by_position = True
                    for call in calls:
                        call.has_query = True
                    continue
                if kind == "FuncCall" and block.sees_outside and "over" not in fields:
                    calls.append(Arguments(strings(fields["funcname"])[-1], len(block.references)))
                    block.arguments.append(calls[-1])
                    pending.append(calls[-1])
                self._note(block, kind, fields, value)
                if kind != "ColumnRef":
                    pending += reversed(value.values())

    def _note(self, block: Block, kind: str, fields: Node, node: Node) -> None:
        reader = self._reader
        if comparison := read_comparison(reader, kind, fields):
            self._outline.comparisons.append(comparison)
        if kind == "ColumnRef":
            if fields.get("location", 0) < 0:  # the * that TABLE implies
                block.references.append(Star((), -1))
            elif isinstance(reference := self._expression(node), Column | Star):
                block.references.append(reference)
        elif kind == "FuncCall":
            self._note_call(block, fields)
        elif kind == "TypeCast":
            name = strings(fields["typeName"]["names"])[-1]
            array = "[]" * ("arrayBounds" in fields["typeName"])
            self._note_literal(fields["arg"].get("A_Const", {}), name + array)
        elif kind == "A_Const":
            self._note_literal(fields, None)
        elif kind == "SQLValueFunction":
            index, name = reader.index(fields), fields["op"].removeprefix("SVFOP_").lower()
            precision = (reader.span(index + 2, index + 3),) if name.endswith("_n") else ()
            span = reader.span(index, index + (4 if precision else 1))
            self._outline.calls.append(Function(name.removesuffix("_n"), span, precision))
        elif kind == "SubLink" and fields["subLinkType"] == "EXPR_SUBLINK":
            index = reader.index(fields)
            span = reader.span(index, self._tokens.after(index))
            self._outline.subqueries[span.start] = span
        elif kind == "A_Expr" and strings(fields["name"])[-1] in _DISTANCES:
            operation = self._expression(node)
            if isinstance(operation, Operation) and operation.left:
                block.distances.append((operation, spans.operation_span(reader, fields)))

    def _note_literal(self, fields: Node, cast: str | None) -> None:
        if "sval" in fields and fields.get("location", -1) >= 0:
            index = self._reader.index(fields)
            span = self._reader.span(index, index + 1)
            literal = Literal(span, fields["sval"].get("sval", ""), cast)
            self._outline.literals.setdefault(span.start, literal)

    def _note_call(self, block: Block, fields: Node) -> None:
        *schema, name = parts = strings(fields["funcname"])
        if (over := fields.get("over")) is None:
            block.functions.add(name)
        else:
            plain = not over.keys() & {"name", "refname", "partitionClause"}
            order = self._sort_keys(over.get("orderClause", ())) if plain else None
            block.windows.append(Window(name, order))
        if fields["funcformat"] == "COERCE_EXPLICIT_CALL" and set(schema) <= _OWN_SCHEMAS:
            first = self._reader.index(fields)
            opener = first + 2 * len(parts) - 1
            if self._tokens[opener].key == "(":
                span = self._reader.span(first, self._tokens.after(opener))
                arguments = spans.argument_spans(self._reader, opener)
                self._outline.calls.append(Function(name, span, arguments))
                if name == "embed":
                    self._outline.embeddings.append((self._expression({"FuncCall": fields}), span))

    def _sort_keys(self, nodes: Sequence[Node]) -> tuple[SortKey, ...]:
        return tuple(
            SortKey(
                self._expression(key["node"]),
                descending=key["sortby_dir"] in ("SORTBY_DESC", "SORTBY_USING"),
                nulls_first=key["sortby_nulls"] == "SORTBY_NULLS_FIRST" or None,
            )
            for key in (node["SortBy"] for node in nodes)
        )

    def _expression(self, node: Node) -> Expression:
        too_long: Expression = Opaque("this expression", 0)
        return self._guarded(lambda: read_expression(self._reader, node), too_long)

    def _guarded(self, read: Callable[[], _T], otherwise: _T) -> _T:
        """A chain of operators that is too long to type is still PostgreSQL's to evaluate."""
        try:
            return read()
        except ParseError as error:
            if error.sqlstate != TOO_COMPLEX:
                raise
            self._reader.depth = 0
            return otherwise


def _anded(condition: Node) -> Iterator[Node]:
    if condition.get("BoolExpr", {}).get("boolop") == "AND_EXPR":
        for each in condition["BoolExpr"]["args"]:
            yield from _anded(each)
    else:
        yield condition
