"""A filter as AND, OR and NOT over tests, each of which a fault can replace with other text."""

import ast
import json
import re
from dataclasses import dataclass

_TOKEN = re.compile(
    r""""(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+'|\{\s*\w+\s*\}"""
    r"|-\d+ - \d+|-?\d[\d.]*(?:[eE][-+]?\d+)?|[$\w]+|[<>=!]=|&&|\|\||\S",
    re.DOTALL,
)
_WORDS = {"&&": "and", "||": "or", "!": "not"}
_ENDS = ("and", "or", ")", None)
_BRACKETS = {"(": 1, "[": 1, ")": -1, "]": -1}
_OPERATORS = ("==", "!=", "<", "<=", ">", ">=", "in", "not", "like", "is", "null")
_ESCAPES = str.maketrans({"\\": "\\\\", '"': '\\"', "\n": "\\n", "\r": "\\r"})
DYNAMIC = "$meta"


def template_values(request):
    """A request's template values, as Python's."""

    def plain(template):
        slot = template.WhichOneof("val")
        value = getattr(template, slot)
        if slot != "array_val":
            return value
        return list(getattr(value, kind).data) if (kind := value.WhichOneof("data")) else []

    return {name: plain(template) for name, template in request.expr_template_values.items()}


def literal(value):
    if isinstance(value, list):
        return f"[{', '.join(map(literal, value))}]"
    return f'"{value.translate(_ESCAPES)}"' if isinstance(value, str) else repr(value)


def is_string(token):
    return token[0] in "\"'"


def is_template(token):
    return token[0] == "{"


def is_name(token):
    return token[0].isalpha() or token[0] in "_$"


def unquoted(token):
    """Milvus has C's escapes, which Python has too."""
    return ast.literal_eval(token.replace("\0", "\\x00")) if "\\" in token else token[1:-1]


@dataclass
class Group:
    word: str  # and, or, not
    operands: list

    def __str__(self):
        if self.word == "not":
            return f"not ({self.operands[0]})"
        nested = (f"({e})" if isinstance(e, Group) else str(e) for e in self.operands)
        return f" {self.word} ".join(nested)


class Test:
    """`j["a"] == 1` has the name j, one key, the operator == and one operand.

    A function is the operator of its first argument. `nots` counts the NOTs above the test.
    """

    def __init__(self, where, tokens, nots):
        self.where, self.nots, self._around = where, nots, ("", "")
        self.function = tokens[0].lower() if tokens[1:2] == ["("] else None
        self.name, *rest = tokens[2:] if self.function else tokens
        self.keys, words = [], []
        while rest[:1] == ["["] and rest[2:3] == ["]"]:
            self.keys.append(rest[1])
            del rest[:3]
        while rest and rest[0].lower() in _OPERATORS:
            words.append(rest.pop(0).lower())
        self.operator, self.operands = self.function or " ".join(words), rest

    @property
    def subject(self):
        return self.name + "".join(f"[{key}]" for key in self.keys)

    @property
    def templates(self):
        return [self.where.templates.get(e.strip("{ }")) for e in self.operands if is_template(e)]

    @property
    def values(self):
        """All constants, with lists flattened."""
        found = [e for value in self.templates for e in (value if type(value) is list else [value])]
        for token in self.operands:
            if is_string(token):
                found.append(unquoted(token))
            elif token.lower() in ("true", "false"):
                found.append(token.lower() == "true")
            elif token.lstrip("-")[:1].isdigit():
                first, *less = map(json.loads, token.split(" - "))
                found.append(first - sum(less))
        return found

    def also(self, word, condition):
        """Join it to a condition that other faults leave alone."""
        self._around = f"({self._around[0]}", f"{self._around[1]} {word} {condition})"

    def __str__(self):
        head = f"{self.function}({self.subject}" if self.function else self.subject
        operator = [] if self.function else [self.operator]
        return f"{self._around[0]}{' '.join([head, *operator, *self.operands])}{self._around[1]}"


class Filter:
    """That of a query, a delete or one branch of a search. `tree` is None if it is malformed."""

    def __init__(self, request):
        self._request, self._slot = request, "dsl" if hasattr(request, "dsl") else "expr"
        self.text, self.tests, self.groups = getattr(request, self._slot), [], []
        self.templates, self._tokens = template_values(request), _TOKEN.findall(self.text)[::-1]
        try:
            self.tree = self._joined("or", 0)
        except (ValueError, IndexError, RecursionError):
            self._tokens = ["malformed"]
        if self._tokens:
            self.tree, self.tests, self.groups = None, [], []

    def store(self):
        if self.tree:
            setattr(self._request, self._slot, str(self.tree))

    def _next(self):
        return _WORDS.get(self._tokens[-1], self._tokens[-1].lower()) if self._tokens else None

    def _joined(self, word, nots):
        operands = []
        while not operands or (self._next() == word and self._tokens.pop()):
            operands.append(self._joined("and", nots) if word == "or" else self._operand(nots))
        if len(operands) == 1:
            return operands[0]
        self.groups.append(Group(word, operands))
        return self.groups[-1]

    def _operand(self, nots):
        if self._next() == "not":
            self._tokens.pop()
            return Group("not", [self._operand(nots + 1)])
        if self._next() == "(":
            self._tokens.pop()
            inner = self._joined("or", nots)
            if self._tokens.pop() != ")":
                raise ValueError
            return inner
        tokens, depth = [], 0
        while depth or self._next() not in _ENDS:
            tokens.append(self._tokens.pop())
            depth += _BRACKETS.get(tokens[-1], 0)
        self.tests.append(Test(self, tokens, nots))
        return self.tests[-1]
