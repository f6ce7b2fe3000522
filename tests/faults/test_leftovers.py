"""What a killed proxy leaves behind is dealt with at the next start."""

import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import psycopg
import pytest

from proxy.config import JOURNALS
from proxy.temporary import TemporaryFolder, remove_abandoned
from tests.engine.calls import count, serving
from tests.support.faults import child, load
from tests.support.operator import children, eventually, is_running
from tests.support.proxy import start_proxy

# The proxy is killed just before the second call of a commit that has been decided.
_DYING = """
import os, runpy
from proxy.commit.steps import Target
write = Target.write
async def dying(self, method, table, request):
    if method == "Delete":
        os.kill(os.getpid(), 9)
    return await write(self, method, table, request)
Target.write = dying
runpy.run_module("proxy", run_name="__main__")
"""
_READ_WITH_LITE = """
import sys
from milvus_lite import MilvusLite
with MilvusLite(sys.argv[1]) as lite:
    print(lite.list_databases(), lite.get_collection("t").num_entities)
"""


@pytest.fixture
def temporary(monkeypatch):
    """A TMPDIR of the test's own. pytest's are too long for sockets, and closed to `nobody`."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder).chmod(0o1777)
        monkeypatch.setenv("TMPDIR", folder)
        monkeypatch.setattr(tempfile, "tempdir", folder)
        yield Path(folder)


def abandoned(purpose):
    folder = TemporaryFolder(purpose)
    os.close(folder.descriptor)
    return folder.path


def test_only_our_abandoned_folders_go_and_no_link_is_followed(temporary, tmp_path):
    (precious := tmp_path / "precious").touch()
    tmp_path.chmod(0o1700)
    (temporary / "pgmilvus-demo-projects").mkdir(0o700)
    (temporary / "pgmilvus-notes").mkdir(0o1700)
    (temporary / "pgmilvus-pg-linkedto").symlink_to(tmp_path)
    with TemporaryFolder("engine"):
        if os.geteuid() == 0:
            os.chown(abandoned("pg"), 12345, -1)
        kept = set(temporary.iterdir())
        (abandoned("pg") / "link").symlink_to(tmp_path)
        remove_abandoned()
        assert set(temporary.iterdir()) == kept and precious.exists()


@pytest.mark.slow
@pytest.mark.parametrize("workers", [1, 2])
def test_the_next_start_removes_folders_and_stops_postgres(temporary, tmp_path, workers):
    def parents():
        own = children(killed.process.pid)
        return [killed.process.pid, *(pid for pid, line in own.items() if "workers" in line)]

    def family():
        return {pid: line for parent in parents() for pid, line in children(parent).items()}

    def servers():
        return [pid for pid, line in family().items() if "unix_socket_directories" in line]

    with start_proxy(tmp_path, workers=workers) as killed:
        eventually(lambda: len(servers()) == workers, 60)
        left, victims = servers(), {*parents(), *family()} - {*servers()}
        for number in signal.SIGSTOP, signal.SIGKILL:  # so that none cleans up after another
            for pid in victims:
                os.kill(pid, number)
    eventually(lambda: not any(map(is_running, victims)))
    folders = list(temporary.iterdir())
    assert len(folders) == 1 + workers + (workers > 1) and all(map(is_running, left))
    with start_proxy(tmp_path):
        assert not any(map(Path.exists, folders)) and not any(map(is_running, left))
    assert not list(temporary.iterdir())


@pytest.mark.slow
def test_the_engine_alone_finishes_the_commit_that_a_proxy_left(temporary, tmp_path, monkeypatch):
    monkeypatch.setattr("tests.support.proxy.PGMILVUS", [sys.executable, "-c", _DYING])
    with start_proxy(tmp_path) as proxy, proxy.connect() as db:
        load(db, "t", [1, 2, 3])
        engine = child(proxy, "proxy.engine")
        with pytest.raises(psycopg.OperationalError):
            db.execute("DELETE FROM t WHERE id < 3; INSERT INTO t VALUES (4, 'x', '[4,1]')")
    eventually(lambda: not is_running(engine))
    assert list((tmp_path / JOURNALS).iterdir())
    lite = subprocess.check_output([sys.executable, "-c", _READ_WITH_LITE, tmp_path], text=True)
    assert lite == "['default'] 4\n"
    with serving(tmp_path) as (_, sdk):
        assert not list((tmp_path / JOURNALS).iterdir())
        assert count(sdk, "t") == 2
