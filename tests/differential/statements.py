"""Random statements as trees, and their SQL for either side."""

import re
from dataclasses import dataclass, field, replace

from tests.differential.grammar import LITERALS, OPERANDS, RULES, TYPED_LITERALS

OURS, ORACLE = 0, 1
_SLOT = re.compile(r"@([a-z_]+\d?)")
_MAX_DEPTH = 9


@dataclass(frozen=True, eq=False)
class Node:
    rule: str
    forms: tuple[str, str]
    children: dict = field(default_factory=dict)
    parameter: tuple | None = None  # its type or None, its text, and whether it is sent in binary

    def walk(self, stop_at=()):
        yield self
        if self.rule not in stop_at:
            for child in self.children.values():
                yield from child.walk(stop_at)

    def find(self, *rules):
        """The outermost nodes of these rules."""
        return [node for node in self.walk(rules) if node.rule in rules]

    def swap(self, changes):
        """A copy in which each key of `changes` has given way to its value."""
        if self in changes or not self.children:
            return changes.get(self, self)
        children = {slot: child.swap(changes) for slot, child in self.children.items()}
        return self if children == self.children else replace(self, children=children)

    def render(self, side):
        """The SQL and its parameters."""
        numbers = {}

        def text(node):
            if node.parameter:
                return f"${numbers.setdefault(node, len(numbers) + 1)}"
            if not node.children:
                return node.forms[side]
            return _SLOT.sub(lambda slot: text(node.children[slot[1]]), node.forms[side])

        return text(self), [node.parameter for node in numbers]


def sql(form, **children):
    return Node("", (form, form), children)


def quote(text):
    return "NULL" if text is None else "'" + text.replace("'", "''") + "'"


def generate(chance, rule, binding=0.0, depth=0):
    """A tree of `rule`, in which the share `binding` of the literals are parameters."""
    if rule in LITERALS:
        return _literal(chance, rule, chance.random() < binding)
    form = chance.choice(RULES[rule]) if depth < _MAX_DEPTH else RULES[rule][0]
    forms = form if isinstance(form, tuple) else (form, form)
    children = {
        slot: generate(chance, slot.rstrip("23"), binding, depth + 1)
        for slot in dict.fromkeys(_SLOT.findall(forms[OURS]))
    }
    return Node(rule, forms, children)


def _literal(chance, kind, is_bound):
    type_name, values = LITERALS[kind]
    is_free = kind not in TYPED_LITERALS
    text = None if is_free and chance.random() < 0.06 else chance.choice(values)
    if text is None or type_name not in ("int4", "int8", "numeric", "float8", "bool"):
        written = quote(text)
    elif type_name == "float8" or text == "NaN":
        written = f"{quote(text)}::{type_name}"
    else:
        written = f"({text})" if text.startswith("-") else text
    is_typed = not is_free or chance.random() < 0.7
    parameter = (type_name if is_typed else None, text, is_typed and chance.random() < 0.5)
    return Node(kind, (written, written), parameter=parameter if is_bound else None)


def simpler(statement):
    """Statements that are one step simpler than this one."""
    plain = {"cond": "true", "few": "true", "outputs": "id", "returning": "", "conflict": ""}
    for node in statement.walk():
        if node.rule in plain and node.children:
            yield statement.swap({node: sql(plain[node.rule])})
        if node.rule in ("cond", "rows", *OPERANDS):
            rule = "row" if node.rule == "rows" else node.rule
            for inner in node.walk():
                if inner.rule == rule and inner is not node:
                    yield statement.swap({node: inner})
        if node.parameter:
            yield statement.swap({node: replace(node, parameter=None)})
