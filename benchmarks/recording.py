"""A collection on the embedded engine, and the engine's replies about it."""

import random
from array import array

import grpc
from pymilvus import DataType, Function, FunctionType, MilvusClient
from pymilvus.grpc_gen import common_pb2, milvus_pb2

from benchmarks.workload import DIMENSION, FIRST_YEAR, TABLE, WORDS, search_number

SERVICE = milvus_pb2.DESCRIPTOR.services_by_name["MilvusService"]
_FIXED_REPLIES = (
    "Connect",
    "DescribeCollection",
    "DescribeIndex",
    "GetCollectionStatistics",
    "GetLoadState",
    "GetVersion",
    "ListAliases",
    "ListDatabases",
    "ShowCollections",
    "ShowPartitions",
)


def bare_method(uri, method):
    """A gRPC call from bytes to bytes."""
    options = [("grpc.max_receive_message_length", -1)]
    channel = grpc.insecure_channel(uri.removeprefix("http://"), options)
    return channel.unary_unary(f"/{SERVICE.full_name}/{method}")


def hybrid_request(search, outputs):
    request = milvus_pb2.HybridSearchRequest(collection_name=TABLE, output_fields=outputs)
    limit = search.shape.limit
    _add(request.rank_params, strategy="rrf", params='{"k":60}', limit=limit)
    for field, metric, kind, query in (
        ("dense", "COSINE", "FloatVector", array("f", search.vector).tobytes()),
        ("sparse", "BM25", "VarChar", search.text.encode()),
    ):
        group = common_pb2.PlaceholderGroup()
        group.placeholders.add(tag="$0", type=kind, values=[query])
        branch = request.requests.add(collection_name=TABLE, nq=1, dsl=f"year >= {search.year}")
        branch.placeholder_group = group.SerializeToString()
        _add(branch.search_params, anns_field=field, metric_type=metric, topk=limit, params="{}")
    return request.SerializeToString()


def _add(pairs, **values):
    for key, value in values.items():
        pairs.add(key=key, value=str(value))


def paper(key):
    words = random.Random(key).choices(WORDS, k=30)
    return {"id": key, "title": " ".join(words[:8]), "year": FIRST_YEAR + key % 25}, words


def _load(sdk, rows):
    schema = sdk.create_schema()
    schema.add_field("id", DataType.INT64, is_primary=True)
    schema.add_field("title", DataType.VARCHAR, max_length=200)
    schema.add_field("year", DataType.INT32)
    schema.add_field("body", DataType.VARCHAR, max_length=2000, enable_analyzer=True)
    schema.add_field("dense", DataType.FLOAT_VECTOR, dim=DIMENSION)
    schema.add_field("sparse", DataType.SPARSE_FLOAT_VECTOR)
    schema.add_function(Function("bm25", FunctionType.BM25, ["body"], ["sparse"]))
    indexes = sdk.prepare_index_params()
    indexes.add_index("dense", index_type="FLAT", metric_type="COSINE")
    indexes.add_index("sparse", index_type="SPARSE_INVERTED_INDEX", metric_type="BM25")
    sdk.create_collection(TABLE, schema=schema, index_params=indexes)
    papers = [
        row | {"body": " ".join(words), "dense": search_number(row["id"] * 50, None).vector}
        for row, words in map(paper, range(rows))
    ]
    sdk.insert(TABLE, papers)


def record(uri, shapes, replies_per_shape):
    """The replies: by method, and those to searches by shape and whether the key is a field."""
    sdk = MilvusClient(uri)
    _load(sdk, rows=max(shape.limit for shape in shapes) + 24)
    replies = {method: _ask(uri, method) for method in _FIXED_REPLIES}
    replies["Query"] = _ask(uri, "Query", expr="id >= 0", output_fields=["id", "title", "year"])
    send = bare_method(uri, "HybridSearch")
    for shape in shapes:
        searches = [search_number(number, shape) for number in range(replies_per_shape)]
        for key in ([], ["id"]):
            requests = [hybrid_request(each, key + shape.fields) for each in searches]
            replies[shape, bool(key)] = [send(each) for each in requests]
    sdk.close()
    return replies


def _ask(uri, method, **fields):
    request = getattr(milvus_pb2, SERVICE.methods_by_name[method].input_type.name)(**fields)
    if hasattr(request, "collection_name"):
        request.collection_name = TABLE
    return bare_method(uri, method)(request.SerializeToString())
