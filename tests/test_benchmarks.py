"""The benchmark's contenders get the same rows, and would not if one asked something else."""

import asyncio
from contextlib import closing

import pytest

from benchmarks.arena import ARRAYS, Disagreement, replaying_milvus, take_turns
from benchmarks.contenders import Sdk
from benchmarks.runner import Runner
from benchmarks.workload import Shape, fingerprint, search_number
from tests.support.proxy import start_proxy

SHAPES = FEW, _ = Shape(5), Shape(30, with_vector=True)
SEARCH = search_number(7, FEW)


@pytest.fixture(scope="module")
def milvus():
    with replaying_milvus(SHAPES, replies_per_shape=1) as uri:
        yield uri


@pytest.fixture(scope="module")
def answers(milvus):
    """Has a contender make a call, and gives the fingerprints of its answers."""

    async def call(kind, method, *arguments):
        runner = Runner(kind, milvus if kind in ("Sdk", "AsyncSdk", "BareGrpc") else proxy.url)
        await runner.connect()
        try:
            return (await getattr(runner, method)(*arguments))[1]
        finally:
            await runner.close()

    with start_proxy(milvus) as proxy:
        yield lambda *arguments: asyncio.run(call(*arguments))


@pytest.mark.parametrize(
    ("kind", "shape"),
    [(kind, shape) for kind in ("AsyncSdk", "BareGrpc", "Prepared") for shape in SHAPES]
    + [(kind, FEW) for kind in ("Inlined", "Connecting", *ARRAYS.values())],
)
def test_a_contender_finds_what_the_sdk_finds(answers, kind, shape):
    expected = answers("Sdk", "one_by_one", shape, range(3))
    assert [rows for rows, _ in set(expected)] == [shape.limit] * 3
    assert answers(kind, "one_by_one", shape, range(3)) == expected


@pytest.mark.parametrize("kind", ["AsyncSdk", "Prepared"])
def test_searches_in_flight_together_keep_their_answers(answers, kind):
    expected = answers("Sdk", "one_by_one", FEW, range(12))
    assert answers(kind, "together", FEW, range(12), 3) == expected


def test_scans_agree_over_several_pages(answers):
    [(rows, _)] = expected = answers("Sdk", "scan", 20_000)
    assert rows == 20_000
    assert answers("Prepared", "scan", 20_000) == expected


@pytest.mark.parametrize(
    "slip",
    [
        {"vector": [*SEARCH.vector[:-1], 0.5]},
        {"text": "other words"},
        {"year": SEARCH.year + 1},
        {"shape": SHAPES[1]},
    ],
    ids=lambda slip: next(iter(slip)),
)
def test_asking_something_else_is_caught(milvus, slip):
    with closing(Sdk(milvus)) as sdk:
        sdk.connect()

        def asking(search):
            return lambda _: (0, [fingerprint(sdk.search(search))])

        take_turns({"one": asking(SEARCH), "same": asking(SEARCH)}, 1, FEW.limit)
        with pytest.raises(Disagreement, match="different rows"):
            take_turns({"one": asking(SEARCH), "other": asking(SEARCH._replace(**slip))}, 1, 5)
