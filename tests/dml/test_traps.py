"""Each way in which Milvus would lose or bend a write, made right or refused."""

import pytest
from pymilvus import DataType

from tests.support.engine import embedded_only
from tests.support.outcomes import rows
from tests.support.proxy import refused


@pytest.fixture
def make(sdk, name):
    """A collection as the SDK makes it: `id`, `v`, and the fields that are given."""

    def create(auto_id=False, dynamic=False, null_vectors=False, **fields):
        schema = sdk.create_schema(auto_id=auto_id, enable_dynamic_field=dynamic)
        schema.add_field("id", DataType.INT64, is_primary=True)
        schema.add_field("v", DataType.FLOAT_VECTOR, dim=2, nullable=null_vectors)
        indexes = sdk.prepare_index_params()
        indexes.add_index("v", "FLAT", metric_type="L2")
        for field, (kind, options) in fields.items():
            schema.add_field(field, kind, **options)
        sdk.create_collection(name, schema=schema, index_params=indexes)
        return name

    return create


def test_partitions_keep_their_rows(db, sdk, t):
    def contents():
        parts = ("_default", "a", "b")
        return [rows(db, f"SELECT id, n FROM {t} PARTITION {each}") for each in parts]

    for key, partition in enumerate("ab", 1):
        sdk.create_partition(t, partition)
        db.execute(f"INSERT INTO {t} PARTITION {partition} (id, n, v) VALUES ({key}, 0, '[1,1]')")
    sdk.flush(t)
    with refused("23505"):
        db.execute(f"INSERT INTO {t} PARTITION b (id, v) VALUES (1, '[1,1]')")
    db.execute(f"UPDATE {t} SET n = 1")
    db.execute(f"INSERT INTO {t} (id, v) VALUES (1, '[1,1]') ON CONFLICT (id) DO UPDATE SET n = 2")
    assert contents() == [[], [(1, 2)], [(2, 1)]]
    assert db.execute(f"DELETE FROM {t} PARTITION b WHERE n > 0").rowcount == 1
    db.execute(f"INSERT INTO {t} (id, n, v) VALUES (2, 3, '[1,1]')")
    assert contents() == [[(2, 3)], [(1, 2)], []]
    with db.transaction():
        db.execute(f"DELETE FROM {t} WHERE id = 1")
        db.execute(f"INSERT INTO {t} PARTITION b (id, n, v) VALUES (1, 4, '[1,1]')")
        db.execute(f"UPDATE {t} SET n = n + 1")
        assert contents() == [[(2, 4)], [], [(1, 5)]]
    db.execute(f"UPDATE {t} SET id = 9 WHERE id = 1")
    assert contents() == [[(2, 4)], [], [(9, 5)]]


def test_a_partition_key_may_change(db, sdk, make):
    t = make(tenant=(DataType.INT64, {"is_partition_key": True}))
    db.execute(f"INSERT INTO {t} VALUES (1, '[1,1]', 1)")
    sdk.flush(t)
    db.execute(f"UPDATE {t} SET tenant = 2")
    for _ in "fresh", "flushed":
        assert rows(db, f"SELECT id, tenant FROM {t} WHERE tenant > 0") == [(1, 2)]
        assert rows(db, f"SELECT tenant FROM {t} ORDER BY v <-> '[1,1]' LIMIT 5") == [(2,)]
        sdk.flush(t)


def test_dynamic_keys_are_set_kept_and_removed(either_proxy, sdk, make):
    t = make(dynamic=True)
    with either_proxy.connect() as db:
        db.execute(
            f"INSERT INTO {t} (id, v, a, b, c) VALUES (1, '[1,1]', 1.5, 'x'::text, '[true]')"
        )
        assert rows(db, f"UPDATE {t} SET a = NULL, d = b RETURNING a, d") == [(None, "x")]
        with refused("22023", "named like a column"):
            db.execute(f"""UPDATE {t} SET "$meta" = '{{"id": 2}}'""")
    (row,) = sdk.get(t, [1], consistency_level="Strong")
    assert dict(row) == {"id": 1, "v": [1, 1], "b": "x", "c": [True], "d": "x"}


@embedded_only
def test_auto_id_on_the_engine_never_meets_the_keys_that_it_makes(db, sdk, make):
    t = make(auto_id=True)
    sdk.insert(t, [{"v": [0, 1]}])
    [(key,)] = rows(db, f"INSERT INTO {t} (v) VALUES ('[1,1]') RETURNING id")
    sdk.insert(t, [{"v": [0, 1]}] * 5)
    db.execute(f"UPDATE {t} SET v = '[2,2]' WHERE id = {key}")
    assert rows(db, f"SELECT id FROM {t} WHERE id < 1e15::bigint") == [(key,)]
    assert rows(db, f"SELECT count(*) FROM {t}") == [(7,)]
    with refused("428C9"):
        db.execute(f"INSERT INTO {t} VALUES (8, '[1,1]')")


def test_auto_id_on_a_server_is_left_to_it(relayed_proxy, relay, make):
    t = make(auto_id=True)
    with relayed_proxy.connect() as db:
        db.execute(f"INSERT INTO {t} (v) VALUES ('[1,1]'), ('[2,2]')")
        assert [each.field_name for each in relay.sent("Insert")[-1].fields_data] == ["v"]
        with refused("0A000", "new keys"):
            db.execute(f"UPDATE {t} SET v = '[3,3]'")
        with refused("0A000", "bigserial"):
            db.execute(f"INSERT INTO {t} (v) VALUES ('[1,1]') RETURNING id")
        assert db.execute(f"DELETE FROM {t}").rowcount == 2


def test_null_never_becomes_the_default(db, make):
    t = make(n=(DataType.INT32, {"nullable": True, "default_value": 5}))
    with refused("0A000", "default instead"):
        db.execute(f"INSERT INTO {t} VALUES (1, '[1,1]', NULL)")
    db.execute(f"INSERT INTO {t} VALUES (1, '[1,1]')")
    assert rows(db, f"SELECT n FROM {t}") == [(5,)]


@embedded_only
def test_null_never_becomes_a_vector_of_zeros(db, sdk, make):
    t = make(null_vectors=True)
    db.execute(f"INSERT INTO {t} VALUES (1, NULL), (2, '[0,0]')")
    assert rows(db, f"SELECT id, v FROM {t}") == [(1, None), (2, "[0,0]")]
    assert rows(db, f"SELECT id FROM {t} WHERE v IS NULL") == [(1,)]
    nearest = f"SELECT id, v <-> '[0,0]' AS d FROM {t} ORDER BY d LIMIT 5"
    assert db.execute(nearest).fetchall() == [(2, 0)]
    db.execute(f"UPDATE {t} SET v = '[1,2]'")
    assert rows(db, f"SELECT v FROM {t}") == [("[1,2]",)] * 2


@pytest.mark.parametrize(
    ("column", "value", "sqlstate"),
    [
        ("v", "'[1]'), (3, '[1,2,3]'), (4, '[1,2]'", "22000"),
        ("v", "'[NaN,1]'", "22000"),
        ("v", "'[1e39,1]'", "22003"),
        ("v, tiny", "'[1,1]', 300", "22003"),
        ("v, f", "'[1,1]', 'NaN'", "0A000"),
        ("v, s", "'[1,1]', 'ééé'", "22001"),
        ("v, ns", "'[1,1]', '{1,NULL}'", "0A000"),
        ("v, ns", "'[1,1]', '{1,2,3}'", "54000"),
        ("v, j", "'[1,1]', to_jsonb(repeat('x', 70000))", "54000"),
    ],
)
def test_values_that_a_server_would_refuse_never_leave(
    relayed_proxy, relay, make, column, value, sqlstate
):
    optional = {"nullable": True}
    t = make(
        tiny=(DataType.INT8, optional),
        f=(DataType.FLOAT, optional),
        j=(DataType.JSON, optional),
        s=(DataType.VARCHAR, {"max_length": 4, **optional}),
        ns=(DataType.ARRAY, {"element_type": DataType.INT64, "max_capacity": 2, **optional}),
    )
    relay.clear()
    with relayed_proxy.connect() as db, refused(sqlstate):
        db.execute(f"INSERT INTO {t} (id, {column}) VALUES (2, {value})")
    assert not relay.sent("Insert")


def test_sparse_vectors(db, name):
    db.execute(f"CREATE TABLE {name} (id int PRIMARY KEY, a sparsevec(5), b sparsevec)")
    written = rows(db, f"INSERT INTO {name} VALUES (1, '{{2:0.1}}/5', '{{7:0.5}}') RETURNING a, b")
    db.execute(f"UPDATE {name} SET id = 2")
    assert written == rows(db, f"SELECT a, b FROM {name}") == [("{2:0.1}/5", {"7": 0.5})]
    for value, sqlstate in ("{1:1}/6", "22000"), ("{1:-1}/5", "0A000"):
        with refused(sqlstate):
            db.execute(f"UPDATE {name} SET a = %s", [value])


def test_keys_stay_text(either_proxy, name):
    keys = ["a", "b", "a','b", 'a","b', "\\n", "\n", "1"]
    with either_proxy.connect() as db:
        db.execute(f"CREATE TABLE {name} (k text PRIMARY KEY, v vector(2))")
        db.cursor().executemany(f"INSERT INTO {name} VALUES (%s, '[1,1]')", [[k] for k in keys])
        assert db.execute(f"DELETE FROM {name} WHERE k = ANY(%s)", [keys[2:5]]).rowcount == 3
        assert rows(db, f"SELECT k FROM {name}") == [("\n",), ("1",), ("a",), ("b",)]
