"""Dynamic keys and names in another case, against PostgreSQL with all of them written out."""

import pytest

from tests.relational.test_differential import answer
from tests.support.proxy import refused

MIXED = [
    (1, "'red'", "1", "true"),
    (2, "'blue'", "5", "false"),
    (3, "'red'", "2.5", "true"),
    (4, "'7'", "NULL", "NULL"),
    (5, "NULL", "9", "false"),
]


@pytest.fixture(scope="module", autouse=True)
def mixed(proxy, sdk, twins):
    sdk.create_collection("Mixed", 2, primary_field_name="ID", consistency_level="Strong")
    values = {"true": True, "false": False, "NULL": None}
    sdk.insert(
        "Mixed",
        [
            {"ID": key, "vector": [1, key], "count": key}
            | {
                name: values[text] if text in values else text[1:-1] if "'" in text else float(text)
                for name, text in zip(("color", "units", "flag"), row, strict=True)
                if text != "NULL" or name == "color"
            }
            for key, *row in MIXED
        ],
    )
    yield
    sdk.drop_collection("Mixed")


@pytest.fixture
def both(db, oracle):
    """The rows from the proxy, and from a PostgreSQL where the keys are typed columns."""
    oracle.execute("CREATE TEMP TABLE mixed (id int8, color text, units numeric, flag bool)")
    oracle.execute(f"INSERT INTO mixed VALUES {', '.join(map(_row, MIXED))}")
    for connection in (db, oracle):
        connection.execute("CREATE TEMP TABLE picks AS SELECT generate_series(4, 8) AS id")
    return lambda sql: [answer(each, sql)[1] for each in (db, oracle)]


def _row(values):
    return f"({', '.join(map(str, values))})"


@pytest.mark.parametrize(
    "sql",
    [
        "SELECT count(*) FROM sales WHERE id IN (SELECT id FROM mixed)",
        "SELECT id, (SELECT max(id) FROM mixed) FROM shops",
        "SELECT id FROM sales s WHERE EXISTS (SELECT FROM mixed WHERE id = s.shop)",
        "SELECT count(*) FROM sales, LATERAL (SELECT id FROM mixed WHERE id < 3) m",
        "SELECT count(*) FROM sales WHERE id IN (SELECT (SELECT id) FROM mixed)",
        "SELECT count(*) FROM sales WHERE id IN (SELECT id FROM mixed m WHERE m.units = 1)",
        "SELECT id FROM picks WHERE id IN (SELECT id FROM mixed WHERE color = 'red' OR id = 5)",
        "SELECT id FROM shops WHERE id IN (SELECT id AS city FROM mixed ORDER BY city LIMIT 2)",
        "DELETE FROM picks WHERE id IN (SELECT id FROM mixed) RETURNING id",
        "SELECT id FROM sales WHERE id IN (SELECT id FROM picks FULL JOIN shops USING (id))",
        "SELECT id FROM sales WHERE id IN (SELECT id FROM shops LEFT JOIN picks USING (id))",
        "SELECT id FROM sales WHERE id IN (SELECT shop FROM picks)",
        "SELECT s.id, p.id FROM sales s LEFT JOIN picks p ON p.id = s.shop",
        "SELECT s.id, p.id FROM picks p LEFT JOIN sales s ON p.id = s.price",
        "SELECT id FROM sales s WHERE EXISTS (SELECT count(*) FROM picks WHERE id = s.id)",
        "SELECT count(*) FROM mixed GROUP BY color HAVING color = 'red'",
        "SELECT CASE color WHEN 'red' THEN 1 END, CASE WHEN units > 3 THEN 2 END FROM mixed",
        "SELECT count(*) FROM mixed m JOIN shops s ON m.units = s.id AND m.color <> s.name",
        "SELECT count(*) FROM mixed WHERE units IN (SELECT id FROM shops)",
        "SELECT id FROM sales WHERE id IN (SELECT id FROM (SELECT id FROM mixed) m)",
        "SELECT id FROM sales WHERE id IN (SELECT id FROM mixed, generate_series(1, 2))",
        "SELECT id FROM mixed UNION SELECT 77 ORDER BY id DESC LIMIT 2",
        "WITH w AS (SELECT * FROM mixed) SELECT max(id) FROM w",
        "SELECT key, value, color::text FROM mixed, jsonb_each_text('{\"a\": 1}')",
        "SELECT g, ordinality, color::text FROM mixed, generate_series(5, 6) WITH ORDINALITY g",
        "SELECT nspname::text FROM mixed, pg_namespace WHERE color = 'blue' AND oid = 11",
        "SELECT count, color::text FROM mixed, (SELECT count(*) FROM shops) s",
        "SELECT column1, color::text FROM mixed, (VALUES (1)) v",
        "SELECT upper(color::text), count(*) FROM mixed GROUP BY upper ORDER BY count, 1",
        "SELECT color::text AS c, count(*) FROM mixed GROUP BY ROLLUP (c)",
        "SELECT DISTINCT ON (c) color::text AS c FROM mixed",
        "SELECT units > id, count(*) FROM mixed GROUP BY units > id",
        "SELECT CASE units WHEN id THEN 1 WHEN id + 3 THEN 2 END FROM mixed",
        "SELECT m.id FROM mixed m, picks p WHERE units IN (m.id, p.id)",
        "SELECT units::int, units::float8, flag::bool, length(color::varchar) FROM mixed",
        "DELETE FROM picks USING mixed m WHERE units = picks.id RETURNING color::text",
        f"SELECT {'l' * 70} FROM mixed, (SELECT 1 AS {'l' * 70}) x",
        "WITH RECURSIVE r AS (SELECT 1 AS k UNION ALL SELECT k FROM r) CYCLE k SET seen USING p"
        " SELECT seen, color::text FROM r, mixed",
        "SELECT * FROM upper((SELECT min(color::text) FROM mixed WHERE units > 1)) units",
        "SELECT nspowner FROM mixed, unnest(ARRAY(SELECT n FROM pg_namespace n WHERE oid = 11))",
        "SELECT u, color::text FROM mixed, unnest(ARRAY[1, 2]) u",
        "SELECT a, color::text FROM mixed m (a) WHERE units > 1",
        "SELECT id FROM shops WHERE shops IS NULL",
        "SELECT id FROM shops s WHERE s IS NOT NULL",
        "SELECT id FROM mixed WHERE mixed IS NULL",
        "SELECT id FROM mixed m WHERE NOT m IS NULL",
    ],
)
def test_a_name_means_the_innermost_table_that_answers_to_it(both, sql):
    ours, expected = both(sql)
    assert ours == expected
    assert isinstance(expected, list)


@pytest.mark.parametrize(
    "condition",
    [
        *("color = 'red'", "'red' <> color", "color = '\"red\"'", "color IN ('red', '7')"),
        *("color LIKE 'r%'", "color IS NULL", "color::text = 'red'", "color = ANY ('{blue}')"),
        *("units > 2", "NOT units > 2", "units BETWEEN 1 AND 2.5", "units = ANY (ARRAY[1, 9])"),
        *("units IS DISTINCT FROM 5", "units <> 5", "units > id", "flag", "NOT flag"),
        *("flag = false", "flag IS NOT TRUE"),
    ],
)
def test_a_key_is_compared_alike_wherever_that_is_done(both, condition):
    for form in (
        "SELECT id FROM mixed WHERE {}",
        "SELECT id FROM mixed WHERE {} OR id % 100 = 99",
        "SELECT count(*) FILTER (WHERE {}) FROM mixed",
    ):
        ours, expected = both(form.format(condition))
        assert ours == expected, form


@pytest.mark.parametrize(
    ("condition", "count"), [("color <> 7", 4), ("color NOT IN (7, 8)", 4), ("NOT color > 1", 0)]
)
@pytest.mark.parametrize("tail", ["", "OR id % 100 = 99"])
def test_a_string_is_no_number(db, condition, count, tail):
    assert db.execute(f"SELECT count(*) FROM mixed WHERE {condition} {tail}").fetchone() == (count,)


def test_a_search_with_a_time_that_only_postgres_reads_becomes_a_scan(db):
    sql = "SELECT id FROM sales WHERE sold < 'infinity' ORDER BY v <=> '[1,1]' LIMIT 2"
    assert db.execute(sql).fetchall() == [(1,), (2,)]


@pytest.mark.parametrize("tail", ["", "LIMIT 100"])
def test_through_a_subquery_a_key_is_jsonb(db, tail):
    sql = f"SELECT count(*) FROM (SELECT color FROM mixed {tail}) m WHERE color = '\"red\"'"
    assert db.execute(sql).fetchall() == [(2,)]


def test_many_keys_each_take_their_own_type(db):
    tests = [f"(k{n} > id + {n} OR k{n} = (id > {n}) OR k{n} < now())" for n in range(60)]
    sql = f"SELECT count(*) FROM mixed WHERE {' OR '.join(tests)} OR units > id"
    assert db.execute(sql).fetchone() == (2,)


def test_a_column_of_the_querys_own_making_keeps_its_case(db):
    with refused("42703"):
        db.execute('SELECT a FROM (SELECT id AS "A" FROM mixed) m')


def test_a_key_named_like_a_function_is_a_key(db):
    assert db.execute("SELECT m.count FROM mixed m ORDER BY id DESC LIMIT 1").fetchall() == [(5,)]


@pytest.mark.parametrize(
    "sql",
    [
        "SELECT id FROM sales WHERE id IN (SELECT id FROM mixed WHERE units = 1)",
        "DELETE FROM sales WHERE id IN (SELECT id FROM mixed WHERE units = 1)",
        "SELECT FROM shops color WHERE EXISTS (SELECT FROM mixed WHERE color IS NULL)",
        "SELECT FROM generate_series(1, 2) units WHERE EXISTS (SELECT FROM mixed WHERE units = 1)",
    ],
)
def test_a_name_that_either_level_could_own_is_refused(db, sql):
    with refused("42702") as caught:
        db.execute(sql)
    assert "name of its table" in caught.value.diag.message_hint


@pytest.mark.parametrize(
    ("path", "sql"),
    [
        ("pg_catalog", "SELECT id FROM shops"),
        ("pg_catalog", "SELECT max(id) FROM shops"),
        ("pg_catalog", "SELECT max(id) FROM public.shops"),
        ("pg_catalog", "DELETE FROM shops WHERE id = 0"),
        ("public, pg_temp", "SELECT count(*) FROM sales"),
        ("public, pg_temp", "SELECT count(*) FROM pg_temp.sales"),
        ("public, pg_temp", "DELETE FROM sales WHERE id = 0 RETURNING id"),
        ("pg_temp, public", "SELECT count(*) FROM sales"),
    ],
)
def test_search_path_decides(db, oracle, path, sql):
    for connection in (db, oracle):
        connection.execute("CREATE TEMP TABLE sales AS SELECT 0 AS id")
        connection.execute(f"SET search_path = {path}")
    assert answer(db, sql) == answer(oracle, sql)


@pytest.mark.parametrize(
    ("sql", "expected"),
    [
        ("SELECT count(*) FROM shops WHERE %(v)s::vector IS NULL OR v <-> %(v)s::vector < 1", 12),
        ("SELECT v <-> (SELECT v FROM shops WHERE id = 999) FROM shops", None),
        ("SELECT v <=> %(v)s FROM shops", None),
    ],
)
def test_a_distance_from_null_is_null(db, sql, expected):
    assert set(db.execute(sql, {"v": None}).fetchall()) == {(expected,)}


@pytest.mark.parametrize(
    "source",
    [
        "boxes, unnest(boxes.many)",
        "boxes, coalesce(boxes.one)",
        "unnest('{(red)}'::paints[])",
        "CAST('(red)' AS paints)",
    ],
)
def test_the_field_of_a_row_value_is_no_dynamic_key(db, source):
    db.execute("""
        CREATE TEMP TABLE paints AS SELECT 'red' AS shade;
        CREATE TEMP TABLE boxes AS SELECT ARRAY[p] AS many, p AS one FROM paints p
    """)
    sql = f"SELECT shade, m.color::text FROM mixed m, {source} WHERE m.id = 2"
    assert db.execute(sql).fetchall() == [("red", "blue")]
