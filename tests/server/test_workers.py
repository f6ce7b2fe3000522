"""Two workers behind one port."""

import asyncio
import os
import signal
import subprocess
import sys
from contextlib import ExitStack
from struct import pack

import psycopg
import pytest

from proxy.session.shared_memory import Coordinator, SharedMemory
from tests.support.operator import Ops, children, descendants, eventually, is_running, user
from tests.support.proxy import PGMILVUS, refused, start_proxy
from tests.support.raw import PASSWORD, RawClient, query

CAP = 12


@pytest.fixture(scope="module")
def pair(relay, tmp_path_factory):
    config = tmp_path_factory.mktemp("workers") / "config.toml"
    config.write_text(user("tester") + user("other"))
    flags = "--workers", "2", "--config", config
    settings = {"ops_port": 0, "limits_connections": CAP, "milvus_consistency": "Bounded"}
    with start_proxy(relay.uri, *flags, **settings) as proxy:
        proxy.ops, proxy.config, proxy.password = Ops(proxy), config, PASSWORD
        yield proxy


def on_worker(proxy, number, **options):
    def attempt():
        connection = proxy.connect(**options)
        return connection if connection.info.backend_pid % 2 == number else connection.close()

    return eventually(attempt)


def workers(proxy):
    return [pid for pid, line in children(proxy.process.pid).items() if "server.workers" in line]


def test_the_cap_and_the_metrics_are_those_of_all(pair):
    with ExitStack() as stack:
        clients = [stack.enter_context(on_worker(pair, number % 2)) for number in range(CAP - 3)]
        eventually(lambda: pair.ops.metric("connections") == CAP - 3)
        clients += [stack.enter_context(pair.connect()) for _ in range(3)]
        for _ in range(6):
            assert stack.enter_context(RawClient(pair.port)).greeting.error["C"] == "53300"
        for client in clients:
            client.execute("SELECT 1")
        assert pair.ops.metric("statement_seconds_count") == CAP
    eventually(lambda: pair.ops.metric("connections") == 0)


def test_a_cancel_request_finds_its_worker(pair, relay, papers):
    with RawClient(pair.port) as client:
        for _ in range(10):  # each request lands on either worker
            relay.clear()
            relay.delay("Query", 30)
            client.socket.sendall(query("SELECT count(*) FROM papers"))
            assert relay.held.wait(10)
            with RawClient(pair.port, log_in=False) as canceller:
                canceller.socket.sendall(pack("!ii", 16, 80877102) + client.greeting.body("K"))
            assert client.ask().error["C"] == "57014"
    relay.clear()


def test_sessions_see_and_end_those_of_another_worker(pair):
    with on_worker(pair, 0) as db, on_worker(pair, 1) as own, on_worker(pair, 1, user="other") as x:
        pids = {pid for (pid,) in db.execute("SELECT pid FROM pg_stat_activity")}
        assert pids >= {each.info.backend_pid for each in (db, own, x)}
        with refused("42501"):
            db.execute(f"SELECT pg_terminate_backend({x.info.backend_pid})")
        assert db.execute(f"SELECT pg_terminate_backend({own.info.backend_pid})").fetchone()[0]
        with pytest.raises(psycopg.OperationalError):
            own.execute("SELECT 1")


def test_a_definition_is_seen_at_once_by_another_worker(pair):
    with on_worker(pair, 0) as first, on_worker(pair, 1) as second:
        for column in ("a", "b"):
            first.execute(f"CREATE TABLE moving (id bigint PRIMARY KEY, {column} vector(2))")
            described = second.execute("SELECT * FROM moving LIMIT 0").description
            first.execute("DROP TABLE moving")
            assert described[1].name == column


def test_a_read_waits_for_the_write_of_another_worker(pair, relay):
    with on_worker(pair, 0) as writer, on_worker(pair, 1) as reader:
        writer.execute("CREATE TABLE fresh (id bigint PRIMARY KEY, v vector(2))")
        writer.execute("INSERT INTO fresh VALUES (1, '[1,2]')")
        relay.clear()
        assert reader.execute("SELECT id FROM fresh").fetchall() == [(1,)]
        assert relay.sent("Query")[0].guarantee_timestamp > 0
        writer.execute("DROP TABLE fresh")


def test_a_lock_holds_across_processes_until_its_holder_dies():
    memory = SharedMemory.create(2)
    hold = f"""
import asyncio, sys
from proxy.session.shared_memory import SharedMemory
async def hold():
    async with SharedMemory({memory.descriptor}, 1).locked("t"):
        print(flush=True)
        sys.stdin.read()
asyncio.run(hold())"""

    async def can_lock(name):
        try:
            async with asyncio.timeout(0.1), Coordinator(memory).exclusive(name):
                return True
        except TimeoutError:
            return False

    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "pass_fds": [memory.descriptor]}
    with subprocess.Popen([sys.executable, "-c", hold], **pipes) as holder:
        holder.stdout.readline()
        assert [asyncio.run(can_lock(name)) for name in "tu"] == [False, True]
        holder.kill()
    assert asyncio.run(can_lock("t"))


def test_the_latest_write_of_any_worker_is_known_to_all():
    memory = SharedMemory.create(2)
    first, second = (
        Coordinator(memory).writes,
        Coordinator(SharedMemory(memory.descriptor, 1)).writes,
    )
    first["d", "t"], second["d", "t"] = (9, 2.0), (7, 1.0)
    assert first.get(("d", "t")) == second.get(("d", "t")) == (9, 2.0)
    assert first.get(("d", "u")) is None


def test_another_proxy_cannot_share_the_port(pair, relay):
    command = [
        *PGMILVUS,
        "serve",
        "--milvus",
        relay.uri,
        "--workers",
        "2",
        "--port",
        str(pair.port),
    ]
    assert "--port" in subprocess.run(command, capture_output=True, text=True, timeout=60).stderr


def test_a_dead_worker_comes_back_with_the_reloaded_users(pair):
    def newcomer_gets_in():
        with RawClient(pair.port, log_in=False) as client:
            return client.log_in("newcomer").kinds.endswith("Z")

    pair.config.write_text(user("tester") + user("newcomer"))
    pair.process.send_signal(signal.SIGHUP)
    eventually(newcomer_gets_in)
    with on_worker(pair, 0), on_worker(pair, 1):
        victim = workers(pair)[0]
        doomed = descendants(victim)
        os.kill(victim, signal.SIGKILL)
        eventually(lambda: pair.ops.metric("connections") == 1)
    for number in (0, 1):
        on_worker(pair, number, user="newcomer").close()
    eventually(lambda: not any(map(is_running, doomed)))


def test_sigterm_drains_and_stops_every_child(pair):
    family = descendants(pair.process.pid)
    with on_worker(pair, 1) as db:
        db.execute("BEGIN")
        pair.process.terminate()
        eventually(lambda: len(workers(pair)) == 1)
        db.execute("COMMIT")
    assert pair.process.wait(30) == 0
    eventually(lambda: not any(map(is_running, family)))


def test_no_child_outlives_a_killed_supervisor(tmp_path):
    with start_proxy(tmp_path / "data.db", "--workers", "2") as proxy:
        for number in (0, 1):
            on_worker(proxy, number).close()
        family = descendants(proxy.process.pid)
        assert len(family) >= 3
        proxy.process.kill()
        eventually(lambda: not any(map(is_running, family)))
