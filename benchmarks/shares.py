"""Whether the branches' shares add up to the fused score, on every query of a collection.

Usage: python -m benchmarks.shares FOLDER
"""

import argparse
import sys
from statistics import median
from tempfile import TemporaryDirectory
from time import perf_counter

from pymilvus import MilvusClient

from benchmarks.collection import Collection
from benchmarks.quality import load_through_sdk
from tests.support.engine import running_engine
from tests.support.proxy import start_proxy

TOLERANCE = 1e-5
SEARCH = """SELECT id, score{} FROM papers
    ORDER BY HYBRID (dense <=> %(vector)b LIMIT 100, sparse <?> %(text)s LIMIT 100)
    LIMIT 100 WITH ({})"""
RERANKERS = (
    "reranker = 'rrf'",
    "reranker = 'weighted', weights = '[0.6, 0.4]'",
    "reranker = 'weighted', weights = '[0.6, 0.4]', norm_score = false",
)


def measure(db, queries, reranker):
    """The plain and the explained search take turns at going first."""
    extras = {"plain": "", "explained": ", branch_share(1), branch_share(2)"}
    rows, seconds = {name: [] for name in extras}, {name: [] for name in extras}
    for number, query in enumerate(queries):
        for name in sorted(extras, reverse=bool(number % 2)):
            started = perf_counter()
            rows[name] += db.execute(SEARCH.format(extras[name], reranker), query, binary=True)
            seconds[name].append(perf_counter() - started)
    gap = max(abs(sum(shares) - score) for _, score, *shares in rows["explained"])
    same = [row[:2] for row in rows["explained"]] == rows["plain"]
    ratio = median(seconds["explained"]) / median(seconds["plain"])
    print(f"| `{reranker}` | {len(rows['plain'])} | {gap:.1e} | {same} | {ratio:.2f} |", flush=True)
    return same and gap <= TOLERANCE


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    collection = Collection(parser.parse_args().folder)
    with (
        TemporaryDirectory() as folder,
        running_engine(folder) as engine,
        start_proxy(engine.uri) as proxy,
        proxy.connect() as db,
    ):
        load_through_sdk(MilvusClient(engine.uri), collection)
        print("| Options | Rows | Largest gap | Same rows and scores | Time, to the plain search |")
        print("|---|---|---|---|---|")
        held = [measure(db, collection.queries, each) for each in RERANKERS]
    sys.exit(0 if all(held) else "The shares do not account for the scores.")


if __name__ == "__main__":
    main()
