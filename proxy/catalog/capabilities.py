"""What a release of Milvus can do. This is the one place that tells releases apart."""

import re
from dataclasses import dataclass

from proxy.errors import SqlError, State


@dataclass(frozen=True, slots=True)
class Capabilities:
    version: str
    filter_templates: bool  # takes {name} with values beside the expression
    pattern_templates: bool  # also as the pattern of LIKE and the text of text_match
    negated_templates: bool  # also under `not`, where older releases leave them unfilled
    icu: bool  # has the icu tokenizer and the regex filter
    phrase_match: bool
    null_vectors: bool
    adds_fields: bool
    rerank_functions: bool  # has rerankers besides rrf and weighted
    truncates: bool
    own_keys: bool  # takes keys from the client for an auto_id field, and keeps them in an upsert
    nonfinite: bool  # takes NaN and infinity in a scalar field
    json_null: bool  # has `is null` on a JSON path
    empty_json: bool  # tells [], {} and {"a": null} from a missing key
    json_mismatch: bool  # a test of a JSON value of another type is false, and not unknown

    @property
    def sees_containers(self) -> bool:
        """Whether its filters find every JSON array and object, and nothing else with them."""
        return self.json_null and self.empty_json and self.json_mismatch


class StockLite(SqlError):
    def __init__(self) -> None:
        super().__init__(
            State.FEATURE_NOT_SUPPORTED,
            "this is a `milvus-lite server`, which ranks wrongly and can lose rows",
            hint="Stop it, and serve the same folder with `pgmilvus engine FOLDER`.",
        )


def capabilities_of(version: str) -> Capabilities:
    if version.startswith("milvus_lite"):
        raise StockLite
    # Builds without a number, such as master's, are recent.
    number = re.search(r"(\d+)\.(\d+)(?:\.(\d+))?", version)
    release = tuple(map(int, number.groups("0"))) if number else (2, 6, 0)
    extensions = version.partition("+")[2].split(".")
    return Capabilities(
        version,
        filter_templates=release >= (2, 5),
        pattern_templates=(2, 6, 17) <= release < (3, 0) or release >= (3, 1),
        negated_templates=release >= (2, 6, 16),
        icu=release >= (2, 5, 11),
        phrase_match=release >= (2, 5, 17),
        null_vectors=release >= (2, 6, 18),
        adds_fields=release >= (2, 6),
        rerank_functions=release >= (2, 6),
        truncates=release >= (2, 6, 11),
        own_keys="own-keys" in extensions,
        nonfinite="nonfinite" in extensions,
        json_null=release >= (2, 5, 8),
        empty_json=release < (2, 6, 2) or "empty-json" in extensions,
        json_mismatch=release < (3, 0),
    )
