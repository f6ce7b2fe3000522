"""A REPEATABLE READ block fails rather than see another session's change."""

import psycopg
import pytest

from tests.support.outcomes import rows

BEGIN = "BEGIN ISOLATION LEVEL REPEATABLE READ"


@pytest.fixture
def reader(proxy, other, t):
    other.execute(f"INSERT INTO {t} VALUES (1, 'a', 1, '[1,0]'), (2, 'b', 2, '[0,1]')")
    with proxy.connect() as connection:
        connection.execute(BEGIN)
        yield connection
        connection.execute("ROLLBACK")


@pytest.mark.parametrize(
    "again",
    [
        "SELECT n FROM {}",
        "SELECT n FROM {} WHERE n = 1",
        "SELECT count(*) FROM {}",
        "SELECT sum(n) FROM {}",
        "SELECT n FROM {} ORDER BY v <-> '[1,0]' LIMIT 1",
        "UPDATE {} SET s = 'c' RETURNING n",
        "INSERT INTO {} (id, v) VALUES (1, '[1,1]') ON CONFLICT (id) DO UPDATE SET s = 'c'",
    ],
)
def test_a_later_statement_fails_on_a_changed_table(reader, other, t, again):
    assert rows(reader, f"SELECT n FROM {t}") == [(1,), (2,)]
    other.execute(f"UPDATE {t} SET n = 7")
    with pytest.raises(psycopg.errors.SerializationFailure):
        reader.execute(again.format(t))
    reader.execute(f"ROLLBACK; {BEGIN}")
    reader.execute(again.format(t))


def test_its_own_changes_are_no_conflict(reader, t):
    reader.execute(f"SELECT n FROM {t}; UPDATE {t} SET n = n + 1")
    assert rows(reader, f"SELECT n FROM {t}") == [(2,), (3,)]
    reader.execute(f"COMMIT; {BEGIN}")
    assert rows(reader, f"SELECT n FROM {t}") == [(2,), (3,)]


def test_a_table_that_is_read_once_may_change_meanwhile(reader, other, t):
    reader.execute(f"DECLARE once CURSOR FOR SELECT n FROM {t}")
    assert rows(reader, "FETCH 1 FROM once") == [(1,)]
    other.execute(f"UPDATE {t} SET n = 7")
    assert rows(reader, "FETCH ALL FROM once") == [(2,)]
