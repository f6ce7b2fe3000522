"""LIKE patterns, as the plainest tests that mean the same."""

import re
import sys

Test = tuple[str, str]  # a comparison or "like", and its text

_TOKEN = re.compile(r"\\?.", re.DOTALL)
_WILDCARDS = ("%", "_")
_SURROGATES = range(0xD800, 0xE000)


def rewrite_like(pattern: str) -> list[Test]:
    """Tests that must all hold."""
    written = _TOKEN.findall(pattern)
    tokens = [
        each for each, before in zip(written, ["", *written], strict=False) if each + before != "%%"
    ]
    stem = tokens[:-1] if tokens[-1:] == ["%"] else tokens
    if any(each in _WILDCARDS for each in stem):
        return [("like", "".join(tokens))]
    text = "".join(each[-1] for each in stem)
    return [("==", text)] if stem == tokens else _starts_with(text)


def _starts_with(prefix: str) -> list[Test]:
    """A range: it needs no escapes, travels as template values, and any index serves it."""
    stem = prefix.rstrip(chr(sys.maxunicode))
    if not stem:
        return [(">=", prefix)]
    following = ord(stem[-1]) + 1
    following = _SURROGATES.stop if following in _SURROGATES else following
    return [(">=", prefix), ("<", stem[:-1] + chr(following))]
