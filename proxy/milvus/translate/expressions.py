"""Filters as Milvus's boolean expressions. No other code writes a name or a value into one.

The forms chosen here mean the same with or without an index, and whether a release's NOT has two
truth values or three.
"""

import math
import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from typing import Any

from proxy.catalog.capabilities import Capabilities, Feature
from proxy.catalog.schema import DYNAMIC_FIELD, Field, Storage
from proxy.conditions import filters
from proxy.conditions.filters import ALWAYS, NEGATED, NEVER, Filter, Operator, Path, Scalar, Subject
from proxy.errors import NotNative, SqlError, State, not_supported

MAX_DEPTH = 64  # Milvus parses and evaluates a filter by recursion

_SYMBOLS = {"=": "==", "<>": "!=", "<": "<", "<=": "<=", ">": ">", ">=": ">="}
_KINDS = {str: "string", int: "number", float: "number", bool: "boolean"}
_LARGEST = {Storage.FLOAT: 3.4028234663852886e38, Storage.DOUBLE: sys.float_info.max}


@dataclass(slots=True)
class Expression:
    text: str
    values: dict[str, Any]  # what the {names} in the text stand for


def render(rows: Filter, capabilities: Capabilities, key: Field) -> Expression:
    if rows is ALWAYS:
        return Expression("", {})
    writer = _Writer(capabilities, key)
    return Expression(writer.write(rows), writer.values)


class _Writer:
    def __init__(self, capabilities: Capabilities, key: Field) -> None:
        self.values: dict[str, Any] = {}
        self._capabilities = capabilities
        self._key = key

    def write(self, rows: Filter, depth: int = 0) -> str:
        match rows:
            case filters.Compare(subject, operator, value):
                return self._compare(subject, operator, value)
            case filters.AllOf() | filters.AnyOf():
                return self._group(rows, depth)
            case filters.Holds():
                return self._holds(rows)
            case filters.Doubt(cause=SqlError() as cause):
                raise cause
            case filters.OneOf(Path() as path, values, negated):
                return self._path_one_of(path, values, negated)
            case filters.OneOf(Field() as field, values, negated):
                return self._one_of(field, values, negated)
            case filters.IsNull(Path() as path, negated) if not self._capabilities.has(
                Feature.JSON_NULL
            ):
                return f"({_is_scalar(write_name(path))})" if negated else self._every_row()
            case filters.IsNull(subject, negated):
                return f"{write_name(subject)} is {'not null' if negated else 'null'}"
            case filters.CompareFields():
                return _compare_fields(rows)
            case filters.Like():
                return self._like(rows)
            case filters.Contains(subject, quantifier, values, negated):
                kind = "json" if isinstance(subject, Path) else "array"
                listed = self._under(negated)._value([*values])
                call = f"{kind}_contains_{quantifier}({write_name(subject)}, {listed})"
                return _negation(subject, call) if negated else call
            case filters.IsEmpty(field, negated):
                return _present(
                    field, f"array_length({write_name(field)}) {'>' if negated else '=='} 0"
                )
            case filters.TextMatch():
                return self._match(rows)
        raise AssertionError(rows)

    def _group(self, group: filters.AllOf | filters.AnyOf, depth: int) -> str:
        if group is NEVER:
            return "({0} < {1} and {0} > {1})".format(*self._some_key())
        if depth > MAX_DEPTH:
            raise SqlError(
                State.STATEMENT_TOO_COMPLEX,
                f"the condition nests AND and OR more than {MAX_DEPTH} levels deep",
                hint="Flat lists of AND or OR may be of any length.",
            )
        parts = [self.write(each, depth + 1) for each in group.filters]
        word = "and" if isinstance(group, filters.AllOf) else "or"
        return _joined(word, parts) if depth else f" {word} ".join(parts)

    def _every_row(self) -> str:
        return "({0} < {1} or {0} >= {1})".format(*self._some_key())

    def _some_key(self) -> tuple[str, str]:
        return write_name(self._key), '""' if self._key.storage is Storage.VARCHAR else "0"

    def _under(self, negation: bool) -> "_Writer":
        """The writer for values that may stand under a `not`."""
        if not negation or self._capabilities.has(Feature.NEGATED_TEMPLATES):
            return self
        rest = self._capabilities.features - {Feature.FILTER_TEMPLATES, Feature.PATTERN_TEMPLATES}
        return _Writer(replace(self._capabilities, features=rest), self._key)

    def _value(self, value: Any) -> str:
        if not self._capabilities.has(Feature.FILTER_TEMPLATES) or isinstance(value, datetime):
            return write_literal(value)
        name = f"v{len(self.values)}"
        self.values[name] = value
        return f"{{{name}}}"

    def _pattern(self, text: str) -> str:
        return (
            self._value(text)
            if self._capabilities.has(Feature.PATTERN_TEMPLATES)
            else write_literal(text)
        )

    def _test(self, subject: Subject, operator: Operator, value: Scalar) -> str:
        return f"{write_name(subject)} {_SYMBOLS[operator]} {self._value(value)}"

    def _compare(self, subject: Subject, operator: Operator, value: Scalar) -> str:
        if isinstance(subject, Path):
            if operator in ("=", "<>"):
                return self._path_one_of(subject, [value], negated=operator == "<>")
        elif isinstance(value, float):
            if not math.isfinite(value):
                return self._compare_beyond(subject, operator, value)
            if operator in (">", ">="):  # NaN is greater, but passes no comparison in Milvus
                return _negation(
                    subject, self._under(True)._test(subject, NEGATED[operator], value)
                )
        test = self._test(subject, operator, value)
        return _present(subject, test) if operator == "<>" else test

    def _compare_beyond(self, field: Field, operator: Operator, value: float) -> str:
        """Infinity and NaN have no literal, so name the stretches of the line that qualify."""
        name, largest = write_name(field), _LARGEST[field.storage]
        stretches = (
            (-math.inf, f"{name} < {-largest}"),
            (0.0, f"({name} >= {-largest} and {name} <= {largest})"),
            (math.inf, f"{name} > {largest}"),
            (math.nan, _is_nan(field)),
        )
        tests = [test for sample, test in stretches if filters.holds(sample, operator, value)]
        return _joined("or", tests) if tests else self.write(NEVER)

    def _one_of(self, field: Field, values: Sequence[Scalar], negated: bool) -> str:
        listed, apart = values, []
        if isinstance(values[0], float | datetime):
            listed = [each for each in values if _can_be_listed(each)]
            apart = [each for each in values if not _can_be_listed(each)]
        tests = [self._compare(field, "<>" if negated else "=", each) for each in apart]
        if listed:
            written = self._under(negated)._value([*listed])
            test = f"{write_name(field)} {'not in' if negated else 'in'} {written}"
            tests.append(_present(field, test) if negated else test)
        return _joined("and" if negated else "or", tests)

    def _path_one_of(self, path: Path, values: Sequence[Scalar], negated: bool) -> str:
        texts = [each for each in values if isinstance(each, str)]
        if not negated:  # in a list, a server would not take 1.0 for 1
            listed = [f"{write_name(path)} in {self._value(texts)}"] if texts[1:] else []
            apart = [each for each in values if not (listed and isinstance(each, str))]
            return _joined("or", [*listed, *(self._test(path, "=", each) for each in apart)])
        # Newer servers find a value of another JSON type neither equal nor unequal.
        kinds, tests = _kinds(write_name(path)), []
        for kind in kinds:
            alike = [each for each in values if _KINDS[type(each)] == kind]
            if unequal := [self._test(path, "<>", each) for each in alike]:
                others = [test for other in kinds if other != kind for test in kinds[other]]
                tests.append(_joined("or", [_joined("and", unequal), *others]))
        return _joined("and", [self.write(filters.IsNull(path, negated=True)), *tests])

    def _holds(self, test: filters.Holds) -> str:
        name, able = write_name(test.path), self._capabilities
        if test.what == "nothing":
            return (
                f"{name} is null"
                if able.has(Feature.JSON_NULL) and able.has(Feature.EMPTY_JSON)
                else self.write(NEVER)
            )
        if not (able.has(Feature.JSON_NULL) and able.has(Feature.JSON_MISMATCH)):
            return self._every_row()
        hidden = [] if able.has(Feature.EMPTY_JSON) else [f"{name} is null"]
        if test.what == "hidden":
            return hidden[0] if hidden else self.write(NEVER)
        return _joined("or", [_negation(test.path, _is_scalar(name)), *hidden])

    def _like(self, like: filters.Like) -> str:
        name, own = write_name(like.subject), self._under(like.negated)
        tests = [
            f"{name} {operator} {(own._pattern if operator == 'like' else own._value)(text)}"
            for operator, text in _like_tests(like.pattern)
        ]
        text = _joined("and", tests)
        if like.negated and isinstance(like.subject, Path):
            return f'({name} >= "" and (not ({text})))'
        return _negation(like.subject, text) if like.negated else text

    def _match(self, match: filters.TextMatch) -> str:
        arguments = f"{write_name(match.field)}, {self._pattern(match.text)}"
        if match.slop is None:
            call = f"text_match({arguments})"
        elif self._capabilities.has(Feature.PHRASE_MATCH):
            call = f"phrase_match({arguments}, {write_literal(match.slop)})"
        else:
            message = f"Milvus {self._capabilities.version} has no phrase_match"
            raise not_supported(message, hint="Use Milvus 2.5.17 or later.")
        return _negation(match.field, call) if match.negated else call


def _joined(word: str, tests: Sequence[str]) -> str:
    return tests[0] if len(tests) == 1 else f"({f' {word} '.join(tests)})"


def _present(subject: Subject, test: str) -> str:
    """Keep NULL out of a test that some release lets it pass."""
    if isinstance(subject, Path) or subject.nullable:
        return f"({write_name(subject)} is not null and {test})"
    return test


def _negation(subject: Subject, test: str) -> str:
    return _present(subject, f"(not ({test}))")


def _kinds(name: str) -> dict[str, list[str]]:
    """For each type of JSON scalar, tests of which one holds for every value of the type."""
    return {
        "string": [f'{name} >= ""'],
        "number": [f"{name} < 0", f"{name} >= 0"],
        "boolean": [f"{name} == true", f"{name} == false"],
    }


def _is_scalar(name: str) -> str:
    return " or ".join(each for tests in _kinds(name).values() for each in tests)


def _can_be_listed(value: Scalar) -> bool:
    """A list takes no timestamp, and tells 0 from -0."""
    return isinstance(value, float) and math.isfinite(value) and value != 0


def _is_nan(field: Field) -> str:
    return _negation(field, f"{write_name(field)} < 0.0 or {write_name(field)} >= 0.0")


def _compare_fields(comparison: filters.CompareFields) -> str:
    left, operator, right = comparison.left, comparison.operator, comparison.right
    test = f"{write_name(left)} {_SYMBOLS[operator]} {write_name(right)}"
    if left.storage in _LARGEST:
        both = f"({_is_nan(left)} and {_is_nan(right)})"
        test = {
            "=": f"({test} or {both})",
            "<>": f"({test} and (not {both}))",
            "<": f"({test} or ({_is_nan(right)} and (not {_is_nan(left)})))",
            ">": f"({test} or ({_is_nan(left)} and (not {_is_nan(right)})))",
            "<=": f"({test} or {_is_nan(right)})",
            ">=": f"({test} or {_is_nan(left)})",
        }[operator]
    return _present(left, _present(right, test))


_TOKEN = re.compile(r"\\?.", re.DOTALL)
_WILDCARDS = ("%", "_")
_SURROGATES = range(0xD800, 0xE000)


def _like_tests(pattern: str) -> list[tuple[str, str]]:
    """A LIKE pattern as operators and their texts, which must all hold."""
    written = _TOKEN.findall(pattern)
    tokens = [
        each for each, before in zip(written, ["", *written], strict=False) if each + before != "%%"
    ]
    stem = tokens[:-1] if tokens[-1:] == ["%"] else tokens
    if any(each in _WILDCARDS for each in stem):
        return [("like", "".join(tokens))]
    text = "".join(each[-1] for each in stem)
    if stem == tokens:
        return [("==", text)]
    # A prefix is a range: it needs no escapes, travels as template values, and any index serves it.
    if not (start := text.rstrip(chr(sys.maxunicode))):
        return [(">=", text)]
    following = ord(start[-1]) + 1
    following = _SURROGATES.stop if following in _SURROGATES else following
    return [(">=", text), ("<", start[:-1] + chr(following))]


# The escapes that every release reads. Anything else goes raw.
_ESCAPES = str.maketrans({"\\": "\\\\", '"': '\\"', "\n": "\\n", "\r": "\\r"})


def write_literal(value: Scalar | list[Scalar]) -> str:
    match value:
        case str():
            return f'"{value.translate(_ESCAPES)}"'
        case bool():
            return "true" if value else "false"
        case list():
            return f"[{', '.join(map(write_literal, value))}]"
        case datetime():
            return f'ISO "{value.astimezone(UTC).replace(tzinfo=None).isoformat()}Z"'
    return repr(value)


def write_name(subject: Subject) -> str:
    field, keys = (subject.field, subject.keys) if isinstance(subject, Path) else (subject, ())
    name, keys = (DYNAMIC_FIELD, (field.name, *keys)) if field.dynamic else (field.name, keys)
    if not filters.can_be_named(name):
        raise NotNative(
            f'Milvus cannot filter on a field named "{name}"',
            hint="Its filter language reserves the name, and has no quoting. Rename the field.",
        )
    return name + "".join(f"[{write_literal(key)}]" for key in keys) if keys else name
