"""Ways to replace the table `t`, whose rows all have one age, and readers who watch."""

import threading
from concurrent.futures import ThreadPoolExecutor

import psycopg

from tests.support.operator import eventually

ROWS, PAGE = 50, 20
COLUMNS = "(id int PRIMARY KEY, age int NOT NULL, v vector(2) NOT NULL)"
HYBRID = "ORDER BY HYBRID (v <=> '[1,0]' LIMIT 9, v <=> '[0,1]' LIMIT 9) LIMIT 5"
HYBRID += " WITH (reranker = 'rrf')"


def fill(table, age):
    rows = ", ".join(f"({key}, {age}, '[{key + 1},1]')" for key in range(ROWS))
    return f"INSERT INTO {table} VALUES {rows}"


def copy(db, table, age):
    with db.cursor().copy(f"COPY {table} FROM STDIN") as rows:
        for key in range(ROWS):
            rows.write_row((key, age, f"[{key + 1},1]"))


def truncate(db, age):
    with db.transaction():
        db.execute("TRUNCATE t")
        copy(db, "t", age)


def recreate(db, age):
    with db.transaction():
        db.execute(f"DROP TABLE t CASCADE; CREATE TABLE t {COLUMNS}")
        copy(db, "t", age)
        db.execute("CREATE VIEW w AS SELECT age FROM t")


def rename(db, age):
    """As dbt builds a table."""
    db.execute(f"CREATE TABLE fresh {COLUMNS}; {fill('fresh', age)}")
    db.execute("ALTER TABLE t RENAME TO backup; ALTER TABLE fresh RENAME TO t")
    db.execute("DROP TABLE backup")


def exchange(db, age):
    db.execute(f"CREATE TABLE u {COLUMNS}; {fill('u', age)}")
    db.execute("ALTER TABLE t RENAME TO x; ALTER TABLE u RENAME TO t; ALTER TABLE x RENAME TO u")
    db.execute("DROP TABLE u")


def ages(db, table="t"):
    return [age for (age,) in db.execute(f"SELECT age FROM {table}")]


def read_during(replace, rounds, writer, readers, is_hybrid=True):
    """`readers` are pairs: a connection, and whether it is to the writer's proxy."""
    reads = {
        "SELECT count(*) FROM t": None,
        "SELECT age FROM t": ROWS,
        "SELECT age FROM t ORDER BY v <=> '[1,0]' LIMIT 5": 5,
        "SELECT age FROM t WHERE length(age::text) < 9 ORDER BY v <=> '[1,0]' LIMIT 5": 5,
    }
    if is_hybrid:
        reads[f"SELECT age FROM t {HYBRID}"] = 5
    if replace in (truncate, recreate):
        writer.execute("CREATE VIEW w AS SELECT age FROM t")
        reads["SELECT age FROM w"] = ROWS
    if replace is truncate:
        writer.execute("CREATE ALIAS a FOR t")
        reads |= {"SELECT age FROM a": ROWS, "SELECT count(*) FROM a": None}
    ended, busy = threading.Event(), set()  # with a statement that may have met a swap

    def read(db, is_near):
        latest, is_last = 0, False
        while not is_last:
            is_last = ended.is_set()
            for sql, size in reads.items():
                busy.discard(db)
                try:
                    rows = db.execute(sql).fetchall()
                except psycopg.errors.SerializationFailure:
                    assert size == ROWS and not is_near, sql
                    continue
                assert rows == ([rows[0]] * size if size else [(ROWS,)]), sql
                assert not size or rows[0][0] >= latest, sql
                latest = rows[0][0] if size else latest
        return latest

    with ThreadPoolExecutor() as pool:
        reading = [pool.submit(read, *each) for each in readers]
        try:
            for age in range(1, rounds + 1):
                replace(writer, age)
                # A statement starts again only so often.
                busy.update(db for db, _ in readers)
                eventually(lambda: not busy or any(each.done() for each in reading), 60)
        finally:
            ended.set()
        assert [each.result() for each in reading] == [rounds] * len(readers)
