"""The embedded engine's life, with real processes."""

import asyncio
import os
import signal
import socket
import sqlite3
import subprocess
import sys
import time
from pathlib import Path

import pytest
from pymilvus import MilvusClient

from proxy.catalog.metrics import Metric
from proxy.conditions.filters import ALWAYS
from proxy.errors import SchemaChanged, StartupError
from proxy.milvus import embedded, transport
from proxy.milvus.embedded import EmbeddedMilvus
from proxy.milvus.requests import Branch, Nearest, Scan, Source
from tests.support.engine import running_engine
from tests.support.proxy import PGMILVUS, refused, start_proxy

OWNER = """
import asyncio, sys
from proxy.milvus.embedded import EmbeddedMilvus
async def main():
    embedded = EmbeddedMilvus(sys.argv[1])
    print(await embedded.start(), flush=True)
    await asyncio.sleep(60)
asyncio.run(main())
"""
STOCK_LITE = """
import sys
from milvus_lite.adapter.grpc.server import start_server_in_thread
running = start_server_in_thread(sys.argv[1], "127.0.0.1", int(sys.argv[2]))
print(flush=True)
sys.stdin.read()
"""


async def first_batch(engine, request):
    return await anext(engine.read(request))


def test_it_is_private_restarts_and_stops_cleanly(run, connect, tmp_path, monkeypatch):
    monkeypatch.setattr(transport, "RETRY_SECONDS", 30)
    child = EmbeddedMilvus(tmp_path / "data")
    uri = run(child.start())
    folder, engine = Path(uri.removeprefix("unix:")).parent, connect(uri)

    async def keys():
        table = await engine.collection("default", "t")
        assert table.fields[1].index.metric == "COSINE"
        batches = engine.read(Scan(Source(table, (), (table.key,)), ALWAYS, None, 0))
        return [key async for batch in batches for key in batch.columns[0]]

    try:
        assert folder.stat().st_mode & 0o777 == 0o700
        assert os.getsid(child.pid) != os.getsid(0)
        client = MilvusClient(uri)
        client.create_collection("t", 2, metric_type="L2")
        planned = run(engine.collection("default", "t"))
        client.drop_collection("t")
        client.create_collection("t", 2, metric_type="COSINE")
        client.insert("t", [{"id": 7, "vector": [1, 2]}])
        client.close()
        search = Branch(planned.fields[1], Metric.L2, bytes(8), ALWAYS, 1, {})
        with pytest.raises(SchemaChanged):
            run(first_batch(engine, Nearest(Source(planned, (), ()), search, 0)))
        assert run(keys()) == [7]
        os.kill(child.pid, signal.SIGKILL)
        assert run(asyncio.wait_for(keys(), 30)) == [7]
        with pytest.raises(StartupError, match="another process is using it"):
            run(EmbeddedMilvus(tmp_path / "data").start())
    finally:
        run(child.stop())
    assert not folder.exists()
    assert list(tmp_path.rglob("*.parquet"))


def test_one_that_hangs_is_started_again(run, connect, tmp_path, monkeypatch):
    monkeypatch.setattr(embedded, "PROBE_SECONDS", 0.5)
    monkeypatch.setattr(transport, "RETRY_SECONDS", 30)
    child = EmbeddedMilvus(tmp_path)
    uri = run(child.start())

    try:
        client, first = MilvusClient(uri), child.pid
        client.create_collection("t", 2)
        client.insert("t", [{"id": 7, "vector": [1, 2]}])
        client.close()
        run(asyncio.sleep(embedded.PROBE_SECONDS * embedded.FAILED_PROBES))
        assert child.pid == first
        os.kill(first, signal.SIGSTOP)
        engine = connect(uri)
        table = run(engine.collection("default", "t"))
        batch = run(first_batch(engine, Scan(Source(table, (), (table.key,)), ALWAYS, 5, 0)))
        assert (list(batch.columns[0]), child.pid != first) == ([7], True)
    finally:
        run(child.stop())


def test_an_unusable_folder_says_why(run, tmp_path):
    (tmp_path / "notes.txt").touch()
    with pytest.raises(StartupError, match="it is a file, not a folder"):
        run(EmbeddedMilvus(tmp_path / "notes.txt").start())
    sqlite3.connect(tmp_path / "milvus.db").execute("CREATE TABLE collection_meta (id)")
    with pytest.raises(StartupError, match=r"Milvus Lite 2.*pgmilvus engine.*query_iterator"):
        run(EmbeddedMilvus(tmp_path / "milvus.db").start())


@pytest.mark.parametrize("slip", ["", "localhost:19530", "127.0.0.1:19530"])
def test_an_address_is_not_taken_for_a_folder(slip):
    with pytest.raises(StartupError, match="http://"):
        EmbeddedMilvus(slip)


def test_a_port_that_is_taken_says_so(run, tmp_path):
    with running_engine(tmp_path / "one") as first, pytest.raises(StartupError, match="in use"):
        run(EmbeddedMilvus(tmp_path / "two", int(first.uri.rpartition(":")[2])).start())


def test_a_stock_lite_is_refused_with_the_way_out(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    uri, lite = f"http://127.0.0.1:{port}", [sys.executable, "-c", STOCK_LITE, tmp_path, str(port)]
    with (
        start_proxy(uri) as started_before,
        subprocess.Popen(lite, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as stock,
    ):
        stock.stdout.readline()
        command = [*PGMILVUS, "serve", "--milvus", uri, "--port", "0"]
        result = subprocess.run(command, capture_output=True, text=True, timeout=30)
        assert result.returncode == 1
        assert "pgmilvus engine FOLDER" in result.stderr
        with started_before.connect() as db, refused("0A000", "pgmilvus engine FOLDER"):
            db.execute("CREATE TABLE t (id int PRIMARY KEY)")


def test_it_does_not_outlive_a_killed_proxy(tmp_path):
    with subprocess.Popen([sys.executable, "-c", OWNER, tmp_path], stdout=subprocess.PIPE) as owner:
        path = Path(owner.stdout.readline().decode().strip().removeprefix("unix:"))
        assert path.is_socket()
        owner.kill()
    deadline = time.monotonic() + 20
    while path.parent.exists():  # removing it is the engine's last act
        assert time.monotonic() < deadline
        time.sleep(0.05)
