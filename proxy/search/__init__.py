"""A SELECT that Milvus answers whole: a hybrid search, nearest neighbours, a scan or a count.

`select` plans it, from its `outputs` and a search's `distance` and `options`. `running` runs the
plan, through `recheck` if its condition leaves rows in doubt.
"""
