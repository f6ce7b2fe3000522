"""Binary COPY through the proxy, beside batched pymilvus inserts into the same engine.

Usage: python -m benchmarks.load [--rows 100000] [--rounds 3] [--only discard|embedded]

Both contenders start from the same vectors, and their time includes the client's own encoding.
They alternate, and the ratio is the median of the rounds.
"""

import argparse
import subprocess
import sys
from contextlib import contextmanager
from statistics import median
from tempfile import TemporaryDirectory
from time import perf_counter

import numpy as np
from pgvector import Vector
from pymilvus import MilvusClient

from benchmarks.discard import DIMENSION, TABLE
from benchmarks.usage import cpu_seconds, peak_megabytes
from tests.support.engine import running_engine
from tests.support.proxy import start_proxy

BATCH = 1000
VECTORS = np.random.default_rng(0).random((BATCH, DIMENSION), np.float32)
CREATE = f"""DROP TABLE IF EXISTS {TABLE}; CREATE TABLE {TABLE} (
    id bigint PRIMARY KEY, title varchar(200) NOT NULL, dense vector({DIMENSION}))"""


def through_copy(db, count):
    with db.cursor() as cursor:
        with cursor.copy(f"COPY {TABLE} FROM STDIN BINARY") as copy:
            copy.set_types(["int8", "varchar", "bytea"])
            for key in range(count):
                copy.write_row((key, f"title {key}", Vector(VECTORS[key % BATCH]).to_binary()))
        assert cursor.rowcount == count


def through_sdk(sdk, count):
    for start in range(0, count, BATCH):
        keys = range(start, min(start + BATCH, count))
        sdk.insert(
            TABLE, [{"id": k, "title": f"title {k}", "dense": VECTORS[k % BATCH]} for k in keys]
        )


@contextmanager
def discarding_server():
    command = [sys.executable, "-m", "benchmarks.discard"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        yield f"http://127.0.0.1:{int(process.stdout.readline())}"


def compare(label, uri, count, rounds, keeps_rows):
    sdk = MilvusClient(uri)
    # A server that discards rows cannot keep a lease.
    with start_proxy(uri, milvus_only_writer=not keeps_rows) as proxy, proxy.connect() as db:

        def rate(load, client):
            if keeps_rows:
                db.execute(CREATE)
            started = perf_counter()
            load(client, count)
            seconds = perf_counter() - started
            if keeps_rows:
                assert int(sdk.get_collection_stats(TABLE)["row_count"]) == count
            return count / seconds

        before = cpu_seconds(proxy)
        rates = [(rate(through_copy, db), rate(through_sdk, sdk)) for _ in range(rounds)]
        cpu = (cpu_seconds(proxy) - before) / rounds / count * 1e6
        ours, theirs = map(median, zip(*rates, strict=True))
        ratio = median(copy / insert for copy, insert in rates)
        print(
            f"| {label} | {count:,} | {ours:,.0f} | {theirs:,.0f} | {ratio:.2f} "
            f"| {cpu:.1f} | {peak_megabytes(proxy):.0f} |",
            flush=True,
        )
    sdk.close()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=100_000)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", choices=["discard", "embedded"])
    arguments = parser.parse_args()
    print("| Engine | Rows | COPY, rows/s | pymilvus, rows/s | Ratio | Proxy µs/row | Proxy MB |")
    print("|---|---|---|---|---|---|---|")
    if arguments.only != "embedded":
        with discarding_server() as uri:
            compare("Discarding server", uri, arguments.rows, arguments.rounds, False)
            compare("Discarding server", uri, 10 * arguments.rows, 1, False)
    if arguments.only != "discard":
        with TemporaryDirectory() as folder, running_engine(folder) as engine:
            compare("Embedded engine", engine.uri, arguments.rows, arguments.rounds, True)


if __name__ == "__main__":
    main()
