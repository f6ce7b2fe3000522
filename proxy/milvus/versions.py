"""The one place that tells releases of Milvus apart."""

import re

from proxy.catalog.capabilities import Capabilities
from proxy.errors import SqlError, State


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
