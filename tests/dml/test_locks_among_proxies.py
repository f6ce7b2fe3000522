"""Explicit locks of two proxies in front of one Milvus. Neither has a companion."""

import signal
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack

import pytest

from tests.support.outcomes import outcome, rows
from tests.support.proxy import refused, start_proxy

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def proxies(milvus_uri, tmp_path_factory):
    settings = {"companion_programs": tmp_path_factory.mktemp("none"), "milvus_lease_seconds": 3}
    with start_proxy(milvus_uri, **settings) as one, start_proxy(milvus_uri, **settings) as other:
        yield one, other


@pytest.fixture
def pair(proxies, name):
    with ExitStack() as stack:
        one, other = (stack.enter_context(each.connect()) for each in proxies)
        one.execute(f"CREATE TABLE {name} (id bigint PRIMARY KEY, n int)")
        one.execute(f"INSERT INTO {name} VALUES (1, 0), (2, 0)")
        yield one, other


def test_a_row_lock_holds_and_shows_what_its_holder_wrote(pair, name):
    (one, other), select = pair, f"SELECT n FROM {name} WHERE id = 1 FOR UPDATE"
    one.execute(f"BEGIN; {select}")
    assert rows(other, f"{select} SKIP LOCKED") == []
    with refused("55P03", "could not obtain lock on row"):
        other.execute(f"{select} NOWAIT")
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(rows, other, select)
        is_done = wait([waiting], 0.3).done
        one.execute(f"UPDATE {name} SET n = 7; COMMIT")
        assert (bool(is_done), waiting.result()) == (False, [(7,)])


def test_a_table_lock_keeps_writers_out_unless_it_is_a_readers(pair, name):
    one, other = pair
    one.execute(f"BEGIN; LOCK {name} IN ACCESS SHARE MODE")
    other.execute(f"INSERT INTO {name} VALUES (3, 0)")
    one.execute(f"LOCK {name} IN SHARE MODE")
    with refused("55P03", "lock timeout"):
        other.execute(f"SET lock_timeout = 300; INSERT INTO {name} VALUES (4, 0)")
    with refused("55P03", "on relation"), other.transaction():
        other.execute(f"LOCK {name} NOWAIT")
    assert rows(one, f"SELECT count(*) FROM {name}") == [(3,)]


def test_an_advisory_lock_guards_a_migration(pair, name):
    one, other = pair
    one.execute("SELECT pg_advisory_lock(%s)", ["4242424242"])
    tries = "SELECT pg_try_advisory_lock(%s), pg_try_advisory_xact_lock(%s, %s)"
    assert rows(other, tries, [4242424242, 1, 2]) == [(False, True)]
    assert rows(other, f"SELECT * FROM {name} WHERE id = 1") == [(1, 0)]
    one.execute(f"ALTER TABLE {name} ADD m int")
    one.execute(f"UPDATE {name} SET m = 5")
    one.close()
    assert rows(other, "SELECT pg_advisory_lock(4242424242)") == [("",)]
    assert rows(other, f"SELECT * FROM {name} WHERE id = 1") == [(1, 0, 5)]


def test_a_deadlock_through_a_local_lock_and_two_leases(proxies, pair):
    (one, other), lock = pair, "SELECT pg_advisory_xact_lock({})".format
    with proxies[0].connect() as third, ThreadPoolExecutor() as pool:
        sessions = one, third, other
        for key, each in enumerate(sessions):
            each.execute(f"SET lock_timeout = '30s'; BEGIN; {lock(key)}")
        tries = [
            pool.submit(outcome, each, f"{lock((key + 1) % 3)}; COMMIT")
            for key, each in enumerate(sessions)
        ]
        assert [e.result() for e in tries if isinstance(e.result(), str)] == ["40P01"]


def test_who_has_lost_a_lease_cannot_commit(proxies, pair, name):
    (one, other), stalled = pair, proxies[0]
    with stalled.connect() as reader:
        one.execute("SELECT pg_advisory_lock(9)")
        reader.execute(f"BEGIN; SELECT n FROM {name} FOR SHARE")
        stalled.process.send_signal(signal.SIGSTOP)
        try:
            other.execute(f"SELECT pg_advisory_xact_lock(9); UPDATE {name} SET n = 1")
        finally:
            stalled.process.send_signal(signal.SIGCONT)
        with refused("40001", "lapsed"):
            reader.execute("COMMIT")
    for _ in range(2):
        with refused("55000", "advisory lock 9"):
            one.execute(f"UPDATE {name} SET n = 2")
    assert rows(one, "SELECT pg_advisory_unlock(9)") == [(False,)]
    assert rows(one, f"UPDATE {name} SET n = n + 1 RETURNING n") == [(2,), (2,)]
