"""A blocking face on the async engine, and the collections that its tests read."""

import asyncio
from itertools import count

import numpy as np
import pytest
import uvloop
from pymilvus import DataType, Function, FunctionType

from proxy.catalog.metrics import Metric
from proxy.conditions.filters import ALWAYS
from proxy.milvus.engine import Engine
from proxy.milvus.requests import Branch, Count, Hybrid, Nearest, Scan, Source
from proxy.milvus.rerankers import Rrf
from proxy.milvus.rpc.channel import Endpoint
from tests.support.engine import TOKEN

_numbers = count()


class Table:
    """Builds and runs reads. Rows come back as tuples, with the score last if there is one."""

    def __init__(self, run, engine, name):
        self.run, self.engine, self.name = run, engine, name
        self.collection = run(engine.collection("default", name))

    def __getitem__(self, name):
        return next(field for field in self.collection.fields if field.name == name)

    def source(self, outputs=("id",), partitions=()):
        fields = tuple(self[each] if isinstance(each, str) else each for each in outputs)
        return Source(self.collection, partitions, fields)

    def branch(self, query, limit, where=ALWAYS, field=None, metric=None, zone=None, **options):
        column = self[field or ("words" if isinstance(query, str) else "v")]
        if isinstance(query, list | np.ndarray):
            query = np.asarray(query, "<f4").tobytes()
        metric = Metric(metric or column.index.metric)
        return Branch(column, metric, query, where, limit, options, zone)

    async def batches(self, request):
        return [batch async for batch in self.engine.read(request)]

    def read(self, request):
        return [
            row
            for batch in self.run(self.batches(request))
            for row in zip(*batch.columns, *([batch.scores] if batch.scores else []), strict=True)
        ]

    def scan(self, where=ALWAYS, limit=None, offset=0, **source):
        return self.read(Scan(self.source(**source), where, limit, offset))

    def count(self, where=ALWAYS, partitions=()):
        return self.read(Count(self.source((), partitions), where))[0][0]

    def nearest(self, branch, offset=0, **source):
        return self.read(Nearest(self.source(**source), branch, offset))

    def hybrid(self, *branches, ranker=None, limit=100, offset=0, digits=-1, group=None, **source):
        ranker = ranker or Rrf(60)
        return self.read(
            Hybrid(self.source(**source), branches, ranker, limit, offset, digits, group)
        )


@pytest.fixture(scope="module")
def run():
    with asyncio.Runner(loop_factory=uvloop.new_event_loop) as runner:
        yield runner.run


@pytest.fixture
def connect(run):
    engines = []

    def make(uri, **settings):
        engines.append(Engine(Endpoint(uri, TOKEN), **{"consistency": "Strong"} | settings))
        return engines[-1]

    yield make
    for engine in engines:
        run(engine.close())


@pytest.fixture
def on_engine(run, connect, milvus_uri):
    return lambda name, **settings: Table(run, connect(milvus_uri, **settings), name)


@pytest.fixture
def on_relay(run, connect, relay):
    relay.clear()
    yield lambda name, **settings: Table(run, connect(relay.uri, **settings), name)
    relay.clear()


@pytest.fixture(params=["on_engine", "on_relay"])
def on_either(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="module", params=[False, True], ids=["fresh", "flushed"])
def flushed(request):
    return request.param


@pytest.fixture(scope="module")
def create(sdk):
    """Make a collection of `id`, `v` and more fields. A `text` field gets BM25 in `words`."""
    names = set()

    def make(rows, *, flushed=False, metric="L2", index="FLAT", name=None, dynamic=False, **fields):
        name = name or f"engine_{next(_numbers)}"
        names.add(name)
        sdk.drop_collection(name)
        schema, indexes = (
            sdk.create_schema(enable_dynamic_field=dynamic),
            sdk.prepare_index_params(),
        )
        fields = {
            "id": {"datatype": DataType.INT64, "is_primary": True},
            "v": {"datatype": DataType.FLOAT_VECTOR, "dim": len(rows[0]["v"])},
        } | fields
        for field, kind in fields.items():
            schema.add_field(field, **(kind if isinstance(kind, dict) else {"datatype": kind}))
            if kind is DataType.SPARSE_FLOAT_VECTOR:
                indexes.add_index(field, "SPARSE_INVERTED_INDEX", metric_type="IP")
        if "text" in rows[0]:
            schema.add_field("text", DataType.VARCHAR, max_length=200, enable_analyzer=True)
            schema.add_field("words", DataType.SPARSE_FLOAT_VECTOR)
            schema.add_function(Function("bm25", FunctionType.BM25, ["text"], ["words"]))
            indexes.add_index("words", "SPARSE_INVERTED_INDEX", metric_type="BM25")
        if index:
            indexes.add_index("v", index, metric_type=metric)
        sdk.create_collection(name, schema=schema, consistency_level="Strong")
        if indexes:
            sdk.create_index(name, indexes, sync=False)
        sdk.load_collection(name)
        sdk.insert(name, rows)
        if flushed:  # loading builds the index at once; a flush alone does so in the background
            sdk.release_collection(name)
            sdk.flush(name)
            sdk.load_collection(name)
        return name

    yield make
    for name in names:
        sdk.drop_collection(name)
