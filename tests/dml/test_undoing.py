"""Rows that have reached Milvus are taken back when their transaction fails."""

from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from pymilvus import DataType

from tests.support.operator import eventually
from tests.support.outcomes import copy_in, rows
from tests.support.proxy import proxy_on, refused
from tests.support.raw import PASSWORD

TWO_CALLS = b"[1,2]\n" * 4200
FAIL = "SELECT 1 / 0"


def insert(table, key):
    return f"INSERT INTO {table} (id, n, v) VALUES ({key}, 0, '[1,{key}]')"


def search(table):
    branch = "v <-> '[1,1]' LIMIT 9"
    fusion = "WITH (reranker = 'rrf')"
    return f"SELECT id FROM {table} ORDER BY HYBRID ({branch}, {branch}) LIMIT 9 {fusion}"


def keys(db, table):
    return [key for (key,) in rows(db, f"SELECT id FROM {table}")]


def make(sdk, name, auto_id=False, **fields):
    schema = sdk.create_schema(auto_id=auto_id, enable_dynamic_field=True)
    schema.add_field("id", DataType.INT64, is_primary=True)
    schema.add_field("v", DataType.FLOAT_VECTOR, dim=2)
    for field, (kind, options) in fields.items():
        schema.add_field(field, kind, **options)
    indexes = sdk.prepare_index_params()
    indexes.add_index("v", "FLAT", metric_type="L2")
    sdk.create_collection(name, schema=schema, index_params=indexes)


@pytest.fixture
def t(db, t):
    db.execute(f"CREATE INDEX ON {t} USING hnsw (v vector_l2_ops); {insert(t, 1)}")
    return t


@pytest.fixture
def remote(relayed_proxy, relay):
    with relayed_proxy.connect() as connection:
        relay.clear()
        yield connection
        relay.clear()


@pytest.fixture(scope="module")
def server(milvus_uri):
    """A release with its faults, which a proxy logs in to."""
    login = {"milvus_token": "writer:secret", "user": "tester", "password": PASSWORD}
    with proxy_on("v2.5.14", milvus_uri, milvus_only_writer=True, **login) as started:
        yield started


@pytest.fixture
def served(server):
    proxy, relay = server
    with proxy.connect() as connection:
        yield connection, relay
    relay.clear()


@pytest.mark.parametrize(
    "change",
    [
        "DELETE FROM {t}",
        "UPDATE {t} SET n = 7, d = 7, s = 'new', j = '[]', ns = '{{}}', red = NULL, blue = 1",
        "UPDATE {t} SET id = id + 10",
        "DELETE FROM {t} WHERE id = 2; INSERT INTO {t} (id, v) VALUES (2, '[0,1]'), (5, '[0,1]')",
    ],
)
def test_old_rows_come_back_as_they_were(db, sdk, name, change):
    def stored():
        found = (
            sdk.query(name, "id > 0", ["*"], partition_names=[each], consistency_level="Strong")
            for each in ("_default", "p")
        )
        return [sorted(map(dict, each), key=lambda row: row["id"]) for each in found]

    optional = {"nullable": True}
    make(
        sdk,
        name,
        n=(DataType.FLOAT, optional),
        d=(DataType.INT32, {"default_value": 5, **optional}),
        s=(DataType.VARCHAR, {"max_length": 9, **optional}),
        j=(DataType.JSON, optional),
        ns=(DataType.ARRAY, {"element_type": DataType.INT64, "max_capacity": 2, **optional}),
    )
    sdk.create_partition(name, "p")
    full = {"n": 0.1, "d": 6, "s": "a\0b", "j": {"k": [1.5, None]}, "ns": [1, 2], "red": "x"}
    sdk.insert(name, [{"id": 1, "v": [0.1, 1]}, {"id": 3, "v": [3, 1], **full}])
    sdk.insert(name, [{"id": 2, "v": [2, 1], **full, "s": "", "ns": []}], partition_name="p")
    before = stored()
    with refused("22012"):
        db.execute(f"{change.format(t=name)}; {search(name)}; {FAIL}")
    assert stored() == before


def test_a_search_sees_the_earlier_statements_of_its_string(db, t):
    cursor = db.execute(f"{insert(t, 2)}; {search(t)}; DELETE FROM {t} WHERE id = 1; {search(t)}")
    found = [sorted(cursor) for _ in cursor.results() if cursor.description]
    assert (found, keys(db, t)) == ([[(1,), (2,)], [(2,)]], [2])


@pytest.mark.parametrize(
    ("rest", "left"),
    [
        ("ROLLBACK", [1]),
        ("{insert}; COMMIT", [1, 2, 3]),
        ("SAVEPOINT s; {insert}; ROLLBACK TO s; COMMIT", [1, 2]),
        ("SAVEPOINT s; DELETE FROM {t}; RELEASE s; ROLLBACK", [1]),
        ("DELETE FROM {t} WHERE id = 2; COMMIT", [1]),
    ],
)
def test_a_block_takes_over_what_its_string_has_sent(db, t, rest, left):
    db.execute(f"{insert(t, 2)}; {search(t)}; BEGIN")
    db.execute(rest.format(t=t, insert=insert(t, 3)))
    assert keys(db, t) == left


@pytest.mark.parametrize(("savepoint", "left"), [("", [1]), ("SAVEPOINT s;", [1, 2])])
def test_an_error_in_that_block_undoes_it_unless_a_savepoint_is_between(db, t, savepoint, left):
    with refused("22012"):
        db.execute(f"{insert(t, 2)}; {search(t)}; BEGIN; {savepoint} {FAIL}")
    db.execute("ROLLBACK TO s; COMMIT" if savepoint else "COMMIT")
    assert keys(db, t) == left


def test_a_client_that_vanishes_takes_it_along(proxy, db, t):
    leaving = proxy.connect()
    leaving.execute(f"DELETE FROM {t}; {insert(t, 2)}; {search(t)}; BEGIN")
    leaving.close()
    eventually(lambda: keys(db, t) == [1])


def test_a_cancel_waits_for_the_call_that_it_would_have_to_undo(t, remote, relay):
    relay.delay("Insert", 0.3)
    with ThreadPoolExecutor() as pool:
        running = pool.submit(remote.execute, f"{insert(t, 2)}; {search(t)}")
        assert relay.held.wait(10)
        remote.cancel_safe()
        with refused("57014"):
            running.result()
    assert not relay.cancelled.is_set()
    assert keys(remote, t) == [1]


def test_an_early_send_that_failed_is_not_made_again_by_another_plan(t, remote, relay):
    relay.fail("Delete", 1100, "refused", times=1)
    with refused("22023"):
        remote.execute(
            f"{insert(t, 2)}; DELETE FROM {t} WHERE id = 1; "
            f"SELECT id FROM {t} ORDER BY v <-> '[1,1]' LIMIT 1"
        )
    assert (len(relay.sent("Insert")), keys(remote, t)) == (1, [1])


def test_a_lost_reply_within_a_commit_is_looked_into(t, remote, relay):
    relay.lose_reply("Insert")
    data = b"".join(b"%d\t[1,2]\n" % key for key in range(2, 4202))
    assert copy_in(remote, f"COPY {t} (id, v) FROM STDIN", data) == 4200
    assert sum(each.num_rows for each in relay.sent("Insert")) == 4200


@pytest.mark.parametrize("is_refused", [False, True])
def test_a_call_that_is_too_large_for_a_gateway_goes_in_parts(t, remote, relay, is_refused):
    relay.fail("Upsert", grpc.StatusCode.RESOURCE_EXHAUSTED, "received message larger than max", 1)
    script = f"UPDATE {t} SET n = 5; " + "; ".join(insert(t, key) for key in range(2, 9))
    if is_refused:
        with refused("22012"):
            remote.execute(f"{script}; {search(t)}; {FAIL}")
        assert rows(remote, f"SELECT id, n FROM {t}") == [(1, 0)]
    else:
        remote.execute(script)
        assert rows(remote, f"SELECT id, n FROM {t}") == [(1, 5), *((k, 0) for k in range(2, 9))]
    whole, *parts = (each.num_rows for each in relay.sent("Upsert"))
    assert (whole, sum(parts)) == (8, 8 + is_refused)


def test_rows_whose_keys_a_server_makes(served, sdk, name):
    db, relay = served
    make(sdk, name, auto_id=True)
    copy, count = f"COPY {name} (v) FROM STDIN", f"SELECT count(*) FROM {name}"
    with refused("22012"):
        db.execute(f"INSERT INTO {name} (v) VALUES ('[1,1]'); {count}; {FAIL}")
    relay.fail("Insert", 9, "quota exceeded", after=2)  # the first asks for the privilege
    with refused("53000"):
        copy_in(db, copy, TWO_CALLS)
    assert relay.sent("Insert")[-2].num_rows > 100
    assert rows(db, count) == [(0,)]
    relay.clear()
    relay.lose_reply("Insert")
    copy_in(db, copy, TWO_CALLS)
    assert rows(db, count) == [(4200,)]


def test_a_user_who_may_not_delete_has_commits_finished_but_never_undone(t, served):
    db, relay = served
    for method in "Delete", "Upsert":
        relay.fail(method, grpc.StatusCode.PERMISSION_DENIED, "permission deny")
    with refused("42501", "Commit first"):
        db.execute(f"{insert(t, 2)}; {search(t)}")
    assert keys(db, t) == [1]
    relay.fail("Insert", 9, "quota exceeded", after=2)
    data = b"".join(b"%d\t[1,2]\n" % key for key in range(2, 4202))
    with refused("40003", "quota exceeded"):
        copy_in(db, f"COPY {t} (id, v) FROM STDIN", data)
    with refused("53000", "waits for an interrupted commit"):
        keys(db, t)
    relay.fail("Insert", 0, times=0)
    assert keys(db, t) == list(range(1, 4202))
