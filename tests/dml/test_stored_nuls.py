"""Rows that the SDK has stored with NUL characters, which SQL reads as U+FFFD."""

import psycopg
import pytest
from pymilvus import DataType

ROW = {
    "k": "a\0b",
    "s": "o\0er",
    "tags": ["x\0", "y"],
    "j": {"k\0": ["\0", "\\u0000", "\\\0"], "kaa": 1},
    "n": 1,
    "v": [0.0, 1.0],
    "note": "\0",
    "d\0": 1,
}
SHOWN = ("a�b", "o�er", ["x�", "y"], {"k�": ["�", "\\u0000", "\\�"], "kaa": 1}, "�")
COLUMNS = "k, s, tags, j, note"
CLEAN = {"s": "clean", "tags": [], "j": {"path": "\\u0000"}, "n": 2, "v": [1.0, 0.0]}
# The first is for Milvus, the others for the companion.
ITS_ROW = ["n = 1", "md5(s) <> md5('clean')", "n IN (SELECT 1)"]


@pytest.fixture
def t(sdk, name):
    schema = sdk.create_schema(enable_dynamic_field=True)
    schema.add_field("k", DataType.VARCHAR, max_length=20, is_primary=True)
    schema.add_field("s", DataType.VARCHAR, max_length=20, nullable=True)
    schema.add_field(
        "tags", DataType.ARRAY, element_type=DataType.VARCHAR, max_length=9, max_capacity=4
    )
    schema.add_field("j", DataType.JSON)
    schema.add_field("n", DataType.INT64)
    schema.add_field("v", DataType.FLOAT_VECTOR, dim=2)
    indexes = sdk.prepare_index_params()
    indexes.add_index("v", index_type="FLAT", metric_type="L2")
    sdk.create_collection(name, schema=schema, index_params=indexes)
    sdk.insert(name, [ROW, CLEAN | {"k": "a"}, CLEAN | {"k": "a\0"}])
    return name


@pytest.fixture
def stored(sdk, t):
    return lambda: {row["k"]: dict(row) for row in sdk.query(t, "n > 0", output_fields=["*"])}


@pytest.fixture
def notices(db):
    heard = []

    def hear(notice):
        # The companion takes a dynamic key out of the whole column.
        heard.append(notice.message_primary.replace('"$meta"', '"note"'))

    db.add_notice_handler(hear)
    yield heard
    db.remove_notice_handler(hear)


def about(table, *columns):
    return [
        f'column "{each}" of table "{table}" has a NUL character, which is read as U+FFFD'
        for each in columns
    ]


@pytest.mark.parametrize("binary", [False, True])
def test_both_routes_show_the_row_with_a_notice_for_each_statement(db, t, notices, binary):
    rests = [*(f"WHERE {each}" for each in ITS_ROW), "ORDER BY v <-> '[0,1]' LIMIT 1"]
    for rest in [*rests, "ORDER BY n, md5(s) LIMIT 1"] * 2:
        notices.clear()
        assert db.execute(f"SELECT {COLUMNS} FROM {t} {rest}", binary=binary).fetchall() == [SHOWN]
        assert sorted(notices) == about(t, "j", "k", "note", "s", "tags")


def test_clean_values_bring_no_notice(db, t, notices):
    assert len(db.execute(f"SELECT s, tags, j FROM {t} WHERE n = 2").fetchall()) == 2
    assert notices == []


def test_json_is_printed_as_postgresql_prints_what_is_shown(db, t):
    query = f'SELECT j, "$meta" FROM {t} WHERE n = 1'
    native, relational = (db.execute(query + rest).pgresult for rest in ("", " ORDER BY md5(s)"))
    for column in 0, 1:
        assert native.get_value(0, column) == relational.get_value(0, column)


def test_many_rows_bring_one_notice(db, sdk, t, notices):
    texts = ["é", ""] * 2100 + ["\0"] + ["x"] * 2100 + ["\0"]
    sdk.insert(t, [CLEAN | {"k": f"m{i:05}", "s": s, "n": 3} for i, s in enumerate(texts)])
    found = db.execute(f"SELECT s FROM {t} WHERE n = 3").fetchall()
    assert found == [(each.replace("\0", "�"),) for each in texts]
    assert notices == about(t, "s")


@pytest.mark.parametrize("form", ["text", "binary"])
def test_copy_to(db, t, notices, form):
    query = f"SELECT {COLUMNS} FROM {t} WHERE n = 1"
    with db.cursor().copy(f"COPY ({query}) TO STDOUT (FORMAT {form})") as copy:
        copy.set_types(["varchar", "varchar", "varchar[]", "jsonb", "jsonb"])
        assert list(copy.rows()) == [SHOWN]
    assert len(notices) == 5


@pytest.mark.parametrize("where", ITS_ROW)
@pytest.mark.parametrize("value", ["7", "length(md5(s)) - 25"])
def test_an_update_leaves_the_other_values_as_stored(db, t, stored, notices, where, value):
    before = stored()
    update = f"UPDATE {t} SET n = {value}, extra = 5 WHERE {where} RETURNING {COLUMNS}"
    assert db.execute(update).fetchall() == [SHOWN]
    assert stored() == before | {"a\0b": ROW | {"n": 7, "extra": 5}}
    assert sorted(notices) == about(t, "j", "k", "note", "s", "tags")


@pytest.mark.parametrize("where", ITS_ROW)
def test_delete(db, t, stored, where):
    deleted = db.execute(f"DELETE FROM {t} WHERE {where} RETURNING k, md5(k) = md5('a�b')")
    assert deleted.fetchall() == [("a�b", True)]
    assert set(stored()) == {"a", "a\0"}


def test_a_transaction_tells_keys_apart_after_their_nul(db, t, stored):
    with db.transaction():
        assert db.execute(f"UPDATE {t} SET n = n + 10 WHERE n = 1").rowcount == 1
        assert db.execute(f"UPDATE {t} SET n = n + length(md5(k))").rowcount == 3
        assert db.execute(f"DELETE FROM {t} WHERE k = 'a'").rowcount == 1
        assert sorted(db.execute(f"SELECT k, n FROM {t}")) == [("a�", 34), ("a�b", 43)]
    assert {key: row["n"] for key, row in stored().items()} == {"a\0": 34, "a\0b": 43}


@pytest.mark.parametrize("value", ["7", "length(md5(t.s)) - 25"])
def test_on_conflict(db, sdk, t, stored, value):
    sdk.insert(t, [ROW | {"k": "c"}])
    found = db.execute(
        f"INSERT INTO {t} AS t (k, tags, j, n, v) VALUES ('c', '{{}}', '{{}}', 1, '[1,1]') "
        f"ON CONFLICT (k) DO UPDATE SET n = {value} RETURNING {COLUMNS}"
    )
    assert found.fetchall() == [("c", *SHOWN[1:])]
    assert stored()["c"] == ROW | {"k": "c", "n": 7}


def test_a_key_as_it_is_shown_conflicts_with_the_stored_one(db, t, stored):
    before = stored()
    insert = f"INSERT INTO {t} (k, tags, j, n, v) VALUES ('a�b', '{{}}', '{{}}', 7, '[1,1]')"
    with pytest.raises(psycopg.errors.UniqueViolation):
        db.execute(insert)
    assert db.execute(f"{insert} ON CONFLICT DO NOTHING").rowcount == 0
    db.execute(f"{insert} ON CONFLICT (k) DO UPDATE SET k = excluded.k, n = excluded.n")
    assert stored() == before | {"a\0b": ROW | {"n": 7}}


def test_keys_that_look_alike_are_never_mixed_up(db, sdk, t, stored):
    sdk.insert(t, [CLEAN | {"k": "a�b"}])
    before = stored()
    with pytest.raises(psycopg.errors.FeatureNotSupported, match="several rows"):
        db.execute(f"DELETE FROM {t} USING (SELECT 1) AS o WHERE md5(s) = md5('o�er')")
    assert stored() == before
    assert db.execute(f"DELETE FROM {t} WHERE n = 1").rowcount == 1
    assert set(stored()) == {"a", "a\0", "a�b"}


def test_a_join_finds_a_key_by_what_is_shown(db, t):
    with db.transaction(force_rollback=True):
        db.execute("CREATE TEMP TABLE wanted AS SELECT 'a�b'::text AS k")
        assert db.execute(f"SELECT n FROM {t} JOIN wanted USING (k)").fetchall() == [(1,)]


@pytest.mark.parametrize(
    "where",
    [
        "k = 'a�b'", "k IN ('a�b', 'z')", "s LIKE 'o�%'", "note = '�'", "'x�' = ANY (tags)",
        "tags @> '{y,x�}'", "tags && '{x�}'", "tags <@ '{y,x�}' AND tags <> '{}'",
        "j ? 'k�'", "j->>'k�' IS NOT NULL", """j @> '{"k�": ["�"]}'""",
        """ "$meta"->'note' = '"�"'""",
    ],
)  # fmt: skip
def test_a_condition_finds_the_row_by_what_is_shown(db, t, stored, where):
    search = f"SELECT n FROM {t} WHERE {where} ORDER BY v <-> '[1,0]' LIMIT 3"
    assert db.execute(search).fetchall() == [(1,)]
    assert db.execute(f"DELETE FROM {t} WHERE n = 1 AND NOT ({where})").rowcount == 0
    assert db.execute(f"DELETE FROM {t} WHERE {where}").rowcount == 1
    assert set(stored()) == {"a", "a\0"}


@pytest.mark.parametrize("test", ["> 'oz'", "NOT BETWEEN 'a' AND 'oz'"])
def test_milvus_orders_a_nul_as_stored_and_the_companion_as_shown(db, t, test):
    assert db.execute(f"SELECT n FROM {t} WHERE s {test}").fetchall() == []
    assert db.execute(f"SELECT n FROM {t} WHERE s || '' {test}").fetchall() == [(1,)]
