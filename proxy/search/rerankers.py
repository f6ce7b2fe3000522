"""The rerankers of a HYBRID search, and their options."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from proxy.catalog.schema import Collection, Field, Storage
from proxy.catalog.scope import match_name
from proxy.errors import SqlError, State, suggest
from proxy.expressions.coercion import FLOATS, INTEGERS, MOMENTS, STRINGS
from proxy.expressions.options import (
    ANY_NUMBER,
    BOOLEAN,
    STRING,
    WEIGHTS,
    Options,
    OptionType,
    choice,
    integer,
    invalid_option,
    number,
)
from proxy.milvus.requests import Decay, Model, Reranker, Rrf, Weighted
from proxy.pgtypes import (
    INTERVAL,
    TEXT,
    TIMESTAMPTZ,
)
from proxy.pgtypes.intervals import microseconds
from sqlparse_ext.expressions import Name

_PROVIDERS = ("ali", "cohere", "siliconflow", "voyageai")
_AIMED_PROVIDERS = ("tei", "vllm")  # Milvus takes their address from the request alone


@dataclass(frozen=True, slots=True)
class Given:
    """The options with their values, and what they are checked against."""

    options: Options
    values: Mapping[str, Any]
    collection: Collection
    branch_count: int

    def require(self, name: str, by: str = "reranker") -> Any:
        if name not in self.values:
            raise self.invalid(by, f'option "{by}" needs "{name}" here')
        return self.values[name]

    def invalid(self, name: str, message: str, hint: str | None = None) -> SqlError:
        return invalid_option(message, self.options[name].position, hint)

    def field(self, option: str) -> Field:
        text = self.require(option)
        if found := find_field(self.collection, text):
            return found
        names = [each.name for each in self.collection.fields]
        raise SqlError(
            State.UNDEFINED_COLUMN,
            f'column "{text}" does not exist',
            position=self.options[option].value.position,
            hint=suggest(text, names) or "It must be a declared column, not a dynamic key.",
        )


def find_field(collection: Collection, text: str) -> Field | None:
    fields = {each.name: each for each in collection.fields}
    return fields.get(match_name(Name(text, False, 0), fields) or "")


def _rrf(given: Given) -> Reranker:
    return Rrf(given.values.get("k", 60))


def _weighted(given: Given) -> Reranker:
    weights = given.require("weights")
    if len(weights) != given.branch_count:
        raise given.invalid(
            "weights", f"{given.branch_count} branches need as many weights, not {len(weights)}"
        )
    return Weighted(tuple(weights), given.values.get("norm_score", True))


def _decay(given: Given) -> Reranker:
    field, values = given.field("field"), given.values
    if field.type not in (*INTEGERS, *FLOATS, TIMESTAMPTZ):
        raise given.invalid(
            "field",
            f'cannot decay by "{field.name}", which is {field.type.label}',
            "Milvus decays by an integer, floating-point or timestamptz column.",
        )
    function = given.require("function")
    spans = [given.require("origin"), given.require("scale"), values.get("offset")]
    if field.type is TIMESTAMPTZ:
        if not isinstance(spans[0], datetime):
            raise given.invalid("field", "a timestamp column must be named without a parameter")
        spans = [each and microseconds(each) for each in spans]
    origin, scale, offset = (float(each or 0) for each in spans)
    return Decay(
        field,
        function.lower(),
        origin,
        scale,
        offset,
        values.get("decay", 0.5),
        values.get("score_mode", "max").lower(),
        values.get("norm_score", True),
    )


def _model(given: Given) -> Reranker:
    field, provider = given.field("field"), given.require("provider").lower()
    if field.storage is not Storage.VARCHAR:
        raise given.invalid(
            "field", f'a model reads text, and "{field.name}" is {field.type.label}'
        )
    if provider in _AIMED_PROVIDERS:
        raise SqlError(
            State.FEATURE_NOT_SUPPORTED,
            f'provider "{provider}" needs an endpoint, which a statement may not choose',
            position=given.options["provider"].value.position,
            hint=f"Use one that the server configures: {', '.join(_PROVIDERS)}.",
        )
    options = {"model_name": given.require("model_name")}
    if size := given.values.get("max_client_batch_size"):
        options["max_client_batch_size"] = size
    return Model(field, provider, given.require("query"), options)


def _duration(span: str, holds: Callable[[int], bool]) -> OptionType:
    return OptionType(
        f"{span}, such as '7 days'",
        INTERVAL,
        (INTERVAL, *STRINGS),
        lambda value: holds(microseconds(value)),
    )


_WORDS = OptionType("a string that is not empty", TEXT, STRING.accepted, lambda text: bool(text))
_DECAY_OPTIONS = {
    "field": STRING,
    "function": choice("gauss", "exp", "linear"),
    "origin": ANY_NUMBER,
    "scale": number("number above 0", lambda scale: scale > 0),
    "offset": number("number of at least 0", lambda offset: offset >= 0),
    "decay": number("number above 0 and below 1", lambda decay: 0 < decay < 1),
    "score_mode": choice("max", "sum", "avg"),
    "norm_score": BOOLEAN,
}
_MODEL_OPTIONS = {
    "field": STRING,
    "provider": choice(*_PROVIDERS, *_AIMED_PROVIDERS),
    "model_name": _WORDS,
    "query": _WORDS,
    "max_client_batch_size": integer(1),
}
RERANKERS: dict[str, tuple[Callable[[Given], Reranker], dict[str, OptionType]]] = {
    "rrf": (_rrf, {"k": number("number above 0 and below 16384", lambda k: 0 < k < 16_384)}),
    "weighted": (_weighted, {"weights": WEIGHTS, "norm_score": BOOLEAN}),
    "decay": (_decay, _DECAY_OPTIONS),
    "model": (_model, _MODEL_OPTIONS),
}
RERANKER_OPTIONS = {name: each for _, own in RERANKERS.values() for name, each in own.items()}
# In the place of the numbers, for a decay by a timestamp.
TIME_OPTIONS = {
    "origin": OptionType(
        "a time, such as now()",
        TIMESTAMPTZ,
        (*MOMENTS, *STRINGS),
        lambda value: isinstance(value, datetime),
    ),
    "scale": _duration("a positive duration", lambda span: span > 0),
    "offset": _duration("a duration that is not negative", lambda span: span >= 0),
}


def build_reranker(given: Given) -> Reranker:
    name = given.values["reranker"].lower()
    if name not in RERANKERS:
        raise invalid_option(
            f'unknown reranker "{name}"',
            given.options["reranker"].value.position,
            f"The rerankers are: {', '.join(RERANKERS)}.",
        )
    build, own = RERANKERS[name]
    for option in given.values:
        if option in RERANKER_OPTIONS and option not in own:
            raise given.invalid(
                option,
                f'reranker "{name}" has no option "{option}"',
                f"Its options are: {', '.join(own)}.",
            )
    return build(given)
