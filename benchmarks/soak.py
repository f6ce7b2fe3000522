"""Mixed clients, cancels and two deaths of Milvus: is every answer right, and does anything grow?

Usage: python -m benchmarks.soak [SECONDS]
"""

import asyncio
import os
import signal
import sys
import time
from collections import Counter
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import psycopg

from benchmarks.soak_clients import Client, fill
from benchmarks.usage import engine_of
from proxy.server.listener import raise_descriptor_limit
from tests.support.operator import descendants, memory
from tests.support.proxy import start_proxy
from tests.support.raw import RawClient, query

CLIENTS, PAUSE_SECONDS = 200, 10
WARM_UP_SECONDS, REST_SECONDS, OUTAGE_SECONDS = 45, 3, 30
IDLE_CONNECTIONS, IDLE_BYTES = 2000, 40_000
OUTAGE_ERRORS = ("58000", "40003")
ALLOWED_GROWTH = {"resident kB": 0.1, "allocated blocks": 0.05, "tasks": 0, "descriptors": 0}

# The proxy as it comes, but SIGUSR1 makes it print what /proc cannot tell.
_WATCHED = """
import asyncio, gc, runpy, signal, sys
def tell(*_):
    gc.collect()
    print(sys.getallocatedblocks(), len(asyncio.all_tasks()), flush=True)
signal.signal(signal.SIGUSR1, tell)
runpy.run_module("proxy", run_name="__main__")
"""


class Soak:
    def __init__(self, proxy):
        self.proxy = proxy
        self.clients = [Client(proxy.url, number) for number in range(CLIENTS)]
        self.outcomes, self.faults = Counter(), Counter()
        self.outages = []  # seconds from each kill to the next answer
        self.megabytes = []  # resident, after each tenth of the latest run
        self._is_down, self._back_at = False, 0.0

    async def run(self, seconds, kills=0):
        end = time.monotonic() + seconds
        async with asyncio.timeout(seconds + 120), asyncio.TaskGroup() as tasks:
            for client in self.clients:
                tasks.create_task(self._work(client, end))
            for number in range(kills):
                tasks.create_task(self._kill(seconds * (number + 1) / (kills + 1)))
            self.megabytes.clear()
            for _ in range(10):
                await asyncio.sleep(seconds / 10)
                self.megabytes.append(memory(self.proxy.process.pid) / 1e6)

    async def at_rest(self):
        await asyncio.sleep(REST_SECONDS)
        pid = self.proxy.process.pid
        os.kill(pid, signal.SIGUSR1)
        blocks, tasks = map(int, self.proxy.process.stdout.readline().split())
        # The companion's idle backends come and go, each a process with one socket.
        descriptors = len(list(Path(f"/proc/{pid}/fd").iterdir())) - len(descendants(pid))
        return dict(
            zip(ALLOWED_GROWTH, (memory(pid) // 1000, blocks, tasks, descriptors), strict=True)
        )

    async def _work(self, client, end):
        while (pause := client.random.expovariate(1 / PAUSE_SECONDS)) < end - time.monotonic():
            await asyncio.sleep(pause)
            await self._attempt(client, client.choose())
        await asyncio.sleep(end - time.monotonic())
        await client.close()

    async def _attempt(self, client, action):
        started = time.monotonic()
        try:
            await client.open()
            self.outcomes[await action() or action.__name__] += 1
        except (AssertionError, psycopg.Error) as error:
            sqlstate = getattr(error, "sqlstate", None)
            if sqlstate is None and "FATAL:  Milvus" in str(error):  # libpq drops a login's code
                sqlstate = "58000"
            if sqlstate in OUTAGE_ERRORS and (self._is_down or started < self._back_at):
                self.outcomes[f"{sqlstate} in an outage"] += 1
            else:
                self.faults[f"{action.__name__}: {sqlstate} {error!r:.200}"] += 1

    async def _kill(self, after):
        await asyncio.sleep(after)
        async with await psycopg.AsyncConnection.connect(self.proxy.url, autocommit=True) as db:
            self._is_down, killed = True, time.monotonic()
            os.kill(engine_of(self.proxy), signal.SIGKILL)
            async with asyncio.timeout(OUTAGE_SECONDS):
                while self._is_down:
                    try:
                        await db.execute("SELECT count(*) FROM items")
                    except psycopg.errors.SystemError:
                        continue
                    self._is_down, self._back_at = False, time.monotonic()
        self.outages.append(self._back_at - killed)


async def soak(proxy, seconds):
    """Print the findings, and tell whether all is well."""
    with proxy.connect() as db:
        fill(db)
    run = Soak(proxy)
    await run.run(min(WARM_UP_SECONDS, seconds / 2))
    before = await run.at_rest()
    run.outcomes.clear()
    await run.run(seconds, kills=2)
    for client in run.clients:
        await client.open()
        await client.read_own_rows()
        await client.close()
    after = await run.at_rest()
    print(f"{CLIENTS} clients for {seconds} s: {run.outcomes.total()} actions")
    for name, times in run.outcomes.most_common():
        print(f"  {times:6} {name}")
    print("Milvus answered again after", " and ".join(f"{each:.1f} s" for each in run.outages))
    print("resident MB under load:", *(f"{each:.1f}" for each in run.megabytes))
    for name, share in ALLOWED_GROWTH.items():
        print(f"{name} at rest: {before[name]} -> {after[name]}")
        if after[name] > before[name] * (1 + share):
            run.faults[f"{name} grew"] += 1
    print(f"{run.faults.total()} faults")
    for name, times in run.faults.most_common(20):
        print(f"  {times:6} {name}")
    return not run.faults


def bytes_per_idle_connection(proxy):
    raise_descriptor_limit()
    with ExitStack() as clients:
        before = memory(proxy.process.pid)
        for _ in range(IDLE_CONNECTIONS):
            client = clients.enter_context(RawClient(proxy.port))
            assert client.ask(query("SELECT 1")).kinds == "TDCZ"
        return (memory(proxy.process.pid) - before) / IDLE_CONNECTIONS


def main(seconds):
    program = patch("tests.support.proxy.PGMILVUS", [sys.executable, "-c", _WATCHED])
    with TemporaryDirectory() as scratch, program:
        with start_proxy(Path(scratch, "idle")) as proxy:  # its freed memory would hide a leak
            idle = bytes_per_idle_connection(proxy)
        print(f"{IDLE_CONNECTIONS} idle connections: {idle / 1000:.1f} kB each", flush=True)
        with start_proxy(Path(scratch, "soak")) as proxy:
            return asyncio.run(soak(proxy, seconds)) and idle < IDLE_BYTES


if __name__ == "__main__":
    sys.exit(not main(int(sys.argv[1]) if sys.argv[1:] else 600))
