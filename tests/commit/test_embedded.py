"""Journals that lie with the data of a proxy's own engine."""

import json
import os
import signal
import tarfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import pytest

from proxy.config import JOURNALS
from tests.commit.make_old_journals import step_fields
from tests.support.faults import child
from tests.support.operator import eventually
from tests.support.outcomes import copy_in, outcome, rows
from tests.support.proxy import start_proxy


def test_journals_in_format_1_are_finished_or_undone(tmp_path):
    with tarfile.open(Path(__file__).with_name("old_journals.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")
    expected = json.loads((tmp_path / "expected.json").read_text())
    for name, fields in expected["steps"].items():
        assert set(fields) <= set(step_fields()[name])
    journals = tmp_path / "data" / JOURNALS
    assert len(list(journals.iterdir())) > 10
    with start_proxy(tmp_path / "data", companion_programs=os.devnull) as proxy:
        for database, sql, found in expected["reads"]:
            with proxy.connect(dbname=database) as db:
                assert outcome(db, sql)[2] == found, sql
        eventually(lambda: not any(journals.iterdir()))


@pytest.mark.slow
def test_a_long_copy_is_finished_after_both_processes_are_killed(tmp_path):
    def is_decided():
        with suppress(StopIteration, FileNotFoundError):
            return b"\xa8Decision" in next(tmp_path.glob(f"{JOURNALS}/*")).read_bytes()[-2000:]

    data = b"".join(b"%d\t[1,2]\n" % key for key in range(30_000))
    with start_proxy(tmp_path) as proxy, proxy.connect() as db, ThreadPoolExecutor() as pool:
        db.execute("CREATE TABLE t (id bigint PRIMARY KEY, v vector(2))")
        engine = child(proxy, "proxy.engine")
        copying = pool.submit(copy_in, db, "COPY t FROM STDIN", data)
        eventually(lambda: is_decided() or copying.done())
        proxy.process.kill()
        os.kill(engine, signal.SIGKILL)
    with start_proxy(tmp_path) as proxy, proxy.connect() as db:
        assert rows(db, "SELECT count(*) FROM t") == [(30_000,)]
