"""Writes, and reads of more rows than a server gives in one call."""

import psycopg
import pytest

from tests.support.outcomes import copy_in, outcome, rows
from tests.support.proxy import start_proxy

WINDOW = 16_384
COLUMNS = "id bigserial PRIMARY KEY, s text NOT NULL, n int NOT NULL DEFAULT 7"
WRITES = [
    "INSERT INTO {t} (s) VALUES ('a'), ('b \"\\ é'), ('c') RETURNING id, n",
    "INSERT INTO {t} (id, s) VALUES (2, 'again')",
    "INSERT INTO {t} (id, s) VALUES (2, ''), (9, '') ON CONFLICT (id) DO UPDATE SET n = {t}.n + 1",
    "UPDATE {t} SET n = n * 2 WHERE s <> 'a' RETURNING id, n",
    "UPDATE {t} SET id = id + 100 WHERE n > 14",
    "BEGIN; DELETE FROM {t}; ROLLBACK",
    "DELETE FROM {t} WHERE s LIKE '%c%' RETURNING id",
    "SELECT id, s, n FROM {t}",
    "SELECT count(*) FROM {t}",
    "TRUNCATE {t}",
    "INSERT INTO {t} (s) VALUES ('after')",
    "SELECT s, n FROM {t}",
]


def test_writes_end_as_in_postgresql(db, postgres, name):
    with psycopg.connect(postgres, autocommit=True) as oracle:
        oracle.execute(f"CREATE TEMPORARY TABLE {name} ({COLUMNS})")
        db.execute(f"CREATE TABLE {name} ({COLUMNS})")
        for statement in WRITES:
            sql = statement.format(t=name)
            assert outcome(db, sql) == outcome(oracle, sql), sql


def test_a_bounded_collection_shows_each_write_at_once_and_keeps_partitions(milvus_uri, sdk, name):
    sdk.create_collection(name, 2, consistency_level="Bounded", enable_dynamic_field=False)
    sdk.create_partition(name, "p")
    with start_proxy(milvus_uri) as proxy, proxy.connect() as writer, proxy.connect() as reader:
        for key in range(5):
            writer.execute(f"INSERT INTO {name} PARTITION (p) VALUES ({key}, '[1,1]')")
            assert rows(reader, f"SELECT count(*) FROM {name}") == [(key + 1,)]
        writer.execute(f"UPDATE {name} SET vector = '[2,3]' WHERE id = 4")
        found = rows(reader, f"SELECT id, vector::text FROM {name} PARTITION (p) WHERE id > 2")
        assert found == [(3, "[1,1]"), (4, "[2,3]")]
        assert rows(reader, f"SELECT count(*) FROM {name}") == [(5,)]


@pytest.fixture(scope="module")
def long(proxy):
    """The keys of the table `past_window`, whose vectors lie on a line."""
    keys = range(WINDOW + 700)
    with proxy.connect() as db:
        db.execute("""
            CREATE TABLE past_window (id bigint PRIMARY KEY, v vector(2) NOT NULL);
            CREATE INDEX ON past_window USING flat (v) WITH (metric_type = 'L2')""")
        lines = "".join(f"{key}\t[{key},0]\n" for key in reversed(keys))
        copy_in(db, "COPY past_window FROM STDIN", lines)
        yield list(keys)
        db.execute("DROP TABLE past_window")


@pytest.mark.parametrize(
    ("clauses", "part"),
    [
        ("", slice(None)),
        (f"ORDER BY id LIMIT 5 OFFSET {WINDOW + 1}", slice(WINDOW + 1, WINDOW + 6)),
        (f"ORDER BY v <-> '[0,0]' LIMIT {WINDOW + 100}", slice(WINDOW + 100)),
    ],
    ids=["scan", "offset", "nearest"],
)
def test_reads_go_past_the_window(db, long, clauses, part):
    assert [key for (key,) in db.execute(f"SELECT id FROM past_window {clauses}")] == long[part]
