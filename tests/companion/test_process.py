import asyncio
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from proxy.companion import Companion
from proxy.companion.server import install_command
from tests.support.companion import HOME, LATEST, PAPERS, failing, in_loop, running, socket_folder

HOLD_A_COMPANION = """
import asyncio
from tests.support.companion import running, socket_folder
with running() as rig:
    print(rig.run(socket_folder(rig.companion)), flush=True)
    rig.rows("SELECT pg_sleep(60)")
"""


def postmaster(data):
    return int((data / "postmaster.pid").read_text().split()[0])


def is_running(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True).stdout
    return state[:1] not in (b"", b"Z")


@pytest.mark.parametrize("victim", ["postmaster", "backend"])
@in_loop
async def test_a_death_fails_one_statement_and_keeps_the_oids(rig, victim):
    data = await socket_folder(rig.companion)
    async with rig.backend() as backend:
        pid = backend.pid if victim == "backend" else postmaster(data)
        asyncio.get_running_loop().call_later(0.05, os.kill, pid, signal.SIGKILL)
        with failing("58000"):
            await backend.execute("SELECT count(*) FROM (SELECT generate_series(1, 1e12)) s")
    async with rig.backend() as backend:
        [[oid]] = await backend.rows("SELECT 'papers'::regclass::oid")
    assert int(oid) == rig.companion.table_oid(HOME, "papers")


def test_lost_files_are_made_again_and_stop_leaves_nothing(rig):
    abandoned = rig.run(socket_folder(rig.companion)).parent.with_name(
        f"pgmilvus-pg-{os.getpid():08}"
    )
    (abandoned / "0").mkdir(parents=True)
    os.chown(abandoned, rig.run(socket_folder(rig.companion)).stat().st_uid, -1)
    abandoned.chmod(0o1700)
    with running() as own:
        assert not abandoned.exists()
        assert rig.rows("SELECT 1") == [["1"]]
        data = own.run(socket_folder(own.companion))
        assert data.stat().st_uid != 0 and data.parent.stat().st_mode & 0o077 == 0
        assert own.rows("SHOW listen_addresses") == [[""]]
        os.kill(postmaster(data), signal.SIGKILL)
        shutil.rmtree(data / "global")
        own.run(asyncio.sleep(0.1))
        own.run(own.companion.mirror(HOME, [PAPERS, LATEST]))
        assert own.rows("SELECT 'latest'::regclass") == [["latest"]]
        pid = postmaster(data)
    assert not data.parent.exists() and not is_running(pid)


def test_nothing_outlives_a_killed_proxy():
    command = [sys.executable, "-c", HOLD_A_COMPANION]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as proxy:
        data = Path(proxy.stdout.readline().strip())
        pid = postmaster(data)
        proxy.kill()
    deadline = time.monotonic() + 20
    while data.parent.exists() or is_running(pid):
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_stopping_while_it_starts():
    async def scenario():
        companion = Companion()
        companion.start()
        data = await socket_folder(companion)
        await asyncio.sleep(0.1)
        await companion.stop()
        assert not data.parent.exists()
        with failing("58000"):
            await companion.lease(HOME)

    asyncio.run(scenario())


def test_without_the_programs_every_use_names_the_install_command(tmp_path):
    companion = Companion(tmp_path)
    companion.start()
    for use in (companion.lease(HOME), companion.mirror(HOME, [])):
        with failing("0A000") as caught:
            asyncio.run(use)
        assert caught.value.hint == companion.unavailable
    assert install_command() in companion.unavailable
    asyncio.run(companion.stop())
