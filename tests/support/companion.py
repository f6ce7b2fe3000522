"""A real companion, driven from plain tests."""

import asyncio
import functools
import subprocess
from contextlib import asynccontextmanager, contextmanager

import pytest
import uvloop

from proxy.catalog.schema import Collection, Field, Index, Storage
from proxy.companion import Companion, Space
from proxy.errors import SqlError
from proxy.pgtypes import INT8, JSONB, VARCHAR, VECTOR

HOME = Space("", "default")

KEY = Field("id", 1, INT8, Storage.INT64, primary=True, auto_id=True)
HNSW = Index("dense", "HNSW", "COSINE", {"m": "16"})
PAPER_FIELDS = (
    KEY,
    Field("title", 2, VARCHAR, Storage.VARCHAR, 204, default="it's", comment="As printed"),
    Field("year", 3, INT8, Storage.INT64, nullable=True, index=Index("by_year", "INVERTED", None)),
    Field("dense", 4, VECTOR, Storage.FLOAT_VECTOR, 384, index=HNSW),
    Field(
        "sparse",
        5,
        JSONB,
        Storage.SPARSE_FLOAT_VECTOR,
        readable=False,
        index=Index("sparse", "SPARSE_INVERTED_INDEX", "BM25"),
    ),
)


def collection(name, fields=(KEY,), real_name=None, comment=""):
    return Collection("default", name, real_name or name, "1", tuple(fields), comment)


PAPERS = collection("papers", PAPER_FIELDS, comment="Science")
LATEST = collection("latest", PAPER_FIELDS, real_name="papers")


async def socket_folder(companion):
    """Where the proxy's own server listens."""
    return (await companion._mirror_of("")).server.data


class Rig:
    def __init__(self, companion, runner):
        self.companion, self.run = companion, runner.run

    @asynccontextmanager
    async def backend(self, space=HOME, user="alice", settings=None):
        backend = await self.companion.lease(space, user, settings)
        try:
            yield backend
        finally:
            self.companion.release(backend)

    def rows(self, sql, space=HOME):
        async def ask():
            async with self.backend(space) as backend:
                return await backend.rows(sql)

        return self.run(ask())

    def error(self, sql):
        with pytest.raises(SqlError) as caught:
            self.rows(sql)
        return caught.value

    def psql(self, command):
        self.rows("SELECT")  # makes the role
        folder = self.run(socket_folder(self.companion))
        arguments = ["psql", "-XAt", "-h", folder, "-U", "alice", "default", "-c", command]
        return subprocess.run(arguments, capture_output=True, text=True, check=True).stdout


@contextmanager
def running(**limits):
    async def start():
        companion.start()
        await companion.mirror(HOME, [PAPERS, LATEST], {"papers": 5183})

    companion = Companion(**limits)
    with asyncio.Runner(loop_factory=uvloop.new_event_loop) as runner:
        try:
            runner.run(start())
            yield Rig(companion, runner)
        finally:
            runner.run(companion.stop())


def in_loop(test):
    """Let an async test run in the loop of its `rig`."""

    @functools.wraps(test)
    def run(rig, **fixtures):
        rig.run(test(rig, **fixtures))

    return run


@contextmanager
def failing(sqlstate):
    with pytest.raises(SqlError) as caught:
        yield caught
    assert caught.value.sqlstate == sqlstate, caught.value
