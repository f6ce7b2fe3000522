"""Clients that contend for one table through several proxies, and their operator."""

import os
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import psycopg

from tests.support.proxy import PGMILVUS

CLIENTS = 6


def make_counters(db, table):
    columns = "id bigint PRIMARY KEY, n bigint NOT NULL, v vector(2) NOT NULL"
    db.execute(f"CREATE TABLE {table} ({columns})")
    db.execute(f"INSERT INTO {table} VALUES (0, 0, '[0,1]')")


def increment(db, table):
    assert db.execute(f"UPDATE {table} SET n = n + 1 WHERE id = 0").rowcount == 1


def counters(db, table):
    return dict(db.execute(f"SELECT id, n FROM {table}").fetchall())


def contend(proxies, work):
    """What `work` gives for each of the clients, which are spread over the proxies."""

    def client(number):
        with proxies[number % len(proxies)].connect() as db:
            return work(db)

    with ThreadPoolExecutor(CLIENTS) as pool:
        return list(pool.map(client, range(CLIENTS)))


def check_increments(proxies, table, times):
    contend(proxies, lambda db: [increment(db, table) for _ in range(times)])
    with proxies[0].connect() as db:
        increment(db, table)  # so this proxy has caught up, whatever the consistency level
        assert counters(db, table)[0] == CLIENTS * times + 1


def check_keys(proxies, table, keys):
    def insert_all(db):
        won = []
        for key in keys:
            with suppress(psycopg.errors.UniqueViolation):
                db.execute(f"INSERT INTO {table} VALUES (%s, 0, '[0,1]')", [key])
                won.append(key)
        return won

    assert sorted(key for won in contend(proxies, insert_all) for key in won) == list(keys)


def check_upserts(proxies, table, keys):
    sql = f"""INSERT INTO {table} AS t VALUES (%s, 1, '[0,1]')
        ON CONFLICT (id) DO UPDATE SET n = t.n + 1 RETURNING n"""
    seen = contend(proxies, lambda db: [db.execute(sql, [key]).fetchone()[0] for key in keys])
    for of_one_key in zip(*seen, strict=True):
        assert sorted(of_one_key) == list(range(1, CLIENTS + 1))


def commits(milvus, *options, status=0, **settings):
    """What `pgmilvus commits` prints."""
    variables = {f"PGMILVUS_{name.upper()}": str(value) for name, value in settings.items()}
    command = [*PGMILVUS, "commits", "--milvus", str(milvus), *options]
    env = os.environ | {"PGMILVUS_MILVUS_LEASE_SECONDS": "1"} | variables
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert done.returncode == status, done.stderr
    return done.stderr if status else done.stdout
