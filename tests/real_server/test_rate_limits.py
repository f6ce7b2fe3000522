"""The server's own rate limiter, set through a collection's properties."""

import asyncio

import pytest

from proxy.milvus.protos import milvus_pb
from proxy.milvus.rpc.channel import Endpoint
from proxy.milvus.transport import Fault, MilvusError, Transport
from tests.support.engine import TOKEN
from tests.support.operator import eventually
from tests.support.outcomes import rows
from tests.support.proxy import refused

MIB = 1 << 20


@pytest.fixture
def limit(db, sdk, milvus_uri, name):
    """Sets a rate of the table, and returns once the server turns such a request away."""
    db.execute(
        f"CREATE TABLE {name} (id bigint PRIMARY KEY, s text NOT NULL, v vector(2) NOT NULL)"
    )

    async def fault_of(method, request):
        transport = Transport(Endpoint(milvus_uri, TOKEN))
        try:
            await transport.call_once(method, request, "default")
        except MilvusError as error:
            return error.fault
        finally:
            await transport.close()

    def set_rate(rate, value, method, fault, **fields):
        sdk.alter_collection_properties(name, {f"collection.{rate}": value})
        request = getattr(milvus_pb, f"{method}Request")(collection_name=name, **fields)
        eventually(lambda: asyncio.run(fault_of(method, request)) is fault)

    return set_rate


def insert(db, table, key, size=1):
    db.execute(f"INSERT INTO {table} VALUES (%s, %s, '[1,1]')", [key, "x" * size])


def test_reads_wait_their_turn(db, name, limit):
    insert(db, name, 1)
    limit("queryRate.max.qps", 1, "Query", Fault.RATE_LIMITED)
    for _ in range(4):
        assert rows(db, f"SELECT id FROM {name}") == [(1,)]


def test_writes_wait_their_turn_until_the_statement_times_out(db, name, limit):
    # The limiter lets a request overdraw it, and then refuses others until that is paid back.
    limit("insertRate.max.mb", 1000 / MIB, "Insert", Fault.RATE_LIMITED, partition_name="x" * 500)
    insert(db, name, 1, 5_000)
    insert(db, name, 2, 60_000)  # after five seconds, longer than an outage is given
    db.execute("SET statement_timeout = '3s'")
    with refused("57014", "statement timeout"):
        insert(db, name, 3)
    db.execute("RESET statement_timeout")
    assert rows(db, f"SELECT count(*), max(id) FROM {name}") == [(2, 2)]


def test_a_quota_is_a_refusal_and_not_in_doubt(db, sdk, name, limit):
    insert(db, name, 1)
    sdk.flush(name)
    limit("diskProtection.diskQuota.mb", 0, "Insert", Fault.OVERLOADED)
    with refused("53000"):
        insert(db, name, 2)
    assert rows(db, f"SELECT id FROM {name}") == [(1,)]
