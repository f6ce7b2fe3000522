"""A real disk, a small one in memory, fills up under the engine, held writes and the companion."""

import os
import shutil
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.support.faults import keys, kill_engine, load, once_back
from tests.support.proxy import refused, start_proxy


@pytest.fixture(scope="module")
def cramped():
    """A proxy with its data and its temporary files on that disk."""
    with tempfile.TemporaryDirectory() as disk, pytest.MonkeyPatch.context() as patch:
        subprocess.run(["mount", "-t", "tmpfs", "-o", "size=200m", "tmpfs", disk], check=True)
        patch.setenv("TMPDIR", disk)
        try:
            with start_proxy(Path(disk, "data"), limits_held_bytes_in_memory=10_000) as proxy:
                patch.undo()
                proxy.disk = Path(disk)
                yield proxy
        finally:
            subprocess.run(["umount", "--lazy", disk], check=True)


@pytest.fixture
def db(cramped):
    with cramped.connect() as connection:
        once_back(connection, "SELECT count(*) FROM pg_class")
        yield connection


@contextmanager
def full(proxy):
    with tempfile.TemporaryFile(dir=proxy.disk) as filler:
        os.posix_fallocate(filler.fileno(), 0, shutil.disk_usage(proxy.disk).free)
        yield


def test_the_engine_refuses_writes_and_goes_on_reading(cramped, db):
    load(db, "kept", range(10))
    load(db, "spare", [1])
    with full(cramped):
        for sql in (
            "INSERT INTO kept VALUES (10, 'x', '[1,1]')",
            "DELETE FROM kept WHERE id = 1",
            "FLUSH TABLE kept",
        ):
            with refused("53000", "disk"):
                db.execute(sql)
        with refused("53100", "journal"):
            db.execute("CREATE TABLE later (id bigint PRIMARY KEY, body text, v vector(2))")
        kill_engine(cramped)
        assert keys(db, "kept") == list(range(10))
        db.execute("DROP TABLE spare")
    load(db, "kept", [10])
    load(db, "later", [1])
    assert keys(db, "kept") == list(range(11))


def test_held_writes(cramped, db):
    load(db, "spilled", [0])
    with full(cramped), refused("53100", "TMPDIR"):
        load(db, "spilled", range(1, 100), "x" * 1000)
    assert keys(db, "spilled") == [0]


@pytest.mark.parametrize(
    "sql",
    [
        "CREATE TEMP TABLE t AS SELECT generate_series(1, 10000)",
        "SELECT count(*) FROM generate_series(1, 2000000)",
    ],
)
def test_the_companion(cramped, db, sql):
    with full(cramped), refused("53100"):
        db.execute(sql)
    db.execute(sql)


def test_a_table_made_just_before_is_mirrored_once_there_is_room(cramped, db):
    load(db, "unseen", range(5))
    with full(cramped), refused("53100"):
        db.execute("SELECT sum(id) FROM unseen; CREATE TEMP TABLE t AS SELECT 1")
    assert once_back(db, "SELECT sum(id) FROM unseen") == [(10,)]
