"""Our gRPC client through nginx, which sends GOAWAY at each reload and caps a request's size."""

import asyncio
import os
import signal
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor, wait

import pytest

from proxy.config import MilvusConfig
from proxy.milvus.engine import Engine
from proxy.milvus.requests import DEFAULT_PARTITION, Records
from proxy.milvus.rpc.channel import Endpoint
from proxy.milvus.writes.writer import Writer
from tests.support.engine import TOKEN
from tests.support.milvus_server import PORT
from tests.support.operator import children, eventually
from tests.support.outcomes import copy_in, rows
from tests.support.proxy import start_proxy

GATEWAY = "127.0.0.1", 19540
CONFIGURATION = """
daemon off;
pid nginx.pid;
error_log error.log;
events {}
http {
    log_format calls '$uri $status';
    access_log calls.log calls;
    client_body_temp_path .;
    proxy_temp_path .;
    fastcgi_temp_path .;
    uwsgi_temp_path .;
    scgi_temp_path .;
    upstream milvus { server 127.0.0.1:%d; keepalive 16; }
    server {
        listen %s:%d http2;
        keepalive_requests 20;  # a GOAWAY after so many calls, too
        location / { grpc_pass grpc://milvus; }
    }
}
"""


@pytest.fixture(scope="module")
def nginx(server, tmp_path_factory):
    def listens():
        with socket.socket() as probe:
            return not probe.connect_ex(GATEWAY)

    folder = tmp_path_factory.mktemp("nginx")
    user = "user root;" if os.getuid() == 0 else ""  # its workers must reach the folder
    (folder / "nginx.conf").write_text(user + CONFIGURATION % (PORT, *GATEWAY))
    with subprocess.Popen(["nginx", "-p", folder, "-c", "nginx.conf", "-e", "stderr"]) as process:
        try:
            eventually(listens)
            process.calls = lambda: (folder / "calls.log").read_text()
            yield process
        finally:
            process.terminate()


@pytest.fixture(scope="module")
def behind(nginx):
    login = {"user": "tester", "password": "ours", "milvus_token": TOKEN}
    uri = "http://{}:{}".format(*GATEWAY)
    with start_proxy(uri, milvus_consistency="Bounded", **login) as proxy:
        yield proxy


@pytest.fixture
def t(db, name):
    db.execute(
        f"CREATE TABLE {name} (id bigint PRIMARY KEY, s text NOT NULL, v vector(2) NOT NULL)"
    )
    return name


def test_reloads_under_load_fail_nothing_and_repeat_no_write(nginx, behind, db, t):
    def write(keys):
        with behind.connect() as own:
            for key in keys:
                own.execute(f"INSERT INTO {t} VALUES ({key}, '', '[1,1]')")

    def read():
        with behind.connect() as own:
            for _ in range(40):
                assert rows(own, f"SELECT s FROM {t} WHERE id = 0") == [("first",)]

    with behind.connect() as own:
        own.execute(f"INSERT INTO {t} VALUES (0, 'first', '[1,1]')")
    with ThreadPoolExecutor(8) as pool:
        clients = [pool.submit(write, range(start, 21, 2)) for start in (1, 2)]
        clients += [pool.submit(read) for _ in range(6)]
        while wait(clients, 0.3).not_done:
            workers = children(nginx.pid).keys()
            nginx.send_signal(signal.SIGHUP)
            eventually(lambda old=workers: children(nginx.pid).keys() - old)
    for client in clients:
        client.result()
    assert rows(db, f"SELECT count(*) FROM {t}") == [(21,)]  # a key written twice counts twice
    assert rows(db, f"SELECT id FROM {t}") == [(key,) for key in range(21)]


def test_writes_that_meet_a_goaway_are_stored_once(nginx, db, t):
    """Calls in a burst, without the checks of a commit between them, so that many are refused."""

    async def burst():
        engine = Engine(Endpoint("http://{}:{}".format(*GATEWAY), TOKEN))
        table = await engine.collection("default", t)
        writer = Writer(engine, await engine.capabilities(), MilvusConfig(), table)
        records = [Records(1, {"id": [key], "s": [""], "v": [bytes(8)]}) for key in range(100)]
        requests = [writer.request("Insert", t, each, DEFAULT_PARTITION) for each in records]
        await asyncio.gather(*(engine.transport.call("Insert", each) for each in requests))
        await engine.close()

    asyncio.run(burst())
    assert rows(db, f"SELECT count(*) FROM {t}") == [(100,)]
    assert rows(db, f"SELECT id FROM {t}") == [(key,) for key in range(100)]


def test_a_write_over_the_gateways_megabyte_goes_in_parts(nginx, behind, db, t):
    lines = "".join(f"{key}\t{'x' * 30_000}\t[1,1]\n" for key in range(50))
    with behind.connect() as own:
        copy_in(own, f"COPY {t} FROM STDIN", lines)
    assert "/Insert 413" in nginx.calls()
    assert rows(db, f"SELECT count(*) FROM {t}") == [(50,)]
