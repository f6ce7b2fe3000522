"""The proxy's own children die or cannot write, and clients vanish."""

import os
import resource
import signal
from contextlib import contextmanager, suppress

import pytest

from tests.support.faults import child, keys, kill_engine, load, once_back
from tests.support.operator import eventually
from tests.support.proxy import refused
from tests.support.raw import RawClient, message, query

POSTMASTER = "unix_socket_directories"
ENDLESS = "SELECT generate_series(1, 100000000)"


@pytest.fixture
def db(embedded):
    with embedded.connect() as connection:
        yield connection


@contextmanager
def files_limited(pid, size):
    before = resource.prlimit(pid, resource.RLIMIT_FSIZE)
    resource.prlimit(pid, resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        with suppress(ProcessLookupError):
            resource.prlimit(pid, resource.RLIMIT_FSIZE, before)


def test_the_engine_dies_under_a_cursor(embedded, db):
    load(db, "dying", range(500))
    db.execute("CREATE INDEX ON dying USING hnsw (v vector_l2_ops)")
    db.execute("FLUSH TABLE dying")
    load(db, "dying", range(500, 600))
    db.execute("BEGIN; DECLARE c CURSOR FOR SELECT id FROM dying")
    first = db.execute("FETCH 10 c").fetchall()
    kill_engine(embedded)
    with embedded.connect() as other:
        assert once_back(other, "SELECT id FROM dying ORDER BY v <-> '[7,1]' LIMIT 1") == [(7,)]
    assert first + db.execute("FETCH ALL c").fetchall() == [(key,) for key in range(600)]


def test_a_torn_log_ends_the_engine_so_that_no_later_row_is_lost(embedded, db):
    load(db, "torn", [1])
    with files_limited(child(embedded, "proxy.engine"), 20_000), refused("40003", "not sent again"):
        load(db, "torn", [2], "x" * 50_000)
    assert keys(db, "torn") == [1]
    load(db, "torn", [3])
    kill_engine(embedded)
    assert keys(db, "torn") == [1, 3]


def test_a_failed_flush_loses_no_row(embedded, db):
    load(db, "unflushed", range(50))
    with files_limited(child(embedded, "proxy.engine"), 100), refused("40003"):
        db.execute("FLUSH TABLE unflushed")
    assert keys(db, "unflushed") == list(range(50))


def test_held_writes_that_find_no_room_write_nothing(embedded, db):
    load(db, "spilled", [0])
    with files_limited(embedded.process.pid, 20_000), refused("53100", "TMPDIR"):
        load(db, "spilled", range(1, 100), "x" * 1000)
    assert keys(db, "spilled") == [0]
    load(db, "spilled", range(1, 100), "x" * 1000)
    assert keys(db, "spilled") == list(range(100))


def test_the_companion_dies_within_results(embedded, db):
    load(db, "beside", [1])
    db.execute("BEGIN; INSERT INTO beside VALUES (2, 'x', '[2,1]')")
    db.execute(f"DECLARE c CURSOR FOR {ENDLESS}; FETCH 10 c")
    with RawClient(embedded.port) as selecting, RawClient(embedded.port) as copying:
        selecting.ask(query(ENDLESS), until="D")
        copying.ask(query(f"COPY ({ENDLESS}) TO STDOUT"), until="d")
        os.kill(child(embedded, POSTMASTER), signal.SIGKILL)
        for client in selecting, copying:
            replies = client.ask()
            assert (replies.kinds.lstrip("Dd"), replies.error["C"]) == ("EZ", "58000")
    with refused("58000"):
        db.execute("MOVE ALL c")
    db.execute("COMMIT")
    assert once_back(db, "SELECT sum(id) FROM beside") == [(1,)]


@pytest.mark.parametrize(
    ("messages", "until"),
    [
        ([query("COPY deserted FROM STDIN"), message(b"d", b"2\tx\t[2,1]\n3\tx")], "G"),
        ([query("COPY deserted FROM STDIN"), message(b"d", b"2\tx\t[2,1]\n" * 9)[:20]], "G"),
        ([query("UPDATE deserted SET body = 'y'; SELECT pg_sleep(600)")], None),
        ([query(f"BEGIN; DELETE FROM deserted; COPY ({ENDLESS}) TO STDOUT")], "d"),
    ],
    ids=["copy in", "half a message", "query", "copy out"],
)
def test_a_client_that_vanishes_leaves_no_row_lock_or_session(embedded, db, messages, until):
    def others():
        return db.execute(
            "SELECT state FROM pg_stat_activity WHERE pid <> pg_backend_pid()"
        ).fetchall()

    db.execute("DROP TABLE IF EXISTS deserted")
    load(db, "deserted", [1])
    with RawClient(embedded.port) as client:
        if until:
            client.ask(*messages, until=until)
        else:
            client.socket.sendall(*messages)
        eventually(lambda: others() == [("active",)])
    eventually(lambda: not others())
    db.execute("SET statement_timeout = '10s'")
    assert db.execute("UPDATE deserted SET v = '[0,1]' RETURNING id, body").fetchall() == [(1, "x")]
