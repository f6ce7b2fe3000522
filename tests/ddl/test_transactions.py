import pytest

from tests.support.engine import collections
from tests.support.proxy import refused

ITEMS = "CREATE TABLE items (id bigserial PRIMARY KEY, v vector(2))"


@pytest.fixture
def items(db, witness):
    db.execute(ITEMS)
    witness.insert("items", [{"id": 77, "v": [1, 2]}])


def keys(witness, table="items"):
    return [row["id"] for row in witness.query(table, limit=10, consistency_level="Strong")]


@pytest.mark.usefixtures("items")
def test_a_table_is_replaced_filled_and_searched_in_psycopgs_default_mode(block, witness):
    block.execute("DROP TABLE IF EXISTS items")
    block.execute(ITEMS)
    block.execute("CREATE INDEX ON items USING hnsw (v vector_l2_ops)")
    block.execute("INSERT INTO items (v) VALUES ('[9,9]'), ('[1,0]')")
    assert keys(witness) == [77]
    block.commit()
    assert block.execute("SELECT id FROM items ORDER BY v <-> '[1,1]' LIMIT 1").fetchall() == [(2,)]
    assert collections(witness) == ["items"]


@pytest.mark.usefixtures("items")
def test_rollback_leaves_everything_as_it_was(db, block, witness):
    before = db.execute("SHOW CREATE TABLE items").fetchall()
    block.execute("CREATE INDEX ON items USING hnsw (v vector_l2_ops)")
    block.execute("COMMENT ON TABLE items IS 'new'")
    block.execute("TRUNCATE items")
    block.execute("ALTER TABLE items RENAME TO old")
    block.execute(ITEMS)
    block.execute("DROP TABLE old")
    block.rollback()
    assert block.execute("SHOW CREATE TABLE items").fetchall() == before
    assert (collections(witness), keys(witness)) == (["items"], [77])


@pytest.mark.usefixtures("items")
def test_two_tables_are_swapped_and_a_savepoint_is_undone(block, witness):
    block.execute(ITEMS.replace("items", "fresh"))
    block.execute("ALTER TABLE items RENAME TO old; ALTER TABLE fresh RENAME TO items")
    block.execute("SAVEPOINT here; DROP TABLE old; ROLLBACK TO here")
    block.commit()
    assert (keys(witness), keys(witness, "old")) == ([], [77])


@pytest.mark.usefixtures("items")
def test_reads_and_writes_go_on_past_a_held_index(block, witness):
    block.execute("CREATE INDEX near ON items USING hnsw (v vector_l2_ops)")
    assert block.execute("SELECT id FROM items ORDER BY v <=> '[1,1]' LIMIT 1").fetchone() == (77,)
    block.execute("INSERT INTO items VALUES (5, '[3,4]')")
    block.execute("DROP INDEX near; CREATE INDEX ON items USING flat (v vector_ip_ops)")
    block.commit()
    assert witness.describe_index("items", "v")["metric_type"] == "IP"
    assert sorted(keys(witness)) == [5, 77]


def test_commit_notices_what_another_session_did(db, block, witness):
    block.execute(ITEMS.replace("items", "first"))
    block.execute(ITEMS)
    db.execute(ITEMS)
    with refused("42P07"):
        block.commit()
    assert collections(witness) == ["items"]
    block.execute("TRUNCATE items")
    witness.drop_collection("items")
    with refused("40001", "dropped or renamed"):
        block.commit()


def test_two_sessions_may_both_create_if_not_exists(db, block):
    create = ITEMS.replace("TABLE", "TABLE IF NOT EXISTS")
    insert = "INSERT INTO items (v) VALUES ('[1,2]') RETURNING id"
    block.execute(create)
    db.execute(create)
    db.execute(insert)
    block.commit()
    assert db.execute(insert).fetchone() == (2,)


@pytest.mark.usefixtures("items")
def test_changes_of_two_sessions_are_both_kept(db, block):
    block.execute("COMMENT ON COLUMN items.id IS 'mine'")
    db.execute("COMMENT ON COLUMN items.v IS 'theirs'")
    block.commit()
    (script,) = db.execute("SHOW CREATE TABLE items").fetchone()
    assert "'mine'" in script
    assert "'theirs'" in script


@pytest.mark.usefixtures("items")
@pytest.mark.parametrize("method", ["CreateCollection", "CreateIndex"])
def test_a_create_that_milvus_refuses_does_not_cost_the_old_table(server, relay, witness, method):
    relay.fail(method, 1100, "too many vector fields")
    with refused("22023", "too many vector fields"):
        server.execute(f"DROP TABLE items; {ITEMS}")
    assert (collections(witness), keys(witness)) == (["items"], [77])


@pytest.mark.usefixtures("items")
def test_what_cannot_be_held_is_refused_in_a_block(block):
    for sql in [
        "CREATE DATABASE d",
        "DROP DATABASE d",
        "CREATE PARTITION p ON items",
        "DROP PARTITION p ON items",
        "CREATE ALIAS a FOR items",
        "DROP ALIAS a",
        "RELEASE TABLE items",
        "TRUNCATE items; LOAD TABLE items",
        "CREATE INDEX CONCURRENTLY ON items (id)",
    ]:
        with refused("25001", "autocommit"):
            block.execute(sql)
        block.rollback()
    assert block.execute("LOAD TABLE items").statusmessage == "LOAD TABLE"


def test_a_read_only_transaction_defines_nothing(block):
    block.read_only = True
    with refused("25006", "CREATE TABLE"):
        block.execute(ITEMS)
