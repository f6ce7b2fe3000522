"""The analyzer of a text column, as Milvus's analyzer_params in compact JSON."""

from typing import Any

import orjson

from proxy.errors import SqlError, State
from proxy.model.capabilities import Capabilities
from sqlparse_ext.expressions import Constant

# The icu tokenizer finds words in any script, but also gives spaces and punctuation as tokens.
# Milvus's removepunct would drop "don't" and "3.14" with them, so this keeps whatever has a letter
# or a digit.
_WORDS = {"type": "regex", "expr": r"[\p{L}\p{N}]"}
_BY_TOKENIZER = {
    "icu": {"tokenizer": "icu", "filter": ["lowercase", _WORDS]},
    "jieba": {"tokenizer": "jieba", "filter": ["lowercase", "cnalphanumonly"]},
    "whitespace": {"tokenizer": "whitespace", "filter": ["lowercase"]},
}


def _compact(settings: Any) -> str:
    return orjson.dumps(settings, option=orjson.OPT_SORT_KEYS).decode()


ANY_SCRIPT, STANDARD = _compact(_BY_TOKENIZER["icu"]), "{}"


def default_analyzer(can: Capabilities) -> str:
    return ANY_SCRIPT if can.icu else STANDARD


def read_analyzer(written: Constant) -> str:
    """Given in JSON, or by the name of a built-in analyzer or of a tokenizer."""
    text = written.text
    if not text.lstrip().startswith("{"):
        return STANDARD if text == "standard" else _compact(_BY_TOKENIZER.get(text, {"type": text}))
    try:
        settings = orjson.loads(text)
    except orjson.JSONDecodeError as error:
        message = f"the analyzer is not valid JSON: {error}"
        raise SqlError(State.INVALID_PARAMETER_VALUE, message, position=written.position) from None
    if "type" in settings and (ignored := settings.keys() - {"type", "stop_words"}):
        raise SqlError(
            State.FEATURE_NOT_SUPPORTED,
            f'Milvus would ignore "{min(ignored)}" beside the type of a built-in analyzer',
            position=written.position,
            hint='Leave "type" out, and give a "tokenizer" and a list of filters under "filter".',
        )
    return _compact(settings)
