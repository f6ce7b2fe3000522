"""How many calls a read takes. Under Strong consistency each may wait for a server's clock."""

import pytest

READS = ("Query", "Search", "HybridSearch")
NEAR = "ORDER BY v <-> '[0,1]'"


@pytest.fixture(scope="module")
def relayed(relayed_proxy, proxy):
    with proxy.connect() as direct, relayed_proxy.connect() as db:
        direct.execute("""
            CREATE TABLE counted (id int PRIMARY KEY, n int, body text, v vector(2));
            CREATE INDEX ON counted USING hnsw (v vector_l2_ops);
            INSERT INTO counted SELECT i, i % 5, 'row ' || i, ARRAY[i, 1]::vector
            FROM generate_series(1, 30) i;
            INSERT INTO counted VALUES (31, 1, 'no vector', NULL)""")
        yield db
        direct.execute("DROP TABLE counted")


@pytest.mark.parametrize(
    ("sql", "rows"),
    [
        ("SELECT * FROM counted WHERE id = 7", 1),
        ("SELECT * FROM counted WHERE id = 99", 0),
        ("SELECT * FROM counted WHERE id IN (1, 2, 99) AND n > 0", 2),
        ("SELECT * FROM counted WHERE id = ANY ('{1,2,99}')", 2),
        ("SELECT * FROM counted WHERE id = 1 OR id = 2 AND n = 2", 2),
        ("SELECT * FROM counted", 31),
        ("SELECT * FROM counted WHERE n = 2", 6),
        ("SELECT * FROM counted WHERE n = 9", 0),
        ("SELECT * FROM counted WHERE n = 2 LIMIT 10", 6),
        ("SELECT * FROM counted LIMIT 10 OFFSET 10", 10),
        ("SELECT * FROM counted OFFSET 25", 6),
        ("SELECT * FROM counted LIMIT 100000", 31),
        ("SELECT count(*) FROM counted WHERE n = 2", 1),
        ("SELECT n, count(*) FROM counted GROUP BY n", 5),
        (f"SELECT * FROM counted {NEAR} LIMIT 50", 30),
        (f"SELECT * FROM counted {NEAR} LIMIT 5000", 30),
        (f"SELECT * FROM counted {NEAR}", 30),
        (f"SELECT * FROM counted WHERE n = 2 {NEAR} LIMIT 10", 6),
        (f"SELECT * FROM counted WHERE n = 9 {NEAR} LIMIT 10", 0),
    ],
)
def test_a_read_that_fits_one_page_is_one_call(relayed, relay, sql, rows):
    relay.clear()
    assert len(relayed.execute(sql).fetchall()) == rows
    assert len([method for method, _ in relay.requests if method in READS]) == 1


@pytest.mark.parametrize(
    ("sql", "rows"),
    [
        ("UPDATE counted SET body = 'x' WHERE id = 7", 1),
        ("UPDATE counted SET body = 'x' WHERE id IN (7, 8, 99)", 2),
        ("UPDATE counted SET body = 'x' WHERE n = 3", 6),
        ("DELETE FROM counted WHERE id = 101", 1),
        ("DELETE FROM counted WHERE n = 7", 2),
    ],
)
def test_a_small_write_reads_its_rows_in_one_call(relayed, relay, db, sql, rows):
    db.execute("INSERT INTO counted (id, n) VALUES (101, 7), (102, 7)")
    relay.clear()
    try:
        with relayed.transaction():
            assert relayed.execute(sql).rowcount == rows
            assert len(relay.sent("Query")) == 1
        assert len(relay.sent("Query")) == 2  # COMMIT checks that nobody has changed them since
    finally:
        db.execute("DELETE FROM counted WHERE id > 100")
