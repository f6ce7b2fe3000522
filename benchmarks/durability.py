"""Eight writers, then kill -9 of the proxy and its embedded engine: is an acknowledged write lost?

Usage: python -m benchmarks.durability [ROUNDS]
"""

import os
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from pathlib import Path
from random import Random
from tempfile import TemporaryDirectory

import psycopg

from benchmarks.usage import engine_of
from tests.support.proxy import start_proxy

WRITERS = 8
CREATE = "CREATE TABLE IF NOT EXISTS kept (id bigserial PRIMARY KEY, n int, v vector(4))"
INSERT = "INSERT INTO kept (n, v) VALUES " + ", ".join(["(0, '[1,2,3,4]')"] * 5) + " RETURNING id"


class Record:
    """What the writers were told."""

    def __init__(self):
        self.states = {}  # key -> what its n may be, where None is a deleted row
        self.writes = count()
        self.under_way = threading.Semaphore(0)

    def write(self, db, random):
        keys = [key for (key,) in db.execute(INSERT)]
        assert self.states.keys().isdisjoint(keys), "a serial value came twice"
        self.states |= {key: {0} for key in keys}
        self._acknowledge()
        state, sql = random.choice([(1, "UPDATE kept SET n = 1"), (None, "DELETE FROM kept")])
        self.states[keys[0]].add(state)
        assert db.execute(f"{sql} WHERE id = %s", keys[:1]).rowcount == 1
        self.states[keys[0]] = {state}
        self._acknowledge()

    def lost(self, db):
        found = dict(db.execute("SELECT id, n FROM kept").fetchall())
        return [key for key, states in self.states.items() if found.get(key) not in states]

    def _acknowledge(self):
        next(self.writes)
        self.under_way.release()


def write_until_killed(proxy, record, random, writes):
    killed = threading.Event()

    def writer(seed):
        own = Random(seed)
        try:
            with proxy.connect() as db:
                while True:
                    record.write(db, own)
        except psycopg.Error:
            if not killed.is_set():
                raise

    with ThreadPoolExecutor(WRITERS) as pool:
        engine, record.under_way = engine_of(proxy), threading.Semaphore(0)
        writers = [pool.submit(writer, random.random()) for _ in range(WRITERS)]
        busy = all(record.under_way.acquire(timeout=30) for _ in range(writes))
        time.sleep(random.random() / 10)
        killed.set()
        os.kill(engine, signal.SIGKILL)  # first, or it would see the proxy go, and flush
        proxy.process.kill()
    for each in writers:
        each.result()
    assert busy, "the writers stalled"


def survive(folder, rounds, writes_per_round=300):
    """The keys of the rows that are not as acknowledged, and the number of writes."""
    record, random, lost = Record(), Random(0), set()
    for number in range(rounds + 1):
        with start_proxy(folder) as proxy:
            with proxy.connect() as db:
                db.execute(CREATE)
                lost.update(record.lost(db))
            if number < rounds:
                write_until_killed(proxy, record, random, writes_per_round)
    return lost, next(record.writes)


if __name__ == "__main__":
    kills = int(sys.argv[1]) if sys.argv[1:] else 20
    with TemporaryDirectory() as scratch:
        missing, writes = survive(Path(scratch, "data"), kills)
    print(f"{kills} kills, {writes} acknowledged writes, {len(missing)} rows lost")
    sys.exit(bool(missing))
