"""A search, an exact scan and the companion's own SQL rank as pgvector does."""

import math
import random

import pytest

from tests.support.proxy import refused

STORED = {
    "vector": (
        "[0,0] [1,1] [2,-1] [-1,-3] [1e-30,0] [-1e-30,0] [1e30,0] [3e38,3e38] NULL [0,0] [3,1]"
    ),
    "halfvec": "[0,0] [0.1,0.2] [65504,0] [6e-8,0] NULL [-1,-1]",
    "sparsevec": "{}/5 {1:1}/5 {2:3}/5 NULL {1:2,2:1}/5 {5:1}/5",
    "bit(8)": "00000000 11000000 01100000 NULL 00000011",
}
# The distance of each stored value from a query, as pgvector 0.8.0 gave it.
PGVECTOR = {
    ("vector", "<=>", "[1,2]"): ("NaN 0.0513167 1 1.989949 0 2 1 NaN NULL NaN 0.2928932"),
    ("vector", "<=>", "[0,0]"): ("NaN NaN NaN NaN NaN NaN NaN NaN NULL NaN NaN"),
    ("vector", "<=>", "[1e-30,0]"): ("NaN 0 0 2 NaN NaN NaN NaN NULL NaN 0"),
    ("vector", "<=>", "[1e30,0]"): ("NaN 1 1 1 NaN NaN NaN NaN NULL NaN 1"),
    ("vector", "<->", "[1,2]"): (
        "2.236068 1 3.162278 5.385165 2.236068 2.236068 inf inf NULL 2.236068 2.236068"
    ),
    ("vector", "<->", "[0,0]"): ("0 1.414214 2.236068 3.162278 0 0 inf inf NULL 0 3.162278"),
    ("vector", "<->", "[1e-30,0]"): ("0 1.414214 2.236068 3.162278 0 0 inf inf NULL 0 3.162278"),
    ("vector", "<->", "[1e30,0]"): ("inf inf inf inf inf inf 0 inf NULL inf inf"),
    ("vector", "<#>", "[1,2]"): ("-0 -3 -0 7 -1e-30 1e-30 -1e+30 -inf NULL -0 -5"),
    ("vector", "<#>", "[0,0]"): ("-0 -0 -0 -0 -0 -0 -0 -0 NULL -0 -0"),
    ("vector", "<#>", "[1e-30,0]"): ("-0 -1e-30 -2e-30 1e-30 -0 -0 -1 -3e+08 NULL -0 -3e-30"),
    ("vector", "<#>", "[1e30,0]"): ("-0 -1e+30 -2e+30 1e+30 -1 1 -inf -inf NULL -0 -3e+30"),
    ("halfvec", "<=>", "[0.1,0.2]"): ("NaN 0 0.5527864 0.5527864 NULL 1.948683"),
    ("halfvec", "<->", "[0.1,0.2]"): ("0.2235522 0 65503.9 0.2235522 NULL 1.62783"),
    ("sparsevec", "<#>", "{1:1}/5"): ("-0 -1 -0 NULL -2 -0"),
    ("sparsevec", "<#>", "{1:1,2:-1}/5"): ("-0 -1 3 NULL -1 -0"),
    ("sparsevec", "<#>", "{}/5"): ("-0 -0 -0 NULL -0 -0"),
    ("bit(8)", "<%>", "00000000"): ("1 1 1 NULL 1"),
    ("bit(8)", "<%>", "11000000"): ("1 0 0.6666667 NULL 1"),
    ("bit(8)", "<~>", "00000000"): ("0 2 2 NULL 2"),
    ("bit(8)", "<~>", "11000000"): ("2 0 2 NULL 4"),
}
METRICS = {"<=>": "COSINE", "<->": "L2", "<#>": "IP", "<%>": "JACCARD", "<~>": "HAMMING"}
SIZES = {"vector": "(2)", "halfvec": "(2)", "sparsevec": "(5)", "bit(8)": ""}


@pytest.fixture(scope="module")
def table(proxy):
    """Gives the name of a table of the odd values of a type, indexed for an operator."""
    made = set()
    with proxy.connect() as db:

        def make(kind, operator):
            name = f"odd_{kind[:3]}_{METRICS[operator].lower()}"
            if name not in made:
                values = [v if v == "NULL" else f"'{v}'" for v in STORED[kind].split()]
                rows = ", ".join(f"({key}, {value})" for key, value in enumerate(values))
                db.execute(f"CREATE TABLE {name} (id int PRIMARY KEY, v {kind}{SIZES[kind]})")
                metric = f"metric_type = '{METRICS[operator]}'"
                db.execute(f"CREATE INDEX ON {name} USING autoindex (v) WITH ({metric})")
                db.execute(f"INSERT INTO {name} VALUES {rows}")
                made.add(name)
            return name

        yield make
        for name in made:
            db.execute(f"DROP TABLE {name}")


def as_postgres_sorts(distance):
    return (2, 0) if distance is None else (1, 0) if math.isnan(distance) else (0, distance)


def close(distance):
    if distance is None:
        return None
    slack = 1e-7 if abs(distance) > 1e-20 else 0  # a cosine near 1 leaves few digits
    return pytest.approx(distance, rel=1e-6, abs=slack, nan_ok=True)


@pytest.mark.parametrize(("kind", "operator", "query"), PGVECTOR)
def test_every_route_ranks_as_pgvector(db, table, kind, operator, query):
    words = PGVECTOR[kind, operator, query].split()
    expected = [None if each == "NULL" else float(each) for each in words]
    ranked, name = sorted(expected, key=as_postgres_sorts), table(kind, operator)
    distance = f"v {operator} '{query}'"

    def check(sql, wanted):
        keys, distances = zip(*db.execute(sql).fetchall(), strict=True)
        assert list(distances) == list(map(close, wanted)) == [expected[key] for key in keys], sql
        assert len(set(keys)) == len(keys)

    search = f"SELECT id, {distance} AS d FROM {name} ORDER BY d"
    assert db.execute(f"EXPLAIN {search}").fetchone()[0].startswith("Search")
    indexed = [each for each in ranked if each is not None]  # as pgvector's indexes skip NULL
    check(search, indexed)
    for limit in range(1, len(ranked) + 2):
        check(f"{search} LIMIT {limit}", indexed[:limit])
    for offset in range(len(indexed)):
        check(f"{search} LIMIT 2 OFFSET {offset}", indexed[offset : offset + 2])
    check(f"{search}, id", ranked)
    check(f"{search}, id LIMIT {len(ranked) - 1}", ranked[:-1])
    in_sql = f"SELECT id, v {operator} q FROM {name}, CAST('{query}' AS {kind}) q ORDER BY 2"
    check(in_sql, ranked)


@pytest.mark.parametrize(
    "sql",
    [
        "SELECT id FROM {0} ORDER BY v <-> '[1,2]' LIMIT 20",
        "SELECT id FROM {0} ORDER BY v <=> '[1,2]' LIMIT 20",  # not the index's metric
        "SELECT id + 0 FROM {0} t ORDER BY '[1,2]' <-> t.v",
        "SELECT id, rank() OVER (ORDER BY v <-> '[1,2]') FROM {0} ORDER BY v <-> '[1,2]' LIMIT 20",
        "SELECT id FROM {0} ORDER BY v <-> (SELECT v FROM {0} WHERE id = 1) LIMIT 20",
        "SELECT b.id FROM {0} a, LATERAL (SELECT id FROM {0} ORDER BY v <-> a.v LIMIT 20) b"
        " WHERE a.id = 1",
    ],
)
def test_a_search_skips_null_vectors_whoever_ranks(db, table, sql):
    name = table("vector", "<->")

    def found():
        return sorted(row[0] for row in db.execute(sql.format(name)))

    assert found() == [0, 1, 2, 3, 4, 5, 6, 7, 9, 10]
    with db.transaction(force_rollback=True):
        db.execute(f"INSERT INTO {name} VALUES (11, NULL), (12, '[5,5]')")
        assert found() == [0, 1, 2, 3, 4, 5, 6, 7, 9, 10, 12]


def test_a_null_query_is_at_no_distance(db, table):
    name = table("vector", "<=>")
    for form in ("v <=> %s", "1 - (v <=> %s)"):
        sql = f"SELECT {form} FROM {name} ORDER BY v <=> %s LIMIT 3"
        assert db.execute(sql, [None, None]).fetchall() == [(None,)] * 3
    with refused("22004"):
        db.execute(f"SELECT score FROM {name} ORDER BY v <=> NULL LIMIT 3")


def test_a_query_is_rounded_to_a_halfvec_column(db, table):
    sql = f"SELECT v <-> '[0.1,0.2]'::vector FROM {table('halfvec', '<->')} WHERE id = 1"
    assert db.execute(sql).fetchall() == [(0,)]


def test_a_radius_keeps_only_rows_with_a_score(db, table):
    dense = f"SELECT id FROM {table('vector', '<=>')} WHERE id < 4 ORDER BY v <=> '[1,2]'"
    assert db.execute(f"{dense} LIMIT 9 WITH (radius = -0.5)").fetchall() == [(1,), (2,)]
    sparse = f"SELECT id FROM {table('sparsevec', '<#>')} ORDER BY v <#> '{{1:1}}/5'"
    assert db.execute(f"{sparse} LIMIT 9 WITH (radius = 0)").fetchall() == [(4,), (1,)]


@pytest.mark.parametrize(
    ("key", "verdict"), [(8, "has no vector"), (0, "beyond LIMIT 2: it would be rank 8")]
)
def test_explain_knows_where_odd_rows_stand(db, table, key, verdict):
    search = f"SELECT id FROM {table('vector', '<=>')} ORDER BY v <=> '[1,2]' LIMIT 2"
    assert verdict in str(db.execute(f"EXPLAIN (ANALYZE, KEY {key}) {search}").fetchall())


@pytest.mark.parametrize(
    ("kind", "operator", "clauses"),
    [
        ("vector", "<=>", "ORDER BY v <=> '[1,2]' LIMIT 3"),
        ("vector", "<=>", "WHERE id IN (1, 3) ORDER BY v <=> '[1,2]' LIMIT 2"),
        ("sparsevec", "<#>", "ORDER BY v <#> '{1:1}/5' LIMIT 2"),
    ],
)
def test_a_search_that_meets_no_odd_row_is_one_call(
    relayed_proxy, relay, table, kind, operator, clauses
):
    name = table(kind, operator)
    with relayed_proxy.connect() as db:
        relay.clear()
        db.execute(f"SELECT id FROM {name} {clauses}")
    assert (len(relay.sent("Search")), relay.sent("Query")) == (1, [])


@pytest.mark.parametrize("kind", ["halfvec", "bfloat16_vector"])
def test_a_search_and_a_scan_round_the_query_alike(db, kind):
    db.execute(f"CREATE TABLE narrow_{kind} (id int PRIMARY KEY, v {kind}(2))")
    db.execute(f"CREATE INDEX ON narrow_{kind} USING autoindex (v) WITH (metric_type = 'L2')")
    db.execute(f"INSERT INTO narrow_{kind} VALUES (1, '[0.1,0.2]'), (2, '[0.3,0.7]')")
    search = f"SELECT id, v <-> '[0.1,0.2]' AS d FROM narrow_{kind} ORDER BY d"
    searched, scanned = (db.execute(each).fetchall() for each in (search, f"{search}, id"))
    db.execute(f"DROP TABLE narrow_{kind}")
    assert searched[0] == (1, 0)
    assert scanned == [(key, close(distance)) for key, distance in searched]


def random_vector(kind, draw):
    if kind == "bit":
        return "".join(draw.choices("01", k=384))
    if kind == "sparsevec":
        places = sorted(draw.sample(range(1, 385), 150))
        return "{" + ",".join(f"{each}:{draw.random()}" for each in places) + "}/384"
    return str([draw.gauss(0, 1) for _ in range(384)])


@pytest.mark.parametrize(
    ("kind", "operator"),
    [
        *((kind, each) for kind in ("vector", "halfvec") for each in ("<=>", "<->", "<#>")),
        *(("sparsevec", "<#>"), ("bit", "<~>"), ("bit", "<%>")),
    ],
)
def test_a_distance_has_one_value_on_every_route(db, kind, operator):
    draw = random.Random(1)
    query, *stored = (random_vector(kind, draw) for _ in range(31))
    db.execute(f"CREATE TABLE measured (id int PRIMARY KEY, v {kind}(384))")
    try:
        metric = f"metric_type = '{METRICS[operator]}'"
        db.execute(f"CREATE INDEX ON measured USING autoindex (v) WITH ({metric})")
        db.execute(f"INSERT INTO measured VALUES {str(list(enumerate(stored)))[1:-1]}")
        db.execute("CREATE TEMP TABLE copied AS TABLE measured")
        distance = f"v {operator} '{query}'"
        exact = db.execute(f"SELECT {distance}, id FROM copied ORDER BY 1, 2").fetchall()
        search = f"SELECT {distance}, id FROM measured ORDER BY 1 LIMIT 30"
        around = f"SELECT {distance} AS d, id + 0 FROM measured ORDER BY 1 LIMIT 30"
        for sql in search, around, search.replace("BY 1", "BY 1, 2"):
            hits = db.execute(sql).fetchall()
            assert sorted(hits) == exact
            assert [each for each, _ in hits] == [each for each, _ in exact]
        last = exact[9][0]
        rest = db.execute(f"SELECT id FROM measured WHERE {distance} > '{last}'").fetchall()
        assert sorted(rest) == sorted((key,) for each, key in exact if each > last)
    finally:
        db.execute("DROP TABLE measured")
