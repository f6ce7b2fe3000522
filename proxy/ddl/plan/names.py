"""The names that Milvus takes."""

import re

from proxy.errors import SqlError, State
from sqlparse_ext.expressions import Name

MAX_LENGTH = 255

_NAME = re.compile(r"[A-Za-z_]\w*", re.ASCII)
# Words of Milvus's filter language, which has no quoting, and names that an engine or we use.
_RESERVED_COLUMNS = re.compile(
    r"and|or|not|in|is|null|like|exists|true|false|iso|interval|array_length|random_sample"
    r"|(text|phrase)_match|(array|json)_contains(_all|_any)?|_seq|_partition|_score|_pgmilvus\w*",
    re.IGNORECASE,
)


def checked_name(name: Name, kind: str) -> str:
    """The name for a new table, column, partition, alias or database."""
    text, position = name.text, name.position
    if len(text) > MAX_LENGTH:
        message = f"a {kind} name can have at most {MAX_LENGTH} characters"
        raise SqlError(State.NAME_TOO_LONG, message, position=position)
    if not _NAME.fullmatch(text):
        raise SqlError(
            State.INVALID_NAME,
            f'Milvus does not take "{text}" as a {kind} name',
            position=position,
            hint="Use ASCII letters, digits and underscores, and no digit first.",
        )
    if kind == "column" and _RESERVED_COLUMNS.fullmatch(text):
        message = f'column name "{text}" is reserved'
        raise SqlError(State.INVALID_NAME, message, position=position, hint="Choose another name.")
    return text
