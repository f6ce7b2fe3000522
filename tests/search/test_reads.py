"""Nearest neighbours, scans, counts, and the forms that values and names take."""

import numpy as np
import pytest
from pymilvus import DataType

from tests.support.papers import QUERY, ROWS, SECOND_QUERY
from tests.support.proxy import refused

pytestmark = pytest.mark.usefixtures("papers")


def cosine_distance(row):
    return 1 - np.dot(row["dense"], QUERY) / np.linalg.norm(row["dense"]) / np.linalg.norm(QUERY)


def euclidean(row):
    return np.linalg.norm(np.subtract(row["shape"], SECOND_QUERY))


def negated_product(row):
    return -0.5 * row["terms"].get(1, 0) - row["terms"].get(3, 0)


def nearest(measure, count=5):
    best = sorted(ROWS, key=measure)[:count]
    return [(row["id"], pytest.approx(measure(row), abs=1e-5)) for row in best]


@pytest.mark.parametrize(
    "query",
    [
        "[0.5, 2.5e-1, -.125, 1]",
        "'[0.5,0.25,-0.125,1]'",
        "'[0.5,0.25,-0.125,1]'::vector(4)",
        "ARRAY[0.5, 0.25, -0.125, 1]",
        "'{0.5,0.25,-0.125,1}'",
        "'{0.5,0.25,-0.125,1}'::real[]",
        "'[0.5,0.25,-0.125,1]'::varchar",
    ],
)
def test_forms_of_a_dense_query(db, query):
    rows = db.execute(f"SELECT id, dense <=> {query} AS d FROM papers ORDER BY d LIMIT 5")
    assert rows.fetchall() == nearest(cosine_distance)


@pytest.mark.parametrize(
    "query", ["{1: 0.5, 3: 1}", "'{1:0.5,3:1}'", """'{"1":0.5,"3":1}'::jsonb""", "'{2:0.5,4:1}/9'"]
)
def test_forms_of_a_sparse_query(db, query):
    rows = db.execute(f"SELECT id, terms <#> {query} FROM papers ORDER BY 2 LIMIT 5")
    assert rows.fetchall() == nearest(negated_product)


def test_score_has_milvus_meaning_and_a_distance_pgvectors(db):
    sql = "SELECT id, shape <-> %s, score FROM papers ORDER BY shape <-> %s LIMIT 3 OFFSET 2"
    rows = db.execute(sql, [SECOND_QUERY, SECOND_QUERY]).fetchall()
    assert [row[:2] for row in rows] == nearest(euclidean)[2:]
    assert [score for _, _, score in rows] == pytest.approx([d * d for _, d, _ in rows], rel=1e-5)


def test_a_distance_that_is_not_the_sort_key_is_measured(db):
    sql = f"""SELECT shape <-> {SECOND_QUERY}, dense <=> {QUERY}, terms <#> '{{1:0.5,3:1}}'
              FROM papers WHERE id = 7"""
    expected = [measure(ROWS[6]) for measure in (euclidean, cosine_distance, negated_product)]
    assert db.execute(sql).fetchone() == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(
    ("sql", "rows"),
    [
        ("SELECT count(*) FROM papers", [(120,)]),
        ("SELECT COUNT(*) AS n, 'x' FROM papers PARTITION recent", [(30, "x")]),
        ("SELECT count(*) FROM papers WHERE year NOT IN (2001)", [(103,)]),
        ("SELECT count(*) FROM papers LIMIT 0", []),
        ("SELECT 1 FROM papers WHERE id IN (1, 2, 2, 3) LIMIT 2", [(1,), (1,)]),
        ('SELECT P.ID FROM "default".public.PAPERS p WHERE p."id" = 3', [(3,)]),
        ("SELECT meta, year FROM papers WHERE id = 30", [({"lang": "de"}, None)]),
    ],
)
def test_scans_and_counts(either_proxy, sql, rows):
    with either_proxy.connect() as db:
        assert db.execute(sql).fetchall() == rows


def test_star_is_the_readable_columns_and_in_hybrid_the_score(db):
    def columns(tail):
        described = db.execute(f"SELECT * FROM papers {tail}").description
        return [f"{each.name} {each.type_display}" for each in described]

    table = columns("LIMIT 1")
    assert table[:7] == [
        *("id int8", "title varchar(100)", "body varchar(1000)", "kind varchar(20)"),
        *("year int4", "seen timestamptz", "meta jsonb"),
    ]
    assert table[9:] == ["terms jsonb"]
    search = "ORDER BY HYBRID (sparse @@ 'a' LIMIT 1, sparse @@ 'b' LIMIT 1) LIMIT 1"
    assert columns(f"{search} WITH (reranker = 'rrf')") == [*table, "score float4"]


def make(sdk, name, dimension=2, metric="L2", **values):
    schema = sdk.create_schema()
    schema.add_field("id", DataType.INT64, is_primary=True)
    schema.add_field("v", DataType.FLOAT_VECTOR, dim=dimension)
    for field in values:
        schema.add_field(field, DataType.INT32)
    indexes = sdk.prepare_index_params()
    indexes.add_index("v", index_type="FLAT", metric_type=metric)
    sdk.drop_collection(name)
    sdk.create_collection(name, schema=schema, index_params=indexes)
    sdk.insert(name, [{"id": 1, "v": [2.0] * dimension, **values}])


def test_names_keep_their_case_and_a_tables_score_wins(db, sdk):
    make(sdk, "MixedCase", Score=7)
    cursor = db.execute("SELECT score, _score FROM mixedcase ORDER BY v <-> [0, 2] LIMIT 1")
    assert [each.name for each in cursor.description] == ["Score", "_score"]
    assert cursor.fetchall() == [(7, 4.0)]
    with refused("42P01"):
        db.execute('SELECT id FROM "mixedcase"')


@pytest.mark.parametrize("prepare", [False, True])
def test_a_table_made_anew_is_picked_up(db, sdk, prepare):
    def run(sql, *values):
        return db.execute(sql, values, prepare=prepare).fetchall()

    search = "SELECT * FROM reborn ORDER BY v <-> %s LIMIT 1"
    make(sdk, "reborn", a=5)
    assert run(search, [0, 0]) == [(1, "[2,2]", 5)]
    make(sdk, "reborn", a=6, b=7)
    assert run("SELECT b FROM reborn") == [(7,)]
    make(sdk, "reborn", dimension=3)
    assert run(search, [0, 0, 0]) == [(1, "[2,2,2]")]
    sdk.drop_collection("reborn")
    with refused("42P01"):
        run(search, [0, 0, 0])


def test_an_alias_swap_is_picked_up(db, sdk):
    make(sdk, "blue", old=1)
    make(sdk, "green", new=2, newer=3)
    sdk.create_alias("blue", "live")
    assert db.execute("SELECT * FROM live").fetchall() == [(1, "[2,2]", 1)]
    sdk.alter_alias("green", "live")
    assert db.execute("SELECT * FROM live").fetchall() == [(1, "[2,2]", 2, 3)]
    sdk.drop_alias("live")
