"""What every `parse_*` module works with: pglast's output, tied to the user's text."""

import string
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from sqlparse_ext.expressions import Expression, Name
from sqlparse_ext.extensions import Extensions
from sqlparse_ext.lexer import Tokens
from sqlparse_ext.source import Node, Source
from sqlparse_ext.statements import Block, CallSite, Item, Span, StringLiteral

Queries = Mapping[str, Block]  # the WITH queries in sight, by name

_FOLD = str.maketrans(string.ascii_uppercase, string.ascii_lowercase)


def unwrap(node: Node) -> tuple[str, Node]:
    """`{"ColumnRef": fields}` as its type and its fields."""
    return next(iter(node.items()))


def strings(nodes: list[Node]) -> list[str]:
    return [node["String"]["sval"] for node in nodes]


def scalar_text(node: Node) -> str:
    """The value of an option as text. pglast leaves out a zero, and an empty string."""
    kind, fields = unwrap(node)
    return str(next(iter(fields.values()), "" if kind == "String" else 0))


def walk(tree: Node) -> Iterator[Node]:
    """Every object in a tree, parents first."""
    pending: list[Any] = [tree]
    while pending:
        value = pending.pop()
        if isinstance(value, dict):
            yield value
            pending.extend(reversed(value.values()))
        elif isinstance(value, list):
            pending.extend(reversed(value))


class Reader:
    def __init__(self, sql: str) -> None:
        self.sql = sql
        self.tokens = Tokens(sql)
        self.extensions = found = Extensions(self.tokens)
        self.source = Source(found)
        # Tokens of the HYBRID, WITH and PARTITION clauses that no typed node has taken up yet.
        self.unread = {*found.hybrids, *found.options, *found.partitions}
        self.begin(Span(0, 0), "")

    def begin(self, statement: Span, kind: str) -> None:
        """Start on a statement. Its blocks and expressions gather here as they are read."""
        self.statement, self.kind = statement, kind
        self.typed: dict[int, Expression] = {}  # by the identity of a node's fields
        self._blocks: dict[int, Block] = {}  # likewise
        self.blocks: list[Block] = []
        self.changed: list[tuple[str, ...]] = []
        self.calls: list[CallSite] = []
        self.embeddings: list[tuple[Expression, Span]] = []
        self.types: set[str] = set()
        self.literals: dict[int, StringLiteral] = {}
        self.stand_ins: list[tuple[Span, str]] = []
        # Subqueries wait here, and the rest of any expression that is nested too deeply.
        self.pending: list[tuple[Block, Node, Queries, bool]] = []
        self.block = Block(None)  # the one being read
        self.queries: Queries = {}
        self.sight: Sequence[Item] | None = None  # within FROM, the items that a name sees
        self.depth = 0
        self.too_deep: int | None = None  # where the outermost block passes the limit

    def block_of(
        self, fields: Node, *, sees_parent: bool = False, queries: Queries | None = None
    ) -> Block:
        """The block of a query that stands in the present one. It is filled later."""
        if (block := self._blocks.get(id(fields))) is None:
            parent = self.block if self.blocks else None
            block = Block(parent, sees_parent or self.block.sees_outside)
            if sees_parent:
                block.outer = self.block.items if self.sight is None else self.sight
            self._blocks[id(fields)] = block
            self.blocks.append(block)
            self.pending.append((block, fields, self.queries if queries is None else queries, True))
        return block

    def position(self, fields: Node, default: int | None = None) -> int:
        """Where a node stands. Those that the grammar made up stand at `default`."""
        location = fields.get("location", 0)
        if location >= 0:
            return self.source.position(location)
        return self.statement.start if default is None else default

    def index(self, fields: Node) -> int:
        """The token at which a node stands."""
        return self.tokens.index_at(self.position(fields))

    def first(self) -> int:
        """The token that opens the statement being read."""
        return self.tokens.index_at(self.statement.start)

    def after(self, span: Span) -> int:
        """The token that follows a span."""
        return self.tokens.index_at(span.end - 1) + 1

    def span(self, first: int, stop: int) -> Span:
        """The text of the tokens from `first` up to `stop`."""
        return Span(self.tokens[first].start, self.tokens[stop - 1].end)

    def opener(self, index: int) -> int:
        """The next opening bracket, other than that of OPERATOR(...)."""
        tokens = self.tokens
        while tokens[index].key != "(" or tokens[index - 1].key == "operator":
            if tokens[index + 1].kind == "end":
                break
            index += 1
        return index

    def inside(self, opener: int) -> Span:
        """The text between a bracket and its other half."""
        return self.span(opener + 1, self.tokens.partner[opener])

    def name(self, index: int, parsed: str | None = None) -> Name:
        """The identifier at a token. PostgreSQL's own reading, `parsed`, is cut at 63 bytes."""
        token, text = self.tokens[index], self.tokens.text(index)
        if token.kind == "word":
            return Name(text.translate(_FOLD), False, token.start)
        if text.startswith('"'):
            return Name(text[1:-1].replace('""', '"'), True, token.start)
        if parsed is None:
            raise self.tokens.unexpected(index, 'Write this name without U&, as "name".')
        return Name(parsed, True, token.start)

    def dotted_name(self, index: int, parts: list[str]) -> tuple[tuple[Name, ...], int]:
        """The names of `a.b.c`, and the token after them."""
        names = []
        for part in parts:
            while self.tokens[index].key in (".", ")"):
                index += 1
            names.append(self.name(index, part))
            index += 3 if names[-1].quoted and self.tokens[index + 1].key == "uescape" else 1
        return tuple(names), index
