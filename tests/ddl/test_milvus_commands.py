import psycopg
import pytest

from tests.support.engine import collections
from tests.support.operator import user
from tests.support.proxy import refused, start_proxy
from tests.support.raw import PASSWORD

ITEMS = "CREATE TABLE items (id bigint PRIMARY KEY, v vector(2))"


def test_load_release_and_flush(db, witness):
    db.execute(ITEMS)
    for verb, state in [("RELEASE", "NotLoad"), ("LOAD", "Loaded"), ("FLUSH", "Loaded")]:
        assert db.execute(f"{verb.lower()} table public.Items;").statusmessage == f"{verb} TABLE"
        assert witness.get_load_state("items")["state"].name == state


def test_partitions(db, witness):
    db.execute(ITEMS)
    db.execute("CREATE PARTITION north ON items; CREATE PARTITION IF NOT EXISTS north ON items")
    assert db.execute("SHOW PARTITIONS FROM items").fetchall() == [("_default",), ("north",)]
    witness.insert("items", [{"id": 1, "v": [1, 2]}], partition_name="north")
    witness.insert("items", [{"id": 2, "v": [1, 2]}])
    assert db.execute("SELECT id FROM items PARTITION north").fetchall() == [(1,)]
    for sql, sqlstate in [
        ("CREATE PARTITION north ON items", "42P07"),
        ('CREATE PARTITION "a b" ON items', "42602"),
        ("DROP PARTITION south ON items", "42P01"),
        ("DROP PARTITION _default ON items", "0A000"),
    ]:
        with refused(sqlstate):
            db.execute(sql)
    db.execute("DROP PARTITION north ON items; DROP PARTITION IF EXISTS north ON items")
    assert witness.list_partitions("items") == ["_default"]
    assert db.execute("SELECT id FROM items").fetchall() == [(2,)]


def test_aliases(db, witness):
    db.execute(f"{ITEMS}; {ITEMS.replace('items', 'newer')}")
    witness.insert("newer", [{"id": 1, "v": [1, 2]}])
    db.execute("CREATE ALIAS live FOR items")
    assert db.execute("SELECT id FROM live").fetchall() == []
    db.execute("CREATE OR REPLACE ALIAS live FOR newer")
    assert db.execute("SELECT id FROM live").fetchall() == [(1,)]
    for sql, sqlstate in [
        ("CREATE ALIAS live FOR items", "42P07"),
        ("CREATE OR REPLACE ALIAS newer FOR items", "42P07"),
        ("DROP TABLE live", "42809"),
        ("DROP TABLE newer", "2BP01"),
        ("DROP ALIAS items", "42809"),
        ("DROP ALIAS nothing", "42P01"),
    ]:
        with refused(sqlstate):
            db.execute(sql)
    db.execute("DROP ALIAS live; DROP ALIAS IF EXISTS live; CREATE ALIAS last FOR newer")
    assert witness.list_aliases("newer")["aliases"] == ["last"]
    db.execute("DROP TABLE newer CASCADE")
    assert collections(witness) == ["items"]


def test_databases(db, proxy, sdk):
    db.execute("CREATE DATABASE shop ENCODING 'UTF8'")
    with refused("42P04"):
        db.execute("CREATE DATABASE shop")
    with proxy.connect(dbname="shop") as shop:
        shop.execute(ITEMS)
        shop.execute("CREATE ALIAS live FOR items")
        for connection in (shop, db):
            with refused("55006"):
                connection.execute("DROP DATABASE shop")
        db.execute("DROP DATABASE shop WITH (FORCE)")
        with pytest.raises(psycopg.OperationalError):
            shop.execute("SELECT 1")
    assert "shop" not in sdk.list_databases()
    db.execute("DROP DATABASE IF EXISTS shop")
    with refused("3D000"):
        db.execute("DROP DATABASE shop")


@pytest.mark.parametrize(
    ("sql", "position"),
    [
        ("LOAD TABLE", 11),
        ("SELECT 'é'; FLUSH TABLE a b", 27),
        ("SHOW PARTITIONS t", 17),
        ("CREATE ALIAS a FOR ?", 20),
    ],
)
def test_a_syntax_error_shows_the_form(proxy, sql, position):
    with proxy.connect() as db, refused("42601", "Write ") as caught:
        db.execute(sql)
    assert int(caught.value.diag.statement_position) == position


def test_users_define_only_what_they_may(milvus_uri, database, witness, sdk, tmp_path):
    config = tmp_path / "config.toml"
    config.write_text(user("reader", read_only=True) + user("tenant", databases=["default"]))
    with start_proxy(milvus_uri, "--config", config) as proxy:
        with proxy.connect(user="reader", password=PASSWORD) as reader, refused("42501"):
            reader.execute(ITEMS)
        with proxy.connect(user="tenant", password=PASSWORD) as tenant:
            with refused("42501"):
                tenant.execute("CREATE DATABASE foreign_to_it")
            with refused("3D000"):
                tenant.execute(f"DROP DATABASE {database}")
    assert database in sdk.list_databases()
