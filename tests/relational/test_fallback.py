"""Conditions that Milvus cannot decide for some values, and what the catalog says of a table."""

import pytest

from tests.support.proxy import refused

TABLE = """CREATE TABLE declined (
    id serial PRIMARY KEY, n bigint, note jsonb, body text DEFAULT 'x', v vector(2),
    turn int GENERATED ALWAYS AS IDENTITY, added timestamptz DEFAULT now(),
    words sparsevec GENERATED ALWAYS AS (bm25(body)) STORED)"""


@pytest.fixture(scope="module", autouse=True)
def declined(proxy, sdk):
    with proxy.connect() as db:
        db.execute(TABLE)
        db.execute(
            """INSERT INTO declined (n, note, v) VALUES (1, '{"a": [5]}', '[1,0]'),"""
            """ (2, '{"a": 5}', '[1,1]'), (3, '{"a": [6]}', '[0,1]')"""
        )
        yield
        db.execute("DROP TABLE declined")


@pytest.mark.parametrize(
    "form",
    [
        "SELECT id FROM declined WHERE {}",
        "SELECT id + 0 FROM declined WHERE id > 0 AND {} LIMIT 5",
        "SELECT id FROM declined WHERE {} ORDER BY v <=> '[1,0]' LIMIT 5",
        "SELECT id + 0 FROM declined WHERE {} ORDER BY HYBRID "
        "(v <=> '[1,0]' LIMIT 3, v <=> '[1,0]' LIMIT 3) LIMIT 3 WITH (reranker = 'rrf')",
    ],
)
@pytest.mark.parametrize(
    ("condition", "value", "expected"),
    [("note->'a' = %s::jsonb", "[5]", [1]), ("note->'a'->0 = %s::jsonb", "5", [1, 2])],
)
def test_the_rows_are_rechecked(db, form, condition, value, expected):
    assert [key for (key,) in db.execute(form.format(condition), [value])] == expected
    with db.transaction(), db.cursor("paged") as cursor:
        assert [key for (key,) in cursor.execute(form.format(condition), [value])] == expected


def test_the_first_read_of_a_table_has_its_oid(db):
    db.execute("CREATE TABLE firstborn (id int PRIMARY KEY)")
    oid = db.execute("SELECT id FROM firstborn").pgresult.ftable(0)
    assert db.execute(f"SELECT {oid}::regclass::text").fetchone() == ("firstborn",)
    db.execute("DROP TABLE firstborn")


def test_defaults_are_described(proxy):
    shown = proxy.psql("-c", r"\d declined").stdout
    for part in ("nextval(", "'x'::text", "always as identity", "now()", "(bm25(body)) stored"):
        assert part in shown


def test_rows_are_estimated_without_loading(db, sdk):
    sdk.create_collection("unloaded", 2)
    try:
        sdk.insert("unloaded", [{"id": key, "vector": [1, key]} for key in range(3)])
        sdk.flush("unloaded")
        db.execute("RELEASE TABLE unloaded")
        estimate = db.execute("SELECT reltuples FROM pg_class WHERE relname = 'unloaded'")
        assert estimate.fetchall() == [(3,)]
        assert sdk.get_load_state("unloaded")["state"].name == "NotLoad"
    finally:
        sdk.drop_collection("unloaded")


def test_a_field_named_like_a_keyword_is_filtered_by_the_companion(db, sdk):
    sdk.create_collection("worded", 2, primary_field_name="exists", consistency_level="Strong")
    try:
        sdk.insert("worded", [{"exists": key, "vector": [1, key]} for key in range(3)])
        assert db.execute('SELECT "exists" FROM worded WHERE "exists" > 1').fetchall() == [(2,)]
    finally:
        sdk.drop_collection("worded")


def test_a_table_of_a_later_format_is_left_out(db, sdk):
    sdk.create_collection("later", 2)
    sdk.alter_collection_properties("later", {"pgmilvus.table": '{"version": 99}'})
    try:
        db.execute("COMMENT ON TABLE declined IS 'so that the catalog is read anew'")
        listed = db.execute("SELECT relname FROM pg_class WHERE relname IN ('later', 'declined')")
        assert listed.fetchall() == [("declined",)]
    finally:
        sdk.drop_collection("later")


def test_maintenance_is_harmless(db):
    assert db.execute("VACUUM (ANALYZE) declined").statusmessage == "VACUUM"
    assert db.execute("ANALYZE").statusmessage == "ANALYZE"
    with refused("42P01"):
        db.execute("ANALYZE nowhere")
    assert db.execute("ANALYZE declined (N), public.declined").statusmessage == "ANALYZE"
    for verb in "ANALYZE", "VACUUM ANALYZE":
        with refused("42703"):
            db.execute(f"{verb} declined (n, nope)")
    assert db.execute("SELECT count(1) FROM declined WHERE n > 1").fetchall() == [(2,)]


def test_binary_vectors_are_refused_by_a_temporary_table(db):
    db.execute("CREATE TEMP TABLE scratch (v vector(1))")
    with (
        refused("0A000", "text format"),
        db.cursor().copy("COPY scratch FROM STDIN (FORMAT binary)") as copy,
    ):
        copy.set_types(["bytea"])
        copy.write_row([b"\0\1\0\0\x3f\x80\0\0"])
