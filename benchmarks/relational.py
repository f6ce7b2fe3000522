"""What SQL around Milvus costs: the catalog, GROUP BY, and a scan on the embedded engine."""

import argparse
from collections import Counter
from contextlib import closing, contextmanager
from functools import partial
from itertools import chain
from statistics import median
from tempfile import TemporaryDirectory
from time import perf_counter

import psycopg
from pgvector import Vector
from pgvector.psycopg import register_vector
from pymilvus import DataType, MilvusClient

from benchmarks.arena import replaying_milvus, take_turns
from benchmarks.contenders import SCAN_FIELDS
from benchmarks.recording import paper
from benchmarks.report import Target, memory_target, microseconds, print_machine, print_targets
from benchmarks.usage import cpu_seconds, peak_megabytes
from benchmarks.workload import HUNDRED, TABLE, TABLE_ROWS, search_number, sql
from tests.support.engine import running_engine
from tests.support.postgres import postgres
from tests.support.proxy import start_proxy

COLUMNS = """SELECT a.attname, format_type(a.atttypid, a.atttypmod)
    FROM pg_attribute a JOIN pg_class c ON c.oid = a.attrelid
    JOIN pg_namespace n ON n.oid = c.relnamespace
    WHERE n.nspname = 'public' AND c.relname = %s AND a.attnum BETWEEN 1 AND 3 ORDER BY a.attnum"""
SEARCH = sql(HUNDRED, "%(vector)b", "%(text)s", "%(year)s")
EMBEDDED_ROWS, PAGE_ROWS = 100_000, 16_384


def _medians(rounds, rows, *contenders):
    """Each contender is a timed function of the round's number, and what makes its rows alike."""

    def turn(fetch, comparable, number):
        started = perf_counter()
        answer = fetch(number)
        seconds = perf_counter() - started
        answer = comparable(answer)
        return seconds, [(len(answer), answer)]

    turns = {each[0].__name__: partial(turn, *each) for each in contenders}
    return map(median, take_turns(turns, rounds, rows).values())


def catalog(milvus):
    with (
        contextmanager(postgres.__wrapped__)() as address,
        psycopg.connect(address, autocommit=True) as real,
        start_proxy(milvus) as proxy,
        proxy.connect() as db,
    ):
        real.execute(f"CREATE TABLE {TABLE} (id bigint PRIMARY KEY, title varchar(200), year int)")

        def pgmilvus(_):
            return db.execute(COLUMNS, [TABLE], prepare=False).fetchall()

        def postgresql(_):
            return real.execute(COLUMNS, [TABLE], prepare=False).fetchall()

        ours, theirs = _medians(500, 3, (pgmilvus, list), (postgresql, list))
    figures = f"{microseconds(ours)} against {microseconds(theirs)}"
    yield Target(
        "Catalog query, ms beyond twice PostgreSQL's", figures, (ours - 2 * theirs) * 1e3, 1
    )


def grouped_search(milvus):
    rounds = 500
    searches = [search_number(number, HUNDRED) for number in range(rounds + 1)]
    values = [each._asdict() | {"vector": Vector(each.vector)} for each in searches]
    grouping = f"SELECT year, count(*) FROM ({SEARCH}) AS hits GROUP BY year"
    with start_proxy(milvus) as proxy, proxy.connect() as db:
        register_vector(db)

        def plain(number):
            return db.execute(SEARCH, values[number]).fetchall()

        def grouped(number):
            return db.execute(grouping, values[number]).fetchall()

        alone, around = _medians(
            rounds,
            HUNDRED.limit,
            (plain, lambda hits: sorted(year for *_, year in hits)),
            (grouped, lambda groups: sorted(Counter(dict(groups)).elements())),
        )
    figures = f"{microseconds(around)} against {microseconds(alone)}"
    yield Target("GROUP BY around a 100-hit search, ms added", figures, (around - alone) * 1e3, 3)


def grouped_scan(milvus):
    statement = f"SELECT year, count(*) FROM {TABLE} WHERE id < %s GROUP BY year"
    with start_proxy(milvus) as proxy, proxy.connect() as db:

        def turn(size, _):
            before = cpu_seconds(proxy)
            groups = db.execute(statement, [size]).fetchall()
            return cpu_seconds(proxy) - before, [(sum(count for _, count in groups), None)]

        def measure(size):
            [seconds] = take_turns({"GROUP BY": partial(turn, size)}, 3, size).values()
            return median(seconds), peak_megabytes(proxy)

        (few, small), (many, large) = measure(TABLE_ROWS // 10), measure(TABLE_ROWS)
    figures = f"{many * 1e3:.0f} ms against {few * 1e3:.0f} ms"
    yield Target("GROUP BY over 1 million rows, CPU against a tenth", figures, many / few, 12)
    yield memory_target("Its peak memory, against a tenth of the rows", small, large)


def _fill(sdk):
    schema = sdk.create_schema()
    schema.add_field("id", DataType.INT64, is_primary=True)
    schema.add_field("title", DataType.VARCHAR, max_length=200)
    schema.add_field("year", DataType.INT32)
    schema.add_field("dense", DataType.FLOAT_VECTOR, dim=2)
    indexes = sdk.prepare_index_params()
    indexes.add_index("dense", index_type="FLAT", metric_type="L2")
    sdk.create_collection(TABLE, schema=schema, index_params=indexes)
    sdk.insert(TABLE, [paper(key)[0] | {"dense": [key, 1.0]} for key in range(EMBEDDED_ROWS)])


def embedded_scan(_):
    """pymilvus reads with its iterator, as a server limits the rows of one query."""
    with (
        TemporaryDirectory() as folder,
        running_engine(folder) as engine,
        start_proxy(engine.uri) as proxy,
        proxy.connect() as db,
    ):
        sdk = MilvusClient(engine.uri)
        _fill(sdk)

        def pgmilvus(_):
            return db.execute(f"SELECT {', '.join(SCAN_FIELDS)} FROM {TABLE}").fetchall()

        def pymilvus(_):
            pages = sdk.query_iterator(TABLE, PAGE_ROWS, output_fields=SCAN_FIELDS)
            with closing(pages):
                rows = chain.from_iterable(iter(pages.next, []))
                return [(row["id"], row["title"], row["year"]) for row in rows]

        ours, theirs = _medians(2, EMBEDDED_ROWS, (pgmilvus, sorted), (pymilvus, sorted))
    figures = f"{ours:.2f} s against {theirs:.2f} s"
    yield Target("Scan of 100,000 rows, embedded, against pymilvus", figures, ours / theirs, 2)


CASES = {
    "catalog": catalog,
    "grouped-search": grouped_search,
    "grouped-scan": grouped_scan,
    "embedded-scan": embedded_scan,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", nargs="?", choices=CASES)
    chosen = parser.parse_args().case
    print_machine()
    print("\nAll but the embedded scan use a process that replays recorded answers.")
    with replaying_milvus([HUNDRED]) as milvus:
        cases = [CASES[chosen]] if chosen else CASES.values()
        print_targets([target for case in cases for target in case(milvus)])


if __name__ == "__main__":
    main()
