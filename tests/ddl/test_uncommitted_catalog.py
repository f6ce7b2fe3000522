"""The catalog, as a transaction with held definitions sees it."""

import pandas as pd
import sqlalchemy as sa

from tests.support.outcomes import rows
from tests.support.proxy import refused

NAMES = "SELECT to_regclass('a')::text, to_regclass('b')::text, to_regclass('c')::text"


def test_only_its_own_transaction_sees_a_held_definition(db, block):
    db.execute("CREATE TABLE a (id int PRIMARY KEY); CREATE TABLE b (id int PRIMARY KEY)")
    block.execute("CREATE TEMP TABLE scratch (n int); DROP TABLE a; SAVEPOINT here")
    block.execute("ALTER TABLE b RENAME TO c; COMMENT ON TABLE c IS 'new'")
    assert rows(block, NAMES) == [(None, None, "c")]
    assert rows(block, "SELECT obj_description('c'::regclass)") == [("new",)]
    assert rows(db, NAMES) == [("a", "b", None)]
    with refused("0A000", "Commit first"):
        block.execute("DECLARE names CURSOR FOR SELECT relname FROM pg_class")
    block.execute("ROLLBACK TO here")
    assert rows(block, NAMES) == [(None, "b", None)]
    block.rollback()
    assert rows(block, NAMES) == [("a", "b", None)]


def test_names_and_strings_that_look_like_the_catalogs_do_not_read_it(db, block):
    db.execute("CREATE TABLE p (id int PRIMARY KEY, product_description text, pg_rating int)")
    db.execute("INSERT INTO p VALUES (1, 'a', 13)")
    block.execute("CREATE TABLE other (id int PRIMARY KEY)")
    query = "SELECT product_description, pg_rating, 'regclass' FROM p ORDER BY 1 -- pg_class"
    block.execute(f"DECLARE c CURSOR FOR {query}")
    assert rows(block, "FETCH c") == [("a", 13, "regclass")]
    assert rows(block, "SELECT 'other'::\"regclass\"::text FROM p") == [("other",)]


def test_sqlalchemy_makes_tables_anew_and_fills_them_in_one_transaction(proxy, database, db):
    engine = sa.create_engine(
        "postgresql+psycopg://", creator=lambda: proxy.connect(dbname=database, autocommit=False)
    )
    meta = sa.MetaData()
    sa.Table("a", meta, sa.Column("id", sa.Integer, primary_key=True), sa.Column("s", sa.Text))
    sa.Table("b", meta, sa.Column("id", sa.Integer, sa.Identity(), primary_key=True))
    for text in "old", "new":
        with engine.begin() as connection:
            meta.drop_all(connection)
            meta.create_all(connection)
            pd.DataFrame({"s": [text]}).to_sql("a", connection, if_exists="append", index=False)
            reflected = sa.Table("b", sa.MetaData(), autoload_with=connection)
            assert [each.name for each in reflected.primary_key] == ["id"]
    engine.dispose()
    assert rows(db, "SELECT id, s FROM a") == [(1, "new")]
