"""Which failed calls are sent again, and what the client is told of the others."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import grpc
import pytest
from grpc import StatusCode

from proxy.catalog.capabilities import Feature, capabilities_of
from proxy.milvus import transport
from proxy.milvus.engine import Engine
from proxy.milvus.protos import common_pb, milvus_pb
from proxy.milvus.rpc.channel import Endpoint
from proxy.milvus.transport import Fault, MilvusError, Transport
from tests.support.operator import eventually
from tests.support.proxy import refused

_NUMBERS = count()
NEAREST = "SELECT id FROM {t} ORDER BY v <=> '[1,1]' LIMIT 1"
RATE = "request is rejected by grpc RateLimiter middleware: rate limit exceeded[rate=0.1]"


@pytest.fixture
def db(relay, relayed_proxy):
    with relayed_proxy.connect() as connection:
        yield connection


@pytest.fixture
def t(db, relay, sdk):
    name = f"transport_{next(_NUMBERS)}"
    relay.clear()
    db.execute(f"CREATE TABLE {name} (id bigint PRIMARY KEY, n int NOT NULL, v vector(2) NOT NULL)")
    db.execute(f"INSERT INTO {name} VALUES (1, 1, '[1,1]')")
    relay.clear()
    yield name
    relay.clear()
    sdk.drop_collection(name)


def rows(db, t):
    return db.execute(f"SELECT id, n FROM {t} ORDER BY id").fetchall()


@pytest.mark.parametrize(
    ("code", "reason"),
    [
        (1, "service not ready[standalone=1]: Initializing"),
        (4, "too many concurrent requests, queue is full"),
        (8, RATE),
        (StatusCode.UNKNOWN, RATE),
        (StatusCode.UNKNOWN, "service unavailable: internal: Milvus Proxy is not ready yet"),
    ],
)
def test_a_write_that_was_turned_away_is_sent_again(db, relay, t, code, reason):
    relay.fail("Insert", code, reason, times=2)
    db.execute(f"INSERT INTO {t} VALUES (2, 2, '[2,2]')")
    assert len(relay.sent("Insert")) == 3
    assert rows(db, t) == [(1, 1), (2, 2)]


@pytest.mark.parametrize(
    ("code", "reason", "sqlstate"),
    [
        (9, "quota exceeded[reason=memory quota exhausted]", "53000"),
        (65535, "fieldName n not exist in collection schema", "22023"),
        (65535, "the value 'rate limit exceeded' is odd", "40003"),
        (10001, "context deadline exceeded", "40003"),
        (StatusCode.UNAVAILABLE, "connection reset", "40003"),
        (StatusCode.RESOURCE_EXHAUSTED, "trying to send message larger than max", "40003"),
    ],
)
def test_any_other_write_is_sent_once(db, relay, t, code, reason, sqlstate):
    relay.fail("Insert", code, reason)
    with refused(sqlstate, reason):
        db.execute(f"INSERT INTO {t} VALUES (2, 2, '[2,2]'), (3, 3, '[3,3]')")
    assert len(relay.sent("Insert")) == 1


def test_a_request_that_is_too_large_goes_in_halves(db, relay, t):
    too_large = StatusCode.RESOURCE_EXHAUSTED, "grpc: received message larger than max (9 vs. 8)"
    relay.fail("Insert", *too_large, times=1)
    relay.fail("Delete", *too_large, times=1)
    db.execute(f"INSERT INTO {t} SELECT i, i, '[1,1]' FROM generate_series(2, 41) AS i")
    assert [each.num_rows for each in relay.sent("Insert")] == [40, 20, 20]
    db.execute(f"DELETE FROM {t} WHERE id > 2")
    assert rows(db, t) == [(1, 1), (2, 2)]


def test_the_statement_timeout_ends_the_wait_of_a_commit_that_has_sent_nothing(db, relay, t):
    relay.fail("Insert", 8, RATE)
    db.execute("SET statement_timeout = 500")
    with refused("57014", "statement timeout"):
        db.execute(f"INSERT INTO {t} VALUES (2, 2, '[2,2]')")
    db.execute("RESET statement_timeout")
    assert rows(db, t) == [(1, 1)]


def test_a_commit_that_is_cancelled_midway_at_a_rate_limit_is_undone(db, relay, t):
    def cancel():
        eventually(lambda: relay.sent("Delete"))
        db.cancel()

    before = rows(db, t)
    relay.fail("Delete", 8, RATE)
    threading.Thread(target=cancel, daemon=True).start()
    with refused("57014"):
        db.execute(f"UPDATE {t} SET id = 2")
    assert relay.sent("Insert")
    relay.clear()
    assert rows(db, t) == before


def test_a_wait_that_nothing_else_ends_has_a_bound(connect, relay, run, t, monkeypatch):
    monkeypatch.setattr(transport, "RATE_LIMIT_SECONDS", 0.1)
    monkeypatch.setattr(transport, "RETRY_SECONDS", 0)
    relay.fail("ListDatabases", 8, RATE)
    with pytest.raises(MilvusError, match="over a rate limit"):
        run(connect(relay.uri).databases())
    assert len(relay.sent("ListDatabases")) > 1


def test_without_a_connection_nothing_is_in_doubt(run, tmp_path, monkeypatch):
    monkeypatch.setattr(transport, "RETRY_SECONDS", 0.05)
    nobody = Transport(Endpoint(f"unix:{tmp_path}/none"))
    with pytest.raises(MilvusError, match="cannot connect") as caught:
        run(nobody.call("Insert", milvus_pb.InsertRequest()))
    assert not caught.value.in_doubt


@pytest.mark.parametrize(
    ("status", "fault"),
    [
        ({"error_code": 4, "reason": "can't find collection[collection=c]"}, Fault.NO_COLLECTION),
        ({"error_code": 1, "reason": "can't find collection: c"}, Fault.NO_COLLECTION),
        ({"error_code": "RateLimit"}, Fault.RATE_LIMITED),
        ({"code": 65535, "reason": "results exceed the maxOutputSize Limit"}, Fault.TOO_LARGE),
        ({"code": 65535, "reason": "partition name p not found"}, Fault.NO_PARTITION),
        ({"code": 65535, "extra_info": {"is_input_error": "true"}}, Fault.INVALID),
    ],
)
def test_statuses_without_a_code_of_their_own(status, fault):
    assert transport._status_fault("Query", common_pb.Status(**status)) == (fault, False)


@pytest.mark.parametrize(
    ("method", "statement", "missing"),
    [
        ("Upsert", "UPDATE {t} SET n = 2", 'Upsert on collection "{t}"'),
        ("Search", NEAREST, 'Search on collection "{t}"'),
        ("AlterCollection", "COMMENT ON TABLE {t} IS 'x'", "CreateCollection on Global"),
    ],
)
def test_a_denial_names_the_privilege_and_its_object(db, relay, t, method, statement, missing):
    relay.fail(method, StatusCode.PERMISSION_DENIED)
    with refused("42501", f'missing privilege {missing.format(t=t)} in database "default"'):
        db.execute(statement.format(t=t))


def test_only_a_row_in_a_named_partition_needs_show_partitions(db, relay, sdk, t):
    sdk.create_partition(t, "p")
    sdk.insert(t, {"id": 2, "n": 2, "v": [2, 2]}, partition_name="p")
    relay.fail("ShowPartitions", StatusCode.PERMISSION_DENIED)
    db.execute(f"UPDATE {t} SET n = 7 WHERE id = 1")
    with refused("42501", "ShowPartitions"):
        db.execute(f"UPDATE {t} SET n = 8")
    assert rows(db, t) == [(1, 7), (2, 2)]


def test_capabilities_follow_a_server_that_is_replaced(run, tmp_path):
    def serve(version):
        def answer(request, context):
            return milvus_pb.GetVersionResponse(version=version).SerializeToString()

        server = grpc.server(ThreadPoolExecutor(1))
        handlers = {"GetVersion": grpc.unary_unary_rpc_method_handler(answer)}
        server.add_registered_method_handlers("milvus.proto.milvus.MilvusService", handlers)
        server.add_insecure_port(uri)
        server.start()
        return server

    uri = f"unix:{tmp_path}/milvus"
    engine = Engine(Endpoint(uri))
    for version in "v2.5.4", "v2.6.18":
        server = serve(version)
        assert run(engine.capabilities()).version == version
        server.stop(0).wait()
        run(asyncio.sleep(0.05))  # for the hang-up to be seen
    run(engine.close())


@pytest.mark.parametrize(
    ("version", "release", "has"),
    [
        ("Zilliz Cloud Vector Database(Compatible with Milvus 2.6)", None, False),
        ("Zilliz Cloud Vector Database(Compatible with Milvus 2.6)", "2.6.18", True),
        ("Zilliz Cloud Vector Database(Compatible with Milvus 2.5)", "2.6.18", False),
        ("v2.6.3", "2.6.18", False),
    ],
)
def test_the_operator_fills_in_only_what_the_server_leaves_open(version, release, has):
    assert capabilities_of(version, release).has(Feature.NULL_VECTORS) == has


def test_a_read_goes_on_once_the_server_has_loaded_the_table_again(db, relay, t):
    relay.fail("Query", 101, "collection not loaded", times=1)
    assert rows(db, t) == [(1, 1)]
    relay.fail("Query", 101, "collection not loaded")
    relay.fail("GetLoadState", StatusCode.PERMISSION_DENIED)
    with refused("55000", "GetLoadState"):
        rows(db, t)
    assert not relay.sent("LoadCollection")
