"""Calls to a Milvus server, which may be the embedded engine.

`engine` is the way in. `reads` and `writes` decide on the calls, `translate` words them, and
`transport` sends them through `rpc`.
"""

from proxy.milvus.embedded import EmbeddedMilvus
from proxy.milvus.engine import Engine
from proxy.milvus.rpc.channel import Endpoint

__all__ = ["EmbeddedMilvus", "Endpoint", "Engine"]
