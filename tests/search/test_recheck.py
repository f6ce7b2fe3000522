"""Any condition that PostgreSQL takes filters a search before it ranks, and a write."""

import itertools
import json
import random
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest

from tests.support.proxy import proxy_on, refused, start_proxy
from tests.support.relay import template_values

JSON = [
    "19.90", "19.9", "7", "7.0", '"7"', '"19.90"', "0", "-1", "7.00000000000000000001", "1e30",
    "9007199254740993", "true", '"true"', "false", "null", '"x"', '"X"', '""', '"é"', "[]", "{}",
    '["x", "y"]', '["y", 7]', "[[7]]", '{"x": null}', '{"x": "y", "n": 7}', '[{"x": "y"}]',
]  # fmt: skip
YEARS = [2014, "2015", 2015, 2016, "2020", None]
NAMES = ["müller", "MÜLLER", "café", "cafe", "abc", None]
COLUMNS = "id int PRIMARY KEY, name text, n int, m jsonb, body text NOT NULL"
ROWS = [
    (
        key,
        NAMES[key % 6],
        key % 5,
        f'{{"a": {value}, "year": {json.dumps(YEARS[key % 6])}}}' if value else other,
        "w red" if key % 3 else "w blue",
    )
    for key, (value, other) in enumerate(
        [*itertools.product(JSON, [None]), *itertools.product([None], [None, "{}", '["a"]', '"a"'])]
    )
]
FUSED = "LIMIT 99 WITH (reranker = 'rrf')"
NEAR, WORDS = "v <-> '[0,0]'", "s <?> 'w'"
HYBRID = f"ORDER BY HYBRID ({NEAR} LIMIT 99, {WORDS} LIMIT 99) {FUSED}"
FORMS = [
    "SELECT id FROM d WHERE {0}",
    "SELECT id + 0 FROM d WHERE {0} LIMIT 99",
    f"SELECT id, score FROM d WHERE {{0}} {HYBRID}",
    f"SELECT id FROM d ORDER BY HYBRID ({NEAR} WHERE {{0}} LIMIT 99, {WORDS} WHERE {{0}} LIMIT 99) "
    + FUSED,
    f"SELECT id, score FROM d WHERE {{0}} ORDER BY {WORDS} LIMIT 99",
    f"SELECT id, count(*) OVER () FROM d WHERE {{0}} {HYBRID}",
    f"SELECT id FROM (SELECT id, score FROM d WHERE {{0}} ORDER BY {NEAR} LIMIT 99) hits",
    "UPDATE d SET n = n WHERE {0} RETURNING id",
    "DELETE FROM d WHERE {0} RETURNING id",
]
WITHOUT_COMPANION = [
    "m->>'a' = '19.90'",
    "m->>'a' <> '19.9'",
    "m->>'a' > 'w'",
    "(m->>'year')::int > 2015",
    "(m->>'year')::numeric <= 2015 OR n = 1",
    "name LIKE 'caf_'",
    """m @> '{"a": ["x"]}'""",
    "m->'a' ? 'x'",
    "m ?& '{a,year}'",
    "m #>> '{a,x}' = 'y'",
]
WITH_COMPANION = [
    "name ILIKE 'Mü%'",
    "name ~ '^c' AND n > 0",
    "length(name) = 4 OR n = 0",
    "n = 0 OR 10 / n > 3",
    "name = initcap('ABC') OR name = left('cafes', 4)",
    "jsonb_typeof(m->'a') = 'number' AND (m->>'a')::numeric > 7",
    "n IN (SELECT team FROM grants WHERE who = 'ann')",
    "n NOT IN (SELECT team FROM grants WHERE who = 'ann')",
    "EXISTS (SELECT FROM grants g WHERE g.team = d.n AND who = 'bob')",
    "id = (SELECT max(team) FROM grants)",
    "n BETWEEN length('a') AND length('abc') OR name LIKE reverse('%rell')",
    "lower('É') = 'é' AND n = ANY (array_fill(1, '{2}'))",
    "CASE WHEN d IS NOT NULL THEN n < 2 END",
]


@pytest.fixture(scope="module")
def oracle(postgres, proxy):
    vectors = "v vector(2), s sparsevec GENERATED ALWAYS AS (bm25(body)) STORED"
    with psycopg.connect(postgres, autocommit=True) as admin:
        admin.execute("CREATE DATABASE rechecks TEMPLATE template0 LOCALE 'C.UTF-8'")
    with (
        psycopg.connect(f"{postgres} dbname=rechecks", autocommit=True) as oracle,
        proxy.connect() as db,
    ):
        oracle.execute(f"CREATE TABLE d ({COLUMNS}, v text)")
        db.execute(f"CREATE TABLE d ({COLUMNS}, {vectors}) WITH (enable_match = 'body')")
        for connection in oracle, db:
            connection.cursor().executemany(
                "INSERT INTO d (id, name, n, m, body, v) VALUES (%s, %s, %s, %s, %s, %s)",
                [(*row, f"[{row[0]},0]") for row in ROWS],
            )
            connection.execute("CREATE TABLE grants (id int PRIMARY KEY, who text, team int)")
            connection.execute("INSERT INTO grants VALUES (1,'ann',1), (2,'ann',3), (3,'bob',4)")
        db.execute("CREATE INDEX ON d USING hnsw (v vector_l2_ops)")
        yield oracle
        db.execute("DROP TABLE d, grants")


def answer(connection, sql, arguments=None):
    """The keys, or the SQLSTATE."""
    try:
        with connection.transaction(force_rollback=True):
            return sorted(row[0] for row in connection.execute(sql, arguments))
    except psycopg.Error as error:
        return error.sqlstate


@pytest.mark.parametrize("condition", WITHOUT_COMPANION + WITH_COMPANION)
def test_every_statement_takes_the_rows_that_postgresql_does(db, oracle, condition):
    expected = answer(oracle, FORMS[0].format(condition))
    assert 0 < len(expected) < len(ROWS)
    assert isinstance(expected, list)
    for form in FORMS:
        assert answer(db, form.format(condition)) == expected, form


def test_plain_json_needs_no_companion(milvus_uri, oracle, tmp_path):
    with start_proxy(milvus_uri, companion_programs=tmp_path) as bare, bare.connect() as db:
        for condition, form in itertools.product(WITHOUT_COMPANION, [FORMS[2], FORMS[-1]]):
            expected = answer(oracle, FORMS[0].format(condition))
            assert answer(db, form.format(condition)) == expected, condition
        for condition in "name ~ 'c'", "(m->>'a')::int > 2":
            with refused("0A000", "install"):
                db.execute(FORMS[2].format(condition))


def json_predicates():
    quoted = [f"'{each}'" for each in JSON]
    texts = [f"'{each.strip(chr(34))}'" for each in JSON]
    for value, sign in itertools.product(quoted, ["=", "@>"]):
        yield f"m->'a' {sign} {value}"
        yield f"""m @> '{{"a": {value[1:-1]}}}'""" if sign == "@>" else f"m->'a'->0 = {value}"
    for value, sign in itertools.product(texts, ["=", "<", "LIKE"]):
        yield f"m->>'a' {sign} {value}"
    for path, test in itertools.product(
        ["m", "m->'a'", "m #> '{a,x}'", "m->-1"],
        ["? 'a'", "? 'x'", "?| '{x,n}'", "?& '{x,y}'", "?& '{}'", "IS NULL", """@> '"a"'"""],
    ):
        yield f"{path} {test}"
    for key, arrow, kind in itertools.product(["a", "year"], ["->", "->>"], ["numeric", "float8"]):
        for test in ["> 7", "<= 2015", "IN (2015, 7)", "IS NULL"]:
            yield f"(m{arrow}'{key}')::{kind} {test}"
    yield from ["(m->>'a')::int > 2", "(m->>'a')::bool", "m->>'a' IS NULL", "m->>'a' LIKE '_%9%'"]


def compare_json(db, oracle, predicates):
    chance = random.Random(5)
    for predicate in predicates:
        condition = chance.choice(["{}", "{}", "NOT ({})", "({}) IS NOT TRUE"]).format(predicate)
        sql = FORMS[0].format(condition)
        assert answer(db, sql) == answer(oracle, sql), condition


def test_json_of_every_type_and_spelling(db, oracle):
    compare_json(db, oracle, json_predicates())


@pytest.mark.parametrize(("release", "tests_nulls"), [("v2.5.0", False), ("v2.5.26", True)])
def test_json_on_releases_whose_filters_see_less(milvus_uri, oracle, release, tests_nulls):
    with proxy_on(release, milvus_uri) as (other, relay), other.connect() as db:
        compare_json(db, oracle, list(json_predicates())[::4])
        assert any("] is " in each.expr for each in scans(relay)) == tests_nulls
        relay.clear()
        db.execute(FORMS[2].format("m->>'a' <> 'x'"))
        assert bool(scans(relay)) != tests_nulls


def test_the_row_budget_bounds_the_rows_in_doubt(milvus_uri, oracle):
    with start_proxy(milvus_uri, companion_row_budget=10) as tight, tight.connect() as db:
        for condition in "name ~ 'c'", "(m->>'year')::int > 0":
            assert answer(db, FORMS[2].format(condition)) == "54000"
            narrowed = f"{condition} AND n = 2"
            assert answer(db, FORMS[2].format(narrowed)) == answer(
                oracle, FORMS[0].format(narrowed)
            )


def test_a_bad_parameter_fails_though_no_row_is_in_doubt(db, oracle):
    assert answer(db, FORMS[2].format("n = 0.5 AND n + 2 = %s"), ["1.0"]) == "22P02"


@pytest.mark.parametrize("form", [FORMS[0], FORMS[-1]])
def test_a_scan_s_subquery_fails_only_if_a_row_needs_it(relayed, relay, oracle, form):
    many = "n = (SELECT team FROM grants)"
    assert answer(relayed, form.format(f"id = 99 AND {many}")) == []
    assert answer(relayed, form.format(f"id = 1 AND {many}")) == "21000"
    relay.clear()
    assert answer(relayed, form.format("id = (SELECT max(team) FROM grants)")) == [4]
    assert all(template_values(each) for each in scans(relay))


def test_a_search_for_null_is_filtered_too(db, oracle):
    sql = "SELECT id FROM d WHERE n % 5 = 4 ORDER BY v <-> (SELECT v FROM d WHERE false) LIMIT 99"
    assert answer(db, sql) == answer(oracle, "SELECT id FROM d WHERE n = 4")


@pytest.mark.parametrize("form", FORMS)
def test_a_cast_fails_where_postgresqls_does(db, oracle, form):
    assert answer(db, form.format("(m->>'a')::int > 99 AND id < 2")) == "22P02"


@pytest.mark.parametrize("form", FORMS)
def test_text_match_goes_with_any_condition(db, oracle, form):
    for shape in "{} OR name ~ 'é'", "NOT ({} AND length(name) = 4)", "{} OR m->>'a' = '7'":
        expected = answer(oracle, FORMS[0].format(shape.format("body LIKE '%blue'")))
        assert answer(db, form.format(shape.format("text_match(body, 'blue')"))) == expected


@pytest.mark.parametrize("form", FORMS)
def test_parameters(db, oracle, form):
    condition = "name ~* %(start)s AND n + %(more)s > 2 OR m->'a' = %(value)s"
    arguments = {"start": "^C", "more": "1", "value": "[]"}
    expected = answer(oracle, FORMS[0].format(condition), arguments)
    assert answer(db, form.format(condition), arguments) == expected


def test_a_condition_sees_temporary_tables_views_and_with_queries(db, oracle):
    expected = answer(oracle, "SELECT id FROM d WHERE n = 4")
    search = f"SELECT id FROM d WHERE EXISTS (SELECT FROM {{}} x WHERE x.team = n) {HYBRID}"
    bobs = "SELECT team FROM grants WHERE who = 'bob'"
    db.execute(f"CREATE TEMP TABLE mine AS {bobs}")
    db.execute("CREATE VIEW texts AS SELECT id, n, body FROM d")
    db.execute(f"CREATE VIEW bobs AS {bobs}")
    db.execute(f"CREATE VIEW found AS {search.format('bobs')}")
    try:
        assert answer(db, search.format("mine")) == expected
        mixed = "SELECT id FROM texts WHERE n % 9 = 4 AND (text_match(body, 'w') OR id % 2 = 0)"
        assert answer(db, mixed) == expected
        assert answer(db, "SELECT id FROM found") == expected
        chained = f"WITH a AS ({bobs}), b AS (TABLE a), hits AS ({search.format('b')}) TABLE hits"
        assert answer(db, chained) == expected
        with db.transaction(), db.cursor("paged") as cursor:
            assert sorted(key for (key,) in cursor.execute(search.format("mine"))) == expected
    finally:
        db.execute("DROP VIEW found, bobs, texts")


def test_a_transaction_has_its_own_rows_rechecked(db, oracle):
    with db.transaction(force_rollback=True):
        db.execute("""UPDATE d SET m = '{"a": 19.90}' WHERE id IN (1, 2)""")
        assert answer(db, "DELETE FROM d WHERE m->>'a' = '19.90' RETURNING id") == [0, 1, 2, 5]
        nearest = f"SELECT id FROM d WHERE m->>'a' = '19.90' ORDER BY {NEAR} LIMIT 2"
        assert answer(db, nearest) == [0, 1]


def test_a_branch_is_rechecked_in_its_own_zone(db, oracle):
    hour = "extract(hour FROM to_timestamp(id * 3600)) = 9 AND id < 24"
    branches = f"{NEAR} LIMIT 9, {NEAR} LIMIT 9 WITH (timezone = 'Asia/Tokyo')"
    db.execute("SET TimeZone = 'UTC'")
    assert answer(db, f"SELECT id FROM d WHERE {hour} ORDER BY HYBRID ({branches}) {FUSED}") == [
        0,
        9,
    ]


@pytest.fixture
def relayed(relayed_proxy, relay, oracle):
    with relayed_proxy.connect() as db:
        relay.clear()
        yield db


def scans(relay):
    return [each for each in relay.sent("Query") if each.collection_name == "d"]


def test_rows_are_filtered_before_they_are_ranked_in_one_call(relayed, relay):
    branches = f"{NEAR} LIMIT 2, {NEAR} LIMIT 2"
    sql = f"SELECT id FROM d WHERE n = 0 AND id % 2 = 1 ORDER BY HYBRID ({branches}) {FUSED}"
    assert answer(relayed, sql) == [5, 15]
    [search] = relay.sent("HybridSearch")
    assert [5, 15, 25] in template_values(search.requests[0]).values()
    assert set(scans(relay)[0].output_fields) <= {"id", "n"}


@pytest.mark.parametrize(
    "condition",
    [
        "m->>'a' = 'x'",
        """m @> '{"a": {"x": "y"}}'""",
        """m->'a' @> '["x"]'""",
        "m #>> '{a,x}' = 'y'",
        "name = left('cafes', 4)",
        "n IN (SELECT team FROM grants)",
        "n BETWEEN length('a') AND length('abc')",
        "NOT n = (SELECT min(team) FROM grants)",
    ],
)
def test_what_milvus_decides_reads_no_row_first(relayed, relay, oracle, condition):
    expected = answer(oracle, FORMS[0].format(condition))
    assert answer(relayed, f"SELECT id FROM d WHERE {condition} {HYBRID}") == expected
    assert not scans(relay)


@pytest.mark.parametrize("condition", ["name !~ 'new'", "name NOT LIKE 'ne_'"])
@pytest.mark.parametrize(
    "change",
    [
        "UPDATE d SET name = 'new' WHERE id = 4",
        "INSERT INTO d (id, name, body, v) VALUES (77, 'new', 'w', '[0,0]')",
    ],
)
def test_a_row_that_changes_after_the_recheck_is_judged_again(
    relayed, relay, db, condition, change
):
    sql = f"SELECT id FROM d WHERE {condition} {HYBRID}"
    relay.delay("HybridSearch", 0.3)
    try:
        with ThreadPoolExecutor(1) as pool:
            found = pool.submit(answer, relayed, sql)
            assert relay.held.wait(30)
            db.execute(change)
            assert found.result() == answer(db, sql)
    finally:
        relay.clear()
        db.execute("UPDATE d SET name = 'abc' WHERE id = 4; DELETE FROM d WHERE id = 77")


def test_a_volatile_function_is_called_for_each_row(db, oracle):
    found = answer(db, f"SELECT id FROM d WHERE n < floor(random() * 2) * 9 {HYBRID}")
    assert 0 < len(found) < len(ROWS)


def test_explain_shows_what_is_rechecked(db, oracle):
    sql = f"SELECT id FROM d WHERE n = 1 AND name ~ 'c' {HYBRID}"
    plan = "\n".join(line for (line,) in db.execute(f"EXPLAIN {sql}"))
    assert "Recheck: n = 1 AND name ~ 'c'" in plan
    assert "Rows in Doubt: n == {v0}" in plan
    analyzed = "\n".join(line for (line,) in db.execute(f"EXPLAIN ANALYZE {sql}"))
    assert "Rows Rechecked: 6" in analyzed


def test_a_distance_bound_in_hybrid_is_refused(db, oracle):
    with refused("0A000", "radius"):
        db.execute(f"SELECT id FROM d WHERE name ~ 'c' OR {NEAR} < 3 {HYBRID}")
