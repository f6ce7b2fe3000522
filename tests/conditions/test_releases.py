"""Conditions that some release of Milvus gets wrong select the rows that PostgreSQL selects."""

import json
import random

import psycopg
import pytest
from pymilvus import DataType

from tests.support.proxy import proxy_on, refused

RELEASES = ["v2.5.0", "v2.5.13", "v2.6.8", "v3.0.0"]
MOMENTS = ["2024-03-10T00:00:00Z", "2024-03-10T05:00:00Z"]
TEXTS = ["café", "cafe", "a%b", "axb", "a_b", "a\\b", "𠀀", "x𠀀y"]
HELD = [
    "x",
    "y",
    "true",
    True,
    False,
    1,
    2.5,
    2**53,
    2**53 + 1,
    None,
    [],
    {},
    [None],
    [1],
    {"0": 1},
]
ARRAY = {"element_type": DataType.FLOAT, "max_capacity": 2}

# name: PostgreSQL's type, Milvus's, its options, the values
COLUMNS = {
    "tenant": ("int8", DataType.INT64, {"is_partition_key": True}, [1, 2, 3]),
    "tiny": ("int2", DataType.INT8, {}, [-1, 1, 2, None]),
    "big": ("int8", DataType.INT64, {}, [-(2**63), 1, None]),
    "price": ("float8", DataType.DOUBLE, {}, [5.0, 10.0, 20.0, None]),
    "flag": ("bool", DataType.BOOL, {}, [True, False, None]),
    "s": ('text COLLATE "C"', DataType.VARCHAR, {"max_length": 16}, [*TEXTS, None]),
    "reals": ("float4[]", DataType.ARRAY, ARRAY, [[], [0.1], [0.5, 0.1], [0.5], None]),
    "threshold": ("int4", DataType.INT32, {}, [1, 2, None]),
    "st_within": ("int4", DataType.INT32, {}, [1, 2, None]),
    "since": ("timestamptz", DataType.TIMESTAMPTZ, {}, [*MOMENTS, None]),
    "until": ("timestamptz", DataType.TIMESTAMPTZ, {}, [*MOMENTS, None]),
    "m": ("jsonb", DataType.JSON, {}, []),
}
ODD_KEYS = ["a][b", 'a"b', "a\tb", "𠀀", ""]
DOCUMENTS = [None, {}, {"k": {"0": 1, "x": None}}, *({"k": each} for each in HELD)]
DOCUMENTS += [{each: "x"} for each in ODD_KEYS]

ONE_CALL = [
    "price > 10",
    "price < 'Infinity' AND tiny <> 1",
    "tiny NOT IN (1, 300) OR tiny > 300",
    "big NOT IN (-9223372036854775808, 2)",
    "flag IS NOT NULL AND s IS NOT NULL AND reals IS NOT NULL",
    "s IN ('café', '𠀀')",
    "s NOT IN ('café', '𠀀')",
    r"s LIKE 'a\%%' OR s LIKE 'a\_b'",
    "s NOT LIKE 'caf%'",
    "s LIKE '%𠀀%'",
    "s NOT LIKE '%b'",
    "reals @> '{0.1}'",
    "NOT reals && '{0.1}'",
    "m->>'k' = 'x'",
    "m->>'k' IN ('x', 'y', 'true')",
    "tenant = 1 OR tiny IN (1, 2)",
    "(tenant IN (1, 2) AND flag) OR reals @> '{0.5}' OR tiny = big",
]
RECHECKED_SOMEWHERE = [
    "tiny IS NULL",
    "(price > 10) IS NOT TRUE",
    "m IS NOT NULL",
    "s LIKE 'caf_'",
    r"s LIKE '%\%%'",
    r"s LIKE '%\_b'",
    r"s NOT LIKE '%\\%'",
    "m->>'k' IS NULL",
    "m->>'k' IS NOT NULL",
    "m->>'k' <> 'x'",
    "m->>'k' NOT IN ('x', 'true', '1')",
    "m->>'k' IN ('1', '2.5')",
    "m->>'k' = '9007199254740993'",
    "m->'k' ? 'x'",
    "m ? 'k'",
    *(f"m->>'{each}' = 'x'" for each in ODD_KEYS),
    "tenant = 1 OR s LIKE 'caf_'",
    "threshold = 1",
    "st_within = 1",
    "since > '2024-03-10 01:00Z'",
    "since < until",
]


@pytest.fixture(scope="module")
def oracle(postgres, sdk):
    chance = random.Random(1)
    rows = [
        {"id": key, "m": DOCUMENTS[key % len(DOCUMENTS)]}
        | {name: chance.choice(column[3]) for name, column in COLUMNS.items() if column[3]}
        for key in range(3 * len(DOCUMENTS))
    ]
    schema = sdk.create_schema()
    schema.add_field("id", DataType.INT64, is_primary=True)
    schema.add_field("v", DataType.FLOAT_VECTOR, dim=2)
    for name, (_, storage, options, _) in COLUMNS.items():
        schema.add_field(name, storage, nullable=name != "tenant", **options)
    indexes = sdk.prepare_index_params()
    indexes.add_index("v", index_type="FLAT", metric_type="L2")
    sdk.create_collection("faulted", schema=schema, index_params=indexes)
    sdk.insert("faulted", [row | {"v": [0.0, 1.0]} for row in rows])
    with psycopg.connect(postgres, autocommit=True) as connection:
        columns = ", ".join(f"{name} {column[0]}" for name, column in COLUMNS.items())
        connection.execute(f"CREATE TEMP TABLE faulted (id int8, {columns})")
        connection.execute(
            "INSERT INTO faulted SELECT * FROM jsonb_populate_recordset(NULL::faulted, %s)",
            [json.dumps(rows)],
        )
        yield connection
    sdk.drop_collection("faulted")


@pytest.fixture(scope="module", params=RELEASES)
def server(request, milvus_uri, oracle):
    with proxy_on(request.param, milvus_uri) as (proxy, relay), proxy.connect() as connection:
        yield connection, relay


def keys(connection, condition, arguments=None):
    rows = connection.execute(f"SELECT id FROM faulted WHERE {condition}", arguments)
    return sorted(key for (key,) in rows)


@pytest.mark.parametrize("condition", ONE_CALL)
def test_an_ordinary_condition_is_one_call(server, oracle, condition):
    db, relay = server
    assert keys(db, condition) == keys(oracle, condition) != []
    before = len(relay.sent("Query"))
    db.execute(f"SELECT count(*) FROM faulted WHERE {condition}")
    assert len(relay.sent("Query")) == before + 1


@pytest.mark.parametrize("condition", RECHECKED_SOMEWHERE)
def test_what_a_release_cannot_decide_is_rechecked(server, oracle, condition):
    assert keys(server[0], condition) == keys(oracle, condition) != []


@pytest.mark.parametrize(
    ("condition", "value"),
    [("(tiny = %s) IS NOT TRUE", 1), ("m->>'k' <> %s", "x"), ("s LIKE %s", r"%\%%")],
)
def test_so_it_is_with_a_parameter_and_under_the_companion(server, oracle, condition, value):
    summed = f"SELECT sum(id) FROM faulted WHERE {condition}"
    assert keys(server[0], condition, [value]) == keys(oracle, condition, [value])
    assert (
        server[0].execute(summed, [value]).fetchone() == oracle.execute(summed, [value]).fetchone()
    )


@pytest.mark.parametrize(
    "condition",
    [r"s LIKE '%\%%'", "m->>'k' IS NULL", "m->>'k' <> 'x'", "threshold = 1", "since < until"],
)
def test_the_embedded_engine_decides_more(db, oracle, condition):
    plan = db.execute(f"EXPLAIN SELECT id FROM faulted WHERE {condition}").fetchall()
    assert "Filter" in str(plan)
    assert "Doubt" not in str(plan)
    assert keys(db, condition) == keys(oracle, condition)


def test_a_delete_takes_the_same_rows(server, oracle):
    db, condition = server[0], "m->>'k' IS NULL OR m->>'k' <> 'x' AND price > 10"
    with db.transaction(force_rollback=True):
        deleted = db.execute(f"DELETE FROM faulted WHERE {condition} RETURNING id").fetchall()
    assert sorted(key for (key,) in deleted) == keys(oracle, condition)


@pytest.mark.parametrize("server", RELEASES[:1], indirect=True)
def test_a_function_that_a_release_lacks_is_refused(server):
    with refused("0A000", "2.5.17"):
        keys(server[0], "phrase_match(s, 'a b')")
