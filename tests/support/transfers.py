"""pgbench moves money over two proxies, while one of them is killed and stopped at random.

A transfer changes two tables and adds a row to a third, so each commit is journalled. The proxies
have separate state folders, as on two machines.
"""

import re
import subprocess
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import count
from random import Random

import psycopg

from tests.support.faults import stopped
from tests.support.operator import eventually
from tests.support.proxy import start_proxy

ACCOUNTS, CLIENTS_EACH = 5, 4
TRANSFER = rf"""
\set id random(1, 1000000000000000)
\set payer random(1, {ACCOUNTS})
\set payee random(1, {ACCOUNTS})
\set amount random(1, 1000)
BEGIN;
UPDATE checking SET balance = balance - :amount WHERE id = :payer;
UPDATE savings SET balance = balance + :amount WHERE id = :payee;
INSERT INTO transfers VALUES (:id, :payer, :payee, :amount, '[0,1]');
COMMIT;
\shell echo acknowledged :id
"""
_ACCOUNT = "id bigint PRIMARY KEY, balance bigint NOT NULL, v vector(2) NOT NULL"
TABLES = {
    "checking": _ACCOUNT,
    "savings": _ACCOUNT,
    "transfers": "id bigint PRIMARY KEY, payer bigint NOT NULL, payee bigint NOT NULL, "
    "amount bigint NOT NULL, v vector(2) NOT NULL",
}


class Teller:
    """Keeps pgbench running against a proxy. An error ends a client, so it runs in short spells."""

    def __init__(self, script, first_seed):
        self.proxy, self.acknowledged, self.errors = None, [], Counter()
        self._script, self._seeds = script, count(first_seed)

    def work(self, closing):
        while not closing.wait(0.05):
            options = [f"-c{CLIENTS_EACH}", "-t3", f"--random-seed={next(self._seeds)}"]
            command = ["pgbench", "-n", *options, "-f", self._script, self.proxy.url]
            with subprocess.Popen(
                command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
            ) as pgbench:
                for line in pgbench.stdout:
                    if line.startswith("acknowledged"):
                        self.acknowledged.append(int(line.split()[1]))
                    self.errors.update(re.findall(r"(?:ERROR|FATAL): +(.*)", line))

    def await_progress(self):
        before = len(self.acknowledged)
        eventually(lambda: len(self.acknowledged) > before, 120)


def transfer_under_faults(milvus_uri, folder, faults, lease_seconds, pause_seconds, seed=0):
    """Each of `faults` is "kill" or "stop", and comes after up to `pause_seconds` of work."""
    random, closing = Random(seed), threading.Event()
    (script := folder / "transfer.sql").write_text(TRANSFER)
    tellers = steady, shaken = Teller(script, 1), Teller(script, 1_000_000)

    def start(name):
        settings = {"state_folder": folder / name, "milvus_lease_seconds": lease_seconds}
        return start_proxy(milvus_uri, **settings)

    def shake(faults):
        """Until the next kill. False if there was none."""
        for fault in faults:
            shaken.await_progress()
            time.sleep(random.uniform(0, pause_seconds))
            if fault == "kill":
                shaken.proxy.process.kill()
                return True
            with stopped(shaken.proxy):
                time.sleep(random.uniform(0.3, 1.8) * lease_seconds)
        return False

    with start("steady") as steady.proxy, steady.proxy.connect() as db:
        _open_accounts(db)
        with ThreadPoolExecutor(2) as pool:
            remaining, working = iter(random.sample(faults, len(faults))), []
            try:
                while not closing.is_set():
                    with start("shaken") as shaken.proxy:
                        working = working or [pool.submit(e.work, closing) for e in tellers]
                        if not shake(remaining):
                            shaken.await_progress()
                            steady.await_progress()
                            closing.set()
                            [each.result() for each in working]
                            eventually(lambda: _is_writable(db), 60)
            finally:
                closing.set()
                for each in tellers:
                    print(f"{len(each.acknowledged)} acknowledged, and these errors: {each.errors}")
        _audit(db, steady.acknowledged + shaken.acknowledged)
        assert all("waits for a commit of the proxy" in each for each in steady.errors)
        db.execute(f"DROP TABLE {', '.join(TABLES)}")


def _open_accounts(db):
    for table, columns in TABLES.items():
        db.execute(f"CREATE TABLE {table} ({columns})")
    rows = ", ".join(f"({key}, 0, '[0,1]')" for key in range(1, ACCOUNTS + 1))
    db.execute(f"INSERT INTO checking VALUES {rows}; INSERT INTO savings VALUES {rows}")


def _is_writable(db):
    with suppress(psycopg.errors.ObjectInUse):
        return all(db.execute(f"DELETE FROM {table} WHERE id = 0") for table in TABLES)


def _audit(db, acknowledged):
    history = db.execute("SELECT id, payer, payee, amount FROM transfers").fetchall()
    checking = dict(db.execute("SELECT id, balance FROM checking").fetchall())
    savings = dict(db.execute("SELECT id, balance FROM savings").fetchall())
    assert sum(checking.values()) + sum(savings.values()) == 0
    assert set(acknowledged) <= {key for key, *_ in history}
    for _, payer, payee, amount in history:
        checking[payer] += amount
        savings[payee] -= amount
    assert checking == savings == dict.fromkeys(range(1, ACCOUNTS + 1), 0)
