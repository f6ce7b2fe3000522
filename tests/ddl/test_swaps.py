"""A table that a transaction replaces: what its successor is like, and what its readers see."""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import count

import pytest
from pymilvus import DataType, Function, FunctionType
from pymilvus.grpc_gen import common_pb2, milvus_pb2

from proxy.catalog.schema import incoming, scratch_prefix
from proxy.commit.staging import salvage
from proxy.commit.steps import Target
from proxy.milvus.engine import Engine
from proxy.milvus.reads.reader import DROP_DELAY_SECONDS
from proxy.milvus.rpc.channel import Endpoint
from tests.support.engine import TOKEN, collections, embedded_only
from tests.support.operator import eventually
from tests.support.proxy import proxy_on, refused, start_proxy
from tests.support.swaps import (
    COLUMNS,
    PAGE,
    ROWS,
    ages,
    exchange,
    fill,
    read_during,
    recreate,
    rename,
    truncate,
)


@pytest.fixture
def table(db):
    db.execute(f"CREATE TABLE t {COLUMNS}; {fill('t', 0)}")


@pytest.fixture(scope="module")
def paging(milvus_uri):
    """A proxy with two workers, whose scans take several pages."""
    settings = {"milvus_consistency": "Strong", "milvus_window": PAGE, "workers": 2}
    with start_proxy(milvus_uri, **settings) as started:
        yield started


def test_a_twin_keeps_the_definition_the_sequence_the_partitions_and_the_aliases(db, witness):
    db.execute("CREATE TABLE t (id serial PRIMARY KEY, n int NOT NULL, v vector(2) NOT NULL)")
    db.execute("CREATE INDEX near ON t USING hnsw (v vector_l2_ops); COMMENT ON TABLE t IS 'x'")
    db.execute("CREATE PARTITION p ON t; CREATE ALIAS a FOR t")
    insert = "INSERT INTO t PARTITION (p) (n, v) VALUES (1, '[1,2]')"
    db.execute(insert)
    before = db.execute("SHOW CREATE TABLE t").fetchone()
    for reset, keys in [
        ("TRUNCATE t", [2, 3]),
        (f"TRUNCATE t RESTART IDENTITY; {insert}; TRUNCATE t", [2, 3]),
        (f"{insert}; TRUNCATE t; {insert}; TRUNCATE t RESTART IDENTITY", [1, 2]),
    ]:
        db.execute(f"{reset}; {insert}")
        db.execute(insert)
        assert [key for (key,) in db.execute("SELECT id FROM a PARTITION (p)")] == keys
    assert db.execute("SHOW CREATE TABLE t").fetchone() == before
    assert collections(witness) == ["t"]
    db.execute("DROP TABLE t CASCADE")
    assert not witness.query("_pgmilvus_system", 'subject like "sequence%"')


@embedded_only
def test_a_twin_of_what_the_sdk_made_is_the_same_to_the_sdk(db, witness):
    schema = witness.create_schema(enable_dynamic_field=True, description="theirs")
    schema.add_field("id", DataType.INT64, is_primary=True, auto_id=True)
    schema.add_field("body", DataType.VARCHAR, max_length=99, enable_analyzer=True)
    schema.add_field("meta", DataType.JSON, nullable=True, description="free")
    schema.add_field("words", DataType.SPARSE_FLOAT_VECTOR)
    schema.add_function(Function("f", FunctionType.BM25, ["body"], ["words"]))
    indexes = witness.prepare_index_params()
    indexes.add_index("words", "SPARSE_WAND", "ranked", metric_type="BM25", bm25_b=0.5)
    for key in "a", "b":
        path = {"json_path": f'meta["{key}"]', "json_cast_type": "double"}
        indexes.add_index("meta", "INVERTED", key, params=path)
    witness.create_collection("t", schema=schema, index_params=indexes, properties={"k": "v"})

    def seen():
        described = witness.describe_collection("t")
        named = sorted(witness.list_indexes("t"))
        return (
            [described[each] for each in ("fields", "functions", "description", "auto_id")],
            described["properties"]["k"],
            [witness.describe_index("t", each) for each in named],
            witness.get_load_state("t"),
        )

    insert, before = "INSERT INTO t (body) VALUES ('x')", seen()
    db.execute(insert)
    db.execute(f"TRUNCATE t; {insert}")
    db.execute(insert)
    assert (seen(), db.execute("SELECT count(*) FROM t").fetchone()) == (before, (2,))
    witness.release_collection("t")
    db.execute(f"TRUNCATE t; {insert}")
    assert witness.get_load_state("t")["state"].name == "NotLoad"


@embedded_only
def test_a_twin_has_the_shards_consistency_and_replicas(server, relay, monkeypatch):
    server.execute(f"CREATE TABLE t {COLUMNS}")
    answer = relay._answer

    def as_on_a_cluster(method, *rest):
        if method == "GetReplicas":
            return milvus_pb2.GetReplicasResponse(replicas=[{"resource_group_name": "fast"}] * 2)
        reply = answer(method, *rest)
        if method == "DescribeCollection":
            reply.shards_num, reply.consistency_level = 3, common_pb2.Bounded
        return reply

    monkeypatch.setattr(relay, "_answer", as_on_a_cluster)
    truncate(server, 1)
    made, loaded = relay.sent("CreateCollection")[-1], relay.sent("LoadCollection")[-1]
    assert (made.shards_num, made.consistency_level) == (3, common_pb2.Bounded)
    assert (loaded.replica_number, list(loaded.resource_groups)) == (2, ["fast"])


def test_a_sequence_of_the_first_format_goes_on_in_the_twin(db, witness):
    db.execute("CREATE TABLE model (id serial PRIMARY KEY, v vector(2) NOT NULL)")
    recorded = witness.describe_collection("model")["properties"]["pgmilvus.table"]
    properties = {"pgmilvus.table": recorded, "pgmilvus.sequence.id.abc": "1:700"}
    witness.create_collection("t", 2, vector_field_name="v", enable_dynamic_field=False)
    witness.alter_collection_properties("t", properties)
    db.execute("TRUNCATE t, model")
    assert db.execute("INSERT INTO t (v) VALUES ('[1,2]') RETURNING id").fetchone() == (701,)


@pytest.mark.parametrize(
    ("renames", "after"),
    [
        ("a>x b>a x>b", {"a": 1, "b": 0, "c": 2}),
        ("a>x b>a c>b x>c", {"a": 1, "b": 2, "c": 0}),
        ("c>d b>c a>b", {"b": 0, "c": 1, "d": 2}),
        ("a>x x>a", {"a": 0, "b": 1, "c": 2}),
    ],
)
def test_no_name_that_stays_in_use_is_ever_without_a_sign(server, relay, witness, renames, after):
    for age, name in enumerate("abc"):
        server.execute(f"CREATE TABLE {name} {COLUMNS}; {fill(name, age)}")
    relay.clear()
    pairs = (each.split(">") for each in renames.split())
    server.execute(";".join(f"ALTER TABLE {old} RENAME TO {new}" for old, new in pairs))
    present = {*"abc"}
    for method, request in relay.requests:
        if method == "CreateCollection":
            present.add(request.collection_name)
        elif method == "RenameCollection":
            present = present - {request.oldName} | {request.newName}
        assert all({name, incoming(name)} & present for name in after.keys() & {*"abc"})
    assert {name: ages(server, name)[0] for name in collections(witness)} == after


def test_the_longest_names_have_incoming_names_of_their_own():
    assert len({each for last in "ab" if len(each := incoming("n" * 254 + last)) <= 255}) == 2


@pytest.mark.usefixtures("table")
def test_a_swap_waits_for_a_scan_and_a_new_scan_waits_for_the_swap(paging, database, witness):
    with (
        paging.connect(dbname=database, autocommit=False) as reader,
        paging.connect(dbname=database) as writer,
        paging.connect(dbname=database) as later,
        ThreadPoolExecutor() as pool,
        reader.cursor("c") as cursor,
    ):
        cursor.execute("SELECT age FROM t")
        first, swap = cursor.fetchmany(1), pool.submit(truncate, writer, 1)
        eventually(lambda: len(collections(witness)) == 2)

        def held_up():
            scan = pool.submit(ages, later)
            with suppress(TimeoutError):
                assert scan.result(1) == [0] * ROWS
                return None
            return scan

        scan = eventually(held_up)
        with paging.connect(dbname=database) as searcher:
            nearest = searcher.execute("SELECT age FROM t ORDER BY v <=> '[1,0]' LIMIT 1")
            assert nearest.fetchall() == [(0,)]
        assert first + cursor.fetchall() == [(0,)] * ROWS
        swap.result()
        assert scan.result() == [1] * ROWS


@pytest.mark.usefixtures("table")
def test_a_commit_does_not_wait_for_its_own_cursor(paging, database):
    with paging.connect(dbname=database) as db, ThreadPoolExecutor() as pool:
        db.execute("BEGIN; DECLARE c CURSOR FOR SELECT age FROM t; FETCH 1 FROM c")
        db.execute(f"TRUNCATE t; {fill('t', 1)}")
        pool.submit(db.execute, "COMMIT").result(8)


@pytest.mark.usefixtures("table")
@pytest.mark.parametrize("version", ["v2.3.5", "v2.6.8"])
@embedded_only
def test_a_scan_through_another_proxy_fails_and_mixes_no_rows(db, database, milvus_uri, version):
    with (
        proxy_on(version, milvus_uri, milvus_window=PAGE // 2) as (other, _),
        other.connect(dbname=database, autocommit=False) as reader,
        reader.cursor("c") as cursor,
    ):
        cursor.execute("SELECT age FROM t")
        seen = cursor.fetchmany(1)
        truncate(db, 1)
        with refused("40001"):
            while row := cursor.fetchone():
                seen.append(row)
        assert set(seen) == {(0,)}
        reader.rollback()


@embedded_only
@pytest.mark.usefixtures("table")
def test_two_reads_of_one_statement_meet_the_same_table(db, server, relay, monkeypatch):
    answer, queries = relay._answer, count()

    def replacing(method, request, context):
        if method == "Query" and request.collection_name == "t" and next(queries) == 1:
            truncate(db, 1)
        return answer(method, request, context)

    monkeypatch.setattr(relay, "_answer", replacing)
    both = "SELECT age FROM t WHERE id = 1 UNION ALL SELECT age FROM t WHERE id = 2"
    assert server.execute(both).fetchall() == [(1,), (1,)]


@pytest.mark.usefixtures("table")
def test_a_write_that_has_waited_for_a_truncate_goes_into_the_twin(db, block):
    ages(db)
    block.execute(f"TRUNCATE t; {fill('t', 1)}")
    with ThreadPoolExecutor() as pool:
        insert = pool.submit(db.execute, "INSERT INTO t VALUES (99, 1, '[1,1]')")
        with pytest.raises(TimeoutError):
            insert.result(0.3)
        block.commit()
        insert.result()
    assert ages(db) == [1] * (ROWS + 1)


@embedded_only
@pytest.mark.usefixtures("table")
def test_a_write_through_another_proxy_is_not_lost_in_the_old_collection(db, paging, database):
    with paging.connect(dbname=database, autocommit=False) as other:
        other.execute("INSERT INTO t VALUES (99, 0, '[1,1]')")
        truncate(db, 1)
        with refused("40001"):
            other.commit()
    assert ages(db) == [1] * ROWS


@pytest.mark.usefixtures("table")
def test_a_reader_waits_for_a_table_that_is_on_its_way_in(db, witness):
    listed = "SELECT count(*) FROM pg_tables WHERE tablename = 't'"
    db.execute(listed)
    witness.rename_collection("t", incoming("t"))
    db.execute(f"CREATE TABLE news {COLUMNS}")
    assert db.execute(listed).fetchone() == (1,)
    with ThreadPoolExecutor() as pool:
        read = pool.submit(ages, db, "T")
        with pytest.raises(TimeoutError):
            read.result(0.3)
        witness.rename_collection(incoming("t"), "t")
        assert read.result() == [0] * ROWS


@pytest.mark.slow
@pytest.mark.usefixtures("table")
def test_a_reader_does_not_wait_for_ever(db, witness):
    witness.rename_collection("t", incoming("t"))
    with refused("55000", "unfinished"):
        ages(db)
    witness.rename_collection(incoming("t"), "t")


@pytest.mark.usefixtures("table")
def test_the_tables_of_a_commit_that_is_given_up_are_put_in_place(
    db, witness, database, milvus_uri
):
    old = f"{scratch_prefix('c0')}1"
    for name in old, "u", incoming("u"):
        witness.create_collection(name, 2)
    witness.create_alias(incoming("u"), "a")
    witness.rename_collection("t", incoming("t"))

    async def give_up():
        engine = Engine(Endpoint(milvus_uri, TOKEN))
        left = await salvage(Target(engine, database), "c0", ["t", "u"])
        await engine.close()
        return left

    left = asyncio.run(give_up())
    assert len(left) == 2 and sorted(collections(witness)) == [*left, "t", "u"] and old in left
    assert (ages(db), db.execute("TABLE a").fetchall()) == ([0] * ROWS, [])


@pytest.mark.slow
@pytest.mark.usefixtures("table")
@pytest.mark.parametrize("replace", [truncate, recreate, rename, exchange])
def test_readers_on_two_proxies_see_the_old_rows_or_the_new(
    paging, milvus_uri, database, witness, replace
):
    with (
        start_proxy(milvus_uri, milvus_consistency="Strong", milvus_window=PAGE) as other,
        paging.connect(dbname=database) as writer,
        paging.connect(dbname=database) as near,
        paging.connect(dbname=database) as also_near,
        other.connect(dbname=database) as far,
    ):
        read_during(replace, 12, writer, [(near, True), (also_near, True), (far, False)])
    assert {*collections(witness)} <= {"t", "w"}


def test_a_slow_read_that_a_server_answers_from_a_dropped_collection_starts_again(
    milvus_uri, db, table, monkeypatch
):
    with proxy_on("v2.6.26", milvus_uri) as (far, relay):
        answer, rounds = relay._answer, iter([1])

        def answer_after_the_drop(method, request, context):
            if method == "Query" and request.collection_name == "t" and next(rounds, None):
                truncate(db, 1)
                time.sleep(DROP_DELAY_SECONDS)
                request.expr = "id < 0"
            return answer(method, request, context)

        monkeypatch.setattr(relay, "_answer", answer_after_the_drop)
        with far.connect(dbname=db.info.dbname) as reader:
            assert reader.execute("SELECT count(*) FROM t").fetchone() == (ROWS,)
        assert ages(db) == [1] * ROWS
