"""A proxy that stops inside a journalled commit, and what the operator can do about it."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress

import psycopg
import pytest

from proxy.config import JOURNALS
from tests.support.engine import embedded_only
from tests.support.faults import stopped
from tests.support.operator import eventually
from tests.support.proxy import refused, start_proxy
from tests.support.relay import Relay
from tests.support.rivals import commits, counters, increment, make_counters

pytestmark = [embedded_only, pytest.mark.slow]


def listed(milvus, table, **settings):
    [line] = [each for each in commits(milvus, **settings).splitlines() if table in each]
    return line


@pytest.fixture
def server(milvus_uri):
    """A relay that hides the engine's fence."""
    with Relay(milvus_uri, "v2.6.26", ()) as relay:
        yield relay


@pytest.fixture
def elsewhere(tmp_path):
    """The settings of a proxy on another machine."""
    return {"state_folder": tmp_path, "milvus_lease_seconds": 2}


@pytest.fixture
def tables(db, sdk, name):
    for each in (both := (name, f"{name}_other")):
        make_counters(db, each)
    yield both
    sdk.drop_collection(both[1])


@contextmanager
def half_committed(proxy, server, tables, seconds=60):
    """The first table has its increment. The second's row is to be deleted, but that is held."""
    with closing(proxy.connect()) as db, ThreadPoolExecutor(1) as pool:
        server.delay("Delete", seconds)
        sql = "UPDATE {} SET n = n + 1; DELETE FROM {} WHERE id = 0".format(*tables)
        commit = pool.submit(db.execute, sql)
        assert server.held.wait(20)
        server.clear()
        try:
            yield commit
        except BaseException:
            proxy.process.kill()
            raise


def is_let_in(db, table):
    with suppress(psycopg.errors.ObjectInUse):
        increment(db, table)
        return True


def test_a_folder_without_commits(tmp_path):
    assert commits(tmp_path) == "No commit is unfinished.\n"
    assert "no data folder" in commits(tmp_path / "missing", "--give-up", "x", status=1)
    assert not list(tmp_path.iterdir())


def test_others_refuse_and_name_it_until_it_is_back(db, server, tables, elsewhere):
    with (
        start_proxy(server.uri, **elsewhere) as holder,
        half_committed(holder, server, tables, seconds=1) as commit,
    ):
        with stopped(holder):
            for table in tables:
                with refused("55006", f"pid {holder.process.pid}"):
                    increment(db, table)
            assert counters(db, tables[0]) == {0: 1}  # reads go on
        commit.result()
        assert eventually(lambda: is_let_in(db, tables[0]))
    assert [counters(db, each) for each in tables] == [{0: 2}, {}]


def test_a_commit_that_is_given_up_is_never_finished(db, milvus_uri, server, tables, elsewhere):
    with (
        start_proxy(server.uri, **elsewhere) as holder,
        half_committed(holder, server, tables),
    ):
        line = listed(milvus_uri, tables[0])
        name, state, *_ = line.split()
        assert state == "running"
        assert f"pid {holder.process.pid}" in line
        assert line.endswith(f"  default   {', '.join(tables)}")
        assert "still at work" in commits(milvus_uri, "--give-up", name, status=1)
        holder.process.kill()
    with refused("55006", "pgmilvus commits"):
        increment(db, tables[1])
    assert f"Part of it may be in {', '.join(tables)}" in commits(milvus_uri, "--give-up", name)
    assert "no unfinished commit" in commits(milvus_uri, "--give-up", name, status=1)
    increment(db, tables[1])

    server.clear()
    with start_proxy(server.uri, log=(log := elsewhere["state_folder"] / "log"), **elsewhere):
        eventually(lambda: not list(elsewhere["state_folder"].rglob(f"{name}*")))
    assert "was given up" in log.read_text()
    assert "is undone" not in log.read_text()
    assert not server.sent("Upsert") + server.sent("Delete")
    assert [counters(db, each) for each in tables] == [{0: 1}, {0: 1}]


def test_the_only_writers_journal_is_dropped_and_its_scratch_named(
    db, sdk, server, tables, elsewhere
):
    settings = elsewhere | {"milvus_only_writer": "true"}
    with start_proxy(server.uri, **settings) as holder, ThreadPoolExecutor(1) as pool:
        server.delay("RenameCollection", 60)
        sql = f"TRUNCATE {tables[0]}; INSERT INTO {tables[0]} VALUES (5, 5, '[0,1]')"
        pool.submit(holder.psql, "-c", sql)
        assert server.held.wait(20)
        holder.process.kill()
    server.clear()
    name, state, *_ = listed(server.uri, tables[0], **settings).split()
    assert state == "interrupted"
    scratch = commits(server.uri, "--give-up", name, **settings).rpartition(": ")[2].split(", ")
    for each in map(str.strip, scratch):
        assert sdk.has_collection(each)
        sdk.drop_collection(each)
    assert not list(elsewhere["state_folder"].rglob(f"{name}*"))
    assert counters(db, tables[0]) == {0: 0}


def test_a_journal_in_embedded_data_that_cannot_be_read_is_dropped(tmp_path):
    (tmp_path / JOURNALS).mkdir()
    (journal := tmp_path / JOURNALS / "0123.unfinished").write_text("pgmilvus journal 99\n")
    assert listed(tmp_path, "0123").split() == ["0123", "interrupted", "?", "?"]
    assert "is given up" in commits(tmp_path, "--give-up", "0123")
    assert not journal.exists()
