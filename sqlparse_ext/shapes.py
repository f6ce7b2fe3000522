"""Queries that differ only in their values, as one text with parameters.

`cut` finds the literals with one regular expression, which knows nothing of comments or of other
ways to quote. `liftable` checks that cut against the lexer, once for all texts of its shape.
"""

import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass

from sqlparse_ext import expressions as ex
from sqlparse_ext.lexer import Tokens
from sqlparse_ext.statements import Select

MAX_LITERALS = 100

_LITERAL = re.compile(
    r"""(?=['\[A0-9])(
      '[^']*+(?:''[^']*+)*+'
    | (?:ARRAY)?\[[-+0-9eE., ]++\]
    | (?<![\w.$])[0-9]{1,18}+(?:\.[0-9]++)?+(?![\w.])
    )""",
    re.VERBOSE,
)
_KINDS = {"'": "string", "[": "list", "A": "array"}
_DISTANCES = frozenset({"<->", "<=>", "<#>", "<~>", "~=", "<%>", "<?>", "@@"})
_TESTS = frozenset({"=", "<>", "<", "<=", ">", ">=", "~~", "!~~"})

Shape = tuple[str, ...]


@dataclass(slots=True)
class Cut:
    pieces: list[str]  # literals at the odd places, and the text around them at the even ones

    @property
    def shape(self) -> Shape:
        return *self.pieces[::2], *[_KINDS.get(each[0], "number") for each in self.pieces[1::2]]

    def lift(self, places: Collection[int]) -> tuple[str, list[tuple[str, str]]]:
        """The text with parameters at these places, and each one's value and type."""
        pieces, values = self.pieces.copy(), []
        for place in places:
            values.append(_value(pieces[place]))
            pieces[place] = f" ${len(values)} "
        return "".join(pieces), values


def cut(sql: str) -> Cut | None:
    pieces = _LITERAL.split(sql, MAX_LITERALS + 1)
    literals = pieces[1::2]
    has_comment = any(each[-1] == "]" and "--" in each for each in literals)
    return Cut(pieces) if 0 < len(literals) <= MAX_LITERALS and not has_comment else None


def liftable(text: Cut, select: Select) -> tuple[int, ...]:
    """The places where a parameter means just what the literal does."""
    tokens = Tokens("".join(text.pieces))
    starts, ends = {each.start for each in tokens}, {each.end for each in tokens}
    compared = {each.position for each in _compared(select.where)}
    for branch in select.hybrid.branches if select.hybrid else ():
        compared |= {each.position for each in _compared(branch.where)}
    queries = {each.position for each in _queries(select)}
    places, end = [], 0
    for place, piece in enumerate(text.pieces):
        start, end = end, end + len(piece)
        if place % 2 == 0:
            continue
        if start not in starts or end not in ends:
            return ()  # part of a comment or of a longer token, which another value might end
        if start in queries or (start in compared and piece[0] not in "[A"):
            places.append(place)
    return tuple(places)


def _value(literal: str) -> tuple[str, str]:
    """A literal's value and type. A string's is unknown, and comes from where it stands."""
    if literal[0] == "'":
        text = literal[1:-1]
        return text.replace("''", "'") if "'" in text else text, "unknown"  # a vector is long
    if literal[-1] == "]":
        return literal.removeprefix("ARRAY"), "vector"
    return literal, "numeric" if "." in literal else "int4" if int(literal) < 2**31 else "int8"


def _queries(select: Select) -> Iterator[ex.Expression]:
    """What a search looks for. A distance among the results is measured from the same."""
    keys = [each.expression for each in select.targets]
    keys += [each.expression for each in select.order]
    keys += [each.distance for each in select.hybrid.branches] if select.hybrid else []
    for key in keys:
        match key:
            case ex.Operation(operator, ex.Column(), query) if operator in _DISTANCES:
                yield from _literal(query)


def _compared(condition: ex.Expression | None) -> Iterator[ex.Expression]:
    match condition:
        case ex.Logical(_, operands):
            for each in operands:
                yield from _compared(each)
        case ex.Not(operand):
            yield from _compared(operand)
        case ex.Operation(operator, _, value) if operator in _TESTS:
            yield from _literal(value)
        case ex.Between(_, low, high, symmetric=False):
            yield from (*_literal(low), *_literal(high))
        case ex.InList(_, items):
            for each in items:
                yield from _literal(each)


def _literal(value: ex.Expression) -> Iterator[ex.Expression]:
    match value:
        case ex.Constant() | ex.Array():
            yield value
        case ex.Cast(ex.Constant() | ex.Array() as operand, kind) if not kind.is_array:
            is_string = isinstance(operand, ex.Constant) and operand.kind is ex.ConstantKind.STRING
            # The form `date '2024-01-01'` takes no parameter.
            if operand.position < value.position and (is_string or kind.name == "vector"):
                yield operand
