"""Transactions of one proxy take turns, in whichever of its workers they run."""

from concurrent.futures import ThreadPoolExecutor, wait

import pytest

from proxy.session.locks import ROW_LOCKS
from tests.support.outcomes import copy_in, rows
from tests.support.proxy import refused, start_proxy

ADD = "UPDATE {t} SET n = n + 1 WHERE id = {key}"
INSERT = "INSERT INTO {t} (id, n, v) VALUES ({key}, 0, '[1,1]')"


@pytest.fixture(scope="module")
def two_workers(milvus_uri):
    with start_proxy(milvus_uri, workers=2) as started:
        yield started


@pytest.fixture
def pair(two_workers, db, t):
    """Connections in psycopg's default mode to different workers, and a table with two rows."""
    copy_in(db, f"COPY {t} (n, v) FROM STDIN", b"0\t[1,1]\n" * 2)
    by_worker = {}
    while len(by_worker) < 2:
        connection = two_workers.connect(autocommit=False)
        if by_worker.setdefault(connection.info.backend_pid % 2, connection) is not connection:
            connection.close()
    yield by_worker.values()
    for connection in by_worker.values():
        connection.close()


def test_increments_in_blocks_all_count(proxy, db, t):
    def add(number):
        sql = ADD if number % 2 else "UPDATE {t} SET n = greatest(n, 0) + 1"
        with proxy.connect(autocommit=False) as own:
            for _ in range(4):
                own.execute(sql.format(t=t, key=1))
                own.commit()

    db.execute(INSERT.format(t=t, key=1))
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(add, range(4)))
    assert rows(db, f"SELECT n FROM {t}") == [(16,)]


@pytest.mark.parametrize(
    ("first", "second", "tag", "left"),
    [
        ("DELETE FROM {t} WHERE id = 1", "DELETE FROM {t}", "DELETE 1", []),
        (*[INSERT + " ON CONFLICT DO NOTHING"] * 2, "INSERT 0 0", [1, 2, 3]),
        ("TRUNCATE {t}", INSERT, "INSERT 0 1", [3]),
        (INSERT, "DROP TABLE {t}; CREATE TABLE {t} (id bigint PRIMARY KEY)", "DROP TABLE", []),
    ],
)
def test_the_second_waits_for_the_first(pair, t, first, second, tag, left):
    one, other = pair
    one.execute(first.format(t=t, key=3))
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(other.execute, second.format(t=t, key=3))
        is_done = wait([waiting], 0.15).done
        one.commit()
        assert (bool(is_done), waiting.result().statusmessage) == (False, tag)
    other.commit()
    assert sorted(key for (key,) in rows(other, f"SELECT id FROM {t}")) == left


@pytest.fixture
def beside_early_delete(pair, t):
    """The first of the pair has sent the deletion of row 1 early, and stays in a block."""
    one, other = pair
    one.autocommit = other.autocommit = True
    hybrid = "HYBRID (v <=> '[1,0]' LIMIT 5, v <=> '[0,1]' LIMIT 5) LIMIT 5 WITH (reranker = 'rrf')"
    one.execute(f"DELETE FROM {t} WHERE id = 1; SELECT id FROM {t} ORDER BY {hybrid}; BEGIN")
    other.execute("SET statement_timeout = '10s'")
    yield one, other
    one.execute("ROLLBACK")


def test_lock_timeout_ends_a_wait_for_changes_that_were_sent_early(beside_early_delete, t):
    _, other = beside_early_delete
    other.execute("SET lock_timeout = 20")
    for sql in ADD.format(t=t, key=2), INSERT.format(t=t, key=3):
        with refused("55P03"):
            other.execute(sql)


@pytest.mark.parametrize("locking", ["", "FOR UPDATE", "FOR UPDATE SKIP LOCKED"])
def test_a_read_finds_a_row_whose_early_deletion_is_rolled_back(beside_early_delete, t, locking):
    one, other = beside_early_delete
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(rows, other, f"SELECT id FROM {t} WHERE id = 1 {locking}")
        wait([waiting], 0.3)
        one.execute("ROLLBACK")
        assert waiting.result() == [(1,)]


def test_a_deadlock_ends_one_of_the_two(pair, t):
    for key, each in enumerate(pair, 1):  # neither inserts nor changes of other rows wait
        each.execute(f"{INSERT.format(t=t, key=key + 2)}; {ADD.format(t=t, key=key)}")
    with ThreadPoolExecutor() as pool:
        tries = [pool.submit(c.execute, ADD.format(t=t, key=2 - n)) for n, c in enumerate(pair)]
    assert {getattr(each.exception(), "sqlstate", None) for each in tries} == {"40P01", None}


def test_a_wait_has_its_limits_and_a_savepoint_frees_its_locks(db, other, t):
    add = ADD.format(t=t, key=1)
    db.execute(INSERT.format(t=t, key=1))
    with db.transaction():
        db.execute(f"SAVEPOINT here; {add}")
        for setting, sqlstate in ("lock_timeout", "55P03"), ("statement_timeout", "57014"):
            other.execute(f"RESET ALL; SET {setting} = 100")
            with refused(sqlstate):
                other.execute(add)
        db.execute("ROLLBACK TO here")
        other.execute("RESET ALL; SET lock_timeout = 100")
        assert other.execute(add).rowcount == 1


def test_two_that_outgrow_their_row_locks_both_commit(pair, db, t):
    def load(first, connection):
        keys = range(first + 1, first + ROW_LOCKS + 1)
        values = ", ".join(f"({key}, '[1,1]')" for key in keys)
        connection.execute(f"INSERT INTO {t} (id, v) VALUES {values} ON CONFLICT DO NOTHING")
        connection.commit()

    for key, each in enumerate(pair, 1):
        each.execute(ADD.format(t=t, key=key))
    with ThreadPoolExecutor() as pool:
        list(pool.map(load, [1000, 2000], pair))
    assert rows(db, f"SELECT count(*) FROM {t}") == [(2 + 2 * ROW_LOCKS,)]


def test_a_table_is_not_given_up_for_a_copy_that_lacks_rows(db, other, t):
    with refused("40001", "copied"), db.transaction():
        db.execute("CREATE TABLE successor (id bigint PRIMARY KEY)")
        db.execute(f"INSERT INTO successor SELECT id FROM {t}")
        other.execute(INSERT.format(t=t, key=1))
        db.execute(f"DROP TABLE {t}")
    assert rows(db, f"SELECT id FROM {t}") == [(1,)]
