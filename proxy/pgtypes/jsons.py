"""json and jsonb. A value is its JSON text."""

import json
import re
from decimal import Decimal
from json.encoder import encode_basestring
from typing import Any, NoReturn

from proxy.errors import SqlError, State
from proxy.pgtypes.base import PgType, Style, invalid_binary, invalid_text
from proxy.pgtypes.numbers import numeric_text, read_numeric
from proxy.pgtypes.strings import NUL_SHOWN, TEXT, decode_text, encode_text

_CONSTANTS = {None: "null", True: "true", False: "false"}
_NUL = re.compile(r"(?<!\\)((?:\\\\)*+)\\u0000")  # after an even number of backslashes


def _refuse_constant(name: str) -> NoReturn:
    raise invalid_text("json", name)


_JSONB = json.JSONDecoder(
    parse_float=read_numeric, parse_int=read_numeric, parse_constant=_refuse_constant
)
_JSON = json.JSONDecoder(parse_float=str, parse_int=str, parse_constant=_refuse_constant)


def _too_deep() -> SqlError:
    return SqlError(State.STATEMENT_TOO_COMPLEX, "JSON value is nested too deeply")


def load_json(text: str, decoder: json.JSONDecoder = _JSONB) -> Any:
    """The Python form of JSON text, with numbers as Decimals."""
    try:
        return decoder.decode(text)
    except json.JSONDecodeError as error:
        raise invalid_text("json", text, f"{error}.") from None
    except RecursionError:
        raise _too_deep() from None


def has_json_nul(text: str) -> bool:
    return "\\u0000" in text and _NUL.search(text) is not None


def jsonb_text(json: str | bytes) -> str:
    """JSON as PostgreSQL's jsonb prints it."""
    text = stored_jsonb(json if isinstance(json, str) else decode_text(json))
    if has_json_nul(text):
        raise SqlError(
            State.UNTRANSLATABLE_CHARACTER,
            "unsupported Unicode escape sequence",
            detail="\\u0000 cannot be converted to text.",
        )
    return text


def stored_jsonb(text: str) -> str:
    """Like `jsonb_text`, for JSON from Milvus, which may have a NUL."""
    try:
        return _print(load_json(text))
    except UnicodeEncodeError:
        raise invalid_text("json", text, "Unicode surrogates must come in pairs.") from None
    except RecursionError:
        raise _too_deep() from None


def _print(value: Any) -> str:
    match value:
        case str():
            value.encode()  # raises for a lone surrogate
            return encode_basestring(value)
        case Decimal():
            return numeric_text(value)
        case list():
            return "[" + ", ".join(map(_print, value)) + "]"
        case dict():
            keys = sorted(value, key=lambda key: (len(key.encode()), key))
            return "{" + ", ".join([f"{_print(key)}: {_print(value[key])}" for key in keys]) + "}"
    return _CONSTANTS[value]


def _read_json(text: str, _: Style | None = None) -> str:
    load_json(text, _JSON)
    return text


def _receive_json(data: bytes) -> str:
    return _read_json(decode_text(data))


def _read_jsonb(text: str, _: Style) -> str:
    return jsonb_text(text)


def _receive_jsonb(data: bytes) -> str:
    if data[:1] != b"\1":
        raise invalid_binary("jsonb")
    return jsonb_text(decode_text(data[1:]))


def _write_jsonb(text: str, _: Style | None = None) -> bytes:
    if has_json_nul(text):
        text = jsonb_text(_NUL.sub(rf"\1{NUL_SHOWN}", text))  # which may reorder its keys
    return text.encode()


def _send_jsonb(text: str) -> bytes:
    return b"\1" + _write_jsonb(text)


JSON = PgType(114, "json", "json", -1, _read_json, TEXT.output, _receive_json, encode_text)
JSONB = PgType(3802, "jsonb", "jsonb", -1, _read_jsonb, _write_jsonb, _receive_jsonb, _send_jsonb)
