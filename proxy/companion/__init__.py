"""The companion: a private, disposable PostgreSQL that answers what Milvus cannot.

    companion = Companion(programs=None, backends=32)    # the keywords are those of `Limits`
    companion.start()                                    # returns at once; uses wait for it
    space = Space(owner="", database="default")
    await companion.mirror(space, collections, rows={"papers": 5183})   # no I/O if unchanged
    backend = await companion.lease(space, "alice", {"TimeZone": "Asia/Tokyo"})
    try:
        batch = await backend.open("SELECT $1 + 1", [23], [b"1"])
        send(batch.data)
        while batch.tag is None:
            batch = await backend.fetch()
            send(batch.data)
    finally:
        companion.release(backend)
    await companion.stop()

**Spaces.** Each owner has a server of its own, made on first use, with a database for each of
Milvus's. `mirror_databases` sets that list; `mirror` fills one database, and makes it if need be.

**Backends** (`Backend`) take one request at a time. A `Batch` holds about 256 kB of raw DataRows.
With a `tag` the statement is complete; else the reply is still arriving, and `fetch` or `cancel`
has to come next. Cancelling the task that awaits a request cancels the query, which fails an open
transaction as in PostgreSQL.
Errors are `SqlError`s, with positions in the text that was sent. After 58000, or a limit, the
backend is not `is_open`: release it. `status` and `on_notice` tell the rest.
`release` never waits, and the next session finds nothing of the last.

**Mirrors** are empty tables, and views for aliases and users' views. They can be described and
explained, but to read or write one is an error (0A000): rows come in as parameters, or by `copy_in`
to a temporary table. A column's number is its field's, and its name is given by `column_names`.

**Vectors.** Callers see only pgvector's text and binary forms of `vector`, `halfvec` and
`sparsevec`, as long as they name the types of what they send in binary. The functions are written
in SQL (see `sql/`) and are slow: feed a vector column only to a statement that uses it.

**The sandbox** (`sql/sandbox.sql`, `Limits`) allows queries and temporary relations. PostgreSQL
cannot forbid a role to alter itself: that is reported as an error and undone, but callers should
pass on only the kinds of statement that they mean to support.
"""

from proxy.companion.backend import Backend, Batch, read_rows
from proxy.companion.companion import Companion, Space
from proxy.companion.relations import column_names
from proxy.companion.server import find_programs, install_command

__all__ = [
    "Backend",
    "Batch",
    "Companion",
    "Space",
    "column_names",
    "find_programs",
    "install_command",
    "read_rows",
]
