"""Retrieval quality and latency through the proxy, beside pymilvus on the same embedded engine.

Usage: python -m benchmarks.quality FOLDER [--load sql|sdk|text] [--analyzer NAME]
"""

import argparse
import csv
import subprocess
import sys
from contextlib import closing
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from time import perf_counter

from pymilvus import AnnSearchRequest, DataType, Function, FunctionType, MilvusClient, RRFRanker

from benchmarks.collection import Collection, body
from benchmarks.prepare import MODEL
from tests.support.engine import running_engine
from tests.support.proxy import start_proxy

TABLE = """CREATE TABLE papers (
    id bigserial PRIMARY KEY, title text NOT NULL, body text NOT NULL, year int, meta jsonb,
    dense {dense},
    sparse sparsevec GENERATED ALWAYS AS (bm25({bm25})) STORED
)"""
ANALYZERS = "default", "standard", "english"
SQL = {
    "dense": "SELECT id, score FROM papers ORDER BY dense <=> %(vector)b LIMIT 10",
    "BM25": "SELECT id, score FROM papers ORDER BY sparse <?> %(text)s LIMIT 10",
    "hybrid, RRF": """SELECT id, score FROM papers
        ORDER BY HYBRID (dense <=> %(vector)b LIMIT 100, sparse <?> %(text)s LIMIT 100)
        LIMIT 10 WITH (reranker = 'rrf')""",
}


def model_flags(folder):
    (folder / "models.toml").write_text(f'[models.minilm]\nrepository = "{MODEL}"\n')
    return "--config", str(folder / "models.toml")


def load_through_sdk(sdk, collection, analyzer="default"):
    """The default analyzer is Milvus's here, which need not be the one that SQL chooses."""
    named = {} if analyzer == "default" else {"analyzer_params": {"type": analyzer}}
    schema = sdk.create_schema()
    schema.add_field("id", DataType.INT64, is_primary=True)
    schema.add_field("body", DataType.VARCHAR, max_length=65_535, enable_analyzer=True, **named)
    schema.add_field("dense", DataType.FLOAT_VECTOR, dim=collection.dimension)
    schema.add_field("sparse", DataType.SPARSE_FLOAT_VECTOR)
    schema.add_function(Function("bm25", FunctionType.BM25, ["body"], ["sparse"]))
    indexes = sdk.prepare_index_params()
    indexes.add_index("dense", index_type="FLAT", metric_type="COSINE")
    indexes.add_index("sparse", index_type="SPARSE_INVERTED_INDEX", metric_type="BM25")
    sdk.create_collection("papers", schema=schema, index_params=indexes)
    rows = [
        {"id": int(each["id"]), "body": body(each), "dense": each["vector"]}
        for each in collection.documents
    ]
    sdk.insert("papers", rows)


def load_through_psql(proxy, collection, folder, analyzer, *, embed):
    """The body holds the title too, as Milvus computes BM25 from one column."""
    columns, dense = ["id", "title", "body"], f"vector({collection.dimension})"
    if embed:
        dense += " GENERATED ALWAYS AS (embed(body)) STORED"
    else:
        columns.append("dense")
    bm25 = "body" if analyzer == "default" else f"body, '{analyzer}'"
    with (folder / "papers.csv").open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, columns, extrasaction="ignore")
        writer.writeheader()
        for each in collection.documents:
            writer.writerow(each | {"body": body(each), "dense": each["vector"]})
    copy = f"\\copy papers ({', '.join(columns)}) FROM 'papers.csv' CSV HEADER"
    commands = [f"--command={each}" for each in (TABLE.format(dense=dense, bm25=bm25), copy)]
    psql = ["psql", "-Xq", "--set=ON_ERROR_STOP=1", proxy.url, *commands]
    subprocess.run(psql, cwd=folder, check=True)


def search_through_sdk(sdk, search, query):
    branches = {"dense": ("dense", query["vector"]), "BM25": ("sparse", query["text"])}
    if search in branches:
        field, value = branches[search]
        hits = sdk.search("papers", [value], anns_field=field, limit=10, output_fields=["id"])
    else:
        requests = [AnnSearchRequest([value], field, {}, 100) for field, value in branches.values()]
        hits = sdk.hybrid_search("papers", requests, RRFRanker(60), 10, output_fields=["id"])
    return [hit["id"] for hit in hits[0]]


def compare(collection, search, sdk, db):
    """The two take turns at going first."""
    contenders = {
        "proxy": lambda query: [key for key, _ in db.execute(SQL[search], query, binary=True)],
        "sdk": lambda query: search_through_sdk(sdk, search, query),
    }
    rankings, seconds = {"proxy": [], "sdk": []}, {"proxy": [], "sdk": []}
    for number, query in enumerate(collection.queries):
        for name in sorted(contenders, reverse=bool(number % 2)):
            started = perf_counter()
            rankings[name].append(contenders[name](query))
            seconds[name].append(perf_counter() - started)
    same = sum(ours == theirs for ours, theirs in zip(*rankings.values(), strict=True))
    ours, theirs = (median(each) * 1000 for each in seconds.values())
    print(
        f"| {search} | {collection.ndcg(rankings['proxy']):.4f} | {same} of {len(rankings['sdk'])} "
        f"| {ours:.1f} | {theirs:.1f} | {ours / theirs:.2f} |"
    )
    return same == len(collection.queries)


def search_by_text(collection, search, db):
    sql, rankings, seconds = SQL[search].replace("%(vector)b", "%(text)s"), [], []
    for query in collection.queries:
        started = perf_counter()
        rankings.append([key for key, _ in db.execute(sql, query, binary=True)])
        seconds.append(perf_counter() - started)
    print(f"| {search} | {collection.ndcg(rankings):.4f} | {median(seconds) * 1000:.1f} |")


def report(collection, sdk, db, *, by_text):
    """Whether the proxy and pymilvus agreed, wherever they were compared."""
    if by_text:
        print("| Search | nDCG@10 | Proxy with embedding, ms |\n|---|---|---|")
        for search in SQL:
            search_by_text(collection, search, db)
        return True
    print("| Search | nDCG@10 | Same top 10 | Proxy, ms | pymilvus, ms | Ratio |")
    print("|---|---|---|---|---|---|")
    agreed = [compare(collection, search, sdk, db) for search in SQL]
    return all(agreed)


def measure(collection, load, analyzer):
    """Loads a new engine and reports on it. Returns whether the proxy and pymilvus agreed."""
    by_text = load == "text"
    with (
        TemporaryDirectory() as folder,
        running_engine(Path(folder, "milvus.db")) as engine,
        start_proxy(engine.uri, *(model_flags(Path(folder)) if by_text else ())) as proxy,
        proxy.connect() as db,
        closing(MilvusClient(engine.uri)) as sdk,
    ):
        print(f"### The {analyzer} analyzer\n")
        started = perf_counter()
        if load == "sdk":
            load_through_sdk(sdk, collection, analyzer)
        else:
            load_through_psql(proxy, collection, Path(folder), analyzer, embed=by_text)
        print(f"Loaded {len(collection.documents)} rows in {perf_counter() - started:.0f} s.\n")
        agreed = report(collection, sdk, db, by_text=by_text)
        kilobytes = subprocess.check_output(["ps", "-o", "rss=", "-p", str(proxy.process.pid)])
        print(f"\nThe proxy process holds {int(kilobytes) // 1024} MB.\n", flush=True)
    return agreed


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument(
        "--load",
        choices=("sql", "sdk", "text"),
        default="sql",
        help="vectors through psql, vectors through pymilvus, or raw text that the proxy embeds",
    )
    parser.add_argument("--analyzer", choices=ANALYZERS, help="only this one")
    arguments = parser.parse_args()
    collection = Collection(arguments.folder)
    analyzers = [arguments.analyzer] if arguments.analyzer else ANALYZERS
    agreed = [measure(collection, arguments.load, each) for each in analyzers]
    sys.exit(0 if all(agreed) else "The proxy and pymilvus disagree.")


if __name__ == "__main__":
    main()
