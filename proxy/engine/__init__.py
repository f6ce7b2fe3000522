"""The embedded engine: a Milvus server's behaviour over a Milvus Lite folder.

It runs in a process of its own, which `proxy.milvus.embedded` supervises, and imports nothing else
of the proxy. A call travels through these modules:

    server -> definitions, rows, search -> catalog -> collection -> segments (memory)
                                                                 -> storage, log (disk)

A loaded collection is held in memory as immutable segments. A write logs its rows and then puts a
new snapshot in the place of the old one. A read takes the current snapshot and needs no lock, so it
sees one state whatever is written or flushed meanwhile. Files are read only to load a collection.
"""
