"""The ways of making a search. Each starts from a list of floats and ends with a list of tuples.

Drivers are imported where they are used: a contender's process, or its venv, has only its own.
"""

import struct
from functools import cache

from benchmarks.optional import Unavailable
from benchmarks.workload import DIMENSION, TABLE, TEN, search_number, sql

SCAN_FIELDS = ["id", "title", "year"]
SCAN = f"SELECT {', '.join(SCAN_FIELDS)} FROM {TABLE} WHERE id < $1"
LARGEST_PAGE = 16_384


class Contender:
    """Only `search` and `scan` are timed. They and `connect` may be coroutines."""

    def __init__(self, address):
        self.address = address

    def before(self, search):
        return search

    def after(self, answer):
        return answer

    def close(self):
        self.client.close()


def _sdk_arguments(search, request_type, ranker):
    limit, where = search.shape.limit, {"expr": "year >= {y}", "expr_params": {"y": search.year}}
    dense = request_type([search.vector], "dense", {}, limit, **where)
    words = request_type([search.text], "sparse", {}, limit, **where)
    return TABLE, [dense, words], ranker, limit, search.shape.fields


def _sdk_rows(result, shape):
    """The quickest way found: `hit["title"]` would go through Python code and a KeyError."""
    hits = result[0]
    entities = [dict.get(hit, "entity") for hit in hits]
    columns = [[entity[name] for entity in entities] for name in shape.fields]
    return list(zip(hits.ids, hits.distances, *columns, strict=True))


class Sdk(Contender):
    client_type = "MilvusClient"

    def connect(self):
        import pymilvus

        self.client = getattr(pymilvus, self.client_type)(self.address)
        self.fixed = pymilvus.AnnSearchRequest, pymilvus.RRFRanker(60)

    def search(self, search):
        result = self.client.hybrid_search(*_sdk_arguments(search, *self.fixed))
        return _sdk_rows(result, search.shape)

    def scan(self, size):
        pages = self.client.query_iterator(
            TABLE, LARGEST_PAGE, filter=f"id < {size}", output_fields=SCAN_FIELDS
        )
        rows = []
        while page := pages.next():
            rows += [(row["id"], row["title"], row["year"]) for row in page]
        pages.close()
        return rows


class AsyncSdk(Sdk):
    client_type = "AsyncMilvusClient"

    async def search(self, search):
        result = await self.client.hybrid_search(*_sdk_arguments(search, *self.fixed))
        return _sdk_rows(result, search.shape)

    async def close(self):
        await self.client.close()


class BareGrpc(Contender):
    """The floor: ready bytes go out, and the reply is decoded after the clock has stopped."""

    def connect(self):
        from benchmarks import recording

        self.recording = recording
        self.search = recording.bare_method(self.address, "HybridSearch")

    def before(self, search):
        self.fields = search.shape.fields
        return self.recording.hybrid_request(search, self.fields)

    def after(self, answer):
        hits = self.recording.milvus_pb2.SearchResults.FromString(answer).results
        columns = {each.field_name: _values(each) for each in hits.fields_data}
        fields = [columns[name] for name in self.fields]
        return list(zip(hits.ids.int_id.data, hits.scores, *fields, strict=True))

    def close(self):
        del self.search


def _values(column):
    if size := column.vectors.dim:
        numbers = column.vectors.float_vector.data
        return [numbers[start : start + size] for start in range(0, len(numbers), size)]
    return getattr(column.scalars, column.scalars.WhichOneof("data")).data


class Prepared(Contender):
    """asyncpg prepares a statement on its first use. Vectors travel in pgvector's binary form."""

    statement = staticmethod(cache(sql))

    async def connect(self):
        import asyncpg
        from pgvector.asyncpg import register_vector

        self.client = await asyncpg.connect(self.address, ssl=False)
        await register_vector(self.client)

    async def search(self, search):
        return list(map(tuple, await self.client.fetch(self.statement(search.shape), *search[1:])))

    async def scan(self, size):
        return list(map(tuple, await self.client.fetch(SCAN, size)))

    async def close(self):
        await self.client.close()


class PlainList(Prepared):
    """asyncpg without pgvector's adapter: it sends the list as a binary array."""

    statement = staticmethod(cache(lambda shape: sql(shape, "$1::float4[]")))


class Float4Binary(Contender):
    """A prepared statement on libpq, with the vector as an array. Writing the array is timed.

    This stands for drivers that write one quickly, as JDBC does. Python's take long over it.
    """

    array, is_binary = "float4[]", True
    oid, code = 700, "f"

    def connect(self):
        from psycopg import pq
        from psycopg.adapt import Transformer

        address = f"{self.address}?sslmode=disable&gssencmode=disable"
        self.client, self.reader = pq.PGconn.connect(address.encode()), Transformer()
        self.prepared = None
        self.pack = struct.Struct(">5i" + f"i{self.code}" * DIMENSION).pack
        self.cells = [1, 0, self.oid, DIMENSION, 1, *[struct.calcsize(self.code)] * 2 * DIMENSION]

    def before(self, search):
        if search.shape != self.prepared:
            self.client.prepare(b"", sql(search.shape, f"$1::{self.array}").encode())
            self.prepared = search.shape
        return search

    def write(self, vector):
        self.cells[6::2] = vector
        return self.pack(*self.cells)

    def search(self, search):
        values = self.write(search.vector), search.text.encode(), b"%d" % search.year
        result = self.client.exec_prepared(b"", values, [self.is_binary, 0, 0], result_format=1)
        self.reader.set_pgresult(result)
        return self.reader.load_rows(0, result.ntuples, tuple)

    def close(self):
        self.client.finish()


class Float8Binary(Float4Binary):
    array, oid, code = "float8[]", 701, "d"


class Float4Text(Float4Binary):
    is_binary = False

    def connect(self):
        import orjson

        super().connect()
        self.write = lambda vector: b"{%b}" % orjson.dumps(vector)[1:-1]


class Float8Text(Float4Text):
    array = "float8[]"


class Inlined(Contender):
    """A simple query. Writing the values as text is timed, as the SDK's packing of them is."""

    statement = staticmethod(cache(lambda shape: sql(shape, "%(v)s", "%(t)s", "%(y)s")))

    def connect(self):
        import orjson
        import psycopg2

        self.client = psycopg2.connect(self.address, sslmode="disable", gssencmode="disable")
        self.client.autocommit = True
        self.cursor, self.write = self.client.cursor(), orjson.dumps

    def search(self, search):
        values = {"v": self.write(search.vector).decode(), "t": search.text, "y": search.year}
        self.cursor.execute(self.statement(search.shape), values)
        return self.cursor.fetchall()


class Connecting(Inlined):
    """A new connection for each search."""

    def search(self, search):
        self.connect()
        return super().search(search)

    def after(self, answer):
        self.close()
        return answer


class Milvusql(Contender):
    """It has no LIMIT for a branch, and gives each the outer one. So do all the others here."""

    def connect(self):
        import milvusql

        self.client = milvusql.connect(uri=self.address)
        self.cursor = self.client.cursor()
        try:
            self.search(self.before(search_number(0, TEN)))
        except milvusql.ProgrammingError as error:
            refusal = str(error).partition(". Line")[0]
            raise Unavailable(f"it cannot state a BM25 branch (`{refusal}`)") from None

    def before(self, search):
        statement = (
            f"SELECT id, distance, {', '.join(search.shape.fields)} FROM {TABLE} "
            "WHERE year >= :year HYBRID SEARCH (dense <=> :vector, BM25_SCORE(sparse, :text)) "
            f"RERANK RRF(k=60) LIMIT {search.shape.limit}"
        )
        return statement, {"vector": search.vector, "text": search.text, "year": search.year}

    def search(self, arguments):
        self.cursor.execute(*arguments)
        return self.cursor.fetchall()
