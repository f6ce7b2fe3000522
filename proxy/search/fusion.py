"""The outer WITH of a HYBRID search: reranker, grouping and rounding."""

from dataclasses import dataclass

from proxy.catalog.schema import Collection, Storage
from proxy.errors import SqlError, State
from proxy.expressions.bindings import Bindings, Late, ParameterTypes, late
from proxy.expressions.options import (
    BOOLEAN,
    STRING,
    evaluate_options,
    integer,
    option_values,
    plan_options,
)
from proxy.milvus.requests import Grouping
from proxy.milvus.rerankers import (
    RERANKER_OPTIONS,
    RERANKERS,
    TIME_OPTIONS,
    FunctionReranker,
    Given,
    Reranker,
    build_reranker,
    find_field,
)
from proxy.search.branch import BRANCH_OPTIONS
from sqlparse_ext.expressions import Constant
from sqlparse_ext.statements import Hybrid, Option


@dataclass(frozen=True, slots=True)
class Fusion:
    reranker: Reranker
    round_decimal: int
    grouping: Grouping | None
    group_limit: int
    group_offset: int


_GROUP_OPTIONS = {
    "group_by_field": STRING,
    "group_limit": integer(1),
    "group_offset": integer(0),
    "group_size": integer(1),
    "strict_group_size": BOOLEAN,
}
OUTER_OPTIONS = {
    "reranker": STRING,
    "round_decimal": integer(-1, 6),
    **RERANKER_OPTIONS,
    **_GROUP_OPTIONS,
}
_MISPLACED = {
    **dict.fromkeys(BRANCH_OPTIONS, "It belongs in a branch's own WITH, after its LIMIT."),
    **dict.fromkeys(
        ("endpoint", "url", "credential", "api_key"),
        "A provider's address and credential come from the Milvus server's configuration.",
    ),
}
_PAGING = "Write LIMIT and OFFSET before WITH."
_NAME_A_RERANKER = "End the statement with WITH (reranker = 'rrf'). The rerankers are: {}."


def plan_fusion(
    hybrid: Hybrid, written: tuple[Option, ...], collection: Collection, parameters: ParameterTypes
) -> Late[Fusion]:
    paging = ["limit"] if any(e.name.text == "field" for e in written) else ["limit", "offset"]
    by_time = _decays_by_time(written, collection)
    known = OUTER_OPTIONS | TIME_OPTIONS if by_time else OUTER_OPTIONS
    options = plan_options(written, known, _MISPLACED | dict.fromkeys(paging, _PAGING), parameters)
    if "reranker" not in options:
        raise SqlError(
            State.INVALID_PARAMETER_VALUE if written else State.SYNTAX_ERROR,
            "HYBRID needs a reranker",
            position=hybrid.position,
            hint=_NAME_A_RERANKER.format(", ".join(RERANKERS)),
        )

    def fuse(bindings: Bindings) -> Fusion:
        values = evaluate_options(options, bindings)
        return _fuse(Given(options, values, collection, len(hybrid.branches)))

    # A time is read in the zone of the session that runs the plan.
    return fuse if by_time else late(fuse, option_values(options))


def _decays_by_time(written: tuple[Option, ...], collection: Collection) -> bool:
    named = next((each.value for each in written if each.name.text == "field"), None)
    field = find_field(collection, named.text) if isinstance(named, Constant) else None
    return field is not None and field.storage is Storage.TIMESTAMPTZ


def _fuse(given: Given) -> Fusion:
    values, reranker, grouping = given.values, build_reranker(given), _grouping(given)
    if grouping and isinstance(reranker, FunctionReranker):
        raise SqlError(
            State.FEATURE_NOT_SUPPORTED,
            f'Milvus cannot group a search with reranker "{values["reranker"]}"',
            position=given.options["group_by_field"].position,
            hint="Put the search in a subquery, and use DISTINCT ON around it.",
        )
    return Fusion(
        reranker,
        values.get("round_decimal", -1),
        grouping,
        values.get("group_limit", 0),
        values.get("group_offset", 0),
    )


def _grouping(given: Given) -> Grouping | None:
    first = next((name for name in given.values if name in _GROUP_OPTIONS), None)
    if first is None:
        return None
    given.require("group_by_field", by=first)
    given.require("group_limit", by="group_by_field")
    field = given.field("group_by_field")
    if not field.storage.row.is_discrete:
        raise given.invalid(
            "group_by_field",
            f'cannot group by "{field.name}", which is {field.type.label}',
            "Milvus groups by a boolean, integer or varchar column.",
        )
    return Grouping(field, given.values.get("group_size"), given.values.get("strict_group_size"))
