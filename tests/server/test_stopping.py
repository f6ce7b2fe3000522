"""A commit that is interrupted tells its client what has really become of it."""

import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from tests.support.faults import child, keys
from tests.support.operator import eventually
from tests.support.proxy import start_proxy
from tests.support.raw import SYNC, RawClient, bind, execute, parse, query
from tests.support.relay import Relay

ONE_CALL = "INSERT INTO {} VALUES (3, '[3,3]')"
TWO_CALLS = f"DELETE FROM {{0}} WHERE id = 1; {ONE_CALL.format('{0}')}"
# What is sent beforehand, what commits, the replies to that, and the keys afterwards.
COMMITS = {
    "one call": ("", query, ONE_CALL, "CZ", [1, 2, 3]),
    "journalled": ("", query, TWO_CALLS, "CCZ", [2, 3]),
    "at Sync": ("", parse, ONE_CALL, "12CZ", [1, 2, 3]),
    "by Execute": (f"BEGIN; {TWO_CALLS}", parse, "COMMIT", "12CZ", [2, 3]),
}


class HoldingRelay(Relay):
    """Keeps the next call of one kind back until it is told to go on."""

    awaited = None

    def hold(self, method):
        self.arrived, self.go_on, self.awaited = threading.Event(), threading.Event(), method

    def _run_hooks(self, method, context):
        if method == self.awaited:
            self.awaited = None
            self.arrived.set()
            self.go_on.wait(30)


@pytest.fixture(scope="module")
def relay(milvus_uri):
    with HoldingRelay(milvus_uri, faults=()) as started:
        yield started


@pytest.fixture(scope="module")
def held_proxy(relay):
    with start_proxy(relay.uri, milvus_only_writer=True, milvus_consistency="Strong") as started:
        yield started


def make_table(proxy, name):
    with proxy.connect() as db:
        db.execute(f"CREATE TABLE {name} (id bigint PRIMARY KEY, v vector(2))")
        db.execute(f"INSERT INTO {name} VALUES (1, '[1,1]'), (2, '[2,2]')")


def stored(sdk, name):
    return sorted(row["id"] for row in sdk.query(name, "id > 0", consistency_level="Strong"))


def messages(form, sql):
    return [query(sql)] if form is query else [parse(sql), bind(), execute(), SYNC]


@contextmanager
def held_in(method, relay, client, *sent):
    relay.hold(method)
    client.socket.sendall(b"".join(sent))
    try:
        assert relay.arrived.wait(20)
        yield
    finally:
        relay.go_on.set()


def signal_backend(proxy, client, function):
    with proxy.connect() as db:
        pid = int.from_bytes(client.greeting.body("K")[:4])
        assert db.execute(f"SELECT {function}({pid})").fetchone() == (True,)


def assert_ended(client):
    replies = client.ask()
    assert (replies.kinds, replies.error["S"], replies.error["C"]) == ("E", "FATAL", "57P01")


@pytest.mark.parametrize("function", ["pg_cancel_backend", "pg_terminate_backend"])
@pytest.mark.parametrize("kind", COMMITS)
def test_a_commit_on_its_way_gives_its_tag(held_proxy, relay, sdk, name, kind, function):
    first, form, sql, answer, after = COMMITS[kind]
    make_table(held_proxy, name)
    with RawClient(held_proxy.port) as client:
        client.ask(query(first.format(name)))
        with held_in("Insert", relay, client, *messages(form, sql.format(name))):
            signal_backend(held_proxy, client, function)
        assert client.ask().kinds == answer
        if function == "pg_terminate_backend":
            assert_ended(client)
        else:
            assert client.ask(query("SELECT 1")).kinds == "TDCZ"
    assert stored(sdk, name) == after


@pytest.mark.parametrize(
    ("function", "sqlstate"), [("pg_cancel_backend", "57014"), ("pg_terminate_backend", "57P01")]
)
@pytest.mark.parametrize("sql", [ONE_CALL, TWO_CALLS], ids=["one call", "journalled"])
def test_one_that_is_still_checking_fails(held_proxy, relay, name, sql, function, sqlstate):
    make_table(held_proxy, name)
    with RawClient(held_proxy.port) as client:
        client.ask(query(f"BEGIN; {sql.format(name)}"))
        with held_in("Query", relay, client, query("COMMIT")):
            signal_backend(held_proxy, client, function)
            assert client.ask().error["C"] == sqlstate
    with held_proxy.connect() as db:
        assert keys(db, name) == [1, 2]


def test_what_was_sent_before_a_decision_is_undone(held_proxy, relay, sdk, name):
    make_table(held_proxy, name)
    with held_proxy.connect() as db:
        db.execute(f"CREATE INDEX ON {name} USING hnsw (v vector_l2_ops)")
    sql = f"{TWO_CALLS.format(name)}; SELECT id FROM {name} ORDER BY v <-> '[1,1]' LIMIT 1"
    with RawClient(held_proxy.port) as client, held_in("Search", relay, client, query(sql)):
        assert stored(sdk, name) == [2, 3]
        signal_backend(held_proxy, client, "pg_terminate_backend")
        assert client.ask().error["C"] == "57P01"
    eventually(lambda: stored(sdk, name) == [1, 2])


def test_no_statement_runs_after_the_commit_of_a_terminated_session(held_proxy, relay, sdk, name):
    make_table(held_proxy, name)
    sql = f"BEGIN; {ONE_CALL.format(name)}; COMMIT; DELETE FROM {name}"
    with RawClient(held_proxy.port) as client:
        with held_in("Insert", relay, client, query(sql)):
            signal_backend(held_proxy, client, "pg_terminate_backend")
        replies = client.ask()
    assert (replies.kinds, replies[2][1], replies.error["C"]) == ("CCCE", b"COMMIT\0", "57P01")
    assert stored(sdk, name) == [1, 2, 3]


def test_a_timeout_does_not_fail_a_commit_on_its_way(held_proxy, relay, sdk, name):
    make_table(held_proxy, name)
    with RawClient(held_proxy.port) as client, RawClient(held_proxy.port) as later:
        client.ask(query(f"BEGIN; {TWO_CALLS.format(name)}; SET statement_timeout = 700"))
        with held_in("Insert", relay, client, query("COMMIT")):
            sleep = query("SET statement_timeout = 700; SELECT pg_sleep(60)")
            assert later.ask(sleep).error["C"] == "57014"
        assert client.ask().kinds == "CZ"
    assert stored(sdk, name) == [2, 3]


@pytest.mark.parametrize("workers", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_sigterm_waits_for_a_commit_on_its_way(relay, sdk, name, workers):
    with start_proxy(relay.uri, workers=workers, limits_drain_seconds=0) as proxy:
        make_table(proxy, name)
        with RawClient(proxy.port) as client, RawClient(proxy.port) as other:
            other.ask(query("BEGIN"))
            with held_in("Insert", relay, client, query(TWO_CALLS.format(name))):
                proxy.process.terminate()
                assert_ended(other)  # so the time for draining is up
            assert client.ask().kinds == "CCZ"
            assert_ended(client)
        assert proxy.process.wait(30) == 0
    assert stored(sdk, name) == [2, 3]


@pytest.mark.slow
def test_the_embedded_engine_outlasts_a_large_commit_though_it_is_signalled_too(tmp_path):
    def copy():
        with db.cursor() as cursor:
            with cursor.copy("COPY t FROM STDIN") as stream:
                stream.write("".join(f"{key}\t[1,2]\n" for key in range(3, 60_001)))
            return cursor.statusmessage

    with start_proxy(tmp_path, limits_drain_seconds=0) as proxy, ThreadPoolExecutor(1) as pool:
        make_table(proxy, "t")
        engine = child(proxy, "proxy.engine")
        with proxy.connect() as db, proxy.connect() as other:
            tag = pool.submit(copy)
            eventually(lambda: other.execute("SELECT id FROM t WHERE id = 3").fetchall(), 60)
            for pid in engine, proxy.process.pid:  # as systemd does
                os.kill(pid, signal.SIGTERM)
            assert tag.result() == "COPY 59998"
    with start_proxy(tmp_path) as proxy, proxy.connect() as db:
        assert db.execute("SELECT count(*) FROM t").fetchone() == (60_000,)
