"""Dynamic keys that a write reads."""

import pytest

from tests.support.proxy import refused

ROWS = [(1, "a", {"n": 2.5, "source": "docs/a.pdf"}), (2, "b", {"void": None})]


@pytest.fixture(scope="module", autouse=True)
def table(proxy):
    with proxy.connect() as db:
        db.execute("""
            CREATE TABLE keyed (id int PRIMARY KEY, title text) WITH (enable_dynamic_field = true);
            INSERT INTO keyed VALUES
                (1, 'a', '{"n": 2.5, "source": "docs/a.pdf"}'), (2, 'b', '{"void": null}')
        """)
        yield
        db.execute("DROP TABLE keyed CASCADE")


@pytest.fixture(autouse=True)
def undone(db):
    with db.transaction(force_rollback=True):
        yield


UPSERT = "INSERT INTO keyed (id) VALUES (1) ON CONFLICT (id) DO UPDATE SET "


@pytest.mark.parametrize(
    "sql",
    [
        "DELETE FROM keyed WHERE titel IS NULL",
        "DELETE FROM keyed k WHERE id = 1 OR length(k.titel::text) IS NULL",
        "DELETE FROM keyed USING generate_series(1, 2) g WHERE titel IS DISTINCT FROM g",
        "DELETE FROM keyed WHERE id IN (SELECT id FROM keyed k WHERE k.titel IS NULL)",
        "WITH w AS (SELECT id FROM keyed WHERE titel IS NULL) DELETE FROM keyed USING w",
        "DELETE FROM keyed USING milvus_search($$ SELECT 1 FROM keyed WHERE titel IS NULL $$)",
        "UPDATE keyed SET title = 'x' WHERE titel IS NULL",
        "UPDATE keyed SET title = titel::text",
        "UPDATE keyed SET n = titel",
        UPSERT + "title = 'x' WHERE keyed.titel IS NULL",
        UPSERT + "title = excluded.titel::text",
        "INSERT INTO keyed VALUES (1, 'x', '{}') ON CONFLICT (id) DO UPDATE SET n = excluded.titel",
        "INSERT INTO keyed SELECT 1, 'x' ON CONFLICT (id) DO UPDATE SET n = excluded.titel",
        "INSERT INTO keyed (id, title) SELECT id + 10, titel::text FROM keyed",
        "DELETE FROM picks WHERE id IN (SELECT id FROM keyed WHERE titel IS NULL)",
    ],
)
def test_a_key_that_no_row_has_is_a_mistyped_column(db, sql):
    db.execute("CREATE TEMP TABLE picks AS SELECT 1 AS id")
    with refused("42703") as caught, db.transaction():
        db.execute(sql)
    error = caught.value.diag
    assert "title" in error.message_hint
    assert "titel" in sql[int(error.statement_position) - 1 :][:15]
    assert db.execute("SELECT * FROM keyed ORDER BY id").fetchall() == ROWS


@pytest.mark.parametrize(
    ("sql", "count"),
    [
        ("DELETE FROM keyed WHERE source IS NULL", 1),
        ("DELETE FROM keyed WHERE void IS NULL", 2),
        ("DELETE FROM keyed WHERE \"$meta\" ->> 'fresh' IS NULL", 2),
        ("DELETE FROM keyed WHERE keyed IS NULL", 0),
        ("UPDATE keyed SET fresh = 1 RETURNING fresh, fresh > 0", 2),
        (
            "INSERT INTO keyed (id, fresh) VALUES (1, 5) ON CONFLICT (id)"
            " DO UPDATE SET fresh = excluded.fresh WHERE keyed.fresh IS NULL",
            1,
        ),
    ],
)
def test_other_keys_are_read(db, sql, count):
    assert db.execute(sql).rowcount == count


def test_a_prepared_write_asks_the_rows_of_its_transaction_each_time(db):
    def run():
        with db.transaction():
            sql = "UPDATE keyed SET title = %s WHERE fresh IS NULL"
            return db.execute(sql, ["x"], prepare=True).rowcount

    db.execute("INSERT INTO keyed (id, fresh) VALUES (3, 1)")
    assert run() == 2
    db.execute("DELETE FROM keyed WHERE id = 3")
    with refused("42703"):
        run()
    db.execute("DELETE FROM keyed")
    assert run() == 0


@pytest.mark.parametrize(
    "sql",
    [
        "SELECT source::text FROM keyed WHERE source::text = 'docs/a.pdf'",
        "SELECT lower(source::varchar) FROM keyed WHERE starts_with(source::text, 'docs')",
        "SELECT source FROM sources WHERE source = 'docs/a.pdf'",
        "UPDATE keyed SET title = source::text WHERE id = 1 RETURNING title",
        "UPDATE keyed SET title = reverse(reverse(source::text)) WHERE id = 1 RETURNING title",
        "DELETE FROM keyed WHERE lower(source::text) = 'docs/a.pdf' RETURNING source::text",
        UPSERT + "title = keyed.source::text WHERE keyed.source LIKE 'docs%' RETURNING title",
        "SELECT text(source) FROM keyed WHERE pg_catalog.varchar(source) = 'docs/a.pdf'",
        "UPDATE keyed SET title = text(source) WHERE id = 1 RETURNING title",
        "UPDATE keyed SET title = source WHERE id = 1 RETURNING title",
        "UPDATE keyed SET title = (o.source) FROM (TABLE keyed) t, keyed o WHERE o.id = 1"
        " AND keyed.id = 2 RETURNING keyed.title",
        UPSERT + "title = keyed.source RETURNING title",
        "INSERT INTO keyed (id, title) SELECT 9, source FROM keyed WHERE id = 1 RETURNING title",
        "WITH w AS (SELECT 9) INSERT INTO keyed (id, title) SELECT w.*, source FROM w, keyed"
        " WHERE id = 1 RETURNING title",
        "INSERT INTO keyed (id, title) SELECT 9, max(source::text) FROM keyed RETURNING title",
    ],
)
def test_a_key_cast_to_text_has_no_quotes(db, sql):
    db.execute("CREATE VIEW sources AS SELECT source::text FROM keyed")
    assert db.execute(sql).fetchall() == [("docs/a.pdf",)]


@pytest.mark.parametrize("value", ["n::int", "n::int + length('')", "(n > 2)::int * 3"])
def test_a_key_is_a_number_wherever_it_is_computed(db, value):
    sql = f"UPDATE keyed SET title = ({value})::text WHERE id = 1 RETURNING title"
    assert db.execute(sql).fetchall() == [("3",)]


@pytest.mark.parametrize("key", ["fresh", "source"])
def test_on_conflict_reads_a_key_of_the_table_or_of_any_proposed_row(db, key):
    rows = """SELECT g, 'x', CASE g WHEN 3000 THEN '{"fresh": 1}' ELSE '{}' END::jsonb"""
    action = f"ON CONFLICT (id) DO UPDATE SET title = excluded.{key}::text"
    sql = f"INSERT INTO keyed {rows} FROM generate_series(1, 3000) g {action}"
    assert db.execute(sql).rowcount == 3000


def test_an_assigned_key_is_null_or_json_where_its_cast_is(db):
    sql = "UPDATE keyed SET title = {} WHERE id = {} RETURNING title"
    assert db.execute(sql.format("void", 2)).fetchall() == [(None,)]
    assert db.execute(sql.format("source::jsonb", 1)).fetchall() == [('"docs/a.pdf"',)]


VIEWS = """
    CREATE VIEW typo AS SELECT id FROM keyed WHERE titel IS NULL;
    CREATE VIEW above AS SELECT * FROM typo;
    CREATE VIEW lists AS SELECT id, titel, upper(titel::text) AS loud FROM keyed;
    CREATE VIEW sorts AS SELECT id, titel FROM keyed ORDER BY 2 LIMIT 1
"""


@pytest.mark.parametrize(
    "sql",
    [
        "DELETE FROM keyed WHERE id IN (SELECT id FROM typo)",
        "DELETE FROM keyed USING above",
        "DELETE FROM keyed USING sorts WHERE sorts.id = keyed.id",
        "DELETE FROM keyed WHERE id IN (SELECT id FROM lists WHERE loud IS NULL)",
        "INSERT INTO keyed (id, title) SELECT id + 10, titel FROM lists",
    ],
)
def test_a_mistyped_key_is_found_through_a_view(db, sql):
    db.execute(VIEWS)
    with refused("42703") as caught, db.transaction():
        db.execute(sql)
    assert "title" in caught.value.diag.message_hint


def test_a_view_may_list_a_key_that_the_write_does_not_use(db):
    db.execute(VIEWS)
    assert db.execute("INSERT INTO keyed (id) SELECT id + 10 FROM lists").rowcount == 2
    assert db.execute("DELETE FROM keyed WHERE id IN (SELECT id FROM lists)").rowcount == 4


def test_a_write_runs_once_its_view_is_corrected(db):
    db.execute(VIEWS)
    sql = "DELETE FROM keyed WHERE id IN (SELECT id FROM typo)"
    with refused("42703"), db.transaction():
        db.execute(sql)
    db.execute("CREATE OR REPLACE VIEW typo AS SELECT id FROM keyed WHERE source IS NULL")
    assert db.execute(sql).rowcount == 1
