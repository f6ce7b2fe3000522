"""Milvus's filter language: Lite's parser, with what a server's has besides.

That is templates, `%`, `phrase_match`, a JSON path before a list or in `array_length`, `$meta` as
any other field, `\\u` and `\\U` in a string, and the sum of two integers as a constant.
"""

import re
import sys
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, TypeAlias

import orjson

from proxy.engine import lite
from proxy.engine.calls import Message, Refusal
from proxy.engine.lite import Token, TokenKind, ast

Node: TypeAlias = Any

_STRING_OR_EXTENSION = re.compile(r""""(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+'|\{\s*(\w+)\s*\}|%""")
_ESCAPE = re.compile(r"\\(?:u([0-9a-fA-F]{4})|U([0-9a-fA-F]{8})|.)")
_LITE_ESCAPES = str.maketrans({"\\": r"\\", '"': r"\"", "'": r"\'", "\n": r"\n", "\r": r"\r"})
_LONGEST_KEPT = 4096


@dataclass(frozen=True, slots=True)
class Template:
    """Stands in a tree as the value of a string literal. Its own value never meets the parser."""

    name: str


@dataclass(frozen=True, slots=True)
class PhraseMatch:
    field: Node
    query: Node
    slop: Node


def malformed(why: str) -> Refusal:
    return Refusal(f"cannot parse expression: {why}")


class _Parser(lite.Parser):  # type: ignore[misc]
    def parse_primary(self) -> Node:
        token = self._peek()
        if token.kind is not TokenKind.IDENT or token.text.lower() != "phrase_match":
            return super().parse_primary()
        self._consume()
        self._expect(TokenKind.LPAREN)
        field = ast.FieldRef(self._expect(TokenKind.IDENT).text, token.pos)
        self._expect(TokenKind.COMMA)
        query, slop = super().parse_primary(), ast.IntLit(0, token.pos)
        if self._peek().kind is TokenKind.COMMA:
            self._consume()
            slop = super().parse_primary()
        self._expect(TokenKind.RPAREN)
        return PhraseMatch(field, query, slop)

    def parse_add(self) -> Node:
        match node := super().parse_add():
            case ast.ArithOp(op="+" | "-", left=ast.IntLit() as left, right=ast.IntLit() as right):
                sign = 1 if node.op == "+" else -1
                return ast.IntLit(left.value + sign * right.value, node.pos)
        return node

    def _parse_array_length(self, name: Token) -> Node:
        self._expect(TokenKind.LPAREN)
        subject = self.parse_primary()
        if not isinstance(subject, ast.FieldRef | ast.PathAccess):
            raise malformed("array_length takes a field or a JSON path")
        self._expect(TokenKind.RPAREN)
        return ast.ArrayLengthOp(subject, name.pos)

    def _parse_list_element(self) -> Node:
        return self.parse_add()

    def parse_mul(self) -> Node:
        left = self.parse_unary()
        while self._peek().kind in (TokenKind.MUL, TokenKind.DIV):
            operator = self._consume()
            left = ast.ArithOp(operator.text, left, self.parse_unary(), operator.pos)
        return left

    def _parse_in_tail(self, left: Node, negate: bool) -> Node:
        position = self._consume().pos
        is_list = self._peek().kind is TokenKind.LBRACKET
        values = self.parse_list_literal() if is_list else self.parse_primary()
        return ast.InOp(left, values, negate, position)

    def _expect(self, kind: Any) -> Any:
        if (token := self._peek()).kind is not kind:
            raise malformed(f"expected {kind.value}, not {token.text!r}")
        return self._consume()


def parse(text: str, timezone: str) -> Node:
    return (_parse_cached if len(text) <= _LONGEST_KEPT else _parse)(text, timezone)


def _parse(text: str, timezone: str) -> Node:
    tokens, start = [], 0
    try:
        text = _ESCAPE.sub(_character, text)
        for match in _STRING_OR_EXTENSION.finditer(text):
            if match[1] or match[0] == "%":
                tokens += lite.tokenize(text[start : match.start()])[:-1]
                kind = TokenKind.STRING if match[1] else TokenKind.MUL
                tokens.append(Token(kind, match[0], match.start(), Template(match[1])))
                start = match.end()
        tokens += lite.tokenize(text[start:])
        for place, token in enumerate(tokens):
            if token.kind is TokenKind.META:
                tokens[place] = Token(TokenKind.IDENT, token.text, token.pos)
        return _Parser(tokens, text, timezone).parse()
    except lite.FilterError as error:
        raise malformed(str(error).splitlines()[0]) from None
    except RecursionError:
        raise malformed("it is nested too deeply") from None


def _character(escape: re.Match[str]) -> str:
    """An escape as Lite can read it."""
    if not (digits := escape[1] or escape[2]):
        return escape[0]
    if (code := int(digits, 16)) > sys.maxunicode or 0xD800 <= code < 0xE000:
        raise malformed(f"{escape[0]} is no character")
    return chr(code).translate(_LITE_ESCAPES)


_parse_cached = lru_cache(512)(_parse)


def template_value(template: Message) -> Any:
    slot = template.WhichOneof("val")
    if slot == "array_val":
        return _listed(template.array_val)
    if slot in (None, "bytes_val"):
        raise Refusal("a template has no value that a filter can use")
    return getattr(template, slot)


def _listed(array: Message) -> list[Any]:
    slot = array.WhichOneof("data")
    items = getattr(array, slot).data[:] if slot else []
    convert = {"array_data": _listed, "json_data": orjson.loads}.get(slot)
    return list(map(convert, items)) if convert else items
