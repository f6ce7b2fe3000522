"""What the companion evaluates apart from a search's statement: its constants and WITH queries."""

import pytest

from tests.support.proxy import refused

NEAREST = "ORDER BY v <=> '[1,0]' LIMIT 3"
BM25 = "ORDER BY s <?> 'w' LIMIT 3"
HYBRID = "ORDER BY HYBRID (v <=> '[1,0]' LIMIT 5, s <?> 'w' LIMIT 5) LIMIT 3 WITH (reranker = rrf)"
TWICE = """WITH {} SELECT count(*) FROM r
JOIN (SELECT id FROM early WHERE id IN (SELECT id FROM r) {}) h USING (id)"""


@pytest.fixture(scope="module")
def rows(proxy):
    with proxy.connect() as db:
        db.execute(
            """CREATE TABLE early (id int PRIMARY KEY, at timestamptz NOT NULL, b text NOT NULL,
            v vector(2), s sparsevec GENERATED ALWAYS AS (bm25(b)) STORED)"""
        )
        db.execute(
            """INSERT INTO early (id, at, b, v)
            SELECT g, '2024-01-01 00:00Z', 'w', ARRAY[1, g] FROM generate_series(1, 200) g"""
        )
        db.execute("CREATE VIEW lots AS SELECT id, random() AS lot FROM early")

        def run(sql, *values):
            cursor = db.execute(sql, values or None)
            return cursor.fetchall() if cursor.description else cursor.rowcount

        yield run
        db.execute("DROP VIEW lots; DROP TABLE early")


@pytest.mark.parametrize(
    "queries",
    [
        "r AS MATERIALIZED (SELECT id FROM early ORDER BY random() LIMIT 3)",
        "r AS (SELECT id FROM lots ORDER BY lot, id LIMIT 3)",
        "q AS (SELECT id, random() x FROM early), r AS (SELECT id FROM q ORDER BY x LIMIT 3)",
        "r AS (SELECT id FROM early ORDER BY b LIMIT 3)",
    ],
)
def test_a_with_query_has_the_same_rows_for_all_its_readers(rows, queries):
    assert rows(TWICE.format(queries, NEAREST)) == [(3,)]
    for search in (BM25, HYBRID):
        with refused("0A000") as caught:
            rows(TWICE.format(queries, search))
        assert "temporary table" in caught.value.diag.message_hint


def test_a_delete_reads_a_with_query_once(rows):
    rows("BEGIN")
    deleted = rows(
        f"""WITH r AS (SELECT id FROM early ORDER BY random() LIMIT 3)
        DELETE FROM early WHERE id IN (SELECT id FROM r)
        AND id IN (SELECT id FROM early WHERE id IN (SELECT id FROM r) {NEAREST})"""
    )
    rows("ROLLBACK")
    assert deleted == 3


def test_a_with_query_writes_once(rows):
    rows("CREATE TEMP TABLE noted (id int)")
    writing = "WITH r AS (INSERT INTO noted VALUES (7) RETURNING id)"
    assert rows(f"{writing} SELECT id FROM early WHERE id IN (TABLE r) {NEAREST}") == [(7,)]
    assert rows("TABLE noted") == [(7,)]
    rows("DROP TABLE noted")


@pytest.mark.parametrize("search", [NEAREST, BM25, HYBRID])
def test_a_search_reads_the_with_queries_that_are_safe(rows, search):
    for query in ("ORDER BY id DESC LIMIT 3", NEAREST):
        assert rows(TWICE.format(f"r AS (SELECT id FROM early {query})", search)) == [(3,)]
    once = "WITH p AS (SELECT 44 AS id WHERE random() < 2)"
    select = f"SELECT id, score > 0 FROM early WHERE id IN (SELECT id FROM p) {search}"
    for form in ("{} {}", "{} ({})", "({} {})", "SELECT * FROM ({} {}) h"):
        assert rows(form.format(once, select)) == [(44, True)]


def test_a_with_query_may_hide_the_table_or_read_an_outer_row(rows):
    hidden = "WITH early AS (SELECT 0 AS id, '[1,1]'::vector AS v) SELECT id FROM early"
    assert rows(f"{hidden} {NEAREST}") == [(0,)]
    inner = f"WITH p AS (SELECT o.n) SELECT id FROM early WHERE early.id IN (TABLE p) {NEAREST}"
    assert rows(f"SELECT ({inner}) FROM (VALUES (4), (9)) o (n)") == [(4,), (9,)]


def test_a_with_query_may_hide_another(rows):
    inner = f"WITH p AS (SELECT n + 1 FROM p) SELECT id FROM early WHERE id IN (TABLE p) {NEAREST}"
    assert rows(f"WITH p AS (SELECT 4 AS n) SELECT * FROM ({inner}) h") == [(5,)]


def test_a_subquery_in_a_condition_reads_times_in_the_branchs_zone(rows):
    select = "SELECT id FROM early WHERE at < (SELECT '2024-01-01'::timestamptz)"
    search = "ORDER BY v <=> (SELECT '[1,0]'::vector) LIMIT 1 WITH (timezone = '{}')"
    assert rows(f"{select} {search.format('America/New_York')}") == [(1,)]
    assert rows(f"{select} {search.format('Asia/Tokyo')}") == []
    rows(f"CREATE VIEW zoned AS {select} {search.format('America/New_York')}")
    found = rows("TABLE zoned")
    rows("DROP VIEW zoned")
    assert found == [(1,)]
    with refused("0A000"):
        rows(TWICE.format("r AS (SELECT id FROM early)", f"{BM25} WITH (timezone = 'Asia/Tokyo')"))


@pytest.mark.parametrize(
    "search",
    [
        "v <=> ARRAY[{third}, 1] ASC NULLS LAST LIMIT 3",
        "[{third}, 1] <=> v LIMIT 3",
        "s <?> ('w ' || {two}) LIMIT {two} OFFSET {two}",
        "s <?> 'w' OFFSET ({two}) ROWS FETCH FIRST ({two}) ROWS ONLY",
        "v <=> '[1,0]' LIMIT 9 WITH (radius={third})",
        "v <=> '[-1,0]' LIMIT 300 WITH (radius=-{third})",
        """HYBRID (v <=> ARRAY[{third}, 1] LIMIT {two} WITH (radius = {third}), s <?> 'w' LIMIT 1)
        LIMIT {two} WITH (reranker = rrf, k = {two})""",
        """HYBRID (v <=> '[1,0]' LIMIT 2, v <=> '[1,1]' LIMIT 2) LIMIT 2 WITH (reranker = decay,
        field = 'at', function = 'exp', origin = {day}, scale = '1 day')""",
    ],
)
def test_the_companion_computes_a_searchs_constants(rows, search):
    sql, noon = f"SELECT id, score FROM early ORDER BY {search}", "'2024-01-02 12:00'::timestamptz"
    expected = rows(sql.format(third="1::float8/3", two="2", day="'2024-01-02'::timestamptz"))
    computed = sql.format(third="1/3.0", two="(10/5.0)::int", day=f"date_trunc('day', {noon})")
    assert rows(computed) == expected != []
    rows(f"CREATE VIEW computed AS {computed}")
    try:
        assert rows("TABLE computed") == expected
    finally:
        rows("DROP VIEW computed")


def test_such_constants_take_parameters(rows):
    sql = "SELECT abs(id), score > 0 FROM early ORDER BY v <=> ARRAY[%s, %s] LIMIT %s/5.0"
    assert rows(sql, "1", "0", 10) == [(1, True), (2, True)]
