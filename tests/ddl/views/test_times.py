"""A view's times are those of the session that made it."""

import pytest

LATE = "'2024-03-10 23:00'"
NEAREST = "v <=> '[1,0]' LIMIT 5"


@pytest.fixture(scope="module", autouse=True)
def events(proxy, shelf):
    with proxy.connect(dbname=shelf) as db:
        db.execute("CREATE TABLE events (id int PRIMARY KEY, at timestamptz, v vector(2))")
        db.execute(
            "INSERT INTO events VALUES"
            " (1, '2024-03-10 20:00+00', '[1,0]'), (2, '2024-03-10 23:30+00', '[1,1]')"
        )
        yield
        db.execute("DROP TABLE events CASCADE")


@pytest.mark.parametrize(
    "query",
    [
        f"SELECT id FROM events WHERE at > {LATE}",
        f"SELECT id FROM events WHERE at > timestamp with time zone {LATE} AND {LATE} IS NOT NULL",
        "SELECT id FROM events WHERE at = ANY ('{2024-03-10 23:30}')",
        f"SELECT max(id), at > {LATE} AS late FROM events GROUP BY at > {LATE} HAVING at > {LATE}",
        f"SELECT id FROM events WHERE at > {LATE} ORDER BY {NEAREST}",
        f"SELECT id FROM events WHERE at > {LATE} ORDER BY {NEAREST} WITH (timezone = 'Etc/GMT-9')",
        f"SELECT id FROM events ORDER BY HYBRID (v <=> '[1,0]' WHERE at > {LATE} LIMIT 5,"
        " v <=> '[0,1]' WHERE id = 2 LIMIT 5) LIMIT 5 WITH (reranker = 'rrf')",
        f"SELECT {LATE} AS words, {LATE}::timestamp AS wall",
    ],
)
def test_a_reader_in_another_zone_gets_the_same_rows(db, query):
    db.execute("SET TIME ZONE 'UTC'")
    expected = db.execute(query).fetchall()
    db.execute(f"CREATE VIEW timed AS {query}")
    try:
        db.execute("SET TIME ZONE 'Asia/Tokyo'")
        assert db.execute("TABLE timed").fetchall() == expected != []
    finally:
        db.execute("DROP VIEW timed")


def test_now_in_a_view_is_the_time_of_its_transaction(db):
    with db.transaction(force_rollback=True):
        db.execute("CREATE VIEW made AS SELECT 'now'::timestamptz AS at")
        assert db.execute("SELECT at = now() FROM made").fetchone() == (True,)
