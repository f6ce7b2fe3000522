"""A SELECT that Milvus answers whole: a hybrid search, nearest neighbours, a scan or a count.

`select` plans it from `reads`, `outputs` and a search's `branch`, `distance` and `fusion`. `native`
runs the plan.
"""
