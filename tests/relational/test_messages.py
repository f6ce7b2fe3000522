"""What is said of a statement speaks of the user's own text."""

import pytest

from tests.support.proxy import refused, start_proxy


@pytest.mark.parametrize(
    ("sql", "sqlstate", "words"),
    [
        ("SELECT v <-> '[1,1]', count(*) FROM shops GROUP BY id + 1", "42803", '"shops.v" must'),
        ("SELECT set_config('nothing', name, false) FROM shops", "42704", "nothing"),
        ("SELECT id FROM papers ORDER BY sparse <?> 'a ' || 'b' LIMIT 1", "0A000", "brackets"),
        ("PREPARE q AS SELECT 1; CREATE TEMP TABLE x AS EXECUTE q", "0A000", "AS EXECUTE"),
    ],
)
def test_an_error_names_its_cause(db, twins, papers, sql, sqlstate, words):
    with refused(sqlstate) as caught:
        db.execute(sql)
    said = caught.value.diag
    assert words in f"{said.message_primary} {said.message_hint}"
    assert said.context is None


def test_current_query_is_what_was_sent(db, twins):
    sql = "SELECT current_query(), max(id) FROM shops"
    assert db.execute(sql).fetchall() == [(sql, 12)]


def test_cursors_are_listed_by_their_names(db, twins):
    listed = "SELECT name, is_scrollable FROM pg_cursors ORDER BY 1"
    with db.transaction():
        db.execute("DECLARE back SCROLL CURSOR FOR SELECT id + 1 FROM shops")
        db.execute("DECLARE plain CURSOR FOR SELECT id FROM shops")
        assert db.execute(listed).fetchall() == [("back", True), ("plain", False)]
    assert db.execute(listed).fetchall() == []


@pytest.mark.parametrize("size", ["pg_relation_size", "pg_table_size", "pg_total_relation_size"])
def test_only_a_temporary_table_has_a_known_size(db, twins, size):
    db.execute("CREATE TEMP TABLE few AS SELECT 1 AS n")
    assert db.execute(f"SELECT {size}('shops'), {size}('few')").fetchall() == [(None, 8192)]


def test_a_temporary_table_is_copied_without_its_generated_columns(db):
    db.execute('CREATE TEMP TABLE "T" (a int, b int GENERATED ALWAYS AS (a * 2) STORED, "C" int)')
    db.execute('INSERT INTO "T" VALUES (1, DEFAULT, 3)')
    with db.cursor().copy('COPY "T" TO STDOUT') as copy:
        assert list(copy.rows()) == [("1", "3")]


def test_without_the_programs_a_view_names_the_install_command(db, milvus_uri, tmp_path):
    db.execute("CREATE VIEW lonely AS SELECT 1 AS id")
    try:
        with (
            start_proxy(milvus_uri, companion_programs=tmp_path) as bare,
            bare.connect() as reader,
            refused("0A000") as caught,
        ):
            reader.execute("SELECT id FROM lonely")
    finally:
        db.execute("DROP VIEW lonely")
    assert "install" in caught.value.diag.message_hint.lower()
