"""What reaches a server at COMMIT, and what happens when it fails."""

import struct
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from pymilvus.grpc_gen import common_pb2, milvus_pb2

from proxy import pgtypes as pg
from proxy.catalog.schema import Field, Storage
from proxy.milvus.translate.columns import column_of, with_columns
from tests.support.outcomes import copy_in, rows
from tests.support.proxy import refused, start_proxy

TWO_CALLS = b"[1,2]\n" * 4200


@pytest.fixture
def remote(relayed_proxy, relay, t):
    with relayed_proxy.connect() as connection:
        relay.clear()
        yield connection
        relay.clear()


def count(connection, table):
    return rows(connection, f"SELECT count(*) FROM {table}")[0][0]


def test_many_small_statements_make_few_calls(remote, relay, t):
    with remote.transaction():
        sql = f"INSERT INTO {t} (n, v) VALUES (%s, '[1,1]')"
        remote.cursor().executemany(sql, [[n] for n in range(1000)])
        remote.execute(f"UPDATE {t} SET s = 'x' WHERE id = 1; DELETE FROM {t} WHERE id = 2")
    assert [each.num_rows for each in relay.sent("Insert")] == [999]
    assert not relay.sent("Upsert") + relay.sent("Delete")
    assert len(relay.requests) < 100


def test_wide_rows_are_sent_in_calls_that_a_server_takes(remote, relay, t):
    copy_in(remote, f"COPY {t} (v) FROM STDIN", b"[1,2]\n" * 300)
    remote.execute(f"UPDATE {t} SET s = %s", ["x" * 60_000])
    assert [each.num_rows for each in relay.sent("Upsert")] == [150, 150]


def test_a_lost_reply_is_never_answered_by_sending_again(remote, relay, t):
    relay.lose_reply("Insert")
    with refused("40003", "not sent again"):
        remote.execute(f"INSERT INTO {t} (v) VALUES ('[1,1]')")
    assert (len(relay.sent("Insert")), count(remote, t)) == (1, 1)


def test_a_refusal_midway_is_undone(remote, relay, t):
    relay.fail("Insert", 9, "quota exceeded", after=1)
    with refused("53000", "quota exceeded"):
        copy_in(remote, f"COPY {t} (v) FROM STDIN", TWO_CALLS)
    assert count(remote, t) == 0


@pytest.mark.parametrize("way", ["cancel", "timeout", "vanish"])
def test_a_commit_that_has_begun_is_finished(relayed_proxy, remote, relay, t, way):
    with relayed_proxy.connect() as own, ThreadPoolExecutor() as pool:
        own.execute("BEGIN")
        copy_in(own, f"COPY {t} (v) FROM STDIN", TWO_CALLS)
        relay.delay("Insert", 0.3 if way != "timeout" else 1)
        if way == "timeout":
            own.execute("SET statement_timeout = 1900")
        if way == "vanish":
            own.pgconn.send_query(b"COMMIT")
            assert relay.held.wait(10)
            own.close()
            remote.execute(f"DELETE FROM {t} WHERE false")  # waits for the commit
        else:
            commit = pool.submit(own.execute, "COMMIT")
            assert relay.held.wait(10)
            if way == "cancel":
                own.cancel_safe()
            assert commit.result().statusmessage == "COMMIT"
            time.sleep(0.2)
            assert rows(own, "SELECT 1") == [(1,)]
    assert count(remote, t) == 4200


def test_a_commit_can_be_cancelled_until_it_writes(remote, relay, t):
    remote.execute(f"BEGIN; INSERT INTO {t} (v) VALUES ('[1,1]'); SET statement_timeout = 200")
    relay.delay("Query", 10)
    with refused("57014"):
        remote.execute("COMMIT")
    assert not relay.sent("Insert")


def test_reads_under_bounded_consistency_wait_for_our_writes(relay, t):
    with (
        start_proxy(relay.uri, milvus_consistency="Bounded") as bounded,
        bounded.connect() as reader,
        bounded.connect() as writer,
    ):
        relay.clear()
        reader.execute(f"SELECT id FROM {t}")
        assert relay.sent("Query")[0].consistency_level == common_pb2.Bounded
        writer.execute(f"INSERT INTO {t} (v) VALUES ('[1,1]')")
        assert relay.sent("Query")[-1].consistency_level == common_pb2.Strong  # for the key
        relay.clear()
        reader.execute(f"SELECT id FROM {t}; SELECT id FROM {t} ORDER BY v <=> '[1,1]' LIMIT 1")
    for request in relay.sent("Query")[0], relay.sent("Search")[0]:
        assert request.consistency_level == common_pb2.Session
        assert request.guarantee_timestamp > 0


@pytest.mark.parametrize(
    ("storage", "kind", "value", "slot", "sent"),
    [
        (Storage.FLOAT16_VECTOR, pg.HALFVEC, b"\0<\0@", "float16_vector", b"\0<\0@"),
        (
            Storage.BFLOAT16_VECTOR,
            pg.VECTOR,
            struct.pack("<2f", 1, 2),
            "bfloat16_vector",
            b"\x80?\0@",
        ),
        (Storage.INT8_VECTOR, pg.VECTOR, struct.pack("<2f", -1, 2), "int8_vector", b"\xff\x02"),
        (Storage.BINARY_VECTOR, pg.BIT, pg.Bits(8, b"\xa0"), "binary_vector", b"\xa0"),
    ],
)
def test_vector_types_are_sent_compactly(storage, kind, value, slot, sent):
    field = Field("v", 1, kind, storage, dimension=8 if kind is pg.BIT else 2, nullable=True)
    request = with_columns(milvus_pb2.InsertRequest(), [(field, [value, None, value])])
    [data] = milvus_pb2.InsertRequest.FromString(request).fields_data
    assert getattr(data.vectors, slot) == sent * 2
    assert column_of(None, field, data)[:] == [value, None, value]
