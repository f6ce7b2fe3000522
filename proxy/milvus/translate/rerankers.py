"""The reranker of a hybrid search: what a release can do of it, and how it is asked for."""

from typing import Any

import orjson

from proxy.catalog.capabilities import Capabilities
from proxy.errors import SqlError, State
from proxy.milvus.protos import Message, add_pairs, schema_pb
from proxy.milvus.requests import Decay, Hybrid, Model, Reranker, Rrf, Weighted


def parameters_of(reranker: Reranker) -> tuple[str, dict[str, Any]]:
    """Its name and its parameters, as Milvus spells them."""
    match reranker:
        case Rrf():
            return "rrf", {"k": reranker.k}
        case Weighted():
            return "weighted", {"weights": reranker.weights, "norm_score": reranker.norm_score}
        case Decay():
            names = ("function", "origin", "scale", "offset", "decay", "score_mode", "norm_score")
            return "decay", {name: getattr(reranker, name) for name in names}
        case Model():
            asked = {"provider": reranker.provider, "queries": [reranker.query]}
            return "model", {**asked, **reranker.options}


def add_reranker(request: Message, reranker: Reranker) -> None:
    name, parameters = parameters_of(reranker)
    if isinstance(reranker, Rrf | Weighted):
        add_pairs(request.rank_params, strategy=name, params=orjson.dumps(parameters).decode())
        return
    function = request.function_score.functions.add(
        name=name, type=schema_pb.Rerank, input_field_names=[reranker.field.name]
    )
    written = {
        key: value if isinstance(value, str) else orjson.dumps(value).decode()
        for key, value in parameters.items()
    }
    add_pairs(function.params, reranker=name, **written)


def check_reranker(request: Hybrid, capabilities: Capabilities) -> None:
    reranker = request.reranker
    if isinstance(reranker, Decay | Model) and not capabilities.rerank_functions:
        raise _refusal(  # it would skip the function, and use rrf
            f"Milvus {capabilities.version} has only the rerankers rrf and weighted",
            "Use Milvus 2.6 or later.",
        )
    raw_scores = isinstance(reranker, Weighted) and not reranker.norm_score
    if raw_scores and all(each.metric.is_distance for each in request.branches):
        raise _refusal(
            "norm_score = false cannot fuse distances: Milvus would count a row that a branch "
            "did not find as a perfect match there",
            "Leave norm_score on, or use the rrf reranker.",
        )


def _refusal(message: str, hint: str) -> SqlError:
    return SqlError(State.FEATURE_NOT_SUPPORTED, message, hint=hint)
