"""Whatever has been acknowledged, or read, is there after a loss of power."""

import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from random import Random

import psycopg
import pyarrow as pa
import pytest
from pymilvus import DataType

from proxy.engine.catalog import Catalog
from proxy.engine.log import ROWS, TOMBSTONES, Log, read_log
from tests.engine.calls import create, serving, vector
from tests.support.power import Disk
from tests.support.proxy import start_proxy


def contents(folder):
    """All that an engine finds in a folder."""
    folder.mkdir(exist_ok=True)
    found = {}
    with closing(Catalog(folder)) as catalog:
        for database in map(catalog.database, catalog.names):
            aliases = {each: database.target(each) for each in database.aliases()}
            found[database.name] = database.properties, aliases
            for each in map(database.collection, database.names):
                parts = each.snapshot().parts
                rows = {row["id"]: row for part in parts for row in part.live_rows().to_pylist()}
                definition = each.record.loaded, each.record.indexes, list(each.schema.fields)
                found[database.name, each.name] = rows, definition, each.partitions, each.properties
    return found


def rows(*keys):
    return [{"id": key, "v": [key, 1]} for key in keys]


def changes(sdk):
    """Makes one of each kind, a call at a time."""
    schema = sdk.create_schema().add_field("id", DataType.INT64, is_primary=True)
    indexes = sdk.prepare_index_params()
    indexes.add_index("v", "FLAT", metric_type="L2")
    yield sdk.create_collection("t", schema=schema.add_field("v", DataType.FLOAT_VECTOR, dim=2))
    yield sdk.insert("t", rows(1, 2, 3))
    yield sdk.create_index("t", indexes, sync=False)
    yield sdk.load_collection("t")
    yield sdk.delete("t", [2])
    yield sdk.flush("t")
    yield sdk.upsert("t", rows(3, 4))
    yield sdk.create_partition("t", "p")
    yield sdk.insert("t", rows(5), partition_name="p")
    yield sdk.create_alias("t", "a")
    yield sdk.rename_collection("t", "u")
    yield sdk.delete("u", [1])
    yield sdk.add_collection_field("u", "n", DataType.INT64, nullable=True)
    yield sdk.alter_collection_properties("u", {"x": "y"})
    yield sdk.release_collection("u")
    yield sdk.drop_partition("u", "p")
    yield sdk.drop_index("u", "v")
    yield sdk.truncate_collection("u")
    yield sdk.drop_alias("a")
    yield sdk.drop_collection("u")
    yield sdk.create_database("d")
    yield sdk.alter_database_properties("d", {"x": "y"})
    sdk.use_database("d")
    yield sdk.create_collection("t", schema=schema)
    yield sdk.insert("t", rows(6))
    yield sdk.drop_collection("t")
    sdk.use_database("default")
    yield sdk.drop_database("d")


def test_each_change_is_there_once_answered_and_whole_or_absent_before(tmp_path):
    disk = Disk(tmp_path)
    with serving(disk.folder, **disk.variables) as (_, sdk):
        start, before = disk.now, contents(tmp_path / "empty")
        for number, _ in enumerate(changes(sdk)):
            stop = disk.now
            after = contents(shutil.copytree(disk.folder, tmp_path / f"copy {number}"))
            states = [
                contents(disk.after_power_loss(moment, tmp_path / str(moment)))
                for moment in disk.moments(start, stop)
            ]
            assert states[-1] == after, number
            assert all(each in (before, after) for each in states), number
            start, before = stop, after


@pytest.mark.slow
def test_an_engine_syncs_the_log_that_a_killed_one_left_before_it_shows_it(tmp_path):
    disk = Disk(tmp_path)
    with serving(disk.folder, **disk.variables) as (engine, sdk):
        create(sdk, "t", v=vector())
        sdk.insert("t", rows(1))
        engine.kill()
        start = disk.now
        assert sdk.get("t", [1])
        assert any(each.endswith(".arrow") for each in disk.synced_paths(start, disk.now))


@pytest.mark.slow
@pytest.mark.parametrize("workers", [1, 2])
def test_concurrent_commits_share_syncs_and_nothing_seen_is_lost(tmp_path, monkeypatch, workers):
    clients, turns = 8, 10
    disk, seen, done = Disk(tmp_path, sync_seconds=0.05), [], threading.Event()
    for name, value in disk.variables.items():
        monkeypatch.setenv(name, value)

    def write(client):
        with proxy.connect() as db:
            for turn in range(turns):
                with suppress(psycopg.errors.UniqueViolation):  # each key is wanted by two
                    db.execute(f"INSERT INTO t VALUES ({client // 2}{turn}, '[1,2]')")
                seen.append((disk.now, {int(f"{client // 2}{turn}")}))
                db.execute(f"INSERT INTO t VALUES (1{client}{turn}, '[1,2]')")
                seen.append((disk.now, {int(f"1{client}{turn}")}))

    def read():
        while not done.is_set():
            keys = {key for (key,) in db.execute("SELECT id FROM t")}
            seen.append((disk.now, keys))

    with (
        start_proxy(disk.folder, workers=workers) as proxy,
        proxy.connect() as db,
        ThreadPoolExecutor(clients + 1) as pool,
    ):
        db.execute("CREATE TABLE t (id bigint PRIMARY KEY, v vector(2))")
        start, reader = disk.now, pool.submit(read)
        try:
            list(pool.map(write, range(clients)))
        finally:
            done.set()
        reader.result()
        syncs = len(disk.moments(start, disk.now))
    print(f"{syncs} syncs for {clients * turns * 3 // 2} commits")
    assert syncs < clients * turns
    for moment in {moment for moment, _ in seen}:
        kept = contents(disk.after_power_loss(moment, tmp_path / str(moment)))["default", "t"][0]
        assert all(keys <= kept.keys() for when, keys in seen if when == moment)


def test_a_torn_log_gives_the_records_before_the_first_damage(tmp_path):
    random, log = Random(1), Log(tmp_path / "wal", 1)
    records, sizes = [], {ROWS: 0, TOMBSTONES: 0}
    for number in range(12):
        kind, before = TOMBSTONES if number % 3 == 1 else ROWS, log.size
        batch = pa.record_batch({"id": [number] * 40, "v": [random.random() for _ in range(40)]})
        log.append(kind, batch)
        sizes[kind] += log.size - before
        records.append((kind, sizes[kind], batch))
    log.close()
    for _ in range(300):
        kind = random.choice([ROWS, TOMBSTONES])
        path = tmp_path / "wal" / kind.format(n=1, w=6)
        whole = path.read_bytes()
        at = random.randrange(len(whole))
        junk = random.choice([bytes(512), random.randbytes(512), random.randbytes(1), None])
        torn = whole[:at] + (junk + whole[at + len(junk) :] if junk else b"")
        path.write_bytes(torn)
        hurt = (own == kind and whole[:end] != torn[:end] for own, end, _ in records)
        sound = records[: next((n for n, is_hurt in enumerate(hurt) if is_hurt), None)]
        expected = [[batch for own, _, batch in sound if own == each] for each in sizes]
        assert list(read_log(path.parent, 1)) == expected
        path.write_bytes(whole)
