"""Random writes, flushes, compactions, restarts and kills, compared with a plain Python model.

The model is a list of versions of the collection, one for each write. A read by the writer must
agree with the last. A read by another thread must agree with one version that was current at some
moment between its start and its end.
"""

import random
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace

import pytest
from pymilvus import AnnSearchRequest, DataType, RRFRanker

from tests.engine import calls, model
from tests.engine.calls import connect, field, text, vector
from tests.support.engine import embedded_only, running_engine

pytestmark = embedded_only

NAME = "machine"
LOG_BYTES = 40_000  # a large batch fills it, and so do a few dozen small ones
STEPS_IN_A_LIFE = 22
KEYS = 900
WORDS = [f"w{number}" for number in range(40)]
FREQUENCIES = [1 / rank for rank in range(1, len(WORDS) + 1)]
PARTITIONS = ["_default", "east", "west"]  # reads never name the last, which gets dropped
METRICS = {"grid": "L2", "signs": "IP", "angle": "COSINE", "words": "BM25"}
STORED = ["id", "stamp", "n", "tag", "text", "grid"]

FILTERS = {
    "": lambda row: True,
    "n < 50": lambda row: row["n"] < 50,
    "n in [3, 4, 77]": lambda row: row["n"] in (3, 4, 77),
    'tag == "red"': lambda row: row["tag"] == "red",
    'tag != "red" and n >= 30': lambda row: row["tag"] not in ("red", None) and row["n"] >= 30,
    "tag is null or n > 95": lambda row: row["tag"] is None or row["n"] > 95,
    'text_match(text, "w7 w20")': lambda row: bool({"w7", "w20"} & set(row["text"].split())),
}


def some_words(rng, least, most):
    return " ".join(rng.choices(WORDS, FREQUENCIES, k=rng.randint(least, most)))


def some_value(rng, column):
    if column == "words":
        return some_words(rng, 1, 4)
    if column == "angle":
        return [rng.gauss(0, 1) for _ in range(4)]
    return [float(rng.randint(-3, 3)) for _ in range(4)]  # exact sums, and many ties


@dataclass(frozen=True)
class Scope:
    """The rows that a call is about."""

    where: str = ""
    partition: str | None = None
    keys: tuple = ()

    @property
    def filter(self):
        parts = [self.where, "id in {keys}" if self.keys else ""]
        return " and ".join(f"({part})" for part in parts if part)

    @property
    def values(self):
        return {"keys": list(self.keys)} if self.keys else {}

    @property
    def options(self):
        partitions = [self.partition] if self.partition else None
        return {"partition_names": partitions, "filter_params": self.values}

    def of(self, rows):
        passes, keys = FILTERS[self.where], set(self.keys)
        partitions = [self.partition] if self.partition else PARTITIONS
        return {
            key: row
            for key, row in rows.items()
            if (not keys or key in keys) and row["in"] in partitions and passes(row)
        }


@dataclass(frozen=True)
class Count:
    scope: Scope

    def ask(self, client):
        return calls.count(client, NAME, self.scope.filter, **self.scope.options)

    def accepts(self, answer, rows):
        return answer == len(self.scope.of(rows))


@dataclass(frozen=True)
class Scan:
    scope: Scope
    limit: int = 16384
    offset: int = 0

    def ask(self, client):
        options = {"limit": self.limit, "offset": self.offset, **self.scope.options}
        return [dict(row) for row in client.query(NAME, self.scope.filter, STORED, **options)]

    def accepts(self, answer, rows):
        page = sorted(self.scope.of(rows))[self.offset :][: self.limit]
        return answer == [{column: rows[key][column] for column in STORED} for key in page]


def _stamped(hits):
    return [(hit["id"], hit["distance"], hit["entity"]["stamp"]) for hit in hits]


def _are_current(hits, rows):
    return all(key in rows and rows[key]["stamp"] == stamp for key, _, stamp in hits)


@dataclass(frozen=True)
class Search:
    scope: Scope
    column: str
    query: object
    limit: int

    def ask(self, client):
        options = {"anns_field": self.column, **self.scope.options}
        hits = client.search(
            NAME, [self.query], self.scope.filter, self.limit, ["stamp"], **options
        )
        return _stamped(hits[0])

    def ranking(self, rows):
        metric, allowed = METRICS[self.column], self.scope.of(rows)
        if metric == "BM25":
            texts, query = (
                {key: row["text"].split() for key, row in rows.items()},
                self.query.split(),
            )
            scores = {key: s for key, s in model.bm25(texts, query).items() if key in allowed}
            causes = {key: (len(texts[key]), *map(texts[key].count, query)) for key in scores}
        else:
            measure = model.MEASURES[metric]
            causes = scores = {k: measure(self.query, r[self.column]) for k, r in allowed.items()}
        return model.Ranking(scores, causes, metric, self.limit)

    def accepts(self, answer, rows):
        return _are_current(answer, rows) and self.ranking(rows).accepts([h[:2] for h in answer])


@dataclass(frozen=True)
class Hybrid:
    branches: tuple  # of searches in one partition, or in all
    limit: int

    def ask(self, client):
        requests = [
            AnnSearchRequest([b.query], b.column, {}, b.limit, b.scope.filter, b.scope.values)
            for b in self.branches
        ]
        partitions = self.branches[0].scope.options["partition_names"]
        hits = client.hybrid_search(
            NAME, requests, RRFRanker(), self.limit, ["stamp"], partition_names=partitions
        )
        return _stamped(hits[0])

    def accepts(self, answer, rows):
        rankings = [branch.ranking(rows) for branch in self.branches]
        if not _are_current(answer, rows):
            return False
        if not all(ranking.is_certain for ranking in rankings):
            return bool(answer)
        fusion = model.fused([ranking.keys for ranking in rankings], self.limit)
        return fusion.accepts([hit[:2] for hit in answer])


class Machine:
    def __init__(self, seed, key_of):
        self.rng, self.client = random.Random(seed), None
        self.all_keys = [key_of(number) for number in range(KEYS)]
        self.versions, self.acknowledged = [{}], 0
        self.history, self.stamp, self.reads_beside_writes = [], 0, 0

    @property
    def rows(self):
        return self.versions[-1]

    def create(self, key):
        calls.create(
            self.client,
            NAME,
            key=key,
            stamp=field(DataType.INT64),
            n=field(DataType.INT32),
            tag=field(DataType.VARCHAR, max_length=8, nullable=True),
            text=text(),
            grid=vector(4, "L2", "HNSW"),
            signs=vector(4, "IP", "FLAT"),
            angle=vector(4, "COSINE", "AUTOINDEX"),
        )
        for partition in PARTITIONS[1:]:
            self.client.create_partition(NAME, partition)

    # Writes

    @contextmanager
    def becoming(self, rows):
        self.versions.append(rows)
        yield
        self.acknowledged += 1

    def without(self, gone):
        return self.becoming({key: row for key, row in self.rows.items() if key not in gone})

    def some_keys(self, among, size=None):
        size = size or self.rng.choice([1, 1, 1, 2, 5, 20, 80, 300])
        return self.rng.sample(list(among), min(size, len(among)))

    def new_row(self, key):
        rng = self.rng
        self.stamp += 1
        return {
            "id": key,
            "stamp": self.stamp,
            "n": rng.randrange(100),
            "tag": rng.choice(["red", "green", "blue", None]),
            "text": some_words(rng, 0, 12),
            **{column: some_value(rng, column) for column in ("grid", "signs", "angle")},
        }

    def write(self, call, batch, partition, **options):
        written = {r["id"]: self.rows.get(r["id"], {}) | r | {"in": partition} for r in batch}
        if batch:
            with self.becoming(self.rows | written):
                call(NAME, batch, partition_name=partition, **options)

    def insert(self, size=None):
        free = [key for key in self.all_keys if key not in self.rows]
        batch = [self.new_row(key) for key in self.some_keys(free, size)]
        self.write(self.client.insert, batch, self.rng.choice(PARTITIONS))

    def upsert(self, size=None):
        """Of new keys and of old ones, which may move to another partition."""
        among = self.rng.choice([self.all_keys, self.rows or self.all_keys])
        batch = [self.new_row(key) for key in self.some_keys(among, size)]
        self.write(self.client.upsert, batch, self.rng.choice(PARTITIONS))

    def update_some_columns(self):
        partition = self.rng.choice(PARTITIONS)
        columns = ["id", "stamp", self.rng.choice(["n", "text", "grid"])]
        rows = map(self.new_row, self.some_keys(Scope(partition=partition).of(self.rows)))
        batch = [{column: row[column] for column in columns} for row in rows]
        self.write(self.client.upsert, batch, partition, partial_update=True)

    def delete(self, scope):
        with self.without(scope.of(self.rows)):
            self.client.delete(
                NAME,
                filter=scope.filter,
                filter_params=scope.values,
                partition_name=scope.partition,
            )

    def delete_by_key(self):
        keys = self.some_keys(self.rng.choice([self.all_keys, self.rows or self.all_keys]))
        self.delete(Scope("", self.rng.choice([None, None, *PARTITIONS]), tuple(keys)))

    def delete_by_filter(self):
        self.delete(Scope(self.rng.choice(list(FILTERS)[1:]), self.rng.choice([None, *PARTITIONS])))

    def drop_partition(self):
        """In between, its rows are out of sight but still count in BM25's statistics."""
        gone = Scope(partition="west").of(self.rows)
        with self.becoming(self.rows | {key: row | {"in": None} for key, row in gone.items()}):
            self.client.release_partitions(NAME, ["west"])
        with self.without(gone):
            self.client.drop_partition(NAME, "west")
        self.client.create_partition(NAME, "west")

    def truncate(self):
        with self.becoming({}):
            self.client.truncate_collection(NAME)

    def flush(self):
        self.client.flush(NAME)

    def compact(self):
        self.client.compact(NAME)

    # Reads

    def some_scope(self, rng):
        keys = rng.sample(self.all_keys, rng.choice([0, 0, 0, 0, 3, 100]))
        where = rng.choice(["", rng.choice(list(FILTERS))])
        return Scope(where, rng.choice([None, None, None, *PARTITIONS[:2]]), tuple(keys))

    def some_questions(self, rng):
        """One of each kind."""

        def search(column):
            limit = rng.choice([1, 10, 10, 40])
            return Search(self.some_scope(rng), column, some_value(rng, column), limit)

        dense = [column for column in METRICS if column != "words"]
        one, other = search("words"), search(rng.choice(dense))
        other = replace(other, scope=replace(other.scope, partition=one.scope.partition))
        return [
            Count(self.some_scope(rng)),
            Scan(self.some_scope(rng), rng.choice([1, 10, 200]), rng.choice([0, 0, 7])),
            search("words"),
            search(rng.choice(dense)),
            Hybrid((one, other), rng.choice([5, 30])),
        ]

    def check(self, *more):
        for question in *more, *self.some_questions(self.rng):
            answer = question.ask(self.client)
            assert question.accepts(answer, self.rows), (question, answer, self.history)

    def check_every_row(self):
        self.check(*(Scan(Scope(partition=partition)) for partition in PARTITIONS), Count(Scope()))

    def read_until(self, stop, uri, rng):
        reads = []
        with connect(uri) as client:
            while not stop.is_set():
                for question in self.some_questions(rng):
                    first = self.acknowledged
                    answer = question.ask(client)
                    reads.append((question, answer, self.versions[first:]))
                    stop.wait(0.01)
        return reads

    @contextmanager
    def read_by_others(self, uri):
        stop = threading.Event()
        with ThreadPoolExecutor() as pool:
            rngs = [random.Random(self.rng.random()) for _ in range(2)]
            readers = [pool.submit(self.read_until, stop, uri, rng) for rng in rngs]
            try:
                yield
            finally:
                stop.set()
        for question, answer, versions in (read for each in readers for read in each.result()):
            is_right = any(question.accepts(answer, rows) for rows in versions)
            assert is_right, (question, answer, self.history)
            self.reads_beside_writes += len(versions) > 1

    # Runs

    def step(self, action):
        self.history.append(action.__name__)
        action()

    def live(self, uri, must):
        """Random steps from a start of the engine to its end, with `must` among them."""
        weights = {
            self.insert: 6,
            self.upsert: 6,
            self.update_some_columns: 2,
            self.delete_by_key: 3,
            self.delete_by_filter: 2,
            self.flush: 3,
            self.compact: 1,
            self.drop_partition: 0.5,
        }
        actions = self.rng.choices(list(weights), list(weights.values()), k=STEPS_IN_A_LIFE)
        actions.insert(self.rng.randrange(len(actions)), must)
        self.check_every_row()
        with self.read_by_others(uri):
            for action in actions:
                self.step(action)
                self.check()
        self.check_every_row()
        # The end comes during an automatic flush, and with writes that are only in the log.
        self.upsert(400)
        self.delete_by_key()
        self.upsert(3)


def varchar_key(number):
    """Their order is not that of the numbers, nor that of any language."""
    return f"{['k', 'K', 'é', '鍵', 'a b', ''][number % 6]}{number}"


@pytest.mark.parametrize(
    ("seed", "key", "key_of"),
    [
        (1, field(DataType.INT64), lambda number: (number - 300) * 10**16 + number),
        (2, field(DataType.VARCHAR, max_length=16), varchar_key),
    ],
    ids=["int", "varchar"],
)
def test_every_read_agrees_with_the_model(tmp_path, seed, key, key_of):
    machine = Machine(seed, key_of)
    starts = [
        [machine.compact, machine.drop_partition],  # a kill lies between the lives of one start
        [machine.truncate, machine.compact],
        [],
    ]
    for lives in starts:
        with running_engine(tmp_path, MILVUS_LITE_WAL_SIZE_LIMIT_BYTES=str(LOG_BYTES)) as engine:
            machine.history.append("START")
            for number, must in enumerate(lives):
                if number:
                    machine.history.append("KILL")
                    engine.kill()
                with connect(engine.uri) as machine.client:
                    if not machine.stamp:
                        machine.create(key)
                    machine.live(engine.uri, must)
            if not lives:
                with connect(engine.uri) as machine.client:
                    machine.check_every_row()
    assert machine.reads_beside_writes > 10
    assert max(map(len, machine.versions)) > 400
