"""Calls to a Milvus server, which may be the embedded engine.

`engine` is the way in. `reads` and `writes` decide on the calls, `translate` words them, and
`transport` sends them through `rpc`.
"""
