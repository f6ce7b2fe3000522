"""Short forms of pymilvus's calls."""

from contextlib import closing, contextmanager

import pytest
from pymilvus import DataType, Function, FunctionType, MilvusClient, MilvusException

from tests.engine.model import best_first
from tests.support.engine import running_engine


def connect(uri):
    """A client with a connection of its own, as a context manager."""
    return closing(MilvusClient(uri, dedicated=True))


@contextmanager
def serving(folder, **environment):
    """Start an engine, and yield it with a client."""
    with running_engine(folder, **environment) as engine, connect(engine.uri) as client:
        yield engine, client


def field(datatype, **options):
    return {"datatype": datatype, **options}


def text(analyzer=None, **options):
    """An analyzed field. With the name `text`, it gets a BM25 field `words`."""
    if analyzer is not None:
        options["analyzer_params"] = analyzer
    return field(
        DataType.VARCHAR, max_length=1000, enable_analyzer=True, enable_match=True, **options
    )


def vector(dim=2, metric="L2", index="FLAT", datatype=DataType.FLOAT_VECTOR, **options):
    return field(datatype, dim=dim, index={"index_type": index, "metric_type": metric}, **options)


def create(client, name, *, key=None, dynamic=False, bm25=None, load=True, **fields):
    """Make a collection with the key `id`, and index it."""
    schema = client.create_schema(enable_dynamic_field=dynamic)
    indexes = client.prepare_index_params()
    schema.add_field("id", is_primary=True, **(key or field(DataType.INT64)))
    for label, options in fields.items():
        schema.add_field(label, **{k: v for k, v in options.items() if k != "index"})
        if "index" in options:
            indexes.add_index(label, **options["index"])
    if "text" in fields:
        schema.add_field("words", DataType.SPARSE_FLOAT_VECTOR)
        schema.add_function(Function("bm25", FunctionType.BM25, ["text"], ["words"]))
        indexes.add_index("words", "SPARSE_INVERTED_INDEX", metric_type="BM25", params=bm25 or {})
    client.create_collection(name, schema=schema, consistency_level="Strong")
    client.create_index(name, indexes, sync=False)  # else pymilvus sleeps for each
    if load:
        client.load_collection(name)


def scan(client, name, *fields, where="", **options):
    rows = client.query(name, where, list(fields or ["id"]), limit=16384, **options)
    return [dict(row) for row in rows]


def keys(client, name, where="", **options):
    return [row["id"] for row in scan(client, name, where=where, **options)]


def count(client, name, where="", **options):
    return client.query(name, where, ["count(*)"], **options)[0]["count(*)"]


def pairs(hits):
    return [(hit["id"], hit["distance"]) for hit in hits]


def search(client, name, column, query, limit=10, **options):
    """Pairs of key and score."""
    return pairs(client.search(name, [query], anns_field=column, limit=limit, **options)[0])


def assert_ranked(hits, scores, metric="BM25"):
    """The hits are all the rows that have a score, in order and with those scores."""
    assert [key for key, _ in hits] == best_first(scores, metric)
    assert dict(hits) == pytest.approx(scores, rel=1e-5, abs=1e-6)


@contextmanager
def failing(code):
    with pytest.raises(MilvusException) as caught:
        yield caught
    assert caught.value.code == code, caught.value.message
