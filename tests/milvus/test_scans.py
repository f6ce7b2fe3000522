"""Scans, counts and the values that they return."""

from datetime import UTC, datetime

import grpc
import numpy as np
import pytest
from pymilvus import DataType

from proxy import pgtypes
from proxy.catalog.schema import Field, Storage
from proxy.conditions.filters import ALWAYS, NEVER, compare, one_of
from proxy.errors import SqlError
from proxy.milvus import transport
from proxy.milvus.reads import scans
from proxy.milvus.requests import Scan
from tests.support.relay import FAULTS, pairs, template_values
from tests.support.releases.calls import Fault

SHUFFLED = np.random.default_rng(1).permutation(300).tolist()


def column(rows):
    return [value for (value,) in rows]


@pytest.fixture(scope="module")
def numbers(create, sdk, flushed):
    name = create([{"id": i, "v": [i, 0]} for i in SHUFFLED if i >= 10])
    sdk.create_partition(name, "small")
    sdk.insert(name, [{"id": i, "v": [i, 0]} for i in range(10)], partition_name="small")
    if flushed:
        sdk.flush(name)
    return name


@pytest.fixture
def small_pages(monkeypatch):
    monkeypatch.setattr(scans, "FIRST_PAGE_ROWS", 7)
    monkeypatch.setattr(scans, "PAGE_BYTES", 700)


@pytest.mark.usefixtures("small_pages")
def test_pages_fit_together(on_either, numbers):
    table = on_either(numbers)
    everything = table.scan(outputs=["id", "v"])
    assert everything == [(i, np.array([i, 0], "<f4").tobytes()) for i in range(300)]
    for offset in (0, 130, 260, 390):
        assert (
            table.scan(limit=130, offset=offset, outputs=["id", "v"]) == everything[offset:][:130]
        )


def test_a_list_of_keys_obeys_limit_and_offset(on_either, numbers):
    table = on_either(numbers)
    listed = one_of(table["id"], [9, -1, 200, 5, 7])
    assert column(table.scan(listed)) == [5, 7, 9, 200]
    assert column(table.scan(listed, limit=2, offset=1)) == [7, 9]
    assert table.scan(compare(table["id"], "=", 200), partitions=("small",)) == []


def test_partitions(on_either, numbers):
    table = on_either(numbers)
    assert table.count() == 300
    assert table.count(partitions=("small",)) == 10
    assert table.count(compare(table["id"], ">", 6), partitions=("small",)) == 3
    assert table.nearest(table.branch([50, 0], 1), partitions=("small",)) == [(9, 41 * 41)]
    for where in (ALWAYS, NEVER):
        with pytest.raises(SqlError, match='partition "smal" of') as caught:
            table.scan(where, partitions=("smal",))
        assert caught.value.hint == 'Did you mean "small"?'


def test_a_false_filter_needs_no_call(on_relay, relay, numbers):
    table = on_relay(numbers)
    assert (table.scan(NEVER), table.count(NEVER), relay.sent("Query")) == ([], 0, [])


def test_a_server_is_paged_at_one_snapshot(on_relay, relay, numbers):
    relay.window = 128
    assert column(on_relay(numbers, window=128).scan()) == list(range(300))
    pages = relay.sent("Query")
    first, *later = (page.guarantee_timestamp for page in pages)
    assert (first, len(later), len(set(later) - {0})) == (0, 3, 1)
    assert [[*template_values(page).values()] for page in pages] == [[], [127], [255], [299]]
    assert not any(page.use_default_consistency for page in pages)


@pytest.fixture
def play(relay, monkeypatch):
    """Has the relay play one more fault."""

    def add(methods, function):
        monkeypatch.setitem(FAULTS, "added", Fault(function, methods, "", "0", "99"))
        monkeypatch.setattr(relay, "faults", relay.faults | {"added"})

    return add


def test_a_time_that_was_sent_is_the_snapshot(on_relay, relay, numbers, play, monkeypatch):
    def gives_no_time_back(call):
        yield
        call.reply.session_ts = 0

    written = 1_700_000_000_000 << 18
    play(("Search",), gives_no_time_back)
    monkeypatch.setattr("proxy.milvus.freshness.guarantee", lambda _: written)
    table = on_relay(numbers, window=128, consistency="Bounded")
    assert len(table.nearest(table.branch([0, 0], 130), outputs=["v"])) == 130
    fetches = {
        (e.guarantee_timestamp, pairs(e.query_params)["iterator"]) for e in relay.sent("Query")
    }
    assert fetches == {(written, "True")}


@pytest.mark.parametrize(("limit", "offset"), [(None, 0), (20, 0), (20, 30)])
def test_keys_that_are_stored_twice_lose_no_rows(on_relay, numbers, play, limit, offset):
    def holds_each_key_twice(call):
        for each in getattr(call.request, "query_params", ()):
            if each.key == "limit":
                each.value = str((int(each.value) + 1) // 2)
        yield
        for each in getattr(call.reply, "index_descriptions", ()):
            each.total_rows = 600

    play(("Query", "DescribeIndex"), holds_each_key_twice)
    table = on_relay(numbers, window=400)
    assert column(table.scan(limit=limit, offset=offset)) == list(range(300))[offset:][:limit]


def test_a_reply_past_the_servers_size_is_asked_for_in_parts(on_relay, relay, numbers, monkeypatch):
    monkeypatch.setattr(relay, "faults", relay.faults | {"large_reply_is_refused"})
    table = on_relay(numbers)
    relay.max_output = 1000
    assert [key for key, _ in table.scan(outputs=["id", "v"])] == list(range(300))
    listed = one_of(table["id"], range(200))
    assert len(table.scan(listed, outputs=["id", "v"])) == 200


def test_a_limit_reads_no_more_than_it_needs(on_relay, relay, numbers):
    on_relay(numbers).scan(limit=20)
    assert [pairs(page.query_params)["limit"] for page in relay.sent("Query")] == ["20"]


def test_a_lookup_by_key_is_one_call(on_relay, relay, numbers):
    table = on_relay(numbers)
    assert table.scan(one_of(table["id"], [200, -1, 5])) == [(5,), (200,)]
    assert len(relay.sent("Query")) == 1


def test_an_oversized_page_is_asked_for_in_parts(on_relay, relay, numbers):
    table = on_relay(numbers)
    relay.fail("Query", grpc.StatusCode.RESOURCE_EXHAUSTED, "message larger than max", times=2)
    assert len(table.scan(limit=160)) == 160
    assert [pairs(page.query_params)["limit"] for page in relay.sent("Query")] == [
        "160",
        "160",
        "10",
        "150",
    ]


def test_rows_wider_than_a_reply_may_be(on_engine, create, monkeypatch):
    monkeypatch.setattr(transport, "MAX_REPLY_BYTES", 50_000)
    monkeypatch.setattr(scans, "PAGE_BYTES", 20_000)
    rows = [{"id": i, "v": [i, 0], "s": "x" * 9000} for i in range(40)]
    table = on_engine(create(rows, s={"datatype": DataType.VARCHAR, "max_length": 9000}))
    expected = [(row["id"], row["s"]) for row in rows]
    assert table.scan(outputs=["id", "s"]) == expected
    found = table.nearest(table.branch([0, 0], 40), outputs=["id", "s"])
    assert found == [(i, text, i * i) for i, text in expected]


def test_a_failure_midway_is_not_the_end_of_the_rows(on_relay, relay, numbers):
    table = on_relay(numbers, window=128)
    relay.fail("Query", 65535, "disk on fire", after=1)
    with pytest.raises(SqlError, match="disk on fire"):
        table.scan()


def test_no_outputs_still_counts_rows(on_either, run, numbers):
    table = on_either(numbers)
    batches = run(table.batches(Scan(table.source(()), ALWAYS, None, 0)))
    assert [(batch.size, list(batch.columns)) for batch in batches] == [(300, [])]


def test_awkward_text_keys(on_either, create, flushed):
    keys = sorted(["", "a\\n", "a\n", 'a"', "a'", "{v0}", "é", "𠀀"])
    key = {"datatype": DataType.VARCHAR, "max_length": 9, "is_primary": True}
    name = create([{"id": each, "v": [0, 1]} for each in keys], flushed=flushed, id=key)
    assert column(on_either(name, window=1).scan()) == keys


def test_every_type_and_its_null(on_either, create, flushed):
    cases = {  # Milvus's type, what goes in, PostgreSQL's type, what comes out
        "b": (DataType.BOOL, False, "bool", False),
        "i1": (DataType.INT8, -128, "int2", -128),
        "i4": (DataType.INT32, 0, "int4", 0),
        "f4": (DataType.FLOAT, 0.5, "float4", 0.5),
        "f8": (DataType.DOUBLE, 0.1, "float8", 0.1),
        "s": (DataType.VARCHAR, "", "varchar", ""),
        "j": (DataType.JSON, {"bb": 1, "c": [None]}, "jsonb", '{"c": [null], "bb": 1}'),
        "js": (DataType.JSON, '"word"', "jsonb", '"word"'),
        "a": (DataType.ARRAY, [1, 2], "_int8", [1, 2]),
        "t": (
            DataType.TIMESTAMPTZ,
            "2024-01-01T09:00:00.000001+09:00",
            "timestamptz",
            datetime(2024, 1, 1, 0, 0, 0, 1, UTC),
        ),
    }
    extras = {"s": {"max_length": 9}, "a": {"element_type": DataType.INT64, "max_capacity": 4}}
    fields = {
        n: {"datatype": c[0], "nullable": True, **extras.get(n, {})} for n, c in cases.items()
    }
    rows = [
        {"id": 1, "v": [0, 0], "sp": {7: 0.1}, "extra": 2**63 - 1}
        | {n: c[1] for n, c in cases.items()},
        {"id": 2, "v": [1, 1], "sp": {0: 2.0}} | dict.fromkeys(cases),
    ]
    table = on_either(
        create(rows, flushed=flushed, dynamic=True, sp=DataType.SPARSE_FLOAT_VECTOR, **fields)
    )
    outputs = [*cases, "sp", Field("extra", 0, pgtypes.JSONB, Storage.JSON, dynamic=True), "$meta"]
    expected = [
        (
            *(c[3] for c in cases.values()),
            '{"7": 0.1}',
            str(2**63 - 1),
            f'{{"extra": {2**63 - 1}}}',
        ),
        (*[None] * len(cases), '{"0": 2.0}', None, "{}"),
    ]
    assert [table[name].type.name for name in cases] == [case[2] for case in cases.values()]
    assert table.scan(outputs=outputs) == expected
    assert [row[:-1] for row in table.nearest(table.branch([0, 0], 2), outputs=outputs)] == expected
