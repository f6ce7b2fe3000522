"""The contenders of the embedded benchmark. A hit is a key, a title, a year and a score."""

import os
from contextlib import contextmanager
from tempfile import TemporaryDirectory

# LanceDB reads this on import. Else each hybrid search with a column list logs two warnings.
os.environ.setdefault("LANCEDB_LOG", "error")
import lancedb
import pyarrow as pa
from lancedb.index import FTS
from lancedb.rerankers import RRFReranker
from pgvector.psycopg import register_vector

from benchmarks.corpus import CANDIDATES, DIMENSION, LIMIT, RRF_K, SINCE, Row
from tests.support.proxy import start_proxy

CREATE = f"""CREATE TABLE papers (
    id bigint PRIMARY KEY, title text NOT NULL, body text NOT NULL, year int NOT NULL,
    dense vector({DIMENSION}), sparse sparsevec GENERATED ALWAYS AS (bm25(body)) STORED)"""
COPY = "COPY papers (id, title, body, year, dense) FROM STDIN BINARY"
INSERT = "INSERT INTO papers (id, title, body, year, dense) VALUES (%s, %s, %s, %s, %b)"
HYBRID = f"""SELECT id, title, year, score FROM papers
    ORDER BY HYBRID (dense <=> %b LIMIT {CANDIDATES}, sparse <?> %s LIMIT {CANDIDATES})
    LIMIT {LIMIT} WITH (reranker = 'rrf', k = {RRF_K})"""
NEAREST = f"""SELECT id, title, year, score FROM papers WHERE year >= %s
    ORDER BY dense <=> %b LIMIT {LIMIT}"""
COLUMNS = ["id", "title", "year"]


class Pgmilvus:
    """A psycopg connection to a proxy with default settings, on its embedded engine."""

    name = "pgmilvus"

    def __init__(self, corpus, proxy, db):
        self.corpus, self.proxy, self._db = corpus, proxy, db

    @classmethod
    @contextmanager
    def empty(cls, corpus):
        with (
            TemporaryDirectory() as folder,
            start_proxy(f"{folder}/pgmilvus.db") as proxy,
            proxy.connect() as db,
        ):
            register_vector(db)
            yield cls(corpus, proxy, db)

    def load(self):
        self._db.execute(CREATE)
        with self._db.cursor() as cursor, cursor.copy(COPY) as copy:
            copy.set_types(["int8", "text", "text", "int4", "vector"])
            for key in range(self.corpus.size):
                copy.write_row(self.corpus.row(key))

    def write(self, row):
        self._db.execute(INSERT, row)

    def hybrid(self, query):
        return self._db.execute(HYBRID, query).fetchall()

    def nearest(self, query):
        return self._db.execute(NEAREST, [SINCE, query.vector]).fetchall()

    def lookup(self, key):
        return self._db.execute(
            "SELECT id, title, year FROM papers WHERE id = %s", [key]
        ).fetchall()

    def first_rows(self):
        return self._db.execute(f"SELECT id, title, year FROM papers LIMIT {LIMIT}").fetchall()


def _arrow(keys, titles, bodies, years, vectors):
    dense = pa.FixedSizeListArray.from_arrays(vectors.reshape(-1), DIMENSION)
    return pa.table([keys, titles, bodies, pa.array(years, pa.int32()), dense], Row._fields)


def _hits(table, score):
    return list(zip(*table.select([*COLUMNS, score]).to_pydict().values(), strict=True))


class LanceDb:
    """LanceDB in this process, with its native text index and no vector index."""

    name = "LanceDB"

    def __init__(self, corpus, folder):
        self._db, self._table = lancedb.connect(folder), None
        self._reranker = RRFReranker(RRF_K)
        # Its users often hold Arrow data already, so the conversion is not part of its load.
        columns = range(corpus.size), corpus.titles, corpus.bodies, corpus.years, corpus.vectors
        self._rows = _arrow(*(each[: corpus.size] for each in columns))

    @classmethod
    @contextmanager
    def empty(cls, corpus):
        with TemporaryDirectory() as folder:
            yield cls(corpus, folder)

    def load(self):
        self._table = self._db.create_table("papers", self._rows)
        # pgmilvus's default analyzer neither stems nor drops words, so LanceDB is spared that too.
        self._table.create_index("body", config=FTS(stem=False, remove_stop_words=False))

    def write(self, row):
        self._table.add(_arrow([row.id], [row.title], [row.body], [row.year], row.dense))

    def hybrid(self, query):
        search = self._table.search(
            query_type="hybrid", vector_column_name="dense", fts_columns="body"
        )
        search = search.vector(query.vector).text(query.text).distance_type("cosine")
        # LanceDB has one limit, for each branch and for the fused list.
        fused = search.rerank(self._reranker).select(COLUMNS).limit(CANDIDATES).to_arrow()
        return _hits(fused.slice(0, LIMIT), "_relevance_score")

    def nearest(self, query):
        search = self._table.search(query.vector, "dense").distance_type("cosine")
        search = search.where(f"year >= {SINCE}", prefilter=True)
        return _hits(search.select([*COLUMNS, "_distance"]).limit(LIMIT).to_arrow(), "_distance")
