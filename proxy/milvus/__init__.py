"""Calls to a Milvus server, which may be the embedded engine.

`engine` is the way in. `reads` and `writes` decide on the calls, `translate` words them, and
`transport` sends them through `rpc`.
"""

from proxy.milvus.embedded import EmbeddedMilvus
from proxy.milvus.endpoint import Endpoint
from proxy.milvus.engine import Engine

__all__ = ["EmbeddedMilvus", "Endpoint", "Engine"]
