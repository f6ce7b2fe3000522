"""Commits that are all or nothing, and the leases that let several proxies share a Milvus."""
