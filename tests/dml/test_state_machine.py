"""Random writes, blocks and savepoints, against PostgreSQL and across restarts."""

import os
from collections import Counter
from random import Random

from psycopg.pq import TransactionStatus

from tests.support.outcomes import outcome
from tests.support.proxy import start_proxy

SEED = int(os.environ.get("PGMILVUS_TEST_SEED", "1"))
RUNS, STEPS = 3, 300
SCHEMA = """
    CREATE TABLE items (id int PRIMARY KEY, n int DEFAULT 3, s varchar(4) NOT NULL DEFAULT '');
    CREATE TABLE log (id bigserial PRIMARY KEY, n int NOT NULL)"""
CONTENTS = ("SELECT * FROM items", "SELECT * FROM log")
# Weights, and statements. No statement can fail in two ways, as the first found may differ.
MOVES = [
    (8, "INSERT INTO items VALUES ({key}, {n}, {s}) RETURNING *"),
    (1, "INSERT INTO items VALUES ({key}, 1, NULL)"),
    (3, "INSERT INTO items (id) VALUES ({key}), ({other})"),
    (4, "INSERT INTO items (id, n) VALUES ({key}, 1), ({other}, {n}) ON CONFLICT DO NOTHING"),
    (
        4,
        "INSERT INTO items (id, n) VALUES ({key}, 1), ({other}, {n}) "
        "ON CONFLICT (id) DO UPDATE SET n = items.n + EXCLUDED.n RETURNING id, n",
    ),
    (2, "INSERT INTO items SELECT id + 9, n FROM items WHERE {where} ON CONFLICT DO NOTHING"),
    (3, "COPY items (id, n) FROM STDIN"),
    (5, "UPDATE items SET n = {n}, s = {s} WHERE {where}"),
    (4, "UPDATE items SET n = n + 1, s = s || 'xx' WHERE {where} RETURNING *"),
    (2, "UPDATE items SET n = coalesce(n, 0) % 5, s = left(s, 1) WHERE {where}"),
    (3, "UPDATE items SET id = {other} WHERE id = {key}"),
    (1, "UPDATE items SET n = log.n FROM log WHERE log.id = items.id"),
    (6, "DELETE FROM items WHERE {where} RETURNING id"),
    (4, "INSERT INTO log (n) VALUES ({n}) RETURNING id"),
    (1, "DELETE FROM log WHERE id > {key}"),
    (1, "TRUNCATE items"),
    (0.3, "TRUNCATE log RESTART IDENTITY"),
    (5, "SELECT * FROM items WHERE {where}"),
    (2, "SELECT count(*) FROM items WHERE {where}"),
    (8, "BEGIN"),
    (6, "SAVEPOINT {point}"),
    (3, "ROLLBACK TO {point}"),
    (1, "RELEASE {point}"),
    (6, "COMMIT"),
    (1, "ROLLBACK"),
]
CONDITIONS = [
    *("id = {key}", "id IN ({key}, {other})", "id > {key}", "n <> {n}", "n IS NULL"),
    *("s LIKE 'a%' OR n < {n}", "NOT (n > {n} AND s = {s})", "id % 3 = 0"),
]


def move(random, status):
    values = {
        "key": random.randrange(16),
        "other": random.randrange(16),
        "n": random.choice(["NULL", *range(6)]),
        "s": random.choice(["'a'", "'abc'", "'é'''"]),
        "point": random.choice("aab"),
    }
    (sql,) = random.choices([sql for _, sql in MOVES], [weight for weight, _ in MOVES])
    if status is TransactionStatus.INERROR and random.random() < 0.8:
        sql = random.choice(["ROLLBACK TO {point}"] * 3 + ["COMMIT"])
    data = "{key}\t1\n{other}\t\\N\n".format(**values) if sql.startswith("COPY") else None
    return sql.format(where=random.choice(CONDITIONS).format(**values), **values), data


def test_the_proxy_and_postgresql_stay_in_step(oracle, tmp_path):
    random, history, seen = Random(SEED), [], Counter()

    def both(sql, data=None):
        history.append(sql)
        expected = outcome(oracle, sql, data=data)
        assert outcome(db, sql, data=data) == expected, history[-30:]
        assert db.info.transaction_status == oracle.info.transaction_status, history[-30:]
        seen[expected if isinstance(expected, str) else "done"] += 1

    for run in range(RUNS):
        with start_proxy(tmp_path / "data") as proxy, proxy.connect() as db:
            for sql in CONTENTS if run else [SCHEMA]:
                both(sql)
            for _ in range(STEPS):
                both(*move(random, oracle.info.transaction_status))
                if history[-1].startswith(("COMMIT", "ROLLBACK")):
                    for sql in CONTENTS:
                        both(sql)
            both("ROLLBACK")
    assert seen.keys() >= {"done", "23505", "23502", "22001", "25P02", "3B001"}
