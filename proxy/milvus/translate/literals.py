"""The only code that writes a name or a value into the text of a Milvus expression."""

import re
from datetime import UTC, datetime
from functools import lru_cache

from proxy.errors import NotNative
from proxy.model.filters import Path, Scalar, Subject
from proxy.model.schema import DYNAMIC_FIELD

# The escapes that every release reads. Anything else goes raw.
_ESCAPES = str.maketrans({"\\": "\\\\", '"': '\\"', "\n": "\\n", "\r": "\\r"})
_IDENTIFIER = re.compile(r"[A-Za-z_]\w*", re.ASCII)
_KEYWORDS = re.compile(
    r"and|or|not|in|is|null|like|exists|true|false|iso|interval|array_length|random_sample"
    r"|(text|phrase)_match|(array|json)_contains(_all|_any)?",
    re.IGNORECASE,
)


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
    if field.dynamic:
        return DYNAMIC_FIELD + _subscripts((field.name, *keys))
    return _checked(field.name) + _subscripts(keys) if keys else _checked(field.name)


def _subscripts(keys: tuple[str | int, ...]) -> str:
    return "".join(f"[{write_literal(key)}]" for key in keys)


@lru_cache(maxsize=4096)
def can_be_named(name: str) -> bool:
    is_plain = _IDENTIFIER.fullmatch(name) and not _KEYWORDS.fullmatch(name)
    return bool(is_plain) or name == DYNAMIC_FIELD


def _checked(name: str) -> str:
    if not can_be_named(name):
        raise NotNative(
            f'Milvus cannot filter on a field named "{name}"',
            hint="Its filter language reserves the name, and has no quoting. Rename the field.",
        )
    return name
