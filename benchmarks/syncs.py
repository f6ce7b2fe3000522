"""What the embedded engine's syncs cost: one-row commits on a disk, and where syncs are free.

Usage: python -m benchmarks.syncs [FOLDER_ON_THE_DISK]

The second folder is in /dev/shm. The two proxies take turns, and each figure is a median.
"""

import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from itertools import count
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from tests.support.proxy import start_proxy

ROUNDS, COMMITS = 7, 160
_keys = count()


def bare_sync(folder):
    """Seconds for an append of 1 kB and its fsync."""
    times = []
    with Path(folder, "probe").open("wb", buffering=0) as file:
        for _ in range(COMMITS):
            start = time.perf_counter()
            file.write(bytes(1000))
            os.fsync(file)
            times.append(time.perf_counter() - start)
    return median(times)


def seconds_a_commit(connections):
    def write(db):
        for _ in range(COMMITS // len(connections)):
            db.execute("INSERT INTO t VALUES (%s, '[1,2,3,4]')", [next(_keys)])

    with ThreadPoolExecutor(len(connections)) as pool:
        start = time.perf_counter()
        list(pool.map(write, connections))
        return (time.perf_counter() - start) / COMMITS


def main(disk="."):
    with ExitStack() as stack:
        folders = [stack.enter_context(TemporaryDirectory(dir=each)) for each in (disk, "/dev/shm")]
        proxies = [stack.enter_context(start_proxy(Path(each, "data"))) for each in folders]
        pools = [[stack.enter_context(each.connect()) for _ in range(8)] for each in proxies]
        for pool in pools:
            pool[0].execute("CREATE TABLE t (id bigint PRIMARY KEY, v vector(4))")
        print(f"A bare fsync takes {bare_sync(folders[0]) * 1000:.2f} ms.\n")
        print("| Clients | Commits a second | With free syncs | The sync, ms a commit |")
        print("|---|---|---|---|")
        for clients in 1, 8:
            rounds = [[seconds_a_commit(each[:clients]) for each in pools] for _ in range(ROUNDS)]
            synced, free = map(median, zip(*rounds, strict=True))
            cost = 1000 * (synced - free)
            print(f"| {clients} | {1 / synced:.0f} | {1 / free:.0f} | {cost:.2f} |")


if __name__ == "__main__":
    main(*sys.argv[1:])
