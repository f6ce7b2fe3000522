"""Tables that are replaced in a transaction, with Milvus's own renames, aliases and grants."""

from contextlib import suppress

import psycopg
import pytest
from pymilvus import DataType, MilvusClient

from tests.support import swaps
from tests.support.engine import TOKEN, collections
from tests.support.operator import eventually
from tests.support.proxy import refused, start_proxy
from tests.support.swaps import COLUMNS, PAGE, ROWS, ages, fill, read_during


@pytest.fixture(scope="module")
def guarded(milvus_uri, tmp_path_factory):
    settings = {"login": "milvus", "tls_folder": tmp_path_factory.mktemp("tls")}
    # With the slash it is not the suite's own URI, for which the proxy would be given a token.
    with start_proxy(f"{milvus_uri}/", milvus_window=PAGE, **settings) as started:
        yield started


@pytest.fixture
def witness(milvus_uri, sdk, proxy):
    sdk.create_database("swaps")
    client = MilvusClient(milvus_uri, token=TOKEN, db_name="swaps")
    yield client
    client.close()
    with proxy.connect() as outside:
        outside.execute("DROP DATABASE swaps WITH (FORCE)")


@pytest.fixture
def db(proxy, witness):
    with proxy.connect(dbname="swaps") as connection:
        yield connection


@pytest.mark.parametrize("replace", [swaps.truncate, swaps.exchange])
def test_readers_see_the_old_rows_or_the_new(db, proxy, guarded, witness, replace):
    db.execute(f"CREATE TABLE t {COLUMNS}; {fill('t', 0)}")
    user, password = TOKEN.split(":")
    with (
        proxy.connect(dbname="swaps") as near,
        guarded.connect(user=user, password=password, dbname="swaps") as far,
    ):
        read_during(replace, 1, db, [(near, True), (far, False)], is_hybrid=False)
    assert {*collections(witness)} <= {"t", "w"}


def test_a_twin_is_like_the_sdks_collection_and_can_be_undone(db, witness):
    schema = witness.create_schema(enable_dynamic_field=True)
    schema.add_field("id", DataType.INT64, is_primary=True)
    schema.add_field("age", DataType.INT64, is_partition_key=True)
    schema.add_field("v", DataType.FLOAT_VECTOR, dim=2)
    indexes = witness.prepare_index_params()
    indexes.add_index("v", "AUTOINDEX", "near", metric_type="COSINE")
    indexes.add_index("age", "STL_SORT")
    options = {"num_shards": 2, "num_partitions": 3, "consistency_level": "Bounded"}
    witness.create_collection("t", schema=schema, index_params=indexes, **options)
    witness.create_alias("t", "a")

    def seen():
        described = witness.describe_collection("t")
        kept = "fields", "num_shards", "num_partitions", "consistency_level", "aliases"
        built = [witness.describe_index("t", e) for e in sorted(witness.list_indexes("t"))]
        return [described[each] for each in kept], built, collections(witness)

    before = seen()
    db.execute(f"TRUNCATE t; {fill('t', 1)}")
    assert (seen(), ages(db, "a")) == (before, [1] * ROWS)
    with refused("22012"):
        search = "SELECT id FROM t ORDER BY v <=> '[1,1]' LIMIT 1"
        db.execute(f"TRUNCATE t; {fill('t', 2)}; {search}; SELECT 1/0")
    assert (seen(), ages(db, "a")) == (before, [1] * ROWS)


def may_read(connection):
    with suppress(psycopg.errors.InsufficientPrivilege):
        return ages(connection)


def test_grants_outlast_a_truncate_and_a_denial_changes_nothing(db, guarded, witness):
    db.execute(f"CREATE TABLE t {COLUMNS}; {fill('t', 0)}")
    user, password = TOKEN.split(":")
    with guarded.connect(user=user, password=password, dbname="swaps") as root:
        root.execute("CREATE USER bea PASSWORD 'her-secret'; GRANT ALL ON t TO bea")
        with guarded.connect(user="bea", password="her-secret", dbname="swaps") as bea:
            eventually(lambda: may_read(bea), 60)  # Milvus enforces a grant from a queue
            for denied in f"TRUNCATE t; {fill('t', 1)}", "CREATE INDEX ON t (age)":
                with refused("42501"):
                    bea.execute(denied)
            assert ages(bea) == [0] * ROWS
            swaps.truncate(root, 1)
            assert ages(bea) == [1] * ROWS
            root.execute("TRUNCATE t")
            assert ages(bea) == []
            swaps.recreate(root, 2)
            with refused("42501"):
                ages(bea)
        root.execute("DROP USER bea")
    assert sorted(collections(witness)) == ["t", "w"]
